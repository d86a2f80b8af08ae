"""Open local files: descriptors that outlive the calls on them, and reopening that never mixes contents."""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Callable
from typing import TypeVar

from streamrec.storage._buffered import Buffer
from streamrec.storage._retry import FileChanged

_T = TypeVar("_T")

WITNESS_BYTES = 512
COARSEST_MTIME_SECONDS = 2


class Identity:
    """What is known of a file that is being read, to tell whether its path still leads to it.

    Inode numbers do not survive a remount, and the file may have grown, so this compares the first and
    the latest bytes that were read.
    """

    def __init__(self) -> None:
        self.status: os.stat_result | None = None
        self._witnesses: list[tuple[int, bytes]] = []

    def note(self, offset: int, view: Buffer, count: int) -> None:
        if count:
            start = max(0, count - WITNESS_BYTES)
            data = memoryview(view).cast("B")
            first = self._witnesses[0] if self._witnesses else (offset, bytes(data[: count - start]))
            self._witnesses = [first, (offset + start, bytes(data[start:count]))]

    def check(self, fd: int, path: str) -> None:
        old, new = self.status, os.fstat(fd)
        if stat.S_ISDIR(new.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if old and self._witnesses:
            rewritten = new.st_size == old.st_size and new.st_mtime - old.st_mtime > COARSEST_MTIME_SECONDS
            if (
                rewritten
                or new.st_size < old.st_size
                or any(os.pread(fd, len(data), offset) != data for offset, data in self._witnesses)
            ):
                raise FileChanged.at(path)
        self.status = new


class Descriptor:
    """A file descriptor that is closed by the last call to use it, so never under a running one."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.offset = 0  # Of the next `readinto`.
        self._fd = -1
        self._lock = threading.Lock()
        self._users = 0
        self._closing = False

    @property
    def busy(self) -> bool:
        return self._users > 0

    def open(self, identity: Identity | None = None) -> None:
        def open_and_check(_: int) -> None:
            self._fd = os.open(self.path, os.O_RDONLY)
            if identity:
                identity.check(self._fd, self.path)

        try:
            self.use(open_and_check)
        except BaseException:
            self.close()
            raise

    def readinto(self, view: Buffer) -> int:
        return self.readinto_at(self.offset, view)

    def readinto_at(self, offset: int, view: Buffer, flags: int = 0) -> int:
        return self.use(lambda fd: os.preadv(fd, [view], offset, flags))

    def use(self, call: Callable[[int], _T]) -> _T:
        with self._lock:
            if self._closing:
                raise OSError(errno.ESTALE, "the file was closed", self.path)
            self._users += 1
        try:
            return call(self._fd)
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = self.path
            raise
        finally:
            with self._lock:
                self._users -= 1
            if self._closing:
                self.close()

    def close(self) -> None:
        """May block on a mount, unless `busy`."""
        with self._lock:
            self._closing = True
            if self._users or self._fd < 0:
                return
            fd, self._fd = self._fd, -1
        try:
            os.close(fd)
        except OSError:
            return  # A dead mount fails this too. Nothing was written, and the descriptor is gone.
