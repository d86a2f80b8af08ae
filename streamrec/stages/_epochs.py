"""Reading the legs of an `EpochsPlan`, one after the other."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._stats import Stats
from streamrec._threads import io_pool
from streamrec.engine._bundle import Bundle
from streamrec.engine._scheduler import Scheduler
from streamrec.plan._epochs import EpochsPlan
from streamrec.plan._plan import Plan
from streamrec.plan._positions import EpochPosition
from streamrec.plan._split import Progress

_T = TypeVar("_T")
_Load = Callable[[Scheduler, Plan], AsyncIterator[Bundle]]

# A shard that is dealt nothing in one shuffled epoch may still get something in the next.
MOST_EMPTY_EPOCHS = 64


async def epochs(scheduler: Scheduler, plan: EpochsPlan, load: _Load) -> AsyncIterator[Bundle]:
    """Give the bundles that `load` reads for each leg. A bundle that begins the leg comes before them."""
    start, to_skip, empty = plan.start_position, plan.to_skip, 0
    while plan.has_epoch(start.epoch):
        if start.epoch in plan.stops:
            empty = 0
        elif empty == MOST_EMPTY_EPOCHS:  # Its share stays the same until an old shard's work joins the pool.
            if not (later := [epoch for epoch in plan.stops if epoch > start.epoch]):
                return
            start, empty = EpochPosition(min(later)), 0
        empty += plan.options.repeat is True
        for leg, position, rows in await scheduler.on_loop(io_pool.run, plan.legs, start):
            yield Bundle.of(Progress(None, position))  # type: ignore[arg-type]
            if rows is not None:
                yield await apart(scheduler, plan.options, partial(_first_rows, load, leg, rows))
                continue
            leg.to_skip = to_skip
            async for bundle in load(scheduler, leg):
                passed = sum([step.passed for step in bundle.progress]) if to_skip else 0
                to_skip -= passed
                if passed or len(bundle):
                    empty = 0
                yield bundle
                del bundle
        start = EpochPosition(start.epoch + 1)


def begins_leg(bundle: Bundle) -> bool:
    return bool(bundle.progress) and isinstance(bundle.progress[0].place, EpochPosition)


async def _first_rows(load: _Load, plan: Plan, rows: int, scheduler: Scheduler) -> Bundle:
    async for bundle in load(scheduler, plan):
        if len(bundle):
            return bundle.cut(0, rows)
    raise CursorError("the records in the cursor's shuffle window have changed")


async def apart(
    scheduler: Scheduler, options: Options, read: Callable[[Scheduler], Coroutine[Any, Any, _T]]
) -> _T:
    """Run `read` under a scheduler of its own, so that what it has begun to read ahead stops when it does."""
    own = Scheduler(options, Stats(), runs_user_code=True)
    results: list[_T] = []

    async def main() -> None:
        results.append(await read(own))

    async def serve() -> None:
        await own.serve(main(), lambda tasks: None)
        own.end()
        await own.get()  # It raises what `main` raised.

    await scheduler.on_loop(serve)
    return results.pop()
