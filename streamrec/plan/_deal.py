"""Dealing an epoch's work to the shards, and pooling again what they have left.

A track is a sequence of splits that is read in order. An unshuffled shard has one. A shuffle fills each
window from all of a shard's tracks at once, in proportion to their sizes, so that it mixes many places:

- Files whose frames are known, or cheap to find, are cut into blocks. The blocks of all those files are
  permuted, dealt to the shards, and read as the first track. A window takes about 500 of them.
- Any other file can only be read forward. Those are permuted and dealt to the shards whole, and each shard
  spreads its files over up to 128 further tracks.

Every choice depends only on the data, its layout, the seed, the epoch, the shard and `shuffle_bytes`. Stored
cursors count along these tracks, so none of the arithmetic here may change.
"""

from __future__ import annotations

import copy
import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._threads import io_pool
from streamrec.discovery._overlap import overlapped
from streamrec.plan._blocks import Blocks, FileBlocks, indexed_blocks, walk_cost, walked_blocks
from streamrec.plan._listing import ListingState, numbered_shard
from streamrec.plan._seeds import derived_seed, permutation
from streamrec.plan._shard import remainder
from streamrec.plan._split import Split
from streamrec.records._codecs import PLAIN
from streamrec.storage._entry import Entry
from streamrec.storage._urls import is_url

MOST_FORWARD_TRACKS = 128
_BLOCKS_A_WINDOW = 512
_LEAST_BLOCKS_A_SHARD = 256
_MOST_WALKED = 8 << 30  # Past this many bytes, files are read forward if there are enough of them to mix.
_ENOUGH_FILES = 64

Cut = Sequence[tuple[int, int]]  # The files that are cut into blocks, as runs of their numbers.


class Pool(NamedTuple):
    """Work that is to be dealt: the `blocks` that `order` numbers, and the splits that are read forward."""

    blocks: Blocks
    order: NDArray[np.int64]
    forward: list[Split]


class Hand(NamedTuple):
    """One shard's work."""

    tracks: list[Sequence[Split]]
    weights: list[int]  # Of each track in a shuffle's window.
    forward: list[Split]  # The splits that are not blocks.


