"""The backend for paths: local disks and mounts."""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Iterable

from streamrec.storage._backend import Backend, Buffering
from streamrec.storage._buffered import Input
from streamrec.storage._entry import Entry, local_entry
from streamrec.storage._files import Descriptor, Identity
from streamrec.storage._local import LocalInput
from streamrec.storage._random import RandomFile
from streamrec.storage._retry import Policy
from streamrec.storage._streams import Pipe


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
        return _LocalFile(location)

    async def open_input(self, entry: Entry, policy: Policy, buffering: Buffering, *, fresh: bool) -> Input:
        assert entry.location
        file = LocalInput(entry.location, policy, **buffering)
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


class _LocalFile(RandomFile):
    def __init__(self, path: str) -> None:
        self.path = path
        self._identity = Identity()
        self._lock = threading.Lock()
        self._file: Descriptor | None = None
        self._closed = False
        self._open()
        assert self._identity.status
        self.size = self._identity.status.st_size

    def _open(self) -> Descriptor:
        with self._lock:
            if self._closed:
                raise ValueError(f"{self.path} is closed")
            if self._file is None:
                file = Descriptor(self.path)
                file.open(self._identity)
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
        self._identity.note(offset, view, count)
        return count

    def close(self) -> None:
        self._closed = True
        file, self._file = self._file, None
        if file:
            file.close()
