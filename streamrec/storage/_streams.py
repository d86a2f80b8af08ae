"""Reading pipes, and users' file objects and async iterables."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import io
import os
import select
import stat
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from typing import Any, NamedTuple

from anyio.abc import TaskGroup

from streamrec._threads import io_pool, waiting_pool
from streamrec.storage._buffered import Buffer, ForwardReader, ReadAhead
from streamrec.storage._files import Descriptor
from streamrec.storage._retry import Calls, Policy, retrying, within

_POLL_MILLISECONDS = 100
_PIPE_READ = 256 * 1024
_CHUNKS_PER_TURN = 256


class Pipe(NamedTuple):
    """A path that can be read only once. None is standard input."""

    path: str | None


class FileObject:
    """A user's binary file object. Offset 0 is where it stood when first probed. It is never closed."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.is_async = inspect.iscoroutinefunction(file.read)
        self.start: int | None = None  # None: it cannot seek.
        self.size: int | None = None
        self._probed = False
        self._lock = threading.Lock()
        self._async_lock = asyncio.Lock()

    def probe_blocking(self) -> None:
        if self._probed or self.is_async:
            return
        with contextlib.suppress(AttributeError, OSError):
            if self.file.seekable() is True:
                self.start = self.file.tell()
                self.size = max(0, _size_of(self.file) - self.start)
        self._probed = True

    async def probe(self) -> None:
        if self._probed or not self.is_async:
            return
        with contextlib.suppress(AttributeError, OSError):
            # anyio's files answer `seekable` at once, and those of aiofiles when awaited.
            if await _settled(self.file.seekable()):
                self.start = await _settled(self.file.tell())
        self._probed = True

    def read_at_blocking(self, offset: int, size: int) -> Any:
        with self._lock:
            if self.file.tell() != offset:
                self.file.seek(offset)
            return self.file.read(size)

    async def read_at(self, offset: int, size: int) -> Any:
        async with self._async_lock:
            await _settled(self.file.seek(offset))
            return await self.file.read(size)


class SeekableInput(ForwardReader):
    """Reads a file object that can seek, and so can be retried."""

    def __init__(
        self, file: FileObject, path: str, policy: Policy, *, buffer_size: int, tasks: TaskGroup
    ) -> None:
        super().__init__(policy, buffer_size=buffer_size, read_ahead=2 * buffer_size, tasks=tasks)
        self.size = file.size
        self._file = file
        self._path = path
        self._calls = Calls(path, policy.timeout, part=id(file))

    async def _read(self, offset: int, size: int) -> Buffer:
        return await retrying(lambda: self._read_once(offset, size), self._policy, self._path)

    async def _read_once(self, offset: int, size: int) -> Buffer:
        offset += self._file.start or 0
        if self._file.is_async:
            data = await within(self._policy.timeout, self._path, self._file.read_at(offset, size))
        else:
            data = await self._calls.run(self._file.read_at_blocking, offset, size)
        return _own_bytes(data)


class StreamInput(ReadAhead):
    """Reads chunks that come once. They have no deadline: a quiet producer is not a failure."""

    seekable = False

    def __init__(self, chunks: AsyncIterable[Any], *, read_ahead: int, tasks: TaskGroup) -> None:
        super().__init__(read_ahead=read_ahead, tasks=tasks)
        self._source = chunks

    async def _fetch(self) -> None:
        # One task steps the iterator from start to end, as a generator that holds a cancel scope needs.
        chunks = aiter(self._source)
        offset = turns = 0
        try:
            async for chunk in chunks:
                data = _own_bytes(chunk)
                self._push(offset, data)
                offset += len(data)
                turns += 1
                if turns % _CHUNKS_PER_TURN == 0:  # The iterator may never wait.
                    await asyncio.sleep(0)
                await self._room(self._read_ahead // 2)
            self._push_end(offset)
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()


async def pipe_chunks(pipe: Pipe) -> AsyncIterator[Any]:
    if pipe.path is None:
        async for chunk in object_chunks(sys.stdin.buffer):
            yield chunk
        return
    file = Descriptor(pipe.path)

    def read(fd: int) -> bytes | None:
        return os.read(fd, _PIPE_READ) if _readable(fd) else None

    try:
        await waiting_pool.run(file.open)  # This waits for a writer.
        async for chunk in _chunks(lambda: file.use(read)):
            yield chunk
    finally:
        file.close()


async def object_chunks(file: Any) -> AsyncIterator[Any]:
    """The chunks of a file object that cannot seek, each as soon as there is one."""
    if inspect.iscoroutinefunction(file.read):
        read = file.read1 if inspect.iscoroutinefunction(getattr(file, "read1", None)) else file.read
        while (chunk := await read(_PIPE_READ)) != b"":
            yield chunk
        return

    def read_some() -> Any:
        with contextlib.suppress(io.UnsupportedOperation):
            return getattr(file, "read1", file.read)(_PIPE_READ)
        return file.read(_PIPE_READ)

    def read_when_ready() -> Any:
        # A thread left waiting in a buffered read would block the owner's `close`, and the exit.
        return read_some() if _readable(file.fileno()) else None

    is_plain = _is_plain_file(file)
    if is_plain and isinstance(file, io.BufferedReader):
        yield await io_pool.run(_buffered_part, file)
    async for chunk in _chunks(read_when_ready if is_plain else read_some):
        yield chunk


async def _chunks(read: Callable[[], Any]) -> AsyncIterator[Any]:
    while (chunk := await _settled(await waiting_pool.run(read))) != b"":
        if chunk is None:
            await asyncio.sleep(0.001)
        else:
            yield chunk


def _readable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(_POLL_MILLISECONDS))


def _buffered_part(file: io.BufferedReader) -> bytes:
    """What earlier reads left in the object's buffer, where `poll` cannot see it."""
    was_blocking = os.get_blocking(file.fileno())
    os.set_blocking(file.fileno(), False)
    try:
        return file.read(len(file.peek()))
    finally:
        os.set_blocking(file.fileno(), was_blocking)


def _is_plain_file(file: Any) -> bool:
    """Whether the object's bytes are those of its descriptor, unlike a GzipFile's."""
    return type(file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file) is io.FileIO


def _size_of(file: Any) -> int:
    if type(file) is io.BytesIO:
        position, size = file.tell(), file.seek(0, os.SEEK_END)
        file.seek(position)
        return size
    if _is_plain_file(file) and stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
        return status.st_size
    raise io.UnsupportedOperation("finding the end might read the whole file")


async def _settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _own_bytes(chunk: Any) -> bytes:
    """`chunk`, copied if its owner could change it."""
    try:
        return chunk if type(chunk) is bytes else memoryview(chunk).tobytes()
    except TypeError:
        raise TypeError(f"a source must give bytes, and this one gave {type(chunk).__name__}") from None
