"""read_records: a source's records, one at a time."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from streamrec._options import OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec.engine._accept import Trail
from streamrec.engine._bundle import Bundle
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._source_stream import SourceStream, cursor_at, records_of
from streamrec.plan._split import Progress
from streamrec.records._frames import Skip
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.stages import _read


@dataclasses.dataclass(slots=True)
class Record:
    """A payload and its place. Offsets count uncompressed bytes; `index` is None where it is not known."""

    data: bytes
    path: str
    offset: int
    next_offset: int
    index: int | None


class RecordStream(SourceStream[Record]):
    """What `read_records` returns. Use it with `async with` and `async for`, or `with` and `for`."""

    _trail: Trail | None = None  # Of the records that are being handed out:
    _given = 0  # how many of them have been,
    _counted = 0  # and how many of those the cursor and the stats know of.

    @property
    def stats(self) -> Stats:
        """Counts of what has been delivered and skipped so far."""
        self._count_given()
        return super().stats

    @property
    def cursor(self) -> Cursor:
        """The position after the latest record. Pass it as `resume=` to go on from there."""
        self._count_given()
        return super().cursor

    def _count_given(self) -> None:
        if self._trail is not None and self._counted < self._given:
            self._count(self._trail, range(self._counted, self._given))
            self._position, self._counted = partial(cursor_at, self._trail, self._given), self._given

    async def _finish(self) -> None:
        self._count_given()

    def _read(self) -> Coroutine[Any, Any, None]:
        return _read.read_records(self._scheduler, self._plan, keeps_payloads=True)

    def _unpack(self, result: tuple[Bundle, Trail, range]) -> Iterator[Record]:
        bundle, trail, rows = result
        self._trail, self._given, self._counted = trail, rows.start, rows.start
        if rows:
            (step,) = bundle.cut(rows.start, rows.stop).progress
            assert isinstance(step, Progress)
            path, _, index = step.locate(0)
            views = [memoryview(buffer) for buffer in bundle.buffers]
            places = zip(bundle.spans[rows.start : rows.stop].tolist(), step.offsets().tolist(), strict=True)
            for (number, start, length), offset in places:
                self._given += 1
                payload = views[number][start : start + length].tobytes()
                yield Record(payload, path, offset, offset + length + FRAME_OVERHEAD, index)
                index = None if index is None else index + step.rows.step
            self._count_given()
        if rows.stop == len(bundle):
            self._pass_tail(trail)


@takes_options
def read_records(
    source: object,
    *,
    compression: str | None = "auto",
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_missing_shards: bool = False,
    offset: int = 0,
    shard: tuple[int, int] | None = None,
    skip: int = 0,
    limit: int | None = None,
    ordered: bool = True,
    resume: Cursor | None = None,
    follow: bool = False,
    poll_interval: float = 0.25,
    tail_timeout: float = 60.0,
    verify: bool = True,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    on_skip: Callable[[Skip], object] | None = None,
    max_record_size: int = 1 << 30,
    max_bytes: int | None = None,
    workers: int | None = None,
    memory_limit: int = 256 << 20,
    buffer_size: int | None = None,
    max_open_files: int = 16,
    io_timeout: float | None = 60.0,
    io_retries: int | None = 8,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = 10 << 30,
    stats: Stats | None = None,
) -> RecordStream:
    """Stream the records of TFRecord data, plain or compressed, with every checksum verified.

        async with read_records("train-*.tfrecord.gz") as records:
            async for record in records:
                print(record.path, record.offset, len(record.data))

    `source` is a path, glob, folder, `name@N`, URL, "-", bytes, a binary file object, an async iterable of
    bytes, or a list of these. Every good record before damage is delivered; then comes a `DataLossError`,
    unless `on_error` says otherwise.

    `include` and `exclude` choose files by name. `shard=(index, count)`, `skip` and `limit` choose records,
    in that order, and `resume` goes on from a cursor. `follow` keeps reading as files arrive and grow.
    `workers`, `memory_limit`, `buffer_size` and `max_open_files` bound what the read uses. Sizes are in
    bytes and times in seconds, and a limit of None is no limit. docs/reading.md explains every option.
    """
    options = Options.among(locals())
    return RecordStream(records_of(source, options), options)
