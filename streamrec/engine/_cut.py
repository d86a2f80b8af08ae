"""Cutting bundles at the ends of batches, before they are decoded.

Each cut is decoded straight into its final arrays, so columns never have to be joined, and the workers share
one file as easily as many. Where the batches end depends on the records alone. How many batches make one cut
is a matter of speed, and `Pace` decides it from the tasks that have run.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import numpy as np

from streamrec import _kernel
from streamrec._options import Options
from streamrec.engine._bundle import FLUSH, Bundle
from streamrec.engine._scheduler import Scheduler
from streamrec.plan._split import Progress
from streamrec.records._header import FRAME_OVERHEAD

# A task of this length makes the Python around it, which holds the GIL, a small part of the work.
TASK_SECONDS = 0.005
# Decoding at this rate keeps up on one worker. Usually its columns only point into what was loaded.
_QUICK_BYTES_A_SECOND = 20e9
_MOST_BATCHES_A_TASK = 512
_MOST_STEPS_WITHOUT_ROWS = 1 << 16  # Skips that wait for a batch to fill. Past this, it goes out short.


class Cut(NamedTuple):
    """Whole batches. `bounds` has the number of records at the end of each."""

    bundle: Bundle
    bounds: Sequence[int]


class Pace:
    """Sizes the loads and the cuts, so that tasks are long enough to be worth it and fit the memory."""

    def __init__(self, scheduler: Scheduler, options: Options, *, runs_user_code: bool) -> None:
        self._scheduler = scheduler
        self._largest_load = options.buffer_size
        self._smallest_load = scheduler.load_size
        self._most_bytes = min(scheduler.result_limit // (scheduler.fed_workers + 2), scheduler.result_size)
        self._task_seconds = TASK_SECONDS * scheduler.task_scale
        # A few records may decode to a great deal, so few tasks start until one has shown how much. A user's
        # function may take long, though, and the other workers should not idle meanwhile.
        self._first_guess = scheduler.result_limit // (options.workers if runs_user_code else 2)
        self._row_bytes: float | None = None
        self._growth = self._seconds_a_byte = 0.0
        self._rates = deque([0.0], maxlen=3)  # Of the latest tasks, since any one may have been held up.
        self.is_erratic = False  # Whether the size of one batch's result says little about the next.

    def keep_results_under(self, nbytes: int) -> None:
        self._most_bytes = min(self._most_bytes, nbytes)

    def is_quick(self) -> bool:
        return max(self._rates) > _QUICK_BYTES_A_SECOND

    def expected_bytes(self, rows: int, nbytes: int) -> int:
        """What so many records, of so many bytes, will decode to."""
        if self._row_bytes is None:
            return self._first_guess if rows else 0
        return int(max(rows * self._row_bytes, nbytes * self._growth))

    def batches_a_task(self, batches: int, rows: int, nbytes: int) -> int:
        """How many of these batches, which have `rows` records of `nbytes` in all, to decode in one task."""
        if self._row_bytes is None or self.is_erratic:
            return 1
        tasks = max(
            self.expected_bytes(rows, nbytes) / (self._most_bytes * 1.1 + 1),
            nbytes * self._seconds_a_byte / (2 * self._task_seconds),
            batches / _MOST_BATCHES_A_TASK,
        )
        if tasks <= 1:
            return batches
        return 1 << max(0, int(batches / tasks).bit_length() - 1)  # Columns of few sizes can be used again.

    def learn(self, rows: int, nbytes: int, decoded: int, seconds: float) -> None:
        if not rows:
            return
        scheduler = self._scheduler
        is_starved = scheduler.consumer_has_waited and self._row_bytes is not None  # Not only at the start.
        self._row_bytes, self._growth = decoded / rows, decoded / nbytes
        self._seconds_a_byte = seconds / nbytes
        self._rates.append(decoded / (seconds + 1e-9))
        # Loads only double and halve, since buffers of the same few sizes can be used again.
        size = scheduler.load_size
        in_time = self._task_seconds * nbytes / (seconds + 1e-9)
        fitting = min(self._most_bytes / max(self._growth, 0.5), in_time)
        if size > 2 * fitting and size > self._smallest_load:
            scheduler.load_size = size // 2
        elif size * 1.5 <= fitting and size * 2 <= self._largest_load and is_starved:
            scheduler.load_size = size * 2  # A slow consumer gains nothing from a longer queue.
        scheduler.consumer_has_waited = False


async def cut_batches(
    bundles: AsyncIterator[Bundle],
    scheduler: Scheduler,
    options: Options,
    pace: Pace,
    *,
    batch_bytes: int | None,
    drop_remainder: bool,
) -> AsyncIterator[Cut]:
    """A batch ends after `batch_size` records, or with the record that takes it to `batch_bytes`."""
    size = options.batch_size
    waiting: list[Bundle] = []  # The start of the next batch.
    rows = nbytes = steps = 0

    def take_waiting() -> Cut:
        nonlocal waiting, rows, nbytes, steps
        cut = Cut(Bundle.join(waiting), [rows] if rows else [])
        waiting, rows, nbytes, steps, scheduler.flush_at = [], 0, 0, 0, None
        return cut

    try:
        async for bundle in bundles:
            if bundle is FLUSH:
                if waiting and not drop_remainder:
                    yield take_waiting()
                scheduler.unflushed = rows
                continue
            count, start = len(bundle), 0
            ends: Sequence[int] = range(size - rows, count + 1, size)
            if batch_bytes is not None and count and nbytes + bundle.nbytes >= batch_bytes:
                ends = _ends_by_bytes(bundle, size, batch_bytes, rows, nbytes)
            while ends:
                mean = bundle.nbytes // count
                taken = pace.batches_a_task(
                    len(ends), rows + ends[-1] - start, nbytes + mean * (ends[-1] - start)
                )
                bounds, ends = [end - start + rows for end in ends[:taken]], ends[taken:]
                stop = start + bounds[-1] - rows
                waiting.append(bundle.cut(start, stop))
                start = stop
                yield Cut(take_waiting().bundle, bounds)
            if start < count or not count:
                if options.follow and not waiting:
                    scheduler.flush_at = time.monotonic() + options.max_latency
                waiting.append(_rest(bundle, start))
                rows, steps = rows + count - start, steps + len(bundle.progress)
                nbytes += waiting[-1].nbytes
                is_due = scheduler.flush_at is not None and time.monotonic() >= scheduler.flush_at
                if not rows or is_due or steps - rows >= _MOST_STEPS_WITHOUT_ROWS:
                    yield take_waiting()
            del bundle
    except Exception:
        if waiting:
            yield take_waiting()
        raise
    if waiting:
        cut = take_waiting()
        yield Cut(reports_of(cut.bundle), []) if drop_remainder else cut


def reports_of(bundle: Bundle) -> Bundle:
    """The skips among records that are dropped. They are still reported, but do not move the cursor."""
    return Bundle.of(*(Progress(step.split, None, skip=step.skip) for step in bundle.progress if step.skip))  # type: ignore[arg-type]


def _rest(bundle: Bundle, start: int) -> Bundle:
    """The records from `start` on. While they wait, they do not keep the buffers before them alive."""
    rest = bundle.cut(start, len(bundle))
    if start and len(rest.buffers) > 1:
        rest.buffers, rest.spans = _kernel.join_spans([(rest.buffers, rest.spans)])
    return rest


def _ends_by_bytes(bundle: Bundle, size: int, most_bytes: int, rows: int, nbytes: int) -> list[int]:
    """Where batches end in `bundle`, if the first of them has `rows` records of `nbytes` already."""
    totals = np.cumsum(bundle.spans[:, 2] + FRAME_OVERHEAD)
    ends, start, before = [], -rows, -nbytes
    while (start := min(start + size, int(totals.searchsorted(before + most_bytes)) + 1)) <= len(totals):
        ends.append(start)
        before = totals.item(start - 1)
    return ends
