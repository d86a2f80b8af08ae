"""A destination's status: its last commit, held against the files that its source has now."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamrec._errors import SinkError
from streamrec.commit._commit_log_format import LogState
from streamrec.commit._commit_log_reader import committed_parts, each_dead_letter, own_state, writers
from streamrec.commit._dead_letters import DeadLetter, LetterKind
from streamrec.commit._destination import LOG_FOLDER, Destination, open_destination
from streamrec.discovery._source import Source
from streamrec.ingestion._source_root import why_absent
from streamrec.plan._ledger import LedgerState
from streamrec.plan._line import FileProgress
from streamrec.storage._blocking import exists, join
from streamrec.storage._entry import Entry

_MOST_REASONS = 1000
_NUMBER = re.compile(r"\b[0-9]+\b")


class FileStatus(NamedTuple):
    """How much of a source file is committed. Only a file whose `state` is "done" is safe to delete."""

    file: str
    state: str
    records: int
    offset: int
    size: int | None


@dataclass(frozen=True, slots=True)
class Reason:
    """The dead letters that have one reason, apart from the numbers in it, and the place of the first."""

    count: int
    kind: LetterKind
    reason: str
    path: str
    offset: int


@dataclass(frozen=True, slots=True)
class Status:
    """What `status` has found."""

    records: int
    parts: int
    files: list[FileStatus]
    reasons: list[Reason]
    source_problem: str | None
    """Why the source could not be listed. Then `files` lacks what has come since the last commit."""
    other_logs: list[str]
    """Those of a Delta table's other writers."""


def status(
    dest: str | os.PathLike[str],
    *,
    check_source: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    source_storage_options: Mapping[str, Any] | None = None,
) -> Status:
    """How far the job into a destination or `state=` folder has come with each file, and its dead letters.

    With `check_source`, it lists the source that the last commit names, to find the files that are new or
    have changed since. It blocks, and is safe while a job writes.
    """
    destination = open_destination(dest, storage_options)
    state = own_state(destination)
    if not state.entries and not exists(join(destination.location, destination.log_folder)):
        reason = f"no job has written here: it has no {destination.log_folder} folder"
        raise SinkError(reason, path=destination.path)
    lines = dict(state.cursor.files) if state.cursor else {}
    try:
        entries, problem = _listing(state, source_storage_options) if check_source else ({}, None)
    except OSError as error:
        entries, problem = {}, str(error)
    logs = [destination.for_writer(writer).log_folder for writer in writers(destination)]
    return Status(
        records=state.cursor.records if state.cursor else 0,
        parts=len(committed_parts(destination.location)),
        files=[_file(name, lines.get(name), entries.get(name)) for name in sorted(lines | entries)],
        reasons=_reasons(destination),
        source_problem=problem,
        other_logs=[destination.path_of(log) for log in logs if destination.log_folder == LOG_FOLDER],
    )


def _listing(
    state: LogState, storage_options: Mapping[str, Any] | None
) -> tuple[dict[str, Entry], str | None]:
    """The files of this job's shard, by their names in its ledger, and why some may be missing."""
    ledger, told = state.cursor and state.cursor._bookmark.state, state.source
    if state.cursor is not None and (not isinstance(ledger, LedgerState) or told.get("paths") == []):
        return {}, None  # A checkpoint or a pipe.
    if not isinstance(ledger, LedgerState) or ledger.names is None or "paths" not in told:
        return {}, "no commit names the source yet"
    if told.get("has_storage_options") and storage_options is None:
        return {}, "the job reaches its source with storage options, and none were given for it"
    source = Source(
        told["paths"],
        include=told.get("include"),
        exclude=told.get("exclude"),
        storage_options=storage_options,
    )
    for part in source.paths:
        part.name_from(ledger.names.base)
    is_mine = ledger.names.shard_test(*told.get("shard", (0, 1)))
    entries = {entry.name: entry for entry in source.list_blocking(missing_ok=True) if is_mine(entry.name)}
    return entries, next(filter(None, map(why_absent, source.paths)), None)


def _file(name: str, progress: FileProgress | None, entry: Entry | None) -> FileStatus:
    if progress is None or (entry is not None and progress.state == "lost"):
        return FileStatus(name, "new", 0, 0, entry and entry.size)
    state: str = progress.state
    line = progress._line
    if entry is not None and state == "done":
        if (entry.size or 0) > (line.size or 0):
            state = "grown"
        elif entry.size != line.size or not (line.matches(entry) or entry.mtime == line.mtime):
            state = "modified"
    return FileStatus(name, state, progress.records, progress.offset, entry.size if entry else line.size)


def _reasons(destination: Destination) -> list[Reason]:
    counts, firsts = Counter[tuple[str, str]](), dict[tuple[str, str], DeadLetter]()
    for letter in each_dead_letter(destination):
        key = letter.kind, _NUMBER.sub("0", letter.reason)
        if key not in firsts and len(firsts) >= _MOST_REASONS:
            key = letter.kind, ""
        firsts.setdefault(key, letter)
        counts[key] += 1
    return [
        Reason(count, first.kind, first.reason if key[1] else "other reasons", first.path, first.offset)
        for key, count in counts.most_common()
        for first in [firsts[key]]
    ]
