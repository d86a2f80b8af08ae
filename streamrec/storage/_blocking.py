"""Blocking access to local paths and URLs alike. Failures that may pass are retried."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from streamrec._errors import LimitError
from streamrec.storage._backend import Backend
from streamrec.storage._backends import backend_for
from streamrec.storage._entry import Entry
from streamrec.storage._random import BlockingInput, RandomFile
from streamrec.storage._retry import Policy, retrying_blocking
from streamrec.storage._urls import Location, checked_location, display, is_url, join, parent, with_suffix

__all__ = [
    "BlockingInput", "RandomFile", "display", "exists", "file_entry", "is_dir", "is_file", "is_url", "join",
    "list_dir", "open_random", "parent", "read_bytes", "with_suffix",
]  # fmt: skip

_T = TypeVar("_T")

_READ_STEP = 1 << 20


def _ask(location: Location, call: Callable[[Backend, str], _T]) -> _T:
    text = os.fsdecode(location) and checked_location(location)  # An empty one is the working folder.
    return retrying_blocking(lambda: call(backend_for(text), text), Policy(), display(text))


def open_random(location: Location) -> RandomFile:
    return _ask(location, lambda backend, text: backend.open_random(text))


def read_bytes(location: Location, limit: int | None = None) -> bytes:
    """A whole file, which may be a pipe. One of more than `limit` bytes is a LimitError."""
    most = 1 << 62 if limit is None else limit
    entry = None if is_url(location) else file_entry(location)
    if entry and not entry.replayable:
        with open(entry.path, "rb") as pipe:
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


def file_entry(location: Location, name: str = "") -> Entry | None:
    """The file at `location`, if there is one, as an entry that is called `name`."""
    return _ask(location, lambda backend, text: backend.file(text, name))


def exists(location: Location) -> bool:
    """Whether there is a file or folder. Storage that cannot say is an error."""
    return file_entry(location) is not None or is_dir(location)


def is_file(location: Location) -> bool:
    """Whether there is a regular file or an object."""
    if not is_url(location):
        return os.path.isfile(location)
    return file_entry(location) is not None


def is_dir(location: Location) -> bool:
    return _ask(location, lambda backend, text: backend.is_folder(text))


def list_dir(location: Location) -> list[str]:
    """The sorted names of the files and folders directly under `location`."""
    return sorted(_ask(location, lambda backend, text: backend.names(text)))
