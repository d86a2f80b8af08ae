"""A destination in an object store. Each request is tried again after a failure that may pass."""

from __future__ import annotations

import errno
import itertools
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from streamrec._errors import LimitError
from streamrec.commit._destination import CHUNK_SIZE, Checksum, Destination, Spool
from streamrec.storage._upload import delete, request, retried, upload
from streamrec.storage._urls import display, is_http, join

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_PART_SIZE = 5 << 30  # A part is published by one request, and S3 copies or takes no more than this.
_TAIL_SIZE = 4096


class Bucket(Destination):
    def __init__(self, url: str) -> None:
        self.location = url
        self.path = display(url).rstrip("/")
        self._conditional = True
        if is_http(url):
            raise ValueError(f"{self.path} can only be read; write to a folder, s3://, gs:// or az://")

    def url_of(self, name: str) -> str:
        return join(self.location, name)

    def fences(self) -> bool:
        try:
            for _ in range(2):
                retried(lambda: self._put(self.in_log("fence"), b"", "create"))
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTSUP):
                raise
            self._conditional = error.errno == errno.EEXIST
        else:
            self._conditional = False
        return self._conditional

    def prepare(self, *, create: bool) -> None:
        """An object store has no folders."""

    def names(self, folder: str = "") -> list[str]:
        def listing() -> Any:
            with request(self.url_of(folder)) as (store, key):
                return store.list_with_delimiter(key or None)

        found = retried(listing)
        paths = [*(item["path"] for item in found["objects"]), *found["common_prefixes"]]
        return [path.rpartition("/")[2] for path in paths]

    def exists(self, name: str) -> bool:
        return retried(lambda: self._size(name)) is not None

    def checksum(self, name: str) -> Checksum | None:
        return retried(lambda: Destination.checksum(self, name))

    def read(self, name: str) -> bytes:
        return retried(lambda: Destination.read(self, name))

    def chunks(self, name: str) -> Iterator[bytes]:
        with request(self.url_of(name)) as (store, key):
            yield from map(bytes, store.get(key).stream(CHUNK_SIZE))

    def create(self, name: str, data: bytes | memoryview, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called before each request that could create the object, and may raise."""
        attempts = itertools.count()

        def attempt() -> None:
            is_first = not next(attempts)
            if (is_first and self._conditional) or not self.exists(name):
                check()
                try:
                    return self._put(name, data, "create" if self._conditional else "overwrite")
                except FileExistsError:
                    pass
            found = self.checksum(name)
            if found is None:  # S3 answers 409 to requests that race, and both may have lost.
                raise OSError(errno.EBUSY, "another request for this name is under way", self.path_of(name))
            if is_first or found != Checksum.of(data):  # Otherwise only the answer to ours was lost.
                raise FileExistsError(errno.EEXIST, "the name is taken", self.path_of(name))
            return None

        retried(attempt)

    def delete(self, name: str) -> None:
        delete(self.url_of(name))

    def spool(self, name: str, scratch_folder: str | None) -> Spool:
        return Upload(self, name, scratch_folder)

    def move(self, name: str, new_name: str) -> None:
        ending = retried(lambda: self._ending(name))
        is_pending = False

        def attempt() -> None:
            nonlocal is_pending
            if not is_pending:
                self._copy(name, new_name)
            # S3 can report a failed copy with status 200, and Azure answers before a copy is done.
            copied = retried(lambda: self._ending(new_name))
            is_pending = copied is not None
            if copied is None or copied != ending:
                reason = "the store accepted a copy and has not made it"
                raise OSError(errno.EIO, reason, self.path_of(new_name))

        retried(attempt)

    def _put(self, name: str, data: bytes | memoryview, mode: str) -> None:
        with request(self.url_of(name)) as (store, key):
            version = store.put(key, data, mode=mode, use_multipart=False)["version"]
        self.keeps_deleted = self._conditional and version not in (None, "", "null")

    def _copy(self, name: str, new_name: str) -> None:
        try:
            with request(self.url_of(name)) as (store, key), request(self.url_of(new_name)) as (_, new_key):
                store.copy(key, new_key)
        except OSError as error:
            if error.errno == errno.EINVAL and not self.exists(name):  # As SeaweedFS says it.
                raise FileNotFoundError(errno.ENOENT, "it is gone", self.path_of(name)) from None
            if error.errno == errno.EEXIST:  # Azure's 409: an earlier copy to this name is pending.
                raise OSError(errno.EBUSY, error.strerror, self.path_of(new_name)) from None
            raise

    def _size(self, name: str) -> int | None:
        try:
            with request(self.url_of(name)) as (store, key):
                return int(store.head(key)["size"])
        except FileNotFoundError:
            return None

    def _ending(self, name: str) -> tuple[int, bytes] | None:
        """The size and the last bytes of an object, which an unfinished copy does not have yet."""
        size = retried(lambda: self._size(name))
        if not size:
            return None if size is None else (0, b"")
        with request(self.url_of(name)) as (store, key):
            return size, bytes(store.get_range(key, start=max(size - _TAIL_SIZE, 0), end=size))


class Upload(Spool):
    """Collects a file on the local disk, under no name, and uploads it at the end."""

    def __init__(self, bucket: Bucket, name: str, scratch_folder: str | None) -> None:
        super().__init__(name, tempfile.TemporaryFile(dir=scratch_folder))  # noqa: SIM115
        self._bucket = bucket

    def write(self, data: ReadableBuffer) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_PART_SIZE:
            reason = "a part in an object store holds at most 5 GiB; lower part_size or batch_size"
            raise LimitError(reason, limit=MAX_PART_SIZE, path=self._bucket.path)
        return super().write(data)

    def finish_as(self, name: str, check: Callable[[], None]) -> None:
        self._file.flush()
        # Only a single request can be conditional. The mapping ends when the client lets go of it.
        content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self.close()
        self._bucket.create(name, memoryview(content), check)

    def _store(self) -> None:
        upload(self._bucket.url_of(self.name), self._file)
