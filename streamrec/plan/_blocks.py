"""Cutting files into blocks: small splits that start at known frames, so that any can be read first.

A block starts at the first frame at or after each multiple of the block size. In a compressed file it starts
only at a member. The frames are found in the file's index, or by a walk over its headers, and both give the
same blocks.
"""

from __future__ import annotations

import copy
import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import Error
from streamrec.plan._place import Place
from streamrec.plan._split import Split
from streamrec.records._codecs import PLAIN
from streamrec.records._frames import Frames, Signal
from streamrec.records._header import FRAME_OVERHEAD, HEADER_SIZE, payload_length
from streamrec.records._index import Index, Stamp, load_index
from streamrec.records._reader import FrameReader
from streamrec.records._record_file import build_index
from streamrec.storage._blocking import RandomFile, is_url, open_random
from streamrec.storage._entry import Entry, Samples
from streamrec.storage._files import WITNESS_BYTES

_COST_OF_A_HEADER = 16 << 10  # Reading one header takes about as long as reading this many bytes in a row.
_WALKS_REMEMBERED = 4096
# Blocks and records below this size, as the datasets of a large mix have, are found many in one read.
_DENSE_BYTES = 32 << 10
_DENSE_READ = 256 << 10


class FileBlocks(NamedTuple):
    """One file's blocks. A row of `starts` is a block's offset and its first record's number."""

    starts: NDArray[np.int64]  # The last row is the file's end.
    index: Index  # type: ignore[assignment]  # It has the codec and the members, but not every record.
    samples: Samples = ()  # They tell a file that has only grown from another one at the same path.


def indexed_blocks(entry: Entry, block_size: int) -> FileBlocks | None:
    """Blocking. None unless the file has an index by which it can be entered in the middle."""
    assert entry.location
    index = load_index(entry.location)
    if index is None or not index.seekable:
        return None
    if is_url(entry.location):
        return _from_index(index, block_size)
    with open_random(entry.location) as file:
        blocks = _from_index(index, block_size)._replace(samples=_samples(file))
        return blocks if file.size == index.stamp.size else None


def _samples(file: RandomFile) -> Samples:
    return tuple(
        (start, file.read_at(start, WITNESS_BYTES)) for start in (0, max(file.size - WITNESS_BYTES, 0))
    )


def _from_index(index: Index, block_size: int) -> FileBlocks:
    marks = np.arange(0, index.uncompressed_size, block_size)
    if index.codec != PLAIN:
        members = np.append(index.members[:, 1], index.uncompressed_size)
        marks = members[members.searchsorted(marks)]
    numbers = np.unique(np.append(index.offsets.searchsorted(marks), len(index)))
    outline = Index(index.codec, index.offsets[[0, -1]], index.members, index.stamp)
    return FileBlocks(np.stack([index.offsets[numbers], numbers], axis=1), outline)


def walk_cost(entry: Entry) -> int | None:
    """Blocking. About how many bytes a walk over the headers would read. None if the file is not plain."""
    assert entry.location
    with open_random(entry.location) as file:
        length = payload_length(file.read_at(0, HEADER_SIZE))
    if length is None:
        return None
    return (entry.size or 0) * _COST_OF_A_HEADER // max(length + FRAME_OVERHEAD, _COST_OF_A_HEADER)


