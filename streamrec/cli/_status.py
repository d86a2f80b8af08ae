"""`status`."""

from __future__ import annotations

import re
from collections import Counter
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._options import reaches_urls
from streamrec.cli._output import JsonFlag, counted, emit, emit_json, emit_table, fail

_COLUMNS = ("file", "state", "records", "offset", "size")
_REASONS_SHOWN = 10
_MOST_REASONS = 1000
_DETAIL = re.compile(r"\b[0-9]+\b")


@reaches_urls("dest")
def status(
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A destination, or a sink's state folder.")],
    pending: Annotated[bool, typer.Option("--pending", help="Leave out the files that are done.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each file's progress as of the last commit, and the dead letters. Safe while a job runs."""
    from streamrec.commit._destination import LOG_FOLDER
    from streamrec.storage._blocking import display, exists, join
    from streamrec.storage._urls import checked_location

    cursor = streamrec.sinks.stored_cursor(dest)
    if cursor is None and not exists(join(checked_location(dest), LOG_FOLDER)):
        fail(f"{display(dest)}: no job has written here: it has no {LOG_FOLDER} folder")
    files = sorted(cursor.files.items()) if cursor else []
    states = Counter(line.state for _, line in files)
    records = cursor.records if cursor else 0
    parts = len(streamrec.sinks.committed_parts(dest))
    rows = [
        (name, line.state, line.records, line.offset, line.size)
        for name, line in files
        if not (pending and line.state == "done")
    ]
    reasons = _reasons(dest)
    letters = sum(reason["count"] for reason in reasons)
    if as_json:
        listed = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
        counts = {"records": records, "parts": parts, "dead_letters": letters, "states": states}
        emit_json({**counts, "reasons": reasons, "files": listed})
        return
    if rows:
        emit_table(_COLUMNS, rows)
    if reasons:
        emit()
        shown = (
            [
                each["count"],
                each["kind"],
                f"{each['reason']} (first at {each['path']}, offset {each['offset']})",
            ]
            for each in reasons[:_REASONS_SHOWN]
        )
        emit_table(("dead letters", "kind", "reason"), shown)
        emit()
    by_state = "".join(f", {count:,} {state}" for state, count in sorted(states.items()))
    written = f"; {counted(parts, 'part')} here" if parts else ""
    written += f"; {counted(letters, 'dead letter')}" if letters else ""
    emit(f"{counted(records, 'record')} read{written}; {counted(len(files), 'file')}{by_state}")


def _reasons(dest: str) -> list[dict[str, Any]]:
    """The first dead letter with each reason, and their count. Numbers do not tell reasons apart."""
    from streamrec.commit._commit_log_reader import each_dead_letter
    from streamrec.commit._destination import open_destination

    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for letter in each_dead_letter(open_destination(dest)):
        reason, key = letter.reason, (letter.kind, _DETAIL.sub("0", letter.reason))
        if key not in groups and len(groups) >= _MOST_REASONS:
            reason, key = "other reasons", (letter.kind, "")
        first = {
            "count": 0,
            "kind": letter.kind,
            "reason": reason,
            "path": letter.path,
            "offset": letter.offset,
        }
        groups.setdefault(key, first)["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])
