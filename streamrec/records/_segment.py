"""Reading a stretch of a plain file without knowing where its frames start, so that many can be read at once.

The first frame is a guess, since a payload can hold what looks like one. The caller uses a segment only if
the one before it ends exactly there, which proves the guess.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from streamrec import _kernel
from streamrec._kernel import ScanStatus
from streamrec.records._bundle import Bundle, Position
from streamrec.records._header import FRAME_OVERHEAD, HEADER_SIZE, claimed_length

ReadAt = Callable[[int, memoryview], int | None]


def read_segment(
    read_at: ReadAt, start: int, length: int, capacity: int, verify: bool, max_record_size: int
) -> Bundle | None:
    """The frames that seem to start within `length` bytes of `start`, unnumbered, in `capacity` bytes.

    It stops before anything unusual, and leaves that to a `FrameReader`.
    """
    buffer = _kernel.allocate(capacity)
    filled = read_at(start, buffer.data[: length + HEADER_SIZE]) or 0
    first = _kernel.find_short_header(buffer, 0, filled)
    if first < 0:
        return None
    spans, stop, status = _kernel.scan_frames(
        buffer, first, filled, verify=verify, max_record_size=max_record_size
    )
    if status == ScanStatus.INCOMPLETE and stop < length and stop + HEADER_SIZE <= filled:
        end = min(stop + claimed_length(buffer.data[stop : stop + HEADER_SIZE]) + FRAME_OVERHEAD, capacity)
        filled += read_at(start + filled, buffer.data[filled:end]) or 0
        last, stop, _ = _kernel.scan_frames(
            buffer, stop, filled, verify=verify, max_record_size=max_record_size
        )
        spans = np.concatenate((spans, last))
    if stop == first:
        return None
    return Bundle(buffer, spans, start, Position(start + first), Position(start + stop))
