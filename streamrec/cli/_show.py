"""`head` and `cat`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._options import (
    FOLLOWING,
    MaxTensorSizeFlag,
    SchemaFlag,
    Sources,
    decoder_from,
    reader_flags,
)
from streamrec.cli._output import WRONG_CALL, emit, emit_json, emit_table, fail, flush
from streamrec.cli._progress import reading_progress
from streamrec.cli._protobuf import FieldsFlag, MessageFlag, ProtoFlag, protobuf_from
from streamrec.cli._resume import Bookmark

_SMALL_TENSOR = 1024
_TYPE_NAMES = {
    "example": "Example",
    "sequence_example": "SequenceExample",
    "event": "Event",
    "tensor": "TensorProto",
    "message": "a message of another type, by field number",
    "bytes": "plain bytes",
}
RawFlag = Annotated[bool, typer.Option("--raw", help="Show each payload as bytes, whatever it holds.")]
ResumeFlag = Annotated[
    str | None, typer.Option(metavar="FILE", help="Keep the position in FILE, and go on from it next time.")
]


@reader_flags(without=(*FOLLOWING, "limit"))
def head(
    sources: Sources,
    options: dict[str, Any],
    records: Annotated[
        int, typer.Option("-n", "--limit", min=0, metavar="N", help="How many records to show.")
    ] = 10,
    schema: SchemaFlag = None,
    proto: ProtoFlag = None,
    message: MessageFlag = None,
    fields: FieldsFlag = None,
    max_tensor_size: MaxTensorSizeFlag = None,
    raw: RawFlag = False,
    resume: ResumeFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print whole values, as JSON lines.")] = False,
) -> None:
    """Show the first records, whatever they hold."""
    decoder = decoder_from(schema, max_tensor_size, protobuf_from(proto, message, fields))
    _show(sources, {**options, "limit": records}, decoder, bool(schema or proto), raw, as_json, resume)


@reader_flags(without=())
def cat(
    sources: Sources,
    options: dict[str, Any],
    schema: SchemaFlag = None,
    proto: ProtoFlag = None,
    message: MessageFlag = None,
    fields: FieldsFlag = None,
    max_tensor_size: MaxTensorSizeFlag = None,
    raw: RawFlag = False,
    resume: ResumeFlag = None,
    as_json: Annotated[
        bool, typer.Option("--json/--table", help="JSON lines, or tables with long values shortened.")
    ] = True,
) -> None:
    """Print every record, as JSON lines."""
    decoder = decoder_from(schema, max_tensor_size, protobuf_from(proto, message, fields))
    bar = contextlib.nullcontext() if sys.stdout.isatty() else reading_progress("Reading", options["stats"])
    with bar:
        _show(sources, options, decoder, bool(schema or proto), raw, as_json, resume)


def _show(
    sources: list[str],
    options: dict[str, Any],
    decoder: Any,
    as_columns: bool,
    raw: bool,
    as_json: bool,
    resume: str | None,
) -> None:
    if as_columns and raw:
        fail("--raw cannot go together with --schema or --proto", WRONG_CALL)
    bookmark = None if resume is None else Bookmark(resume)
    if bookmark:
        options |= bookmark.options(options.get("limit"))
    stream: streamrec.RecordStream | streamrec.BatchStream
    if not as_columns:
        stream = streamrec.read_records(sources, **options)
    else:
        stream = streamrec.read_batches(sources, decoder, batch_size=64, provenance=True, **options)
    with stream, bookmark.kept(stream) if bookmark else contextlib.nullcontext(stream) as read:
        items: Iterator[Any] = _flushing(read) if options.get("follow") else read
        if not as_columns:
            _print_payloads(items, raw, as_json)
        else:
            _print_rows(items, as_json)


def _flushing(items: Iterator[Any]) -> Iterator[Any]:
    """When following, what is printed must not wait in a buffer for the next record."""
    for item in items:
        yield item
        flush()


def _print_payloads(records: Iterator[streamrec.Record], raw: bool, as_json: bool) -> None:
    from streamrec.cli._render import payload_json, payload_rows
    from streamrec.decode._identify import PayloadType, identify

    for number, record in enumerate(records):
        kind: PayloadType
        try:
            kind, content = ("bytes", record.data) if raw else identify(record.data)
        except streamrec.LimitError as error:
            error.path, error.offset = record.path, record.offset
            raise
        if as_json:
            place = {"path": record.path, "offset": record.offset, "type": kind}
            emit_json(place | payload_json(kind, content), indent=None)
        else:
            title = f"{record.path}, offset {record.offset}: {_TYPE_NAMES[kind]}"
            _table(number, title, list(payload_rows(kind, content)))


def _print_rows(batches: Iterator[streamrec.Batch], as_json: bool) -> None:
    from streamrec.cli._render import brief
    from streamrec.decode._columns import describe_column

    number = 0
    for batch in batches:
        columns = {name: _rows(column) for name, column in batch.items()}
        places = zip(columns.pop("_path"), columns.pop("_offset"), strict=True)
        for row, (path, offset) in enumerate(places):
            values = {name: column[row] for name, column in columns.items()}
            if as_json:
                emit_json({"path": path, "offset": offset, "features": values}, indent=None)
            else:
                rows = [(name, describe_column(batch[name]), brief(v)) for name, v in values.items()]
                _table(number, f"{path}, offset {offset}", rows)
            number += 1


def _rows(column: Any) -> list[Any]:
    """Tensors stay arrays. A few stored bytes can describe one whose nested lists would fill the memory."""
    import numpy as np

    holds_tensors = isinstance(column, streamrec.Arrays) or (
        isinstance(column, np.ndarray) and column.ndim > 1
    )
    if not holds_tensors:
        return list(column.tolist())
    return [row.tolist() if row.size and row.size * row.ndim <= _SMALL_TENSOR else row for row in column]


def _table(number: int, title: str, rows: list[tuple[str, str, str]]) -> None:
    if number:
        emit()
    emit(title)
    emit_table(None, [("", name if len(name) < 80 else f"{name[:76]}...", *rest) for name, *rest in rows])
