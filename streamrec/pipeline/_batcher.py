"""Cutting the steps into batches before they are decoded, so that columns never have to be joined."""

from __future__ import annotations

import time
from collections.abc import Iterator

from streamrec._options import Options
from streamrec.pipeline._channel import END, Pause
from streamrec.pipeline._dispatch import MOST_PLANS, Dispatcher
from streamrec.pipeline._plan import Plan
from streamrec.pipeline._source_stream import Intake
from streamrec.pipeline._sprint import Offer
from streamrec.pipeline._steps import Mark, Rows, Step, stay

_MOST_MARKS = 1 << 16  # Skips that wait for a batch to fill. Past this, it goes out short.


class Batcher:
    """Hands the dispatcher the plans of batches, several at a time where they are small."""

    def __init__(self, options: Options, dispatcher: Dispatcher) -> None:
        self._options = options
        self._dispatcher = dispatcher
        self._plan = Plan(options.resume.records if options.resume else 0)
        self._due: float | None = None  # When following: when the plan goes out, full or not.
        self._job: list[Plan] = []
        self._job_rows = 0

    async def run(self, intake: Intake) -> None:
        try:
            while (step := await intake.get(self._deadline())) is not END:
                if isinstance(step, Rows):
                    await self._add_rows(step)
                elif isinstance(step, Offer):
                    await self._send()
                    await self._dispatcher.run_sprint(step.sprint, self._fill, lambda: self._plan)
                elif isinstance(step, Mark):
                    self._add(step)
                is_idle = isinstance(step, Pause)
                if self._must_close(is_idle):
                    self._close_plan()
                    await self._send()
                elif is_idle:
                    await self._send()
        except Exception:
            self._close_plan()
            await self._send()
            raise
        if self._options.drop_remainder and self._plan.rows:
            skips = [step for step in self._plan.steps if isinstance(step, Mark) and step.skip]
            self._plan = Plan(self._plan.start, [Mark(stay, mark.skip) for mark in skips])
        self._close_plan()
        await self._send()

    def _deadline(self) -> float | None:
        """Nothing that is ready waits for what is not."""
        return 0.0 if self._job or (self._plan.steps and not self._plan.rows) else self._due

    def _must_close(self, is_idle: bool) -> bool:
        plan = self._plan
        if len(plan.steps) - plan.rows >= (_MOST_MARKS if plan.rows else 1 if is_idle else MOST_PLANS):
            return True
        return self._due is not None and time.monotonic() >= self._due

    def _add(self, step: Step) -> None:
        if self._options.follow and not self._plan.steps:
            self._due = time.monotonic() + self._options.max_latency
        self._plan.add(step)

    async def _add_rows(self, rows: Rows) -> None:
        for plan in self._fill(rows):
            self._job.append(plan)
            self._job_rows += plan.rows
            if self._job_rows >= self._dispatcher.rows_a_job or len(self._job) >= MOST_PLANS:
                await self._send()

    def _fill(self, rows: Rows) -> Iterator[Plan]:
        """Add rows, and give each plan that they fill. During a sprint, the workers call this in turn."""
        size, start, total = self._options.batch_size, 0, len(rows)
        while start < total:
            stop = min(total, start + size - self._plan.rows)
            self._add(rows if stop - start == total else rows.cut(start, stop))
            start = stop
            if self._plan.rows == size:
                yield self._take_plan()

    def _take_plan(self) -> Plan:
        plan = self._plan
        self._plan, self._due = Plan(plan.start + plan.rows), None
        return plan

    def _close_plan(self) -> None:
        if (plan := self._take_plan()).steps:
            self._job.append(plan)
            self._job_rows += plan.rows

    async def _send(self) -> None:
        job, self._job, self._job_rows = self._job, [], 0
        if job:
            await self._dispatcher.send(job)
