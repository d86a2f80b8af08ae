"""The kinds of column that a batch holds, and what can be done to any of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import Bytes, Rows, Strings, row_numbers, splits_of
from streamrec.decode._encoded_images import EncodedImages

__all__ = [
    "UNTYPED", "Arrays", "Bytes", "Column", "Masked", "Ragged", "Rows", "Strings", "coded", "concat_columns",
    "describe_column", "has_images", "is_untyped", "leaf_of", "nbytes_of", "take_rows", "widened",
    "with_nulls",
]  # fmt: skip

Column: TypeAlias = "NDArray[Any] | Bytes | Ragged | Masked | Arrays | EncodedImages"

UNTYPED = np.dtype(np.float64, metadata={"untyped": True})
"""The dtype of a column that has no value to take a type from. It acts as float64, but binds nothing."""


class Ragged:
    """Rows of varying length: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    `row_splits` is int64, starts at 0 and ends at `len(values)`. `values` is an array, a `Bytes`, or for
    the steps of a sequence another column.
    """

    __slots__ = ("row_splits", "values")

    def __init__(self, values: Any, row_splits: Sequence[int] | NDArray[Any]) -> None:
        self.values: Any = _listed(values)
        self.row_splits: NDArray[np.int64] = np.asarray(row_splits, np.int64)

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    @property
    def nbytes(self) -> int:
        """The size of the values and the splits."""
        return int(self.values.nbytes) + self.row_splits.nbytes

    def row_lengths(self) -> NDArray[np.int64]:
        """The number of values in each row."""
        return self.row_splits[1:] - self.row_splits[:-1]

    def take(self, rows: Rows) -> Ragged:
        """The rows that a slice, a mask or indices choose."""
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            splits = self.row_splits[start : max(start, stop) + 1]
            return Ragged(take_rows(self.values, slice(splits[0], splits[-1])), splits - splits[0])
        chosen = row_numbers(rows, len(self))
        starts = self.row_splits[chosen]
        lengths = self.row_splits[chosen + 1] - starts
        splits = splits_of(lengths)
        if isinstance(self.values, np.ndarray) and splits[-1] > 96 * len(chosen):
            # Long rows copy faster one slice at a time than through an index for every value.
            pieces = [self.values[a : a + n] for a, n in zip(starts.tolist(), lengths.tolist(), strict=True)]
            return Ragged(np.concatenate(pieces), splits)
        positions = np.repeat(starts - splits[:-1], lengths)
        positions += np.arange(len(positions))
        return Ragged(take_rows(self.values, positions), splits)

    def to_padded(self, fill: Any = None, length: int | None = None) -> NDArray[Any]:
        """An array of shape `(rows, length, ...)`, with `fill` after short rows and in place of nulls.

        `fill` defaults to zero or an empty string. `length` defaults to the longest row's; rows past a
        given `length` are cut. Byte strings give an array of objects.
        """
        inner = items = self.values.values if isinstance(self.values, Masked) else self.values
        if isinstance(inner, Masked | Arrays):
            raise TypeError(f"cannot pad rows of {describe_column(self.values)}")
        if length is not None and length < 0:
            raise ValueError(f"length must be 0 or more, not {length}")
        if fill is None:
            while isinstance(inner, Ragged | Masked):
                inner = inner.values
            fill = "" if isinstance(inner, Strings) else b"" if isinstance(inner, Bytes) else 0
        values = items.to_padded(fill) if isinstance(items, Ragged) else np.asarray(items)
        if values.dtype.kind in "biu" and np.asarray(fill).astype(values.dtype) != fill:
            raise ValueError(f"the fill {fill!r} does not fit {values.dtype}")
        if isinstance(self.values, Masked) and not self.values.valid.all():
            values = values.copy()
            values[~self.values.valid] = np.array(fill, values.dtype)
        lengths = self.row_lengths()
        longest = int(lengths.max(initial=0))
        width = longest if length is None else length
        if width < longest:
            values = values[np.arange(len(values)) - np.repeat(self.row_splits[:-1], lengths) < width]
        padded = np.empty((len(self), width, *values.shape[1:]), values.dtype)
        padded.fill(fill)
        padded[np.arange(width) < lengths[:, np.newaxis]] = values
        return padded

    def tolist(self) -> list[Any]:
        """The rows as lists."""
        values = self.values.tolist()
        return [values[start:stop] for start, stop in itertools.pairwise(self.row_splits.tolist())]

    def __getitem__(self, index: int | Rows) -> Any:
        if not isinstance(index, int | np.integer):
            return self.take(index)
        row = range(len(self))[index]
        return take_rows(self.values, slice(self.row_splits[row], self.row_splits[row + 1]))

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.row_splits)

    def __repr__(self) -> str:
        return f"<Ragged: {len(self)} rows, {len(self.values)} values of {describe_column(self.values)}>"


class Masked:
    """Rows that may be null: `values` has every row, and the boolean `valid` says which are real."""

    __slots__ = ("valid", "values")

    def __init__(self, values: Any, valid: Sequence[bool] | NDArray[Any]) -> None:
        self.values: Any = _listed(values)
        self.valid: NDArray[np.bool_] = np.asarray(valid, bool)

    def __len__(self) -> int:
        return len(self.valid)

    @property
    def nbytes(self) -> int:
        """The size of the values and the mask."""
        return int(self.values.nbytes) + self.valid.nbytes

    def take(self, rows: Rows) -> Masked:
        """The rows that a slice, a mask or indices choose."""
        return Masked(take_rows(self.values, rows), take_rows(self.valid, rows))

    def tolist(self) -> list[Any]:
        """The rows as Python objects, with None for null."""
        pairs = zip(self.values.tolist(), self.valid.tolist(), strict=True)
        return [value if valid else None for value, valid in pairs]

    def __getitem__(self, index: int | Rows) -> Any:
        if not isinstance(index, int | np.integer):
            return self.take(index)
        return self.values[index] if self.valid[int(index)] else None

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Masked, (self.values, self.valid)

    def __repr__(self) -> str:
        nulls = len(self) - int(self.valid.sum())
        return f"<Masked: {len(self)} rows of {describe_column(self.values)}, {nulls} null>"


class Arrays(Sequence[NDArray[Any]]):
    """One array a row, for tensors whose shape or dtype may differ between rows.

    `dtype` is the type that every row has, where that is known before any row is seen; else None.
    """

    __slots__ = ("_arrays", "dtype")

    def __init__(self, arrays: Iterable[Any] = (), dtype: Any = None) -> None:
        self._arrays: list[NDArray[Any]] = [np.asarray(array) for array in arrays]
        self.dtype: np.dtype[Any] | None = None if dtype is None else np.dtype(dtype)

    def __len__(self) -> int:
        return len(self._arrays)

    @property
    def nbytes(self) -> int:
        """The size of all the arrays."""
        strings = (array for array in self._arrays if array.dtype == object)
        return sum(a.nbytes for a in self._arrays) + sum(len(value) for a in strings for value in a.flat)

    def take(self, rows: Rows) -> Arrays:
        """The rows that a slice, a mask or indices choose. The arrays are not copied."""
        return Arrays([self._arrays[row] for row in row_numbers(rows, len(self)).tolist()], self.dtype)

    def stack(self) -> NDArray[Any]:
        """One array of shape `(rows, ...)`. Raises ValueError unless all rows have one shape and dtype."""
        forms = list(dict.fromkeys(f"{array.dtype} {array.shape}" for array in self._arrays))
        if len(forms) > 1:
            raise ValueError(f"cannot stack rows that differ: {forms[0]} and {forms[1]}")
        return np.stack(self._arrays) if forms else np.empty(0, self.dtype)

    def tolist(self) -> list[Any]:
        """The rows as nested lists."""
        return [array.tolist() for array in self._arrays]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.stack(), dtype)

    @overload
    def __getitem__(self, index: int) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, index: Rows) -> Arrays: ...
    def __getitem__(self, index: int | Rows) -> NDArray[Any] | Arrays:
        return self._arrays[index] if isinstance(index, int | np.integer) else self.take(index)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrays, (self._arrays, self.dtype)

    def __repr__(self) -> str:
        return f"<Arrays: {len(self)} rows, {self.nbytes} bytes>"


def take_rows(column: Column, rows: Rows) -> Any:
    """The rows of `column` that a slice (without copying), a mask or indices choose."""
    if not isinstance(column, np.ndarray):
        return column.take(rows)
    if isinstance(rows, slice):
        return column[rows]
    if not (isinstance(rows, np.ndarray) and rows.dtype == np.int64 and rows.ndim == 1):
        rows = row_numbers(rows, len(column))
    return column.take(rows, axis=0)


_IMAGE_HOLDERS = frozenset([EncodedImages, Ragged, Masked])
_NBYTES = operator.attrgetter("nbytes")


def leaf_of(column: Column) -> Column:
    """The column inside any `Ragged` and `Masked`."""
    while isinstance(column, (Ragged, Masked)):
        column = column.values
    return column


def has_images(columns: Mapping[str, Column]) -> bool:
    """Whether any column holds images that are still encoded."""
    if _IMAGE_HOLDERS.isdisjoint(map(type, columns.values())):
        return False
    return EncodedImages in map(type, map(leaf_of, columns.values()))


def nbytes_of(columns: Mapping[str, Column]) -> int:
    """The size of all columns."""
    return sum(map(_NBYTES, columns.values()))


def widened(array: NDArray[Any]) -> NDArray[Any]:
    """An array of one of ml_dtypes' types, which few libraries know, in a plain type that holds it."""
    if array.dtype.type.__module__ == "numpy":
        return array
    name = array.dtype.name
    return array.astype("float32" if "float" in name else "uint8" if name.startswith("u") else "int8")


