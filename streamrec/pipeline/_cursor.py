"""Cursors: where a read stands, in a form that can be stored. docs/cursors.md gives the format."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, TypeVar, get_args

from streamrec._errors import CursorError
from streamrec.pipeline._place import FileProgress, FileState, Place

_FORMAT = "streamrec.cursor"
_VERSION = 1

_T = TypeVar("_T")
_C = TypeVar("_C", bound="Cursor")
Identity = Mapping[str, object]
Change = tuple[str, FileProgress | None]

# Ends the key of a ledger line whose name has gone to other content. No path holds it.
DISPLACED = "\0"


class Cursor(ABC):
    """The position after a batch. Pass it as `resume=` to go on from there.

    Cursors are immutable, pickle, and cost little until they are serialised.
    """

    __slots__ = ("_identity", "_passed", "_records")
    _KIND: ClassVar[str]
    _TAKEN_FROM: ClassVar[str]

    def __init__(self, identity: Identity, records: int, passed: int) -> None:
        self._identity = identity  # What a read must agree on to resume from here.
        self._records = records
        self._passed = passed  # Records left out by `skip=`.

    @property
    def records(self) -> int:
        """Records read since the original start, not counting those before `skip`."""
        return self._records

    @property
    def files(self) -> Mapping[str, FileProgress]:
        """Progress by file name. Only the cursors of `ingest` and `follow=True` keep it."""
        return {}

    def to_json(self, since: Cursor | None = None) -> str:
        """Serialise. With `since`, an earlier cursor of the same read, files that did not change are left
        out, and `from_json` needs that cursor as its `base`."""
        head = {"format": _FORMAT, "version": _VERSION, "kind": self._KIND, "read": self._identity}
        counts = {"records": self._records, "passed": self._passed}
        return json.dumps(head | counts | self._fields(since), separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes, base: Cursor | None = None) -> Cursor:
        """Read what `to_json` wrote, in this release or an earlier one."""
        try:
            fields = json.loads(text)
            if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
                raise CursorError("this is not a streamrec cursor")
            if _count(fields["version"]) != _VERSION:
                raise CursorError(
                    f"the cursor has format version {fields['version']}, and this release reads version "
                    f"{_VERSION}: upgrade streamrec"
                )
            common = _typed(fields["read"], dict), _count(fields["records"]), _count(fields["passed"])
            return _KINDS[fields["kind"]]._parse(common, fields, base)
        except CursorError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise CursorError(f"the cursor is damaged ({type(error).__name__}: {error})") from error

    @abstractmethod
    def _fields(self, since: Cursor | None) -> dict[str, object]: ...

    @classmethod
    @abstractmethod
    def _parse(cls, common: tuple[Identity, int, int], fields: Any, base: Cursor | None) -> Cursor: ...

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Cursor):
            return NotImplemented
        return self is other or (self._summary() == other._summary() and self._same_files(other))

    def __hash__(self) -> int:
        return hash((self._KIND, self._records, self._passed))

    def _summary(self) -> tuple[object, ...]:
        return self._KIND, self._identity, self._records, self._passed

    def _same_files(self, other: Any) -> bool:
        return bool(self._fields(None) == other._fields(None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Cursor after {self._records} records>"


class TrackState(NamedTuple):
    """Progress along a sequence of files: those before `next` are done, but for the `open` ones."""

    next: int
    open: Mapping[int, Place | None]  # None: overtaken before it gave a record.


class WindowState(NamedTuple):
    """Progress through the shuffle window that starts where the tracks stand."""

    number: int = 0
    taken: int = 0
    rows: int = 0
    skips: int = 0  # Within it, all reported before its first row.


class ListingCursor(Cursor):
    """A position in a fixed list of files."""

    __slots__ = ("tracks", "window")
    _KIND = "listing"
    _TAKEN_FROM = "a read of a fixed list of files"

    def __init__(
        self, identity: Identity, records: int, passed: int, tracks: list[TrackState], window: WindowState
    ) -> None:
        super().__init__(identity, records, passed)
        self.tracks = tracks
        self.window = window

    def _fields(self, since: Cursor | None) -> dict[str, object]:
        tracks = [[track.next, sorted(track.open.items())] for track in self.tracks]
        return {"tracks": tracks, "window": self.window}

    @classmethod
    def _parse(cls, common: tuple[Identity, int, int], fields: Any, base: Cursor | None) -> Cursor:
        tracks = [
            TrackState(_count(upcoming), {_count(n): None if at is None else _place(at) for n, at in begun})
            for upcoming, begun in fields["tracks"]
        ]
        number, taken, rows, skips = map(_count, fields["window"])
        return cls(*common, tracks, WindowState(number, taken, rows, skips))


class LedgerCursor(Cursor):
    """A position in each of a changing set of files.

    It is a snapshot plus the first `length` changes of a journal. Later cursors share both, and only ever
    append to the journal, so taking one does not cost more with more files.
    """

    __slots__ = ("_journal", "_length", "_snapshot", "serial")
    _KIND = "ledger"
    _TAKEN_FROM = "ingest or follow=True"

    def __init__(
        self,
        identity: Identity,
        records: int,
        passed: int,
        snapshot: dict[str, FileProgress],
        journal: list[Change],
        serial: int,
    ) -> None:
        super().__init__(identity, records, passed)
        self._snapshot = snapshot
        self._journal = journal
        self._length = len(journal)
        self.serial = serial  # Changes since the original start. It ties a delta to its base.

    def lines(self) -> dict[str, FileProgress]:
        """A copy of the whole ledger."""
        return apply_changes(self._snapshot, self._journal[: self._length])

    @property
    def files(self) -> Mapping[str, FileProgress]:
        return MappingProxyType({k: v for k, v in self.lines().items() if not k.endswith(DISPLACED)})

    def _changes_since(self, earlier: LedgerCursor) -> dict[str, FileProgress | None]:
        if earlier._journal is self._journal and earlier._length <= self._length:
            return dict(self._journal[earlier._length : self._length])
        before, now = earlier.lines(), self.lines()
        changed = dict(item for item in now.items() if item not in before.items())
        return {**dict.fromkeys(before.keys() - now.keys()), **changed}

    def _summary(self) -> tuple[object, ...]:
        return *super()._summary(), self.serial

    def _same_files(self, other: Any) -> bool:
        return not self._changes_since(other)

    def _fields(self, since: Cursor | None) -> dict[str, object]:
        base = since if isinstance(since, LedgerCursor) else None
        lines = self.lines() if base is None else self._changes_since(base)
        files = {
            name: line and [line._place, line.size, line.state, line._version, line._mtime, line._seal]
            for name, line in lines.items()
        }
        return {"serial": self.serial, "since": base and base.serial, "files": files}

    @classmethod
    def _parse(cls, common: tuple[Identity, int, int], fields: Any, base: Cursor | None) -> Cursor:
        files = _typed(fields["files"], dict)
        changes = [(name, None if line is None else _progress(line)) for name, line in files.items()]
        serial = _count(fields["serial"])
        if fields["since"] is None:
            return cls(*common, apply_changes({}, changes), [], serial)
        if not isinstance(base, LedgerCursor) or base.serial != fields["since"]:
            raise CursorError("this cursor is a delta: pass the cursor that it was taken `since` as `base`")
        journal = base._journal[: base._length] + changes
        if len(journal) > len(base._snapshot):
            return cls(*common, apply_changes(base._snapshot, journal), [], serial)
        return cls(*common, base._snapshot, journal, serial)


class SequenceCursor(Cursor):
    """A count of the items taken from a fixed sequence, such as a checkpoint's tensors."""

    __slots__ = ()
    _KIND = "sequence"
    _TAKEN_FROM = "a checkpoint"

    def _fields(self, since: Cursor | None) -> dict[str, object]:
        return {}

    @classmethod
    def _parse(cls, common: tuple[Identity, int, int], fields: Any, base: Cursor | None) -> Cursor:
        return cls(*common)