class Dealer:
    """Deals `splits`, of which each is a file or a slice of one. Its methods block.

    The first shuffled pool settles the `cut`, unless a cursor has.
    """

    def __init__(self, splits: list[Split], options: Options, cut: Cut | None = None) -> None:
        self.cut = cut
        self._splits = splits
        self._options = options
        self._total = sum(split.size or 0 for split in splits)
        self._layouts: dict[int, tuple[Blocks, list[Split]]] = {}  # By the size of a block.

    def pool(self, epoch: int, shards: int) -> Pool:
        """All the work of an epoch."""
        options = self._options
        if not options.shuffle:
            return Pool(Blocks([]), np.empty(0, np.int64), self._splits)
        size = min(options.shuffle_bytes // _BLOCKS_A_WINDOW, self._total // shards // _LEAST_BLOCKS_A_SHARD)
        blocks, rest = self._layout(max(1, size))
        shared = dataclasses.replace(options, shard=(0, shards), epoch=epoch)  # All shards must agree.
        if all(split.entry.replayable for split in rest):  # Pipes may be written one after the other.
            rest = [rest[n] for n in permutation(len(rest), derived_seed(shared, "files", 0)).tolist()]
        return Pool(blocks, permutation(blocks.total, derived_seed(shared, "blocks", 0)), rest)

    def hand(self, pool: Pool, index: int, shards: int, epoch: int = 0) -> Hand:
        """`epoch` only labels the splits."""
        forward = numbered_shard(pool.forward, (index, shards), self._options.compression)
        forward = [split._replace(epoch=epoch) for split in forward] if epoch else forward
        if not self._options.shuffle:
            return Hand([forward], [1], forward)
        blocks = copy.copy(pool.blocks)
        blocks.epoch = epoch
        blocks.choose(pool.order[index::shards])
        tracks = spread(forward, min(len(forward), MOST_FORWARD_TRACKS))
        weights = [sum(split.size or self._total for split in track) + 1 for track in tracks]
        return Hand([blocks, *tracks], [blocks.count_from(0)[1] + 1, *weights], forward)

    def left(self, pool: Pool, hands: list[Hand], states: Sequence[Sequence[ListingState]]) -> Pool:
        """What remains of a pool once the tracks of each hand have come to their states."""
        is_left = np.zeros(len(pool.order), bool)
        forward: list[Split] = []
        for index, (hand, its_states) in enumerate(zip(hands, states, strict=True)):
            if len(its_states) != len(hand.tracks):
                raise CursorError("the cursor is damaged: it has the wrong number of tracks")
            for track, state in zip(hand.tracks, its_states, strict=True):
                rest = state.rest(track)
                if isinstance(track, Blocks):
                    is_left[index :: len(hands)][state.next :] = True
                    rest = itertools.islice(rest, len(state.open))
                forward += rest
        # A shuffle may have thousands of files open. They are all about equally far, so none is measured.
        compression = None if self._options.shuffle else self._options.compression
        forward = list(overlapped(partial(remainder, compression=compression), forward))
        return Pool(pool.blocks, pool.order[is_left], forward)

    def _layout(self, size: int) -> tuple[Blocks, list[Split]]:
        if size not in self._layouts:
            splits, found = self._splits, sorted(self._find_blocks(size).items())
            if self.cut is None:
                self.cut = _runs([number for number, blocks in found if blocks])
            in_blocks = {number for number, _ in found}
            self._layouts[size] = (
                Blocks([(splits[n].entry, blocks and _within(blocks, splits[n])) for n, blocks in found]),
                [split for number, split in enumerate(splits) if number not in in_blocks],
            )
        return self._layouts[size]

    def _find_blocks(self, size: int) -> dict[int, FileBlocks | None]:
        """The blocks of each file that has any, by its number. A small file has None: it is one."""
        options, cut, splits = self._options, self.cut, self._splits
        files = {
            n: split.entry for n, split in enumerate(splits) if split.entry.location and not options.offset
        }
        small = {
            n: None
            for n, entry in files.items()
            if entry.size is not None and entry.size <= size and splits[n].is_whole
        }
        wanted = [n for n in files if n not in small]
        if cut is not None:
            numbers = {n for first, stop in cut for n in range(first, min(stop, len(splits)))}
            wanted = [n for n in wanted if n in numbers]
        indexed = overlapped(partial(indexed_blocks, block_size=size), (files[n] for n in wanted))
        found = {
            n: blocks
            for n, blocks in zip(wanted, indexed, strict=True)
            if blocks and options.compression in ("auto", blocks.index.codec)
        }
        to_walk = [n for n in wanted if n not in found]
        if cut is None:
            to_walk = self._worth_walking({n: files[n] for n in to_walk})
        walks = io_pool.map(partial(walked_blocks, block_size=size), (files[n] for n in to_walk))
        for number, blocks in zip(to_walk, walks, strict=True):
            if blocks:
                found[number] = blocks
            elif cut is not None:
                reason = "the file no longer holds the records that the cursor was taken among"
                raise CursorError(reason, path=files[number].path)
        # A file with a wrong count is read forward, and its reader reports it.
        return {**small, **{n: b for n, b in found.items() if files[n].records in (None, b.starts[-1, 1])}}

    def _worth_walking(self, files: dict[int, Entry]) -> list[int]:
        if self._options.compression not in ("auto", PLAIN):
            return []
        paths = {n: entry for n, entry in files.items() if not is_url(entry.location or "")}
        costs = dict(zip(paths, overlapped(walk_cost, paths.values()), strict=True))
        plain = [n for n, cost in costs.items() if cost is not None]
        return (
            plain if len(plain) < _ENOUGH_FILES or sum(filter(None, costs.values())) <= _MOST_WALKED else []
        )


def _within(blocks: FileBlocks, split: Split) -> FileBlocks:
    """The blocks of a slice of the file."""
    starts = blocks.starts
    if split.is_whole:
        return blocks
    end = starts.item(-1, 0) if split.end is None else split.end
    inner = starts[(starts[:, 0] > split.start) & (starts[:, 0] < end)]
    return blocks._replace(starts=np.vstack([(split.start, split.place.records), inner, (end, 0)]))


def spread(splits: list[Split], tracks: int) -> list[Sequence[Split]]:
    """Give each split in turn to the track that has the fewest bytes so far."""
    hands: list[list[Split]] = [[] for _ in range(tracks)]
    loads = [(0, number) for number in range(tracks)]
    for split in splits:
        load, lightest = loads[0]
        hands[lightest].append(split._replace(number=len(hands[lightest])))
        heapq.heapreplace(loads, (load + (split.size or 0) + 1, lightest))
    return list(hands)


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """Sorted numbers as ranges of consecutive ones."""
    runs: list[tuple[int, int]] = []
    for number in numbers:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == number else number, number + 1))
    return runs
