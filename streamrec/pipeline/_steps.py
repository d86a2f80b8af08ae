"""What travels from the readers to the consumer: runs of records, and marks between them.

Each step knows how it moves the cursor, and does so only when it is delivered. So the cursor follows the
consumer, however far ahead the readers are.
"""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec.pipeline._place import Place
from streamrec.records._bundle import Bundle, Skip
from streamrec.records._header import FOOTER_SIZE, FRAME_OVERHEAD, HEADER_SIZE

_FOOTER = struct.Struct("<I")
_SPAN_BYTES = 24
_STEP_BYTES = 1024  # Roughly what a step's own objects take, so that empty ones fill a queue too.
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(slots=True)
class Mark:
    """Progress that holds no records."""

    apply: Callable[[], object]
    skip: Skip | None = None
    passed: int = 0  # Records left out by `skip=`.
    cost: int = _STEP_BYTES
    records: int = 0  # Where it stands for records that have been decoded: how many,
    nbytes: int = 0  # and the size of their frames.


def stay() -> None:
    """The `apply` of a mark that leaves the cursor where it is."""


class Rows:  # Not an ABC, which makes `isinstance` slow.
    """Good records: payload `spans` into `buffers`. `cost` is the memory that they keep alive."""

    __slots__ = ("buffers", "cost", "spans")
    buffers: tuple[Any, ...]
    spans: NDArray[np.int64]
    cost: int

    def __len__(self) -> int:
        return len(self.spans)

    def frame_bytes(self) -> int:
        return int(self.spans[:, 2].sum()) + FRAME_OVERHEAD * len(self.spans)

    def compact(self) -> tuple[tuple[Any, ...], NDArray[np.int64]]:
        """The buffers and spans, without many buffers that no row uses."""
        return self.buffers, self.spans

    @abstractmethod
    def cut(self, start: int, stop: int) -> Rows:
        """Some of the rows. The part that holds the last row takes over the cost."""

    @abstractmethod
    def mover(self) -> Callable[[], object]:
        """A function that moves the cursor past the last row, and does not keep the records alive."""

    def apply(self) -> None:
        self.mover()()

    def spent(self) -> Mark:
        """What is left once the rows have been used. Their buffers can then be reused, still warm."""
        return Mark(self.mover(), records=len(self.spans), nbytes=self.frame_bytes())

    @abstractmethod
    def offsets(self) -> NDArray[np.int64]:
        """Where each row's frame starts in its file."""

    @abstractmethod
    def paths(self) -> tuple[list[str], NDArray[np.int64]]:
        """The files, and which of them each row is from."""

    @abstractmethod
    def locate(self, row: int) -> tuple[str, int, int | None]:
        """A row's path, offset and index."""


Step = Rows | Mark


@dataclass(slots=True)
class File:
    """A file as its chunks know it. `move` records a place in it."""

    path: str
    move: Callable[[Place], object]


class Chunk(Rows):
    """Records of one file, in order: consecutive ones, or every `stride`th."""

    __slots__ = ("_end", "digests", "file", "first", "gaps", "head", "numbered", "shift", "stride")
    file: File
    shift: int  # From a payload's start in the buffer to its frame's offset in the file.
    first: int  # The number of row 0 in the file.
    stride: int
    numbered: bool
    gaps: bool
    _end: Place | None
    head: int
    digests: NDArray[np.uint64] | None  # For ledgers: the file's digest after each row.

    @classmethod
    def of(cls, bundle: Bundle, file: File, before: Place, *, digest: bool) -> Chunk:
        chunk = cls()
        chunk._end = None
        chunk.buffers, chunk.spans, chunk.shift = (bundle.buffer,), bundle.spans, bundle.base - HEADER_SIZE
        chunk.file, chunk.first, chunk.numbered = file, bundle.start.records, bundle.start.numbered
        chunk.stride, chunk.gaps, chunk.head, chunk.digests = 1, before.gaps, 0, None
        chunk.cost = bundle.end.offset - bundle.start.offset + _SPAN_BYTES * len(bundle) + _STEP_BYTES
        if digest:
            footers = bundle.spans[:, 1] + bundle.spans[:, 2]
            words = np.ndarray(len(bundle.buffer) - 3, "<u4", bundle.buffer, strides=(1,))
            terms = _digest_terms(footers + (bundle.base + FOOTER_SIZE), words[footers])
            chunk.digests = np.cumsum(terms) + np.uint64(before.digest)
            chunk.head = before.head or int(chunk.digests[0])
        return chunk

    def cut(self, start: int, stop: int, step: int = 1) -> Chunk:
        part = Chunk()
        part.buffers, part.shift, part.file = self.buffers, self.shift, self.file
        part.numbered, part.gaps, part.head = self.numbered, self.gaps, self.head
        part.spans = self.spans[start:stop] if step == 1 else self.spans[start:stop:step].copy()
        part.digests = None if self.digests is None else self.digests[start:stop:step]
        part.first, part.stride = self.first + start * self.stride, self.stride * step
        part.cost = self.cost if stop >= len(self.spans) else 0
        part._end = self._end if step == 1 and stop >= len(self.spans) else None
        return part

    def rows_before(self, offset: int) -> int:
        """How many rows start before `offset`."""
        return int(np.searchsorted(self.spans[:, 1], offset - self.shift))

    def place_after(self, row: int) -> Place:
        start, length = self.spans.item(row, 1), self.spans.item(row, 2)
        (crc,) = _FOOTER.unpack_from(self.buffers[0], start + length)
        digest = 0 if self.digests is None else int(self.digests[row])
        records = self.first + row * self.stride + 1
        size = length + FRAME_OVERHEAD
        return Place(
            self.shift + start + size, records, self.numbered, size, crc, self.head, digest, self.gaps
        )

    def end(self) -> Place:
        if self._end is None:
            self._end = self.place_after(len(self.spans) - 1)
        return self._end

    def mover(self) -> Callable[[], object]:
        return partial(self.file.move, self.end())

    def frame_bytes(self) -> int:
        if self.stride != 1:
            return super().frame_bytes()
        return self.end().offset - self.shift - self.spans.item(0, 1)

    def offsets(self) -> NDArray[np.int64]:
        return self.spans[:, 1] + self.shift

    def paths(self) -> tuple[list[str], NDArray[np.int64]]:
        return [self.file.path], np.zeros(len(self.spans), np.int64)

    def locate(self, row: int) -> tuple[str, int, int | None]:
        index = self.first + row * self.stride if self.numbered else None
        return self.file.path, self.shift + int(self.spans[row, 1]), index


def _digest_terms(ends: NDArray[np.int64], checksums: NDArray[np.uint32]) -> NDArray[np.uint64]:
    """What frames add to their file's digest. Ledgers store the sums, so this must never change."""
    mixed = (ends.astype(np.uint64) * _ODD + checksums) * _ODD
    return (mixed ^ (mixed >> np.uint64(32))) * _ODD


def before_last_frame(place: Place) -> Place:
    """The place one frame earlier, from which reading that frame again must give `place`."""
    digest = place.digest
    if place.head:
        term = _digest_terms(np.array([place.offset]), np.array([place.last_crc], np.uint32))
        digest = (digest - int(term[0])) % 2**64
    offset, records = place.offset - place.last_size, max(place.records - 1, 0)
    return Place(offset, records, place.numbered, head=place.head, digest=digest, gaps=place.gaps)
