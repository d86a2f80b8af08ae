"""What the streams of records and of batches share: choosing the records, and accounting for them."""

from __future__ import annotations

import logging
import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import anyio
import numpy as np

from streamrec._errors import Error, LimitError
from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.discovery._source import Source
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._channel import END, Pause
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._listing import ListingReading
from streamrec.pipeline._open_file import too_many_bytes
from streamrec.pipeline._reading import Flow, Reading
from streamrec.pipeline._steps import Mark, Rows, Step
from streamrec.pipeline._stream import Stream
from streamrec.pipeline._workers import Workers
from streamrec.records._bundle import Skip
from streamrec.records._header import FRAME_OVERHEAD

if TYPE_CHECKING:
    from streamrec.decode._decoder import Decoder

_T = TypeVar("_T")
_log = logging.getLogger("streamrec")


class Intake:
    """A reading's steps, with `skip`, `limit`, `max_bytes` and `max_errors` applied."""

    def __init__(self, flow: Flow, reading: Reading) -> None:
        options = self._options = flow.options
        self._reading = reading
        self._to_skip = flow.to_skip
        delivered = options.resume.records if options.resume else 0
        self._records_left = None if options.limit is None else options.limit - delivered
        self._bytes_left = options.max_bytes
        self._errors = 0
        self._held: Rows | None = None
        self._failure: Error | None = None

    async def get(self, deadline: float | None) -> Step | Pause:
        while True:
            if self._failure:
                raise self._failure
            if self._records_left is not None and self._records_left <= 0:
                return END
            step, self._held = self._held or await self._reading.get(deadline), None
            if isinstance(step, Mark) and step.skip:
                self._count_skip(step.skip)
            if not isinstance(step, Rows):
                return step
            if self._to_skip:
                return self._pass(step)
            if rows := self._admit(step):
                return rows

    def _pass(self, rows: Rows) -> Mark:
        if self._to_skip < len(rows):
            rows, self._held = rows.cut(0, self._to_skip), rows.cut(self._to_skip, len(rows))
        self._to_skip -= len(rows)
        return Mark(rows.mover(), passed=len(rows), cost=rows.cost)

    def _admit(self, rows: Rows) -> Rows:
        if self._records_left is not None:
            rows = rows.cut(0, min(len(rows), self._records_left))
            self._records_left -= len(rows)
        if self._bytes_left is not None:
            sizes = np.cumsum(rows.spans[:, 2] + FRAME_OVERHEAD)
            fitting = int(np.searchsorted(sizes, self._bytes_left, side="right"))
            self._bytes_left -= int(sizes[-1])
            if fitting < len(rows):
                self._failure = too_many_bytes(self._options.max_bytes or 0, *rows.locate(fitting))
                rows = rows.cut(0, fitting)
        return rows

    def _count_skip(self, skip: Skip) -> None:
        self._errors += 1
        most, cause = self._options.max_errors, skip.error
        if most is not None and self._errors > most:
            reason = f"{cause.reason}; that is one error more than max_errors={most} allows"
            raise LimitError(
                reason, limit=most, option="max_errors", path=skip.path, offset=skip.start, index=cause.index
            ) from cause
        if self._bytes_left is not None and skip.end is not None:
            self._bytes_left -= skip.end - skip.start
            if self._bytes_left < 0:
                raise too_many_bytes(self._options.max_bytes or 0, skip.path, skip.start, cause.index)


class SourceStream(Stream[_T]):
    """A stream over the records of a source."""

    def __init__(
        self, source: Source, options: Options, decoder: Decoder | None = None, *, ledger: bool = False
    ) -> None:
        self._runs_user_code = bool(options.transform or (decoder and decoder._runs_user_code))
        # A short queue keeps buffers warm, but users' functions take uneven times and need a longer one.
        spare = options.workers + 1 if self._runs_user_code else max(2, options.workers // 2)
        super().__init__(options.memory_limit - options.read_ahead, options.workers + spare)
        self._subject = ", ".join(part.path for part in source.paths[:3]) + ", ..." * (len(source.paths) > 3)
        self._options = options
        workers = Workers(options.workers, runs_user_code=self._runs_user_code)
        self._flow = Flow(source, options, self._outbox, workers, decoder)
        self._uses_ledger = ledger
        self._reading: Reading | None = None
        self._records = options.resume.records if options.resume else 0
        self._passed = options.resume._passed if options.resume else 0

    @property
    def stats(self) -> Stats:
        """Counts of what has been delivered and skipped so far."""
        return self._flow.stats

    @property
    def cursor(self) -> Cursor:
        """The position after what has been delivered. Pass it as `resume=` to go on from there."""
        if self._reading is None:
            raise RuntimeError("the stream has no cursor before it is entered")
        return self._reading.cursor(self._records, self._passed)

    async def _prepare(self) -> None:
        self._clock = time.monotonic() - self._flow.stats.seconds
        reading = self._choose_reading()(self._flow)
        await reading.prepare()
        self._reading = reading

    def _choose_reading(self) -> type[Reading]:
        if self._options.follow:
            from streamrec.pipeline._follow import FollowedReading

            return FollowedReading
        if self._options.shuffle:
            from streamrec.pipeline._shuffle import ShuffledReading

            return ShuffledReading
        if self._uses_ledger:
            from streamrec.pipeline._ledger_reading import LedgerReading

            return LedgerReading
        return ListingReading

    async def _produce(self, outbox: Outbox) -> None:
        assert self._reading is not None
        async with anyio.create_task_group() as self._flow.tasks:
            self._reading.start()
            await self._forward(Intake(self._flow, self._reading), outbox)
            self._flow.tasks.cancel_scope.cancel()

    @abstractmethod
    async def _forward(self, intake: Intake, outbox: Outbox) -> None:
        """Turn the intake's steps into results."""

    async def _finish(self) -> None:
        await self._flow.workers.stop()

    def _report(self, steps: Iterable[Step]) -> None:
        """Tell of the skips among the steps. This comes first: if the callback fails, nothing has moved."""
        stats = self._flow.stats
        for step in steps:
            if isinstance(step, Mark) and (skip := step.skip):
                stats.skips += 1
                stats.skipped_bytes += (skip.end or skip.start) - skip.start
                if self._options.on_skip:
                    self._options.on_skip(skip)
                else:
                    _log.warning("skipped %s", skip)

    def _deliver(self, steps: Iterable[Step]) -> None:
        stats = self._flow.stats
        for step in steps:
            mark = step if isinstance(step, Mark) else step.spent()
            mark.apply()
            self._passed += mark.passed
            self._records += mark.records
            stats.records += mark.records
            stats.bytes += mark.nbytes
        stats.seconds = time.monotonic() - self._clock
