"""Reading a file by ranges, all from one version: at any offset, or forward with several in flight."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple

from anyio.abc import TaskGroup

from streamrec.storage._buffered import Buffer, FetchBudget, ReadAhead
from streamrec.storage._random import RandomFile
from streamrec.storage._retry import Calls, FileChanged, Policy, retrying

MAX_RANGE = 16 << 20
MAX_REQUESTS = 32
_CLIENT_BUFFERS = 12 << 20
_FULL_SPEED = 8
_MAX_RANDOM_READ = 32 << 20


class Ranges(ABC):
    """One version of a file: the one that the first read finds. Reads block, and try once.

    That read sets `version`, in the form of `Entry.version`. If the server gives ranges it also sets `size`.
    Until `size` is known, reads must come one at a time.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.size: int | None = None
        self.version: str | None = None

    @abstractmethod
    def read(self, offset: int, size: int) -> Buffer:
        """Up to `size` bytes, and none only at the end. Raises FileChanged if the version has changed."""

    def has_version(self, version: str) -> bool:
        """Whether what has been read is of the version that a listing gave."""
        return self.version == version

    def close(self) -> None:  # noqa: B027
        """Never blocks, and is safe while a read still runs."""


class PinnedRanges(Ranges):
    """Ranges of the listed `version` only, where `origin` would take the one that it finds."""

    def __init__(self, origin: Ranges, version: str) -> None:
        super().__init__(origin.path)
        self.version = self._listed = version
        self._origin = origin

    def read(self, offset: int, size: int) -> Buffer:
        data = self._origin.read(offset, size)
        if not self._origin.has_version(self._listed):
            raise FileChanged.at(self.path)
        self.size = self._origin.size
        return data

    def close(self) -> None:
        self._origin.close()


class RangesFile(RandomFile):
    def __init__(self, ranges: Ranges, size: int) -> None:
        self._ranges = ranges
        self.path = ranges.path
        self.size = size

    def _read_some(self, offset: int, view: memoryview) -> int:
        data = self._ranges.read(offset, min(len(view), _MAX_RANDOM_READ))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._ranges.close()


class _Request(NamedTuple):
    offset: int
    size: int
    started: float
    reply: asyncio.Task[Buffer]


class RangesInput(ReadAhead):
    """Keeps several ranges in flight: more, and larger, while the reader goes straight on."""

    slow = True
    least_range = 1

    def __init__(
        self,
        ranges: Ranges,
        size: int | None,
        policy: Policy,
        *,
        buffer_size: int,
        read_ahead: int,
        tasks: TaskGroup,
        budget: FetchBudget | None,
    ) -> None:
        super().__init__(read_ahead=read_ahead, tasks=tasks, budget=budget)
        self.size = size
        self._ranges = ranges
        self._policy = policy
        self._first = buffer_size

    @property
    def lends(self) -> bool:
        return True

    @property
    def _read_ahead(self) -> int:
        """A part is left for the client, whose connections have buffers of their own."""
        bound = super()._read_ahead
        return bound - min(bound // 3, _CLIENT_BUFFERS)

    async def _get(self, offset: int, size: int) -> Buffer:
        path = self._ranges.path
        calls = Calls(path, self._policy.timeout, part=offset)
        return await retrying(lambda: calls.run(self._ranges.read, offset, size), self._policy, path)

    async def _fetch(self) -> None:
        requests: deque[_Request] = deque()
        straight = 0  # Brisk replies since the reader last jumped.
        try:
            while True:
                # Fewer, larger ranges would arrive in bursts, and leave the connections idle in between.
                largest = min(MAX_RANGE, max(self._first, self._read_ahead // MAX_REQUESTS))
                size = min(self._first << 2 * straight, largest)
                size = min(size, self._read_ahead // 2) if requests else await self._room(size)
                # With few sizes, each buffer is soon used again.
                size = max(1 << size.bit_length() - 1, self.least_range)
                wanted = self._wanted()
                if requests and not requests[0].offset <= wanted < requests[-1].offset + requests[-1].size:
                    _abandon(requests)
                    straight = 0
                    continue
                # A file that waits for its turn has little room, which is not worth a second connection.
                at_once = min(4 * straight, MAX_REQUESTS, self._read_ahead // self._first)
                self._ask(requests, wanted, size, at_once)
                if not requests[0].reply.done():
                    # Unless room is used as soon as it is freed, each window takes two round trips.
                    await self._room_or_wake(size if len(requests) < at_once else 0)
                    continue
                offset = requests[0].offset
                count = self._accept(offset, requests[0].reply.result())
                brisk = time.monotonic() - requests.popleft().started < self._policy.brisk_seconds
                if not count or offset + count == self._ranges.size:
                    return self._push_end(offset + count)
                straight = min(straight + 1, _FULL_SPEED) if brisk else straight // 2
        finally:
            _abandon(requests)

    def _accept(self, offset: int, data: Buffer) -> int:
        self._push(offset, data)
        return len(data)

    def _ask(self, requests: deque[_Request], wanted: int, size: int, at_once: int) -> None:
        while True:
            offset = requests[-1].offset + requests[-1].size if requests else wanted
            if requests and not (
                len(requests) < at_once
                and offset < (self._ranges.size or 0)
                and offset + size - self.position <= self._read_ahead
            ):
                return
            step = size - offset % self.least_range
            reply = asyncio.create_task(self._get(offset, step))
            reply.add_done_callback(lambda _: self._freed.set())
            requests.append(_Request(offset, step, time.monotonic(), reply))

    async def aclose(self) -> None:
        await super().aclose()
        self._ranges.close()


def _abandon(requests: deque[_Request]) -> None:
    while requests:
        reply = requests.pop().reply
        if not reply.cancel() and not reply.cancelled():
            reply.exception()  # Nobody wants it, so asyncio need not log it.
