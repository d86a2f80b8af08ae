"""Joining the bookmarks of a job's shards into one, and taking a shard's bookmark out of that."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from streamrec._errors import CursorError
from streamrec.plan._plan import Bookmark, differences
from streamrec.plan._positions import DatasetState, MergedState, Past, Position, as_dataset, epochs_in


def merged(bookmarks: Sequence[Bookmark]) -> Bookmark:
    """Raises CursorError unless there is exactly one bookmark for each shard of one read."""
    if not bookmarks:
        raise CursorError("there are no cursors to merge")
    if isinstance(bookmarks[0].state, MergedState) and all(each == bookmarks[0] for each in bookmarks):
        return bookmarks[0]
    shards = sorted(((_shard_of(each), as_dataset(each)) for each in bookmarks), key=lambda pair: pair[0])
    _check_complete([shard for shard, _ in shards])
    identities = [{k: v for k, v in each.identity.items() if k != "shard"} for _, each in shards]
    states = [each.state for _, each in shards if isinstance(each.state, DatasetState)]
    for index, (identity, state) in enumerate(zip(identities, states, strict=True)):
        if found := differences(identities[0], identity, f"in shard 0 and {{}} in shard {index}"):
            raise CursorError(f"the cursors belong to different reads: {found}")
        if state.past != states[0].past:
            raise CursorError(
                f"the cursors belong to different runs: shards 0 and {index} were not resumed from the same"
                " merged cursor"
            )
    generation = tuple(state.position for state in states)
    past = () if _is_behind(states[0].past, generation) else states[0].past
    counts = [(each.records, each.passed) for _, each in shards]
    records, passed = map(sum, zip(*counts, strict=True))
    return Bookmark(identities[0], MergedState((*past, generation), counts), records, passed)


def for_shard(bookmark: Bookmark, index: int, shards: int) -> Bookmark:
    """Where one shard goes on from a merged bookmark. Any other bookmark stays as it is."""
    state = bookmark.state
    if not isinstance(state, MergedState):
        return bookmark
    identity = {**bookmark.identity, "shard": f"{index} of {shards}"}
    if shards == len(state.counts):  # Nothing needs to be dealt again, so the order holds too.
        return Bookmark(identity, DatasetState(state.past[-1][index], state.past[:-1]), *state.counts[index])
    most_passed = max(passed for _, passed in state.counts)
    for old, (records, passed) in enumerate(state.counts):
        if not records and passed < most_passed:  # The new shards would deliver what it had yet to skip.
            raise CursorError(
                f"shard {old} had not got past the records that skip leaves out, so the job can only go on"
                f" with its {len(state.counts)} shards. A dataset's slice() has no such limit"
            )
    records = bookmark.records * (index + 1) // shards - bookmark.records * index // shards
    return Bookmark(identity, DatasetState(None, state.past), records, most_passed)


def _shard_of(bookmark: Bookmark) -> tuple[int, int]:
    state = bookmark.state
    if isinstance(state, MergedState):
        raise CursorError("a merged cursor stands for a whole job, so it cannot be merged with others")
    if state.TAKEN_FROM != DatasetState.TAKEN_FROM:
        raise CursorError(f"cursors from {state.TAKEN_FROM} cannot be merged")
    match = re.fullmatch("([0-9]{1,18}) of ([0-9]{1,18})", str(bookmark.identity.get("shard")))
    if match is None or int(match[1]) >= int(match[2]):
        raise CursorError("the cursor is damaged: it names no shard")
    return int(match[1]), int(match[2])


def _check_complete(shards: list[tuple[int, int]]) -> None:
    counts = sorted({count for _, count in shards})
    if len(counts) > 1:
        raise CursorError(
            f"the cursors belong to different jobs: one has {counts[0]} shards, and one {counts[1]}"
        )
    seen = Counter(index for index, _ in shards)
    for index in range(counts[0]):
        if seen[index] != 1:
            found = f"there are {seen[index]}" if seen[index] else "there is none"
            raise CursorError(
                f"merging needs one cursor for each of the {counts[0]} shards, and {found} for shard {index}"
            )


def _is_behind(past: Past, generation: Sequence[Position]) -> bool:
    """Whether every shard has finished all the epochs that were begun in the past."""
    latest: dict[tuple[int, ...], int] = {}
    for position in (position for earlier in past for position in earlier):
        for path, epoch in epochs_in(position):
            latest[path] = max(latest.get(path, 0), epoch or 0)
    now = (pair for position in generation for pair in epochs_in(position))
    return all(epoch is not None and epoch > latest.get(path, 0) for path, epoch in now)
