"""Finding objects in buckets and on web servers. Every call blocks, and tries once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from streamrec.storage import _web
from streamrec.storage._cloud import store_for, translated_errors
from streamrec.storage._entry import Entry
from streamrec.storage._urls import display, is_http

if TYPE_CHECKING:
    from obstore import ObjectMeta

_PAGE = 1000


def object_entry(url: str, name: str, meta: ObjectMeta, path: str | None = None) -> Entry:
    mtime = meta["last_modified"].timestamp()
    version = (meta["e_tag"] or "").strip('"') or f"{meta['size']}-{mtime}"
    return Entry(path or display(url), name, meta["size"], version, None, mtime, True, url)


def head(url: str, name: str) -> Entry | None:
    """The object at `url`, if there is one."""
    try:
        if is_http(url):
            return _web.look(url, name)
        store, key = store_for(url)
        if not key or url.endswith("/"):
            return None
        with translated_errors(url):
            meta = store.head(key)
    except FileNotFoundError:
        return None
    # Mounts and consoles mark a folder with an empty object.
    return None if not meta["size"] and is_prefix(url) else object_entry(url, name, meta)


def is_prefix(url: str) -> bool:
    if is_http(url):
        return False
    store, key = store_for(url)
    with translated_errors(url):
        return any(meta["path"] != key for meta in next(store.list(key, chunk_size=2), ()))


def children(url: str) -> set[str]:
    if is_http(url):
        raise NotADirectoryError(f"{display(url)}: a web server cannot be listed")
    store, key = store_for(url)
    with translated_errors(url):
        listing = store.list_with_delimiter(key)
    paths = (*listing["common_prefixes"], *(meta["path"] for meta in listing["objects"]))
    return {path.rpartition("/")[2] for path in paths if path != key}


def under(root: str) -> Iterator[tuple[str, ObjectMeta] | None]:
    """Every object under `root` with its path from there, and None after each page."""
    if is_http(root):
        return
    store, key = store_for(root)
    with translated_errors(root):
        for page in store.list(key, chunk_size=_PAGE):
            for meta in page:
                yield meta["path"][len(key) + 1 if key else 0 :], meta
            yield None
