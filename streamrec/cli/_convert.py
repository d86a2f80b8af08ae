"""`convert`."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

import streamrec
from streamrec.cli._options import Sources, reaches_urls, reader_flags, size_option
from streamrec.cli._output import (
    WRONG_CALL,
    JsonFlag,
    counted,
    emit,
    emit_json,
    fail,
    note,
    warn_if_misnamed,
    writing_stdout,
)
from streamrec.cli._writing import Targets, unwinding_on_sigterm
from streamrec.shards._names import MAX_SHARDS, Cuts, Target
from streamrec.storage._replace import is_stream
from streamrec.storage._urls import display, join

if TYPE_CHECKING:
    from streamrec.cli._convert_input import ConvertInput
    from streamrec.shards._staging import Staging


def _repeated(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"With Parquet: {help_text} May be repeated.")


@reader_flags()
@reaches_urls("to", flag="--to-storage-option")
def convert(
    sources: Sources,
    options: dict[str, Any],
    to: Annotated[
        str, typer.Option(metavar="FILE", help="The output: a file or URL, name@N, or - for stdout.")
    ],
    to_compression: Annotated[
        str | None,
        typer.Option(metavar="CODEC", help="none, gzip, zlib or zstd. By default FILE's suffix decides."),
    ] = None,
    level: Annotated[int | None, typer.Option(metavar="N", help="The codec's compression level.")] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, max=MAX_SHARDS, metavar="N", help="Split evenly into N files.")
    ] = None,
    records_per_file: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Split into files of N records.")
    ] = None,
    file_size: Annotated[
        int | None, size_option("Split into files of this size, before compression.")
    ] = None,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="Put all records in a uniformly random order.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Chooses the shuffled order. Default: 0.")
    ] = None,
    spool_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="For temporary files. By default, beside the output.")
    ] = None,
    columns: Annotated[list[str] | None, _repeated("--column", "NAME", "write only these columns.")] = None,
    casts: Annotated[
        list[str] | None, _repeated("--cast", "NAME=TYPE", "convert a column, as in price=float32.")
    ] = None,
    feature_lists: Annotated[
        list[str] | None, _repeated("--feature-list", "NAME", "store a column as a SequenceExample's steps.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that exist, but never inputs.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Join, split, shuffle, recompress or (with --on-error skip) repair record files, or convert Parquet.

    Payloads are copied as they are, and each row of Parquet becomes a tf.Example. Split files are named
    FILE-00000-of-0000N, with FILE's suffixes last. No output appears unless all of it is whole.
    """
    from streamrec.cli._convert_input import ConvertInput, TableFlags
    from streamrec.shards._staging import staging_for
    from streamrec.shards._write import write_drafts

    if seed is not None and not shuffle:
        fail("--seed needs --shuffle", WRONG_CALL)
    target = Target.parse(to, Cuts(shards, records_per_file, file_size))
    codec = to_compression or target.codec
    if "compression" in options and to_compression is None:
        note(f"note: --compression is the input's codec. The output's is {codec}; --to-compression sets it")
    warn_if_misnamed(display(to), "tfrecord", "`ingest --format` writes other formats, and `cat` JSON lines")
    staging = staging_for(target, codec, level, spool_dir)
    table = TableFlags(columns or [], casts or [], feature_lists or [])
    source = ConvertInput(sources, options, table, (seed or 0) if shuffle else None)
    targets = Targets([entry.location or 0 for entry in source.entries], force)

    if to == "-" or (is_stream(to) and not os.path.isdir(to) and not os.path.isfile(to)):
        if target.is_numbered or as_json:
            fail("output to a pipe cannot be split, or go with --json", WRONG_CALL)
        _write_pipe(source, to, targets, codec, level, spool_dir)
        return
    if target.cuts.shards or not target.is_numbered:
        _check(staging, target.cuts.shards or 1, targets, force)
    with unwinding_on_sigterm(), staging:
        with source.records(staging.spool_dir, counts=(target.cuts.shards or 1) > 1) as (chunks, total):
            counts = write_drafts(chunks, staging, total, options.get("workers"))
        others = _check(staging, len(counts), targets, force)
        staging.publish(list(counts))
    if others:
        note(f"warning: {others} left in place")
    _report(target, list(counts.values()), options["stats"].skips, codec, as_json)


def _check(staging: Staging, count: int, targets: Targets, force: bool) -> str | None:
    """Refuse what stands in the way of `count` files. Describe those that a glob over them would read too."""
    names_there = set(staging.names())
    for location in staging.target.locations(count):
        targets.check(location, names_there)
    if not (found := staging.other_shards(count)):
        return None
    example = display(join(staging.target.folder, found[0]))
    others = f"{counted(len(found), 'file')} of another split, such as {example},"
    if not force:
        fail(f"{others} would be read with the new ones: remove them, or --force goes on", WRONG_CALL)
    return others


def _report(target: Target, counts: list[int], skips: int, codec: str, as_json: bool) -> None:
    paths = [display(location) for location in target.locations(len(counts))]
    if as_json:
        files = [{"path": path, "records": count} for path, count in zip(paths, counts, strict=True)]
        emit_json({"records": sum(counts), "skips": skips, "compression": codec, "files": files})
    else:
        where = paths[0] if len(paths) == 1 else f"{paths[0]} ... {os.path.basename(paths[-1])}"
        skipped = f" ({counted(skips, 'skip')})" if skips else ""
        emit(f"{counted(sum(counts), 'record')} written to {where}{skipped}")
    if codec.lower() == "zstd":
        note("note: TensorFlow cannot read zstd")


def _write_pipe(
    source: ConvertInput, to: str, targets: Targets, codec: str, level: int | None, spool_dir: str | None
) -> None:
    with contextlib.ExitStack() as stack:
        file = sys.stdout.buffer if to == "-" else stack.enter_context(open(to, "wb"))
        if file.isatty():
            fail("records are binary, and the output is a terminal: redirect it", WRONG_CALL)
        targets.check_descriptor(file.fileno())
        stack.enter_context(unwinding_on_sigterm())
        # After any failure, the writer ends the output in a way that no reader takes for whole.
        writer = stack.enter_context(streamrec.RecordWriter(file, codec, level=level))
        chunks, _ = stack.enter_context(source.records(spool_dir, counts=False))
        for chunk in chunks:
            writing_stdout(writer.write_many, chunk)
        writing_stdout(writer.close)
