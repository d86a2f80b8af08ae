"""What a commit needs of a folder or bucket. Files are written once; no call appends or needs a rename.

Every method blocks. Names are relative to the destination, with `/` between folders.
"""

from __future__ import annotations

import copy
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Self

from streamrec import _kernel
from streamrec.storage._urls import checked_location, is_url, parent

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

LOG_FOLDER = "_streamrec"
CHUNK_SIZE = 4 << 20
_WRITER_LOG = re.compile(rf".+/{LOG_FOLDER}/(?P<writer>[\w.-]+)/?", re.DOTALL)


class Checksum(NamedTuple):
    size: int
    crc32c: int

    @classmethod
    def of(cls, data: bytes | memoryview) -> Checksum:
        return cls(len(data), _kernel.crc32c(data))


class Spool(io.RawIOBase):
    """A file that is written once from start to end, and sums what passes. End with `finish` or `close`."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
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

    @property
    def checksum(self) -> Checksum:
        return Checksum(self._size, self._crc)

    def finish(self) -> None:
        """Make the file durable in the destination, and close it."""
        self._file.flush()
        self._store()
        self.close()

    def finish_as(self, name: str, check: Callable[[], None]) -> None:
        """Create `name` from the file in one step, in place of `finish`. Only where `keeps_deleted` holds.

        `check` is called before each attempt. Raises FileExistsError if the name is taken.
        """
        raise NotImplementedError

    def _store(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        super().close()
        self._file.close()


class Destination(ABC):
    """A folder on a disk or a mount, or a prefix in an object store."""

    location: str  # To use: a URL comes with its storage options.
    path: str  # To show: it holds no secrets.
    log_folder = LOG_FOLDER
    keeps_deleted = False  # Whether it has shown itself to be a versioned bucket.

    def for_writer(self, writer: str) -> Self:
        """The same destination with the log of one of its several writers. "" names the only writer."""
        destination = copy.copy(self)
        destination.log_folder = f"{LOG_FOLDER}/{writer}".rstrip("/")
        return destination

    def in_log(self, name: str) -> str:
        return f"{self.log_folder}/{name}"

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

    def fences(self) -> bool:
        """Whether `create` refuses a name that is taken. If not, it looks before it writes from now on."""
        return True

    @abstractmethod
    def prepare(self, *, create: bool) -> None:
        """Make the folders if `create`. Otherwise their absence is an outage, as of a lost mount."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The names of the files and folders in a folder; none if it does not exist."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]: ...

    @abstractmethod
    def create(self, name: str, data: bytes | memoryview) -> None:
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


def open_destination(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Destination:
    """The destination at a path or URL. It does no I/O.

    The folder of one writer's log, `DEST/_streamrec/WRITER`, stands for `DEST` as that writer has it.
    """
    if location == "":
        raise ValueError("the destination is an empty string; name a folder or a URL")
    location = checked_location(location, storage_options)
    if log := _WRITER_LOG.fullmatch(location if is_url(location) else os.path.abspath(location)):
        root = parent(parent(location if is_url(location) else log[0]))
        return open_destination(root).for_writer(log["writer"])
    if is_url(location):
        from streamrec.commit._destination_bucket import Bucket

        return Bucket(location)
    from streamrec.commit._destination_folder import Folder

    return Folder(location)
