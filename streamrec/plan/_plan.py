"""What every plan does: it gives splits to the engine, and folds their progress into a state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

from anyio.abc import TaskGroup

from streamrec._errors import CursorError
from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.discovery._source import Source
from streamrec.plan._parts import Part
from streamrec.plan._place import origin
from streamrec.plan._split import Progress, Split
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Policy


class State(Protocol):
    """How far a plan has got, as an immutable value."""

    KIND: ClassVar[str]  # Its name in a cursor.
    VERSION: ClassVar[int]  # The first version of the cursor's format that can hold it.
    TAKEN_FROM: ClassVar[str]

    def moved(self, split: Any, place: Any) -> State:
        """The state in which `split` has got to `place`, and is not finished."""

    def to_json(self, since: Any) -> dict[str, object]:
        """Its fields in a cursor. It may leave out what is the same in the earlier state `since`."""


_S = TypeVar("_S", bound=State)


class Bookmark(NamedTuple):
    """All that a cursor holds."""

    identity: Mapping[str, object]  # What a read must agree on to resume from here.
    state: State
    records: int = 0
    passed: int = 0  # Records left out by `skip=`.

    def checked(self, kind: type[_S], identity: Mapping[str, object]) -> _S:
        """Give the state if it belongs to this read, and otherwise say what differs."""
        if self.state.TAKEN_FROM != kind.TAKEN_FROM:
            raise CursorError(f"the cursor comes from {self.state.TAKEN_FROM}, and this is {kind.TAKEN_FROM}")
        if found := differences(self.identity, identity, "and is now {}"):
            counts = {str(each.get("shard")).partition(" of ")[2] for each in (self.identity, identity)}
            can_merge = len(counts) > 1 and kind.KIND != "ledger"
            hint = ". To change the number of shards, resume from Cursor.merge of all their cursors"
            raise CursorError(f"the cursor belongs to another read: {found}{hint * can_merge}")
        if self.state.KIND != kind.KIND:
            raise CursorError("the cursor is damaged: its kind does not fit its read")
        return cast("_S", self.state)


def differences(one: Mapping[str, object], other: Mapping[str, object], wording: str) -> str:
    """How two identities differ. `wording` follows the first value, and has a place for the second."""
    keys = [key for key in {**other, **one} if one.get(key) != other.get(key)]
    return "; ".join(f"{key} was {one.get(key)} {wording.format(other.get(key))}" for key in keys)


def splits_of_parts(parts: Sequence[Part], source: Source) -> list[Split]:
    """`source` has the parts' entries, so it lists them without any I/O."""
    entries = source.list_blocking() if parts else []
    return [part._replace(entry=entry).as_split() for part, entry in zip(parts, entries, strict=True)]


class Plan(ABC):
    """One read's way through a source. `prepare` sets `identity`, and the `splits` that are known by then.

    The async methods run on the event loop. `advance` runs on the workers, one call at a time.
    """

    identity: dict[str, object]
    splits: Iterable[Split] = ()
    has_more = False  # Whether `more` may give splits after those.
    in_order = True  # Whether the splits' records must be delivered split by split.
    can_walk = False  # Whether `skip=` may pass records by their headers alone.
    is_replayable = True
    parts: Sequence[Part] | None = None  # Of a dataset: what is read of each of the source's files.

    def __init__(self, source: Source, options: Options, stats: Stats, resume: Bookmark | None) -> None:
        self.source = source
        self.options = options
        self.stats = stats
        self.resume = resume
        self.policy = Policy(options.io_timeout, options.io_retries, self._count_retry)
        self.to_skip = max(0, options.skip - (resume.passed + resume.records if resume else 0))

    @abstractmethod
    async def prepare(self) -> None:
        """List the files, and check the cursor against them."""

    def start(self, tasks: TaskGroup) -> None:
        """Start any work that the plan does in the background."""
        return None

    async def more(self) -> list[Split]:
        """Wait for further splits. There are none at the end."""
        return []

    @property
    @abstractmethod
    def state(self) -> State:
        """The state after all the progress that `advance` has been given."""

    @abstractmethod
    def advance(self, progress: Any) -> None:
        """Take in the next step."""

    def _count_retry(self, path: str, error: OSError) -> None:
        self.stats.retries += 1

    async def _list_files(self, is_needed: Callable[[Entry], bool] | None = None) -> list[Entry]:
        entries = await self.source.list(self.policy, is_needed=is_needed)
        if self.options.offset and len(entries) > 1:
            raise ValueError(f"offset= is a place in one file, and the source has {len(entries)}")
        pipe = next((entry for entry in entries if not entry.replayable), None)
        self.is_replayable = pipe is None
        if self.resume and pipe:
            reason = "a pipe or an iterable cannot be read again, so it cannot resume"
            raise CursorError(reason, path=pipe.path)
        return entries

    async def _list_splits(self) -> list[Split]:
        """One split for each file of a fixed list."""
        if self.parts is not None:
            return splits_of_parts(self.parts, self.source)
        place = origin(self.options.offset)
        return [Split(entry, size=entry.size, place=place) for entry in await self._list_files()]

    def _count_ending(self, progress: Progress) -> None:
        if progress.ending and progress.split.counts_as_file:
            self.stats.files_done += 1
