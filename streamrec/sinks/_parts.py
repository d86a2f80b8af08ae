"""What the built-in sinks share: gathering batches, encoding them off the loop, and committing parts."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np

from streamrec._checks import integer, refuse_unknown, seconds
from streamrec._errors import SinkError
from streamrec._threads import compute_pool
from streamrec.commit._commit_log import CommitLog
from streamrec.commit._commit_log_format import Intent
from streamrec.commit._destination import LOG_FOLDER, Spool, open_destination
from streamrec.commit._log_thread import LEASE_TIMEOUT, LogThread
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Bytes, Ragged, Strings
from streamrec.ingestion._sink import LoggedSink, SinkContext
from streamrec.pipeline._cursor import Cursor
from streamrec.sinks._forms import Form
from streamrec.sinks._schema import ColumnSet, check_schema, join_rows, stored_forms

PART_SIZE = 256 << 20
CHUNK_SIZE = 16 << 20  # Rows are encoded this many bytes at a time: one row group, in Parquet.
_CHUNK_COLUMNS = 50_000  # Each column of each batch is an object, which outweighs a few rows.


class PartOptions(TypedDict, total=False):
    part_size: int
    lock: Literal["auto", "lease"]
    lease_timeout: float
    spool_dir: str | os.PathLike[str] | None


class PartEncoder(ABC):
    """Writes one part into a spool, on a thread."""

    def accepts(self, chunk: Batch) -> bool:
        """Whether `chunk` can go into the same part as the earlier ones."""
        return True

    @abstractmethod
    def add(self, chunk: Batch) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Write the rest. The spool stays open."""

    @abstractmethod
    def discard(self) -> None:
        """Free what this encoder holds."""


class PartSink(LoggedSink):
    """The base of the sinks that write parts. An object serves one job at a time."""

    def __init__(
        self,
        dest: str | os.PathLike[str],
        format: str,
        *,
        part_size: int = PART_SIZE,
        lock: Literal["auto", "lease"] = "auto",
        lease_timeout: float = LEASE_TIMEOUT,
        spool_dir: str | os.PathLike[str] | None = None,
        **unknown: object,
    ) -> None:
        known = {*inspect.signature(type(self)).parameters, *PartOptions.__annotations__} - {"options"}
        refuse_unknown(unknown, known, type(self).__name__)
        if not isinstance(spool_dir, str | os.PathLike | None):
            raise TypeError(f"spool_dir must be a local folder, not {spool_dir!r}")
        if lock not in ("auto", "lease"):
            raise ValueError(f"lock must be 'auto' or 'lease', not {lock!r}")
        self._destination = open_destination(dest)
        self.destination = self._destination.path
        self._format = format
        self._part_size = integer("part_size", part_size, 1)
        self._lease_only = lock == "lease"
        self._lease_timeout = seconds("lease_timeout", lease_timeout)
        self._spool_dir = None if spool_dir is None else os.fsdecode(spool_dir)
        self._job: _Job | None = None

    async def open(self, context: SinkContext) -> Cursor | None:
        if self._job is None:
            thread = LogThread(
                self._destination,
                self._format,
                lease_only=self._lease_only,
                lease_timeout=self._lease_timeout,
            )
            self._job = _Job(thread, _Parts(self, thread.log))
        job = self._job
        job.schema = json.loads(json.dumps(dict(context.schema)))
        await self.abort()
        await job.thread.open()
        state = job.thread.log.state
        if state.parts:
            check_schema(state.schema, job.schema, self.destination)
        forms = stored_forms(state, self.destination)
        job.columns = ColumnSet(forms, self.destination, self._check_columns)
        await job.thread.run(self._before_publishing, forms)
        return state.cursor

    async def write(self, batch: Batch) -> None:
        job = self._open_job()
        if not batch.num_rows:
            return
        batch = self._admit(batch, job.columns, job.schema)
        # A column that this batch lacks is filled in later, at about 8 bytes a row.
        size = batch.nbytes + 8 * batch.num_rows * max(len(job.columns.forms) - len(batch), 0)
        job.chunk.append(batch)
        job.chunk_size += size
        job.part_size += size
        if job.chunk_size >= CHUNK_SIZE or len(job.chunk) * len(batch) >= _CHUNK_COLUMNS:
            await self._encode_chunk(job)

    def wants_commit(self) -> bool:
        return self._open_job().part_size >= self._part_size

    async def commit(self, cursor: Cursor) -> None:
        job = self._open_job()
        await self._encode_chunk(job)
        await job.encoded()
        await job.thread.run(job.parts.commit, cursor, job.schema, job.columns.forms)
        job.part_size = 0

    async def abort(self) -> None:
        if self._job is not None:
            await self._job.discard()

    async def close(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.discard().add_done_callback(asyncio.Future.exception)
            await job.thread.close()

    def is_retryable(self, error: Exception) -> bool:
        return super().is_retryable(error) or (
            self._job is not None and self._job.thread.log.is_outage(error)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.destination!r})"

    def _open_job(self) -> _Job:
        if self._job is None:
            raise SinkError("this sink is not open", path=self.destination)
        return self._job

    async def _encode_chunk(self, job: _Job) -> None:
        """Join the gathered batches while the chunk before is still being encoded, then hand them on."""
        if job.chunk:
            joined = await compute_pool.run(self._join, job.chunk, job.columns.forms)
            job.chunk, job.chunk_size = [], 0
            await job.encoded()
            job.encoding = job.thread.run(job.parts.add, joined)

    # What follows is for each format to change.

    def _admit(self, batch: Batch, columns: ColumnSet, schema: Mapping[str, Any]) -> Batch:
        return columns.admit(_tensor_rows(batch) if is_checkpoint(schema) else batch)

    def _check_columns(self, forms: Mapping[str, Form]) -> None:
        """Raise BatchRefused if the format cannot hold these columns together."""

    def _join(self, batches: Sequence[Batch], forms: Mapping[str, Form]) -> list[Batch]:
        return [join_rows(batches, forms)]

    @abstractmethod
    def _encoder(self, spool: Spool) -> PartEncoder: ...

    def _before_publishing(self, forms: Mapping[str, Form]) -> None:
        """Called on the thread when a job opens, and between a commit that changes columns and its parts."""


