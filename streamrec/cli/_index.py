"""`index`."""

from __future__ import annotations

import enum
import re
from typing import Annotated, Any

import typer

import streamrec
from streamrec._options import Options
from streamrec.cli._options import FLAG_NAMES, Sources, reader_flags
from streamrec.cli._output import (
    WRONG_CALL,
    JsonFlag,
    describe_error,
    emit_json,
    emit_table,
    fail,
    note,
    verdict,
)
from streamrec.cli._progress import progress_bar

_USED_FLAGS = (
    "compression",
    "max_record_size",
    "include",
    "exclude",
    "allow_missing_shards",
    "storage_options",
)


class IndexFormat(enum.StrEnum):
    streamrec = "streamrec"
    dali = "dali"


@reader_flags(without=tuple(name for name in FLAG_NAMES if name not in _USED_FLAGS))
def index(
    sources: Sources,
    options: dict[str, Any],
    index_format: Annotated[
        IndexFormat, typer.Option("--format", help="The hidden .FILE.srindex, or DALI's FILE.idx.")
    ] = IndexFormat.streamrec,
    to: Annotated[str | None, typer.Option(metavar="FILE", help="Write the index of one file here.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check each file, and write its offset index beside it.

    A file that fails is reported, and the others are still indexed.
    """
    from streamrec.records._codecs import normalize_compression
    from streamrec.storage._urls import checked_location

    entries = Options(**options).make_source(sources).list_blocking()
    for entry in entries:
        if entry.location is None:
            fail(f"{entry.path} is a pipe: only a file can have an index", WRONG_CALL)
    if to is not None:
        to = checked_location(to, options.get("storage_options"))
    if to is not None and len(entries) > 1:
        fail(f"--to names one index, and the source has {len(entries)} files", WRONG_CALL)
    if to is not None and _holds_other_data(to):
        fail(f"{to} exists and is not an index, so it is never overwritten: choose another name", WRONG_CALL)
    settings = {name: options[name] for name in ("compression", "max_record_size") if name in options}
    normalize_compression(settings.get("compression", "auto"))  # A wrong call, not a failure of each file.
    results: list[dict[str, Any]] = []
    total, finished, current = sum(entry.size or 0 for entry in entries), 0, 0

    def advance(position: int) -> None:
        nonlocal current
        current = position

    with progress_bar(
        "Indexing", lambda: (finished + current, total, f"{len(results)}/{len(entries)} files")
    ):
        for entry in entries:
            try:
                records = streamrec.write_index(
                    str(entry.location), to, format=index_format.value, on_progress=advance, **settings
                )
                results.append({"path": entry.path, "records": records})
            except (streamrec.Error, OSError, ValueError) as error:
                results.append({"path": entry.path, "error": describe_error(error)})
                note(f"error: {describe_error(error)}")
            finished, current = finished + (entry.size or 0), 0
    indexed = [(result["records"], result["path"]) for result in results if "records" in result]
    with verdict(len(indexed) == len(results)):
        if as_json:
            emit_json({"files": results})
        elif indexed:
            emit_table(["records", "file"], indexed)


def _holds_other_data(path: str) -> bool:
    from streamrec.records._index import MAGIC
    from streamrec.storage._blocking import is_file, open_random

    if not is_file(path):
        return False
    with open_random(path) as file:
        start = file.read_at(0, 256)
    return not (start.startswith(MAGIC) or re.fullmatch(rb"[0-9\s]*", start))
