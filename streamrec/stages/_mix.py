"""The stage that interleaves the rows of several datasets.

Row `n` of a dataset with weight `w` is due at the time `(n + u) / w`, and rows go out in the order of those
times. `u` is one half, or in a shuffled read a random number below 1. So every stretch of rows has the right
proportions, and the stage's position is no more than a count for each dataset.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import CursorError
from streamrec.decode._columns import describe_column, is_untyped, nbytes_of
from streamrec.engine._batch import with_same_names
from streamrec.engine._scheduler import TRANSFORMING
from streamrec.plan._positions import MixPosition, Position, expected
from streamrec.plan._seeds import derived_seed, fractions, input_seed
from streamrec.stages._columns import picked
from streamrec.stages._rows import Columns, Context, Feed, Rows, Run, Stage, Trace

_LEAST_BUFFER = 1 << 14


@dataclass(frozen=True)
class Mix(Stage):
    sources: tuple[Stage, ...]
    weights: tuple[float, ...]  # Their sum is 1.

    @property
    def inputs(self) -> Sequence[Stage]:
        return self.sources

    def describe(self) -> str:
        pairs = zip(self.weights, self.sources, strict=True)
        return f"mix({', '.join(f'{weight!r} of {source.describe()}' for weight, source in pairs)})"

    async def rows(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        scheduler, options = context.scheduler, context.options
        start = self._checked(position)
        counts = list(start.counts)
        feeds = [
            Feed(source.rows(self._context_of(number, context), inner), inner)
            for number, (source, inner) in enumerate(zip(self.sources, start.inputs, strict=True))
        ]
        seeds = [derived_seed(options, f"mix {context.depth}", number) for number in range(len(feeds))]
        row_bytes = 0

        def times(number: int, first: int, stop: int) -> NDArray[np.float64]:
            rows = np.arange(counts[number] + first, counts[number] + stop)
            return (rows + (fractions(rows, seeds[number]) if options.shuffle else 0.5)) / self.weights[
                number
            ]

        async def calls() -> AsyncIterator[tuple[Callable[[], tuple[Rows, int]], int]]:
            for step in itertools.count():
                for task in [
                    scheduler.spawn(feed.more()) for feed in feeds if not (feed.count or feed.has_ended)
                ]:
                    await task
                for feed in feeds:
                    if feed.has_failed:
                        feed.end()
                live = [number for number, feed in enumerate(feeds) if feed.count]
                if not live:
                    return
                if not step:
                    _check_alike({number: feeds[number].waiting[0].columns for number in live})
                # Up to this time, all the rows that are due have arrived.
                horizon = min(times(n, feeds[n].count - 1, feeds[n].count).item() for n in live)
                due = [np.empty(0)] * len(feeds)
                for n in live:
                    most = min(feeds[n].count, math.ceil(horizon * self.weights[n]) - counts[n] + 2)
                    due[n] = (found := times(n, 0, most))[found <= horizon]
                runs = [feed.take(len(its_times)) for feed, its_times in zip(feeds, due, strict=True)]
                waiting = [(partial(_interleave, runs, due, counts.copy()), sum(map(len, due)) * row_bytes)]
                counts[:] = [count + run.size for count, run in zip(counts, runs, strict=True)]
                del runs
                yield waiting.pop()

        async for task in scheduler.in_order("transform", TRANSFORMING, calls()):
            rows, row_bytes = await task
            yield rows
        ends = [feed.end() for feed in feeds]
        position = MixPosition([end.trace(0) for end in ends], counts)
        yield Rows.last(position, [skip for end in ends for skip in end.skips])

    def _checked(self, position: Position) -> MixPosition:
        count = len(self.sources)
        found = expected(position, MixPosition) or MixPosition([None] * count, [0] * count)
        if len(found.inputs) != count:
            raise CursorError("the cursor is damaged: it mixes another number of datasets")
        return found

    def _context_of(self, number: int, context: Context) -> Context:
        """Half of the memory is shared by weight, and half equally."""
        options, share = context.options, (self.weights[number] + 1 / len(self.sources)) / 2
        return context.of_input(
            lambda position: self._checked(position).inputs[number],
            seed=input_seed(options.seed, number),
            shuffle_bytes=math.ceil(options.shuffle_bytes * share),
            memory_limit=math.ceil(options.memory_limit * share),
            buffer_size=min(options.buffer_size, max(int(options.buffer_size * share), _LEAST_BUFFER)),
            max_open_files=math.ceil(options.max_open_files * share),
        )


def _interleave(runs: list[Run], times: list[NDArray[np.float64]], counts: list[int]) -> tuple[Rows, int]:
    """The mixed rows, and the bytes of one."""
    order = np.concatenate(times).argsort(kind="stable")
    sizes = [run.size for run in runs]
    pieces = [piece for run in runs for piece in run.pieces]
    parts = with_same_names([piece.columns() for piece in pieces], [p.stop - p.start for p in pieces])
    columns = {name: picked([part[name] for part in parts], order) for name in parts[0]}
    firsts = zip(itertools.accumulate(sizes, initial=0), runs, strict=False)
    skips = [(first + row, skip) for first, run in firsts for row, skip in run.skips]
    if skips:
        places = order.argsort()
        skips = sorted(((places.item(row), skip) for row, skip in skips), key=lambda pair: pair[0])
    origins = np.repeat(np.arange(len(runs)), sizes)[order]
    trace = partial(_position_after, origins, [run.trace for run in runs], counts)
    return Rows(columns, len(order), trace, skips), nbytes_of(columns) // len(order)


def _position_after(
    origins: NDArray[np.int64], traces: list[Trace], counts: list[int], rows: int
) -> Position:
    drawn = np.bincount(origins[:rows], minlength=len(traces)).tolist()
    return MixPosition(
        [trace(count) for trace, count in zip(traces, drawn, strict=True)],
        [before + count for before, count in zip(counts, drawn, strict=True)],
    )


def _check_alike(datasets: dict[int, Columns]) -> None:
    (first, model), *others = datasets.items()
    for number, columns in others:
        faults = [f"only dataset {first} has {name!r}" for name in model if name not in columns]
        faults += [f"only dataset {number} has {name!r}" for name in columns if name not in model]
        for name in filter(columns.__contains__, model):
            one, other = describe_column(model[name]), describe_column(columns[name])
            is_known = not (is_untyped(model[name]) or is_untyped(columns[name]))
            if is_known and one.replace("nullable ", "") != other.replace("nullable ", ""):
                faults.append(f"{name!r} is {one} in dataset {first} and {other} in dataset {number}")
        if faults:
            raise ValueError(
                f"the mixed datasets have different columns: {'; '.join(faults)}. Make them alike with their"
                " specs, or with map()"
            )
