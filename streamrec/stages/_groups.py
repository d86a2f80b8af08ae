"""Taking a stage's input in groups, for the stages whose rows do not match their input's one for one.

Such a stage stands at a group, and a number of rows taken from what the group gives. To resume, it prepares
that group again. After a merge it first does the same for the groups in which the old shards stopped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.engine._scheduler import Scheduler
from streamrec.plan._positions import GroupPosition, Position, Tail, epochs_in, expected, inputs_of, share_of
from streamrec.stages._epochs import MOST_EMPTY_EPOCHS, apart
from streamrec.stages._rows import Columns, Context, Feed, Piece, Rows, Run, Skips, Stage, Trace

CHANGED = "the rows at the cursor's position have changed: the files, the decoder or a map's function differ"
_MANY_ROWS = 100_000


@dataclass(slots=True)
class Group:
    """Rows of the input that are worked on together."""

    pieces: list[Piece]
    options: Options  # Of the shard that made the group, for its seeds.
    start: GroupPosition  # It has the group's `size` and `after`, and its `rows` if they have been seen.
    skips: Skips
    epoch: int = 0
    tail: range | None = None  # The rows that are inherited, if the group is another shard's.
    before: GroupPosition = field(default_factory=GroupPosition)  # This shard's position before those.

    def wanted(self, rows: int) -> range:
        """Which to deliver, of the `rows` that the group has given."""
        if self.start.taken and rows != self.start.rows:
            raise CursorError(CHANGED)
        return self.tail or range(self.start.taken, rows)

    def trace(self, rows: int, first: int) -> Trace:
        """For the rows from number `first` on. It does not keep the group's columns alive."""
        if self.tail:
            number, base = self.before.number, self.before.inherited + first - self.tail.start
            return lambda count: GroupPosition(None, number, base + count)
        return partial(_position_in_group, self.start, rows, first)


def _position_in_group(start: GroupPosition, rows: int, first: int, count: int) -> GroupPosition:
    if first + count == rows:
        return GroupPosition(start.after, start.number + start.size, start.inherited)
    return GroupPosition(
        start.input, start.number, start.inherited, start.size, rows, first + count, start.after
    )


class Drought:
    """Notices a stage that makes nothing of its input. With `repeat=True` it would wait for ever."""

    def __init__(self, options: Options, cause: str) -> None:
        self._is_endless, self._cause = options.repeat is True, cause
        self._since: dict[tuple[int, ...], int] = {}  # The epoch of each dataset when it began.
        self._rows = 0

    def end(self) -> None:
        self._since, self._rows = {}, 0

    def go_on(self, rows: int, position: Position) -> None:
        """So many more rows of the input, up to `position`, have given nothing."""
        now = {path: epoch or 0 for path, epoch in epochs_in(position)}
        self._rows += rows
        whole = min(epoch - self._since.setdefault(path, epoch) for path, epoch in now.items()) - 1
        # A small shard may just have been unlucky in what it was dealt.
        if self._is_endless and whole >= (1 if self._rows >= _MANY_ROWS else MOST_EMPTY_EPOCHS):
            raise ValueError(f"{self._cause} in a whole epoch, so repeat=True would never give another row")


def starting_at(context: Context, position: Position) -> GroupPosition:
    """A shard that begins after a merge counts on from all the old ones, so that it repeats no seed."""
    return expected(position, GroupPosition) or GroupPosition(
        number=sum(each.number + each.size for each in _generations(context)[-1]) if context.past else 0
    )


def _generations(context: Context) -> list[list[GroupPosition]]:
    return [[expected(each, GroupPosition) or GroupPosition() for each in old] for old in context.past]


async def inherited_groups(
    source: Stage, context: Context, before: GroupPosition, **options: Any
) -> AsyncIterator[Group]:
    """This shard's share of the groups that old shards left unfinished. `options` are the input's own."""
    generations = _generations(context)
    tails: list[Tail] = []
    for generation, old in enumerate(generations):
        earlier, tails = tails, []
        for index, position in enumerate(old):
            tails += share_of(earlier, index, len(old), position.inherited)
            tails += [Tail(generation, index, range(position.taken, position.rows))] if position.taken else []
    for generation, index, rows in share_of(tails, *context.options.shard, before.inherited):
        start, shard = generations[generation][index], (index, len(generations[generation]))
        then = dataclasses.replace(context, past=context.past[:generation], is_replay=True)
        then = then.of_input(inputs_of, shard=shard, stats=Stats(), **options)
        run = await apart(context.scheduler, then.options, partial(_read_again, source, then, start))
        yield Group(run.pieces, then.options, start, [], tail=rows, before=before)
        before = GroupPosition(None, before.number, before.inherited + len(rows))
        del run


async def _read_again(source: Stage, context: Context, start: GroupPosition, scheduler: Scheduler) -> Run:
    context = dataclasses.replace(context, scheduler=scheduler)
    return await _take_again(Feed(source.rows(context, start.input), start.input), start.size)


async def _take_again(feed: Feed, size: int) -> Run:
    while feed.count < size:
        if not await feed.more():
            feed.end()
            raise CursorError(CHANGED)
    return feed.take(size)


class Groups:
    """A stage's input, in groups of `most_rows` rows, or fewer if their `measure` reaches `most_bytes`."""

    def __init__(
        self,
        source: Stage,
        context: Context,
        position: Position,
        measure: Callable[[Columns, int], NDArray[np.int64]],
        **options: Any,
    ) -> None:
        self._start = start = starting_at(context, position)
        self._inherited = inherited_groups(source, context, start, **options)
        self._options = context.options
        self._feed = Feed(
            source.rows(context.of_input(inputs_of, **options), start.input), start.input, measure
        )

    async def each(self, most_rows: int, most_bytes: int) -> AsyncIterator[Group]:
        feed, start = self._feed, self._start
        async for group in self._inherited:
            assert group.tail is not None
            start = dataclasses.replace(start, inherited=group.before.inherited + len(group.tail))
            yield group
            del group
        if start.taken:  # Its skips were reported before its first row.
            yield Group((await _take_again(feed, start.size)).pieces, self._options, start, [])
        number = start.number + start.size
        while size := await feed.gather(most_rows, most_bytes):
            before, epoch, run = feed.position, feed.waiting[0].epoch, feed.take(size)
            position = GroupPosition(before, number, start.inherited, size, after=feed.position)
            groups = [Group(run.pieces, self._options, position, [(0, skip) for _, skip in run.skips], epoch)]
            number += size
            del run  # This coroutine must not keep the rows alive while it waits for the next.
            yield groups.pop()
        self._start = GroupPosition(feed.end().trace(0), number, start.inherited)

    def last(self, skips: Skips) -> Rows:
        """The stage's last `Rows`, once all groups have been taken."""
        return Rows.last(self._start, [*skips, *self._feed.end().skips])
