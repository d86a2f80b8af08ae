"""Cutting files into blocks: small splits that start at known frames, so that any can be read first.

A block starts at the first frame at or after each multiple of the block size. In a compressed file it starts
only at a member. The frames are found in the file's index, or by a walk over its headers, and both give the
same blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import Error
from streamrec.plan._place import Place
from streamrec.plan._split import Split
from streamrec.records._codecs import PLAIN
from streamrec.records._frames import Signal
from streamrec.records._header import FRAME_OVERHEAD, HEADER_SIZE, payload_length
from streamrec.records._index import Index, Stamp, load_index
from streamrec.records._reader import FrameReader
from streamrec.records._record_file import build_index
from streamrec.storage._blocking import RandomFile, is_url, open_random
from streamrec.storage._entry import Entry, Samples
from streamrec.storage._files import WITNESS_BYTES

_COST_OF_A_HEADER = 16 << 10  # Reading one header takes about as long as reading this many bytes in a row.
_WALKS_REMEMBERED = 4096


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
    starts = [(0, 0)]
    try:
        with open_random(entry.location) as file:
            samples = _samples(file)
            frames = FrameReader(file.as_input(), entry.path, max_record_size=1 << 62)
            while (
                signal := frames.pass_over(offset=(starts[-1][0] // block_size + 1) * block_size)
            ) is not Signal.END:
                if frames.codec != PLAIN:  # A cursor asks for its blocks, and its index has gone.
                    index = build_index(file, max_record_size=1 << 62)
                    return _from_index(index, block_size)._replace(samples=samples)
                if signal is Signal.REACHED:
                    starts.append(frames.position[:2])
    except Error:
        return None
    if frames.position.offset != entry.size:
        return None
    if starts[-1][0] < entry.size:
        starts.append(frames.position[:2])
    outline = Index(PLAIN, np.array([0, entry.size]), np.empty((0, 2), np.int64), Stamp(entry.size, 0, 0))
    return FileBlocks(np.array(starts, np.int64), outline, samples)


class Blocks(Sequence[Split]):
    """Blocks of many files, in a chosen order. They are rows of a table until one is asked for.

    A file that has None for its blocks is small, and is one block.
    """

    epoch = 0  # Of its splits.

    def __init__(self, files: list[tuple[Entry, FileBlocks | None]]) -> None:
        self._files = [
            (entry if blocks is None else entry._replace(pinned_by=blocks.samples), blocks)
            for entry, blocks in files
        ]
        tables = [np.empty((0, 5), np.int64)]
        for number, (entry, blocks) in enumerate(files):
            starts = np.array([(0, 0), (entry.size or 0, 0)]) if blocks is None else blocks.starts
            scale = 1.0 if blocks is None else (entry.size or 0) / max(blocks.index.uncompressed_size, 1)
            sizes = np.diff((starts[:, 0] * scale).round().astype(np.int64))
            tables.append(np.column_stack([np.full(len(sizes), number), starts[:-1], starts[1:, 0], sizes]))
        self._table = np.concatenate(tables)  # File, start, first record, end, and stored size.

    def choose(self, order: NDArray[np.int64]) -> None:
        """Keep these blocks only, in this order."""
        self._table = self._table[order]

    def count_from(self, first: int) -> tuple[int, int]:
        """How many files start in the blocks from number `first` on, and the stored size of those blocks."""
        return int((self._table[first:, 1] == 0).sum()), int(self._table[first:, 4].sum())

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, number: Any) -> Any:
        file, start, records, end, size = self._table[number].tolist()
        entry, blocks = self._files[file]
        if blocks is None:
            return Split(entry, number, size, epoch=self.epoch)
        return Split(
            entry, number, size, Place(start, records), start, end, 1, 0, blocks.index, epoch=self.epoch
        )
