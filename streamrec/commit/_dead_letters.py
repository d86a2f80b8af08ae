"""Dead letters: the records that a job rejected, and the files under `_rejected/` that keep them.

A commit has at most one such file, with one JSON object a line. The files are numbered. The commit log counts
them, and says how many of the first ones a replay has dealt with. Those no longer count, and are deleted.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from streamrec._errors import SinkError, printable
from streamrec.commit._commit_log_format import LogState
from streamrec.commit._destination import Destination

VERSION = 1
FOLDER = "_rejected"

LetterKind = Literal["misfit", "exception", "damage", "limit"]

_FILE_NAME = re.compile(r"rejected-([0-9]{10})-([0-9a-f]{8})\.jsonl")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadLetter:
    """A record, or a damaged range of a file, that a job rejected under `on_error="dead_letter"`."""

    path: str
    offset: int
    """Where its frame starts in the file, in uncompressed bytes."""
    end: int | None
    """Where it ends. None if the rest of the file was left unread."""
    kind: LetterKind
    reason: str
    time: str
    """When it was rejected, in ISO 8601."""
    payload: bytes | None = field(repr=False)
    """The record's bytes, unless they are damaged or were too large to read."""

    def __str__(self) -> str:
        return printable(f"{self.path}: offset {self.offset}: {self.reason}")


def file_path(state: LogState, number: int) -> str:
    return f"{FOLDER}/rejected-{number:010d}-{state.id}.jsonl"


def stored_numbers(names: Iterable[str], state: LogState) -> list[int]:
    """The numbers of this log's files among the `names` in the folder. Other writers may share it."""
    matches = filter(None, map(_FILE_NAME.fullmatch, names))
    return sorted(int(match[1]) for match in matches if match[2] == state.id)


def encode(letters: Iterable[DeadLetter]) -> bytes:
    lines = []
    for letter in letters:
        fields = {name: getattr(letter, name) for name in DeadLetter.__slots__}
        if letter.payload is not None:
            fields["payload"] = base64.b64encode(letter.payload).decode()
        lines.append(json.dumps({"version": VERSION, **fields}) + "\n")
    return "".join(lines).encode()


def decode(data: bytes, path: str) -> list[DeadLetter]:
    letters = []
    for number, line in enumerate(data.splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            if (version := fields.pop("version")) > VERSION:
                raise SinkError(f"it has version {version}, from a newer streamrec; upgrade", path=path)
            if fields["payload"] is not None:
                fields["payload"] = base64.b64decode(fields["payload"], validate=True)
            letters.append(DeadLetter(**fields))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise SinkError(f"line {number} is not a dead letter ({error!r})", path=path) from error
    return letters


def read_file(destination: Destination, path: str) -> list[DeadLetter]:
    """The letters in a file. There are none if someone has removed it."""
    try:
        return decode(destination.read(path), destination.path_of(path))
    except FileNotFoundError:
        return []
