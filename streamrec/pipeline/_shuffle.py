"""Shuffled reading: files in a random order, interleaved, and permuted a window at a time.

Every choice depends only on the data, the seed, the epoch, the shard and `shuffle_bytes`. Stored cursors
count rows of these permutations, so none of the arithmetic here may change.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import anyio
import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import CursorError, Error
from streamrec._options import SHUFFLE_TRACKS
from streamrec.pipeline._budget import Budget
from streamrec.pipeline._channel import END, IDLE, Pause, Track
from streamrec.pipeline._cursor import Cursor, ListingCursor, TrackState, WindowState
from streamrec.pipeline._listing import Route, list_pieces, resume_point
from streamrec.pipeline._reading import Reading
from streamrec.pipeline._seeds import derived_seed, permutation
from streamrec.pipeline._shard import Piece
from streamrec.pipeline._steps import Chunk, Mark, Rows, Step, stay
from streamrec.records._header import FRAME_OVERHEAD

_LEAST_ROW_BYTES = 64  # Tiny records count as this much, which bounds a window's tables.
_MOST_SHARED_BUFFERS = 128


def _deal(pieces: list[Piece], seed: int) -> list[list[Piece]]:
    """Shuffle the pieces, and give each to the track that has the fewest bytes so far."""
    hands: list[list[Piece]] = [[] for _ in range(SHUFFLE_TRACKS)]
    loads = [0] * SHUFFLE_TRACKS
    for number in permutation(len(pieces), seed).tolist():
        lightest = loads.index(min(loads))
        hands[lightest].append(pieces[number])
        loads[lightest] += (pieces[number].size or 0) + 1
    return hands


@dataclass(slots=True)
class _Window:
    chunks: list[Chunk]
    order: NDArray[np.int64]  # For each row, its number among the chunks' rows laid end to end.
    firsts: NDArray[np.int64]  # That number for each chunk's first row.
    spans: NDArray[np.int64]  # In shuffled order; the buffer number is the chunk's.
    buffers: tuple[object, ...]
    cost: int

    @classmethod
    def of(cls, chunks: list[Chunk], seed: int) -> _Window:
        counts = np.array([len(chunk) for chunk in chunks])
        firsts = np.cumsum(counts) - counts
        spans = np.concatenate([chunk.spans for chunk in chunks], out=_recycled_spans(counts.sum()))
        for number, (first, count) in enumerate(zip(firsts.tolist(), counts.tolist(), strict=True)):
            spans[first : first + count, 0] = number
        order = permutation(len(spans), seed)
        buffers = tuple(chunk.buffers[0] for chunk in chunks)
        cost = sum(chunk.cost for chunk in chunks)
        shuffled = spans.take(order, axis=0, out=_recycled_spans(len(spans)), mode="clip")
        return cls(chunks, order, firsts, shuffled, buffers, cost)


def _recycled_spans(rows: int) -> NDArray[np.int64]:
    return _kernel.allocate(24 * rows).view(np.int64).reshape(rows, 3)


async def _recycle(nbytes: int) -> None:
    """A window's buffers are freed all at once, and a later window would pay for fresh pages."""
    _kernel.keep_more(nbytes)
    try:
        await anyio.sleep_forever()
    finally:
        _kernel.keep_more(-nbytes)


class _Draw(Rows):
    """Consecutive rows of a shuffled window."""

    __slots__ = ("_reach", "_start", "_window")

    def __init__(self, window: _Window, start: int, stop: int, reach: Callable[[int], None]) -> None:
        self._window, self._start, self._reach = window, start, reach
        self.buffers, self.spans = window.buffers, window.spans[start:stop]
        self.cost = window.cost if stop == len(window.order) else 0

    def compact(self) -> tuple[tuple[object, ...], NDArray[np.int64]]:
        if len(self.buffers) <= _MOST_SHARED_BUFFERS:
            return self.buffers, self.spans
        spans = self.spans.copy()
        used, spans[:, 0] = np.unique(spans[:, 0], return_inverse=True)
        return tuple(self.buffers[number] for number in used.tolist()), spans

    def cut(self, start: int, stop: int) -> Rows:
        return _Draw(self._window, self._start + start, self._start + stop, self._reach)

    def mover(self) -> Callable[[], object]:
        return partial(self._reach, self._start + len(self))

    def offsets(self) -> NDArray[np.int64]:
        used, which = np.unique(self.spans[:, 0], return_inverse=True)
        shifts = np.array([self._window.chunks[number].shift for number in used.tolist()])
        offsets: NDArray[np.int64] = self.spans[:, 1] + shifts[which]
        return offsets

    def paths(self) -> tuple[list[str], NDArray[np.int64]]:
        used, which = np.unique(self.spans[:, 0], return_inverse=True)
        return [self._window.chunks[number].file.path for number in used.tolist()], which

    def locate(self, row: int) -> tuple[str, int, int | None]:
        window, number = self._window, int(self.spans[row, 0])
        return window.chunks[number].locate(int(window.order[self._start + row] - window.firsts[number]))


@dataclass(slots=True)
class _Gathering:
    """A window in the making.

    A resumed one is held to the rows it had, in case damage that has since been mended cut it short.
    """

    room: int
    is_closed: bool = False
    chunks: list[Chunk] = field(default_factory=list)
    skips: list[Mark] = field(default_factory=list)


