"""What the stages do to whole sets of columns: measure, join and reorder them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec.decode._bytes import Bytes, splits_of
from streamrec.decode._columns import Arrays, Column, Masked, Ragged, concat_columns, take_rows
from streamrec.decode._encoded_images import EncodedImages
from streamrec.engine._batch import join_columns
from streamrec.stages._rows import Columns, Piece

_BYTES_A_ROW = 16
_BYTES_A_STRING = 24


def running_bytes(columns: Columns, count: int) -> NDArray[np.int64]:
    """About how many bytes come before each row, and before the end.

    Groups of rows end by this, so it must not change. What a row adds depends only on its own values.
    """
    totals = np.arange(count + 1) * _BYTES_A_ROW
    for column in columns.values():
        totals += bytes_before(column, np.arange(count + 1))
    return totals


def bytes_before(column: Any, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    if isinstance(column, Ragged):
        return bytes_before(column.values, column.row_splits[rows])
    if isinstance(column, Masked):
        return bytes_before(column.values, rows)
    if isinstance(column, Arrays):
        return splits_of([array.nbytes for array in column])[rows]
    if isinstance(column, EncodedImages):
        return bytes_before(column.files, rows)
    values = rows * math.prod(column.shape[1:])
    if isinstance(column, np.ndarray):
        return values * column.itemsize
    return splits_of(column._spans[:, 2] + _BYTES_A_STRING)[values]


def joined(pieces: Sequence[Piece]) -> Columns:
    return join_columns([piece.columns() for piece in pieces], [piece.stop - piece.start for piece in pieces])


def picked(columns: Sequence[Column], rows: NDArray[np.int64]) -> Any:
    """The given rows of the columns, which are numbered as if they were laid end to end."""
    arrays: list[Any] = [column.values if isinstance(column, Ragged) else None for column in columns]
    first = arrays[0]
    if not all(
        isinstance(array, np.ndarray) and (array.dtype, array.shape[1:]) == (first.dtype, first.shape[1:])
        for array in arrays
    ) or not (item := first.itemsize * math.prod(first.shape[1:])):
        return take_rows(concat_columns(columns), rows)
    # Ragged numbers are copied once, a row at a time, by the kernel.
    splits = [column.row_splits for column in columns if isinstance(column, Ragged)]
    spans = np.empty((sum(map(len, columns)), 3), np.int64)
    spans[:, 0] = np.repeat(np.arange(len(columns)), list(map(len, columns)))
    spans[:, 1] = np.concatenate([each[:-1] for each in splits]) * item
    spans[:, 2] = np.concatenate([each[1:] for each in splits]) * item - spans[:, 1]
    data, offsets = _kernel.gather(list(map(as_bytes, arrays)), spans.take(rows, axis=0))
    return Ragged(data.view(first.dtype).reshape(-1, *first.shape[1:]), offsets // item)


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def released(columns: Columns, held: int) -> Columns:
    """Copy the byte strings, if they are a small part of the `held` bytes that they would keep alive."""
    if 2 * sum(strings.nbytes for column in columns.values() for strings in _strings_in(column)) >= held:
        return columns
    return {name: _compacted(column) for name, column in columns.items()}


def detached(column: Any) -> Any:
    """Copy the arrays that are small views of large ones, such as crops, and would keep those alive."""
    if isinstance(column, Ragged):
        return Ragged(detached(column.values), column.row_splits)
    if isinstance(column, Masked):
        return Masked(detached(column.values), column.valid)
    if isinstance(column, Arrays):
        return Arrays(map(detached, column), column.dtype)
    if isinstance(column, np.ndarray) and getattr(column.base, "nbytes", 0) > 4 * column.nbytes:
        return column.copy()
    return column


def _strings_in(column: Any) -> Iterator[Bytes]:
    while isinstance(column, Ragged | Masked):
        column = column.values
    if not isinstance(column, np.ndarray | Arrays):
        yield column


def _compacted(column: Any) -> Any:
    if isinstance(column, Ragged):
        return Ragged(_compacted(column.values), column.row_splits)
    if isinstance(column, Masked):
        return Masked(_compacted(column.values), column.valid)
    return column if isinstance(column, np.ndarray | Arrays) else column._compact()
