"""Open files: descriptors that outlive the calls on them, and the check that a file has not changed."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from streamrec import _kernel
from streamrec.storage._buffered import Buffer
from streamrec.storage._entry import Entry
from streamrec.storage._retry import FileChanged

_T = TypeVar("_T")

WITNESS_BYTES = 512
COARSEST_MTIME_SECONDS = 2

# File systems that have no block device of their own, and still need no server.
_LOCAL_FILE_SYSTEMS = frozenset({"bcachefs", "btrfs", "overlay", "ramfs", "rootfs", "tmpfs", "zfs"})


def file_system_type(device: int) -> str | None:
    """The type of the mounted file system on `device`, without a FUSE subtype. Only Linux tells."""
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n"):
            fields = line.split(" ")
            if fields[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return fields[fields.index("-", 6) + 1].partition(".")[0]
    return None


class FileSystems:
    """Tells files on this machine's own disks and memory from those on mounts, where any call may hang.

    It remembers its answers, so it is for one read: the number of a device is reused after an unmount.
    """

    def __init__(self) -> None:
        self._is_local: dict[int | None, bool] = {None: False}

    def is_local(self, entry: Entry) -> bool:
        if (known := self._is_local.get(entry.device)) is None:
            assert entry.device is not None
            # The layers of an overlay, and the subvolumes of btrfs, have devices that are not mounted.
            kind = None if os.major(entry.device) else file_system_type(entry.device)
            known = self._is_local[entry.device] = sys.platform == "linux" and kind in (
                None,
                *_LOCAL_FILE_SYSTEMS,
            )
        return known


class Witness:
    """What is known of a file that is being read. This is the one check of whether it is still that file.

    A file may grow, and its inode number does not survive a remount. So it has changed if it has shrunk,
    if it has the same size and a later mtime, or if the first or the latest bytes that were read differ.
    """

    def __init__(self, listed: Entry | None = None, *, is_whole: bool = True) -> None:
        """A file that is read whole may be replaced between its listing and its opening, but not be cut."""
        self.status = 0, math.inf  # Its size and mtime.
        if listed is not None:
            self.status = listed.size or 0, math.inf if is_whole or listed.mtime is None else listed.mtime
        self._is_listed = listed is not None
        self._pinned_by = (listed and listed.pinned_by) or ()
        self._samples: list[tuple[int, bytes]] = []

    def note(self, offset: int, view: Buffer, count: int) -> None:
        if count:
            start = max(0, count - WITNESS_BYTES)
            data = memoryview(view).cast("B")
            first = self._samples[0] if self._samples else (offset, bytes(data[: count - start]))
            self._samples = [first, (offset + start, bytes(data[start:count]))]

    def check(self, fd: int, path: str, *, is_new_descriptor: bool) -> None:
        found = os.fstat(fd)
        if stat.S_ISDIR(found.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        (size, mtime), status = self.status, (found.st_size, found.st_mtime)
        if (self._samples or self._is_listed) and (is_new_descriptor or status != self.status):
            is_rewritten = found.st_size == size and found.st_mtime - mtime > COARSEST_MTIME_SECONDS
            samples = (*self._samples, *(self._pinned_by if status != self.status else ()))
            if (
                is_rewritten
                or found.st_size < size
                or any(os.pread(fd, len(data), offset) != data for offset, data in samples)
            ):
                raise FileChanged.at(path)
        self.status = status


class Descriptor:
    """A file descriptor that is closed by the last call to use it, so never under a running one."""

    def __init__(self, path: str, *, is_local: bool = False) -> None:
        self.path = path
        self.offset = 0  # Of the next `readinto`.
        self._is_local = is_local
        self._fd = -1
        self._lock = threading.Lock()
        self._users = 0
        self._closing = False

    @property
    def busy(self) -> bool:
        return self._users > 0

    def open(self, witness: Witness | None = None) -> None:
        def open_and_check(_: int) -> None:
            self._fd = os.open(self.path, os.O_RDONLY)
            if witness:
                witness.check(self._fd, self.path, is_new_descriptor=True)

        try:
            self.use(open_and_check)
        except BaseException:
            self.close()
            raise

    def readinto(self, view: Buffer) -> int:
        return self.readinto_at(self.offset, view)

    def readinto_at(self, offset: int, view: Buffer) -> int:
        return self.use(lambda fd: os.preadv(fd, [view], offset))

    def read_cached(self, offset: int, view: Buffer) -> int:
        """Raises BlockingIOError rather than wait for storage.

        Some file systems, such as tmpfs and overlayfs, cannot tell what is cached. A local one is just read.
        """
        try:
            return self.use(lambda fd: _kernel.read_cached(fd, view, offset))
        except OSError as error:
            if not (self._is_local and error.errno == errno.EOPNOTSUPP):
                raise
        return self.readinto_at(offset, view)

    def check(self, witness: Witness) -> None:
        """Raise FileChanged if the open file is not what `witness` has seen."""
        self.use(lambda fd: witness.check(fd, self.path, is_new_descriptor=False))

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
