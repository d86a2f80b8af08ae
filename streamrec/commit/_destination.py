"""What a commit needs of a folder or bucket. Files are written once; no call appends or needs a rename.

Every method blocks. Names are relative to the destination, with `/` between folders.
"""

from __future__ import annotations

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from streamrec import _kernel
from streamrec.storage._urls import checked_location, is_url

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

LOG_FOLDER = "_streamrec"
CHUNK_SIZE = 4 << 20


class Checksum(NamedTuple):
    size: int
    crc32c: int


class Spool(io.RawIOBase):
    """A file that is written once from start to end, and sums what passes. End with `finish` or `close`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0
        self._crc = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data)
        if view.nbytes:
            self._file.write(view)
            self._crc = _kernel.crc32c(view.cast("B"), self._crc)
            self._size += view.nbytes
        return view.nbytes

    def finish(self) -> Checksum:
        """Make the file durable in the destination, and close it."""
        self._file.flush()
        self._store()
        self.close()
        return Checksum(self._size, self._crc)

    def _store(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        super().close()
        self._file.close()


class Destination(ABC):
    """A folder on a disk or a mount, or a prefix in an object store."""

    path: str  # To show: it holds no secrets.

    def path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"

    def checksum(self, name: str) -> Checksum | None:
        """The size and CRC of a file, or None if there is no such file."""
        size = crc = 0
        try:
            for chunk in self.chunks(name):
                size, crc = size + len(chunk), _kernel.crc32c(chunk, crc)
        except FileNotFoundError:
            return None
        return Checksum(size, crc)

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def local_folder(self) -> str | None:
        """The log's folder, if it is on a disk of this machine, where locks hold."""
        return None

    @abstractmethod
    def prepare(self, *, create: bool) -> None:
        """Make the folders if `create`. Otherwise their absence is an outage, as of a lost mount."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The names in a folder; none if it does not exist."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]: ...

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Write a new file durably. Raises FileExistsError if the name is taken."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def spool(self, name: str, scratch_folder: str | None) -> Spool:
        """Begin a large file."""

    @abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Put a file under a new name, atomically where the storage can, and return once it is there.

        Where that takes a copy, the old name stays for the caller to delete.
        """


def open_destination(location: str | os.PathLike[str]) -> Destination:
    """The destination at a path or URL. It does no I/O."""
    if location == "":
        raise ValueError("the destination is an empty string; name a folder or a URL")
    location = checked_location(location)
    if is_url(location):
        from streamrec.commit._destination_bucket import Bucket

        return Bucket(location)
    from streamrec.commit._destination_folder import Folder

    return Folder(location)
