"""Finding the next frame after damage. It is a heuristic: a payload can hold valid frames of its own."""

from __future__ import annotations

from streamrec import _kernel
from streamrec.records._frames import Break, Signal
from streamrec.records._header import (
    FRAME_OVERHEAD,
    HEADER_SIZE,
    claimed_length,
    payload_is_intact,
    payload_length,
)
from streamrec.records._window import Steps, Window

_STEP = 256 << 10
_CANDIDATES_A_CALL = 256
# Payload bytes that may be checked in vain: this many, and some more for each byte searched.
_FIRST_ALLOWANCE = 128 << 10
_ALLOWANCE_A_BYTE = 16


def find_frame(window: Window, max_record_size: int) -> Steps[None]:
    """Consume everything before the next frame, or before the end, in linear time.

    A frame is a valid header with either another header after its payload, or a payload that matches its CRC.
    """
    origin, checked, candidates = window.offset, 0, 0
    while True:
        if not (yield from window.hold(HEADER_SIZE, _STEP)):
            window.take(HEADER_SIZE)
            if not isinstance(window.barrier, Break):
                return
            window.barrier = None
            yield Signal.AGAIN
            continue
        end = min(window.hi, window.lo + _STEP)
        found = _kernel.find_header(window.buffer, window.lo, end)
        if found < 0:
            window.lo = end - HEADER_SIZE + 1
            yield Signal.AGAIN
            continue
        window.lo = found
        size = claimed_length(window.peek(HEADER_SIZE)) + FRAME_OVERHEAD
        # Asking for twice the need keeps the copying linear when candidates overlap.
        if size - FRAME_OVERHEAD <= max_record_size and (yield from window.hold(size, 2 * size + _STEP)):
            if checked + size <= _FIRST_ALLOWANCE + _ALLOWANCE_A_BYTE * (window.offset - origin):
                if payload_is_intact(window.peek(size)):
                    return
                checked += size
            yield from window.hold(size + HEADER_SIZE, 2 * size + _STEP)
            if window.held == size or payload_length(window.peek(HEADER_SIZE, size)) is not None:
                return
        window.lo += 1
        candidates += 1
        if candidates % _CANDIDATES_A_CALL == 0:
            yield Signal.AGAIN
