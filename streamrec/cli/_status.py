"""`status`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Annotated

import typer

import streamrec
from streamrec.cli._options import reaches_urls, storage_flag, storage_options_of
from streamrec.cli._output import JsonFlag, counted, emit, emit_json, emit_table, fail, note
from streamrec.sinks import FileStatus, Status

_REASONS_SHOWN = 10
_SourceOptionsFlag = storage_flag("--source-storage-option", "the job's source")


@reaches_urls("dest")
def status(
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A destination, or a sink's state folder.")],
    pending: Annotated[bool, typer.Option("--pending", help="Leave out the files that are done.")] = False,
    check_source: Annotated[
        bool, typer.Option(help="List the job's source, to show what has come since the last commit.")
    ] = True,
    source_options: _SourceOptionsFlag = None,  # type: ignore[valid-type]
    as_json: JsonFlag = False,
) -> None:
    """Show how much of each source file is committed, and the dead letters. Safe while a job runs."""
    found = streamrec.sinks.status(
        dest, check_source=check_source, source_storage_options=storage_options_of(source_options)
    )
    shown = [file for file in found.files if not (pending and file.state == "done")]
    (_emit_json if as_json else _emit_text)(found, shown)
    if found.other_logs:
        note(f"the table's other writers have their own files, in {', '.join(found.other_logs)}")
    if found.source_problem:
        message = (
            f"this is only the last commit, without the files that have come since: {found.source_problem}"
        )
        if pending:  # An empty list would say that everything is safe to delete.
            fail(f"{message}. To accept that, pass --no-check-source")
        note(f"warning: {message}")


def _letters(found: Status) -> int:
    return sum(reason.count for reason in found.reasons)


def _states(found: Status) -> Counter[str]:
    return Counter(file.state for file in found.files)


def _emit_json(found: Status, shown: list[FileStatus]) -> None:
    emit_json(
        {
            "records": found.records,
            "parts": found.parts,
            "dead_letters": _letters(found),
            "states": _states(found),
            "source_problem": found.source_problem,
            "reasons": list(map(dataclasses.asdict, found.reasons)),
            "files": [file._asdict() for file in shown],
        }
    )


def _emit_text(found: Status, shown: list[FileStatus]) -> None:
    if shown:
        emit_table(FileStatus._fields, shown)
    if found.reasons:
        emit()
        rows = (
            [each.count, each.kind, f"{each.reason} (first at {each.path}, offset {each.offset})"]
            for each in found.reasons[:_REASONS_SHOWN]
        )
        emit_table(("dead letters", "kind", "reason"), rows)
        emit()
    by_state = "".join(f", {count:,} {state}" for state, count in sorted(_states(found).items()))
    written = f"; {counted(found.parts, 'part')} here" if found.parts else ""
    written += f"; {counted(_letters(found), 'dead letter')}" if found.reasons else ""
    emit(f"{counted(found.records, 'record')} read{written}; {counted(len(found.files), 'file')}{by_state}")
