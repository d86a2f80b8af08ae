"""The stage that makes a row of each step of an episode, and shuffles those rows.

It holds whole episodes, and permutes only the numbers of their steps. Rows are made a few at a time, as they
are asked for, so windows and repeated columns take no room in a shuffle.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._options import Options
from streamrec.decode._cells import reshaped
from streamrec.decode._columns import Arrays, Column, Masked, Ragged, describe_column, take_rows
from streamrec.engine._scheduler import DECODING, TRANSFORMING
from streamrec.plan._positions import Position
from streamrec.plan._seeds import derived_seed, permutation
from streamrec.stages._columns import bytes_before, joined, picked, released, running_bytes
from streamrec.stages._groups import Drought, Group, Groups
from streamrec.stages._rows import Columns, Context, Rows, Skips, Stage

# Cursors count on these.
_UNSHUFFLED_BYTES = 2 << 20
_BYTES_A_STEP = 24  # For permuting it.
_WINDOWS_OF_EPISODES = 4  # The episodes come shuffled too. So many of their windows fill one of steps.
# A few of theirs are in memory at a time, so they are a smaller part of a window that is above this size.
_USUAL_WINDOW_BYTES = 64 << 20
_WINDOWS_OF_EPISODES_IF_LARGER = 16


@dataclass(slots=True)
class _Episodes:
    columns: Columns
    splits: NDArray[np.int64]
    order: NDArray[np.int64] | None  # Of the steps, if they are shuffled.
    row_bytes: int


@dataclass(frozen=True)
class Flatten(Stage):
    source: Stage
    prefix: str
    windows: Mapping[str, tuple[int, ...]]

    @property
    def inputs(self) -> Sequence[Stage]:
        return [self.source]

    def describe(self) -> str:
        return f"{self.source.describe()}.flatten({self.prefix!r})"

    async def rows(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        scheduler, options = context.scheduler, context.options
        is_usual = options.shuffle_bytes <= _USUAL_WINDOW_BYTES
        windows = _WINDOWS_OF_EPISODES if is_usual else _WINDOWS_OF_EPISODES_IF_LARGER
        inner = {"shuffle_bytes": max(1, options.shuffle_bytes // windows)}
        groups = Groups(self.source, context, position, self._measure, **inner)
        each = groups.each(sys.maxsize, options.shuffle_bytes if options.shuffle else _UNSHUFFLED_BYTES)
        skips: Skips = []
        is_large = _is_large(options)

        async def prepare() -> tuple[Group, _Episodes] | None:
            if (group := await anext(each, None)) is None:
                return None
            return group, await scheduler.run("shuffle", DECODING, self._join, group, context.depth)

        async def calls() -> AsyncIterator[tuple[Callable[[], Rows], int]]:
            nonlocal skips
            coming = None
            drought = Drought(options, f"flatten: no row has had a step under {self.prefix!r}")
            while prepared := await (coming or prepare()):
                group, episodes = prepared
                coming = None if is_large else scheduler.spawn(prepare())
                skips += group.skips
                wanted = group.wanted(episodes.splits.item(-1))
                if wanted:
                    drought.end()
                else:
                    drought.go_on(group.start.size, group.start.after)
                size = max(1, context.task_bytes // episodes.row_bytes)
                for first in range(0, len(wanted), size):
                    steps = wanted[first : first + size]
                    yield partial(self._make, group, episodes, steps, skips), len(steps) * episodes.row_bytes
                    skips = []
                del prepared, group, episodes

        async for task in scheduler.in_order("transform", TRANSFORMING, calls()):
            yield await task
        yield groups.last(skips)

    def _steps(self, columns: Columns) -> dict[str, Ragged]:
        """The columns that have steps."""
        prefix = self.prefix
        found = {
            name: column
            for name, column in columns.items()
            if isinstance(column, Ragged) and (not prefix or name == prefix or name.startswith(f"{prefix}/"))
        }
        if not found:
            known = ", ".join(f"{name!r} ({describe_column(column)})" for name, column in columns.items())
            raise ValueError(f"flatten: no ragged column is under {prefix!r}. The columns are {known}")
        return found

    def _measure(self, columns: Columns, count: int) -> NDArray[np.int64]:
        return (
            running_bytes(columns, count)
            + _BYTES_A_STEP * next(iter(self._steps(columns).values())).row_splits
        )

    def _join(self, group: Group, depth: int) -> _Episodes:
        columns = joined(group.pieces)
        group.pieces.clear()
        steps = self._steps(columns)
        first, model = next(iter(steps.items()))
        for name, column in steps.items():
            if len(unequal := np.flatnonzero(column.row_splits != model.row_splits)):
                lengths = [len(each[int(unequal[0]) - 1]) for each in (model, column)]
                raise ValueError(
                    f"flatten: a row has {lengths[0]} steps in {first!r} and {lengths[1]} in {name!r}."
                    " If a step has several values, give its spec a shape"
                )
        for name in self.windows:
            if name not in steps:
                known = ", ".join(map(repr, steps))
                raise ValueError(f"flatten: windows names {name!r}, and the columns with steps are {known}")
            if f"{name}_mask" in columns:
                raise ValueError(
                    f"flatten: a window adds the column '{name}_mask', which the rows already have"
                )
        count, size, row_bytes = model.row_splits.item(-1), group.start.size, _BYTES_A_STEP
        for name, each in columns.items():
            nbytes = bytes_before(each, np.array([size])).item()
            row_bytes += nbytes * len(self.windows.get(name, [0])) // max(1, count if name in steps else size)
        seed = derived_seed(group.options, f"steps {depth}", group.start.number)
        order = permutation(count, seed) if group.options.shuffle and count else None
        return _Episodes(columns, model.row_splits, order, row_bytes)

    def _make(self, group: Group, episodes: _Episodes, rows: range, skips: Skips) -> Rows:
        splits, order, stepped = episodes.splits, episodes.order, self._steps(episodes.columns)
        steps = np.arange(rows.start, rows.stop) if order is None else order[rows.start : rows.stop]
        numbers = splits.searchsorted(steps, "right") - 1
        columns: Columns = {}
        for name, column in episodes.columns.items():
            if name not in stepped:
                columns[name] = _taken(column, numbers)
            elif name not in self.windows:
                columns[name] = _taken(stepped[name].values, steps)
            else:
                wanted = steps[:, np.newaxis] + np.array(self.windows[name])
                clamped = wanted.clip(splits[numbers, np.newaxis], splits[numbers + 1, np.newaxis] - 1)
                columns[name] = _in_windows(_taken(stepped[name].values, clamped.ravel()), *clamped.shape)
                columns[f"{name}_mask"] = wanted == clamped
        if _is_large(group.options):  # Rows that wait downstream must not keep the episodes alive.
            columns = released(columns, group.options.shuffle_bytes)
        return Rows(columns, len(rows), group.trace(splits.item(-1), rows.start), skips, group.epoch)


def _is_large(options: Options) -> bool:
    """Whether only one shuffle window is held at a time. Otherwise the next is gathered ahead."""
    return options.shuffle and 3 * options.shuffle_bytes > options.memory_limit


def _taken(column: Column, rows: NDArray[np.int64]) -> Any:
    return picked([column], rows) if isinstance(column, Ragged) else take_rows(column, rows)


def _in_windows(column: Any, rows: int, width: int) -> Any:
    if isinstance(column, Ragged | Masked | Arrays):  # They have no shape that could take another axis.
        return Ragged(column, np.arange(rows + 1) * width)
    return reshaped(column, (rows, width, *column.shape[1:]))
