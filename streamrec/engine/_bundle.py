"""Bundles: records on their way from a file to a decoder."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._kernel import Footers, Spans
from streamrec.decode._bytes import Bytes
from streamrec.plan._blocks import Blocks
from streamrec.plan._split import Ending, Progress
from streamrec.records._frames import Skip
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.storage._entry import Entry

_NO_ROWS = np.empty(0, np.int64)
_NO_SPANS = np.empty((0, 3), np.int64)
_SIZE = operator.attrgetter("size")
_ROW_BYTES = 40  # A record's span and footer.
_STEP_BYTES = 1024  # Roughly what the objects of a step take, so that bundles without records count too.


class Step(Protocol):
    """What the engine needs of `Progress`. A shuffle has steps of its own, through a window."""

    @property
    def split(self) -> Any: ...
    @property
    def place(self) -> Any: ...
    @property
    def rows(self) -> range: ...
    @property
    def size(self) -> int: ...
    @property
    def passed(self) -> int: ...
    @property
    def skip(self) -> Skip | None: ...
    @property
    def ending(self) -> Ending | None: ...
    @property
    def epoch(self) -> int: ...  # How many epochs a read that repeats has finished.
    def place_after(self, row: int) -> Any: ...
    def cut(self, start: int, stop: int) -> Self: ...
    def nbytes(self, count: int) -> int: ...
    def offsets(self) -> NDArray[np.int64]: ...
    def entries(self) -> tuple[list[Entry], NDArray[np.int64]]: ...
    def locate(self, row: int) -> tuple[str, int, int | None]: ...
    def rejected(self, row: int, skip: Skip, quarantine: bool) -> Self: ...


@dataclass(slots=True)
class Bundle:
    """Payloads, as `spans` into `buffers`, and the `progress` that says where they came from.

    The rows of the steps in `progress`, laid end to end, are the payloads. Steps without rows lie between.
    """

    buffers: tuple[Any, ...]
    spans: Spans
    progress: list[Step]

    @classmethod
    def of(cls, *progress: Step) -> Bundle:
        """A bundle without records."""
        return cls((), _NO_SPANS, list(progress))

    @classmethod
    def join(cls, bundles: Sequence[Bundle]) -> Bundle:
        progress, filled = [], []
        for bundle in bundles:
            progress += bundle.progress
            if len(bundle.spans):
                filled.append((bundle.buffers, bundle.spans))
        return cls(*(filled[0] if len(filled) == 1 else _kernel.join_spans(filled)), progress)

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def payloads(self) -> Bytes:
        return Bytes._view(self.buffers, self.spans)

    @property
    def nbytes(self) -> int:
        """The size of the records' frames."""
        return sum(map(_SIZE, self.progress))

    @property
    def cost(self) -> int:
        """The memory that it holds."""
        return self.nbytes + _ROW_BYTES * len(self.spans) + _STEP_BYTES * len(self.progress)

    def cut(self, start: int, stop: int) -> Bundle:
        """Some of the records. A step without rows goes with the record after it, or else with the last."""
        count = len(self.spans)
        if start == 0 and stop >= count:
            return self
        progress, first = [], 0
        for step in self.progress:
            after = first + len(step.rows)
            if first == after:
                if start <= first < stop or start < first == stop == count:
                    progress.append(step)
            elif start <= first and after <= stop:
                progress.append(step)
            elif max(start, first) < min(stop, after):
                progress.append(step.cut(max(start - first, 0), min(stop, after) - first))
            first = after
        return Bundle(self.buffers, self.spans[start:stop], progress)

    def entries(self) -> tuple[list[Entry], NDArray[np.int64]]:
        """Its files, and for each record the number of its file among them."""
        entries: list[Entry] = []
        numbers = [_NO_ROWS]
        for step in self.progress:
            if step.rows:
                its_entries, which = step.entries()
                numbers.append(which + len(entries))
                entries += its_entries
        return entries, np.concatenate(numbers)

    def offsets(self) -> NDArray[np.int64]:
        """Where each record starts in its file."""
        return np.concatenate([_NO_ROWS, *(step.offsets() for step in self.progress if step.rows)])

    def locate(self, row: int) -> tuple[Step, int]:
        """The step that has a row, and the row's number in it."""
        for step in self.progress:
            if row < len(step.rows):
                return step, row
            row -= len(step.rows)
        raise IndexError(row)


class BlockFrames(NamedTuple):
    """The `footers` of whole blocks. Those of block `n` start at row `bounds[n]`."""

    blocks: Blocks
    footers: Footers
    bounds: list[int]

    def step(self, number: int) -> Progress:
        block = self.blocks[number]
        step = Progress.over(block, block.place, self.footers[self.bounds[number] : self.bounds[number + 1]])
        step.ending = Ending("done", block.entry.size)
        return step


@dataclass(slots=True)
class LoadedBlocks(Bundle):
    """Whole blocks of a shuffle that were loaded together.

    It has no `progress`. A window takes hundreds of blocks, and needs the steps of only a few of them.
    So it cannot be cut or located as other bundles are, and it goes no further than the shuffle.
    """

    frames: BlockFrames
    size: int

    @property
    def nbytes(self) -> int:
        return self.size

    def around(self, row: int) -> list[Bundle]:
        """The block that has a row as an ordinary bundle, between the blocks before it and those after it."""
        bounds = self.frames.bounds
        number = bisect.bisect_right(bounds, row) - 1
        block = Bundle(
            self.buffers, self.spans[bounds[number] : bounds[number + 1]], [self.frames.step(number)]
        )
        return [*self._part(0, number), block, *self._part(number + 1, len(bounds) - 1)]

    def _part(self, start: int, stop: int) -> list[Bundle]:
        if start == stop:
            return []
        blocks, footers, bounds = self.frames
        rows = slice(bounds[start], bounds[stop])
        frames = BlockFrames(
            blocks.part(start, stop),
            footers[rows],
            [bound - rows.start for bound in bounds[start : stop + 1]],
        )
        spans = self.spans[rows]
        size = int(spans[:, 2].sum()) + FRAME_OVERHEAD * len(spans)
        return [LoadedBlocks(self.buffers, spans, [], frames, size)]


# A marker between bundles: no more records are in sight, so whatever is being collected should go on.
FLUSH = Bundle.of()
