"""From accepted rows to the batches that the consumer gets, and the transform on the way.

A task decodes several batches into one set of columns, and each batch is a view of those. Rows are copied
only to fill a batch up again after a record has been rejected.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._options import Options
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Column, Ragged, concat_columns, take_rows
from streamrec.engine._accept import Accepted, Trail
from streamrec.engine._bundle import Bundle
from streamrec.engine._cut import TASK_SECONDS
from streamrec.engine._decode import Decoding, skip_of, without_bad_rows
from streamrec.engine._scheduler import DECODING, TRANSFORMING, Scheduler
from streamrec.plan._seeds import batch_seed, batch_seeds, derived_seed
from streamrec.records._frames import Skip

_LEAST_STACKED = 16


class Delivery(NamedTuple):
    """A batch, or only a move of the cursor, with what the stream counts and reports when it gets there."""

    batch: Batch | None
    trail: Trail | None  # None if the cursor stays.
    stop: int | None = None  # How many of the trail's records are behind it. None is the trail's very end.
    records: int = 0
    nbytes: int = 0
    skips: Sequence[Skip] = ()
    parts: Sequence[_Part] = ()  # Only for the transform.


class _Part(NamedTuple):
    """Some of a batch's records."""

    source: Accepted
    start: int
    stop: int

    def columns(self) -> dict[str, Column]:
        rows = slice(self.start, self.stop)
        return {name: take_rows(column, rows) for name, column in (self.source.decoded.columns or {}).items()}