def describe_column(column: Column) -> str:
    """A column's type in words, for messages."""
    if isinstance(column, Ragged | Masked):
        return f"{'ragged' if isinstance(column, Ragged) else 'nullable'} {describe_column(column.values)}"
    if isinstance(column, Arrays):
        return "arrays"
    if isinstance(column, EncodedImages):
        return column._describe()
    name = "string" if isinstance(column, Strings) else "bytes" if isinstance(column, Bytes) else column.dtype
    return f"{name} {column.shape[1:]}" if len(column.shape) > 1 else str(name)


def concat_columns(columns: Sequence[Column]) -> Any:
    """The rows of all `columns` in order. Raises ValueError if their types differ."""
    # A column of no rows has no say in the type: a transform's empty list has none.
    parts: list[Any] = [column for column in columns if len(column)]
    if len(parts) < 2:
        return parts[0] if parts else next((c for c in columns if not is_untyped(c)), columns[0])
    first = parts[0]
    if any(isinstance(part, Masked) for part in parts):
        return _concat_masked(parts)
    for part in parts:
        if (
            type(part) is not type(first)
            or (isinstance(first, np.ndarray | Bytes) and part.shape[1:] != first.shape[1:])
            or (isinstance(first, np.ndarray) and part.dtype != first.dtype)
            or (isinstance(first, EncodedImages) and part._describe() != first._describe())
        ):
            raise ValueError(f"cannot join rows of {describe_column(first)} and of {describe_column(part)}")
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, Bytes | EncodedImages):
        return first._concat(parts)
    if isinstance(first, Ragged):
        splits = splits_of(np.concatenate([part.row_lengths() for part in parts]))
        return Ragged(concat_columns([part.values for part in parts]), splits)
    same_dtype = all(part.dtype is not None and part.dtype == first.dtype for part in parts)
    return Arrays(itertools.chain(*parts), first.dtype if same_dtype and first.dtype is not None else None)


