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
from streamrec.plan._follow import FollowPlan
from streamrec.plan._listing import ListingPlan
from streamrec.plan._plan import Bookmark, Plan
from streamrec.plan._shuffled import ShuffledPlan
from streamrec.plan._tracked import TrackedPlan
from streamrec.records._frames import Skip

_T = TypeVar("_T")
_log = logging.getLogger("streamrec")


def cursor_at(trail: Trail, count: int | None) -> Cursor:
    """The cursor after `count` records of a trail, or at its very end."""
    return Cursor(trail.end if count is None else trail.bookmark(count))


class SourceStream(Stream[_T]):
    """A stream over the records of a source."""

    def __init__(
        self, source: Source, options: Options, *, is_tracked: bool = False, runs_user_code: bool = False
    ) -> None:
        if options.on_error == "dead_letter" and not is_tracked:
            raise ValueError("only ingest has a place for dead letters: use on_error='skip' with on_skip")
        stats = source.stats = options.stats or Stats()
        self._scheduler = Scheduler(options, stats, runs_user_code=runs_user_code)
        super().__init__(self._scheduler)
        self._subject = ", ".join(part.path for part in source.paths[:3]) + ", ..." * (len(source.paths) > 3)
        kind: type[Plan] = TrackedPlan if is_tracked else ListingPlan
        if options.follow or options.shuffle:
            kind = FollowPlan if options.follow else ShuffledPlan
        self._plan = kind(source, options, stats, options.resume._bookmark if options.resume else None)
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
