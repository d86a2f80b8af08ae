"""What one batch is to be made of."""

from __future__ import annotations

from dataclasses import dataclass, field

from streamrec.pipeline._steps import Rows, Step


@dataclass(slots=True)
class Plan:
    """The steps of one batch. `start` is the number of records before it."""

    start: int
    steps: list[Step] = field(default_factory=list)
    rows: int = 0

    @property
    def cost(self) -> int:
        return sum(step.cost for step in self.steps)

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