class _Lane:
    """One of the interleaved sequences of files. Its route moves as windows are gathered."""

    track: Track

    def __init__(self, route: Route, budget: Budget) -> None:
        self._budget = budget
        self.route = route
        self._rest: Step | Pause | None = None

    async def gather(self, quota: int, into: _Gathering) -> None:
        """Take records until they fill `quota` bytes, or the window has all its rows."""
        while quota > 0:
            step, self._rest = self._rest or await self.track.get(None), None
            if isinstance(step, Pause):
                break
            if isinstance(step, Chunk):
                filled = np.cumsum(np.maximum(step.spans[:, 2] + FRAME_OVERHEAD, _LEAST_ROW_BYTES))
                rows = min(int(np.searchsorted(filled, quota)) + 1, into.room)
                if not rows:
                    self._rest, into.is_closed = step, True
                    break
                if rows < len(step):
                    step, self._rest = step.cut(0, rows), step.cut(rows, len(step))
                quota -= int(filled[len(step) - 1])
                into.chunks.append(step)
                into.room -= len(step)
            elif isinstance(step, Mark) and step.skip:
                into.skips.append(Mark(stay, step.skip, cost=step.cost))
            else:
                self._budget.release(step.cost)
            step.apply()


class ShuffledReading(Reading):
    """The cursor holds the files' places at the start of the current window, and the rows taken from it."""

    async def prepare(self) -> None:
        flow, options = self._flow, self._flow.options
        pieces, identity = await list_pieces(flow)
        choices = {"seed": options.seed, "epoch": options.epoch, "shuffle_bytes": options.shuffle_bytes}
        self._identity = identity | choices
        cursor = resume_point(flow, self._identity, SHUFFLE_TRACKS)
        hands = _deal(pieces, derived_seed(options, "files", 0))
        self._lanes = [
            _Lane(Route(flow, hand, cursor.tracks[number] if cursor else None), flow.outbox.budget)
            for number, hand in enumerate(hands)
        ]
        self._tracks = self._gathered()
        self._state = cursor.window if cursor else WindowState()
        self._steps: deque[Step | Exception] = deque()

    def start(self) -> None:
        options = self._flow.options
        busy = [lane for lane in self._lanes if not lane.route.is_done]
        for lane in busy:
            lanes, depth = options.max_open_files // len(busy), options.shuffle_bytes // len(busy)
            lane.track = self._flow.track(ordered=True, lanes=lanes, depth=depth, urgent=True)
            lane.route.start(lane.track)
        self._flow.tasks.start_soon(_recycle, min(options.shuffle_bytes, options.read_ahead))
        self._upcoming = self._state
        # The next window is made while this one is decoded, if both fit.
        self._works_ahead = 5 * options.shuffle_bytes <= 2 * self._flow.outbox.budget.limit
        self._making: anyio.Event | None = None

    async def get(self, deadline: float | None) -> Step | Pause:
        while self._making is not None or not self._steps:
            if deadline is not None:
                return IDLE
            if self._making is None and not self._begin_window():
                return END
            assert self._making is not None
            await self._making.wait()
            self._making = None
        step = self._steps.popleft()
        if isinstance(step, Exception):
            raise step
        if self._works_ahead and not self._steps:
            self._begin_window()
        return step

    def _begin_window(self) -> bool:
        if all(lane.route.is_done for lane in self._lanes):
            return False

        async def make(made: anyio.Event) -> None:
            try:
                await self._next_window()
            except Exception as error:
                self._steps.append(error)
            made.set()

        self._making = anyio.Event()
        self._flow.tasks.start_soon(make, self._making)
        return True

    def _gathered(self) -> list[TrackState]:
        return [lane.route.state() for lane in self._lanes]

    async def _next_window(self) -> None:
        flow, (number, taken, expected_rows, reported) = self._flow, self._upcoming
        self._upcoming = following = WindowState(number + 1)
        busy = [lane for lane in self._lanes if not lane.route.is_done]
        gathering = _Gathering(expected_rows if taken else sys.maxsize)
        failure = None
        try:
            for lane in busy:
                if not gathering.is_closed:
                    await lane.gather(max(1, flow.options.shuffle_bytes // len(busy)), gathering)
        except Error as error:  # The records before it are still delivered.
            failure = error
        chunks, skips = gathering.chunks, len(gathering.skips)
        rows, tracks = sum(map(len, chunks)), self._gathered()
        if taken and not taken < rows == expected_rows:
            raise failure or CursorError("the records in the cursor's shuffle window have changed")

        def reach(row: int) -> None:
            if row < rows:
                self._state = WindowState(number, row, rows, skips)
            else:
                self._state, self._tracks = following, tracks

        for mark in gathering.skips[:reported]:
            mark.skip = None
        self._steps += gathering.skips
        if rows:
            window = await flow.workers.run(_Window.of, chunks, derived_seed(flow.options, "window", number))
            self._steps.append(_Draw(window, taken, rows, reach))
        else:
            self._steps.append(Mark(partial(reach, 0), cost=0))
        if failure:
            self._steps.append(failure)

    def cursor(self, records: int, passed: int) -> Cursor:
        return ListingCursor(self._identity, records, passed, self._tracks, self._state)
