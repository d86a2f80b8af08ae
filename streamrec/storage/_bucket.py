"""The backend for buckets: S3, Google Cloud Storage and Azure, through obstore."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from streamrec import _kernel
from streamrec.storage._buffered import Buffer
from streamrec.storage._cloud import store_for, translated_errors
from streamrec.storage._entry import Entry
from streamrec.storage._ranges import Ranges
from streamrec.storage._remote import Remote
from streamrec.storage._retry import FileChanged
from streamrec.storage._urls import beside, display

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

_PAGE = 1000
_PIECE = 256 << 10


class Bucket(Remote):
    """A folder is a prefix that keys share. Consoles and mounts also mark one with an empty object."""

    def file(self, location: str, name: str) -> Entry | None:
        store, key = store_for(location)
        if not key or location.endswith("/"):
            return None
        try:
            with translated_errors(location):
                meta = store.head(key)
        except FileNotFoundError:
            return None
        except PermissionError:
            if self._is_surely_absent(location):
                return None
            raise
        return None if not meta["size"] and self._has_keys(location) else _entry(location, name, meta)

    def _has_keys(self, location: str) -> bool:
        try:
            return self.is_folder(location)
        except PermissionError:  # The right to read an object does not bring the right to list.
            return False

    def _is_surely_absent(self, location: str) -> bool:
        """A policy on `prefix/*` refuses a HEAD of `prefix`, and often of any absent key. A listing tells."""
        store, key = store_for(location)
        try:
            with translated_errors(location):
                pages = store.list(key.rpartition("/")[0], offset=key[:-1].rstrip("/.") or None)
                later = (meta["path"] for page in pages for meta in page if meta["path"] >= key)
                return next(later, None) != key
        except PermissionError:
            pass
        try:
            self.is_folder(location)
        except PermissionError:
            return False
        return True

    def is_folder(self, location: str) -> bool:
        store, key = store_for(location)
        try:
            with translated_errors(location):
                return bool(next(store.list(key, chunk_size=1), None))
        except OSError as error:
            if error.errno != errno.EILSEQ:
                raise
            return True  # It holds a key, though one that obstore cannot name.

    def names(self, location: str) -> Iterable[str]:
        folders, files = level(location)
        return {*folders, *(entry.name for entry in files)}

    def ranges(self, location: str) -> Ranges:
        return _ObjectRanges(location)


def _version(meta: ObjectMeta) -> str:
    return (meta["e_tag"] or "").strip('"') or f"{meta['size']}-{meta['last_modified'].timestamp()}"


def _entry(url: str, name: str, meta: ObjectMeta) -> Entry:
    mtime = meta["last_modified"].timestamp()
    return Entry(url[:], name, meta["size"], _version(meta), None, mtime, True, url)


def _entries(folder: str, key: str, objects: Iterable[ObjectMeta]) -> list[Entry]:
    start, skipped = folder.rstrip("/") + "/", len(key) + 1 if key else 0
    names = ((meta["path"][skipped:], meta) for meta in objects)
    return [_entry(beside(folder, start + name), name, meta) for name, meta in names if name]


def pages(folder: str, after: str | None = None) -> Iterator[list[Entry]]:
    """Every object under `folder`, named by its path from there, or those whose names sort `after` one.

    obstore drops the slash that ends a folder's marker, which then looks like an empty file. And it fails a
    whole page on one key that it cannot name, with errno EILSEQ.
    """
    store, key = store_for(folder)
    with translated_errors(folder):
        for page in store.list(key, offset=after and f"{key}/{after}".lstrip("/"), chunk_size=_PAGE):
            yield _entries(folder, key, page)


def level(folder: str) -> tuple[list[str], list[Entry]]:
    """The names of the folders directly under `folder`, and the objects there."""
    store, key = store_for(folder)
    with translated_errors(folder):
        listing = store.list_with_delimiter(key)
    folders = [path.rpartition("/")[2] for path in listing["common_prefixes"]]
    return folders, _entries(folder, key, listing["objects"])


class _ObjectRanges(Ranges):
    def __init__(self, url: str) -> None:
        super().__init__(display(url))
        self._url = url
        self._e_tag: str | None = None

    def read(self, offset: int, size: int) -> Buffer:
        if self.size is not None and offset >= self.size:
            return b""
        try:
            return self._read_range(offset, size)
        except OSError as error:
            if self.size is not None and error.errno in (errno.EEXIST, errno.ERANGE):
                raise FileChanged.at(self.path) from None
            if error.errno != errno.ERANGE:
                raise
            return b""

    def has_version(self, version: str) -> bool:
        """A proxy may weaken the ETag that the listing gives."""
        return self.version in (version, f'W/"{version}')

    def _read_range(self, offset: int, size: int) -> Buffer:
        store, key = store_for(self._url)
        options: GetOptions = {"range": (offset, offset + size)}
        if self._e_tag and not self._e_tag.startswith("W/"):
            options["if_match"] = self._e_tag
        with translated_errors(self._url):
            result = store.get(key, options=options)
            meta = result.meta
            if self.size is not None and (self.size, self.version) != (meta["size"], _version(meta)):
                raise FileChanged.at(self.path)  # Not every server honours the condition.
            # Not `result.bytes()`: the allocator keeps such large blocks for each I/O thread.
            data, count = _kernel.allocate(min(size, meta["size"] - offset)).data, 0
            for piece in result.stream(min_chunk_size=_PIECE):
                count += len(piece)
                if count > len(data):
                    break
                data[count - len(piece) : count] = piece
        if count != len(data):
            raise OSError(errno.EIO, "the reply is not as long as its range", self.path)
        self._e_tag, self.version, self.size = meta["e_tag"], _version(meta), meta["size"]
        return data