async def make_batches(
    accepted: AsyncIterator[Accepted],
    scheduler: Scheduler,
    options: Options,
    *,
    is_one_to_one: bool,
    refills: bool,
) -> AsyncIterator[tuple[list[Delivery], int]]:
    """Give deliveries, and the bytes that they hold.

    Batches end where they were cut, unless `refills`: rows of the next batch then replace rejected ones.
    """
    size, base_seed = options.batch_size, derived_seed(options, "batch", 0)
    keeps_parts = options.transform is not None and options.skips_records
    carried: list[_Part] = []  # The start of a batch that is not full yet,
    skips: list[Skip] = []  # the skips among its records,
    behind: list[Skip] = []  # and those behind its last.
    trail: Trail | None = None

    async def joined(parts: list[_Part]) -> Delivery:
        records = sum(part.stop - part.start for part in parts)
        nbytes = sum(
            part.source.trail.nbytes(part.stop) - part.source.trail.nbytes(part.start) for part in parts
        )
        columns = await scheduler.run("decode", DECODING, _join_parts, parts)
        last = parts[-1]
        batch = Batch(
            columns, records, seed=batch_seed(base_seed, last.source.trail.records + last.stop - records)
        )
        return Delivery(
            batch, last.source.trail, last.stop, records, nbytes, skips, parts if keeps_parts else ()
        )

    try:
        async for source in accepted:
            decoded, trail = source
            columns, count, bounds = decoded.columns or {}, decoded.records, decoded.bounds
            rows = count if is_one_to_one else len(next(iter(columns.values()), ()))
            if refills:
                bounds = range(size - sum(part.stop - part.start for part in carried), count + 1, size)
            stacks = _stacked(columns, count, size) if len(bounds) >= _LEAST_STACKED else None
            seeds = batch_seeds(base_seed, trail.records + np.arange(0, count, size)) if stacks else []
            its_skips = trail.skips[::-1]
            if count:
                skips, behind = skips + behind, []
            deliveries: list[Delivery] = []
            start = before = 0
            for stop in bounds:
                while its_skips and its_skips[-1][0] < stop:
                    skips.append(its_skips.pop()[1])
                after = trail.nbytes(stop)
                if carried:
                    deliveries.append(await joined([*carried, _Part(source, 0, stop)]))
                    carried = []
                else:
                    if stacks and stop - start == size and not start % size:
                        batch = Batch._of_rows(stacks, start // size, size, seeds[start // size])
                    else:
                        seed, is_all = batch_seed(base_seed, trail.records + start), stop - start >= count
                        its_rows = None if is_all else slice(start, stop)
                        batch = Batch._of_rows(columns, its_rows, rows if is_all else stop - start, seed)
                    parts = [_Part(source, start, stop)] if keeps_parts else ()
                    deliveries.append(
                        Delivery(batch, trail, stop, stop - start, after - before, skips or (), parts)
                    )
                    del batch, parts
                start, before, skips = stop, after, []
            for row, skip in reversed(its_skips):
                (skips if row < count else behind).append(skip)
            if start < count:
                carried.append(_Part(source, start, count))
            if not carried and trail.has_tail:
                deliveries.append(Delivery(None, trail, skips=behind))
                behind = []
            nbytes = decoded.nbytes
            del source, decoded, columns, stacks
            yield deliveries, nbytes
    except Exception:
        if carried:
            yield [await joined(carried), Delivery(None, trail, skips=behind)], 0
        raise
    if carried and options.drop_remainder:
        yield [Delivery(None, None, skips=skips + behind)], 0
    elif carried:
        yield [await joined(carried), Delivery(None, trail, skips=behind)], 0


def _stacked(columns: dict[str, Column], count: int, size: int) -> dict[str, Any] | None:
    """Arrays with an item for each batch of `size` rows. An item's view is quicker to make than a slice."""
    arrays = {name: column for name, column in columns.items() if type(column) is np.ndarray}
    if len(arrays) < len(columns):
        return None
    shape = count // size, size
    return {
        name: each[: count - count % size].reshape(shape + each.shape[1:]) for name, each in arrays.items()
    }


def _join_parts(parts: list[_Part]) -> dict[str, Column]:
    return join_columns([part.columns() for part in parts], [part.stop - part.start for part in parts])


def join_columns(pieces: list[dict[str, Column]], counts: list[int]) -> dict[str, Column]:
    """The rows of all the pieces, which have `counts` rows."""
    pieces = with_same_names(pieces, counts)
    return {name: concat_columns([piece[name] for piece in pieces]) for name in pieces[0]}


def with_same_names(pieces: list[dict[str, Column]], counts: list[int]) -> list[dict[str, Column]]:
    """With no spec, a piece lacks the features that none of its records has. They are empty in its rows."""
    models: dict[str, Any] = {name: column for piece in pieces for name, column in piece.items()}
    if all(len(piece) == len(models) for piece in pieces):
        return pieces

    def empty(name: str, count: int) -> Ragged:
        if not isinstance(models[name], Ragged):
            raise ValueError(f"some rows have the column {name!r}, and others do not")
        return Ragged(models[name].values[:0], np.zeros(count + 1))

    names = list(models) if len(models) == len(pieces[0]) else sorted(models)
    return [
        {name: piece[name] if name in piece else empty(name, count) for name in names}
        for piece, count in zip(pieces, counts, strict=True)
    ]


async def transform_batches(
    batches: AsyncIterator[tuple[list[Delivery], int]],
    scheduler: Scheduler,
    options: Options,
    decoding: Decoding | None,
) -> AsyncIterator[tuple[list[Delivery], int]]:
    """Run the user's transform on the workers. Quick ones take several batches in a task."""
    batch_bytes: int | None = None
    at_once, timed = 1, 0

    async def calls() -> AsyncIterator[tuple[Callable[[], Any], int]]:
        async for deliveries, nbytes in batches:
            each = nbytes // max(len(deliveries), 1)
            while deliveries:
                count = min(at_once, len(deliveries))
                unknown = scheduler.result_limit // options.workers
                expected = unknown if batch_bytes is None else count * max(batch_bytes, each)
                yield partial(_transform_all, deliveries[:count], options, decoding), expected
                del deliveries[:count]

    async for task in scheduler.in_order("transform", TRANSFORMING, calls()):
        deliveries, largest, error = await task
        if largest is not None:
            batch_bytes = largest
            by_memory = scheduler.result_limit // (2 * scheduler.fed_workers + 1) // (largest + 1)
            timed += len(deliveries)  # A few quick calls prove little, so tasks grow with the evidence.
            by_time = int(TASK_SECONDS * len(deliveries) / task.seconds)
            at_once = max(1, min(by_time, by_memory, timed // (2 * options.workers)))
        del task
        yield deliveries, len(deliveries) * (batch_bytes or 0)
        if error is not None:
            raise error


def _transform_all(
    deliveries: list[Delivery], options: Options, decoding: Decoding | None
) -> tuple[list[Delivery], int | None, BaseException | None]:
    """The transformed deliveries, the size of the first batch, and the error that stopped the rest."""
    done: list[Delivery] = []
    error = None
    try:
        for delivery in deliveries:
            done.append(delivery if delivery.batch is None else _transform(delivery, options, decoding))
    except BaseException as failure:
        error = failure
    return done, next((d.batch.nbytes for d in done if d.batch is not None), None), error


def _transform(delivery: Delivery, options: Options, decoding: Decoding | None) -> Delivery:
    batch, transform = delivery.batch, options.transform
    assert batch is not None and transform is not None
    skips = delivery.skips
    try:
        returned: Any = transform(batch)
    except Exception as error:
        if not delivery.parts or decoding is None:
            raise
        bundle = Bundle.join([_records_of(part) for part in delivery.parts])
        batch_of = _fresh_batches(bundle, decoding, batch.seed)

        def attempt(rows: NDArray[np.int64]) -> Any:
            return transform(batch_of(rows))

        returned, misfits = without_bad_rows(attempt, len(bundle), error, "the transform", options)
        rejected = [skip_of(bundle, misfit) for misfit in misfits]
        lost = sum((skip.end or 0) - skip.start for skip in rejected)
        skips = [*skips, *rejected]
        delivery = delivery._replace(records=delivery.records - len(rejected), nbytes=delivery.nbytes - lost)
        if len(misfits) == len(bundle):
            return delivery._replace(batch=None, skips=skips, parts=())
    result = batch if returned is batch else Batch(returned, seed=batch.seed)
    return Delivery(result, delivery.trail, delivery.stop, delivery.records, delivery.nbytes, skips)


def _fresh_batches(
    bundle: Bundle, decoding: Decoding, seed: int | None
) -> Callable[[NDArray[np.int64]], Batch]:
    """What makes a batch of some of the records. None share memory, since a transform may change its own."""
    columns: dict[str, Any] = decoding.columns_of(bundle)
    are_plain = all(type(column) is np.ndarray and column.dtype != object for column in columns.values())

    def copied(rows: NDArray[np.int64]) -> Batch:
        return Batch({name: column.take(rows, 0) for name, column in columns.items()}, len(rows), seed=seed)

    def decoded(rows: NDArray[np.int64]) -> Batch:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        chosen = Bundle.join([bundle.cut(int(run[0]), int(run[-1]) + 1) for run in runs])
        return Batch(decoding.columns_of(chosen), seed=seed)

    return copied if are_plain and decoding.decoder._one_row_per_record else decoded


def _records_of(part: _Part) -> Bundle:
    assert part.source.decoded.bundle is not None
    return part.source.decoded.bundle.cut(part.start, part.stop)
