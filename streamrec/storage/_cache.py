"""`cache_dir`: local copies of the parts of remote and mounted files that have been read.

Each version of a file has one sparse copy, named by a hash of its location and version, so a stale copy is
never found. A copy starts with a table that has a checksum for each piece, and the pieces follow at their own
offsets. Every read checks them, or the checksums of the records in them, so a piece that is absent, half
written or damaged is simply a miss. That is why readers need no lock, and nothing is ever synced.

Writers take a lock on the file `usage`, which holds the space that the copies take. When that would pass the
limit, they measure the folder and remove the copies that were used longest ago. No failure here is an error.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import struct
import time
from collections.abc import Iterator

from streamrec import _kernel
from streamrec._errors import printable
from streamrec.storage._buffered import Buffer
from streamrec.storage._settings import Cache

PIECE = 128 << 10

_FOLDER = ".streamrec-cache-1"  # Hidden, so that no source lists it. The number is the format's version.
_COPY_NAME = re.compile(r"[0-9a-f]{40}")
_PRESENT = 1 << 32  # Set in a table's entry beside the checksum, so that a hole matches no piece.
_BLOCK = 4096
_LARGE_PAGE = 2 << 20  # Linux keeps aligned writes in large pages, which are quicker to read back.
_LOCK_SECONDS = 1.0
_FREED_SHARE = 0.05  # Of the limit, beyond what is needed, so that the folder is not measured at each write.

_warned: set[str] = set()


class Copy:
    """The cached pieces of one version of a file. Any thread may use it, and it holds nothing open."""

    def __init__(self, cache: Cache, identity: str, size: int) -> None:
        digest = hashlib.sha256(f"{identity}\0{size}".encode(errors="surrogateescape"))
        self.size = size
        self._limit = cache.size
        self._folder = os.path.join(cache.folder, _FOLDER)
        self.path = os.path.join(self._folder, digest.hexdigest()[:40])
        self._seed = int.from_bytes(digest.digest()[-4:])
        alignment = _LARGE_PAGE if size >= 16 * _LARGE_PAGE else _BLOCK
        self.data_start = _whole_blocks(8 * -(-size // PIECE), alignment)
        self._is_touched = False

    def _entry(self, number: int, *parts: Buffer) -> int:
        crc = (self._seed + number) & 0xFFFFFFFF  # So that no piece passes for another.
        for part in parts:
            crc = _kernel.crc32c(part, crc)
        return _PRESENT | crc

    def readinto(self, offset: int, view: memoryview) -> int:
        """Fill `view` up to the first piece that is not cached, and give the number of bytes."""
        end = min(offset + len(view), self.size)
        try:
            fd = os.open(self.path, os.O_RDONLY)
            try:
                count = self._read_checked(fd, offset, view[: end - offset]) if offset < end else 0
                if count and not self._is_touched:
                    self._is_touched = True
                    with contextlib.suppress(OSError):
                        os.utime(fd)
                return count
            finally:
                os.close(fd)
        except OSError:
            return 0

    def _read_checked(self, fd: int, offset: int, view: memoryview) -> int:
        end = offset + len(view)
        first, last = offset // PIECE, (end - 1) // PIECE
        table = os.pread(fd, 8 * (last + 1 - first), 8 * first)
        entries = struct.unpack_from(f"<{len(table) // 8}Q", table)
        if not (entries and entries[0]):
            return 0
        # A checksum covers a whole piece, so the ends of the outer two are read as well.
        before = bytearray(offset - first * PIECE)
        after = bytearray(min((last + 1) * PIECE, self.size) - end)
        got = os.preadv(fd, [before, view, after], self.data_start + first * PIECE)
        done = 0
        for number, entry in enumerate(entries, first):
            stop = min((number + 1) * PIECE, end) - offset
            parts = before if number == first else b"", view[done:stop], after if number == last else b""
            is_read = min((number + 1) * PIECE, self.size) - first * PIECE <= got
            if not is_read or entry != self._entry(number, *filter(len, parts)):
                break
            done = stop
        return done

    def store(self, offset: int, data: Buffer) -> None:
        """Keep the whole pieces of `data`, which starts where a piece does."""
        view = memoryview(data)
        if offset + len(view) != self.size:
            view = view[: len(view) - len(view) % PIECE]
        if not view:
            return
        first = offset // PIECE
        starts = range(0, len(view), PIECE)
        entries = [self._entry(first + start // PIECE, view[start : start + PIECE]) for start in starts]
        table = struct.pack(f"<{len(entries)}Q", *entries)
        try:
            with self._room(_whole_blocks(len(view)) + _whole_blocks(len(table)) + _BLOCK) as has_room:
                if has_room:
                    fd = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
                    try:
                        os.pwrite(fd, view, self.data_start + offset)
                        os.pwrite(fd, table, 8 * first)
                    finally:
                        os.close(fd)
        except OSError as error:
            if self._folder not in _warned:
                _warned.add(self._folder)
                logging.getLogger("streamrec").warning(
                    "%s cannot be written (%s), so reads go on without caching",
                    printable(self._folder),
                    error.strerror,
                )

    def drop(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    @contextlib.contextmanager
    def _room(self, size: int) -> Iterator[bool]:
        """Hold the lock, and say whether `size` more bytes may be written."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        usage = os.open(os.path.join(self._folder, "usage"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not _lock(usage):
                yield False
                return
            stored = os.pread(usage, 20, 0)
            used = int(stored) if len(stored) == 20 and stored.isdigit() else self._limit
            if used + size > self._limit:
                used = self._evict(size)
            has_room = used + size <= self._limit
            os.pwrite(usage, b"%020d" % (used + size * has_room), 0)
            yield has_room
        finally:
            fcntl.flock(usage, fcntl.LOCK_UN)  # Closing is not enough if a fork has copied the descriptor.
            os.close(usage)

    def _evict(self, needed: int) -> int:
        """Make room by removing other copies, unless this one alone fills the cache. Gives the space used."""
        copies = []
        with os.scandir(self._folder) as items:
            for item in items:
                with contextlib.suppress(FileNotFoundError):
                    if _COPY_NAME.fullmatch(item.name):
                        status = item.stat(follow_symlinks=False)
                        copies.append((status.st_mtime_ns, item.path, status.st_blocks * 512))
        used = sum(size for _, _, size in copies)
        own = sum(size for _, path, size in copies if path == self.path)
        if used + needed > self._limit and (own + needed <= self._limit or used > self._limit):
            for _, path, size in sorted(copies):
                if used + needed <= self._limit * (1 - _FREED_SHARE):
                    break
                if path != self.path or own > self._limit:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(path)
                    used -= size
        return used


def _lock(fd: int) -> bool:
    """A process that is stopped while it holds the lock must not stop the others."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.002)
    return False


def _whole_blocks(size: int, block: int = _BLOCK) -> int:
    return -(-size // block) * block
