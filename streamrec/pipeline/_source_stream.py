"""What the streams of records and of batches share: a plan, a scheduler, a cursor and the stats."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.discovery._source import Source
from streamrec.engine._accept import Trail
from streamrec.engine._scheduler import Scheduler
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._stream import Stream
from streamrec.plan._epochs import EpochsPlan
from streamrec.plan._listing import ListingPlan
from streamrec.plan._merge import for_shard
from streamrec.plan._plan import Bookmark, Plan
from streamrec.plan._positions import DatasetState
from streamrec.plan._shuffled import ShuffledPlan
from streamrec.records._frames import Skip
from streamrec.stages._deliver import StagesPlan
from streamrec.stages._records import Records
from streamrec.stages._rows import Stage

_T = TypeVar("_T")
_log = logging.getLogger("streamrec")


class HasStage:
    """What the streams need to know of a `Dataset`."""

    __slots__ = ("_stage",)
    _stage: Stage


def source_of(source: object, options: Options, *, late_shards: bool = False) -> Source | Stage:
    """What a user gave as a source. This does no I/O."""
    if not isinstance(source, HasStage):
        if isinstance(source, list | tuple) and any(isinstance(each, HasStage) for each in source):
            raise TypeError("a list of sources cannot hold datasets: combine them with sr.mix")
        return options.make_source(source, late_shards=late_shards)
    for name in ("include", "exclude", "allow_missing_shards", "storage_options"):
        if getattr(options, name):
            raise TypeError(f"a dataset has listed its files already: give {name}= to sr.dataset")
    for name in ("follow", "offset"):
        if getattr(options, name):
            raise ValueError(f"a dataset is a fixed list of records, so it cannot go with {name}=")
    return source._stage


def records_of(source: object, options: Options) -> Source | Stage:
    """The same, for a reader that decodes nothing."""
    found = source_of(source, options)
    if not isinstance(found, Source | Records):
        raise TypeError("this dataset's rows are not records: read it with read_batches, or use its count()")
    return found


def _plan_for(source: Source | Stage, options: Options, stats: Stats, is_tracked: bool) -> Plan:
    resume = for_shard(options.resume._bookmark, *options.shard) if options.resume else None
    kind: type[Plan] = ShuffledPlan if options.shuffle else ListingPlan
    if options.repeat or (resume and isinstance(resume.state, DatasetState)):
        kind = EpochsPlan
    if isinstance(source, Source):
        source.stats = stats
        if options.follow or is_tracked:  # Most programs need neither, and are spared their memory.
            from streamrec.plan._follow import FollowPlan
            from streamrec.plan._tracked import TrackedPlan

            kind = FollowPlan if options.follow else TrackedPlan
        return kind(source, options, stats, resume)
    parts = [part for records in source.find(Records) for part in records.parts]
    files = options.make_source([part.entry for part in parts])
    plan = (kind if isinstance(source, Records) else StagesPlan)(files, options, stats, resume)
    plan.parts = parts
    if isinstance(plan, StagesPlan):
        plan.stage = source
    return plan


def cursor_at(trail: Trail, count: int | None) -> Cursor:
    """The cursor after `count` records of a trail, or at its very end."""
    return Cursor(trail.end if count is None else trail.bookmark(count))


class SourceStream(Stream[_T]):
    """A stream over the records of a source."""

    def __init__(
        self,
        source: Source | Stage,
        options: Options,
        *,
        is_tracked: bool = False,
        runs_user_code: bool = False,
    ) -> None:
        if options.on_error == "dead_letter" and not is_tracked:
            raise ValueError("only ingest has a place for dead letters: use on_error='skip' with on_skip")
        stats = options.stats or Stats()
        self._scheduler = Scheduler(options, stats, runs_user_code=runs_user_code)
        super().__init__(self._scheduler)
        self._plan = _plan_for(source, options, stats, is_tracked)
        paths = [each.path for each in source.paths[:4]] if isinstance(source, Source) else ["a dataset"]
        self._subject = ", ".join(paths[:3]) + ", ..." * (len(paths) > 3)
        self._position: Callable[[], Cursor] | None = None  # A cursor is built only when someone asks.

    @property
    def stats(self) -> Stats:
        """Counts of what has been delivered and skipped so far."""
        return self._plan.stats

    @property
    def cursor(self) -> Cursor:
        """The position after what has been delivered. Pass it as `resume=` to go on from there."""
        if self._position is None:
            raise RuntimeError("the stream has no cursor before it is entered")
        return self._position()

    async def _prepare(self) -> None:
        plan = self._plan
        self._clock = time.monotonic() - plan.stats.seconds
        await plan.prepare()
        counts = (plan.resume.records, plan.resume.passed) if plan.resume else (0, 0)
        self._position = partial(Cursor, Bookmark(plan.identity, plan.state, *counts))

    async def _produce(self) -> None:
        await self._scheduler.serve(self._read(), self._plan.start)

    @abstractmethod
    def _read(self) -> Coroutine[Any, Any, None]:
        """The engine's coroutine that makes this stream's results."""

    def _report(self, skips: Iterable[Skip]) -> None:
        """Tell of skips. This comes before the cursor moves: if the callback fails, they are met again."""
        stats, on_skip = self._plan.stats, self._plan.options.on_skip
        for skip in skips:
            stats.skips += 1
            stats.skipped_bytes += (skip.end or skip.start) - skip.start
            if on_skip:
                on_skip(skip)
            else:
                _log.warning("skipped %s", skip)

    def _count(self, trail: Trail, rows: range) -> None:
        stats = self._plan.stats
        stats.records += len(rows)
        stats.bytes += trail.nbytes(rows.stop) - trail.nbytes(rows.start)
        self._note_time()

    def _pass_tail(self, trail: Trail) -> None:
        """Go past what follows a trail's last record."""
        self._report(skip for _, skip in trail.skips)
        self._position = partial(cursor_at, trail, None)
        self._note_time()

    def _note_time(self) -> None:
        self._plan.stats.seconds = time.monotonic() - self._clock
