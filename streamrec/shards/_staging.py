"""A hidden folder in which record files wait until all of them are whole, and then get their names.

No source lists the folder. Staging holds no open file and pickles, so several processes can write into it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Self

from streamrec._errors import LimitError
from streamrec.records._index import index_location, remove_index
from streamrec.records._writer import RecordWriter
from streamrec.shards._names import Target
from streamrec.storage._replace import draft_beside, replace_files
from streamrec.storage._urls import is_url, join


class Staging(ABC):
    """As a context manager it makes the hidden folder, and removes it with whatever was not published."""

    spool_dir: str | None  # For temporary files. None is the system's folder.

    def __init__(self, target: Target, codec: str | None, level: int | None, spool_dir: str | None) -> None:
        # It opens nothing yet, but refuses a wrong codec or level.
        RecordWriter(os.devnull, codec, level=level)
        self.target = target
        self.spool_dir = spool_dir
        self._codec = codec
        self._level = level

    def __enter__(self) -> Self:
        self.create()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.discard()

    def other_shards(self, count: int | None = None) -> list[str]:
        """The names of the shards that are there already, but for those of a set of `count`."""
        own = set(self.target.names(count or 0))
        return sorted(name for name in self.names() if self.target.is_shard(name) and name not in own)

    def is_there(self) -> bool:
        """Whether this machine sees the hidden folder."""
        return True

    def _writer_at(self, path: str, workers: int) -> RecordWriter:
        writer = RecordWriter(path, self._codec, level=self._level)
        writer._workers = workers
        return writer

    @abstractmethod
    def names(self) -> Iterable[str]:
        """The names in the target's folder."""

    @abstractmethod
    def create(self) -> None:
        """Make the hidden folder, and those above it."""

    @abstractmethod
    def writer(self, draft: str, workers: int = 1) -> AbstractContextManager[RecordWriter]:
        """A writer for a new file in the hidden folder, which compresses on `workers` threads."""

    @abstractmethod
    def publish(self, drafts: Sequence[str]) -> None:
        """Give the drafts and their indexes the target's names."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file of the target's folder, with its index."""

    @abstractmethod
    def discard(self) -> None:
        """Remove the hidden folder. It raises no OSError, which would hide the reason for the call."""


def staging_for(
    target: Target, codec: str | None, level: int | None = None, spool_dir: str | None = None
) -> Staging:
    """It does no I/O."""
    return (_InBucket if is_url(target.folder) else _InFolder)(target, codec, level, spool_dir)


class _InFolder(Staging):
    def __init__(self, target: Target, codec: str | None, level: int | None, spool_dir: str | None) -> None:
        super().__init__(target, codec, level, spool_dir)
        self._folder = os.path.abspath(target.folder)
        # A link is followed, so the drafts lie on the file system of the file that they replace.
        self._hidden = draft_beside(os.path.realpath(target.locations(1)[0]))
        self.spool_dir = spool_dir or self._hidden  # The system's folder is often small, or in memory.

    def is_there(self) -> bool:
        return os.path.isdir(self._hidden)

    def names(self) -> list[str]:
        return os.listdir(self._folder) if os.path.isdir(self._folder) else []

    def create(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._hidden)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._folder) from None

    def writer(self, draft: str, workers: int = 1) -> RecordWriter:
        return self._writer_at(os.path.join(self._hidden, draft), workers)

    def publish(self, drafts: Sequence[str]) -> None:
        pairs = [
            (os.path.join(self._hidden, draft), os.path.join(self._folder, name))
            for draft, name in zip(drafts, self.target.names(len(drafts)), strict=True)
        ]
        replace_files({draft: os.path.realpath(path) for draft, path in pairs})
        for draft, path in pairs:
            remove_index(path)
            if os.path.exists(index := index_location(draft)):
                replace_files({index: index_location(path)})

    def remove(self, name: str) -> None:
        os.unlink(path := os.path.join(self._folder, name))
        remove_index(path)

    def discard(self) -> None:
        shutil.rmtree(self._hidden, ignore_errors=True)


class _InBucket(Staging):
    """Each file is written on the local disk and uploaded. The store copies it to its name."""

    def __init__(self, target: Target, codec: str | None, level: int | None, spool_dir: str | None) -> None:
        from streamrec.commit._destination_bucket import Bucket

        super().__init__(target, codec, level, spool_dir)
        self._bucket = Bucket(target.folder)
        self._hidden = os.path.basename(draft_beside(target.stem))

    def names(self) -> list[str]:
        return self._bucket.names()

    def create(self) -> None:
        """An object store has no folders."""

    @contextlib.contextmanager
    def writer(self, draft: str, workers: int = 1) -> Iterator[RecordWriter]:
        from streamrec.commit._destination_bucket import MAX_PART_SIZE
        from streamrec.storage._upload import upload

        with tempfile.TemporaryDirectory(prefix="streamrec-", dir=self.spool_dir) as folder:
            with self._writer_at(path := os.path.join(folder, draft), workers) as writer:
                yield writer
            if os.path.getsize(path) > MAX_PART_SIZE:
                reason = "a file in an object store holds at most 5 GiB; write more shards"
                raise LimitError(reason, limit=MAX_PART_SIZE, path=self._bucket.path)
            for name in os.listdir(folder):
                with open(os.path.join(folder, name), "rb") as file:
                    upload(join(self.target.folder, self._hidden, name), file)

    def publish(self, drafts: Sequence[str]) -> None:
        names = dict(zip(drafts, self.target.names(len(drafts)), strict=True))
        staged = set(self._bucket.names(self._hidden))
        for name in set(self.names()).intersection(map(index_location, names.values())):
            self._bucket.delete(name)
        replace_files({f"{self._hidden}/{draft}": name for draft, name in names.items()}, self._bucket)
        for draft, name in names.items():
            if index_location(draft) in staged:
                self._bucket.move(f"{self._hidden}/{index_location(draft)}", index_location(name))

    def remove(self, name: str) -> None:
        self._bucket.delete(name)
        self._bucket.delete(index_location(name))

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            for name in self._bucket.names(self._hidden):
                self._bucket.delete(f"{self._hidden}/{name}")
