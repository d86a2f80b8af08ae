"""Inputs: bytes that a worker takes without blocking, and that a task fetches ahead of it."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import anyio
import numpy as np
from anyio.abc import TaskGroup
from numpy.typing import NDArray

from streamrec.storage._retry import Policy

Buffer = Any  # Anything contiguous with the buffer protocol, which has no type before Python 3.12.

_TINY_CHUNK = 4096
_JOINED_CHUNK = 64 * 1024
_QUICK_COPY = 256 << 10
_LARGEST_COPY = 4 << 20  # The event loop may have to wait for one copy.
_LARGEST_READ = 256 << 20
_CLEANUP_SECONDS = 1.0


class Input(ABC):
    """One file's bytes. One caller at a time uses it: `readinto` and `seek` on any thread."""

    position = 0
    size: int | None = None  # A hint.
    seekable = True
    slow = False  # It has had to wait for storage.

    @property
    def lends(self) -> bool:
        """Whether it holds its bytes in large pieces, which `lend` gives out without a copy."""
        return False

    @abstractmethod
    def readinto(self, view: Buffer) -> int | None:
        """Never blocks. Gives the number of bytes, 0 at the end, or None for "await `fill` first"."""

    @abstractmethod
    def seek(self, offset: int) -> None:
        """Never blocks. Only forward, unless `seekable`. Past the end, the next read gives 0."""

    @abstractmethod
    async def fill(self) -> None:
        """Return when `readinto` will not give None."""

    @abstractmethod
    async def aclose(self) -> None:
        """Prompt and safe when cancelled, when a read hangs, and while a `readinto` still runs."""


