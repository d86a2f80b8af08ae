"""`count` and `verify`."""

from __future__ import annotations

from typing import Any

import streamrec
from streamrec.cli._options import FOLLOWING, Sources, reader_flags
from streamrec.cli._output import (
    JsonFlag,
    counted,
    describe_error,
    emit,
    emit_json,
    human_size,
    note,
    verdict,
)
from streamrec.cli._progress import reading_progress


@reader_flags()
def count(sources: Sources, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Print the number of records. Indexes are used where they exist."""
    stats = options["stats"]
    with reading_progress("Counting", stats):
        total = streamrec.count_records(sources, **options)
    if as_json:
        emit_json({"records": total, "skips": stats.skips}, indent=None)
    else:
        emit(str(total))


@reader_flags(without=(*FOLLOWING, "verify"))
def verify(sources: Sources, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Check every CRC, and list each damaged range. Exits with 1 if there is any.

    It goes on past damage, unless --on-error says otherwise.
    """
    stats = options["stats"]
    damage: list[streamrec.Skip] = []
    stopped_by: streamrec.Error | OSError | None = None
    options = {"on_error": "skip", **options, "on_skip": damage.append}
    # Decoding to no columns keeps the work per bundle, with no object for a record.
    with (
        reading_progress("Verifying", stats),
        streamrec.read_batches(sources, lambda _: {}, **options) as read,
    ):
        try:
            for _ in read:
                pass
        except (streamrec.Error, OSError) as error:
            stopped_by = error
    intact = not damage and stopped_by is None
    if stopped_by is not None:
        note(f"error: {describe_error(stopped_by)}")
    with verdict(intact):
        if as_json:
            emit_json(
                {
                    "ok": intact,
                    "files": stats.files,
                    "records": stats.records,
                    "bytes": stats.bytes,
                    "damage": [_damage_json(skip) for skip in damage],
                    "error": stopped_by and describe_error(stopped_by),
                }
            )
        else:
            for skip in damage:
                emit(str(skip))
            read_so_far = f"{counted(stats.records, 'good record')} ({human_size(stats.bytes)})"
            outcome = "ok" if intact else counted(len(damage), "damaged range") if damage else "not finished"
            emit(f"{outcome}: {read_so_far} in {counted(stats.files, 'file')}")


def _damage_json(skip: streamrec.Skip) -> dict[str, Any]:
    kinds = {streamrec.TruncatedError: "truncated", streamrec.LimitError: "limit"}
    return {
        "path": skip.path,
        "offset": skip.start,
        "end": skip.end,
        "record": skip.error.index,
        "kind": kinds.get(type(skip.error), "corrupt"),
        "reason": skip.reason,
    }
