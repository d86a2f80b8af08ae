"""A destination in an object store."""

from __future__ import annotations

import contextlib
import errno
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from streamrec._errors import LimitError
from streamrec.commit._destination import CHUNK_SIZE, Destination, Spool
from streamrec.storage._cloud import store_for, translated_errors
from streamrec.storage._urls import display, is_http

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_PART_SIZE = 5 << 30  # A part is published by one copy request, and S3 copies no more than this.


class Bucket(Destination):
    def __init__(self, url: str) -> None:
        self._url = url
        self.path = display(url).rstrip("/")
        if is_http(url):
            raise ValueError(f"{self.path} can only be read; write to a folder, s3://, gs:// or az://")

    @contextlib.contextmanager
    def request(self, name: str) -> Iterator[tuple[Any, str]]:
        """The client and the key for `name`. The client's errors in the block become OSError."""
        store, prefix = store_for(self._url)
        with translated_errors(self.path_of(name)):
            yield store, f"{prefix.rstrip('/')}/{name}".strip("/")

    def prepare(self, *, create: bool) -> None:
        """An object store has no folders."""

    def names(self, folder: str = "") -> list[str]:
        with self.request(folder) as (store, key):
            listing = store.list_with_delimiter(key or None)
        return [found["path"].rpartition("/")[2] for found in listing["objects"]]

    def exists(self, name: str) -> bool:
        try:
            with self.request(name) as (store, key):
                store.head(key)
        except FileNotFoundError:
            return False
        return True

    def chunks(self, name: str) -> Iterator[bytes]:
        with self.request(name) as (store, key):
            yield from map(bytes, store.get(key).stream(CHUNK_SIZE))

    def create(self, name: str, data: bytes) -> None:
        with self.request(name) as (store, key):
            store.put(key, data, mode="create")

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.request(name) as (store, key):
            store.delete(key)

    def spool(self, name: str, scratch_folder: str | None) -> Spool:
        return _Upload(self, name, scratch_folder)

    def move(self, name: str, new_name: str) -> None:
        try:
            with self.request(name) as (store, key), self.request(new_name) as (_, new_key):
                store.copy(key, new_key)
        except OSError as error:
            if error.errno == errno.EINVAL:  # SeaweedFS says so of a missing source, and `head` knows better.
                with self.request(name) as (store, key):
                    store.head(key)
            raise
        # S3 can report a failed copy with status 200, and Azure answers before a copy is done.
        if not self.exists(new_name) or self._ending(new_name) != self._ending(name):
            raise OSError(errno.EIO, "the store accepted a copy and has not made it", self.path_of(new_name))

    def _ending(self, name: str) -> tuple[int, bytes]:
        """The size and the last bytes of an object, which an unfinished copy does not have yet."""
        with self.request(name) as (store, key):
            size = store.head(key)["size"]
            return size, bytes(store.get_range(key, start=max(size - 4096, 0), end=size)) if size else b""


class _Upload(Spool):
    """Collects a file on the local disk, under no name, and uploads it at the end."""

    def __init__(self, bucket: Bucket, name: str, scratch_folder: str | None) -> None:
        super().__init__(tempfile.TemporaryFile(dir=scratch_folder))  # noqa: SIM115
        self._bucket = bucket
        self._name = name

    def write(self, data: ReadableBuffer) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_PART_SIZE:
            reason = "a part in an object store holds at most 5 GiB; lower part_size or batch_size"
            raise LimitError(reason, limit=MAX_PART_SIZE, path=self._bucket.path)
        return super().write(data)

    def _store(self) -> None:
        self._file.seek(0)
        with self._bucket.request(self._name) as (store, key):
            store.put(key, self._file, chunk_size=8 << 20, max_concurrency=4)
