"""The specs that give a list's values another shape or sign, as TensorFlow Datasets needs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from streamrec.decode._cells import grouped
from streamrec.decode._columns import Arrays, Column, Masked, Ragged
from streamrec.decode._specs import Spec, VarLen, _checked_open_shape


class Reshaped(Spec):
    """A list of any length as an array of `shape`, in which one size is -1: a column of `Arrays`.

    Where the size that varies is the first, `VarLen` is quicker.
    """

    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Any) -> None:
        self._set_listed_dtype(dtype)
        self._set(shape=_checked_open_shape(shape))
        if -1 not in self.shape:
            raise ValueError(f"no size in shape {shape!r} is -1, so use Fixed")

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        return [(name, VarLen(self.dtype))]

    def _build(self, *stored: Any) -> Arrays:
        lists: Ragged = stored[0]
        grouped(lists.row_splits, -math.prod(self.shape), f"values for shape {self.shape}")
        rows = Ragged(np.asarray(lists.values), lists.row_splits)
        return Arrays((row.reshape(self.shape) for row in rows), self._numpy_dtype)


class Unsigned(Spec):
    """The column of `signed`, a spec of int64, with the same bits as uint64. So -1 becomes 2**64 - 1."""

    signed: Spec

    def __init__(self, signed: Spec) -> None:
        if not isinstance(signed, Spec) or (signed.dtype, signed._kind) != ("int64", "int64"):
            raise TypeError(f"Unsigned takes a spec of an int64 list, such as Fixed('int64'), not {signed!r}")
        if signed._column_names("") != [""]:
            raise TypeError(f"Unsigned takes a spec of one column, not {signed!r}")
        self._set(signed=signed, dtype="uint64", _kind="int64")

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        return self.signed._sources(name)

    def _build(self, *stored: Any) -> Column:
        return _unsigned(self.signed._build(*stored))


def _unsigned(column: Any) -> Column:
    if isinstance(column, Ragged):
        return Ragged(_unsigned(column.values), column.row_splits)
    if isinstance(column, Masked):
        return Masked(_unsigned(column.values), column.valid)
    if isinstance(column, Arrays):
        return Arrays(map(_unsigned, column), np.uint64)
    return np.asarray(column).view(np.uint64)
