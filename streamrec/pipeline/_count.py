"""count_records."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Unpack

from streamrec._threads import io_pool
from streamrec.discovery._source import Source
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._channel import Pause
from streamrec.pipeline._options import Options, ReadOptions
from streamrec.pipeline._source_stream import Intake, SourceStream
from streamrec.records._index import load_index
from streamrec.storage._entry import Entry

_INDEX_BLIND = ("offset", "skip", "limit", "shard", "resume", "max_bytes", "compression", "max_record_size")


class _Count(SourceStream[None]):
    """Reads and verifies, and makes nothing of the records."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        self.indexed = 0
        default = Options()
        if all(getattr(options, name) == getattr(default, name) for name in _INDEX_BLIND):
            self._flow.narrow = lambda entries: io_pool.run(self._without_indexed, entries)

    def _without_indexed(self, entries: list[Entry]) -> list[Entry]:
        rest = []
        for entry in entries:
            index = load_index(entry.location) if entry.location else None
            if index is None:
                rest.append(entry)
            else:
                self.indexed += len(index)
        return rest

    async def _forward(self, intake: Intake, outbox: Outbox) -> None:
        while not isinstance(step := await intake.get(None), Pause):
            await outbox.room(0)
            outbox.put_ready([step], charged=step.cost)

    def _unpack(self, result: list[Any]) -> Iterator[None]:
        self._report(result)
        self._deliver(result)
        return iter(())


def count_records(source: object, **options: Unpack[ReadOptions]) -> int:
    """The number of records that `read_records` would give. Blocking.

    A file that has an index is counted from it. Any other is read and verified, but not decoded.
    """
    checked = Options.of(options, ReadOptions)
    if checked.follow:
        raise ValueError("a followed source has no end to count to")
    stream = _Count(Source(source, include=checked.include, exclude=checked.exclude), checked)
    before = stream.stats.records
    with stream:
        next(stream, None)
    stream.stats.records += stream.indexed
    return stream.stats.records - before
