"""The ledger: one line for each file that a read has met, for sources whose files come, grow, move and go."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

from streamrec._errors import CursorError
from streamrec.plan._place import Place, stored, stored_count
from streamrec.plan._split import FileState, Split

# Ends the key of a line whose name has gone to other content. No path holds it.
DISPLACED = "\0"

_SHORTEST_JOURNAL = 256
_MOST_SUSPECTS = 8
_MOST_DISPLACED = 32


@dataclass(frozen=True, slots=True)
class FileProgress:
    """One file's line in a ledger."""

    _place: Place
    size: int | None
    """The size in storage when the file was last looked at."""
    state: FileState = "reading"
    # What the file looked like when its end was reached. While it looks the same, it is not opened again.
    _version: str = ""
    _mtime: float | None = None
    _seal: int | None = None  # Compressed files: a checksum of the stored bytes that lead up to `size`.

    @property
    def offset(self) -> int:
        """Uncompressed bytes consumed."""
        return self._place.offset

    @property
    def records(self) -> int:
        """Records consumed, skipped ones included."""
        return self._place.records


Change = tuple[str, FileProgress | None]


@dataclass(slots=True, eq=False)
class LedgerState:
    """A ledger at one moment: a snapshot, the first `length` changes of a journal, and maybe one more change.

    Later states share the snapshot and the journal, and only ever append to the journal. So taking a state
    does not cost more with more files.
    """

    KIND: ClassVar[str] = "ledger"
    VERSION: ClassVar[int] = 1
    TAKEN_FROM: ClassVar[str] = "ingest or follow=True"

    snapshot: dict[str, FileProgress]
    journal: list[Change]
    length: int
    serial: int  # It grows with every change since the original start, and ties a delta to its base.
    latest: Change | None = None

    def moved(self, split: Split, place: Place) -> LedgerState:
        change = split.entry.name, FileProgress(place, split.entry.size)
        return LedgerState(self.snapshot, self.journal, self.length, self.serial + 1, change)

    def _changes(self, start: int = 0) -> list[Change]:
        return self.journal[start : self.length] + ([self.latest] if self.latest else [])

    def lines(self) -> dict[str, FileProgress]:
        """A copy of the whole ledger."""
        return _applied(self.snapshot, self._changes())

    def _changes_since(self, earlier: LedgerState) -> dict[str, FileProgress | None]:
        if earlier.journal is self.journal and earlier.length <= self.length:
            changes = dict(self._changes(earlier.length))
            if earlier.latest is None or earlier.latest[0] in changes:
                return changes
        before, now = earlier.lines(), self.lines()
        changed = dict(item for item in now.items() if item not in before.items())
        return {**dict.fromkeys(before.keys() - now.keys()), **changed}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LedgerState):
            return NotImplemented
        if self.serial != other.serial:
            return False
        is_same = self.journal is other.journal and (self.length, self.latest) == (other.length, other.latest)
        return is_same or self.lines() == other.lines()

    def to_json(self, since: object) -> dict[str, object]:
        base = since if isinstance(since, LedgerState) else None
        lines = self.lines() if base is None else self._changes_since(base)
        files = {
            name: line and [line._place, line.size, line.state, line._version, line._mtime, line._seal]
            for name, line in lines.items()
        }
        return {"serial": self.serial, "since": base and base.serial, "files": files}

    @classmethod
    def from_json(cls, fields: Any, base: object) -> LedgerState:
        files = stored(fields["files"], dict)
        changes = [(name, None if line is None else _line(line)) for name, line in files.items()]
        serial = stored_count(fields["serial"])
        if fields["since"] is None:
            return cls(_applied({}, changes), [], 0, serial)
        if not isinstance(base, LedgerState) or base.serial != fields["since"]:
            raise CursorError("this cursor is a delta: pass the cursor that it was taken `since` as `base`")
        journal = base._changes() + changes
        if len(journal) > len(base.snapshot):
            return cls(_applied(base.snapshot, journal), [], 0, serial)
        return cls(base.snapshot, journal, len(journal), serial)


def _applied(snapshot: dict[str, FileProgress], changes: list[Change]) -> dict[str, FileProgress]:
    """A new snapshot, with the changes made."""
    lines = snapshot.copy()
    for name, line in changes:
        if line is None:
            lines.pop(name, None)
        else:
            lines[name] = line
    return lines


