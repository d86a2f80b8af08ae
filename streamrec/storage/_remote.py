"""Reading objects by ranges, all from one version."""

from __future__ import annotations

import asyncio
import errno
import os
import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from anyio.abc import TaskGroup

from streamrec import _kernel
from streamrec.storage import _objects
from streamrec.storage._blocking import RandomFile
from streamrec.storage._buffered import Buffer, ReadAhead, Window
from streamrec.storage._cloud import release, store_for, translated_errors
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Calls, FileChanged, Policy, retrying
from streamrec.storage._urls import display, is_http
from streamrec.storage._web import WholeBody

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

MAX_RANGE = 8 << 20
MAX_REQUESTS = 8
_FULL_SPEED = 4
_PIECE = 256 << 10


class _Object:
    """One version of an object: the one that the first read finds. Reads block, and try once."""

    def __init__(self, url: str) -> None:
        self.path = display(url)
        self._url = url
        self._meta: ObjectMeta | None = None
        self._whole: WholeBody | None = None
        self._closed = False

    @property
    def size(self) -> int | None:
        """Known once a range has been read. Until then reads must come one at a time."""
        return self._meta["size"] if self._meta else None

    def read(self, offset: int, size: int) -> Buffer:
        if not self._whole:
            try:
                return self._read_range(offset, size)
            except OSError as error:
                if self._meta and error.errno in (errno.EEXIST, errno.ERANGE):
                    raise FileChanged.at(self.path) from None
                if error.errno == errno.ERANGE:
                    return b""
                # obstore also rewrites some paths, which a server may then not find or not accept.
                refusals = errno.ENOTSUP, errno.EINVAL, errno.ENOENT, errno.EACCES
                if self._meta or not is_http(self._url) or error.errno not in refusals:
                    raise
            self._whole = WholeBody(self._url)
        try:
            return self._whole.read(offset, size)
        finally:
            if self._closed:
                self._whole.close()

    def _read_range(self, offset: int, size: int) -> Buffer:
        store, key = store_for(self._url)
        pinned = self._meta
        options: GetOptions = {"range": (offset, offset + size)}
        if pinned and offset >= pinned["size"]:
            return b""
        if pinned and pinned["e_tag"] and not pinned["e_tag"].startswith("W/"):
            options["if_match"] = pinned["e_tag"]
        with translated_errors(self._url):
            result = store.get(key, options=options)
            meta = result.meta
            # Not `result.bytes()`: the allocator keeps such large blocks for each I/O thread.
            data, count = _kernel.allocate(min(size, meta["size"] - offset)), 0
            for piece in result.stream(min_chunk_size=_PIECE):
                count += len(piece)
                if count > len(data):
                    break
                data[count - len(piece) : count] = np.frombuffer(piece, np.uint8)
        if pinned and _version(meta) != _version(pinned):  # Not every server honours the condition.
            raise FileChanged.at(self.path)
        if count != len(data):
            raise OSError(errno.EIO, "the reply is not as long as its range", self.path)
        self._meta = meta
        return data

    def close(self) -> None:
        self._closed = True
        release(self._url)
        if self._whole:
            self._whole.close()


def _version(meta: ObjectMeta) -> tuple[object, ...]:
    return meta["size"], meta["e_tag"] or meta["last_modified"]


class RemoteFile(RandomFile):
    def __init__(self, url: str) -> None:
        entry = _objects.head(url, "")
        if entry is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), display(url))
        self._object = _Object(url)
        self._object.read(0, 1)  # Pins the version that `size` describes.
        self.path = entry.path
        size = self._object.size or entry.size
        if size is None:
            size = 0
            while part := len(self._object.read(size, MAX_RANGE)):
                size += part
        self.size = size

    def _read_some(self, offset: int, view: memoryview) -> int:
        data = self._object.read(offset, min(len(view), 4 * MAX_RANGE))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._object.close()


class _Request(NamedTuple):
    offset: int
    size: int
    started: float
    reply: asyncio.Task[Buffer]


class RemoteInput(ReadAhead):
    """Keeps several ranges in flight: more, and larger, while the reader goes straight on."""

    slow = True

    def __init__(
        self,
        entry: Entry,
        policy: Policy,
        *,
        buffer_size: int,
        read_ahead: int,
        tasks: TaskGroup,
        window: Window | None,
    ) -> None:
        super().__init__(read_ahead=read_ahead, tasks=tasks, window=window)
        assert entry.location
        self.size = entry.size
        self._object = _Object(entry.location)
        self._policy = policy
        self._first = buffer_size

    @property
    def _read_ahead(self) -> int:
        """A third is left for the client, whose connections have buffers of their own."""
        bound = super()._read_ahead
        return bound - bound // 3

    async def _get(self, offset: int, size: int) -> Buffer:
        path = self._object.path
        calls = Calls(path, self._policy.timeout, part=offset)
        return await retrying(lambda: calls.run(self._object.read, offset, size), self._policy, path)

    async def _fetch(self) -> None:
        requests: deque[_Request] = deque()
        straight = 0  # Brisk replies since the reader last jumped.
        try:
            while True:
                largest = min(MAX_RANGE, max(self._first, self._read_ahead // MAX_REQUESTS))
                size = min(self._first << 2 * straight, largest)
                size = min(size, self._read_ahead // 2) if requests else await self._room(size)
                size = 1 << size.bit_length() - 1  # With few sizes, each buffer is soon used again.
                wanted = self._wanted()
                if requests and not requests[0].offset <= wanted < requests[-1].offset + requests[-1].size:
                    _abandon(requests)
                    straight = 0
                    continue
                self._ask(requests, wanted, size, min(4 * straight, MAX_REQUESTS))
                offset = requests[0].offset
                count = self._accept(offset, await requests[0].reply)
                brisk = time.monotonic() - requests.popleft().started < self._policy.brisk_seconds
                if not count or offset + count == self._object.size:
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
                and offset < (self._object.size or 0)
                and offset + size - self.position <= self._read_ahead
            ):
                return
            requests.append(
                _Request(offset, size, time.monotonic(), asyncio.create_task(self._get(offset, size)))
            )

    async def aclose(self) -> None:
        await super().aclose()
        self._object.close()


def _abandon(requests: deque[_Request]) -> None:
    while requests:
        reply = requests.pop().reply
        if not reply.cancel() and not reply.cancelled():
            reply.exception()  # Nobody wants it, so asyncio need not log it.
