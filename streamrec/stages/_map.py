"""The stage that runs a user's function on the workers."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamrec.decode._batch import Batch
from streamrec.engine._scheduler import TRANSFORMING
from streamrec.plan._positions import Position
from streamrec.plan._seeds import batch_seed, derived_seed
from streamrec.stages._columns import detached, joined, released, running_bytes
from streamrec.stages._groups import Drought, Group, Groups
from streamrec.stages._rows import Context, Piece, Rows, Skips, Stage

# The function's batches do not depend on any option, so neither do its results.
_MOST_ROWS = 1024
_MOST_BYTES = 2 << 20


@dataclass(frozen=True)
class Map(Stage):
    source: Stage
    function: Callable[[Batch], Mapping[str, Any]]
    most_rows: int = _MOST_ROWS

    @property
    def inputs(self) -> Sequence[Stage]:
        return [self.source]

    def describe(self) -> str:
        return f"{self.source.describe()}.map()"

    async def rows(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        scheduler = context.scheduler
        groups = Groups(self.source, context, position, running_bytes)
        expected = scheduler.result_limit // context.options.workers  # Until a result has been seen.

        async def calls() -> AsyncIterator[tuple[Callable[[], tuple[Rows, int, int]], int]]:
            async for group in groups.each(self.most_rows, _MOST_BYTES):
                yield partial(self._apply, group, context.depth), expected

        skips: Skips = []
        drought = Drought(context.options, "map: the function has kept no row")
        async for task in scheduler.in_order("transform", TRANSFORMING, calls()):
            rows, size, expected = await task
            skips += rows.skips
            if rows.count:
                rows.skips, skips = skips, []
                drought.end()
                yield rows
            else:
                drought.go_on(size, rows.trace(0))
        yield groups.last(skips)

    def _apply(self, group: Group, depth: int) -> tuple[Rows, int, int]:
        """The result, the number of rows that went into it, and the bytes that it took."""
        seed = batch_seed(derived_seed(group.options, "map", depth), group.start.number)
        batch = Batch(joined(group.pieces), group.start.size, seed=seed)
        group.pieces.clear()
        held = batch.nbytes
        result = Batch(self.function(batch))
        wanted = group.wanted(result.num_rows)
        columns = released(Piece(dict(result), wanted.start, wanted.stop).columns(), held)
        columns = {name: detached(column) for name, column in columns.items()}
        trace = group.trace(result.num_rows, wanted.start)
        rows = Rows(columns, len(wanted), trace, group.skips, group.epoch)
        return rows, group.start.size, max(held, result.nbytes)
