"""Reading strings from a bundle's data files, a chunk at a time.

The layout is each length as a varint, the CRC of the lengths, then each string.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import google_crc32c
import numpy as np

from streamrec import _kernel
from streamrec._errors import CorruptError
from streamrec.checkpoint._catalog import Piece
from streamrec.checkpoint._files import read_exactly
from streamrec.checkpoint._numbers import CHUNK_SIZE, check_crc
from streamrec.checkpoint._slices import box_shape
from streamrec.decode._tensor_proto import Array, split_strings
from streamrec.decode._varint import read_varints
from streamrec.storage._blocking import RandomFile

ByteOrder = Literal["big", "little"]

_LENGTHS_STEP = 1 << 16
_LONGEST_VARINT = 10


def read_strings(file: RandomFile, piece: Piece, wanted: range, order: ByteOrder, check_all: bool) -> Array:
    """The `wanted` strings of a piece. Its CRC is checked if that is all of them, or with `check_all`."""
    count, end = math.prod(box_shape(piece.box)), piece.offset + piece.size
    position, crc = piece.offset, 0
    total = before = 0
    lengths: list[int] = []
    for first in range(0, count, _LENGTHS_STEP):
        step = min(_LENGTHS_STEP, count - first)
        try:
            found, used = read_varints(
                read_exactly(file, position, min(_LONGEST_VARINT * step, end - position)), step
            )
        except ValueError:
            raise CorruptError("the lengths of its strings are malformed") from None
        position += used
        if (total := total + sum(found)) > piece.size:
            break
        crc = _kernel.crc32c(checksummed_lengths(found, order), crc)
        start, stop = max(0, wanted.start - first), max(0, wanted.stop - first)
        before += sum(found[:start])
        lengths += found[start:stop]
    if position + 4 + total != end:
        raise CorruptError(f"the lengths of its strings do not add up to its size of {piece.size} bytes")
    stored = read_exactly(file, position, 4)
    check_crc(crc, int.from_bytes(stored, order))
    crc, position = google_crc32c.extend(crc, stored), position + 4

    if check_all:
        crc = pass_over(file, position, position + before, crc)
    position += before
    strings, done = np.empty(len(lengths), object), 0
    for run in _runs(lengths):
        data = read_exactly(file, position, sum(run))
        strings[done : done + len(run)] = split_strings(data, 0, run)
        crc, position, done = _kernel.crc32c(data, crc), position + len(data), done + len(run)
    if check_all or len(wanted) == count:
        check_crc(pass_over(file, position, end, crc), piece.crc)
    return strings


def checksummed_lengths(lengths: list[int], order: ByteOrder) -> bytes:
    """String lengths as the CRC takes them: 32 bits, as in the old layout, or 64 for one that needs it."""
    if max(lengths, default=0) < 1 << 32:
        return np.array(lengths, ">u4" if order == "big" else "<u4").tobytes()
    return b"".join(length.to_bytes(4 if length < 1 << 32 else 8, order) for length in lengths)


def _runs(lengths: list[int]) -> Iterator[list[int]]:
    """As many strings as fill a chunk. A larger one is alone, so that it needs no copy."""
    first = size = 0
    for number, length in enumerate(lengths):
        if number > first and (size + length > CHUNK_SIZE or number - first == _LENGTHS_STEP):
            yield lengths[first:number]
            first, size = number, 0
        size += length
    yield lengths[first:]


def pass_over(file: RandomFile, start: int, end: int, crc: int) -> int:
    """Extend `crc` over a range of the file, a chunk at a time."""
    for position in range(start, end, CHUNK_SIZE):
        crc = _kernel.crc32c(read_exactly(file, position, min(CHUNK_SIZE, end - position)), crc)
    return crc
