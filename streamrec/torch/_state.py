"""The state of a dataset: the positions of its readers, and how other readers go on from them.

A reader is a DataLoader's worker, or the rank itself if it has none. A state lists the positions of one
rank's readers, in the order in which the loader would have asked them next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamrec import Cursor, CursorError
from streamrec._adapters._resume import merge_readers
from streamrec.torch._counts import Counts

_VERSION = 2
EVERYTHING = (0, None)  # As `skip` and `limit`.


@dataclass(slots=True)
class Position:
    """Where one reader's pass stands, after the last batch that it handed over."""

    epoch: int
    shard: tuple[int, int]
    ranks: int
    steps: int | None  # This reader's share of steps_per_epoch.
    # `skip` and `limit`. None in a pass that began under state version 1, where they apply to each shard.
    selected: tuple[int, int | None] | None
    cursor: Cursor | None = None
    before_wrap: Cursor | None = None  # Where the shard ended, if it has begun again.
    borrowing: bool = False  # The shard gave no batch at all, so this reader reads the whole source.
    has_ended: bool = False
    counts: Counts = field(default_factory=Counts)

    def copy(self) -> Position:
        return dataclasses.replace(self, counts=dataclasses.replace(self.counts))

    @property
    def work(self) -> tuple[tuple[int, int], int | None]:
        return self.shard, self.steps

    def to_plain(self) -> dict[str, Any]:
        """Plain values only, so that JSON and `torch.load(weights_only=True)` take it."""
        return {
            "epoch": self.epoch,
            "shard": list(self.shard),
            "ranks": self.ranks,
            "steps": self.steps,
            "selected": None if self.selected is None else list(self.selected),
            "cursor": self.cursor and self.cursor.to_json(),
            "before_wrap": self.before_wrap and self.before_wrap.to_json(),
            "borrowing": self.borrowing,
            "has_ended": self.has_ended,
            "counts": dataclasses.asdict(self.counts),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Position:
        index, count = plain["shard"]
        cursor, before_wrap = (
            plain[key] and Cursor.from_json(plain[key]) for key in ("cursor", "before_wrap")
        )
        return cls(
            plain["epoch"],
            (index, count),
            plain["ranks"],
            plain["steps"],
            None if plain["selected"] is None else tuple(plain["selected"]),
            cursor,
            before_wrap,
            plain["borrowing"],
            plain["has_ended"],
            Counts(**plain["counts"]),
        )


def state_of(readers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {"version": _VERSION, "readers": list(readers)}


def positions_in(states: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[Position]:
    """The positions in one state or in several. Ranks that read alike, and so saved alike, count once."""
    try:
        readers = [
            reader
            for state in ([states] if isinstance(states, Mapping) else states)
            for reader in _readers(state)
        ]
        positions = [Position.from_plain(reader) for reader in {repr(r): r for r in readers}.values()]
    except (KeyError, TypeError, ValueError) as error:
        if isinstance(error, CursorError):
            raise
        raise CursorError(f"this is not the state of a streamrec dataset ({error!r})") from None
    epochs = sorted({position.epoch for position in positions})
    if len(epochs) != 1:
        raise CursorError(f"the states must all be from one epoch, and they are from the epochs {epochs}")
    return positions


def _readers(state: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    if state["version"] == 1:  # It was the position of one reader.
        added = {"ranks": state["shard"][1], "selected": None, "before_wrap": None, "has_ended": False}
        return [{**state, **added}]
    if state["version"] != _VERSION:
        raise CursorError(
            f"the state has version {state['version']}, and this release reads versions up to {_VERSION}:"
            " upgrade streamrec"
        )
    return list(state["readers"])


def resumed(saved: Sequence[Position], starts: Sequence[Position]) -> list[Position]:
    """Where a rank's readers go on, in the order of its workers. A fresh pass would begin at `starts`."""
    start = starts[0]
    if all(each.cursor is None and not each.counts.batches for each in saved):
        return list(starts)
    if start.epoch != saved[0].epoch and all(each.has_ended for each in saved):
        return list(starts)
    for each in saved:
        if each.selected not in (None, start.selected):
            raise CursorError(
                f"the state's skip and limit are {each.selected}, but these are {start.selected}"
            )
    idle = [each for each in starts if each.steps == 0]
    wanted = [each.work for each in starts if each.steps != 0]
    own = [each.copy() for each in saved if each.work in wanted]
    # A rank's workers are not equally far, so as ranks they would have unequal numbers of steps left.
    is_regrouped = start.steps and len(saved) > 1 and saved[0].ranks != start.ranks
    if is_regrouped or sorted(each.work for each in own) != sorted(wanted):
        return _dealt_again([each for each in saved if each.steps != 0], starts)
    # A loader asks its first worker first, so that one takes over from the reader whose turn it was.
    return (own if start.epoch == saved[0].epoch else sorted(own, key=lambda each: each.shard)) + idle


def _dealt_again(saved: Sequence[Position], starts: Sequence[Position]) -> list[Position]:
    """The positions of other readers than those that were saved."""
    old, new = saved[0], starts[0]
    if sorted(each.shard for each in saved) != [(index, old.shard[1]) for index in range(old.shard[1])]:
        raise CursorError(
            f"the state is of {_describe(saved)}, but this is {_describe(starts)}. To go on with another"
            " rank, world size or num_workers, give load_state_dict() a list with one state of every rank"
        )
    steps, old_steps = (sum(each.steps or 0 for each in readers) for readers in (starts, saved))
    if bool(steps) != bool(old_steps) or (old.ranks == new.ranks and old_steps != steps * new.ranks):
        raise CursorError(
            f"steps_per_epoch was {old_steps // old.ranks or None} and is now {steps or None}. In the middle"
            " of an epoch, its number can change only together with the world size"
        )
    for each in saved:
        if (each.counts.wraps and not each.before_wrap) or (not each.selected and new.selected != EVERYTHING):
            raise CursorError(
                "a state of streamrec 0.1.0 that has skip, limit or a wrap must finish its epoch with the"
                " world size and num_workers that it had"
            )
    cursor = merge_readers([each.before_wrap or each.cursor for each in saved])
    # The same share of the epoch's steps is done, which is the same number on every rank.
    done = steps and steps * sum(each.counts.batches for each in saved) // old_steps
    return [
        dataclasses.replace(start, epoch=old.epoch, cursor=cursor, counts=Counts(share(done, n, len(starts))))
        for n, start in enumerate(starts)
    ]


def share(steps: int, worker: int, workers: int) -> int:
    """How many of a loader's first `steps` batches come from one worker."""
    return steps // workers + (worker < steps % workers)


def _describe(positions: Sequence[Position]) -> str:
    shards = [
        "shard {} of {}".format(*each.shard) + ("" if each.steps is None else f" with {each.steps} steps")
        for each in sorted(positions, key=lambda each: each.shard)
    ]
    return ", ".join(shards[:4]) + f" and {len(shards) - 4} more" * (len(shards) > 4)
