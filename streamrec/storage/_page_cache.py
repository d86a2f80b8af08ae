"""Making sure that a second read of a file sees what its storage holds."""

from __future__ import annotations

import mmap
import os

_LARGEST_FOLIO = 2 << 20  # Linux caches pages in aligned groups, and keeps one that is only partly dropped.


def drop(fd: int, span: range) -> None:
    os.posix_fadvise(fd, *_aligned(span, _LARGEST_FOLIO), os.POSIX_FADV_DONTNEED)


def agrees_with_disk(fd: int, span: range) -> bool:
    """Whether a read of `span` that bypasses the page cache gives the same as one through it."""
    start, size = _aligned(span, mmap.PAGESIZE)
    try:
        direct = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)
        with open(direct, "rb", buffering=0), mmap.mmap(-1, size) as stored:  # A map is aligned.
            return stored[: os.preadv(direct, [stored], start)] == os.pread(fd, size, start)
    except OSError:  # Not every file system has direct reads.
        return False


def _aligned(span: range, step: int) -> tuple[int, int]:
    """The start and size of the whole steps that cover `span`."""
    start = span.start - span.start % step
    return start, span.stop - start + -span.stop % step
