"""What the stages of a dataset have in common: the rows that pass between them, and the queue they wait in.

A stage is an immutable description. Its `rows` method is an async generator that runs under the stream's
scheduler, takes the rows of the stages before it, and leaves the real work to tasks on the workers.

How rows are divided into `Rows` is a matter of speed, and must never show in what a stage gives. So each
`Rows` has a `trace`, which works out the stage's position behind any of its rows, if someone asks. A stage
that is opened at that position gives exactly the rows that would have followed.
"""

from __future__ import annotations

import bisect
import dataclasses
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamrec._options import Options
from streamrec.decode._columns import Column, nbytes_of, take_rows
from streamrec.engine._scheduler import Scheduler
from streamrec.plan._positions import Past, Position, projected
from streamrec.records._frames import Skip

Columns = dict[str, Column]
Trace = Callable[[int], Position]
Skips = list[tuple[int, Skip]]  # Each with the number of rows before it.

_TASK_BYTES = 8 << 20


@dataclass(slots=True)
class Rows:
    """Rows from a stage. The last that a stage gives has none, and `trace(0)` is the position at its end."""

    columns: Columns
    count: int
    trace: Trace  # The position behind so many of the rows.
    skips: Skips = field(default_factory=list)
    epoch: int = 0  # Rows of different epochs are never shuffled together.
    totals: NDArray[np.int64] | None = None  # See `Feed.totals`.

    @classmethod
    def last(cls, position: Position, skips: Sequence[tuple[int, Skip]]) -> Rows:
        return cls({}, 0, lambda _: position, [(0, skip) for _, skip in skips])


@dataclass(frozen=True)
class Context:
    """How one stage is read. Its `options` have its own seed, and its share of the memory."""

    scheduler: Scheduler
    options: Options
    past: Past
    kinds: Mapping[str, str]  # The stored dtypes of the columns that a sink knows.
    depth: int = 0  # How many stages follow it.
    is_replay: bool = False  # It only prepares a tail again, and reports nothing.

    def of_input(self, inner: Callable[[Any], Position], **options: Any) -> Context:
        """`inner` picks the input's position out of this stage's."""
        return dataclasses.replace(
            self,
            options=dataclasses.replace(self.options, **options),
            past=projected(self.past, inner),
            depth=self.depth + 1,
        )

    @property
    def task_bytes(self) -> int:
        """About how much one task should make, where a stage can choose."""
        return min(_TASK_BYTES, self.options.memory_limit // 16 // self.scheduler.fed_workers + 1)


_S = TypeVar("_S", bound="Stage")


class Stage(ABC):
    @abstractmethod
    def rows(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        """The rows behind `position`."""

    @abstractmethod
    def describe(self) -> str:
        """All that decides the order of the rows. Cursors store it, so its wording must not change."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Stage]: ...

    def stages(self) -> Iterator[Stage]:
        """This stage, and all that come before it."""
        yield self
        for stage in self.inputs:
            yield from stage.stages()

    def find(self, kind: type[_S]) -> list[_S]:
        """Those of its `stages` that are of one kind."""
        return [stage for stage in self.stages() if isinstance(stage, kind)]


class Piece(NamedTuple):
    """Some of the rows of columns. They are cut out only on a worker."""

    whole: Columns
    start: int
    stop: int

    def columns(self) -> Columns:
        return {name: take_rows(column, slice(self.start, self.stop)) for name, column in self.whole.items()}


class Run(NamedTuple):
    """Consecutive rows of a feed. Its `trace` also knows the position before the first."""

    pieces: list[Piece]
    size: int
    trace: Trace
    skips: Skips


class Feed:
    """The rows of a stage's input that have arrived and not been taken. `position` is before the first.

    `measure` gives a running total over the rows of some columns, from 0: their bytes, or their values.
    """

    def __init__(
        self,
        source: AsyncIterator[Rows],
        position: Position,
        measure: Callable[[Columns, int], NDArray[np.int64]] | None = None,
    ) -> None:
        self.position = position
        self.count = 0
        self.waiting: deque[Rows] = deque()
        self.first = 0  # How many rows of `waiting[0]` have been taken.
        self._source = source
        self._measure = measure
        self._end: Rows | Exception | None = None

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    @property
    def has_failed(self) -> bool:
        return isinstance(self._end, Exception)

    @property
    def nbytes(self) -> int:
        """What the waiting rows hold."""
        return sum([nbytes_of(rows.columns) for rows in self.waiting])

    async def more(self) -> bool:
        """Wait for more rows. A failure counts as the end, so that the rows before it can still be taken."""
        if self._end is None:
            try:
                rows = await anext(self._source)
            except Exception as error:
                self._end = error
                return False
            if rows.count:
                self.waiting.append(rows)
                self.count += rows.count
                return True
            self._end = rows
        return False

    def end(self) -> Rows:
        """The input's last `Rows`, or else its failure is raised."""
        if isinstance(self._end, Exception):
            raise self._end
        assert self._end is not None
        return self._end

    def totals(self, number: int) -> NDArray[np.int64]:
        """The measure of the untaken rows of `waiting[number]`. It need not start at 0."""
        rows = self.waiting[number]
        if rows.totals is None:
            assert self._measure is not None
            rows.totals = self._measure(rows.columns, rows.count)
        return rows.totals[0 if number else self.first :]

    async def gather(self, most_rows: int, most_bytes: int) -> int:
        """Wait for a group of rows, and say how many it has. That depends on nothing but the rows."""
        count = number = 0
        while count < most_rows and most_bytes > 0 and (number < len(self.waiting) or await self.more()):
            if self.waiting[number].epoch != self.waiting[0].epoch:
                break
            totals = self.totals(number)
            added = min(int(totals.searchsorted(totals[0] + most_bytes)), len(totals) - 1, most_rows - count)
            count, number, most_bytes = count + added, number + 1, most_bytes - int(totals[added] - totals[0])
        return count

    def peek(self, count: int) -> Run:
        pieces, firsts, traces, skips = [], [], [], []
        start, before = self.first, 0
        for rows in self.waiting:
            if before == count:
                break
            stop = min(rows.count, start + count - before)
            pieces.append(Piece(rows.columns, start, stop))
            firsts.append(before)
            traces.append((rows.trace, start))
            skips += [(before + row - start, skip) for row, skip in rows.skips if start <= row < stop]
            start, before = 0, before + stop - start
        return Run(pieces, count, partial(_position_in_run, self.position, firsts, traces), skips)

    def take(self, count: int) -> Run:
        run = self.peek(count)
        self.position = run.trace(count)
        self.count -= count
        self.first += count
        while self.waiting and self.first >= self.waiting[0].count:
            self.first -= self.waiting.popleft().count
        return run


def _position_in_run(
    before: Position, firsts: list[int], traces: list[tuple[Trace, int]], count: int
) -> Position:
    if not count:
        return before
    number = bisect.bisect_left(firsts, count) - 1
    trace, start = traces[number]
    return trace(start + count - firsts[number])
