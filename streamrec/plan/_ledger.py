"""The ledger: one line for each file that a read has met, for sources whose files come, grow, move and go.

It is a table of the older lines and a journal of the changes since. When the journal has grown long, a
background thread folds it into a new table.
"""

from __future__ import annotations

import base64
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streamrec import _pages
from streamrec._errors import CursorError
from streamrec._threads import io_pool
from streamrec.plan._line import ROW, SHARED, FileProgress, Line
from streamrec.plan._names import Names
from streamrec.plan._place import Place, stored, stored_count
from streamrec.plan._split import Split
from streamrec.plan._table import KEYS, Block, Rows, Table, blocks_of

# Follows the name in the key of a line whose name has gone to other content. No path holds it.
DISPLACED = "\0"

_SHORTEST_JOURNAL = 1024
_LONGEST_JOURNAL = 8192
_MOST_DISPLACED = 32
_EMPTY = Table()

Change = tuple[str, Line | None]


@dataclass(slots=True, eq=False)
class LedgerState:
    """A ledger at one moment: a table, the first `length` changes of a journal, and maybe one more change.

    Later states share the table and the journal, and only ever append to the journal. So taking a state
    does not cost more with more files.
    """

    KIND: ClassVar[str] = "ledger"
    VERSION: ClassVar[int] = 2
    TAKEN_FROM: ClassVar[str] = "ingest or follow=True"

    table: Table
    journal: list[Change]
    length: int
    serial: int  # It grows with every change since the original start, and ties a delta to its base.
    names: Names | None = None  # None in version 1, and for sources that are not paths.
    latest: tuple[str, Line] | None = None

    def moved(self, split: Split, place: Place) -> LedgerState:
        change = split.entry.name, Line(place, split.entry.size)
        return LedgerState(self.table, self.journal, self.length, self.serial + 1, self.names, change)

    def changes(self) -> dict[str, Line | None]:
        """How the lines differ from the table's."""
        changes = dict(self.journal[: self.length])
        if self.latest:
            name, line = self.latest
            before = changes[name] if name in changes else self.table.get(name)
            if before is not None and before.place.head == line.place.head:
                line = line._replace(marks=before.marks, flags=before.flags & SHARED)
            changes[name] = line
        return changes

    def packed(self, leave_out: frozenset[Block] = frozenset()) -> Iterator[tuple[str, bytes]]:
        """Every line but those that lie in some blocks."""
        changes = self.changes()
        for block in self.table.blocks:
            if block not in leave_out:
                yield from (item for item in block.packed() if item[0] not in changes)
        yield from ((name, line.packed()) for name, line in changes.items() if line is not None)

    def where(
        self,
        choose: Callable[[Rows], Any],
        is_wanted: Callable[[str], bool] = bool,
        among: Callable[[Block], Any] = lambda block: True,
    ) -> Iterator[tuple[str, Line]]:
        """The lines whose rows `choose` picks and whose names are wanted, the newest first."""
        changes = self.changes()
        recent = [(name, line) for name, line in reversed(changes.items()) if line is not None]
        chosen = choose(np.frombuffer(b"".join([line.packed() for _, line in recent]), ROW))
        yield from (item for item in itertools.compress(recent, chosen.tolist()) if is_wanted(item[0]))
        for block, row in self.table.where(lambda block: np.logical_and(choose(block.rows), among(block))):
            if (name := block.name(row)) not in changes and is_wanted(name):
                yield name, block.line(row)

    def changes_since(self, earlier: LedgerState) -> dict[str, Line | None]:
        """The lines that differ. It costs little between two states of one read."""
        ours, theirs = self.changes(), earlier.changes()
        names = dict.fromkeys([*theirs, *ours])
        if self.table is not earlier.table:
            by_rows = {id(block.rows): block for block in earlier.table.blocks}
            pairs = [
                (block, by_rows[id(block.rows)]) for block in self.table.blocks if id(block.rows) in by_rows
            ]
            names |= {block.name(row): None for block, old in pairs for row in block.dead ^ old.dead}
            shared = frozenset(itertools.chain(*pairs))
            before = dict(earlier.packed(shared))
            names |= {name: None for name, row in self.packed(shared) if before.pop(name, None) != row}
            names |= dict.fromkeys(before)
        changed = {}
        for name in names:
            line = ours[name] if name in ours else self.table.get(name)
            if line != (theirs[name] if name in theirs else earlier.table.get(name)):
                changed[name] = line
        return changed

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LedgerState):
            return NotImplemented
        if (self.serial, self.names) != (other.serial, other.names):
            return False
        is_same = self.journal is other.journal and (self.length, self.latest) == (other.length, other.latest)
        return is_same or not self.changes_since(other)

    def to_json(self, since: object, attached: list[memoryview] | None = None) -> dict[str, object]:
        """With `attached`, an empty list, the blocks are put there, and the JSON has only their sizes."""
        base = since if isinstance(since, LedgerState) else None
        fields: dict[str, object] = {"serial": self.serial, "since": base and base.serial}
        if base is None or base.names != self.names:
            fields["names"] = self.names
        if base is None and attached is None:
            fields["blocks"] = [base64.b64encode(block.to_bytes()).decode() for block in self.table.blocks]
        elif base is None and attached is not None:
            attached += (_pages.joined([block.to_bytes()]) for block in self.table.blocks)
            fields["blocks"] = list(map(len, attached))
        return fields | {"files": self.changes() if base is None else self.changes_since(base)}

    @classmethod
    def from_json(cls, fields: Any, base: object) -> LedgerState:
        if fields["since"] is None:
            blocks = _stored_blocks(stored(fields.get("blocks", []), list), fields["attached"])
            table, changes, names = Table(list(map(Block.from_bytes, blocks))), {}, None
        elif isinstance(base, LedgerState) and base.serial == fields["since"]:
            table, changes, names = base.table, base.changes(), base.names
        else:
            raise CursorError("this cursor is a delta: pass the cursor that it was taken `since` as `base`")
        if "names" in fields:
            names = None if fields["names"] is None else Names.from_json(fields["names"])
        for name, line in stored(fields["files"], dict).items():
            changes[name] = None if line is None else Line.from_json(line)
        if len(changes) > 2 * _LONGEST_JOURNAL:
            table, changes = table.changed(changes), {}
        return cls(table, list(changes.items()), len(changes), stored_count(fields["serial"]), names)

    def rebuilt(self, packed: Iterator[tuple[str, bytes]]) -> LedgerState:
        """A later state that has these lines only."""
        return LedgerState(Table(list(blocks_of(packed))), [], 0, self.serial + 1, self.names)


