"""Arrays that are stored as their own bytes, for the spec `Raw`."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import splits_of
from streamrec.decode._cells import BadCell, cell_of
from streamrec.decode._columns import Arrays, Column, Ragged

MAX_INFLATED_SIZE = 1 << 30
"""Bytes that one column of a batch inflates to, where its spec does not say how large an array is."""

_MAX_RANK = 31

Shape = tuple[int, ...]


def raw_arrays(
    data: NDArray[np.uint8],
    lengths: NDArray[np.int64],
    splits: NDArray[np.int64],
    dtype: np.dtype[Any],
    shape: Shape | list[Shape],
) -> Column:
    """The arrays that lie back to back in `data`, all of one shape or each of its own.

    `splits` says which cell each belongs to.
    """

    def refuse(number: int, expected: str, its_shape: Shape) -> BadCell:
        reason = f"expected {expected} bytes for {dtype.name} of shape {its_shape}, found {lengths[number]}"
        return BadCell(cell_of(splits, number), reason)

    values = np.ndarray(int(lengths.sum()) // dtype.itemsize, dtype, data)
    if dtype == np.bool_:
        np.minimum(data, 1, out=data)  # numpy misbehaves on other bytes.
    if isinstance(shape, list):
        for number, (its_shape, length) in enumerate(zip(shape, lengths.tolist(), strict=True)):
            if (size := math.prod(its_shape) * dtype.itemsize) != length:
                raise refuse(number, str(size), its_shape)
        return _each_in_shape(values, lengths, shape)
    size = abs(math.prod(shape)) * dtype.itemsize
    is_open = -1 in shape
    if (wrong := lengths % size != 0 if is_open else lengths != size).any():
        raise refuse(int(wrong.argmax()), f"a multiple of {size}" if is_open else str(size), shape)
    if not is_open:
        return values.reshape(len(lengths), *shape)
    if shape[0] == -1:
        return Ragged(values.reshape(shape), splits_of(lengths // size))
    return _each_in_shape(values, lengths, [shape] * len(lengths))


def _each_in_shape(values: NDArray[Any], lengths: NDArray[np.int64], shapes: list[Shape]) -> Arrays:
    ends = splits_of(lengths // values.itemsize).tolist()
    return Arrays((values[ends[n] : ends[n + 1]].reshape(s) for n, s in enumerate(shapes)), values.dtype)


def stored_shapes(sizes: Ragged, cells: Ragged, name: str) -> list[Shape]:
    """The shape of each array in `cells`. A cell of `sizes` has those of its arrays, one after another."""
    shapes: list[Shape] = []
    for cell, (its_sizes, count) in enumerate(zip(sizes.tolist(), cells.row_lengths().tolist(), strict=True)):
        rank = len(its_sizes) // max(count, 1)
        if rank * count != len(its_sizes) or rank > _MAX_RANK:
            raise BadCell(
                cell,
                f"expected {count} shape{'s' * (count != 1)} of at most {_MAX_RANK} sizes in {name!r},"
                f" found {len(its_sizes)} sizes",
            )
        for number in range(count):
            shape = tuple(its_sizes[number * rank : (number + 1) * rank])
            # Beside a zero, sizes of any product would match the bytes, and numpy has no such arrays.
            if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >> 56:
                raise BadCell(cell, f"{name!r} holds {shape}, which is not the shape of an array")
            shapes.append(shape)
    return shapes


def inflated(cells: Ragged, size: int | None) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The content of the zlib streams in `cells`, back to back, and the length of each.

    `size` is the length that each should have, if that is known.
    """
    data, lengths = bytearray(), []
    for number, stream in enumerate(cells.values._memoryviews()):
        room = MAX_INFLATED_SIZE - len(data) if size is None else size
        inflater = zlib.decompressobj()
        try:
            content = inflater.decompress(stream, room + 1)
        except zlib.error as error:
            raise BadCell(cell_of(cells.row_splits, number), f"it is not a zlib stream: {error}") from None
        if len(content) > room or not inflater.eof:
            cell = cell_of(cells.row_splits, number)
            if len(content) <= room:
                raise BadCell(cell, "its zlib stream is cut short")
            if size is not None:
                raise BadCell(cell, f"expected {size} bytes in its zlib stream, found more")
            reason = f"the arrays of one batch inflate past the limit of {MAX_INFLATED_SIZE} bytes"
            raise BadCell(cell, f"{reason}; lower batch_size", MAX_INFLATED_SIZE)
        data += content
        lengths.append(len(content))
    return np.frombuffer(data, np.uint8), np.array(lengths, np.int64)
