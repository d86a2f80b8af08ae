"""Reading and checking ranges of local files, in Python."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamrec._kernel._plain._frames import find_header, scan_frames
from streamrec._kernel._types import Buffer, FileRange, Footers, RangeRead, ScanStatus, Spans


def read_cached(fd: int, view: Buffer, offset: int) -> int:
    if not hasattr(os, "RWF_NOWAIT"):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
    return os.preadv(fd, [np.frombuffer(view, np.uint8).data], offset, os.RWF_NOWAIT)


def read_ranges(
    ranges: Sequence[FileRange], *, verify: bool, max_record_size: int, buffer_size: int, wait: bool
) -> tuple[tuple[NDArray[np.uint8], ...], Spans, Footers, list[RangeRead]]:
    """Each range gets a buffer of its own, and every read may wait."""
    buffers: list[NDArray[np.uint8]] = []
    spans, footers = [np.empty((0, 3), np.int64)], [np.empty((0, 2), np.int64)]
    found: list[RangeRead] = []
    for file, start, end, size, guess in ranges:
        if not 0 <= start <= end <= size < 1 << 50 or (isinstance(file, bytes) and b"\0" in file):
            raise ValueError(f"cannot read bytes {start} to {end} of the {size} in {file!r}")
        unknown = -1 if guess else start
        found.append((0, unknown, unknown, -1, 0.0))
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            fd = file if isinstance(file, int) else os.open(file, os.O_RDONLY | os.O_NONBLOCK)
            if fd is not file:
                opened.callback(os.close, fd)
            data, first = _frames_from(fd, start, end, size, guess, max_record_size)
            its_spans, its_footers, stop, _ = scan_frames(
                data, 0, len(data), base=first, verify=verify, max_record_size=max_record_size
            )
            status = os.fstat(fd)
            its_spans[:, 0] = len(buffers)
            buffers.append(np.frombuffer(bytearray(data), np.uint8))
            spans.append(its_spans)
            footers.append(its_footers)
            found[-1] = len(its_spans), first, first + stop, status.st_size, status.st_mtime
    return tuple(buffers), np.concatenate(spans), np.concatenate(footers), found


def _frames_from(fd: int, start: int, end: int, size: int, guess: bool, most: int) -> tuple[bytes, int]:
    """The bytes from the range's first frame to the end of its last, and where they start."""
    data, first = os.pread(fd, min(end + 11, size) - start, start), 0
    if guess:
        first = -1
        while (first := find_header(data, first + 1, len(data))) >= 0 and any(data[first + 3 : first + 8]):
            pass
        if first < 0:
            return b"", -1
    inside = max(first, min(end - start, len(data)))
    _, _, stop, status = scan_frames(data, first, inside, verify=False, max_record_size=most)
    if status == ScanStatus.INCOMPLETE and stop < end - start and len(data) - stop >= 12:
        length = 16 + int.from_bytes(data[stop : stop + 8], "little")
        if start + stop + length <= size and length <= most + 16:
            return data[first:stop] + os.pread(fd, length, start + stop), start + first
    return data[first:inside], start + first
