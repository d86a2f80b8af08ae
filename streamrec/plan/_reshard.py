"""Joining the ledgers of all shards of a job, so that it can go on under another number of shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from streamrec._errors import CursorError
from streamrec.plan._ledger import LedgerState
from streamrec.plan._line import Line
from streamrec.plan._plan import Bookmark

WHOLE = "all"  # In the place of the shard.


def merge_ledgers(bookmarks: Sequence[Bookmark]) -> Bookmark:
    """The position of the whole job. Blocking.

    Any shard can resume from it, and keeps only its own lines.
    """
    states = [bookmark.state for bookmark in bookmarks if isinstance(bookmark.state, LedgerState)]
    if len(states) < len(bookmarks):
        raise CursorError("only the positions of ingest and follow=True can be merged with one another")
    found = sorted(str(bookmark.identity.get("shard")) for bookmark in bookmarks)
    count = len(found)
    if found != sorted(f"{index} of {count}" for index in range(count)):
        raise CursorError(
            "a job goes on under another number of shards from one position of each of its old shards, and"
            f" these are of the shards {', '.join(found)}"
        )
    first = bookmarks[0]
    if any(bookmark.identity.get("offset") != first.identity.get("offset") for bookmark in bookmarks):
        raise CursorError("the shards were read with different offsets, so they are not of one job")
    if count == 1:
        return first._replace(identity={**first.identity, "shard": WHOLE})
    names = next((state.names for state in states if state.names), None)

    def lines(state: LedgerState) -> Iterator[tuple[str, bytes]]:
        if names is None or state.names is None:
            return state.packed()
        own = state.names.moved_to(names.anchor, names.sources) or state.names  # Mounted elsewhere.
        rename = own.renamer(names)
        return ((rename(key), row) for key, row in state.packed())

    furthest: dict[str, bytes] = {}
    for state in states:
        for key, row in lines(state):
            if key not in furthest or Line.unpacked(row).place > Line.unpacked(furthest[key]).place:
                furthest[key] = row
    merged = max(states, key=lambda state: state.serial).rebuilt(iter(furthest.items()))
    merged.names = names
    records, passed = (
        sum(getattr(bookmark, name) for bookmark in bookmarks) for name in ("records", "passed")
    )
    return Bookmark({**first.identity, "shard": WHOLE}, merged, records, passed)
