"""One worker's pass over its shard, and the state that resumes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import streamrec
from streamrec import Batch, Cursor, CursorError, Error
from streamrec.torch._counts import Counts

_STATE_VERSION = 1


@dataclass(slots=True)
class Position:
    """Where a pass stands, after the last batch that it handed over."""

    epoch: int
    shard: tuple[int, int]
    steps: int | None  # This worker's share of steps_per_epoch.
    cursor: Cursor | None = None
    borrowing: bool = False  # The shard gave no batch at all, so this worker reads the whole source.
    counts: Counts = field(default_factory=Counts)

    def to_state(self) -> dict[str, Any]:
        """Plain values only, so that `torch.load(weights_only=True)` takes it."""
        return {
            "version": _STATE_VERSION,
            "epoch": self.epoch,
            "shard": list(self.shard),
            "steps": self.steps,
            "cursor": None if self.cursor is None else self.cursor.to_json(),
            "borrowing": self.borrowing,
            "counts": dataclasses.asdict(self.counts),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Position:
        try:
            if state["version"] != _STATE_VERSION:
                raise CursorError(
                    f"the state has version {state['version']}, and this release reads version"
                    f" {_STATE_VERSION}: upgrade streamrec"
                )
            cursor = None if state["cursor"] is None else Cursor.from_json(state["cursor"])
            index, count = state["shard"]
            counts = Counts(**state["counts"])
            return cls(state["epoch"], (index, count), state["steps"], cursor, state["borrowing"], counts)
        except (KeyError, TypeError) as error:
            raise CursorError(f"this is not the state of a streamrec dataset ({error!r})") from None


@dataclass(frozen=True)
class Reading:
    """What a dataset reads."""

    source: Any
    decoder: Any
    options: dict[str, Any]

    def batches(self, position: Position) -> Generator[Batch, None, None]:
        """The rest of the pass. `position` is kept up to date."""
        counts = position.counts
        while counts.batches != position.steps:
            whole_lap, before = position.cursor is None, counts.batches
            yield from self._lap(position)
            if position.steps in (None, counts.batches):
                return
            if whole_lap and counts.batches == before:
                if position.borrowing or position.shard[1] == 1:
                    raise ValueError("steps_per_epoch cannot be met: the source gives no batch at all")
                position.borrowing = True
            position.cursor = None
            counts.wraps += 1

    def _lap(self, position: Position) -> Generator[Batch, None, None]:
        counts = position.counts
        # Each wrap is shuffled anew, and one borrower differently from another.
        variant = counts.wraps + (position.shard[0] << 32 if position.borrowing else 0)
        options: dict[str, Any] = self.options | {
            "seed": int(self.options.get("seed", 0)) + (variant << 64),
            "epoch": position.epoch,
            "shard": None if position.borrowing else position.shard,
            "resume": position.cursor,
        }
        skips_before = counts.skips
        with streamrec.read_batches(self.source, self.decoder, **options) as stream:
            for batch in stream:
                position.cursor = batch.cursor
                counts.skips = skips_before + stream.stats.skips
                if not batch.num_rows:
                    continue
                counts.batches += 1
                counts.rows += batch.num_rows
                counts.repeated_rows += batch.num_rows if counts.wraps else 0
                if counts.batches == position.steps:
                    # Counted before the last batch leaves, since a training loop may not ask for another.
                    counts.stopped = int(not counts.wraps and _has_more(stream))
                    yield batch
                    return
                yield batch
            counts.skips = skips_before + stream.stats.skips


def _has_more(stream: Iterator[Batch]) -> bool:
    try:
        return any(batch.num_rows for batch in stream)
    except (Error, OSError):  # Trouble in what this epoch does not use must not end one rank.
        return True
