"""`--proto`: the flags that name a protobuf message, and what `schema` says of its records."""

from __future__ import annotations

import json
from collections import Counter
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._output import WRONG_CALL, counted, describe_error, emit, emit_json, emit_table, fail
from streamrec.cli._progress import reading_progress

_BATCH_SIZE = 64  # A record of this kind is often a megabyte.

ProtoFlag = Annotated[
    str | None,
    typer.Option(
        "--proto", metavar="DESCRIPTOR_SET", help="Decode with this --descriptor_set_out of protoc."
    ),
]
MessageFlag = Annotated[
    str | None, typer.Option("--message", metavar="NAME", help="With --proto: the type of the records.")
]
FieldsFlag = Annotated[
    list[str] | None,
    typer.Option("--fields", metavar="PATHS", help="With --proto: keep only these, as id,tracks/states/x."),
]


def protobuf_from(proto: str | None, message: str | None, fields: list[str] | None) -> Any:
    """The decoder that the three flags name, or None if they are not given."""
    if proto is None:
        if message is not None or fields:
            fail("--message and --fields go only with --proto DESCRIPTOR_SET", WRONG_CALL)
        return None
    paths = [path.strip() for path in ",".join(fields).split(",")] if fields else None
    try:
        return streamrec.Protobuf.from_descriptor_set(proto, message or "", paths)
    except (OSError, ValueError) as error:
        reason = describe_error(error).replace("`fields`", "--fields")
        fail(f"--proto {reason}" + ("" if message else " (--message NAME chooses one)"), WRONG_CALL)


def report_columns(
    sources: list[str], options: dict[str, Any], decoder: streamrec.Protobuf, proto: str, as_json: bool
) -> None:
    """Read the records, and print each column with the number of values that it has."""
    from streamrec.decode._schema import schema_document

    records, found = 0, Counter[str]()
    absent = Counter[str]()
    with (
        reading_progress("Scanning", options["stats"]),
        streamrec.read_batches(sources, decoder, batch_size=_BATCH_SIZE, **options) as batches,
    ):
        for batch in batches:
            records += batch.num_rows
            for name, column in batch.items():
                while isinstance(column, streamrec.Ragged):
                    column = column.values
                present = int(column.valid.sum()) if isinstance(column, streamrec.Masked) else len(column)
                found[name] += present
                absent[name] += len(column) - present
    sampled, described, entry = records == options["limit"], decoder._describe(), decoder._to_json()
    columns = {
        name: {"type": kind, "values": found[name], "missing": absent[name]}
        for name, kind in described["features"].items()
    }
    if as_json:
        observed = {"records": records, "sampled": sampled, "columns": columns}
        emit_json({**schema_document(entry), "observed": observed})
        return
    emit(f"{'The first ' if sampled else ''}{counted(records, 'record')} ({entry['message']})")
    emit()
    emit_table(["column", "type", "values", "missing"], [[name, *c.values()] for name, c in columns.items()])
    emit()
    given = [value for value in (proto, entry["message"], entry["fields"]) if value]
    emit(f"decoder = sr.Protobuf.from_descriptor_set({json.dumps(given, ensure_ascii=False)[1:-1]})")
