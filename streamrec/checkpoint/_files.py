"""The files of one checkpoint, by shard number."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from streamrec._errors import TruncatedError
from streamrec.storage import _blocking
from streamrec.storage._blocking import RandomFile


def read_exactly(file: RandomFile, offset: int, size: int) -> bytes:
    """Bytes that the file is known to have. They are read in place: `read_at` would hold them twice."""
    buffer = io.BytesIO(bytes(size))
    read_into(file, offset, buffer.getbuffer())
    return buffer.getvalue()


def read_into(file: RandomFile, offset: int, view: memoryview) -> None:
    if file.readinto_at(offset, view) < len(view):
        raise TruncatedError("the file ended while it was being read", path=file.path, offset=offset)


class Shards:
    """Opens a local file for each use, so that no number of shards or readers runs out of descriptors."""

    def __init__(self, location_of: Callable[[int], str]) -> None:
        self._location_of = location_of
        self._remote: dict[tuple[int, int], RandomFile] = {}  # They cost a request to open, and hold nothing.

    def __reduce__(self) -> tuple[object, ...]:
        return Shards, (self._location_of,)

    def path(self, shard: int) -> str:
        return _blocking.display(self._location_of(shard))

    def open(self, shard: int) -> AbstractContextManager[RandomFile]:
        location = self._location_of(shard)
        if not _blocking.is_url(location):
            return _blocking.open_random(location)
        key = os.getpid(), shard
        if key not in self._remote:
            self._remote[key] = _blocking.open_random(location)
        return nullcontext(self._remote[key])
