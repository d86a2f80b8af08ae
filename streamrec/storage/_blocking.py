"""Blocking access to local paths and URLs alike. Failures that may pass are retried."""

from __future__ import annotations

import errno
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeVar

from streamrec._errors import LimitError
from streamrec.storage._buffered import Buffer
from streamrec.storage._files import Descriptor, Identity
from streamrec.storage._retry import Policy, retrying_blocking
from streamrec.storage._urls import Location, display, is_url, join, parent, with_suffix

__all__ = [
    "RandomFile", "display", "exists", "is_dir", "is_url", "join", "list_dir", "open_random",
    "parent", "read_bytes", "with_suffix",
]  # fmt: skip

_T = TypeVar("_T")

_READ_STEP = 1 << 20


def _retried(location: Location, call: Callable[[], _T]) -> _T:
    return retrying_blocking(call, Policy(), display(location))


class RandomFile(ABC):
    """An open file that many threads may read at once. `size` is the one it had when opened."""

    path: str
    size: int

    @abstractmethod
    def _read_some(self, offset: int, view: memoryview) -> int:
        """One try. Gives 0 only at the end."""

    @abstractmethod
    def close(self) -> None: ...

    def readinto_at(self, offset: int, view: Buffer) -> int:
        """Fill `view`. The count is short only at the end of the file."""
        target = memoryview(view)
        target = target.cast("B") if target.nbytes else memoryview(b"")
        done = 0

        def read_on() -> int:
            return self._read_some(offset + done, target[done:])

        while done < len(target) and (count := _retried(self.path, read_on)):
            done += count
        return done

    def read_at(self, offset: int, size: int) -> bytes:
        """`size` bytes, or those up to the end. A size from damaged data allocates no more than exists."""
        parts = []
        while size > 0:
            buffer = bytearray(min(size, self.size - offset + 1 if offset <= self.size else _READ_STEP))
            count = self.readinto_at(offset, buffer)
            parts.append(memoryview(buffer)[:count])
            if count < len(buffer):
                break
            offset, size = offset + count, size - count
        return b"".join(parts)

    def as_input(self) -> BlockingInput:
        return BlockingInput(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


class BlockingInput:
    """A position in a `RandomFile`, read like an `Input` but never giving None."""

    seekable = True
    slow = False

    def __init__(self, file: RandomFile) -> None:
        self._file = file
        self.position = 0
        self.size: int | None = file.size

    def readinto(self, view: Buffer) -> int:
        count = self._file.readinto_at(self.position, view)
        self.position += count
        return count

    def seek(self, offset: int) -> None:
        self.position = offset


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


def open_random(location: Location) -> RandomFile:
    text = os.fspath(location)
    if is_url(text):
        from streamrec.storage._remote import RemoteFile

        return _retried(text, lambda: RemoteFile(text))
    return _retried(text, lambda: _LocalFile(text))


def read_bytes(location: Location, limit: int | None = None) -> bytes:
    """A whole file, which may be a pipe. One of more than `limit` bytes is a LimitError."""
    most = 1 << 62 if limit is None else limit
    mode = None if is_url(location) else _mode(location)
    if mode is not None and not stat.S_ISREG(mode):
        with open(location, "rb") as pipe:
            buffer = bytearray()
            while len(buffer) <= most and (part := pipe.read(_READ_STEP)):
                buffer += part
        if len(buffer) <= most:
            return bytes(buffer)
    else:
        with open_random(location) as file:
            if file.size <= most and len(data := file.read_at(0, most + 1)) <= most:
                return data
    raise LimitError(f"the file is over the limit of {most:,} bytes", limit=most, path=display(location))


def _mode(path: Location) -> int | None:
    try:
        return _retried(path, lambda: os.stat(path or ".")).st_mode
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return None


def exists(location: Location) -> bool:
    """Whether there is a file or folder. Storage that cannot say is an error."""
    if not is_url(location):
        return _mode(location) is not None
    from streamrec.storage import _objects

    return _retried(location, lambda: _objects.head(str(location), "")) is not None or is_dir(location)


def is_dir(location: Location) -> bool:
    if not is_url(location):
        return stat.S_ISDIR(_mode(location) or 0)
    from streamrec.storage import _objects

    return _retried(location, lambda: _objects.is_prefix(str(location)))


def list_dir(location: Location) -> list[str]:
    """The sorted names of the files and folders directly under `location`."""
    if not is_url(location):
        return sorted(_retried(location, lambda: os.listdir(location or ".")))
    from streamrec.storage import _objects

    return sorted(_retried(location, lambda: _objects.children(str(location))))
