"""count_records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from streamrec._options import OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec._threads import io_pool
from streamrec.discovery._source import Source
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._channel import Pause
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._source_stream import Intake, SourceStream
from streamrec.records._bundle import Skip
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


@takes_options
def count_records(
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
) -> int:
    """The number of records that `read_records` would give. Blocking.

    A file that has an index is counted from it. Any other is read and verified, but not decoded.
    """
    options = Options.among(locals())
    if options.follow:
        raise ValueError("a followed source has no end to count to")
    stream = _Count(options.make_source(source), options)
    before = stream.stats.records
    with stream:
        next(stream, None)
    stream.stats.records += stream.indexed
    return stream.stats.records - before
