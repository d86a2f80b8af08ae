"""The ledger of a read whose files may come, grow, move and go."""

from __future__ import annotations

from collections.abc import Iterable

from streamrec.pipeline._cursor import DISPLACED, Change, Identity, LedgerCursor, apply_changes
from streamrec.pipeline._place import FileProgress

_SHORTEST_JOURNAL = 256
_MOST_SUSPECTS = 8
_MOST_DISPLACED = 32


class Journal:
    """The ledger as the consumer has seen it."""

    def __init__(self, identity: Identity, resume: LedgerCursor | None) -> None:
        self._identity = identity
        self._snapshot = resume.lines() if resume else {}
        self._serial = resume.serial if resume else 0
        self._changes: list[Change] = []

    def record(self, *changes: Change) -> None:
        if len(self._changes) > max(_SHORTEST_JOURNAL, len(self._snapshot) // 4):
            # New objects, since cursors that were handed out share the old ones.
            self._snapshot, self._changes = apply_changes(self._snapshot, self._changes), []
        self._changes += changes
        self._serial += len(changes)

    def cursor(self, records: int, passed: int) -> LedgerCursor:
        return LedgerCursor(self._identity, records, passed, self._snapshot, self._changes, self._serial)


class Ledger:
    """The ledger as the readers know it, ahead of the consumer. It finds lines by their content too."""

    def __init__(self, lines: dict[str, FileProgress]) -> None:
        self.lines: dict[str, FileProgress] = {}
        self.absent: set[str] = set()  # Names whose files have been seen to go.
        self._names_by_head: dict[int, set[str]] = {}
        self._names_by_digest: dict[int, set[str]] = {}
        self._displaced: dict[str, dict[str, None]] = {}  # The keys of each name's former contents, by age.
        for name, line in lines.items():
            self.set(name, line)

    def set(self, key: str, line: FileProgress | None) -> None:
        if (old := self.lines.pop(key, None)) is not None and old._place.head:
            _remove(self._names_by_head, old._place.head, key)
            _remove(self._names_by_digest, old._place.digest, key)
        if line is not None:
            self.lines[key] = line
            if line._place.head:
                self._names_by_head.setdefault(line._place.head, set()).add(key)
                self._names_by_digest.setdefault(line._place.digest, set()).add(key)
        else:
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

    def displacing(self, name: str) -> list[Change]:
        """The changes that free a name. Its content may yet turn up under another, so its line is kept."""
        line = self.lines[name]
        forgotten = list(self._displaced.get(name, ()))[: 1 - _MOST_DISPLACED]
        key = f"{name}{DISPLACED}{line._place.digest:x}{DISPLACED}"
        return [(name, None), *((old, None) for old in forgotten), (key, line)]

    def knows_head(self, head: int) -> bool:
        """Whether any file that was read began with this frame."""
        return head in self._names_by_head

    def may_be_half_a_copy(self, head: int, size: int) -> bool:
        """Whether a longer file began with this frame, and only one did: else it is just a usual header."""
        names = self._names_by_head.get(head, ())
        return len(names) == 1 and any(size < (self.lines[name].size or 0) for name in names)

    def suspects(self, digests: Iterable[int]) -> list[tuple[str, FileProgress]]:
        """Lines whose consumed content has one of these digests, and which may have lost their file."""
        found: list[str] = []
        for digest in filter(self._names_by_digest.__contains__, digests):
            names = self._names_by_digest[digest]
            # Among many equal files, looking at each for every new one would take quadratic time.
            found += sorted(names if len(names) <= _MOST_SUSPECTS else names & self.absent)[:_MOST_SUSPECTS]
        return [(name, self.lines[name]) for name in found]


def _remove(index: dict[int, set[str]], value: int, name: str) -> None:
    index[value].discard(name)
    if not index[value]:
        del index[value]