def is_checkpoint(schema: Mapping[str, Any]) -> bool:
    return schema.get("decoder") == "checkpoint"


def _tensor_rows(batch: Batch) -> Batch:
    """A checkpoint's tensors as rows: a column for each would make a table of little but nulls."""
    from streamrec.decode._tensor_proto import array_to_tensor

    arrays = [np.asarray(column)[0, ...] for column in batch.values()]
    shapes = [np.array(array.shape, np.int64) for array in arrays]
    columns = {
        "name": Strings(batch),
        "dtype": Strings("bytes" if array.dtype.hasobject else array.dtype.name for array in arrays),
        "shape": Ragged(np.concatenate(shapes), np.cumsum([0, *map(len, shapes)])),
        "tensor": Bytes(array_to_tensor(array).SerializeToString() for array in arrays),
    }
    return Batch(columns, len(arrays))


class _Parts:
    """The parts of the coming commit. Only the log's thread touches it."""

    def __init__(self, sink: PartSink, log: CommitLog) -> None:
        self._sink = sink
        self._log = log
        self._finished: list[Intent] = []
        self._spools: dict[str, Spool] = {}
        self._encoder: PartEncoder | None = None

    def add(self, chunks: list[Batch]) -> None:
        for chunk in chunks:
            if self._encoder is not None and not self._encoder.accepts(chunk):
                self._finish_part()
            if self._encoder is None:
                name, spool = self._log.new_spool(self._sink._spool_dir)
                self._spools[name] = spool
                self._encoder = self._sink._encoder(spool)
            self._encoder.add(chunk)

    def commit(self, cursor: Cursor, schema: Mapping[str, Any], forms: Mapping[str, Form]) -> None:
        self._finish_part()
        # From here on the log may name the spools, so only recovery may remove them.
        intents, self._finished, self._spools = self._finished, [], {}
        columns, before = {name: form.to_json() for name, form in forms.items()}, self._log.state.columns
        self._log.commit(cursor, intents, schema=schema, columns=columns)
        if columns != before:
            self._sink._before_publishing(forms)
        self._log.publish()

    def discard(self) -> None:
        encoder, spools = self._encoder, self._spools
        self._encoder, self._spools, self._finished = None, {}, []
        # Storage may be failing. What cannot be removed now goes when the log is next opened.
        if encoder is not None:
            with contextlib.suppress(OSError, ValueError):
                encoder.discard()
        for name, spool in spools.items():
            with contextlib.suppress(OSError):
                spool.close()
            with contextlib.suppress(OSError):
                self._log.destination.delete(f"{LOG_FOLDER}/{name}")

    def _finish_part(self) -> None:
        if self._encoder is not None:
            self._encoder.finish()
            self._encoder = None
            name, spool = next(reversed(self._spools.items()))
            self._finished.append(Intent(name, *spool.finish()))


@dataclass
class _Job:
    thread: LogThread
    parts: _Parts
    schema: Mapping[str, Any] = field(default_factory=dict)
    columns: ColumnSet = field(init=False)
    chunk: list[Batch] = field(default_factory=list)
    chunk_size: int = 0
    part_size: int = 0
    encoding: asyncio.Future[None] | None = None

    async def encoded(self) -> None:
        encoding, self.encoding = self.encoding, None
        if encoding is not None:
            await encoding

    def discard(self) -> asyncio.Future[None]:
        if self.encoding is not None and not self.encoding.cancel():
            self.encoding.exception()  # Seen: its rows are being dropped anyway.
        self.chunk, self.chunk_size, self.part_size, self.encoding = [], 0, 0, None
        return self.thread.run(self.parts.discard)
