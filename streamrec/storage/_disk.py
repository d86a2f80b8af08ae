"""The backend for paths: local disks and mounts."""

from __future__ import annotations

import errno
import os
import stat
import threading
import time
from collections.abc import Iterable
from functools import partial

from streamrec import _kernel
from streamrec._threads import io_pool
from streamrec.storage._backend import Backend, Buffering
from streamrec.storage._buffered import Buffer, Input
from streamrec.storage._cache import Copy
from streamrec.storage._cached import CachedInput, CachedRanges
from streamrec.storage._entry import Entry, local_entry
from streamrec.storage._files import COARSEST_MTIME_SECONDS, Descriptor, FileSystems, Witness
from streamrec.storage._local import LocalInput
from streamrec.storage._random import RandomFile
from streamrec.storage._ranges import PinnedRanges, Ranges, RangesFile
from streamrec.storage._retry import Calls, Policy, retrying
from streamrec.storage._streams import Pipe
from streamrec.storage._urls import cache_of


class Disk(Backend):
    def file(self, location: str, name: str) -> Entry | None:
        """A FIFO or a device is a file too, but one that can be read only once."""
        status = _status(location)
        if status is None or stat.S_ISDIR(status.st_mode):
            return None
        if stat.S_ISREG(status.st_mode):
            return local_entry(location, name, status)
        return Entry(location, name, replayable=False, handle=Pipe(location))

    def is_folder(self, location: str) -> bool:
        status = _status(location)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def names(self, location: str) -> Iterable[str]:
        return os.listdir(location or ".")

    def head(self, location: str, size: int) -> bytes:
        fd = os.open(location, os.O_RDONLY | os.O_NONBLOCK)  # Opening a FIFO would wait for its writer.
        try:
            return os.pread(fd, size, 0)
        finally:
            os.close(fd)

    def open_random(self, location: str) -> RandomFile:
        if cached := _cached(location):
            return RangesFile(*cached)
        return _LocalFile(location)

    async def open_input(self, entry: Entry, policy: Policy, buffering: Buffering, *, fresh: range) -> Input:
        assert entry.location
        if cache_of(entry.location):
            calls, pinned = Calls(entry.path, policy.timeout), None if entry.pinned_by is None else entry
            look = partial(_cached, entry.location, pinned, fresh=bool(fresh))
            if cached := await retrying(lambda: calls.run(look), policy, entry.path):
                return CachedInput(*cached, policy, **buffering)
        file = LocalInput(entry, policy, **buffering)
        try:
            await file.open(fresh=fresh)
        except BaseException:
            await file.aclose()
            raise
        return file


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path or ".")
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return None


def _cached(
    path: str, pinned: Entry | None = None, *, fresh: bool = False
) -> tuple[CachedRanges, int] | None:
    """The cached ranges and the size of a file on a mount that is not being written, and is as `pinned`."""
    cache = cache_of(path)
    if cache is None:
        return None
    status = os.stat(path)
    is_still = time.time() - max(status.st_mtime, status.st_ctime) > COARSEST_MTIME_SECONDS
    if not (stat.S_ISREG(status.st_mode) and status.st_size and is_still):
        return None
    if FileSystems().is_local(local_entry(path, "", status)):
        return None
    if pinned and (pinned.size, pinned.mtime) != (status.st_size, status.st_mtime):
        return None
    version = _mounted_version(status)
    copy = Copy(cache, f"{os.path.abspath(path)}\0{version}", status.st_size)
    origin = PinnedRanges(_MountedRanges(path), version) if pinned else _MountedRanges(path)
    return CachedRanges(origin, version, copy, fresh=fresh), status.st_size


def _mounted_version(status: os.stat_result) -> str:
    """Without the inode's number, which does not survive a remount."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


class _MountedRanges(Ranges):
    """`version` is the file's after the latest read, so bytes of a file that has changed are not stored."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file: _LocalFile | None = None

    def read(self, offset: int, size: int) -> Buffer:
        file = self._file = self._file or _LocalFile(self.path)
        data, count = _kernel.allocate(size).data, 0
        while count < size and (step := file._read_some(offset + count, data[count:])):
            count += step
        self.version = _mounted_version(os.stat(self.path))
        return data[:count]

    def close(self) -> None:
        if self._file:
            io_pool.start(self._file.close)


class _LocalFile(RandomFile):
    def __init__(self, path: str) -> None:
        self.path = path
        self._witness = Witness()
        self._lock = threading.Lock()
        self._file: Descriptor | None = None
        self._closed = False
        self._open()
        self.size = self._witness.status[0]

    def _open(self) -> Descriptor:
        with self._lock:
            if self._closed:
                raise ValueError(f"{self.path} is closed")
            if self._file is None:
                file = Descriptor(self.path)
                file.open(self._witness)
                self._file = file
            return self._file

    def _read_some(self, offset: int, view: memoryview) -> int:
        file = self._file or self._open()
        try:
            count = file.readinto_at(offset, view) if offset < 1 << 62 else 0
        except OSError:
            if self._file is file:
                self._file = None
            file.close()
            raise
        self._witness.note(offset, view, count)
        return count

    def close(self) -> None:
        self._closed = True
        file, self._file = self._file, None
        if file:
            file.close()
