"""From the rows of a dataset's last stage to batches, with their cursors."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Mapping
from typing import Any

from streamrec.decode._batch import Batch
from streamrec.decode._columns import has_images, nbytes_of
from streamrec.engine._accept import Trail
from streamrec.engine._batch import Delivery
from streamrec.engine._scheduler import DECODING, Scheduler
from streamrec.plan._plan import Bookmark, Plan
from streamrec.plan._positions import DatasetState, Past
from streamrec.plan._seeds import batch_seed, derived_seed
from streamrec.plan._shuffled import shuffle_identity
from streamrec.stages._columns import joined
from streamrec.stages._rows import Context, Feed, Run, Stage, Trace


class StagesPlan(Plan):
    """The plan of a dataset with stages. It only checks the cursor: each list of files has its own plan."""

    stage: Stage

    async def prepare(self) -> None:
        options = self.options
        self.identity = {
            "dataset": self.stage.describe(),
            "shard": "{} of {}".format(*options.shard),
            "shuffle": options.shuffle,
            **shuffle_identity(options),
        }
        self._state = self.resume.checked(DatasetState, self.identity) if self.resume else DatasetState()

    @property
    def state(self) -> DatasetState:
        """Where the read began. The stages keep their own positions."""
        return self._state

    def advance(self, progress: Any) -> None:
        raise AssertionError("no progress comes to this plan")


class _RowTrail(Trail):
    """The positions along rows from a stage. They count as the read's records."""

    def __init__(self, identity: Mapping[str, object], records: int, passed: int, past: Past, trace: Trace):
        super().__init__(identity, records)
        self._passed, self._past, self._trace = passed, past, trace

    def bookmark(self, count: int) -> Bookmark:
        state = DatasetState(self._trace(count), self._past)
        return Bookmark(self.identity, state, self.records + count, self._passed)


async def batches_of_stages(
    scheduler: Scheduler, plan: StagesPlan, kinds: Mapping[str, str], batch_bytes: int | None
) -> AsyncIterator[tuple[list[Delivery], int]]:
    """Give deliveries, and the bytes that they hold. A batch goes out short if it has `batch_bytes`."""
    options, start = plan.options, plan.state
    context = Context(scheduler, options, start.past, kinds)
    feed = Feed(plan.stage.rows(context, start.position), start.position)
    size, base_seed = options.batch_size, derived_seed(options, "batch", 0)
    records, passed = (plan.resume.records, plan.resume.passed) if plan.resume else (0, 0)
    to_skip, limit = plan.to_skip, math.inf if options.limit is None else options.limit

    def trail_of(trace: Trace) -> Trail:
        return _RowTrail(plan.identity, records, passed, start.past, trace)

    async def deliver(run: Run) -> tuple[list[Delivery], int]:
        """The run is one batch, or whole batches from one piece, which are then views of it."""
        if len(run.pieces) == 1:
            columns = run.pieces[0].columns()
        else:
            columns = await scheduler.run("transform", DECODING, joined, run.pieces)
        trail, waiting, deliveries = trail_of(run.trace), run.skips[::-1], []
        for first in range(0, run.size, size):
            stop, skips = min(first + size, run.size), []
            while waiting and waiting[-1][0] < stop:
                skips.append(waiting.pop()[1])
            rows = slice(first, stop) if stop - first < run.size else None
            batch = Batch._of_rows(columns, rows, stop - first, batch_seed(base_seed, records + first))
            deliveries.append(Delivery(batch, trail, stop, stop - first, 0, skips))
        return deliveries, nbytes_of(columns)

    while records < limit and (feed.count or await feed.more()):
        if not to_skip:
            if has_images(feed.waiting[0].columns):
                from streamrec.stages._pixels import with_pixels

                feed = Feed(with_pixels(feed, context), feed.position)
            break
        run = feed.take(min(to_skip, feed.count))
        to_skip, passed = to_skip - run.size, passed + run.size
        yield [Delivery(None, trail_of(feed.peek(0).trace), 0, skips=[skip for _, skip in run.skips])], 0
        del run
    while records < limit:
        left, count = int(min(limit - records, feed.count)), 0
        if left >= size:
            count = max(size, min(left, feed.waiting[0].count - feed.first) // size * size)
        elif feed.has_failed or (batch_bytes is not None and feed.nbytes >= batch_bytes):
            count = left
        elif feed.has_ended or records + left == limit:
            if options.drop_remainder and left:
                yield [Delivery(None, None, skips=[skip for _, skip in feed.peek(left).skips])], 0
                return
            count = left
        if count:
            yield await deliver(feed.take(count))
            records += count
        elif not feed.has_ended:
            await feed.more()
        else:
            end = feed.end()
            yield [Delivery(None, trail_of(end.trace), 0, skips=[skip for _, skip in end.skips])], 0
            return
