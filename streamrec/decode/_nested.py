"""The specs that put several features together: nested lists, and sparse tensors."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import splits_of
from streamrec.decode._cells import BadCell, cell_of
from streamrec.decode._columns import Column, Ragged, take_rows
from streamrec.decode._specs import Spec, VarLen, checked_name


class Nested(Spec):
    """Lists of lists, as `tf.io.RaggedFeature` with `RowLengths` partitions reads them.

    The feature `values` holds a record's items, and `row_lengths` names the int64 features that cut them into
    lists, the outermost first. The column is a `Ragged` with one more `Ragged` inside for each of those.
    `dtype` and `shape` describe an item, as they do in `VarLen`.
    """

    values: str
    row_lengths: tuple[str, ...]
    shape: tuple[int, ...]
    _flat: VarLen

    def __init__(self, dtype: Any, values: str, row_lengths: Any, shape: Any = ()) -> None:
        flat = VarLen(dtype, shape)
        self._set(_flat=flat, dtype=flat.dtype, _kind=flat._kind, shape=flat.shape, item=flat.item)
        self._set(values=checked_name(values, "values"), row_lengths=_names(row_lengths, "row_lengths"))

    @property
    def _shares_limit(self) -> bool:
        return self._flat._shares_limit

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        return [*self._flat._sources(self.values), *((key, VarLen("int64")) for key in self.row_lengths)]

    def _build(self, *stored: Any) -> Ragged:
        first = len(stored) - len(self.row_lengths)
        column = self._flat._build(*stored[:first])
        for name, lengths in reversed(list(zip(self.row_lengths, stored[first:], strict=True))):
            column = Ragged(Ragged(column.values, _splits(lengths, column, name)), lengths.row_splits)
        return column


def _splits(lengths: Ragged, items: Ragged, name: str) -> NDArray[np.int64]:
    """The running total of `lengths`, which in each cell must add up to that cell's items."""
    splits = splits_of(lengths.values)
    # Lengths that are too large could wrap around to the right sum.
    if (impossible := (lengths.values < 0) | (lengths.values > len(items.values))).any():
        cell = cell_of(lengths.row_splits, int(impossible.argmax()))
    elif (differs := splits[lengths.row_splits] != items.row_splits).any():
        cell = int(differs.argmax()) - 1
    else:
        return splits
    found = lengths[cell].tolist()
    if min(found, default=0) < 0:
        raise BadCell(cell, f"{name!r} holds the length {min(found)}")
    count = items.row_lengths()[cell]
    raise BadCell(cell, f"the lengths in {name!r} add up to {sum(found)}, but there are {count} items")


class Sparse(Spec):
    """A sparse tensor of shape `size`, as `tf.io.SparseFeature` reads it.

    The feature `values` holds a record's entries, and `indices` names one int64 feature for each dimension.
    It gives two `Ragged` columns, sorted by index within each row: `NAME/indices`, whose items have one
    number for each dimension, and `NAME/values`.
    """

    indices: tuple[str, ...]
    values: str
    size: tuple[int, ...]

    def __init__(self, dtype: Any, indices: Any, values: str, size: Any) -> None:
        self._set_listed_dtype(dtype)
        self._set(indices=_names(indices, "indices"), values=checked_name(values, "values"))
        try:
            self._set(size=tuple(map(operator.index, size if np.ndim(size) else [size])))
        except TypeError:
            raise TypeError(f"size must be an integer or a tuple of integers, not {size!r}") from None
        if not self.size or len(self.size) != len(self.indices) or min(self.size) < 0:
            raise ValueError(f"size {size!r} must have one size, 0 or more, for each of {self.indices}")

    def _column_names(self, name: str) -> list[str]:
        return [f"{name}/indices", f"{name}/values"]

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        return [(self.values, VarLen(self.dtype)), *((key, VarLen("int64")) for key in self.indices)]

    def _build(self, *stored: Any) -> tuple[Column, ...]:
        values, *axes = stored
        splits = values.row_splits
        for name, size, axis in zip(self.indices, self.size, axes, strict=True):
            if (differs := axis.row_splits != splits).any():
                cell = int(differs.argmax()) - 1
                counts = f"{len(values[cell])} values, but {name!r} has {len(axis[cell])}"
                raise BadCell(cell, f"{self.values!r} has {counts}")
            if (outside := (axis.values < 0) | (axis.values >= size)).any():
                position = int(outside.argmax())
                reason = f"{name!r} holds the index {axis.values[position]}, which is outside the size {size}"
                raise BadCell(cell_of(splits, position), reason)
        cells = np.repeat(np.arange(len(values)), values.row_lengths())
        order = np.lexsort([*(axis.values for axis in reversed(axes)), cells])
        indices = np.stack([axis.values[order] for axis in axes], axis=1)
        return Ragged(indices, splits), Ragged(take_rows(values.values, order), splits)


def _names(names: Any, what: str) -> tuple[str, ...]:
    return tuple(checked_name(name, what) for name in (names if isinstance(names, list | tuple) else [names]))
