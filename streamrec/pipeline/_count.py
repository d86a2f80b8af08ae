"""count_records."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any

from streamrec._options import OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec._threads import io_pool
from streamrec.engine._accept import Trail
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._source_stream import SourceStream, records_of
from streamrec.plan._split import Split
from streamrec.records._frames import Skip
from streamrec.records._index import load_index
from streamrec.stages import _read

# With any of these options, the number of a file's records is not the number that a read would give.
_INDEX_BLIND = (
    "offset", "skip", "limit", "shard", "resume", "max_bytes", "compression", "max_record_size", "on_error",
)  # fmt: skip


class _Count(SourceStream[None]):
    """Reads and verifies, and makes nothing of the records."""

    async def _prepare(self) -> None:
        await super()._prepare()
        plan, default = self._plan, Options()
        if all(getattr(plan.options, name) == getattr(default, name) for name in _INDEX_BLIND):
            plan.splits = await io_pool.run(
                lambda: [split for split in plan.splits if not self._count_index(split)]
            )

    def _count_index(self, split: Split) -> bool:
        index = load_index(split.entry.location) if split.entry.location and split.is_whole else None
        if index is not None:
            self.stats.records += len(index)
            self.stats.files_done += 1
            self.stats.stored_bytes -= split.size or 0
        return index is not None

    def _read(self) -> Coroutine[Any, Any, None]:
        return _read.read_records(self._scheduler, self._plan, keeps_payloads=False)

    def _unpack(self, result: tuple[None, Trail, range]) -> Iterator[None]:
        _, trail, rows = result
        self._count(trail, rows)
        self._pass_tail(trail)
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
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = 10 << 30,
    stats: Stats | None = None,
) -> int:
    """The number of records that `read_records` would give. Blocking.

    A file that has an index is counted from it. Any other is read and verified, but not decoded.
    """
    options = Options.among(locals())
    if options.follow:
        raise ValueError("a followed source has no end to count to")
    stream = _Count(records_of(source, options), options)
    before = stream.stats.records
    with stream:
        next(stream, None)
    return stream.stats.records - before
