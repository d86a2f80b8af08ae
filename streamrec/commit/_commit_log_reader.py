"""Reading a commit log. It takes no lock and changes nothing, so it is safe beside a running writer."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from streamrec._errors import SinkError, printable
from streamrec.commit._commit_log_format import PART_NAME, LogState, Torn, Unusable, decode
from streamrec.commit._destination import LOG_FOLDER, Destination, open_destination
from streamrec.pipeline._cursor import Cursor

_logger = logging.getLogger("streamrec")

_FILE_NAME = re.compile(r"([0-9]{12})\.(commit|snapshot)")


class Loaded(NamedTuple):
    state: LogState
    snapshot: int  # The number of the snapshot that it was built on; 0 for none.
    torn: bool  # Whether one more entry exists, and is not whole.
    names: list[str]  # All files in the log's folder.


def file_name(number: int, kind: str) -> str:
    return f"{LOG_FOLDER}/{number:012d}.{kind}"


def numbers(names: Iterable[str], kind: str | None = None) -> list[int]:
    """The sorted numbers of the log's files, or of those of one kind."""
    matches = filter(None, map(_FILE_NAME.fullmatch, names))
    return sorted(int(match[1]) for match in matches if kind in (None, match[2]))


def load(destination: Destination, *, with_cursor: bool = True) -> Loaded:
    """Add up the log. A torn last entry is left out; any other damage raises SinkError."""
    names = destination.names(LOG_FOLDER)
    while True:
        try:
            return _load(destination, names, with_cursor)
        except SinkError:
            listed, names = numbers(names), destination.names(LOG_FOLDER)
            if numbers(names) == listed:  # Otherwise a writer compacted the log under us.
                raise


def _load(destination: Destination, names: list[str], with_cursor: bool) -> Loaded:
    def apply(number: int, kind: str, since: LogState) -> LogState:
        name = file_name(number, kind)
        try:
            return decode(destination.read(name), since, number, with_cursor=with_cursor)
        except FileNotFoundError:
            raise _damaged(destination, name, "it is missing") from None
        except Unusable as error:
            raise _damaged(destination, name, str(error)) from None

    state = LogState()
    for number in reversed(numbers(names, "snapshot")):
        try:
            state = apply(number, "snapshot", state)
            break
        except Torn:
            path = printable(destination.path_of(file_name(number, "snapshot")))
            _logger.info("%s is not whole; using the generation before it", path)
    snapshot = state.entries
    last = max(numbers(names), default=0)
    for number in range(snapshot + 1, last + 1):
        try:
            state = apply(number, "commit", state)
        except Torn as error:
            if number < last or number in numbers(names, "snapshot"):
                raise _damaged(destination, file_name(number, "commit"), str(error)) from None
    return Loaded(state, snapshot, state.entries < last, names)


def _damaged(destination: Destination, name: str, why: str) -> SinkError:
    return SinkError(f"the commit log cannot be read at this file: {why}", path=destination.path_of(name))


def unlogged_part(destination: Destination, name: str) -> SinkError:
    return SinkError(
        f"it holds {name}, which its commit log does not know, so going on could repeat records."
        f" Restore {LOG_FOLDER}/, or use another destination",
        path=destination.path,
    )


def unpublished_parts(destination: Destination, state: LogState) -> set[str]:
    """The names of the parts that are committed, and still wait in their spool files."""
    intended = state.intended_parts().items()
    return {name for name, intent in intended if destination.exists(f"{LOG_FOLDER}/{intent.spool}")}


def committed_parts(dest: str | os.PathLike[str]) -> list[str]:
    """The paths or URLs of the whole, committed parts in `dest`, in the order written.

    It blocks, and is safe while a job writes. Parts that a consumer has removed are left out.
    """
    destination = open_destination(dest)
    # Listed first, so that the log, which is read later, knows every part of the listing.
    parts = list(filter(None, map(PART_NAME.fullmatch, sorted(destination.names()))))
    state = load(destination, with_cursor=False).state
    unpublished = unpublished_parts(destination, state)
    paths = []
    for part in parts:
        ours = part[0] == state.part_name(int(part["number"]))
        if not state.entries or (ours and int(part["number"]) >= state.parts):
            raise unlogged_part(destination, part[0])
        if ours and part[0] not in unpublished:
            paths.append(destination.path_of(part[0]))
    return paths


def stored_cursor(dest: str | os.PathLike[str]) -> Cursor | None:
    """The cursor of the last commit in a destination or `state=` folder, or None before the first.

    It blocks, and is safe while a job writes.
    """
    return load(open_destination(dest)).state.cursor
