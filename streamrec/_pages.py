"""Large buffers whose memory goes back to the system as soon as they are dropped.

malloc keeps a freed buffer for the thread that made it. So one that is made again and again, each time on
whichever thread of a pool is free, ends up costing its size once for every thread.
"""

from __future__ import annotations

import mmap
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T", bound=np.generic)

_LEAST_MAPPED = 64 << 10


def _allocate(size: int) -> memoryview:
    is_large = size >= _LEAST_MAPPED
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if is_large else bytearray(size))


def zeros(count: int, dtype: type[_T]) -> NDArray[_T]:
    return np.frombuffer(_allocate(count * np.dtype(dtype).itemsize), dtype)


def joined(pieces: list[bytes | memoryview]) -> memoryview:
    """It empties the list as it goes, so that the bytes are never there twice."""
    whole = _allocate(end := sum(map(len, pieces)))
    while pieces:
        piece = pieces.pop()
        whole[end - len(piece) : end] = piece
        end -= len(piece)
    return whole
