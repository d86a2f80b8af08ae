"""One reader's pass over its shard."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import streamrec
from streamrec import Batch, Error, Stats
from streamrec.torch._state import Position


@dataclass(frozen=True)
class Reading:
    """What a dataset reads: the arguments of `read_batches`."""

    source: Any
    decoder: Any
    options: dict[str, Any]
    selection: streamrec.Dataset | None = None  # The slice of the source that `skip` and `limit` choose.

    def batches(self, position: Position) -> Generator[Batch, None, None]:
        """The rest of the pass. `position` is kept up to date."""
        counts = position.counts
        while counts.batches != position.steps:
            whole_lap, before = position.cursor is None, counts.batches
            yield from self._lap(position)
            if position.steps in (None, counts.batches):
                break
            if whole_lap and counts.batches == before:
                if position.borrowing or position.shard[1] == 1:
                    raise ValueError("steps_per_epoch cannot be met: the source gives no batch at all")
                position.borrowing = True
            if not counts.wraps:
                position.before_wrap = position.cursor
            position.cursor = None
            counts.wraps += 1
        position.has_ended = True

    def _lap(self, position: Position) -> Generator[Batch, None, None]:
        counts = position.counts
        # Each wrap is shuffled anew, and readers that borrow the same records each in their own way.
        variant = counts.wraps + (position.shard[0] << 32 if position.borrowing else 0)
        stats, skips_before = Stats(), counts.skips
        options: dict[str, Any] = self.options | {
            "seed": int(self.options.get("seed", 0)) + (variant << 64),
            "epoch": position.epoch,
            "shard": None if position.borrowing else position.shard,
            "resume": position.cursor,
            "stats": stats,
        }
        source = self.source
        if self.selection is not None and position.selected:
            source, options = self.selection, options | {"skip": 0, "limit": None}
        with streamrec.read_batches(source, self.decoder, **options) as stream:
            for batch in stream:
                position.cursor = batch.cursor
                counts.skips = skips_before + stats.skips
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
            position.cursor = stream.cursor
            counts.skips = skips_before + stats.skips


def _has_more(batches: Iterator[Batch]) -> bool:
    try:
        return any(batch.num_rows for batch in batches)
    except (Error, OSError):  # Trouble in what this epoch does not use must not end one rank.
        return True
