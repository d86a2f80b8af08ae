"""The slices of a partitioned tensor: their keys, their boxes, and whether they fill the tensor."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from streamrec import _proto
from streamrec._errors import CorruptError, LimitError

MAX_CELLS = 1 << 26

Box: TypeAlias = tuple[tuple[int, int], ...]  # Start and stop in each dimension.


def whole(shape: Sequence[int]) -> Box:
    return tuple([(0, size) for size in shape])


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def show_box(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def box_of(stored: _proto.TensorSliceProto, shape: tuple[int, ...]) -> Box:
    if len(stored.extent) != len(shape):
        raise CorruptError(f"a slice has {len(stored.extent)} dimensions, but the shape is {list(shape)}")
    box = tuple(
        (start, start + (size if length == -1 else length))
        for (start, length), size in zip(_extents(stored), shape, strict=True)
    )
    if not all(0 <= start <= stop <= size for (start, stop), size in zip(box, shape, strict=True)):
        raise CorruptError(f"slice {show_box(box)} lies outside the shape {list(shape)}")
    return box


def slice_key(name: bytes, stored: _proto.TensorSliceProto) -> bytes:
    """The table key of a slice, in an encoding that sorts as its parts do."""
    escaped = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in name.split(b"\x00"))
    rank = len(stored.extent)
    numbers = (_signed(number) for extent in _extents(stored) for number in extent)
    return b"".join([b"\x00", escaped, b"\x00\x01", bytes([1, rank]) if rank else b"\x00", *numbers])


def check_cover(shape: tuple[int, ...], boxes: Sequence[Box]) -> None:
    """Raise `CorruptError`, naming the range, unless each element is in exactly one box."""
    if 0 in shape or list(boxes) == [whole(shape)]:
        return
    solid = [box for box in boxes if 0 not in box_shape(box)]
    # The edges of the boxes cut the tensor into a grid of cells, each wholly inside or outside any box.
    edges = [sorted({0, size}.union(*(box[axis] for box in solid))) for axis, size in enumerate(shape)]
    grid = [len(cuts) - 1 for cuts in edges]
    if math.prod(grid) > MAX_CELLS:
        reason = f"the edges of its slices cut it into more than the limit of {MAX_CELLS} cells"
        raise LimitError(reason, limit=MAX_CELLS)
    covered = np.zeros(grid, bool)
    for box in solid:
        cells: Any = [
            slice(*(bisect_left(cuts, edge) for edge in span)) for cuts, span in zip(edges, box, strict=True)
        ]
        if covered[*cells, ...].any():
            raise CorruptError(f"slice {show_box(box)} overlaps another")
        covered[*cells, ...] = True
    if not covered.all():
        first = np.unravel_index(covered.argmin(), grid)
        gap = tuple((cuts[cell], cuts[cell + 1]) for cuts, cell in zip(edges, first, strict=True))
        raise CorruptError(f"no slice holds {show_box(gap)}")


def _extents(stored: _proto.TensorSliceProto) -> list[tuple[int, int]]:
    return [(each.start, each.length) if each.HasField("length") else (0, -1) for each in stored.extent]


def _signed(number: int) -> bytes:
    """Big-endian in as few bytes as give seven bits each; that many leading bits are flipped."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ flipped).to_bytes(size, "big")
