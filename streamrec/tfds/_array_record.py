"""Shards in ArrayRecord format, which the engine reads as if they were TFRecord files.

The `array-record` package takes the records out and checks their hashes, and they are given frames here. So
an offset in such a shard counts the bytes of those frames, as one in a compressed file counts inflated bytes.
Like a compressed file, a shard is read forward from its start.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
import threading
from dataclasses import dataclass
from typing import IO, Any

from streamrec import _kernel
from streamrec._errors import CorruptError, forked_error
from streamrec._extras import needs_extra
from streamrec._threads import io_pool
from streamrec.decode._bytes import Bytes
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.storage._apart import unforkable_libraries
from streamrec.storage._backend import Backend, Buffering
from streamrec.storage._buffered import Buffer, ForwardReader, Input
from streamrec.storage._entry import Entry
from streamrec.storage._input import open_input
from streamrec.storage._retry import Calls, Policy
from streamrec.storage._urls import is_url

_MODULE = "array_record.python.array_record_module"
_EXTRA = "array-record", "a data set in ArrayRecord format"
# The engine reads ahead by itself. The package's own threads would also be missing after a fork.
_READER_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_LARGEST_STEP = 4 << 20

# A read starts a thread of the package's that frees its decompressors. A forked child inherits a lock that
# points into that thread's stack, and crashes once the stack has been given to another thread.
_reading_process: int | None = None


def framed(stored: Entry) -> Entry:
    """The entry by which the engine reads an ArrayRecord file."""
    with needs_extra(*_EXTRA):
        if importlib.util.find_spec(_MODULE) is None:  # Only a process that reads may load it.
            raise ModuleNotFoundError(name=_MODULE)
    return stored._replace(location=None, device=None, handle=_ArrayRecordFile(stored))


def stored_file(entry: Entry) -> Entry:
    """The file that `framed` was given. Any other entry is its own."""
    return entry.handle.stored if isinstance(entry.handle, _ArrayRecordFile) else entry


def with_stored_file(entry: Entry, stored: Entry) -> Entry:
    """`entry`, with `stored` as its `stored_file`."""
    return framed(stored) if isinstance(entry.handle, _ArrayRecordFile) else stored


def _reader_class() -> Any:
    with needs_extra(*_EXTRA):
        return importlib.import_module(_MODULE).ArrayRecordReader


def _nameless_file() -> IO[bytes]:
    return tempfile.TemporaryFile()


@dataclass(frozen=True)
class _ArrayRecordFile(Backend):
    stored: Entry

    def unforkable(self) -> set[str]:
        return {_MODULE, *unforkable_libraries(self.stored)}

    async def open_input(self, entry: Entry, policy: Policy, buffering: Buffering, *, fresh: range) -> Input:
        return _FramedInput(self.stored, policy, buffering)


class _FramedInput(ForwardReader):
    def __init__(self, stored: Entry, policy: Policy, buffering: Buffering) -> None:
        super().__init__(policy, **buffering)
        self._stored = stored
        self._buffering = buffering
        self._calls = Calls(stored.path, policy.timeout, part=id(self))
        self._records: _Records | None = None

    async def _read(self, offset: int, size: int) -> Buffer:
        if self._records is None:
            copy = await self._download() if is_url(self._stored.location or "") else None
            self._records = _Records(self._stored, copy)
        while (data := await self._calls.run(self._records.read, offset, min(size, _LARGEST_STEP))) is None:
            pass
        return data

    async def _download(self) -> IO[bytes]:
        """The package reads only files, so a remote shard is copied to a temporary one that has no name."""
        size, ahead = self._buffering["buffer_size"], self._buffering["read_ahead"]
        buffer = _kernel.allocate(size)
        async with contextlib.AsyncExitStack() as always:
            source = await open_input(
                self._stored, self._policy, tasks=self._tasks, buffer_size=size, read_ahead=ahead
            )
            always.push_async_callback(source.aclose)
            with contextlib.ExitStack() as on_failure:
                copy = on_failure.enter_context(await io_pool.run(_nameless_file))
                while (count := source.readinto(buffer)) != 0:
                    await (source.fill() if count is None else io_pool.run(copy.write, buffer[:count].data))
                await io_pool.run(copy.flush)
                on_failure.pop_all()
        return copy

    async def aclose(self) -> None:
        await super().aclose()
        if self._records:
            io_pool.submit(self._records.close)  # It waits for a read that may still be running.


class _Records:
    """An ArrayRecord file as a series of frames. Its methods block."""

    def __init__(self, stored: Entry, copy: IO[bytes] | None) -> None:
        self._stored = stored
        self._copy = copy
        self._lock = threading.Lock()
        self._reader: Any = None
        self._number = 0  # Of the next record.
        self._frames: Buffer = b""  # The latest ones, which end at offset `_stop`.
        self._stop = 0
        self._failure: CorruptError | None = None
        self._is_closed = False

    def read(self, offset: int, size: int) -> Buffer | None:
        """Up to `size` bytes, and none at the end. None means that it has only come nearer to `offset`."""
        with self._lock:
            if self._is_closed:
                raise ValueError("the input is closed")
            if self._reader is None or offset < self._stop - len(self._frames):
                self._open()
            if offset >= self._stop:
                self._frames = self._next_frames(size)
                self._stop += len(self._frames)
                if offset >= self._stop:
                    return None if len(self._frames) else b""
            start = offset - (self._stop - len(self._frames))
            return self._frames[start : start + size]

    def _open(self) -> None:
        global _reading_process
        if _reading_process not in (None, os.getpid()):
            raise forked_error("used array-record", self._stored.path)
        _reading_process = os.getpid()
        self._close_reader()
        self._number, self._frames, self._stop, self._failure = 0, b"", 0, None
        if self._copy is None:
            with open(self._stored.location or "", "rb") as file:  # Python's errors name the cause.
                reader = _reader_class()(f"/dev/fd/{file.fileno()}", _READER_OPTIONS)
        else:
            reader = _reader_class()(f"/dev/fd/{self._copy.fileno()}", _READER_OPTIONS)
        try:
            if not reader.ok():
                reader.close()  # Only this says why.
        except RuntimeError as error:
            reason = f"not a whole ArrayRecord file: {error}"
            raise CorruptError(reason, path=self._stored.path) from None
        self._reader = reader

    def _next_frames(self, size: int) -> Buffer:
        """The good records before a damaged one are given first, and the next call raises."""
        records, total = [], self._reader.num_records()
        while size > 0 and self._number < total and not self._failure:
            try:
                records.append(self._reader.read())
            except (RuntimeError, IndexError) as error:
                self._failure = CorruptError(str(error), path=self._stored.path, index=self._number)
                break
            self._number += 1
            size -= len(records[-1]) + FRAME_OVERHEAD
        if self._failure and not records:
            raise self._failure
        payloads = Bytes(records)
        return _kernel.write_frames(payloads._buffers, payloads._spans)

    def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            with contextlib.suppress(RuntimeError):  # It repeats the error of a read.
                reader.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._close_reader()
            if self._copy:
                self._copy.close()
