"""The commit log's files, and the state that they add up to. docs/sinks.md describes the format."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from streamrec import _kernel, _pages
from streamrec._errors import CursorError
from streamrec.commit._destination import LOG_FOLDER, Checksum
from streamrec.pipeline._cursor import Cursor

VERSION = 2
FORMAT = re.compile(r"[a-z0-9]+(\.[a-z0-9]+)?")
PART_NAME = re.compile(rf"part-(?P<number>[0-9]{{10}})-(?P<id>[0-9a-f]{{8}})\.(?P<format>{FORMAT.pattern})")
SPOOL_NAME = re.compile(r"[0-9a-f]{16}\.spool")


class Torn(Exception):
    """A file of the log fails its checksum: its writer stopped halfway, or it was damaged later."""


class Unusable(Exception):
    """A file of the log is whole, and still cannot be applied."""


class Intent(NamedTuple):
    """A finished file that is to appear at `path`, which is relative to the destination.

    It waits in the log's folder under the name `spool`. A direct upload has no spool, and `blank` is the
    part without rows that takes its name if it is called off. `details` are for a table's own log.
    """

    path: str
    spool: str
    size: int
    crc32c: int
    details: Mapping[str, Any] = {}
    blank: bytes = b""

    @property
    def checksum(self) -> Checksum:
        return Checksum(self.size, self.crc32c)


@dataclass(frozen=True)
class LogState:
    """Everything that the first `entries` entries say. The files of `intents` may be unpublished."""

    id: str = ""
    format: str = ""
    entries: int = 0
    parts: int = 0
    intents: tuple[Intent, ...] = ()
    schema: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    layout: Mapping[str, Any] = field(default_factory=dict)  # How the sink arranges the destination.
    blanks: tuple[int, ...] = ()  # The numbers of the parts whose direct upload was called off.
    letter_files: int = 0  # How many files of dead letters there have been.
    replay: Mapping[str, Any] = field(default_factory=dict)  # How far replays have got.
    source: Mapping[str, Any] = field(default_factory=dict)  # What the job reads, without secrets.
    cursor: Cursor | None = None
    proposed: Cursor | None = None  # It becomes `cursor` if the direct upload in `intents` arrives.

    @property
    def replayed(self) -> int:
        """How many of the first files of dead letters have been replayed."""
        return int(self.replay.get("letter_files", 0))

    def part_name(self, number: int) -> str:
        return f"part-{number:010d}-{self.id}.{self.format}"


def is_publishable(path: str) -> bool:
    """Whether `path` stays inside a destination, and out of its logs."""
    names = path.split("/")
    is_plain = not {"", ".", ".."} & set(names) and not re.search(r"[\x00-\x1f\x7f\\\ud800-\udfff]", path)
    return is_plain and names[0] not in (LOG_FOLDER, "_delta_log")


def encode(state: LogState, since: LogState) -> bytes | memoryview:
    """The file that turns `since` into `state`. A snapshot is the change since the empty state."""
    fields: dict[str, Any] = {
        "version": VERSION,
        "id": state.id,
        "format": state.format,
        "entries": state.entries,
        "parts": state.parts,
        "intents": list(map(_intent_fields, state.intents)),
        "columns": {name: form for name, form in state.columns.items() if since.columns.get(name) != form},
    }
    for name in ("schema", "layout", "blanks", "letter_files", "replay", "source"):
        if getattr(state, name) != getattr(since, name):
            fields[name] = getattr(state, name)
    cursor = state.cursor if state.proposed is None else state.proposed
    text, blocks = ("", []) if cursor is None or cursor is since.cursor else cursor._to_parts(since.cursor)
    lines = f"{json.dumps(fields)}\n{text}".encode()
    if not blocks:
        return seal(lines)
    body: list[bytes | memoryview] = [lines, b"\n", *blocks]
    blocks.clear()
    body.insert(0, _first_line(body))
    return _pages.joined(body)


def _intent_fields(intent: Intent) -> dict[str, Any]:
    fields = intent._asdict() | {"blank": base64.b64encode(intent.blank).decode()}
    return {name: value for name, value in fields.items() if value not in ("", {})}


def seal(*body: bytes) -> bytes:
    return b"".join((_first_line(body), *body))


def _first_line(body: Sequence[bytes | memoryview]) -> bytes:
    checksum = 0
    for part in body:
        checksum = _kernel.crc32c(part, checksum)
    return b"streamrec-log %d %08x\n" % (sum(map(len, body)), checksum)


def decode(data: bytes, since: LogState, entries: int, *, with_cursor: bool = True) -> LogState:
    """Apply a file to `since`. Its name says that it brings the log to `entries` entries."""
    lines = io.BytesIO(data)  # It shares the bytes, of which a large ledger has many.
    if lines.readline() != _first_line([memoryview(data)[lines.tell() :]]):
        raise Torn("it fails its checksum")
    head, cursor_text, blocks = lines.readline(), lines.readline(), memoryview(data)[lines.tell() :]
    try:
        fields = json.loads(head)
        if _typed(fields["version"], int) > VERSION:
            raise Unusable(f"it has version {fields['version']}, from a newer streamrec; upgrade")
        cursor = since.cursor
        if cursor_text and with_cursor:
            cursor = Cursor._from_parts(cursor_text.decode(), blocks, cursor)
        state = LogState(
            id=_typed(fields["id"], str),
            format=_typed(fields["format"], str),
            entries=_typed(fields["entries"], int),
            parts=_typed(fields["parts"], int),
            schema=_typed(fields.get("schema", dict(since.schema)), dict),
            columns={**since.columns, **fields["columns"]},
            layout=_typed(fields.get("layout", dict(since.layout)), dict),
            blanks=tuple(_typed(number, int) for number in fields.get("blanks", since.blanks)),
            letter_files=_typed(fields.get("letter_files", since.letter_files), int),
            replay=_typed(fields.get("replay", dict(since.replay)), dict),
            source=_typed(fields.get("source", dict(since.source)), dict),
        )
        _typed(state.replay.get("letter_files", 0), int)
        intents = fields["intents"]
        if fields["version"] == 1:  # Each of its intents is one of the last parts.
            numbered = enumerate(intents, state.parts - len(intents))
            intents = [{**intent, "path": state.part_name(number)} for number, intent in numbered]
        state = replace(state, intents=tuple(map(_intent, intents)), cursor=cursor)
        if not all(intent.spool for intent in state.intents):
            state = replace(state, cursor=since.cursor, proposed=cursor)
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
    if state.parts < since.parts:
        raise Unusable("it counts too few parts")
    if len(state.intents) > 1 and not all(intent.spool for intent in state.intents):
        raise Unusable("it has a direct upload beside other files")


def _intent(fields: Any) -> Intent:
    path, spool = _typed(fields["path"], str), _typed(fields.get("spool", ""), str)
    if spool and not SPOOL_NAME.fullmatch(spool):
        raise ValueError(f"{spool!r} is not a spool file's name")
    if not is_publishable(path):
        raise ValueError(f"{path!r} is not a path in the destination")
    size, crc32c = _typed(fields["size"], int), _typed(fields["crc32c"], int)
    details, blank = _typed(fields.get("details", {}), dict), base64.b64decode(fields.get("blank", ""))
    return Intent(path, spool, size, crc32c, details, blank)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
