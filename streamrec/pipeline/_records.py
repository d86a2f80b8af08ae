"""read_records: a source's records, one at a time."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from streamrec._options import OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._channel import END, IDLE, Pause
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._source_stream import Intake, SourceStream
from streamrec.pipeline._steps import Chunk, Step
from streamrec.records._bundle import Skip
from streamrec.records._header import FRAME_OVERHEAD

# Between results, the event loop has a turn.
_MOST_RECORDS = 1024
_MOST_STEPS = 256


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

    _chunk: Chunk | None = None  # The one whose records are being handed out,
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
        if self._chunk is not None and self._counted < self._given:
            start, self._counted = self._counted, self._given
            self._deliver([self._chunk.cut(start, self._counted)])

    async def _finish(self) -> None:
        self._count_given()
        self._chunk = None
        await super()._finish()

    async def _forward(self, intake: Intake, outbox: Outbox) -> None:
        steps: list[Step] = []
        records = 0

        async def send() -> None:
            nonlocal steps, records
            sent, steps, records = steps, [], 0
            if sent:
                await outbox.room(0)
                outbox.put_ready(sent, charged=sum(step.cost for step in sent))

        try:
            while (step := await intake.get(time.monotonic() if steps else None)) is not END:
                if isinstance(step, Chunk):
                    for start in range(0, len(step), _MOST_RECORDS):
                        steps.append(part := step.cut(start, start + _MOST_RECORDS))
                        if (records := records + len(part)) >= _MOST_RECORDS:
                            await send()
                elif not isinstance(step, Pause):
                    steps.append(step)
                if step is IDLE or len(steps) >= _MOST_STEPS:
                    await send()
        except Exception:
            await send()
            raise
        await send()

    def _unpack(self, result: list[Any]) -> Iterator[Record]:
        for step in result:
            if not isinstance(step, Chunk):
                self._report([step])
                self._deliver([step])
                continue
            self._chunk, self._given, self._counted = step, 0, 0
            data, path, shift = memoryview(step.buffers[0]), step.file.path, step.shift
            for row, (_, start, length) in enumerate(step.spans.tolist()):
                self._given = row + 1
                offset = start + shift
                index = step.first + row * step.stride if step.numbered else None
                payload = data[start : start + length].tobytes()
                yield Record(payload, path, offset, offset + length + FRAME_OVERHEAD, index)
            self._count_given()
            self._chunk = None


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
    return RecordStream(options.make_source(source), options)