class BytesInput(Input):
    """An input over bytes in memory."""

    def __init__(self, data: Buffer) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self.size = len(self._data)

    def readinto(self, view: Buffer) -> int:
        target = np.frombuffer(view, np.uint8)
        part = self._data[self.position : self.position + len(target)]
        target[: len(part)] = part
        self.position += len(part)
        return len(part)

    def seek(self, offset: int) -> None:
        self.position = offset

    async def fill(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


class FetchBudget:
    """One bound on read-ahead for files that are consumed in the order they were opened.

    With an even split, the file that is waited for would get a sliver, and the others would sit on the rest.
    So each keeps a quarter of its own share, and the rest slides along the files as if they were one.
    """

    def __init__(self, size: int) -> None:
        self._size = size - size // 4
        self.extra = 0  # Memory that its owner has no other use for at present.
        self.inputs: tuple[ReadAhead, ...] = ()  # Replaced, never changed: workers read it.

    def allowance(self, file: ReadAhead, share: int) -> int:
        left = self._size + self.extra
        for earlier in self.inputs:
            if earlier is file or left <= 0:
                break
            left -= left if earlier.size is None else max(earlier.size - earlier.position, earlier._held)
        return share // 4 + max(left, 0)


class _Closed(Exception):
    """Ends a fetching task that waits for room."""


class ReadAhead(Input):
    """An input that holds the bytes from `position` on. A subclass's `_fetch` supplies them.

    The task starts at the first `fill`. Its error is raised by `fill` once the bytes before it are taken.
    """

    def __init__(self, *, read_ahead: int, tasks: TaskGroup, budget: FetchBudget | None = None) -> None:
        self._share = read_ahead
        self._budget = budget
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._chunks: deque[memoryview | bytearray] = deque()
        self._taken = 0  # Of the first chunk.
        self._held = 0
        self._end: int | None = None
        self._error: Exception | None = None
        self._closed = False
        self._scope: anyio.CancelScope | None = None  # Set while the task lives.
        self._arrived = asyncio.Event()
        self._freed = asyncio.Event()
        self._awaited_room = 0
        if budget:
            budget.inputs += (self,)

    @property
    def _read_ahead(self) -> int:
        return max(self._budget.allowance(self, self._share) if self._budget else self._share, 2)

    @abstractmethod
    async def _fetch(self) -> None:
        """Call `_room` and `_push` in turn. If this returns before the end, `fill` calls it again."""

    def readinto(self, view: Buffer) -> int | None:
        with self._lock:
            if not self._held:
                return 0 if self._at_end() else None
            target = np.frombuffer(view, np.uint8)[:_LARGEST_COPY]
            count = 0
            while self._held and count < len(target):
                step = min(len(self._chunks[0]) - self._taken, len(target) - count)
                part = np.frombuffer(self._chunks[0], np.uint8, step, self._taken)
                # numpy lets go of the GIL, which takes longer to get back than a short copy does.
                (target if step > _QUICK_COPY else target.data)[count : count + step] = part.data
                del part  # A bytearray cannot grow while there is a view of it.
                count += step
                self._move_to(self.position + step)
        self._offer_room()
        return count

    def lend(self, behind: int, size: int) -> NDArray[np.uint8] | None:
        """Up to `size` bytes from `behind` the position on, if one piece has those and some new ones."""
        with self._lock:
            if not self._held or behind > self._taken:
                return None
            chunk = self._chunks[0]  # A bytearray may still grow.
            whole = np.frombuffer(bytes(chunk) if isinstance(chunk, bytearray) else chunk, np.uint8)
            lent = whole[self._taken - behind :][:size]
            self._move_to(self.position + len(lent) - behind)
        self._offer_room()
        return lent

    def seek(self, offset: int) -> None:
        if offset < self.position and not self.seekable:
            raise OSError("cannot go back in a pipe or stream")
        with self._lock:
            self._move_to(offset)
        self._offer_room()

    def _move_to(self, offset: int) -> None:
        step = offset - self.position
        self.position = offset
        if 0 <= step < self._held:
            self._held -= step
            self._taken += step
            while self._taken >= len(self._chunks[0]):
                self._taken -= len(self._chunks.popleft())
        else:
            self._chunks.clear()
            self._held = self._taken = 0
            if step < 0:
                self._end = None

    def _offer_room(self) -> None:
        for file in self._budget.inputs if self._budget else (self,):
            if file._awaited_room:
                file._wake_if_room()

    def _wake_if_room(self) -> None:
        with self._lock:
            if self._closed or not (self._awaited_room and self._has_room(self._awaited_room)):
                return
            self._awaited_room = 0
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._freed.set)

    def _at_end(self) -> bool:
        return self._end is not None and self.position >= self._end

    def _has_room(self, size: int) -> bool:
        bound = self._read_ahead
        return not self._held or self._taken + self._held + min(size, bound // 2) <= bound

    def _wanted(self) -> int:
        """The offset of the first byte that is not held."""
        with self._lock:
            return self.position + self._held

    async def _room(self, size: int) -> int:
        """Wait until `size` bytes may be fetched, or half of the bound, and give that number."""
        while not self._closed:
            with self._lock:
                if self._has_room(size):
                    return min(size, self._read_ahead // 2)  # One half is taken while the other is read.
                self._awaited_room = size
                self._freed.clear()
            await self._freed.wait()
        raise _Closed

    async def _room_or_wake(self, size: int) -> None:
        """Wait until the reader has taken some bytes and `size` more may fit, or until `_freed` is set."""
        with self._lock:
            self._awaited_room = size
            self._freed.clear()
        if not self._closed:
            await self._freed.wait()
        self._awaited_room = 0
        if self._closed:
            raise _Closed

    def _push(self, offset: int, data: Buffer) -> None:
        """Hold the part of `data` that is wanted: the reader may have moved since it was asked for."""
        with self._lock:
            unwanted = self.position + self._held - offset
            if self._closed or not 0 <= unwanted < len(data):
                return
            chunk = memoryview(data)[unwanted:]
            self._held += len(chunk)
            last = self._chunks[-1] if self._chunks else None
            if len(chunk) >= _TINY_CHUNK:
                self._chunks.append(chunk)
            elif isinstance(last, bytearray) and len(last) < _JOINED_CHUNK:
                last += chunk
            else:
                self._chunks.append(bytearray(chunk))
        self._arrived.set()

    def _push_end(self, offset: int) -> None:
        """There is no byte at `offset`."""
        self._end = offset
        self._arrived.set()

    async def fill(self) -> None:
        while not (self._held or self._at_end()):
            if self._closed:
                raise ValueError("the input is closed")
            if error := self._error:
                if self.seekable:
                    self._error = None
                raise error
            self.slow = True
            if self._scope is None:
                self._scope = anyio.CancelScope()
                self._tasks.start_soon(self._run, self._scope)
            self._arrived.clear()
            await self._arrived.wait()

    async def _run(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await self._fetch()
        except _Closed:
            pass
        except Exception as error:
            self._error = error
        finally:
            self._scope = None
            self._arrived.set()

    async def aclose(self) -> None:
        with self._lock:
            self._closed = True
            self._chunks.clear()
            self._held = self._taken = 0
        if self._scope and self._awaited_room:  # Between two reads, so it can tidy up in peace.
            self._scope.shield = True
            self._scope.deadline = anyio.current_time() + _CLEANUP_SECONDS
        elif self._scope:
            self._scope.cancel()
        self._freed.set()
        self._arrived.set()
        if self._budget:
            self._budget.inputs = tuple(file for file in self._budget.inputs if file is not self)
            self._offer_room()


class ForwardReader(ReadAhead):
    """Reads with one request at a time. Requests grow while the reader goes straight on."""

    def __init__(
        self,
        policy: Policy,
        *,
        buffer_size: int,
        read_ahead: int,
        tasks: TaskGroup,
        budget: FetchBudget | None = None,
    ) -> None:
        super().__init__(read_ahead=read_ahead, tasks=tasks, budget=budget)
        self._policy = policy
        self._first = buffer_size

    @abstractmethod
    async def _read(self, offset: int, size: int) -> Buffer:
        """Up to `size` bytes, and none only at the end."""

    def _needs_fetching(self, offset: int, size: int) -> bool:
        return True

    async def _fetch(self) -> None:
        desired, expected = self._first, None
        while True:
            size = await self._room(desired)
            offset = self._wanted()
            if offset != expected:
                desired, size = self._first, min(size, self._first)
            elif not self._needs_fetching(offset, size):
                return
            started = time.monotonic()
            expected = await self._fetch_one(offset, size)
            if expected == offset:
                return self._push_end(offset)
            brisk = time.monotonic() - started < self._policy.brisk_seconds
            desired = min(desired * 4, _LARGEST_READ) if brisk else max(size // 2, self._first)

    async def _fetch_one(self, offset: int, size: int) -> int:
        if self.size is not None and offset <= self.size:  # Spare a small file a large buffer.
            size = min(size, self.size - offset + _TINY_CHUNK)
        data = await self._read(offset, size)
        self._push(offset, data)
        return offset + len(data)
