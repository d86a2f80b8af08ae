"""The commit log's files, and the state that they add up to. docs/sinks.md describes the format."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamrec import _kernel
from streamrec._errors import CursorError
from streamrec.pipeline._cursor import Cursor

VERSION = 1
FORMAT = re.compile(r"[a-z0-9]+(\.[a-z0-9]+)?")
PART_NAME = re.compile(rf"part-(?P<number>[0-9]{{10}})-(?P<id>[0-9a-f]{{8}})\.(?P<format>{FORMAT.pattern})")
SPOOL_NAME = re.compile(r"[0-9a-f]{16}\.spool")


class Torn(Exception):
    """A file of the log fails its checksum: its writer stopped halfway, or it was damaged later."""


class Unusable(Exception):
    """A file of the log is whole, and still cannot be applied."""


class Intent(NamedTuple):
    """A finished spool file that is to become a part."""

    spool: str
    size: int
    crc32c: int


@dataclass(frozen=True)
class LogState:
    """Everything that the first `entries` entries say. The last `len(intents)` parts may be unpublished."""

    id: str = ""
    format: str = ""
    entries: int = 0
    parts: int = 0
    intents: tuple[Intent, ...] = ()
    schema: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    cursor: Cursor | None = None

    def part_name(self, number: int) -> str:
        return f"part-{number:010d}-{self.id}.{self.format}"

    def intended_parts(self) -> dict[str, Intent]:
        first = self.parts - len(self.intents)
        return {self.part_name(number): intent for number, intent in enumerate(self.intents, first)}


def encode(state: LogState, since: LogState) -> bytes:
    """The file that turns `since` into `state`. A snapshot is the change since the empty state."""
    fields: dict[str, Any] = {
        "version": VERSION,
        "id": state.id,
        "format": state.format,
        "entries": state.entries,
        "parts": state.parts,
        "intents": [intent._asdict() for intent in state.intents],
        "columns": {name: form for name, form in state.columns.items() if since.columns.get(name) != form},
    }
    if state.schema != since.schema:
        fields["schema"] = state.schema
    moved = state.cursor is not since.cursor
    cursor = state.cursor.to_json(since=since.cursor) if state.cursor is not None and moved else ""
    return seal(f"{json.dumps(fields)}\n{cursor}".encode())


def seal(body: bytes) -> bytes:
    return b"streamrec-log %d %08x\n%b" % (len(body), _kernel.crc32c(body), body)


def decode(data: bytes, since: LogState, entries: int, *, with_cursor: bool = True) -> LogState:
    """Apply a file to `since`. Its name says that it brings the log to `entries` entries."""
    body = data.partition(b"\n")[2]
    if seal(body) != data:
        raise Torn("it fails its checksum")
    head, _, cursor_text = body.partition(b"\n")
    try:
        fields = json.loads(head)
        if _typed(fields["version"], int) > VERSION:
            raise Unusable(f"it has version {fields['version']}, from a newer streamrec; upgrade")
        cursor = since.cursor
        if cursor_text and with_cursor:
            cursor = Cursor.from_json(cursor_text.decode(), base=cursor)
        state = LogState(
            id=_typed(fields["id"], str),
            format=_typed(fields["format"], str),
            entries=_typed(fields["entries"], int),
            parts=_typed(fields["parts"], int),
            intents=tuple(map(_intent, fields["intents"])),
            schema=_typed(fields.get("schema", dict(since.schema)), dict),
            columns={**since.columns, **fields["columns"]},
            cursor=cursor,
        )
    except CursorError as error:
        raise Unusable(error.reason) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Unusable(f"it is malformed ({error!r})") from error
    _check(state, since, entries)
    return state


def _check(state: LogState, since: LogState, entries: int) -> None:
    if state.entries != entries or (since.entries and (state.id, state.format) != (since.id, since.format)):
        raise Unusable("it belongs elsewhere in this log, or to another log")
    # Recovery moves and deletes files by these names, so they must be ours.
    if not PART_NAME.fullmatch(state.part_name(state.parts)):
        raise Unusable("its id, format or number of parts is malformed")
    if state.parts - len(state.intents) < since.parts:
        raise Unusable("it counts too few parts")


def _intent(fields: Any) -> Intent:
    if not SPOOL_NAME.fullmatch(fields["spool"]):
        raise ValueError(f"{fields['spool']!r} is not a spool file's name")
    return Intent(fields["spool"], _typed(fields["size"], int), _typed(fields["crc32c"], int))


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
