"""Merges the positions of an adapter's readers, of which some may not have given a batch yet."""

from __future__ import annotations

from collections.abc import Sequence

from streamrec.pipeline._cursor import Cursor
from streamrec.plan._merge import for_shard
from streamrec.plan._plan import Bookmark
from streamrec.plan._positions import DatasetState, MergedState, as_dataset


def merge_readers(cursors: Sequence[Cursor | None]) -> Cursor | None:
    """Like `Cursor.merge`, but a reader that has not begun stands for whichever shard is missing.

    Such a reader has only the `resume=` that it was given, which is None or a merged cursor.
    """
    begun, waiting = [], []
    for cursor in cursors:
        if cursor is None or isinstance(cursor._bookmark.state, MergedState):
            waiting.append(cursor)
        else:
            begun.append(cursor)
    if not begun and all(cursor == waiting[0] for cursor in waiting):
        return waiting[0]
    count, present = len(cursors), {cursor._bookmark.identity.get("shard") for cursor in begun}
    missing = (index for index in range(count) if f"{index} of {count}" not in present)
    model = as_dataset(next(filter(None, begun + waiting))._bookmark).identity
    for index, cursor in zip(missing, waiting, strict=False):
        if cursor is None:
            begun.append(Cursor(Bookmark({**model, "shard": f"{index} of {count}"}, DatasetState())))
        else:
            begun.append(Cursor(for_shard(cursor._bookmark, index, count)))
    return Cursor.merge(begun)