def _concat_masked(parts: list[Any]) -> Masked:
    masked = [part if isinstance(part, Masked) else Masked(part, np.ones(len(part), bool)) for part in parts]
    # Nor do rows that are all null: a list of None has no type either.
    model = min(masked, key=lambda part: (not part.valid.any(), is_untyped(part))).values
    values = [
        part.values
        if part.valid.any()
        or (describe_column(part.values) == describe_column(model) and not is_untyped(part))
        else take_rows(model, np.zeros(len(part), np.int64))
        for part in masked
    ]
    return Masked(concat_columns(values), np.concatenate([part.valid for part in masked]))


def with_nulls(column: Column, valid: NDArray[np.bool_]) -> Column:
    """`column` with a null wherever `valid` is false. It is `Masked` only if it then holds one."""
    if isinstance(column, Masked):
        column, valid = column.values, valid & column.valid
    return column if valid.all() else Masked(column, valid)


def coded(categories: Column, codes: NDArray[Any], valid: NDArray[np.bool_]) -> Column:
    """The column whose rows are the categories that `codes` number, or null."""
    codes = np.where(valid, codes, 0).astype(np.int64)
    if len(categories):
        return with_nulls(take_rows(categories, codes), valid)
    return with_nulls(np.zeros(len(codes), UNTYPED), valid)


def is_untyped(column: Column) -> bool:
    """Whether this came from nothing but None and `[]`, so that its float64 means nothing."""
    empty = not len(column)
    while isinstance(column, Ragged | Masked):
        empty = empty or (not column.valid.any() if isinstance(column, Masked) else not len(column.values))
        column = column.values
    return empty and isinstance(column, np.ndarray) and column.dtype.metadata == UNTYPED.metadata


def _listed(values: Any) -> Any:
    """A list that was given to `Ragged` or `Masked` as a column, and anything else as it is."""
    if not isinstance(values, list | tuple):
        return values
    from streamrec.decode._convert import as_column

    return as_column(values)
