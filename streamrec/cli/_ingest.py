"""`ingest`."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import enum
import signal
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._options import (
    MaxTensorSizeFlag,
    SchemaFlag,
    Sources,
    decoder_from,
    reaches_urls,
    reader_flags,
    size_option,
)
from streamrec.cli._output import (
    JsonFlag,
    counted,
    emit,
    emit_json,
    fail,
    human_size,
    note,
    warn_if_misnamed,
)
from streamrec.cli._progress import reading_progress
from streamrec.cli._protobuf import FieldsFlag, MessageFlag, ProtoFlag, protobuf_from
from streamrec.cli._tfds import SplitFlag, for_dataset, tfds_source

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_job(*arguments: Any, **options: Any) -> bool:
    """Run `ingest` until it ends or a signal stops it, and say whether one did."""

    async def run() -> bool:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal() -> None:
            for number in _STOP_SIGNALS:  # A second signal ends us at once, which loses nothing either.
                signal.signal(number, signal.SIG_DFL)
            stop.set()

        # The loop's handlers wake it. A plain one can go unnoticed for as long as the loop is idle.
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, on_signal)
        await streamrec.ingest(*arguments, stop=stop, **options)
        return stop.is_set()

    return asyncio.run(run())


def _continues_files(*destinations: str) -> bool:
    """Whether a job that read plain files has committed there. It goes on with its own columns and cursor."""
    for destination in destinations:
        # The job itself reports a log that cannot be read, and finds its own among those of a shared table.
        with contextlib.suppress(streamrec.SinkError):
            if cursor := streamrec.sinks.stored_cursor(destination):
                return bool(cursor.files)
    return False


class Format(enum.StrEnum):
    safetensors = "safetensors"
    parquet = "parquet"
    tfrecord = "tfrecord"
    delta = "delta"


@reader_flags(without=(), scopes=("read", "batch", "ingest"))
@reaches_urls("to", flag="--to-storage-option")
@reaches_urls("start_from", flag="--start-from-storage-option")
def ingest(
    sources: Sources,
    options: dict[str, Any],
    to: Annotated[str, typer.Option(metavar="DEST", help="The folder or bucket URL that gets the parts.")],
    part_format: Annotated[Format, typer.Option("--format", help="The parts' format.")] = Format.safetensors,
    split: SplitFlag = None,
    schema: SchemaFlag = None,
    proto: ProtoFlag = None,
    message: MessageFlag = None,
    fields: FieldsFlag = None,
    max_tensor_size: MaxTensorSizeFlag = None,
    start_from: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OLD_DEST",
            help="Begin where the job into OLD_DEST stopped. To reshard, repeat it for each old shard.",
        ),
    ] = None,
    part_size: Annotated[int | None, size_option("Begin a new part at this size.")] = None,
    to_compression: Annotated[
        str | None, typer.Option(metavar="CODEC", help="The codec of Parquet or TFRecord parts, or none.")
    ] = None,
    partition_by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help="Parquet and Delta: make Hive folders of these columns, as day,hour."
        ),
    ] = None,
    max_open_partitions: Annotated[
        int | None, typer.Option(metavar="N", help="The most parts that are written at a time. Default: 64.")
    ] = None,
    writer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Delta: tells this job from others that share the table."),
    ] = None,
    compact: Annotated[
        bool | None, typer.Option("--compact/--no-compact", help="Delta: merge small files. On by default.")
    ] = None,
    lock: Annotated[
        str | None,
        typer.Option(
            metavar="auto|lease|unfenced",
            help="lease: for mounts whose locks do not work. unfenced: for stores without If-None-Match.",
        ),
    ] = None,
    lease_timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Take over from a writer that is silent this long."),
    ] = None,
    spool_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where a part is built before it is published.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write every record to DEST exactly once. Run again, it goes on where it stopped.

    SIGTERM or Ctrl-C commits what has been written and exits.
    """
    from streamrec.sinks._by_name import built_in_sink

    sink = built_in_sink(
        part_format,
        to,
        to_compression,
        part_size=part_size,
        partition_by=",".join(partition_by).split(",") if partition_by else None,
        max_open_partitions=max_open_partitions,
        writer=writer,
        compact=compact,
        lock=lock,
        lease_timeout=lease_timeout,
        spool_dir=spool_dir,
    )
    warn_if_misnamed(to, part_format, "it is a folder of parts, and --format chooses theirs")
    stats = options["stats"]
    decoder = decoder_from(schema, max_tensor_size, protobuf_from(proto, message, fields))
    source: list[str] | streamrec.Dataset = sources
    tfds = tfds_source(sources, split, options, proto)
    if tfds and (split is not None or not _continues_files(to, *start_from or ())):
        default = streamrec.Payloads() if part_format is Format.tfrecord else None
        source = tfds.with_one_split().dataset(decoder or default)
        decoder, options = None, for_dataset(options)
    if options.get("on_error") == "dead_letter":
        del options["on_skip"]  # Each commit logs its letters in one line.
    with reading_progress("Ingesting", stats):
        try:
            stopped = run_job(source, sink, decoder, start_from=start_from or None, **options)
        except streamrec.DecodeError as error:
            if schema or proto or error.feature is not None:
                raise
            hint = "--schema, with the output of `streamrec schema --json`, or --proto"
            fail(f"{error} (on the command line: {hint})")
    if stopped and not options.get("follow"):
        note("stopped early, after a commit: run the same command to go on")
    if as_json:
        emit_json({**dataclasses.asdict(stats), "stopped": stopped})
        return
    skips = f", {counted(stats.skips, 'skip')}" if stats.skips else ""
    if stats.dead_letters:
        skips = f", {counted(stats.dead_letters, 'dead letter')}"
    amount = f"{counted(stats.records, 'new record')} ({human_size(stats.bytes)}{skips})"
    emit(f"{amount} ingested in {stats.seconds:.1f} s, {counted(stats.commits, 'commit')}")
