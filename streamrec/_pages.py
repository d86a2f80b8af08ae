"""Large buffers whose memory goes back to the system as soon as they are dropped.

malloc keeps a freed buffer for the thread that made it. So one that is made again and again, each time on
whichever thread of a pool is free, ends up costing its size once for every thread.
"""

from __future__ import annotations

import mmap
from collections.abc import Sequence

_LEAST_MAPPED = 64 << 10


def allocate(size: int) -> memoryview:
    """Zeroed bytes."""
    is_large = size >= _LEAST_MAPPED
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if is_large else bytearray(size))


def joined(pieces: Sequence[bytes | memoryview]) -> memoryview:
    whole, start = allocate(sum(map(len, pieces))), 0
    for piece in pieces:
        whole[start : (start := start + len(piece))] = piece
    return whole
