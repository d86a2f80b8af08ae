"""The ledger of a read whose files may come, grow, move and go."""

from __future__ import annotations

from collections.abc import Iterable

from streamrec.pipeline._cursor import DISPLACED, Change, Identity, LedgerCursor, apply_changes
from streamrec.pipeline._place import FileProgress

_SHORTEST_JOURNAL = 256
_MOST_SUSPECTS = 8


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
        self._heads: dict[int, int] = {}
        self._names_by_digest: dict[int, set[str]] = {}
        for name, line in lines.items():
            self.set(name, line)

    def set(self, name: str, line: FileProgress | None) -> None:
        old = self.lines.pop(name, None)
        if old is not None and (place := old._place).head:
            self._heads[place.head] -= 1
            if not self._heads[place.head]:
                del self._heads[place.head]
            self._names_by_digest[place.digest].discard(name)
            if not self._names_by_digest[place.digest]:
                del self._names_by_digest[place.digest]
        if line is None:
            self.absent.discard(name)
            return
        self.lines[name] = line
        if name.endswith(DISPLACED):
            self.absent.add(name)
        if (place := line._place).head:
            self._heads[place.head] = self._heads.get(place.head, 0) + 1
            self._names_by_digest.setdefault(place.digest, set()).add(name)

    def knows_head(self, head: int) -> bool:
        """Whether any file that was read began with this frame."""
        return head in self._heads

    def suspects(self, digests: Iterable[int]) -> list[tuple[str, FileProgress]]:
        """Lines whose consumed content has one of these digests, and which may have lost their file."""
        found: list[str] = []
        for digest in filter(self._names_by_digest.__contains__, digests):
            names = self._names_by_digest[digest]
            # Among many equal files, looking at each for every new one would take quadratic time.
            found += sorted(names if len(names) <= _MOST_SUSPECTS else names & self.absent)[:_MOST_SUSPECTS]
        return [(name, self.lines[name]) for name in found]
