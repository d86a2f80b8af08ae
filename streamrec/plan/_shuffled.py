"""The plan of a shuffled read: which splits a shard takes in an epoch, and in which tracks.

A track is a sequence of splits that is read in order. The shuffle stage fills each window from all tracks at
once, in proportion to their sizes, and permutes its rows. So a window mixes as many places as it can:

- Files whose frames are known, or cheap to find, are cut into blocks. The blocks of all those files are
  permuted, dealt to the shards, and read as the first track. A window takes about 500 of them.
- Any other file can only be read forward. Those are permuted and dealt to the shards whole, and each shard
  spreads its files over up to 128 further tracks.

Every choice depends only on the data, its layout, the seed, the epoch, the shard and `shuffle_bytes`. Stored
cursors count rows of these permutations, so none of the arithmetic here may change.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from streamrec._errors import CursorError
from streamrec._threads import io_pool
from streamrec.discovery._overlap import overlapped
from streamrec.plan._blocks import Blocks, FileBlocks, indexed_blocks, walk_cost, walked_blocks
from streamrec.plan._listing import ListingState, cut_for_shard, division, listing_identity
from streamrec.plan._place import stored_count
from streamrec.plan._plan import Plan
from streamrec.plan._seeds import derived_seed, permutation
from streamrec.plan._split import Split
from streamrec.records._codecs import PLAIN
from streamrec.storage._entry import Entry
from streamrec.storage._urls import is_url

_log = logging.getLogger("streamrec")

MOST_FORWARD_TRACKS = 128
_BLOCKS_A_WINDOW = 512
_LEAST_BLOCKS_A_SHARD = 256
_MOST_WALKED = 8 << 30  # Past this many bytes, files are read forward if there are enough of them to mix.
_ENOUGH_FILES = 64
_TRACKS_IN_VERSION_1 = 8


@dataclass(slots=True)
class ShuffleState:
    """The tracks' states at the start of the current window, and how far that window has been delivered."""

    KIND: ClassVar[str] = "shuffle"
    VERSION: ClassVar[int] = 2
    TAKEN_FROM: ClassVar[str] = ListingState.TAKEN_FROM

    tracks: Sequence[ListingState]
    # The files that are cut into blocks, as runs of their numbers. It is None for an epoch that began under a
    # cursor of version 1, which had no blocks and took equal shares from eight tracks.
    cut: Sequence[tuple[int, int]] | None
    window: int = 0
    taken: int = 0
    rows: int = 0
    skips: int = 0  # Within the window, all reported before its first row.
    checksum: int | None = None  # Over the window's records, to know them again.

    def moved(self, split: None, place: ShuffleState) -> ShuffleState:
        return place

    def to_json(self, since: object) -> dict[str, object]:
        return {
            "tracks": [track.as_track() for track in self.tracks],
            "cut": None if self.cut is None else [list(run) for run in self.cut],
            "window": [self.window, self.taken, self.rows, self.skips],
            "checksum": self.checksum,
        }

    @classmethod
    def from_json(cls, fields: Any, base: object) -> ShuffleState:
        """This also reads the shuffled cursors of version 1, which have no `cut` and no `checksum`."""
        cut, checksum = fields.get("cut"), fields.get("checksum")
        window, taken, rows, skips = map(stored_count, fields["window"])
        return cls(
            [ListingState.from_track(track) for track in fields["tracks"]],
            None if cut is None else [(stored_count(first), stored_count(stop)) for first, stop in cut],
            window,
            taken,
            rows,
            skips,
            None if checksum is None else stored_count(checksum),
        )


