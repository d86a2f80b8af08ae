"""read_records: a source's records, one at a time."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from typing import Any, Unpack

from streamrec._stats import Stats
from streamrec.discovery._source import Source
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._channel import END, IDLE, Pause
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._options import Options, ReadOptions
from streamrec.pipeline._source_stream import Intake, SourceStream
from streamrec.pipeline._steps import Chunk, Step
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


def read_records(source: object, **options: Unpack[ReadOptions]) -> RecordStream:
    """Stream the records of TFRecord data, plain or compressed, with every checksum verified.

        async with read_records("train-*.tfrecord.gz") as records:
            async for record in records:
                print(record.path, record.offset, len(record.data))

    `source` is a path, glob, folder, `name@N`, URL, "-", bytes, a binary file object, an async iterable of
    bytes, or a list of these. Every good record before damage is delivered; then comes a `DataLossError`,
    unless `on_error` says otherwise. docs/reading.md lists the options.
    """
    checked = Options.of(options, ReadOptions)
    return RecordStream(Source(source, include=checked.include, exclude=checked.exclude), checked)
