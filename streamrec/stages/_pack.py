"""The stage that packs documents into rows of one length.

The documents' values are laid end to end, and rows are cut from them. The stage stands at a document and a
number of its values, so for `_groups` a document is a group, and its values are what the group gives.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import CursorError, LimitError
from streamrec.decode._bytes import splits_of
from streamrec.decode._columns import Ragged, describe_column, is_untyped
from streamrec.engine._scheduler import TRANSFORMING
from streamrec.plan._positions import GroupPosition, Position, inputs_of
from streamrec.stages._columns import as_bytes
from streamrec.stages._groups import CHANGED, Drought, inherited_groups, starting_at
from streamrec.stages._rows import Columns, Context, Feed, Rows, Run, Stage, Trace

ADDED_COLUMNS = ("segment_ids", "positions")
_ADDED_BYTES = 8  # For each value.
_MOST_INPUTS_A_TASK = 4  # Where rows come a few at a time, tasks are smaller rather than late.


@dataclass(frozen=True)
class Pack(Stage):
    source: Stage
    names: tuple[str, ...]
    length: int
    split: bool

    @property
    def inputs(self) -> Sequence[Stage]:
        return [self.source]

    def describe(self) -> str:
        return f"{self.source.describe()}.pack({self.length}, split={self.split})"

    async def rows(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        start, batch_size = starting_at(context, position), context.options.batch_size
        before = GroupPosition(start.input, inherited=start.inherited)
        feed = Feed(self._documents(context, start), before, lambda columns, _: self._splits(columns))

        drought = Drought(context.options, f"pack: no row has had a value in {self.names[0]!r}")

        def rows_a_task() -> int:
            """Equal tasks reuse one another's memory, and whole batches need no joining."""
            size = max(1, context.task_bytes // self._row_bytes(feed.waiting[0].columns))
            return size - size % batch_size if size > batch_size else size

        async def wait_for_a_task(values: int) -> None:
            """So many `values` are waiting already."""
            for _ in range(_MOST_INPUTS_A_TASK):
                if not await feed.more():
                    return
                rows = feed.waiting[-1]
                if added := self._splits(rows.columns).item(-1):
                    drought.end()
                else:
                    drought.go_on(rows.count, rows.trace(rows.count))
                if (values := values + added) >= rows_a_task() * self.length:
                    return
                if not values and not any(each.skips for each in feed.waiting):
                    feed.take(feed.count)

        async def calls() -> AsyncIterator[tuple[Callable[[], Rows], int]]:
            used = start.taken  # Values of the first waiting document.
            if used and (feed.totals(0)[1] != start.rows if await feed.more() else not feed.has_failed):
                raise CursorError(CHANGED)
            while True:
                totals = [feed.totals(number) for number in range(len(feed.waiting))]
                splits = splits_of(np.concatenate([np.empty(0, np.int64), *map(np.diff, totals)]))
                bounds = self._bounds(splits, used, is_last=feed.has_ended and not feed.has_failed)
                longest = 0 if self.split else int(np.diff(splits).max(initial=0))
                size = rows_a_task() if feed.count else 1
                if len(bounds) > size and not feed.has_ended and longest <= self.length:
                    bounds = bounds[: (len(bounds) - 1) // size * size + 1]
                if len(bounds) > 1:
                    # The documents that the rows reach into, of which the last may be left unfinished.
                    reached = int(splits.searchsorted(bounds[-1]))
                    done = reached - int(splits[reached] > bounds[-1])
                    run, used = feed.peek(reached), int(bounds[-1] - splits[done])
                    row_bytes = self._row_bytes(feed.waiting[0].columns)
                    feed.take(done)
                    for first in range(0, len(bounds) - 1, size):
                        its_bounds = bounds[first : first + size + 1]
                        yield partial(self._pack, run, splits, its_bounds), (len(its_bounds) - 1) * row_bytes
                    del run
                if longest > self.length:
                    reason = f"pack: a document has {longest} values, and with split=False it must fit a row"
                    raise LimitError(
                        f"{reason} of {self.length}. Cut or drop it with map()", limit=self.length
                    )
                if feed.has_ended:
                    return
                await wait_for_a_task(splits.item(-1) - (bounds.item(-1) if len(bounds) else used))

        async for task in context.scheduler.in_order("transform", TRANSFORMING, calls()):
            yield await task
        end = feed.end()
        yield Rows.last(end.trace(0), [*feed.peek(feed.count).skips, *end.skips])

    async def _documents(self, context: Context, start: GroupPosition) -> AsyncIterator[Rows]:
        """The ends of documents that old shards began, and then the input. Their traces are this stage's."""
        inherited = start.inherited
        async for group in inherited_groups(self.source, context, start):
            (piece,) = group.pieces
            columns: Any = piece.columns()
            values = group.wanted(self._splits(columns).item(-1))
            ends = {name: columns[name].values[values.start : values.stop] for name in self.names}
            inherited += len(values)
            trace = partial(_behind_documents, lambda _: None, inherited)
            yield Rows({name: Ragged(end, [0, len(values)]) for name, end in ends.items()}, 1, trace)
        async for rows in self.source.rows(context.of_input(inputs_of), start.input):
            yield dataclasses.replace(rows, trace=partial(_behind_documents, rows.trace, inherited))

    def _splits(self, columns: Columns) -> NDArray[np.int64]:
        found = []
        for name in self.names:
            if name not in columns:
                raise ValueError(f"pack: there is no column {name!r}, only {', '.join(map(repr, columns))}")
            column = columns[name]
            if not (isinstance(column, Ragged) and isinstance(column.values, np.ndarray)):
                kind = describe_column(column)
                raise ValueError(f"pack: {name!r} is {kind}, and must be ragged numbers, as from sr.VarLen")
            found.append(column.row_splits)
            if len(found) > 1 and not np.array_equal(found[0], found[-1]):
                raise ValueError(f"pack: a row's {self.names[0]!r} and {name!r} differ in length")
        return found[0]

    def _row_bytes(self, columns: Any) -> int:
        arrays = [columns[name].values for name in self.names]
        return self.length * (_ADDED_BYTES + sum(a.itemsize * math.prod(a.shape[1:]) for a in arrays))

    def _bounds(self, splits: NDArray[np.int64], used: int, *, is_last: bool) -> NDArray[np.int64]:
        """Where rows start among the values, and where the last ends. A row that could grow is left out."""
        total = splits.item(-1)
        if self.split:
            bounds = np.arange(used, total + 1, self.length)
            return np.append(bounds, total) if is_last and len(bounds) and bounds[-1] < total else bounds
        # From each document, the first that does not fit in the same row.
        following = splits.searchsorted(splits + self.length, "right") - 1
        starts, final = [0], len(splits) - 1
        while splits[after := following.item(starts[-1])] > splits[starts[-1]] and (is_last or after < final):
            starts.append(after)
        return splits[starts]

    def _pack(self, run: Run, splits: NDArray[np.int64], bounds: NDArray[np.int64]) -> Rows:
        count, wholes = len(bounds) - 1, [cast("Any", piece.whole) for piece in run.pieces]
        starts, sizes, ids = _segments(splits, bounds, self.length)
        is_padding = ids == 0

        def gathered(arrays: list[Any], which: Any, firsts: Any) -> NDArray[Any]:
            """Each segment is copied from the array that `which` numbers. Padding is copied from zeros."""
            model = _model_of(arrays)
            zeros = np.zeros((max(1, sizes[is_padding].max()), *model.shape[1:]), model.dtype)
            spans = np.empty((len(sizes), 3), np.int64)
            spans[:, 0], spans[:, 1], spans[:, 2] = which, firsts, sizes
            spans[is_padding, :2] = len(arrays), 0
            spans[:, 1:] *= zeros[:1].nbytes
            data, _ = _kernel.gather(list(map(as_bytes, [*arrays, zeros])), spans)
            return data.view(model.dtype).reshape(count, self.length, *model.shape[1:])

        piece_starts = splits[splits_of([piece.stop - piece.start for piece in run.pieces])[:-1]]
        own_starts = [w[self.names[0]].row_splits[p.start] for w, p in zip(wholes, run.pieces, strict=True)]
        which = piece_starts.searchsorted(starts, "right") - 1
        firsts = starts + (own_starts - piece_starts)[which]
        columns: Columns = {
            name: gathered([whole[name].values for whole in wholes], which, firsts) for name in self.names
        }
        # Copying from a table with a run of each id is several times as fast as `np.repeat`.
        longest = np.zeros(ids.max() + 1, np.int64)
        np.maximum.at(longest, ids, sizes)
        table = np.arange(len(longest), dtype=np.int32).repeat(longest)
        columns["segment_ids"] = gathered([table], 0, splits_of(longest)[ids])
        columns["positions"] = gathered([np.arange(longest.max(), dtype=np.int32)], 0, 0)
        # A skip goes before the row that reaches into the document behind it.
        reached = splits.searchsorted(bounds)
        skips = [
            (int(reached.searchsorted(document, "right")) - 1, skip)
            for document, skip in run.skips
            if reached[0] <= document < reached[-1]
        ]
        return Rows(columns, count, partial(_position_after, run.trace, splits, bounds), skips)


def _segments(splits: NDArray[np.int64], bounds: NDArray[np.int64], length: int) -> tuple[Any, Any, Any]:
    """The start, size and id of each segment, which is the part of one document that lies in one row.

    Each row ends with a segment of padding, whose id is 0 and which is mostly empty.
    """
    inner = splits[splits.searchsorted(bounds[0]) : splits.searchsorted(bounds[-1])]
    edges = np.sort(np.concatenate([inner, bounds]))
    edges = edges[np.append(True, edges[1:] != edges[:-1])]
    rows, numbers = bounds.searchsorted(edges[:-1], "right") - 1, np.arange(len(edges) - 1)
    firsts = edges.searchsorted(bounds)  # The number of each row's first segment.
    starts, sizes, ids = np.zeros((3, len(numbers) + len(bounds) - 1), np.int64)
    places = numbers + rows
    starts[places], sizes[places], ids[places] = (
        edges[:-1],
        edges[1:] - edges[:-1],
        numbers + 1 - firsts[rows],
    )
    sizes[ids == 0] = length - (bounds[1:] - bounds[:-1])
    return starts, sizes, ids


def _model_of(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """The array whose type all the others have, unless they are empty."""
    model = next((array for array in arrays if not is_untyped(array)), arrays[0])
    for array in arrays:
        if len(array) and (array.dtype, array.shape[1:]) != (model.dtype, model.shape[1:]):
            raise ValueError(f"pack: cannot join {describe_column(model)} and {describe_column(array)}")
    return model


def _behind_documents(trace: Trace, inherited: int, count: int) -> GroupPosition:
    return GroupPosition(trace(count), inherited=inherited)


def _position_after(
    trace: Trace, splits: NDArray[np.int64], bounds: NDArray[np.int64], rows: int
) -> Position:
    reached = int(splits.searchsorted(value := bounds.item(rows)))
    after = trace(reached)
    if splits[reached] == value:
        return after
    before, first = trace(reached - 1), splits.item(reached - 1)
    assert isinstance(before, GroupPosition) and isinstance(after, GroupPosition)
    if after.inherited > before.inherited:
        return GroupPosition(inherited=before.inherited + value - first)
    length = splits.item(reached) - first
    return GroupPosition(before.input, 0, before.inherited, 1, length, value - first, after.input)
