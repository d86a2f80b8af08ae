"""The records that `skip` and `limit` choose, counted in file order before any sharding or shuffling.

`read_batches` applies the two options to each shard, and in shuffled order. So a shard here reads the files
that hold its part of the selection, keeps its own records by their offsets, and makes full batches of them.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import streamrec
from streamrec import Batch, Cursor
from streamrec._options import Options
from streamrec.storage._entry import Entry
from streamrec.torch._collate import join_batches

_LOCATING_OPTIONS = ("compression", "offset", "verify", "max_record_size", "io_timeout", "io_retries")
_PROVENANCE = ("_path", "_offset")
_NO_END = 2**63 - 1
_LOTS = 2**32


class Delivery(NamedTuple):
    """A batch and the place after it: `taken` of the shard's rows past `cursor`."""

    batch: Batch
    cursor: Cursor | None
    taken: int = 0


class _Span(NamedTuple):
    """The records of a file whose offsets are in [start, end), and of those the ones that draw one of `lots`.

    A record's lot comes from its offset, so shards can share a file whose records nobody has counted.
    """

    file: int
    start: int
    end: int
    lots: range = range(_LOTS)

    def holds(self, offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
        # Two multiplications by odd numbers spread offsets evenly, also those of records of one size.
        half = np.uint64(32)
        mixed = offsets.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> half)) * np.uint64(0xBF58476D1CE4E5B9)
        lots: NDArray[np.int64] = (mixed >> half).astype(np.int64)
        is_inside = (offsets >= self.start) & (offsets < self.end)
        return is_inside & (lots >= self.lots.start) & (lots < self.lots.stop)


class Selection:
    """A range of the records of a listing. Making one walks over the headers up to the range's end."""

    def __init__(self, entries: list[Entry], options: dict[str, Any]) -> None:
        # Records are traced to their files by path, so a file that is listed twice needs a second one.
        self._entries = [e._replace(path=e.path + "".join(e.name.partition("//")[1:])) for e in entries]
        skip, limit = options.get("skip", 0), options.get("limit")
        policy, end = options.get("on_error", "raise"), (len(entries) - 1, _NO_END)
        start = self._locate(skip, options, policy) if skip else (0, 0)
        if limit is not None:  # Damage in the first record after the range is no reason to fail.
            end = self._locate(skip + limit, options, "skip" if policy == "raise" else policy) or end
        self._spans = [
            _Span(file, start[1] if file == start[0] else 0, end[1] if file == end[0] else _NO_END)
            for file in range(start[0], end[0] + 1)
        ] if start else []  # fmt: skip

    def _locate(self, number: int, options: dict[str, Any], on_error: Any) -> tuple[int, int] | None:
        """The file and offset of a record, or None if there are too few."""
        given = {name: options[name] for name in _LOCATING_OPTIONS if name in options}
        given |= {
            "skip": min(number, _NO_END),
            "limit": 1,
            "on_error": on_error,
            "on_skip": lambda skip: None,
        }
        with streamrec.read_records(self._entries, **given) as records:
            record = next(records, None)
        if record is None:
            return None
        return [entry.path for entry in self._entries].index(record.path), record.offset

    def _shard(self, index: int, count: int) -> list[_Span]:
        """The spans laid end to end by their stored bytes, and cut into equal lengths."""
        spans = [span for span in self._spans if span.start < span.end]
        sizes = [max(min(span.end, self._entries[span.file].size or 0) - span.start, 1) for span in spans]
        low, high = index * sum(sizes), (index + 1) * sum(sizes)
        own = []
        for span, size, stop in zip(spans, sizes, itertools.accumulate(sizes), strict=True):
            first, last = (
                min(max((edge - (stop - size) * count) * _LOTS // (size * count), 0), _LOTS)
                for edge in (low, high)
            )
            if first < last:
                own.append(span._replace(lots=range(first, last)))
        return own

    def read(self, decoder: Any, options: dict[str, Any], taken: int) -> Generator[Delivery, None, None]:
        """The batches of the shard in `options`, from `taken` rows past their `resume`."""
        wanted = Options(**options)
        spans = self._shard(*wanted.shard)
        if not spans:
            return
        first = spans[0].file
        changes = {"shard": None, "skip": 0, "transform": None, "drop_remainder": False}
        if wanted.shuffle:
            changes["limit"] = None
        elif first == self._spans[0].file:  # In file order, what lies before the range need not be read.
            first, changes["skip"] = 0, wanted.skip
        entries = self._entries[first : spans[-1].file + 1]
        partial = {self._entries[span.file].path: span for span in (spans[0], spans[-1])}
        options = options | changes | {"provenance": True, "ordered": True}
        with streamrec.read_batches(entries, decoder, **options) as stream:
            full = _full_batches(
                (_kept(batch, partial, wanted.provenance) for batch in stream), wanted, taken
            )
            if wanted.transform is None:
                yield from full
            else:
                with closing(_transformed(full, wanted.transform, wanted.workers)) as transformed:
                    yield from transformed


def _kept(batch: Batch, partial: dict[str, _Span], provenance: bool) -> Batch:
    paths, keep = np.array(batch["_path"].tolist(), object), np.ones(batch.num_rows, bool)
    for path, span in partial.items():
        keep &= (paths != path) | span.holds(batch["_offset"])
    columns = {name: batch[name] for name in batch if provenance or name not in _PROVENANCE}
    batch = Batch(columns, batch.num_rows, cursor=batch.cursor, seed=batch.seed)
    return batch if keep.all() else batch.take(keep)


def _full_batches(batches: Iterator[Batch], options: Options, taken: int) -> Iterator[Delivery]:
    cursor, seed, room = options.resume, 0, options.batch_size
    held: list[Batch] = []
    for batch in batches:
        start = min(taken, batch.num_rows)
        taken -= start
        while start < batch.num_rows:
            stop = min(start + room, batch.num_rows)
            held.append(batch.take(slice(start, stop)))
            seed = ((batch.seed or 0) + start * 0x9E3779B1) % 2**32
            start, room = stop, room - (stop - start)
            if not room:
                place = (batch.cursor, 0) if stop == batch.num_rows else (cursor, stop)
                yield Delivery(join_batches(held, seed), *place)
                held, room = [], options.batch_size
        cursor = batch.cursor
    if held and not options.drop_remainder:
        yield Delivery(join_batches(held, seed), cursor)


def _transformed(
    deliveries: Iterator[Delivery], transform: Callable[[Batch], Any], threads: int
) -> Generator[Delivery, None, None]:
    """Run the transform on background threads, a few batches ahead. Results and errors keep their order."""

    def apply(delivery: Delivery) -> Delivery:
        return delivery._replace(batch=Batch(transform(delivery.batch)))

    def submitted() -> Iterator[Future[Delivery]]:
        try:
            for delivery in deliveries:
                yield pool.submit(apply, delivery)
        except Exception as error:
            failed: Future[Delivery] = Future()
            failed.set_exception(error)
            yield failed

    with ThreadPoolExecutor(threads, "streamrec-transform") as pool:
        futures = submitted()
        ahead = deque(itertools.islice(futures, threads))
        while ahead:
            ahead.extend(itertools.islice(futures, 1))
            yield ahead.popleft().result()
