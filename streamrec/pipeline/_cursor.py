"""Cursors: where a read stands, in a form that can be stored. docs/cursors.md gives the format.

Pickles name this module, so `Cursor` must stay here.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

from streamrec._errors import CursorError
from streamrec.plan._ledger import Files, LedgerState
from streamrec.plan._line import FileProgress
from streamrec.plan._listing import ListingState
from streamrec.plan._merge import merged
from streamrec.plan._place import stored, stored_count
from streamrec.plan._plan import Bookmark
from streamrec.plan._positions import DatasetState, MergedState
from streamrec.plan._shuffled import ShuffleState

_FORMAT = "streamrec.cursor"


class Cursor:
    """The position after a batch. Pass it as `resume=` to go on from there.

    Cursors are immutable, pickle, and cost little until they are serialised.
    """

    __slots__ = ("_bookmark",)

    def __init__(self, bookmark: Bookmark) -> None:
        self._bookmark = bookmark

    @property
    def records(self) -> int:
        """Records read since the original start, not counting those before `skip`."""
        return self._bookmark.records

    @property
    def files(self) -> Mapping[str, FileProgress]:
        """Progress by file name. Only the cursors of `ingest` and `follow=True` keep it."""
        state = self._bookmark.state
        return Files(state) if isinstance(state, LedgerState) else MappingProxyType({})

    def to_json(self, since: Cursor | None = None) -> str:
        """Serialise. With `since`, an earlier cursor of the same read, files that did not change are left
        out, and `from_json` needs that cursor as its `base`."""
        return self._text(self._bookmark.state.to_json(since and since._bookmark.state))

    def _to_parts(self, since: Cursor | None) -> tuple[str, list[memoryview]]:
        """For commit logs: the JSON has the sizes of a ledger's blocks, and the blocks come beside it."""
        state, blocks = self._bookmark.state, list[memoryview]()
        if not isinstance(state, LedgerState):
            return self.to_json(since), blocks
        return self._text(state.to_json(since and since._bookmark.state, blocks)), blocks

    def _text(self, fields: dict[str, object]) -> str:
        identity, state, records, passed = self._bookmark
        head = {"format": _FORMAT, "version": state.VERSION, "kind": state.KIND, "read": identity}
        return json.dumps(head | {"records": records, "passed": passed} | fields, separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes, base: Cursor | None = None) -> Cursor:
        """Read what `to_json` wrote, in this release or an earlier one."""
        return Cursor._from_parts(text, memoryview(b""), base)

    @staticmethod
    def _from_parts(text: str | bytes, blocks: memoryview, base: Cursor | None) -> Cursor:
        try:
            fields = json.loads(text)
            if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
                raise CursorError("this is not a streamrec cursor")
            if not 1 <= stored_count(fields["version"]) <= _VERSION:
                raise CursorError(
                    f"the cursor has format version {fields['version']}, and this release reads up to "
                    f"version {_VERSION}: upgrade streamrec"
                )
            identity, kind = stored(fields["read"], dict), _KINDS[fields["kind"]]
            if kind is ListingState and identity.get("shuffle"):
                kind = ShuffleState  # Version 1 had no kind of its own for these.
            state = kind.from_json({**fields, "attached": blocks}, base and base._bookmark.state)
            return Cursor(
                Bookmark(identity, state, stored_count(fields["records"]), stored_count(fields["passed"]))
            )
        except CursorError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise CursorError(f"the cursor is damaged ({type(error).__name__}: {error})") from error

    @staticmethod
    def merge(cursors: Iterable[Cursor]) -> Cursor:
        """The position of a whole job, from one cursor for each of its shards, in any order.

        Every shard of the next job resumes from it, however many they are, and each remaining row comes once.
        With the same number of shards, the order is the same too.
        """
        given = list(cursors)
        for cursor in given:
            if not isinstance(cursor, Cursor):
                raise TypeError(
                    f"only cursors can be merged, not {type(cursor).__name__}: use Cursor.from_json"
                )
        return Cursor(merged([cursor._bookmark for cursor in given]))

    def __eq__(self, other: object) -> bool:
        return self._bookmark == other._bookmark if isinstance(other, Cursor) else NotImplemented

    def __hash__(self) -> int:
        return hash((self._bookmark.state.KIND, self._bookmark.records, self._bookmark.passed))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Cursor after {self.records} records>"


@dataclass(slots=True)
class _SequenceState:
    """For a fixed sequence, such as a checkpoint's tensors, the count of the items taken says it all."""

    KIND: ClassVar[str] = "sequence"
    VERSION: ClassVar[int] = 1
    TAKEN_FROM: ClassVar[str] = "a checkpoint"

    def moved(self, split: object, place: object) -> _SequenceState:
        return self

    def to_json(self, since: object) -> dict[str, object]:
        return {}

    @classmethod
    def from_json(cls, fields: Any, base: object) -> _SequenceState:
        return cls()


_KINDS: dict[str, Any] = {
    kind.KIND: kind
    for kind in (ListingState, ShuffleState, DatasetState, MergedState, LedgerState, _SequenceState)
}
_VERSION = max(kind.VERSION for kind in _KINDS.values())


def sequence_cursor(digest: str, position: int) -> Cursor:
    """The cursor after `position` items of the sequence that `digest` stands for."""
    return Cursor(Bookmark({"content": digest}, _SequenceState(), position))


def sequence_position(cursor: Cursor | None, digest: str) -> int:
    """How many items of the sequence the cursor has passed."""
    if cursor is not None:
        cursor._bookmark.checked(_SequenceState, {"content": digest})
    return 0 if cursor is None else cursor.records
