"""Cutting the steps into batches before they are decoded, so that columns never have to be joined."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from streamrec.pipeline._channel import END, Pause
from streamrec.pipeline._options import Options
from streamrec.pipeline._source_stream import Intake
from streamrec.pipeline._steps import Mark, Rows, Step, stay

_MOST_MARKS = 1 << 16  # Skips that wait for a batch to fill. Past this, it goes out short.
_MOST_PLANS = 64


@dataclass(slots=True)
class Plan:
    """The steps of one batch. `start` is the number of records before it."""

    start: int
    steps: list[Step] = field(default_factory=list)
    rows: int = 0

    def split(self, rows: int) -> tuple[Plan, Plan]:
        """The steps before row number `rows`, and the rest."""
        head, tail = Plan(self.start), Plan(self.start + rows)
        for step in self.steps:
            room = rows - head.rows
            if tail.steps or (isinstance(step, Rows) and not room):
                tail.add(step)
            elif isinstance(step, Rows) and room < len(step):
                head.add(step.cut(0, room))
                tail.add(step.cut(room, len(step)))
            else:
                head.add(step)
        return head, tail

    def add(self, step: Step) -> None:
        self.steps.append(step)
        if isinstance(step, Rows):
            self.rows += len(step)


class Batcher:
    """Hands `dispatch` the plans of batches, several at a time where they are small.

    `rows_a_job` says how many rows are worth a thread hop.
    """

    def __init__(
        self,
        options: Options,
        dispatch: Callable[[list[Plan]], Awaitable[None]],
        rows_a_job: Callable[[], int],
    ) -> None:
        self._options = options
        self._dispatch = dispatch
        self._rows_a_job = rows_a_job
        self._plan = Plan(options.resume.records if options.resume else 0)
        self._due: float | None = None  # When following: when the plan goes out, full or not.
        self._job: list[Plan] = []
        self._job_rows = 0

    async def run(self, intake: Intake) -> None:
        try:
            while (step := await intake.get(self._deadline())) is not END:
                if isinstance(step, Rows):
                    await self._add_rows(step)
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
        if len(plan.steps) - plan.rows >= (_MOST_MARKS if plan.rows else 1 if is_idle else _MOST_PLANS):
            return True
        return self._due is not None and time.monotonic() >= self._due

    def _add(self, step: Step) -> None:
        if self._options.follow and not self._plan.steps:
            self._due = time.monotonic() + self._options.max_latency
        self._plan.add(step)

    async def _add_rows(self, rows: Rows) -> None:
        size, start, total = self._options.batch_size, 0, len(rows)
        while start < total:
            stop = min(total, start + size - self._plan.rows)
            self._add(rows if stop - start == total else rows.cut(start, stop))
            start = stop
            if self._plan.rows == size:
                self._close_plan()
                if self._job_rows >= self._rows_a_job() or len(self._job) >= _MOST_PLANS:
                    await self._send()

    def _close_plan(self) -> None:
        plan, self._due = self._plan, None
        if plan.steps:
            self._job.append(plan)
            self._job_rows += plan.rows
            self._plan = Plan(plan.start + plan.rows)

    async def _send(self) -> None:
        job, self._job, self._job_rows = self._job, [], 0
        if job:
            await self._dispatch(job)