@functools.lru_cache(_WALKS_REMEMBERED)  # For later epochs. An entry holds its file's version.
def walked_blocks(entry: Entry, block_size: int) -> FileBlocks | None:
    """Blocking. None if the walk meets damage, which the file's reader will then report."""
    assert entry.location
    starts = array("q", (0, 0))
    try:
        with open_random(entry.location) as file:
            samples = _samples(file)
            frames = FrameReader(file.as_input(), entry.path, verify=False, max_record_size=1 << 62)
            is_dense = max(block_size, payload_length(file.read_at(0, HEADER_SIZE)) or 0) < _DENSE_BYTES
            while True:
                if is_dense:
                    found = frames.read(_DENSE_READ)
                else:
                    found = frames.pass_over(offset=(starts[-2] // block_size + 1) * block_size)
                if found is Signal.END:
                    break
                if frames.codec != PLAIN:  # A cursor asks for its blocks, and its index has gone.
                    index = build_index(file, max_record_size=1 << 62)
                    return _from_index(index, block_size)._replace(samples=samples)
                if found is Signal.REACHED:
                    starts.extend(frames.position[:2])
                elif isinstance(found, Frames):
                    starts.frombytes(_starts_in(found, frames.position.records, block_size).tobytes())
    except Error:
        return None
    if frames.position.offset != entry.size:
        return None
    if starts[-2] < entry.size:
        starts.extend(frames.position[:2])
    outline = Index(PLAIN, np.array([0, entry.size]), np.empty((0, 2), np.int64), Stamp(entry.size, 0, 0))
    return FileBlocks(np.array(starts, np.int64).reshape(-1, 2), outline, samples)


def _starts_in(frames: Frames, records: int, block_size: int) -> NDArray[np.int64]:
    """The blocks that start behind one of the frames, the last of which completes so many `records`."""
    ends = frames.footers[:, 0].astype(np.int64)
    rows = np.flatnonzero(np.diff(ends // block_size, prepend=frames.start // block_size))
    return np.column_stack([ends[rows], rows + (records - len(ends) + 1)])


class Blocks(Sequence[Split]):
    """Blocks of many files, in a chosen order. They are only numbers until one is asked for.

    A file that has None for its blocks is small, and is one block.
    """

    epoch = 0  # Of its splits.
    first = 0  # The number of its first split. Only a `part` starts later.

    def __init__(self, files: list[tuple[Entry, FileBlocks | None]]) -> None:
        self._files = [
            (entry if blocks is None else entry._replace(pinned_by=blocks.samples), blocks)
            for entry, blocks in files
        ]
        # A large corpus has millions of blocks, so only their stored sizes are added to what the files hold.
        sizes: list[NDArray[Any]] = [np.empty(0, np.int64)]
        openings = []
        firsts = [0]  # The number of each file's first block.
        for entry, blocks in files:
            offsets = np.array([0, entry.size or 0]) if blocks is None else blocks.starts[:, 0]
            scale = 1.0 if blocks is None else (entry.size or 0) / max(blocks.index.uncompressed_size, 1)
            sizes.append(np.diff((offsets * scale).round().astype(np.int64)))
            if len(offsets) > 1 and not offsets[0]:
                openings.append(firsts[-1])
            firsts.append(firsts[-1] + len(offsets) - 1)
        self._sizes, self._firsts = np.concatenate(sizes), np.array(firsts)
        self._is_opening = np.zeros(len(self._sizes), bool)
        self._is_opening[openings] = True
        self._order = np.empty(0, np.int64)

    @property
    def total(self) -> int:
        """How many there are to choose from."""
        return len(self._sizes)

    def choose(self, order: NDArray[np.int64]) -> None:
        """Hold these blocks, in this order."""
        self._order = order

    def count_from(self, first: int) -> tuple[int, int]:
        """How many files start in the blocks from number `first` on, and the stored size of those blocks."""
        chosen = self._order[first:]
        return int(self._is_opening[chosen].sum()), int(self._sizes[chosen].sum())

    def part(self, start: int, stop: int | None = None) -> Blocks:
        """Some of them, which keep their numbers."""
        part = copy.copy(self)
        part._order, part.first = self._order[start:stop], self.first + start
        return part

    def parts(self, most_bytes: int, most_blocks: int) -> Iterator[Blocks]:
        """All of them, in parts that keep to both bounds, or else have one block."""
        start = 0
        while start < len(self):
            totals = self._sizes[self._order[start : start + most_blocks]].cumsum()
            stop = start + max(1, int(totals.searchsorted(most_bytes, "right")))
            yield self.part(start, stop)
            start = stop

    def plain_ranges(self) -> list[tuple[Entry, int, int]] | None:
        """The file, start and end of each, if all are blocks of plain files. It makes no splits."""
        files = self._firsts.searchsorted(self._order, "right") - 1
        rows, ranges = self._order - self._firsts[files], []
        for file, row in zip(files.tolist(), rows.tolist(), strict=True):
            entry, blocks = self._files[file]
            if blocks is None or blocks.index.codec != PLAIN:
                return None
            ranges.append((entry, blocks.starts.item(row, 0), blocks.starts.item(row + 1, 0)))
        return ranges

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: Any) -> Any:
        block, number = self._order.item(number), self.first + number
        file, size = int(self._firsts.searchsorted(block, "right")) - 1, self._sizes.item(block)
        entry, blocks = self._files[file]
        if blocks is None:
            return Split(entry, number, size, epoch=self.epoch)
        row = block - self._firsts.item(file)
        (start, records), (end, _) = blocks.starts[row : row + 2].tolist()
        return Split(
            entry, number, size, Place(start, records), start, end, 1, 0, blocks.index, epoch=self.epoch
        )
