"""Where a dataset's stages stand, as plain data. docs/cursors.md gives the stored form.

Positions nest as the stages do. None is the position of a stage that has not begun.

When a job goes on with another number of shards, the positions at which the old shards stopped become a
generation of its `past`. Each new shard works out from them what is left, and takes its share. That has two
parts. The rows that an old shard had prepared and not delivered, such as the rest of a shuffled window, are a
`Tail`: whoever gets some of them prepares them again, as the old shard did. The rest is dealt anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from streamrec._errors import CursorError
from streamrec.plan._listing import ListingState
from streamrec.plan._place import stored, stored_count
from streamrec.plan._plan import Bookmark
from streamrec.plan._shuffled import ShuffleState

Position: TypeAlias = "EpochPosition | GroupPosition | MixPosition | None"
Past: TypeAlias = "tuple[tuple[Position, ...], ...]"  # For each generation, the position of each shard.

_P = TypeVar("_P")


@dataclass(slots=True)
class EpochPosition:
    """A position among the records of some files."""

    epoch: int = 0  # How many are finished.
    inherited: int = 0  # Rows of tails that this epoch has given. They come first.
    state: ListingState | ShuffleState | None = None  # Within the shard's own work.
    division: str | None = None  # A digest of how the files were divided among the shards.
    # While a tail is given: `inherited` less the rows taken from its window, and the window's rows.
    tail: tuple[int, int] | None = field(default=None, compare=False)

    def moved(self, split: Any, place: Any) -> EpochPosition:
        if self.tail:
            return replace(self, inherited=self.tail[0] + (place.taken or self.tail[1]))
        assert self.state is not None
        return self.at(self.state.moved(split, place))

    def at(self, state: Any) -> EpochPosition:
        return EpochPosition(self.epoch, self.inherited, state, self.division)


@dataclass(slots=True)
class GroupPosition:
    """The position of a stage that turns groups of its input's rows into rows of its own.

    For `pack`, a group is one document, and the rows that it gives are its values.
    """

    input: Position = None  # Before the current group.
    number: int = 0  # The input's rows before the group. It seeds random choices.
    inherited: int = 0
    # These are set only inside a group: it has `size` rows, gives `rows`, and `taken` of those are delivered.
    size: int = 0
    rows: int = 0
    taken: int = 0
    after: Position = None  # The input's position behind the group.


@dataclass(slots=True)
class MixPosition:
    inputs: Sequence[Position]
    counts: Sequence[int]  # The rows drawn from each.


def expected(position: Position, kind: type[_P]) -> _P | None:
    if position is None or isinstance(position, kind):
        return position
    raise CursorError("the cursor is damaged: its positions do not fit the dataset's stages")


def projected(past: Past, inner: Callable[[Any], Position]) -> Past:
    """The past of a stage's input."""
    return tuple(tuple(position and inner(position) for position in generation) for generation in past)


class Tail(NamedTuple):
    """Some `rows` of the window or group in which one shard of an earlier generation stopped."""

    generation: int
    shard: int
    rows: range


def share_of(tails: list[Tail], index: int, shards: int, done: int = 0) -> list[Tail]:
    """One shard's equal part of the tails' rows, less the first `done`."""
    total = sum(len(tail.rows) for tail in tails)
    start, stop = total * index // shards + done, total * (index + 1) // shards
    share = []
    for tail in tails:
        if rows := tail.rows[max(start, 0) : max(stop, 0)]:
            share.append(tail._replace(rows=rows))
        start, stop = start - len(tail.rows), stop - len(tail.rows)
    return share


@dataclass(slots=True)
class DatasetState:
    """The state of a read that has stages, repeats, or has been resumed from a merged cursor."""

    KIND: ClassVar[str] = "dataset"
    VERSION: ClassVar[int] = 2
    TAKEN_FROM: ClassVar[str] = ListingState.TAKEN_FROM

    position: Position = None
    past: Past = ()

    def moved(self, split: Any, place: Any) -> DatasetState:
        assert isinstance(self.position, EpochPosition)
        return DatasetState(self.position.moved(split, place), self.past)

    def to_json(self, since: object) -> dict[str, object]:
        return {"position": _to_json(self.position), "past": _past_to_json(self.past)}

    @classmethod
    def from_json(cls, fields: Any, base: object) -> DatasetState:
        return cls(_from_json(fields["position"]), _past_from_json(fields["past"]))


