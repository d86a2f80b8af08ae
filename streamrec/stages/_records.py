"""The first stage of every dataset: the decoded records of its files."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamrec.decode._batch import Batch
from streamrec.decode._columns import Ragged
from streamrec.decode._decoder import Decoder
from streamrec.engine._accept import Acceptor, Trail
from streamrec.engine._batch import Delivery
from streamrec.engine._bundle import FLUSH, Bundle
from streamrec.engine._cut import Cut, Pace, cut_batches
from streamrec.engine._decode import Decoded, Decoding
from streamrec.engine._select import look_at_first_records
from streamrec.plan._epochs import EpochsPlan
from streamrec.plan._listing import describe_files
from streamrec.plan._parts import Part
from streamrec.plan._plan import Bookmark, splits_of_parts
from streamrec.plan._positions import DatasetState, EpochPosition, Position
from streamrec.stages._columns import released
from streamrec.stages._epochs import begins_leg
from streamrec.stages._map import Map
from streamrec.stages._read import decode, limit, load
from streamrec.stages._rows import Columns, Context, Rows, Skips, Stage

# Records are decoded in batches of this size. The position of a decoder that does not give one row for each
# record counts on it.
_MOST_RECORDS = 1024
_MOST_BYTES = 1 << 20
_LEAST_BYTES = 1 << 14
_BATCHES_IN_MEMORY = 128  # Integers take up to eight times their stored size, and each stage holds a few.
_MOST_WAITING_SKIPS = 1 << 16


@dataclass(frozen=True)
class Records(Stage):
    parts: tuple[Part, ...]
    decoder: Decoder
    as_batches: bool = False  # Whether each decoded batch is one row, in ragged columns.
    # A digest of the source that was asked for, and the files that were found. Ranks compare them.
    listing: tuple[str, str] | None = None

    @property
    def inputs(self) -> Sequence[Stage]:
        return ()

    def describe(self) -> str:
        return f"files {describe_files([part.as_split() for part in self.parts])}"

    def rows(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        if self.decoder._one_row_per_record or self.as_batches:
            return self._decoded(context, position)
        # No place in a file stands between two rows of one record, so rows are counted within their batch.
        return Map(dataclasses.replace(self, as_batches=True), _unbatched, most_rows=1).rows(
            context, position
        )

    async def _decoded(self, context: Context, position: Position) -> AsyncIterator[Rows]:
        scheduler, stats = context.scheduler, context.options.stats
        assert stats is not None
        own = {"resume": None, "skip": 0, "limit": None, "ordered": True, "batch_size": _MOST_RECORDS}
        options = dataclasses.replace(context.options, **own)  # type: ignore[arg-type]
        plan = EpochsPlan(options.make_source([part.entry for part in self.parts]), options, stats, None)
        plan.identity = {}
        plan.begin(splits_of_parts(self.parts, plan.source), DatasetState(position, context.past))
        decoder = self.decoder._for_read(context.kinds)
        decoding = _ReleasingDecoding(decoder, options, scheduler, keeps_images_encoded=True)
        scheduler.load_size = min(scheduler.load_size, options.buffer_size)
        pace = Pace(scheduler, options, runs_user_code=decoder._runs_user_code)
        pace.keep_results_under(context.task_bytes)  # Each later stage holds one while it works on it.
        acceptor = Acceptor(scheduler, plan, decoding)

        bundles = look_at_first_records(load(scheduler, plan, decoder, acceptor), decoder, scheduler, plan)
        bundles = _flushed_between_legs(limit(bundles, plan, acceptor))
        nbytes = _MOST_BYTES
        if not self.as_batches:  # Each dataset of a large mix has little memory.
            nbytes = max(_LEAST_BYTES, min(nbytes, options.memory_limit // _BATCHES_IN_MEMORY))
        cuts = cut_batches(bundles, scheduler, options, pace, batch_bytes=nbytes, drop_remainder=False)
        skips: Skips = []
        async for decoded, trail in acceptor.accept(decode(cuts, scheduler, decoding, pace)):
            skips += trail.skips
            if count := decoded.records:
                stats.bytes += trail.nbytes(count)
                rows = self._rows_of(decoded, trail, skips)
                skips = [] if self.as_batches else [(0, skip) for row, skip in skips if row == count]
                if rows.count:
                    yield rows
                else:
                    skips = rows.skips
                del rows
            del decoded
            if len(skips) > _MOST_WAITING_SKIPS and not context.is_replay:  # They must not fill the memory.
                await scheduler.put([[Delivery(None, None, skips=[skip for _, skip in skips])]], 0)
                skips = []
        yield Rows.last(plan.state.position, skips)

    def _rows_of(self, decoded: Decoded, trail: Trail, skips: Skips) -> Rows:
        columns, count, end = decoded.columns or {}, decoded.records, _position_of(trail.end)
        if not self.as_batches:
            within = [(row, skip) for row, skip in skips if row < count]
            return Rows(columns, count, partial(_position_after, trail), within, end.epoch)
        batch: Columns = {
            name: Ragged(column, np.array([0, len(column)])) for name, column in columns.items()
        }
        return Rows(batch, 1, lambda _: end, [(0, skip) for _, skip in skips], end.epoch)


def _position_of(bookmark: Bookmark) -> EpochPosition:
    assert isinstance(bookmark.state, DatasetState) and isinstance(bookmark.state.position, EpochPosition)
    return bookmark.state.position


def _position_after(trail: Trail, count: int) -> EpochPosition:
    return _position_of(trail.bookmark(count))


def _unbatched(batch: Batch) -> Columns:
    return {name: column.values for name, column in batch.items()}


async def _flushed_between_legs(bundles: AsyncIterator[Bundle]) -> AsyncIterator[Bundle]:
    """So that no decoded batch has records of two epochs."""
    async for bundle in bundles:
        if begins_leg(bundle):
            yield FLUSH
        yield bundle
        del bundle


class _ReleasingDecoding(Decoding):
    """Later stages may hold rows for long, so a short string must not keep its whole record alive."""

    def __call__(self, cut: Cut) -> list[Decoded]:
        results = super().__call__(cut)
        held = cut.bundle.nbytes // len(results)
        for decoded in results:
            decoded.columns = decoded.columns and released(decoded.columns, held)
        return results