def _stored_blocks(items: list[object], attached: memoryview) -> Iterator[bytes | memoryview]:
    for item in items:
        if isinstance(item, str):
            yield base64.b64decode(item)
        else:
            yield attached[: (size := stored_count(item))]
            attached = attached[size:]


class Files(Mapping[str, FileProgress]):
    """A state's lines by the names of their files."""

    def __init__(self, state: LedgerState) -> None:
        self._table, self._changes = state.table, state.changes()

    def __getitem__(self, name: str) -> FileProgress:
        is_name = isinstance(name, str) and DISPLACED not in name
        line = self._changes.get(name, self._table.get(name)) if is_name else None
        if line is None:
            raise KeyError(name)
        return FileProgress(line)

    def __iter__(self) -> Iterator[str]:
        older = (name for block in self._table.blocks for name in block.compacted().names())
        yield from (name for name in older if name not in self._changes and DISPLACED not in name)
        yield from (name for name, line in self._changes.items() if line and DISPLACED not in name)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class Ledger:
    """The ledger of a running read. It finds lines by their content too.

    The workers record progress, and the event loop records what it finds out about files that are not being
    read. So the two never change the same line at once.
    """

    def __init__(self, resumed: LedgerState | None) -> None:
        self._lock = threading.Lock()
        self._is_folding = False
        self.state = resumed or LedgerState(_EMPTY, [], 0, 0)
        self._start_journal(self.state.table, list(self.state.changes().items()))

    def _start_journal(self, table: Table, journal: list[Change]) -> None:
        self._recent: dict[str, Line | None] = {}
        # The names in `_recent` that have had each key. Some may have lost it since.
        self._keyed: dict[str, dict[int, dict[str, None]]] = {kind: {} for kind in KEYS}
        self._unkeyed: dict[str, None] = {}
        self._note(journal)
        self.state = LedgerState(table, journal, len(journal), self.state.serial, self.state.names)

    def _note(self, changes: list[Change] | tuple[Change, ...]) -> None:
        for name, line in changes:
            self._recent[name], self._unkeyed[name] = line, None

    def _key_recent(self) -> None:
        for name in self._unkeyed:
            if (line := self._recent[name]) is not None:
                for kind in KEYS:
                    self._keyed[kind].setdefault(_key(kind, line), {})[name] = None
        self._unkeyed.clear()

    @property
    def is_empty(self) -> bool:
        return not (self.state.length or self.state.table)

    def get(self, name: str) -> Line | None:
        with self._lock:
            return self._recent[name] if name in self._recent else self.state.table.get(name)

    def record(self, *changes: Change) -> None:
        """Make changes that belong together: a state has all of them or none."""
        with self._lock:
            state = self.state
            state.journal.extend(changes)
            self._note(changes)
            length, serial = len(state.journal), state.serial + len(changes)
            self.state = LedgerState(state.table, state.journal, length, serial, state.names)
            longest = min(max(_SHORTEST_JOURNAL, len(state.table) // 4), _LONGEST_JOURNAL)
            if length > longest and not self._is_folding:
                self._is_folding = True
                io_pool.start(self._fold)

    def _fold(self) -> None:
        folded = self.state
        table = folded.table.changed(folded.changes())
        table.index_content()
        with self._lock:
            self._start_journal(table, folded.journal[folded.length :])
            folded.table.forget_content()
            self._is_folding = False

    def set_names(self, names: Names) -> None:
        with self._lock:
            if names != self.state.names:
                self.state = replace(self.state, names=names, serial=self.state.serial + 1)

    def displace(self, name: str, line: Line) -> str:
        """Free a name. Its content may yet turn up under another, so the line is kept, under a new key."""
        former = self.formerly(name)
        keys = (_displaced_key(name, number) for number in range(_MOST_DISPLACED))
        key = next((key for key in keys if key not in former), None)
        key = key or min(former, key=lambda key: former[key].gone)
        self.record((name, None), (key, line))
        return key

    def formerly(self, name: str) -> dict[str, Line]:
        """The lines of the latest contents that the name has had before."""
        keys = (_displaced_key(name, number) for number in range(_MOST_DISPLACED))
        return {key: line for key in keys if (line := self.get(key)) is not None}

    def like(self, kind: str, model: Line, most: int) -> dict[str, Line]:
        """Up to `most` of the newest lines that have the same key of this kind as `model`."""
        key = _key(kind, model)
        with self._lock:
            self._key_recent()
            recent = ((name, self._recent[name]) for name in reversed(self._keyed[kind].get(key, {})))
            older = (item for item in self.state.table.with_key(kind, key) if item[0] not in self._recent)
            found = (
                (name, line)
                for name, line in itertools.chain(recent, older)
                if line is not None and line.place.head == model.place.head and _key(kind, line) == key
            )
            return dict(itertools.islice(found, most))

    def known_digests(self, digests: NDArray[np.uint64]) -> list[int]:
        """Those of `digests` that a line may have."""
        with self._lock:
            self._key_recent()
            is_known, recent = self.state.table.has_digests(digests), self._keyed["digest"]
            keys = (digests >> np.uint64(32)).tolist()
            is_known[[row for row, key in enumerate(keys) if key in recent or key ^ 1 in recent]] = True
        found: list[int] = digests[is_known].tolist()
        return found


def _key(kind: str, line: Line) -> int:
    key: int = KEYS[kind](line.place.head, line.place.digest, line.marks, line.gone)
    return key


def _displaced_key(name: str, number: int) -> str:
    return f"{name}{DISPLACED}{number}{DISPLACED}"


def name_in(key: str) -> str:
    """The name that a line's file has or had."""
    return key.partition(DISPLACED)[0]
