"""The plan of a shuffled read: the tracks that a shard is dealt in an epoch (see `_deal`), and its state."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._threads import io_pool
from streamrec.plan._blocks import Blocks
from streamrec.plan._deal import Cut, Dealer, Hand, spread
from streamrec.plan._listing import ListingState, cut_for_shard, division, listing_identity
from streamrec.plan._place import stored_count
from streamrec.plan._plan import Plan
from streamrec.plan._seeds import derived_seed, permutation
from streamrec.plan._split import Split

_log = logging.getLogger("streamrec")

_TRACKS_IN_VERSION_1 = 8


@dataclass(slots=True)
class ShuffleState:
    """The tracks' states at the start of the current window, and how far that window has been delivered."""

    KIND: ClassVar[str] = "shuffle"
    VERSION: ClassVar[int] = 2
    TAKEN_FROM: ClassVar[str] = ListingState.TAKEN_FROM

    tracks: Sequence[ListingState]
    # None for an epoch that began under a cursor of version 1, which had no blocks and took equal shares from
    # eight tracks.
    cut: Cut | None
    window: int = 0
    taken: int = 0
    rows: int = 0
    skips: int = 0  # Within the window, all reported before its first row.
    checksum: int | None = None  # Over the window's records, to know them again.
    ends: Sequence[ListingState] = ()  # The tracks' states behind the window, from which a merge goes on.

    def moved(self, split: None, place: ShuffleState) -> ShuffleState:
        return place

    def to_json(self, since: object) -> dict[str, object]:
        return {
            "tracks": [track.as_track() for track in self.tracks],
            "cut": None if self.cut is None else [list(run) for run in self.cut],
            "window": [self.window, self.taken, self.rows, self.skips],
            "checksum": self.checksum,
            "ends": [track.as_track() for track in self.ends],
        }

    @classmethod
    def from_json(cls, fields: Any, base: object) -> ShuffleState:
        """This also reads the shuffled cursors of version 1, which have only `tracks` and `window`."""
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
            tuple(map(ListingState.from_track, fields.get("ends", ()))),
        )


class ShuffledPlan(Plan):
    """It has `tracks` in place of `splits`. The shuffle stage reads them, and makes the states."""

    tracks: list[Sequence[Split]]
    weights: list[int]  # Of each track in a window.

    async def prepare(self) -> None:
        options, splits = self.options, await self._list_splits()
        self.identity = listing_identity(splits, options) | shuffle_identity(options)
        resumed = None
        if self.resume:  # The division can be checked only once the cursor has said how the files are cut.
            resumed = self.resume.checked(ShuffleState, {**self.resume.identity, **self.identity})
        dealer = Dealer(splits, options, resumed.cut if resumed else None)
        if resumed and resumed.cut is None:
            forward = await cut_for_shard(splits, options)
            order = permutation(len(forward), derived_seed(options, "files", 0)).tolist()
            tracks = spread([forward[number] for number in order], _TRACKS_IN_VERSION_1)
            hand = Hand(tracks, [1] * len(tracks), forward)
        else:
            hand = await io_pool.run(
                lambda: dealer.hand(dealer.pool(options.epoch, options.shard[1]), *options.shard)
            )
        self.identity |= division(hand.forward, options.shard[1])
        fresh = ShuffleState([ListingState()] * len(hand.tracks), dealer.cut)
        self.begin(hand, self.resume.checked(ShuffleState, self.identity) if self.resume else fresh)

    def begin(self, hand: Hand, state: ShuffleState) -> None:
        self.tracks, self.weights, forward = hand
        self._state = state
        if len(state.tracks) != len(self.tracks):
            raise CursorError("the cursor is damaged: it has the wrong number of tracks")
        for splits, its_state in zip(self.tracks, state.tracks, strict=True):
            self._count_work(splits, its_state)
        if 0 < len(forward) < _TRACKS_IN_VERSION_1 and sum(self.weights[1:]) > 2 * self.options.shuffle_bytes:
            _warn_of_poor_mixing(forward[0].entry.path)

    @property
    def state(self) -> ShuffleState:
        return self._state

    def advance(self, progress: Any) -> None:
        self._state = progress.place

    def _count_work(self, splits: Sequence[Split], state: ListingState) -> None:
        rest, files, size = state.rest(splits), 0, 0
        if isinstance(splits, Blocks):
            rest, (files, size) = itertools.islice(rest, len(state.open)), splits.count_from(state.next)
        for split in rest:
            files, size = files + split.counts_as_file, size + (split.size or 0)
        self.stats.files += files
        self.stats.stored_bytes += size


def shuffle_identity(options: Options) -> dict[str, object]:
    """What else a cursor must agree on if the read is shuffled."""
    choices = {"seed": options.seed, "epoch": options.epoch, "shuffle_bytes": options.shuffle_bytes}
    return dict(choices) if options.shuffle else {}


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
