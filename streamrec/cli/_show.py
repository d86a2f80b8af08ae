"""`head` and `cat`."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple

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
from streamrec.cli._tfds import SplitFlag, TfdsSource, for_dataset, tfds_source, with_label_names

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
    split: SplitFlag = None,
    schema: SchemaFlag = None,
    proto: ProtoFlag = None,
    message: MessageFlag = None,
    fields: FieldsFlag = None,
    max_tensor_size: MaxTensorSizeFlag = None,
    raw: RawFlag = False,
    resume: ResumeFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print whole values, as JSON lines.")] = False,
    html: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Write a page that also shows the images.")
    ] = None,
) -> None:
    """Show the first records, whatever they hold."""
    decoder = decoder_from(schema, max_tensor_size, protobuf_from(proto, message, fields))
    # A saved position stays valid only if the folder is read in the same way, so there the flag decides.
    tfds = None if resume and split is None else tfds_source(sources, split, options, proto)
    options = {**options, "limit": records}
    _show(tfds or sources, options, decoder, bool(schema or proto), raw, as_json, resume, html)


@reader_flags(without=())
def cat(
    sources: Sources,
    options: dict[str, Any],
    split: SplitFlag = None,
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
    tfds = None if split is None else tfds_source(sources, split, options, proto)
    bar = contextlib.nullcontext() if sys.stdout.isatty() else reading_progress("Reading", options["stats"])
    with bar:
        _show(tfds or sources, options, decoder, bool(schema or proto), raw, as_json, resume)


def _show(
    sources: list[str] | TfdsSource,
    options: dict[str, Any],
    decoder: Any,
    as_columns: bool,
    raw: bool,
    as_json: bool,
    resume: str | None,
    page: str | None = None,
) -> None:
    if page is not None and (as_json or resume):
        fail("--html cannot go together with --json or --resume", WRONG_CALL)
    if as_columns and raw:
        fail("--raw cannot go together with --schema or --proto", WRONG_CALL)
    bookmark = None if resume is None else Bookmark(resume)
    if bookmark:
        options |= bookmark.options(options.get("limit"))
    stream: streamrec.RecordStream | streamrec.BatchStream
    source: object = sources
    labels, batch_size = {}, _batch_size(decoder)
    if isinstance(sources, TfdsSource):
        info = sources.info()
        labels, batch_size = info.labels, _batch_size(decoder or info.features)
        source, decoder, options, as_columns = sources.dataset(decoder), None, for_dataset(options), not raw
    if not as_columns:
        stream = streamrec.read_records(source, **options)
    else:
        stream = streamrec.read_batches(source, decoder, batch_size=batch_size, provenance=True, **options)
    with stream, bookmark.kept(stream) if bookmark else contextlib.nullcontext(stream) as read:
        items: Iterator[Any] = _flushing(read) if options.get("follow") else read
        shown = _decoded_rows(items, labels, page is not None) if as_columns else _payloads(items, raw)
        if page is not None:
            from streamrec.cli._html import write_page

            write_page(page, ((record.title, list(record.rows()), record.values()) for record in shown))
        elif as_json:
            for record in shown:
                emit_json(record.json(), indent=None)
        else:
            for number, record in enumerate(shown):
                _table(number, record)


def _batch_size(decoder: Any) -> int:
    """The pixels of one record may be those of a whole video."""
    specs = decoder.values() if isinstance(decoder, dict) else ()
    return 1 if any(isinstance(spec.item or spec, streamrec.Image) for spec in specs) else 64


def _flushing(items: Iterator[Any]) -> Iterator[Any]:
    """When following, what is printed must not wait in a buffer for the next record."""
    for item in items:
        yield item
        flush()


class _Shown(NamedTuple):
    """One record. Its forms are made only when they are asked for."""

    title: str
    rows: Callable[[], Iterable[tuple[str, str, str]]]  # Each has a name, a type and the values in short.
    values: Callable[[], dict[str, Any]]  # Whole, by the names of the rows.
    json: Callable[[], dict[str, Any]]


def _payloads(records: Iterator[streamrec.Record], raw: bool) -> Iterator[_Shown]:
    from streamrec.cli._render import payload_json, payload_rows, payload_values
    from streamrec.decode._identify import PayloadType, identify

    def shown(record: streamrec.Record) -> _Shown:
        kind: PayloadType
        try:
            kind, content = ("bytes", record.data) if raw else identify(record.data)
        except streamrec.LimitError as error:
            error.path, error.offset = record.path, record.offset
            raise
        return _Shown(
            f"{record.path}, offset {record.offset}: {_TYPE_NAMES[kind]}",
            lambda: payload_rows(kind, content),
            lambda: payload_values(kind, content),
            lambda: {
                "path": record.path,
                "offset": record.offset,
                "type": kind,
                **payload_json(kind, content),
            },
        )

    return map(shown, records)


def _decoded_rows(
    batches: Iterator[streamrec.Batch], labels: dict[str, list[str]], for_page: bool
) -> Iterator[_Shown]:
    from streamrec.cli._render import brief
    from streamrec.decode._columns import describe_column

    def shown(batch: streamrec.Batch, values: dict[str, Any]) -> _Shown:
        path, offset = values.pop("_path"), values.pop("_offset")
        return _Shown(
            f"{path}, offset {offset}",
            lambda: [
                (name, describe_column(batch[name]), brief(with_label_names(value, labels.get(name))))
                for name, value in values.items()
            ],
            lambda: values,
            lambda: {"path": path, "offset": offset, "features": values},
        )

    for batch in batches:
        columns = {name: _rows(column, for_page) for name, column in batch.items()}
        for row in range(batch.num_rows):
            yield shown(batch, {name: column[row] for name, column in columns.items()})


def _rows(column: Any, for_page: bool) -> list[Any]:
    """Tensors stay arrays. A few stored bytes can describe one whose nested lists would fill the memory."""
    import numpy as np

    from streamrec.decode._columns import leaf_of

    leaf, is_ragged = leaf_of(column), isinstance(column, streamrec.Ragged)
    holds_tensors = isinstance(leaf, streamrec.Arrays) or (
        isinstance(leaf, np.ndarray) and leaf.ndim > 1 + is_ragged
    )
    if not holds_tensors or isinstance(column, streamrec.Masked):
        return list(column.tolist())
    if is_ragged:
        items = _rows(column.values, for_page)
        return [items[start:stop] for start, stop in itertools.pairwise(column.row_splits.tolist())]
    is_listed = [0 < row.size * max(row.ndim, 1) <= _SMALL_TENSOR and not for_page for row in column]
    return [row.tolist() if listed else row for row, listed in zip(column, is_listed, strict=True)]


def _table(number: int, record: _Shown) -> None:
    rows = [("", name if len(name) < 80 else f"{name[:76]}...", *rest) for name, *rest in record.rows()]
    if number:
        emit()
    emit(record.title)
    emit_table(None, rows)
