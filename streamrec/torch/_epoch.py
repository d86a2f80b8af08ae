"""One worker's pass over its shard, and the state that resumes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import streamrec
from streamrec import Batch, Cursor, CursorError, Error, Stats
from streamrec.torch._counts import Counts
from streamrec.torch._selection import Delivery, Selection

_STATE_VERSION = 2


@dataclass(slots=True)
class Position:
    """Where a pass stands, after the last batch that it handed over."""

    epoch: int
    shard: tuple[int, int]
    steps: int | None  # This worker's share of steps_per_epoch.
    # `skip` and `limit`. None in a pass that began under state version 1, where they apply to each shard.
    selected: tuple[int, int | None] | None
    cursor: Cursor | None = None
    taken: int = 0  # Rows of a selection that lie past the cursor, and have been handed over too.
    borrowing: bool = False  # The shard gave no batch at all, so this worker reads the whole source.
    counts: Counts = field(default_factory=Counts)

    def copy(self) -> Position:
        return dataclasses.replace(self, counts=dataclasses.replace(self.counts))

    def to_state(self) -> dict[str, Any]:
        """Plain values only, so that `torch.load(weights_only=True)` takes it."""
        return {
            "version": _STATE_VERSION,
            "epoch": self.epoch,
            "shard": list(self.shard),
            "steps": self.steps,
            "selected": None if self.selected is None else list(self.selected),
            "cursor": None if self.cursor is None else self.cursor.to_json(),
            "taken": self.taken,
            "borrowing": self.borrowing,
            "counts": dataclasses.asdict(self.counts),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Position:
        try:
            if state["version"] == 1:
                state = {**state, "selected": None, "taken": 0}
            elif state["version"] != _STATE_VERSION:
                raise CursorError(
                    f"the state has version {state['version']}, and this release reads versions up to"
                    f" {_STATE_VERSION}: upgrade streamrec"
                )
            cursor = None if state["cursor"] is None else Cursor.from_json(state["cursor"])
            index, count = state["shard"]
            counts = Counts(**state["counts"])
            selected = None if state["selected"] is None else tuple(state["selected"])
            place = cursor, state["taken"], state["borrowing"]
            return cls(state["epoch"], (index, count), state["steps"], selected, *place, counts)
        except (KeyError, TypeError) as error:
            raise CursorError(f"this is not the state of a streamrec dataset ({error!r})") from None


@dataclass(frozen=True)
class Reading:
    """What a dataset reads."""

    source: Any
    decoder: Any
    options: dict[str, Any]
    selection: Selection | None

    def batches(self, position: Position) -> Generator[Batch, None, None]:
        """The rest of the pass. `position` is kept up to date."""
        counts = position.counts
        while counts.batches != position.steps:
            whole_lap, before = position.cursor is None and not position.taken, counts.batches
            yield from self._lap(position)
            if position.steps in (None, counts.batches):
                return
            if whole_lap and counts.batches == before:
                if position.borrowing or position.shard[1] == 1:
                    raise ValueError("steps_per_epoch cannot be met: the source gives no batch at all")
                position.borrowing = True
            position.cursor, position.taken = None, 0
            counts.wraps += 1

    def _lap(self, position: Position) -> Generator[Batch, None, None]:
        counts = position.counts
        selection = self.selection if position.selected else None
        # Each wrap is shuffled anew, and shards that read the same files each in their own way.
        variant = counts.wraps + (position.shard[0] << 32 if position.borrowing or selection else 0)
        stats, skips_before = Stats(), counts.skips
        options: dict[str, Any] = self.options | {
            "seed": int(self.options.get("seed", 0)) + (variant << 64),
            "epoch": position.epoch,
            "shard": None if position.borrowing else position.shard,
            "resume": position.cursor,
            "stats": stats,
        }
        deliveries = (
            selection.read(self.decoder, options, position.taken) if selection else self._read(options)
        )
        with closing(deliveries):
            for batch, cursor, taken in deliveries:
                position.cursor, position.taken = cursor, taken
                counts.skips = skips_before + stats.skips
                if not batch.num_rows:
                    continue
                counts.batches += 1
                counts.rows += batch.num_rows
                counts.repeated_rows += batch.num_rows if counts.wraps else 0
                if counts.batches == position.steps:
                    # Counted before the last batch leaves, since a training loop may not ask for another.
                    counts.stopped = int(not counts.wraps and _has_more(deliveries))
                    yield batch
                    return
                yield batch
            counts.skips = skips_before + stats.skips

    def _read(self, options: dict[str, Any]) -> Generator[Delivery, None, None]:
        with streamrec.read_batches(self.source, self.decoder, **options) as stream:
            for batch in stream:
                yield Delivery(batch, batch.cursor)


def _has_more(deliveries: Iterator[Delivery]) -> bool:
    try:
        return any(delivery.batch.num_rows for delivery in deliveries)
    except (Error, OSError):  # Trouble in what this epoch does not use must not end one rank.
        return True
