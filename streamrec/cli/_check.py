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
from streamrec.cli._tfds import SplitFlag, TfdsSource, for_dataset, tfds_source


@reader_flags()
def count(
    sources: Sources, options: dict[str, Any], split: SplitFlag = None, as_json: JsonFlag = False
) -> None:
    """Print the number of records. Indexes and TFDS's metadata are used where they exist."""
    stats, tfds = options["stats"], tfds_source(sources, split, options)
    with reading_progress("Counting", stats):
        if tfds:
            total = _count_tfds(tfds.with_one_split(), for_dataset(options))
        else:
            total = streamrec.count_records(sources, **options)
    if as_json:
        emit_json({"records": total, "skips": stats.skips}, indent=None)
    else:
        emit(str(total))


def _count_tfds(tfds: TfdsSource, options: dict[str, Any]) -> int:
    from streamrec.tfds._load import stated_count

    has_flags = options.keys() - {"stats", "on_skip"}
    stated = None if has_flags else stated_count(tfds.location, tfds.expression)
    return streamrec.count_records(tfds.dataset(), **options) if stated is None else stated


@reader_flags(without=(*FOLLOWING, "verify"))
def verify(
    sources: Sources, options: dict[str, Any], split: SplitFlag = None, as_json: JsonFlag = False
) -> None:
    """Check every CRC, and list each damaged range. Exits with 1 if there is any.

    It goes on past damage, unless --on-error says otherwise.
    """
    stats = options["stats"]
    damage: list[streamrec.Skip] = []
    stopped_by: streamrec.Error | OSError | None = None
    options = {"on_error": "skip", **options, "on_skip": damage.append}
    if tfds := tfds_source(sources, split, options):
        stream = streamrec.read_batches(tfds.dataset(_no_columns), **for_dataset(options))
    else:
        stream = streamrec.read_batches(sources, _no_columns, **options)
    with reading_progress("Verifying", stats), stream as read:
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


def _no_columns(payloads: streamrec.Bytes) -> dict[str, Any]:
    """Decoding to no columns keeps the work per bundle, with no object for a record."""
    return {}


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
