"""Splits, which a plan gives to the engine, and the progress that comes back.

A `Split` is a byte range of one file. Reading it gives a series of `Progress` values, each of which is a run
of good records, a gap, or the end. Progress is plain data. It travels beside the records through the engine,
is cut where they are cut, and is folded into the plan's state only once those records have been decoded.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import DataLossError, Error
from streamrec._kernel import Footers
from streamrec.plan._place import Place, digest_terms
from streamrec.records._frames import Skip
from streamrec.records._index import Index
from streamrec.storage._entry import Entry

FileState = Literal["reading", "done", "unfinished", "quarantined"]

_NO_ROWS = range(0)
_NO_FOOTERS = np.empty((0, 2), np.int64)


class Split(NamedTuple):
    """The frames of a file that start in [start, end), and of those every `stride`th, from `phase`."""

    entry: Entry
    number: int = 0  # Its position in its plan or track.
    size: int | None = None  # The stored bytes that are left to read, where that is known.
    place: Place = Place()  # Where reading begins. If that is before `start`, it walks there.
    start: int = 0
    end: int | None = None
    stride: int = 1
    phase: int = 0
    # Given for a shuffle's blocks, whose `start` is known to be a frame's.
    index: Index | None = None  # type: ignore[assignment]

    # The rest is for files that a ledger tracks, which may change at any time.
    is_tracked: bool = False
    head: int = 0  # The digest that the first good frame must have, if the plan has looked at it.
    is_appended: bool = False  # The stored bytes that were read earlier are known to be the same.
    was_quarantined: bool = False  # Damage at `place` has been reported already.
    # Damage from this offset on may be the writer's unfinished work, and only interrupts the split.
    settled: float = math.inf

    epoch: int = 0  # How many epochs a read that repeats has finished before this split.

    @property
    def key(self) -> tuple[int, int]:
        """No two splits of a read have the same."""
        return self.epoch, self.number

    @property
    def is_whole(self) -> bool:
        return not self.start and self.end is None

    @property
    def counts_as_file(self) -> bool:
        """A file that is read in blocks counts once in the stats."""
        return self.index is None or self.start == 0


class Ending(NamedTuple):
    """How a split ended. It is still "reading" if a failure or doubtful damage, the `cause`, stopped it."""

    state: FileState
    size: int | None = None  # How far the stored file was read.
    seal: int | None = None  # Of a compressed file: a checksum of the stored bytes that lead up to `size`.
    cause: Exception | None = None


@dataclass(slots=True)
class Progress:
    """One step through a split, which reaches `place`.

    A step with records has the `footers` of consecutive frames that follow `before`, and `rows` says which of
    those frames are its records. A step without records may have a `skip`. Any step may be the `ending`.
    """

    split: Split
    place: Place
    rows: range = _NO_ROWS
    before: Place = Place()  # noqa: RUF009
    footers: Footers = field(default_factory=lambda: _NO_FOOTERS)
    digests: NDArray[np.uint64] | None = None  # Of a tracked file: its digest after each frame.
    size: int = 0  # Of the rows' frames.
    passed: int = 0  # Records left out by `skip=`.
    skip: Skip | None = None
    ending: Ending | None = None

    @classmethod
    def over(cls, split: Split, before: Place, footers: Footers) -> Progress:
        """The step over frames that start at `before`."""
        count = len(footers)
        rows = range((split.phase - before.records) % split.stride, count, split.stride)
        digests = np.cumsum(digest_terms(footers)) + np.uint64(before.digest) if split.is_tracked else None
        progress = cls(split, before, rows, before, footers, digests)
        progress.place, progress.size = progress._after_frame(count - 1), progress._size_of(rows)
        return progress

    @property
    def epoch(self) -> int:
        return self.split.epoch

    def _frame_start(self, frame: int) -> int:
        start: int = self.footers.item(frame - 1, 0) if frame else self.before.offset
        return start

    def _after_frame(self, frame: int) -> Place:
        before, digests = self.before, self.digests
        if frame < 0:
            return before
        end, checksum = self.footers[frame].tolist()
        head, digest = (0, 0) if digests is None else (before.head or digests.item(0), digests.item(frame))
        size, records = end - self._frame_start(frame), before.records + frame + 1
        return Place(end, records, before.numbered, size, checksum, head, digest, before.gaps)

    def place_after(self, row: int) -> Place:
        return self._after_frame(self.rows[row])

    def cut(self, start: int, stop: int) -> Progress:
        """Some of the rows. The part that has the last row also has what follows that row."""
        rows, is_last = self.rows[start:stop], stop >= len(self.rows)
        place, ending = (self.place, self.ending) if is_last else (self.place_after(stop - 1), None)
        size = self._size_of(rows)
        return Progress(self.split, place, rows, self.before, self.footers, self.digests, size, ending=ending)

    def nbytes(self, count: int) -> int:
        """The size of the frames of the first `count` rows."""
        return self.size if count == len(self.rows) else self._size_of(self.rows[:count])

    def _size_of(self, rows: range) -> int:
        if not rows:
            return 0
        start = self._frame_start(rows.start)
        if rows.step == 1:
            return self._frame_start(rows.stop) - start
        return int(np.diff(self.footers[rows.start : rows.stop, 0], prepend=start)[:: rows.step].sum())

    def offsets(self) -> NDArray[np.int64]:
        """Where each row's frame starts in its file."""
        starts = np.concatenate(([self.before.offset], self.footers[: self.rows.stop, 0]))
        return starts[self.rows.start : self.rows.stop : self.rows.step]

    def entries(self) -> tuple[list[Entry], NDArray[np.int64]]:
        """The files, and which of them each row is from."""
        return [self.split.entry], np.zeros(len(self.rows), np.int64)

    def locate(self, row: int) -> tuple[str, int, int | None]:
        """A row's path, offset and index."""
        frame = self.rows[row]
        index = self.before.records + frame if self.before.numbered else None
        return self.split.entry.path, self._frame_start(frame), index

    def rejected(self, row: int, skip: Skip, quarantine: bool) -> Progress:
        """The step that takes the place of a row which does not fit."""
        if quarantine:
            return quarantined(self.split, self._after_frame(self.rows[row] - 1), skip.error)
        step = self.cut(row, row + 1)
        return Progress(self.split, step.place, skip=skip, ending=step.ending)


def miscounted(last: Progress) -> Skip | None:
    """The report of a file that has ended, with another number of records than it is known to have."""
    entry, place = last.split.entry, last.place
    if entry.records in (None, place.records) or last.split.end is not None or not place.numbered:
        return None
    if last.ending is None or last.ending.state != "done" or last.ending.size is None:
        return None
    reason = f"the file has {place.records:,} records, and its dataset says that it has {entry.records:,}"
    return Skip(entry.path, place.offset, None, reason, DataLossError(reason, path=entry.path))


def quarantined(split: Split, place: Place, error: Error) -> Progress:
    """The step that gives up the rest of a split, from `place` on."""
    start = place.offset if error.offset is None else error.offset
    skip = Skip(split.entry.path, start, split.end and max(start, split.end), error.reason, error)
    is_news = not (split.was_quarantined and place == split.place)
    ending = Ending("quarantined", split.entry.size, cause=error)
    return Progress(split, place, skip=skip if is_news else None, ending=ending)
