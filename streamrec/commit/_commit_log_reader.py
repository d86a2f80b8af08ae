"""Reading a commit log. It takes no lock and changes nothing, so it is safe beside a running writer."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from streamrec._errors import SinkError, printable
from streamrec.commit import _dead_letters
from streamrec.commit._commit_log_format import PART_NAME, LogState, Torn, Unusable, decode
from streamrec.commit._delta_log import DeltaLog
from streamrec.commit._destination import LOG_FOLDER, Destination, open_destination
from streamrec.pipeline._cursor import Cursor
from streamrec.storage._urls import beside

_logger = logging.getLogger("streamrec")

_FILE_NAME = re.compile(r"([0-9]{12})\.(commit|snapshot)")


class Loaded(NamedTuple):
    state: LogState
    snapshot: int  # The number of the snapshot that it was built on; 0 for none.
    torn: bool  # Whether one more entry exists, and is not whole.
    names: list[str]  # All files in the log's folder.


def file_name(destination: Destination, number: int, kind: str) -> str:
    return destination.in_log(f"{number:012d}.{kind}")


def numbers(names: Iterable[str], kind: str | None = None) -> list[int]:
    """The sorted numbers of the log's files, or of those of one kind."""
    matches = filter(None, map(_FILE_NAME.fullmatch, names))
    return sorted(int(match[1]) for match in matches if kind in (None, match[2]))


def load(destination: Destination, *, with_cursor: bool = True) -> Loaded:
    """Add up the log. A torn last entry is left out; any other damage raises SinkError."""
    names = destination.names(destination.log_folder)
    while True:
        try:
            return _load(destination, names, with_cursor)
        except SinkError:
            listed, names = numbers(names), destination.names(destination.log_folder)
            if numbers(names) == listed:  # Otherwise a writer compacted the log under us.
                raise


def _load(destination: Destination, names: list[str], with_cursor: bool) -> Loaded:
    def apply(number: int, kind: str, since: LogState) -> LogState:
        name = file_name(destination, number, kind)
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
            path = printable(destination.path_of(file_name(destination, number, "snapshot")))
            _logger.info("%s is not whole; using the generation before it", path)
    snapshot = state.entries
    last = max(numbers(names), default=0)
    for number in range(snapshot + 1, last + 1):
        try:
            state = apply(number, "commit", state)
        except Torn as error:
            if number < last or number in numbers(names, "snapshot"):
                raise _damaged(destination, file_name(destination, number, "commit"), str(error)) from None
    return Loaded(state, snapshot, state.entries < last, names)


def _damaged(destination: Destination, name: str, why: str) -> SinkError:
    return SinkError(f"the commit log cannot be read at this file: {why}", path=destination.path_of(name))


def unlogged_part(destination: Destination, name: str) -> SinkError:
    return SinkError(
        f"it holds {name}, which its commit log does not know, so going on could repeat records."
        f" Restore {LOG_FOLDER}/, or use another destination",
        path=destination.path,
    )


def unpublished(destination: Destination, state: LogState) -> set[str]:
    """The paths of the last commit's files that may not be whole or final yet."""
    return {
        intent.path
        for intent in state.intents
        if not intent.spool or destination.exists(destination.in_log(intent.spool))
    }


def writers(destination: Destination) -> list[str]:
    """The folders in which the writers of a shared table keep their logs."""
    return sorted(name for name in destination.names(LOG_FOLDER) if name.startswith("writer-"))


def visible_parts(destination: Destination, folder: str = "") -> Iterator[tuple[str, re.Match[str]]]:
    """The path and the parsed name of each file that is named like a part, in any partition."""
    for name in destination.names(folder):
        path = f"{folder}/{name}".lstrip("/")
        if part := PART_NAME.fullmatch(name):
            yield path, part
        elif "=" in name:
            yield from visible_parts(destination, path)


def committed_parts(
    dest: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> list[str]:
    """The paths or URLs of the whole, committed parts in `dest`, in the order written.

    It blocks, and is safe while a job writes. Parts that a consumer has removed are left out. Of a Delta
    table it gives the live files, which only the table's own tools may remove.
    """
    destination = open_destination(dest, storage_options)
    if "_delta_log" in destination.names():
        return DeltaLog(destination).live_files()
    # Listed first, so that the log, which is read later, knows every part of the listing.
    parts = sorted(visible_parts(destination), key=lambda found: found[1][0])
    state = load(destination, with_cursor=False).state
    waiting = unpublished(destination, state)
    paths = []
    for path, part in parts:
        number = int(part["number"])
        ours = part[0] == state.part_name(number)
        if not state.entries or (ours and number >= state.parts):
            raise unlogged_part(destination, path)
        if ours and path not in waiting and number not in state.blanks:
            paths.append(beside(destination.location, destination.path_of(path)))
    return paths


def dead_letters(
    dest: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> list[_dead_letters.DeadLetter]:
    """The records that jobs into a destination or `state=` folder have rejected, and no replay has stored.

    It blocks, and is safe while a job writes. Of a Delta table it gives those of every writer.
    """
    return list(each_dead_letter(open_destination(dest, storage_options)))


def each_dead_letter(destination: Destination) -> Iterator[_dead_letters.DeadLetter]:
    names = destination.names(_dead_letters.FOLDER)  # First, so that the log knows every file of the listing.
    others = writers(destination) if names and destination.log_folder == LOG_FOLDER else []
    for log in (destination, *map(destination.for_writer, others)) if names else ():
        state = load(log, with_cursor=False).state
        waiting = unpublished(log, state)
        for number in _dead_letters.stored_numbers(names, state):
            path = _dead_letters.file_path(state, number)
            if number >= state.replayed and path not in waiting:
                yield from _dead_letters.read_file(log, path)


def stored_cursor(
    dest: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Cursor | None:
    """The cursor of the last commit in a destination or `state=` folder, or None before the first.

    It blocks, and is safe while a job writes.
    """
    return own_state(open_destination(dest, storage_options)).cursor


def own_state(destination: Destination) -> LogState:
    """The state of the one log that `destination` stands for."""
    state = load(destination).state
    if not state.entries and destination.log_folder == LOG_FOLDER and (names := writers(destination)):
        logs = ", ".join(destination.path_of(destination.in_log(name)) for name in names)
        raise SinkError(
            f"each of its writers has its own position, so name one: {logs}", path=destination.path
        )
    return state
