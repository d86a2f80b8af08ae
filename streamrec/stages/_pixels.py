"""Decoding the images in the rows of a dataset's last stage. Until here, they have stayed encoded."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._columns import nbytes_of, take_rows
from streamrec.decode._pixels import Broken, decode_images
from streamrec.engine._accept import too_many_errors
from streamrec.engine._images import share
from streamrec.engine._scheduler import DECODING
from streamrec.plan._positions import Position
from streamrec.records._frames import Skip
from streamrec.stages._columns import joined
from streamrec.stages._rows import Columns, Context, Feed, Rows, Run, Skips, Trace


async def with_pixels(feed: Feed, context: Context) -> AsyncIterator[Rows]:
    """Each task decodes one batch, so that its pixels need no further copy. Broken rows meet `on_error`."""
    scheduler, options = context.scheduler, context.options
    size, expected, lost = options.batch_size, scheduler.result_limit, 0

    def decode(run: Run) -> tuple[Columns, list[Broken], Run]:
        columns = joined(run.pieces)
        run.pieces.clear()
        on_workers = partial(share, scheduler, options.workers)
        return *decode_images(columns, on_workers, options.memory_limit), run

    async def calls() -> AsyncIterator[tuple[Callable[[], tuple[Columns, list[Broken], Run]], int]]:
        taken = 0
        while True:
            wanted = size - (taken - lost) % size  # After broken rows, it gets back in step with the batches.
            while feed.count < wanted and await feed.more():
                pass
            if not (count := min(wanted, feed.count)):
                return
            taken += count
            yield partial(decode, feed.take(count)), expected

    skips: Skips = []  # They go before the next row that is kept.
    async for task in scheduler.in_order("decode", DECODING, calls()):
        columns, broken, run = await task
        del task
        expected = nbytes_of(columns) * size // run.size
        is_kept, reports, failure = np.ones(run.size, bool), list(run.skips), None
        for each in broken:
            row, error = each.misfit.row, each.to_error()
            skip = Skip(each.path or "", each.start, each.end, error.reason, error, each.payload)
            if options.on_error == "raise":
                failure = error
            elif lost == options.max_errors:
                failure = too_many_errors(skip, lost)
            if failure:
                is_kept[row:] = False
                break
            is_kept[row], lost = False, lost + 1
            reports.append((row, skip))
        kept = np.flatnonzero(is_kept)
        skips += [(int(kept.searchsorted(row)), skip) for row, skip in sorted(reports, key=lambda r: r[0])]
        if len(kept):
            if broken:
                columns = {name: take_rows(column, kept) for name, column in columns.items()}
            within = [(row, skip) for row, skip in skips if row < len(kept)]
            skips = [(0, skip) for _, skip in skips[len(within) :]]
            yield Rows(columns, len(kept), partial(_position_after, run.trace, kept), within)
        del columns
        if failure:
            raise failure
    end = feed.end()
    yield Rows.last(end.trace(0), [*skips, *end.skips])


def _position_after(trace: Trace, kept: NDArray[np.int64], count: int) -> Position:
    return trace(kept.item(count - 1) + 1)
