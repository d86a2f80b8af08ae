"""Starting the jobs that make batches: of a size that is worth a thread hop, and as memory allows."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from streamrec.pipeline._assemble import Assembler, Outcome
from streamrec.pipeline._plan import Plan
from streamrec.pipeline._reading import Flow
from streamrec.pipeline._sprint import Sprint
from streamrec.pipeline._steps import Rows

MOST_PLANS = 64  # In one job.


class Dispatcher:
    def __init__(self, flow: Flow, assembler: Assembler, *, runs_user_code: bool) -> None:
        self.rows_a_job = 1
        self._flow = flow
        self._outbox = flow.outbox
        self._assembler = assembler
        self._runs_user_code = runs_user_code
        self._row_bytes: float | None = None  # Decoded, in the latest job.
        # A few records may decode to a great deal, so few jobs start until one has shown how much.
        # A user's function may take long, and the other workers should not idle meanwhile.
        self._first_jobs = flow.options.workers if runs_user_code else min(flow.options.workers, 2)

    async def send(self, plans: list[Plan]) -> None:
        rows, charged = sum(plan.rows for plan in plans), sum(plan.cost for plan in plans)
        if rows:
            estimate = await self._room(rows)
            self._start(lambda: plans, estimate, charged=charged)
        else:
            await self._outbox.room(0)
            self._outbox.put_ready(self._assembler.run(plans), charged=charged)

    async def run_sprint(
        self, sprint: Sprint, fill: Callable[[Rows], Iterable[Plan]], open_plan: Callable[[], Plan]
    ) -> None:
        """Run jobs that each read a segment, and decode the batches which it fills.

        The event loop then sees nothing but finished batches.
        """
        budget, batch_size = self._outbox.budget, self._flow.options.batch_size
        budget.release(open_plan().cost)  # The workers have it now, and only their jobs are counted.
        while sprint.has_more:
            rows = min(max(self.rows_a_job, batch_size), MOST_PLANS * batch_size)
            plans, size = sprint.claim(rows, fill)
            estimate = await self._room(size / sprint.frame_size, size)
            self._start(plans, estimate)
        await sprint.ended.wait()
        budget.used += open_plan().cost

    async def _room(self, rows: float, unread: int = 0) -> int:
        """Wait until a job may start, and give the memory that it is expected to add."""
        outbox = self._outbox
        if self._row_bytes is None:
            await outbox.budget.until(lambda: self._row_bytes is not None or len(outbox) < self._first_jobs)
        estimate = unread + int(rows * (self._row_bytes or 0))
        await outbox.room(estimate)
        return estimate

    def _start(self, plans: Callable[[], list[Plan]], estimate: int, *, charged: int = 0) -> None:
        result = self._flow.workers.run(lambda: self._assembler.run(plans()))
        self._outbox.put(result, estimate, charged=charged)
        result.add_done_callback(partial(self._learn_sizes, estimate))

    def _learn_sizes(self, estimate: int, result: asyncio.Future[list[Outcome]]) -> None:
        if result.cancelled() or result.exception():
            return
        records = read = decoded = 0
        for outcome in result.result():
            records += outcome.records
            read += outcome.record_bytes
            decoded += outcome.nbytes
        if not records:  # Its segment is left to another job, so the estimate stands.
            return
        self._row_bytes = decoded / records
        if not self._runs_user_code:
            self.rows_a_job = self._flow.options.buffer_size * records // (read + decoded)
        self._outbox.correct(result, decoded - estimate)
