"""RecordWriter, for blocking and async use.

Output that was cut short must never look whole. So a path is written as a hidden draft, which gets its
name at `close`, or at the first `flush` for the sake of followers. What others can already see when the
writing fails is ended with a truncated record.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import logging
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Self

import numpy as np

from streamrec._checks import boolean, integer
from streamrec._errors import printable
from streamrec._threads import io_pool
from streamrec.records import _index
from streamrec.records._codecs import normalize_compression
from streamrec.records._output import LEVELS, MEMBER_SIZE, FrameOutput
from streamrec.storage import _blocking
from streamrec.storage._replace import Draft, ObjectDraft, check_object_url, is_stream, replace_file
from streamrec.storage._urls import checked_location

Payload = bytes | bytearray | memoryview

_COST_OF_A_RECORD = 64


class RecordWriter:
    """Writes a TFRecord file to a path, to a bucket's URL, or to a binary file object that it leaves open.

    `compression` is None, "gzip", "zlib" or "zstd" (which TensorFlow cannot read). `level` is the codec's;
    by default a fast one. `index` says whether closing writes the index `.NAME.srindex`; by default it does
    for gzip and zstd. Records are buffered until `flush` or `close`, and a path keeps what it held until
    then. Leaving the block by an exception discards the output, or marks it as truncated if others can
    already see it. After a failure every call raises, since records may be missing from the file.

    An object in a bucket, which `storage_options` say how to reach, is collected in the temporary folder
    and appears only at `close`.
    """

    _closed = True  # Until `__init__` has accepted its arguments.
    _workers = 1  # More are only for a writer that is itself on no worker thread, since it waits for them.

    def __init__(
        self,
        path: str | os.PathLike[str] | IO[bytes],
        compression: str | None = None,
        *,
        level: int | None = None,
        index: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        level = None if level is None else integer("level", level, -1 << 31)
        index = None if index is None else boolean("index", index)
        self._codec = normalize_compression(compression)
        if self._codec not in LEVELS:
            raise ValueError(f"cannot write compression {compression!r}: choose from {', '.join(LEVELS)}")
        if level is not None and level not in LEVELS[self._codec]:
            raise ValueError(f"compression {self._codec!r} has no level {level!r}")
        self._path: str | None = None
        self._file: IO[bytes] | None = None
        if isinstance(path, str | os.PathLike):
            path = checked_location(path, storage_options)
            if _blocking.is_url(path):
                check_object_url(path)
            self._path = path if _blocking.is_url(path) else os.path.abspath(path)
        elif not hasattr(path, "write") or isinstance(path, io.TextIOBase):
            raise TypeError(f"expected a path or a binary file, not {type(path).__name__}")
        elif index:
            raise ValueError("index=True needs a path")
        else:
            self._file = path
        self._level = level
        self._indexed = bool(self._path) and (self._codec in ("gzip", "zstd") if index is None else index)
        self._needs_index = bool(index)
        self._output: FrameOutput | None = None
        self._draft: Draft | ObjectDraft | None = None
        # Callers append, and whoever holds the lock writes. So order survives cancellation and concurrency.
        self._queue: deque[Any] = deque()
        self._queued_size = 0
        self._lock = threading.Lock()
        self._closed = False
        self._failure: BaseException | None = None
        self._pid = os.getpid()
        weakref.finalize(self, _close_at_exit, weakref.ref(self))

    def write(self, data: Payload) -> None:
        """Append one record."""
        if self._enqueue(data) or not self._output:
            self._drain()

    def write_many(self, records: Iterable[Payload]) -> None:
        """Append records. A `Bytes` column, as `encode_examples` gives, is the quick way."""
        if self._enqueue_column(records):
            self._drain()
            return
        for data in records:
            self.write(data)

    def flush(self) -> None:
        """Make every record so far readable by others, except in a bucket. It ends a member, at a cost."""
        self._check_open()
        with self._writing() as output:
            output.flush()
            if isinstance(self._draft, Draft) and self._path:
                self._file = output.file = self._draft.publish_unfinished()
                self._draft = None
                _index.remove_index(self._path)

    def close(self) -> None:
        """Finish the file and write its index. Raises if storage reports that anything was lost."""
        if self._closed:
            return
        self._closed = True
        try:
            with self._writing() as output:
                output.finish()
                if self._draft and self._path:
                    self._draft.publish(durable=False)
                    _index.remove_index(self._path)
        finally:
            self._close_file()
        if self._indexed and self._path and (_blocking.is_url(self._path) or os.path.isfile(self._path)):
            self._write_index(self._path, output)

    async def awrite(self, data: Payload) -> None:
        """`write`, off the event loop. The record is kept even if the wait is cancelled."""
        if self._enqueue(data):
            await io_pool.run(self._drain)

    async def awrite_many(self, records: Iterable[Payload]) -> None:
        """`write_many`, off the event loop."""
        if self._enqueue_column(records):
            await io_pool.run(self._drain)
            return
        for data in records:
            await self.awrite(data)

    async def aflush(self) -> None:
        """`flush`, off the event loop."""
        await io_pool.run(self.flush)

    async def aclose(self) -> None:
        """`close`, off the event loop. If the wait is cancelled, closing goes on in the background."""
        await asyncio.shield(io_pool.run(self.close))

    def __enter__(self) -> Self:
        self._check_open()
        self._drain()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

    async def __aenter__(self) -> Self:
        try:
            return await io_pool.run(self.__enter__)
        except asyncio.CancelledError as error:  # Else it would later be closed as a whole, empty file.
            await self.__aexit__(type(error), error, None)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await asyncio.shield(io_pool.run(self.__exit__, kind, error, traceback))

    def __del__(self) -> None:
        # This may run when the module's globals are gone, so a writer with nothing to do uses none.
        if not self._closed and (self._output or self._queue):
            self._close_forgotten(crashed=False)

    def _close_forgotten(self, *, crashed: bool) -> None:
        if self._pid != os.getpid():  # A forked child must leave the parent's records be.
            self._closed = True
            return
        try:
            if crashed:  # The records are kept, but more may have been meant to follow.
                self.flush()
                self._abandon(None)
            else:
                self.close()
        finally:
            self._closed = True
            self._close_file()
            warnings.warn("a RecordWriter was never closed", ResourceWarning, stacklevel=1)

    def _abandon(self, cause: BaseException | None) -> None:
        """Close so that the output does not look whole. Failures here must not hide `cause`."""
        if self._closed:
            return
        self._closed = True
        with contextlib.suppress(Exception):
            if not self._draft and not self._failure:
                self._drain()
        with self._lock:
            with contextlib.suppress(Exception):
                if self._output and not self._draft:
                    self._output.cut_short()
            with contextlib.suppress(OSError):
                self._close_file()
        # These two end a program with no message of their own.
        if isinstance(cause, GeneratorExit) or (isinstance(cause, SystemExit) and not cause.code):
            logging.getLogger("streamrec").warning(
                "%s was not finished: %s left its RecordWriter's block before close()",
                printable(self._path or "A record file"),
                type(cause).__name__,
            )

    def _close_file(self) -> None:
        if self._draft:
            self._draft.discard()
        elif self._path and self._file:
            self._file.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the RecordWriter is closed")
        if self._failure:
            raise self._failure

    def _enqueue(self, data: Payload) -> bool:
        """Queue a record. True when enough has gathered to be written."""
        self._check_open()
        if type(data) is not bytes:
            data = _as_bytes(data)
        self._queue.append(data)
        self._queued_size += len(data) + _COST_OF_A_RECORD
        return self._queued_size >= MEMBER_SIZE

    def _enqueue_column(self, records: Any) -> bool:
        self._check_open()
        if isinstance(records, Payload | str):
            raise TypeError("write_many takes an iterable of records: use write for one")
        if not hasattr(records, "_spans"):
            return False
        if len(records._spans) != len(records):
            raise ValueError("write_many takes a column with one value a row")
        self._queue.append((records._buffers, records._spans))
        return True

    def _drain(self) -> None:
        with self._writing():
            pass

    @contextlib.contextmanager
    def _writing(self) -> Iterator[FrameOutput]:
        """Hold the output, once all that is queued has gone into it."""
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                output = self._output = self._output or self._open()
                self._queued_size = 0
                payloads: list[bytes] = []
                for _ in range(len(self._queue)):
                    if type(item := self._queue.popleft()) is bytes:
                        payloads.append(item)
                    else:
                        _write_payloads(output, payloads)
                        output.write(*item)
                _write_payloads(output, payloads)
                yield output
            except BaseException as error:
                self._failure = error
                raise

    def _write_index(self, path: str, output: FrameOutput) -> None:
        try:
            with _blocking.open_random(path) as file:
                index = output.index(_index.sampled_crc(file))
            replace_file(_index.index_location(path), [index.to_bytes()], durable=False)
        except OSError as error:
            if self._needs_index:
                raise
            logging.getLogger("streamrec").warning(
                "%s is whole, but has no index: %s", printable(path), error
            )

    def _open(self) -> FrameOutput:
        if self._path:
            self._draft = _draft_for(self._path)
            self._file = self._draft.file if self._draft else open(self._path, "wb", buffering=0)  # noqa: SIM115
            if not self._draft:
                _index.remove_index(self._path)
        assert self._file is not None
        return FrameOutput(self._file, self._codec, self._level, indexed=self._indexed, workers=self._workers)


def _draft_for(path: str) -> Draft | ObjectDraft | None:
    """None if the path has to be written in place."""
    if _blocking.is_url(path):
        return ObjectDraft(path)
    # An empty file has nothing to lose, and whoever made it may hold it open, as `tempfile` does.
    if is_stream(path) or (os.path.isfile(path) and not os.path.getsize(path)):
        return None
    try:
        return Draft(path, buffering=0)  # A forked child would write a buffer a second time.
    except PermissionError:  # The folder may be closed to us while the file is not.
        return None


def _as_bytes(data: Any) -> bytes:
    # numpy's scalars, text and objects have buffers too, of machine words, UTF-32 and pointers.
    is_scalar = isinstance(data, np.generic) and not isinstance(data, bytes)
    if not is_scalar and not (isinstance(data, np.ndarray) and data.dtype.kind not in "biufc"):
        with contextlib.suppress(TypeError):
            return memoryview(data).tobytes()
    hint = ": call SerializeToString()" if hasattr(data, "SerializeToString") else ""
    raise TypeError(f"a record must be bytes, not {type(data).__name__}{hint}")


def _close_at_exit(reference: weakref.ref[RecordWriter]) -> None:
    """Close a forgotten writer while modules can still be imported."""
    if (writer := reference()) and not writer._closed and (writer._output or writer._queue):
        # Python sets `last_value` when an exception ends the program, and `ps1` in an interactive session.
        writer._close_forgotten(crashed=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def _write_payloads(output: FrameOutput, payloads: list[bytes]) -> None:
    if payloads:
        spans = np.zeros((len(payloads), 3), np.int64)
        spans[:, 2] = np.fromiter(map(len, payloads), np.int64, len(payloads))
        spans[1:, 1] = np.cumsum(spans[:-1, 2])
        output.write((b"".join(payloads),), spans)
        payloads.clear()
