"""The shuffle stage: it fills a window from all of a plan's tracks, permutes it, and goes on to the next.

A window is known by the places of the tracks at its start. So the stage's state is those places and the
number of rows taken from the window, and a resumed read gathers the same window again. Only payloads'
spans are permuted: the records stay where they were loaded until they are decoded.
"""

from __future__ import annotations

import itertools
import operator
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import CursorError, Error
from streamrec._kernel import Footers
from streamrec._threads import waiting_pool
from streamrec.decode._decoder import Decoder
from streamrec.engine._bundle import BlockFrames, Bundle, LoadedBlocks
from streamrec.engine._decode import without_misfits
from streamrec.engine._reader import Reader
from streamrec.engine._scheduler import DECODING, Scheduler
from streamrec.plan._blocks import Blocks
from streamrec.plan._listing import ListingState
from streamrec.plan._seeds import derived_seed, permutation
from streamrec.plan._shuffled import ShuffledPlan, ShuffleState
from streamrec.plan._split import Progress, Split
from streamrec.records._frames import Skip
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.storage._entry import Entry

_LEAST_ROW_BYTES = 64  # Tiny records count as this much, which bounds a window's tables.
_NO_ROWS = range(0)
_LINGER_SECONDS = 1.0
_lingering = threading.Lock()  # Held while the buffers of a shuffle that has ended are kept.

# Consecutive records, or a whole block: its load, with the number of that load's first run. Cursors keep
# these alive, so they must not refer to the payloads.
_Run = Progress | tuple[BlockFrames, int]