def _line(fields: Any) -> FileProgress:
    place, size, state, version, mtime, seal = fields
    if state not in get_args(FileState):
        raise ValueError("a file's state is unknown")
    return FileProgress(
        Place.from_json(place),
        None if size is None else stored_count(size),
        state,
        stored(version, str),
        None if mtime is None else stored(mtime, float),
        None if seal is None else stored_count(seal, 32),
    )


class Ledger:
    """The ledger of a running read. It finds lines by their content too.

    The workers record progress, and the event loop records what it finds out about files that are not being
    read. So the two never change the same line at once.
    """

    def __init__(self, resumed: LedgerState | None) -> None:
        self.lines: dict[str, FileProgress] = {}
        self.absent: set[str] = set()  # Names whose files have been seen to go.
        self.state = (
            LedgerState(resumed.lines(), [], 0, resumed.serial) if resumed else LedgerState({}, [], 0, 0)
        )
        self._lock = threading.Lock()
        self._names_by_head: dict[int, set[str]] = {}
        self._names_by_digest: dict[int, set[str]] = {}
        self._displaced: dict[str, dict[str, None]] = {}  # The keys of each name's former contents, by age.
        for name, line in self.state.snapshot.items():
            self._set(name, line)

    def record(self, *changes: Change) -> None:
        """Make changes that belong together: a state has all of them or none."""
        with self._lock:
            snapshot, journal = self.state.snapshot, self.state.journal
            if len(journal) > max(_SHORTEST_JOURNAL, len(snapshot) // 4):
                snapshot, journal = self.lines.copy(), []  # New objects, since earlier states share the old.
            journal += changes
            for change in changes:
                self._set(*change)
            self.state = LedgerState(snapshot, journal, len(journal), self.state.serial + len(changes))

    def _set(self, key: str, line: FileProgress | None) -> None:
        if (old := self.lines.get(key)) is not None and old._place.head:
            _remove(self._names_by_head, old._place.head, key)
            _remove(self._names_by_digest, old._place.digest, key)
        if line is not None:
            self.lines[key] = line
            if line._place.head:
                self._names_by_head.setdefault(line._place.head, set()).add(key)
                self._names_by_digest.setdefault(line._place.digest, set()).add(key)
        else:
            self.lines.pop(key, None)
            self.absent.discard(key)
        if key.endswith(DISPLACED):
            name = key.partition(DISPLACED)[0]
            former = self._displaced.setdefault(name, {})
            if line is not None:
                former[key] = None
                self.absent.add(key)
            else:
                former.pop(key, None)
            if not former:
                del self._displaced[name]

    def displace(self, name: str) -> None:
        """Free a name. Its content may yet turn up under another, so its line is kept."""
        line = self.lines[name]
        forgotten = list(self._displaced.get(name, ()))[: 1 - _MOST_DISPLACED]
        key = f"{name}{DISPLACED}{line._place.digest:x}{DISPLACED}"
        self.record((name, None), *((old, None) for old in forgotten), (key, line))

    def knows_head(self, head: int) -> bool:
        """Whether any file that was read began with this frame."""
        with self._lock:
            return head in self._names_by_head

    def may_be_half_a_copy(self, head: int, size: int) -> bool:
        """Whether a longer file began with this frame, and only one did: else it is just a usual header."""
        with self._lock:
            names = self._names_by_head.get(head, ())
            return len(names) == 1 and any(size < (self.lines[name].size or 0) for name in names)

    def suspects(self, digests: Iterable[int]) -> list[tuple[str, FileProgress]]:
        """Lines whose consumed content has one of these digests, and which may have lost their file."""
        found: list[str] = []
        with self._lock:
            for digest in filter(self._names_by_digest.__contains__, digests):
                names = self._names_by_digest[digest]
                # Among many equal files, looking at each for every new one would take quadratic time.
                found += sorted(names if len(names) <= _MOST_SUSPECTS else names & self.absent)[
                    :_MOST_SUSPECTS
                ]
            return [(name, self.lines[name]) for name in found]


def _remove(index: dict[int, set[str]], value: int, name: str) -> None:
    index[value].discard(name)
    if not index[value]:
        del index[value]
