"""`status`."""

from __future__ import annotations

from collections import Counter
from typing import Annotated

import typer

import streamrec
from streamrec.cli._options import reaches_urls
from streamrec.cli._output import JsonFlag, counted, emit, emit_json, emit_table, fail

_COLUMNS = ("file", "state", "records", "offset", "size")


@reaches_urls("dest")
def status(
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A destination, or a sink's state folder.")],
    pending: Annotated[bool, typer.Option("--pending", help="Leave out the files that are done.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each file's progress as of the last commit. Safe while a job writes to DEST."""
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
    if as_json:
        listed = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
        emit_json({"records": records, "parts": parts, "states": states, "files": listed})
        return
    if rows:
        emit_table(_COLUMNS, rows)
    by_state = "".join(f", {count:,} {state}" for state, count in sorted(states.items()))
    written = f"; {counted(parts, 'part')} here" if parts else ""
    emit(f"{counted(records, 'record')} read{written}; {counted(len(files), 'file')}{by_state}")