@dataclass(slots=True)
class _Window:
    """Where the rows of a permuted window came from."""

    runs: list[_Run]
    firsts: NDArray[np.int64]  # Of each run, among the rows before they were permuted.
    order: NDArray[np.int64]
    sizes: NDArray[np.int64]  # The bytes before each permuted row, and after the last.
    start: ShuffleState
    end: ShuffleState

    def run(self, number: int) -> Progress:
        run = self.runs[number]
        if not isinstance(run, Progress):
            run = self.runs[number] = run[0].step(number - run[1])
        return run

    def origins(self, rows: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each of the rows, the number of its run, and its own number in the window before permuting."""
        numbers = self.order[rows.start : rows.stop]
        return self.firsts.searchsorted(numbers, "right") - 1, numbers


@dataclass(slots=True)
class Draw:
    """A step through a window: consecutive permuted rows, or else a skip or a move without rows."""

    window: _Window
    place: ShuffleState
    rows: range = _NO_ROWS
    passed: int = 0
    skip: Skip | None = None
    split = ending = None

    @classmethod
    def of(cls, window: _Window, rows: range) -> Draw:
        place = window.end if rows.stop == len(window.order) else replace(window.start, taken=rows.stop)
        return cls(window, place, rows)

    @property
    def epoch(self) -> int:
        return self.window.run(0).epoch

    @property
    def size(self) -> int:
        return self.nbytes(len(self.rows))

    def place_after(self, row: int) -> ShuffleState:
        return self.cut(row, row + 1).place

    def cut(self, start: int, stop: int) -> Draw:
        return Draw.of(self.window, self.rows[start:stop])

    def nbytes(self, count: int) -> int:
        sizes, first = self.window.sizes, self.rows.start
        return int(sizes.item(first + count) - sizes.item(first))

    def offsets(self) -> NDArray[np.int64]:
        window = self.window
        runs, numbers = window.origins(self.rows)
        used, which = np.unique(runs, return_inverse=True)
        tables = [window.run(run).offsets() for run in used.tolist()]
        starts = np.cumsum([0, *map(len, tables)])
        offsets: NDArray[np.int64] = np.concatenate(tables)[starts[which] + numbers - window.firsts[runs]]
        return offsets

    def entries(self) -> tuple[list[Entry], NDArray[np.int64]]:
        used, which = np.unique(self.window.origins(self.rows)[0], return_inverse=True)
        return [self.window.run(run).split.entry for run in used.tolist()], which

    def locate(self, row: int) -> tuple[str, int, int | None]:
        (run,), (number,) = self.window.origins(self.rows[row : row + 1])
        return self.window.run(int(run)).locate(int(number - self.window.firsts[run]))

    def rejected(self, row: int, skip: Skip, quarantine: bool) -> Draw:
        return Draw(self.window, self.place_after(row), skip=skip)


class _Track:
    """One sequence of splits. Its state moves as windows are gathered."""

    def __init__(self, reader: Reader, state: ListingState, count: int, weight: int) -> None:
        self.state = state
        self.weight = weight
        self._count = count
        self._bundles = reader.bundles()
        self._stats = reader.stats
        self._rest: list[Bundle] = []  # Taken from the reader, and left for the next window.

    @property
    def is_done(self) -> bool:
        return self.state.is_done(self._count)

    async def gather(self, quota: int, room: int, into: list[Bundle], screen: Decoder | None) -> int:
        """Take records until they fill `quota` bytes. It gives what is left of `room`, a number of rows.

        That is negative if a record was left behind for lack of room.
        """
        while quota > 0 and not self.is_done:
            bundle = self._rest.pop() if self._rest else await anext(self._bundles)
            if isinstance(bundle, LoadedBlocks):
                count, has_tiny = len(bundle), bundle.spans[:, 2].min() + FRAME_OVERHEAD < _LEAST_ROW_BYTES
                filled = int(_row_bytes(bundle).sum()) if has_tiny else bundle.nbytes
                if screen is not None or filled >= quota or count >= room:
                    last = min(int(_row_bytes(bundle).cumsum().searchsorted(quota)), min(count, room) - 1)
                    self._rest += reversed(bundle.around(max(last, 0) if screen is None else 0))
                    continue
                into.append(bundle)
                quota, room = quota - filled, room - count
                blocks = bundle.frames.blocks
                self.state = self.state.after_whole(blocks.first, len(blocks))
                self._stats.files_done += blocks.count_from(0)[0]
                continue
            if screen is not None and (misfits := screen._misfits(bundle.payloads)):
                self._rest += reversed(_each_step(without_misfits(bundle, misfits, quarantine=False)))
                continue
            (step,) = bundle.progress
            assert isinstance(step, Progress)
            if count := len(bundle):
                if not room:
                    self._rest.append(bundle)
                    return -1
                sizes = bundle.spans[:, 2]
                filled = bundle.nbytes
                if (
                    filled + count * _LEAST_ROW_BYTES >= quota
                    or count >= room
                    or sizes.min() < _LEAST_ROW_BYTES
                ):
                    totals = _row_bytes(bundle).cumsum()
                    count = min(int(totals.searchsorted(quota)) + 1, count, room)
                    filled = totals.item(count - 1)
                quota, room = quota - filled, room - count
                if count < len(bundle) or quota <= 0:
                    # The track stops right behind the record. Whether more had been loaded must not show.
                    rest = Bundle.of(Progress(step.split, step.place, ending=step.ending))
                    self._rest.append(bundle.cut(count, len(bundle)) if count < len(bundle) else rest)
                    step = replace(step.cut(0, count), place=step.place_after(count - 1), ending=None)
                    bundle = Bundle(bundle.buffers, bundle.spans[:count], [step])
            if count or step.skip:
                into.append(bundle)
            self.state = self.state.after(step)
            if step.ending:
                self._stats.files_done += step.split.counts_as_file
                if step.ending.state == "quarantined":
                    self._stats.quarantined[step.split.entry.path] = str(step.ending.cause)
        return room


def _row_bytes(bundle: Bundle) -> NDArray[np.int64]:
    return np.maximum(bundle.spans[:, 2] + FRAME_OVERHEAD, _LEAST_ROW_BYTES)


def _each_step(bundle: Bundle) -> list[Bundle]:
    ends = np.cumsum([len(step.rows) for step in bundle.progress]).tolist()
    parts = zip(bundle.progress, ends, strict=True)
    return [Bundle(bundle.buffers, bundle.spans[end - len(step.rows) : end], [step]) for step, end in parts]


def _rest_of(track: Sequence[Split], state: ListingState) -> Iterable[Split | Blocks]:
    rest = state.rest(track)
    if isinstance(track, Blocks):
        return [*itertools.islice(rest, len(state.open)), track.part(state.next)]
    return rest


async def shuffle(scheduler: Scheduler, plan: ShuffledPlan, decoder: Decoder | None) -> AsyncIterator[Bundle]:
    """Give the plan's records window by window, each in its permuted order, from the plan's state on."""
    # A window's buffers are freed all at once. Unless they are kept, the next window pays for fresh pages.
    two_windows = 2 * plan.options.shuffle_bytes  # One is delivered while the next is loaded.
    _kernel.keep_more(two_windows)
    lingers = False
    try:
        async for bundle in _windows(scheduler, plan, decoder):
            yield bundle
            del bundle
        # Only after a whole epoch. One that is dropped may end as Python exits, when no thread can start.
        lingers = _lingering.acquire(blocking=False)
    finally:
        if lingers:
            waiting_pool.start(partial(_keep_for_next_epoch, two_windows))
        else:
            _kernel.keep_more(-two_windows)


def _keep_for_next_epoch(nbytes: int) -> None:
    time.sleep(_LINGER_SECONDS)
    _kernel.keep_more(-nbytes)
    _lingering.release()


def _end_lingering_in_child() -> None:
    """The thread that waits stays with the parent, and the child's kernel has its usual free list."""
    if _lingering.locked():
        _lingering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_lingering_in_child)


