"""What the built-in sinks share: gathering batches, encoding them off the loop, and committing parts."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, get_args

import numpy as np

from streamrec._checks import integer, refuse_unknown, seconds
from streamrec._errors import SinkError
from streamrec._options import Options
from streamrec._threads import compute_pool
from streamrec.commit._commit_log import CommitLog
from streamrec.commit._destination import Spool, open_destination
from streamrec.commit._destination_lock import LockKind
from streamrec.commit._log_thread import LEASE_TIMEOUT, LogThread
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Bytes, Ragged, Strings
from streamrec.ingestion._sink import LoggedSink, SinkContext
from streamrec.pipeline._cursor import Cursor
from streamrec.sinks._drafts import Drafts, PartEncoder
from streamrec.sinks._forms import Form
from streamrec.sinks._partitions import Partition, Partitioning
from streamrec.sinks._schema import (
    ColumnSet,
    check_schema,
    declared_columns,
    join_rows,
    stored_forms,
    stored_kinds,
)
from streamrec.storage._urls import checked_location

PART_SIZE = 256 << 20
CHUNK_SIZE = 16 << 20  # Rows are encoded this many bytes at a time: one row group, in Parquet.
_CHUNK_COLUMNS = 50_000  # Each column of each batch is an object, which outweighs a few rows.
MAX_OPEN_PARTITIONS = 64
_FILES_PER_COMMIT = 1000


class PartOptions(TypedDict, total=False):
    part_size: int
    lock: LockKind
    lease_timeout: float
    spool_dir: str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None


class PartSink(LoggedSink):
    """The base of the sinks that write parts. An object serves one job at a time."""

    def __init__(
        self,
        dest: str | os.PathLike[str],
        format: str,
        *,
        part_size: int = PART_SIZE,
        lock: LockKind = "auto",
        lease_timeout: float = LEASE_TIMEOUT,
        spool_dir: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **unknown: object,
    ) -> None:
        known = {*inspect.signature(type(self)).parameters, *PartOptions.__annotations__} - {"options"}
        refuse_unknown(unknown, known, type(self).__name__)
        if not isinstance(spool_dir, str | os.PathLike | None):
            raise TypeError(f"spool_dir must be a local folder, not {spool_dir!r}")
        if lock not in get_args(LockKind):
            raise ValueError(f"lock must be 'auto', 'lease' or 'unfenced', not {lock!r}")
        self._destination = open_destination(dest, storage_options)
        self.destination = self._destination.path
        self._format = format
        self._part_size = integer("part_size", part_size, 1)
        self._lock = lock
        self._lease_timeout = seconds("lease_timeout", lease_timeout)
        self._spool_dir = None if spool_dir is None else checked_location(spool_dir)
        self._partitioning = Partitioning(None, self.destination, takes_empty=True)
        self._max_open_partitions = MAX_OPEN_PARTITIONS
        self._may_create = True
        self._job: _Job | None = None

    async def open(self, context: SinkContext) -> Cursor | None:
        if self._job is None:
            thread = LogThread(
                self._destination,
                self._format,
                lock=self._lock,
                lease_timeout=self._lease_timeout,
                create=self._may_create,
            )
            self._job = _Job(
                thread, Drafts(thread.log, self._encoder, self._spool_dir, self._max_open_partitions)
            )
        job = self._job
        job.schema = json.loads(json.dumps(dict(context.schema)))
        await self.abort()
        await job.thread.open()
        state = job.thread.log.state
        if state.parts:
            check_schema(state.schema, job.schema, self.destination)
        job.layout, job.is_checked = await job.thread.run(self._layout, job.thread.log), False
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
        job = self._open_job()
        return job.part_size >= self._part_size or len(job.drafts.files) >= _FILES_PER_COMMIT

    async def commit(self, cursor: Cursor) -> None:
        job = self._open_job()
        await self._encode_chunk(job)
        await job.encoded()
        await job.thread.run(self._commit, job, cursor, job.columns.forms)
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

    def _begin_job(self, options: Options, schema: Mapping[str, Any] | None, *, has_origin: bool) -> Options:
        self._may_create = options.create
        if schema is None:
            return options
        options = self._partitioning.reading_folders(options, declared_columns(schema))
        return self._partitioning.rejecting_values(options)

    def _log_thread(self) -> LogThread:
        return self._open_job().thread

    def _stored_kinds(self) -> dict[str, str]:
        return stored_kinds(self._open_job().columns.forms)

    def _open_job(self) -> _Job:
        if self._job is None:
            raise SinkError("this sink is not open", path=self.destination)
        return self._job

    async def _encode_chunk(self, job: _Job) -> None:
        """Join the gathered batches while the chunk before is still being encoded, then hand them on."""
        if job.chunk:
            joined = await compute_pool.run(self._pieces, job.chunk, job.columns.forms)
            job.chunk, job.chunk_size = [], 0
            await job.encoded()
            job.encoding = job.thread.run(job.drafts.add, joined)

    def _pieces(self, batches: Sequence[Batch], forms: Mapping[str, Form]) -> list[tuple[Partition, Batch]]:
        return [piece for chunk in self._join(batches, forms) for piece in self._partitioning.split(chunk)]

    def _commit(self, job: _Job, cursor: Cursor, forms: Mapping[str, Form]) -> None:
        log, columns = job.thread.log, {name: form.to_json() for name, form in forms.items()}
        has_changed = columns != log.state.columns
        if forms and (has_changed or not job.is_checked):
            self._before_committing(log, forms)
            job.is_checked = True
        files = job.drafts.take()
        log.commit(cursor, files, schema=job.schema, columns=columns, layout=job.layout)
        if has_changed:
            self._before_publishing(forms)
        log.publish()
        if files:
            self._after_publishing(log)

    # What follows is for each format to change.

    def _admit(self, batch: Batch, columns: ColumnSet, schema: Mapping[str, Any]) -> Batch:
        batch = _tensor_rows(batch) if is_checkpoint(schema) else batch
        return columns.admit(
            self._partitioning.admit(batch, columns.forms) if self._partitioning.names else batch
        )

    def _layout(self, log: CommitLog) -> dict[str, Any]:
        """What the log is to say of how the destination is arranged. Raises SinkError if it is otherwise."""
        stored, names = log.state.layout.get("partition_by", []), self._partitioning.names
        if log.state.parts and stored != names:
            raise SinkError(
                f"it was written with partition_by={stored}, not {names}. To change that, write to a new"
                " destination with start_from (--start-from) set to this one",
                path=self.destination,
            )
        return {"partition_by": names} if names else {}

    def _check_columns(self, forms: Mapping[str, Form]) -> None:
        """Raise BatchRefused if the format cannot hold these columns together."""

    def _join(self, batches: Sequence[Batch], forms: Mapping[str, Form]) -> list[Batch]:
        return [join_rows(batches, forms)]

    @abstractmethod
    def _encoder(self, spool: Spool) -> PartEncoder: ...

    def _before_committing(self, log: CommitLog, forms: Mapping[str, Form]) -> None:
        """Called on the thread before a job's first commit, and before each that changes columns."""

    def _after_publishing(self, log: CommitLog) -> None:
        """Called on the thread after a commit that had files."""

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


@dataclass
class _Job:
    thread: LogThread
    drafts: Drafts
    layout: Mapping[str, Any] = field(default_factory=dict)
    is_checked: bool = False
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
        return self.thread.run(self.drafts.discard)