_KINDS: dict[str, type[Cursor]] = {kind._KIND: kind for kind in (ListingCursor, LedgerCursor, SequenceCursor)}


def apply_changes(snapshot: dict[str, FileProgress], changes: list[Change]) -> dict[str, FileProgress]:
    """A new snapshot, with the changes made."""
    lines = snapshot.copy()
    for name, line in changes:
        if line is None:
            lines.pop(name, None)
        else:
            lines[name] = line
    return lines


def checked(cursor: Cursor, kind: type[_C], identity: Identity) -> _C:
    """Give back the cursor if it belongs to this read, and otherwise say what differs."""
    if not isinstance(cursor, kind):
        raise CursorError(f"the cursor comes from {cursor._TAKEN_FROM}, and this is {kind._TAKEN_FROM}")
    theirs = cursor._identity
    differences = [
        f"{key} was {theirs.get(key)} and is now {identity.get(key)}"
        for key in {**identity, **theirs}
        if theirs.get(key) != identity.get(key)
    ]
    if differences:
        raise CursorError("the cursor belongs to another read: " + "; ".join(differences))
    return cursor


def sequence_cursor(digest: str, position: int) -> Cursor:
    """The cursor after `position` items of the sequence that `digest` stands for."""
    return SequenceCursor({"content": digest}, position, 0)


def sequence_position(cursor: Cursor | None, digest: str) -> int:
    """How many items of the sequence the cursor has passed."""
    return 0 if cursor is None else checked(cursor, SequenceCursor, {"content": digest}).records


def _typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _count(value: object, bits: int = 62) -> int:
    number = _typed(value, int)
    if not 0 <= number < 1 << bits:
        raise ValueError("a number is out of range")
    return number


def _place(fields: Any) -> Place:
    offset, records, numbered, last_size, last_crc, head, digest, gaps = fields
    if _count(last_size) > _count(offset):
        raise ValueError("a frame starts before its file")
    checks = _count(last_crc, 32), _count(head, 64), _count(digest, 64)
    return Place(offset, _count(records), _typed(numbered, bool), last_size, *checks, _typed(gaps, bool))


def _progress(fields: Any) -> FileProgress:
    place, size, state, version, mtime, seal = fields
    if state not in get_args(FileState):
        raise ValueError("a file's state is unknown")
    return FileProgress(
        _place(place),
        None if size is None else _count(size),
        state,
        _typed(version, str),
        None if mtime is None else _typed(mtime, float),
        None if seal is None else _count(seal, 32),
    )
