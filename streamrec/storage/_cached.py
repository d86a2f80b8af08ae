"""Reading a file through its copy in the cache."""

from __future__ import annotations

from typing import Unpack

from streamrec import _kernel
from streamrec.storage._backend import Buffering
from streamrec.storage._buffered import Buffer
from streamrec.storage._cache import PIECE, Copy
from streamrec.storage._ranges import Ranges, RangesInput
from streamrec.storage._retry import FileChanged, Policy


class CachedRanges(Ranges):
    """Ranges of the listed `version` from its `copy`, or else from `origin`, which are then stored.

    With `fresh`, what the copy holds is thrown away first.
    """

    def __init__(self, origin: Ranges, version: str, copy: Copy, *, fresh: bool = False) -> None:
        super().__init__(origin.path)
        self.version = version
        self._origin = origin
        self.copy: Copy | None = copy
        self._is_suspect = fresh
        self._has_served = False

    def read_cached(self, offset: int, view: memoryview) -> int | None:
        """As many bytes as the copy has from `offset` on, 0 at the end, or None. It sends no request."""
        copy = self.copy
        if copy is None or self._is_suspect:
            return None
        if offset >= copy.size:
            return 0
        count = copy.readinto(offset, view)
        self._has_served |= bool(count)
        return count or None

    def read(self, offset: int, size: int) -> Buffer:
        copy = self.copy
        if copy is None:
            return self._origin.read(offset, size)
        if self._is_suspect:
            copy.drop()
            self._is_suspect = False
        data = _kernel.allocate(max(min(size, copy.size - offset), 0)).data
        count = self.read_cached(offset, data) or 0
        if count == len(data):
            return data
        if count:
            return data[:count]
        del data

        start, end = offset - offset % PIECE, -(-(offset + size) // PIECE) * PIECE
        fetched = self._origin.read(start, end - start)
        self.size = self._origin.size
        if self._origin.version == self.version:
            copy.store(start, fetched)
        elif self._has_served:
            raise FileChanged.at(self.path)
        else:
            self.copy = None  # It has changed since it was listed, and is read as it is now.
        if len(fetched) <= offset - start:  # A server may send less than was asked for.
            return self._origin.read(offset, size)
        return fetched[offset - start : offset - start + size]

    def close(self) -> None:
        self._origin.close()


class CachedInput(RangesInput):
    """Cached bytes go straight to the caller. From the first miss on, ranges are fetched ahead as usual."""

    slow = False
    least_range = PIECE

    def __init__(
        self, ranges: CachedRanges, size: int, policy: Policy, **buffering: Unpack[Buffering]
    ) -> None:
        super().__init__(ranges, size, policy, **buffering)
        self.cached = ranges

    @property
    def lends(self) -> bool:
        return bool(self._held or self._scope)

    def readinto(self, view: Buffer) -> int | None:
        if self.lends or self._at_end():
            return super().readinto(view)
        count = self.cached.read_cached(self.position, memoryview(view).cast("B"))
        if count:
            self.seek(self.position + count)
        return count