async def _windows(
    scheduler: Scheduler, plan: ShuffledPlan, decoder: Decoder | None
) -> AsyncIterator[Bundle]:
    options, state, to_skip = plan.options, plan.state, plan.to_skip
    total = sum(plan.weights)
    tracks = []
    for splits, its_state, weight in zip(plan.tracks, state.tracks, plan.weights, strict=True):
        reader = Reader(scheduler, plan, _rest_of(splits, its_state), weight / total)
        tracks.append(_Track(reader, its_state, len(splits), weight))
    while busy := [track for track in tracks if not track.is_done]:
        gathered: list[Bundle] = []
        # A resumed window is held to the rows it had, in case damage that has since been mended cut it short.
        room, failure = state.rows if state.taken else sys.maxsize, None
        # Under version 1, records that did not fit the decoder had no place in a window.
        screen = decoder if state.taken and state.skips and state.checksum is None else None
        total = sum(track.weight for track in busy)
        try:
            for track in busy:
                quota = max(1, options.shuffle_bytes * track.weight // total)
                if (room := await track.gather(quota, room, gathered, screen)) < 0:
                    break
        except Error as error:  # The records before it are still delivered.
            failure = error
        skips = [step.skip for bundle in gathered for step in bundle.progress if step.skip]
        end = ShuffleState([track.state for track in tracks], state.cut, state.window + 1)
        seed = derived_seed(options, "window", state.window)
        whole, window = await scheduler.run(
            "shuffle", DECODING, _permute, gathered, seed, state, end, len(skips)
        )
        rows = len(whole)
        if state.taken and (
            rows != state.rows or rows <= state.taken or state.checksum not in (None, window.start.checksum)
        ):
            raise failure or CursorError("the records in the cursor's shuffle window have changed")
        first = min(state.taken + to_skip, rows)
        to_skip -= first - state.taken
        reports = [Draw(window, window.start, skip=skip) for skip in skips[state.skips :]]
        if reports:
            yield Bundle.of(*reports)
        if first > state.taken or not rows:
            yield Bundle.of(Draw(window, Draw.of(window, range(first)).place, passed=first - state.taken))
        whole = whole.cut(first, rows)
        if first < rows:
            yield whole
        if failure is not None:
            raise failure
        del whole, window
        state = end


def _permute(
    gathered: list[Bundle], seed: int, state: ShuffleState, end: ShuffleState, skips: int
) -> tuple[Bundle, _Window]:
    """It empties `gathered`."""
    joined = Bundle.join([Bundle.of(), *gathered])
    runs, counts, footers = _runs_of(gathered)
    gathered.clear()
    rows = len(joined)
    order = permutation(rows, seed)
    spans, sizes = _kernel.empty((rows, 3), np.int64), _kernel.empty((rows + 1,), np.int64)
    joined.spans.take(order, axis=0, out=spans, mode="clip")
    sizes[0] = 0
    np.add(spans[:, 2], FRAME_OVERHEAD, out=sizes[1:]).cumsum(out=sizes[1:])
    checksum = sum([int(each[:, 1].sum()) for each in footers]) % (1 << 32)
    start = replace(state, rows=rows, skips=skips, checksum=checksum, ends=tuple(end.tracks))
    window = _Window(runs, np.cumsum(counts) - counts, order, sizes, start, end)
    return Bundle(joined.buffers, spans, [Draw.of(window, range(rows))] if rows else []), window


def _runs_of(gathered: list[Bundle]) -> tuple[list[_Run], NDArray[np.int64], list[Footers]]:
    """The runs of records, the length of each, and the footers of them all."""
    runs: list[_Run] = []
    counts: list[int] = []
    footers: list[Footers] = []
    for bundle in gathered:
        if isinstance(bundle, LoadedBlocks):
            frames = bundle.frames
            runs += [(frames, len(runs))] * len(frames.blocks)
            counts += map(operator.sub, frames.bounds[1:], frames.bounds)
            footers.append(frames.footers)
        for step in bundle.progress:
            if isinstance(step, Progress) and (rows := step.rows):
                runs.append(step)
                counts.append(len(rows))
                footers.append(step.footers[rows.start : rows.stop : rows.step])
    return runs, np.array(counts, np.int64), footers