def as_dataset(bookmark: Bookmark) -> Bookmark:
    """A plain read's bookmark as one in its first epoch. Any other stays as it is."""
    state = bookmark.state
    if not isinstance(state, ListingState | ShuffleState):
        return bookmark
    if isinstance(state, ShuffleState) and state.cut is None:
        raise CursorError(
            "a shuffled cursor of streamrec 0.1.0 can only finish its own shard's epoch, without repeat"
        )
    identity = dict(bookmark.identity)
    division: Any = identity.pop("division", None)
    return bookmark._replace(identity=identity, state=DatasetState(EpochPosition(0, 0, state, division)))


@dataclass(slots=True)
class MergedState:
    """The state of a whole job. The last generation of its `past` is where the shards stand."""

    KIND: ClassVar[str] = "merged"
    VERSION: ClassVar[int] = 2
    TAKEN_FROM: ClassVar[str] = ListingState.TAKEN_FROM

    past: Past
    counts: Sequence[tuple[int, int]]  # Each shard's `records` and `passed`.

    def moved(self, split: object, place: object) -> MergedState:
        return self

    def to_json(self, since: object) -> dict[str, object]:
        return {"past": _past_to_json(self.past), "counts": self.counts}

    @classmethod
    def from_json(cls, fields: Any, base: object) -> MergedState:
        past = _past_from_json(fields["past"])
        counts = [(stored_count(records), stored_count(passed)) for records, passed in fields["counts"]]
        if not past or len(counts) != len(past[-1]):
            raise ValueError("the counts do not match the shards")
        return cls(past, counts)


def inputs_of(position: GroupPosition) -> Position:
    """Where a stage's input stands once the current group is counted as taken."""
    return position.after if position.taken else position.input


def epochs_in(position: Position, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], int | None]]:
    """For each dataset of a mix, its path and each epoch that the position is in. None: it has not begun."""
    if isinstance(position, MixPosition):
        for number, inner in enumerate(position.inputs):
            yield from epochs_in(inner, (*path, number))
    elif isinstance(position, GroupPosition):
        yield from epochs_in(position.input, path)
        if position.taken:
            yield from epochs_in(position.after, path)
    else:
        yield path, position.epoch if position else None


def _to_json(position: Position) -> object:
    if isinstance(position, EpochPosition):
        state = position.state and {"kind": position.state.KIND} | position.state.to_json(None)
        fields = {"inherited": position.inherited, "state": state, "division": position.division}
        return {"epoch": position.epoch} | fields
    if isinstance(position, GroupPosition):
        group = [position.number, position.inherited, position.size, position.rows, position.taken]
        return {"group": group, "input": _to_json(position.input), "after": _to_json(position.after)}
    return position and {"mix": list(position.counts), "inputs": list(map(_to_json, position.inputs))}


def _from_json(fields: Any) -> Position:
    if fields is None:
        return None
    if "group" in stored(fields, dict):
        number, inherited, size, rows, taken = map(stored_count, fields["group"])
        if taken and not (size and taken < rows):
            raise ValueError("a group has fewer rows than were taken from it")
        before, after = _from_json(fields["input"]), _from_json(fields["after"])
        return GroupPosition(before, number, inherited, size, rows, taken, after)
    if "mix" in fields:
        pairs = list(zip(fields["inputs"], fields["mix"], strict=True))
        return MixPosition([_from_json(inner) for inner, _ in pairs], [stored_count(n) for _, n in pairs])
    state, division = fields["state"], fields["division"]
    kinds: dict[str, Any] = {kind.KIND: kind for kind in (ListingState, ShuffleState)}
    return EpochPosition(
        stored_count(fields["epoch"]),
        stored_count(fields["inherited"]),
        None if state is None else kinds[state["kind"]].from_json(state, None),
        None if division is None else stored(division, str),
    )


def _past_to_json(past: Past) -> object:
    return [list(map(_to_json, generation)) for generation in past]


def _past_from_json(fields: Any) -> Past:
    past = tuple(tuple(map(_from_json, stored(generation, list))) for generation in stored(fields, list))
    if not all(past):
        raise ValueError("a generation has no shards")
    return past