class ShuffledPlan(Plan):
    """It has `tracks` in place of `splits`. The shuffle stage reads them, and makes the states."""

    tracks: list[Sequence[Split]]
    weights: list[int]  # Of each track in a window.

    async def prepare(self) -> None:
        options = self.options
        entries = await self._list_files()
        choices = {"seed": options.seed, "epoch": options.epoch, "shuffle_bytes": options.shuffle_bytes}
        self.identity = listing_identity(entries, options) | choices
        resumed = None
        if self.resume:  # The division can be checked only once the cursor has said how the files are cut.
            resumed = self.resume.checked(ShuffleState, {**self.resume.identity, **self.identity})
        if resumed and resumed.cut is None:
            cut, forward = None, await cut_for_shard(entries, options)
            order = permutation(len(forward), derived_seed(options, "files", 0)).tolist()
            self.tracks = _deal([forward[number] for number in order], _TRACKS_IN_VERSION_1)
            self.weights = [1] * len(self.tracks)
        else:
            cut, forward = await self._plan_tracks(entries, resumed.cut if resumed else None)
        self.identity |= division(forward, options)
        self._state = ShuffleState([ListingState()] * len(self.tracks), cut)
        if self.resume:
            self._state = self.resume.checked(ShuffleState, self.identity)
        if len(self._state.tracks) != len(self.tracks):
            raise CursorError("the cursor is damaged: it has the wrong number of tracks")
        for splits, state in zip(self.tracks, self._state.tracks, strict=True):
            self._count_work(splits, state)

    @property
    def state(self) -> ShuffleState:
        return self._state

    def advance(self, progress: Any) -> None:
        self._state = progress.place

    async def _plan_tracks(
        self, entries: list[Entry], cut: Sequence[tuple[int, int]] | None
    ) -> tuple[list[tuple[int, int]], list[Split]]:
        """Set the tracks and their weights. Gives the files that are cut, and the forward splits."""
        options, (index, count) = self.options, self.options.shard
        shared = dataclasses.replace(options, shard=(0, count))  # All shards must make the same choices.
        total = sum(entry.size or 0 for entry in entries)
        size = max(1, min(options.shuffle_bytes // _BLOCKS_A_WINDOW, total // count // _LEAST_BLOCKS_A_SHARD))
        found = await io_pool.run(self._find_blocks, entries, size, cut)
        blocks = Blocks([(entries[number], its_blocks) for number, its_blocks in sorted(found.items())])
        blocks.choose(permutation(len(blocks), derived_seed(shared, "blocks", 0))[index::count])
        rest = [entry for number, entry in enumerate(entries) if number not in found]
        if all(entry.replayable for entry in rest):  # Pipes may be written one after the other.
            rest = [
                rest[number] for number in permutation(len(rest), derived_seed(shared, "files", 0)).tolist()
            ]
        forward = await cut_for_shard(rest, options) if rest else []
        hands = _deal(forward, min(len(forward), MOST_FORWARD_TRACKS))
        self.tracks = [blocks, *hands]
        self.weights = [blocks.count_from(0)[1] + 1]
        self.weights += [sum(split.size or total for split in hand) + 1 for hand in hands]
        if 0 < len(hands) < _TRACKS_IN_VERSION_1 and sum(self.weights[1:]) > 2 * options.shuffle_bytes:
            _warn_of_poor_mixing(forward[0].entry.path)
        return _runs([number for number, its_blocks in sorted(found.items()) if its_blocks]), forward

    def _find_blocks(
        self, entries: list[Entry], size: int, cut: Sequence[tuple[int, int]] | None
    ) -> dict[int, FileBlocks | None]:
        """Blocking. The blocks of each file that has any, by its number. A small file has None: it is one."""
        options = self.options
        files = {n: entry for n, entry in enumerate(entries) if entry.location and not options.offset}
        small = {n: None for n, entry in files.items() if entry.size is not None and entry.size <= size}
        wanted = [n for n in files if n not in small]
        if cut is not None:
            wanted = [n for n in wanted if any(first <= n < stop for first, stop in cut)]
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
        return {**small, **found}

    def _worth_walking(self, files: dict[int, Entry]) -> list[int]:
        if self.options.compression not in ("auto", PLAIN):
            return []
        paths = {n: entry for n, entry in files.items() if not is_url(entry.location or "")}
        costs = dict(zip(paths, overlapped(walk_cost, paths.values()), strict=True))
        plain = [n for n, cost in costs.items() if cost is not None]
        return (
            plain if len(plain) < _ENOUGH_FILES or sum(filter(None, costs.values())) <= _MOST_WALKED else []
        )

    def _count_work(self, splits: Sequence[Split], state: ListingState) -> None:
        rest, files, size = state.rest(splits), 0, 0
        if isinstance(splits, Blocks):
            rest, (files, size) = itertools.islice(rest, len(state.open)), splits.count_from(state.next)
        for split in rest:
            files, size = files + split.counts_as_file, size + (split.size or 0)
        self.stats.files += files
        self.stats.stored_bytes += size


def _deal(splits: list[Split], tracks: int) -> list[Sequence[Split]]:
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


_has_warned = False


def _warn_of_poor_mixing(path: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        _log.warning(
            "%r can only be read from its start, and there are too few such files to mix well, so records"
            " that lie far apart in it never share a batch. `streamrec convert --shuffle` mends that",
            path,
        )
