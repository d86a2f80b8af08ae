"""The files of one checkpoint, by shard number."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from streamrec.storage import _blocking
from streamrec.storage._blocking import RandomFile


class Shards:
    """Opens a local file for each use, so that no number of shards or readers runs out of descriptors."""

    def __init__(self, location_of: Callable[[int], str]) -> None:
        self._location_of = location_of
        self._remote: dict[tuple[int, int], RandomFile] = {}  # They cost a request to open, and hold nothing.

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
