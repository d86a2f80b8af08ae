"""The plan of a finite read: a fixed list of files, taken in their order."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._threads import io_pool
from streamrec.plan._place import Place, stored_count
from streamrec.plan._plan import Plan
from streamrec.plan._shard import shard_splits
from streamrec.plan._split import Progress, Split


@dataclass(slots=True)
class ListingState:
    """Progress along a sequence of splits: those before `next` are done, but for the `open` ones."""

    KIND: ClassVar[str] = "listing"
    VERSION: ClassVar[int] = 1
    TAKEN_FROM: ClassVar[str] = "a read of a fixed list of files"

    next: int = 0
    open: Mapping[int, Place | None] = field(default_factory=dict)  # None: overtaken before it began.

    def moved(self, split: Split, place: Place | None) -> ListingState:
        begun = {**self.open, **dict.fromkeys(range(self.next, split.number)), split.number: place}
        return ListingState(max(self.next, split.number + 1), begun)

    def after(self, progress: Progress) -> ListingState:
        state = self.moved(progress.split, progress.place)
        if progress.ending:
            del state.open[progress.split.number]  # type: ignore[attr-defined]
        return state

    def after_whole(self, first: int, count: int) -> ListingState:
        """The state after consecutive splits have been read to their ends."""
        last = first + count - 1
        begun = {number: place for number, place in self.open.items() if not first <= number <= last}
        return ListingState(max(self.next, last + 1), begun)

    def is_done(self, count: int) -> bool:
        return self.next == count and not self.open

    def rest(self, splits: Sequence[Split]) -> Iterator[Split]:
        """What is left of `splits`, whose numbers are their positions."""
        if self.next > len(splits) or any(number >= self.next for number in self.open):
            raise CursorError("the cursor is damaged: it names files beyond the listing")
        begun = (
            splits[n]._replace(place=place) if place else splits[n] for n, place in sorted(self.open.items())
        )
        return itertools.chain(begun, map(splits.__getitem__, range(self.next, len(splits))))

    def as_track(self) -> list[object]:
        return [self.next, sorted(self.open.items())]

    @classmethod
    def from_track(cls, track: Any) -> ListingState:
        upcoming, begun = track
        places = {stored_count(n): None if place is None else Place.from_json(place) for n, place in begun}
        return cls(stored_count(upcoming), places)

    def to_json(self, since: object) -> dict[str, object]:
        return {"tracks": [self.as_track()], "window": [0, 0, 0, 0]}

    @classmethod
    def from_json(cls, fields: Any, base: object) -> ListingState:
        (track,) = fields["tracks"]
        return cls.from_track(track)


class ListingPlan(Plan):
    async def prepare(self) -> None:
        options, files = self.options, await self._list_splits()
        splits = await cut_for_shard(files, options)
        self.identity = {**listing_identity(files, options), **division(splits, options.shard[1])}
        self.begin(
            splits, self.resume.checked(ListingState, self.identity) if self.resume else ListingState()
        )

    def begin(self, splits: list[Split], state: ListingState) -> None:
        self._state = state
        self.splits = rest = list(self._state.rest(splits))
        self.can_walk = all(split.stride == 1 for split in splits)
        self.in_order = self.options.ordered or self.options.limit is not None
        self.stats.files += len(rest)
        self.stats.stored_bytes += sum(split.size or 0 for split in rest)

    @property
    def state(self) -> ListingState:
        return self._state

    def advance(self, progress: Progress) -> None:
        self._state = self._state.after(progress)
        self._count_ending(progress)


async def cut_for_shard(splits: list[Split], options: Options) -> list[Split]:
    arguments = splits, options.shard, options.compression
    return (
        numbered_shard(*arguments) if options.shard[1] == 1 else await io_pool.run(numbered_shard, *arguments)
    )


def numbered_shard(splits: list[Split], shard: tuple[int, int], compression: str) -> list[Split]:
    """One shard's part of the splits, numbered from 0. With several shards, it blocks."""
    if shard[1] > 1:
        splits = shard_splits(splits, *shard, compression)
    return [split._replace(number=number) for number, split in enumerate(splits)]


def listing_identity(splits: list[Split], options: Options) -> dict[str, object]:
    """What a cursor must agree on to be used with these files."""
    return {
        "files": describe_files(splits),
        "shard": "{} of {}".format(*options.shard),
        "offset": options.offset,
        "shuffle": options.shuffle,
    }


def describe_files(splits: list[Split]) -> str:
    names = b"".join(b"%s\0%d\0" % (os.fsencode(s.entry.name), s.entry.size or 0) for s in splits)
    cuts = [(number, split.start, split.end) for number, split in enumerate(splits) if not split.is_whole]
    slices = f", slices {_digest(repr(cuts).encode())}" if cuts else ""
    return f"{len(splits)} (names and sizes {_digest(names)}{slices})"


def division(splits: list[Split], shards: int) -> dict[str, str]:
    """More for the identity: an index that appears or goes changes how a compressed file is divided."""
    cuts = [cut for s in splits if (cut := (s.start, s.end, s.stride, s.phase)) != (0, None, 1, 0)]
    return {"division": _digest(repr((len(splits), cuts)).encode())} if shards > 1 else {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
