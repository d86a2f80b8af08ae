"""What buckets and web servers have in common: each read is a request, unless the cache has the bytes."""

from __future__ import annotations

import errno
import os
from abc import abstractmethod
from contextlib import closing

from streamrec.storage._backend import Backend, Buffering
from streamrec.storage._buffered import Input
from streamrec.storage._cache import Copy
from streamrec.storage._cached import CachedInput, CachedRanges
from streamrec.storage._entry import Entry
from streamrec.storage._random import RandomFile
from streamrec.storage._ranges import MAX_RANGE, PinnedRanges, Ranges, RangesFile, RangesInput
from streamrec.storage._retry import Policy
from streamrec.storage._urls import cache_of, display, split_query


class Remote(Backend):
    """Storage on a server, where each read is a request."""

    @abstractmethod
    def ranges(self, location: str) -> Ranges:
        """Sends no request."""

    def head(self, location: str, size: int) -> bytes:
        with closing(self.ranges(location)) as ranges:
            return bytes(ranges.read(0, size))

    def has_firm_version(self, entry: Entry) -> bool:
        """Whether any change of the file's content would change its version."""
        return True

    def _ranges_of(self, entry: Entry) -> Ranges:
        assert entry.location
        ranges = self.ranges(entry.location)
        return ranges if entry.pinned_by is None else PinnedRanges(ranges, entry.version)

    def _cached(self, entry: Entry, *, fresh: bool = False) -> CachedRanges | None:
        assert entry.location
        cache = cache_of(entry.location)
        if not (cache and entry.size and self.has_firm_version(entry)):
            return None
        identity = f"{display(entry.location)}{split_query(entry.location)[1]}\0{entry.version}"
        copy = Copy(cache, identity, entry.size)
        return CachedRanges(self._ranges_of(entry), entry.version, copy, fresh=fresh)

    def open_random(self, location: str) -> RandomFile:
        if cache_of(location):
            if (entry := self.file(location, "")) is None:
                raise _not_found(location)
            if cached := self._cached(entry):
                return RangesFile(cached, entry.size or 0)
        ranges = self.ranges(location)
        try:
            return RangesFile(ranges, self._size(ranges, location))
        except BaseException:
            ranges.close()
            raise

    def _size(self, ranges: Ranges, location: str) -> int:
        """The size of the version that `ranges` keeps to from here on."""
        try:
            if not len(ranges.read(0, 1)):
                return 0
        except PermissionError:  # Some buckets answer so for what is absent.
            if self.file(location, ""):
                raise
            raise _not_found(location) from None
        size = ranges.size or ((entry := self.file(location, "")) and entry.size)
        if size is None:  # The server names no length.
            size = 1
            while part := len(ranges.read(size, MAX_RANGE)):
                size += part
        return size

    async def open_input(self, entry: Entry, policy: Policy, buffering: Buffering, *, fresh: range) -> Input:
        if cached := self._cached(entry, fresh=bool(fresh)):
            return CachedInput(cached, entry.size or 0, policy, **buffering)
        return RangesInput(self._ranges_of(entry), entry.size, policy, **buffering)


def _not_found(location: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), display(location))
