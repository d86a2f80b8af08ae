"""`ingest`."""

from __future__ import annotations

import dataclasses
import enum
import signal
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._options import SchemaFlag, Sources, decoder_from, reader_flags, size_option
from streamrec.cli._output import WRONG_CALL, JsonFlag, counted, emit, emit_json, fail, human_size, note
from streamrec.cli._progress import reading_progress

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Format(enum.StrEnum):
    safetensors = "safetensors"
    parquet = "parquet"
    tfrecord = "tfrecord"


@reader_flags(without=())
def ingest(
    sources: Sources,
    options: dict[str, Any],
    to: Annotated[str, typer.Option(metavar="DEST", help="The folder or bucket URL that gets the parts.")],
    part_format: Annotated[Format, typer.Option("--format", help="The parts' format.")] = Format.safetensors,
    schema: SchemaFlag = None,
    commit_interval: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Commit at least this often.")
    ] = None,
    start_from: Annotated[
        str | None, typer.Option(metavar="OLD_DEST", help="Begin where the job into OLD_DEST stopped.")
    ] = None,
    part_size: Annotated[int | None, size_option("Begin a new part at this size.")] = None,
    to_compression: Annotated[
        str | None, typer.Option(metavar="CODEC", help="The codec of Parquet or TFRecord parts, or none.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="Records in one write.")] = None,
    provenance: Annotated[
        bool, typer.Option("--provenance", help="Add the columns _path and _offset.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write every record to DEST exactly once. Run again, it goes on where it stopped.

    SIGTERM or Ctrl-C commits what has been written and exits.
    """
    import asyncio

    sink_options: dict[str, Any] = {} if part_size is None else {"part_size": part_size}
    if to_compression is not None:
        if part_format is Format.safetensors:
            fail("safetensors parts are never compressed: leave out --to-compression", WRONG_CALL)
        sink_options["compression"] = None if to_compression == "none" else to_compression
    sinks = {Format.safetensors: "Safetensors", Format.parquet: "Parquet", Format.tfrecord: "TFRecord"}
    sink = getattr(streamrec.sinks, sinks[part_format])(to, **sink_options)
    given = {"commit_interval": commit_interval, "start_from": start_from, "batch_size": batch_size}
    options |= {name: value for name, value in given.items() if value is not None}
    stats, decoder = options["stats"], decoder_from(schema)

    async def run() -> bool:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(number: int, frame: object) -> None:
            for other in _STOP_SIGNALS:  # A second signal ends us at once, which loses nothing either.
                signal.signal(other, signal.SIG_DFL)
            loop.call_soon_threadsafe(stop.set)

        previous = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
        try:
            await streamrec.ingest(sources, sink, decoder, stop=stop, provenance=provenance, **options)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        return stop.is_set()

    with reading_progress("Ingesting", stats):
        stopped = asyncio.run(run())
    if stopped and not options.get("follow"):
        note("stopped early, after a commit: run the same command to go on")
    if as_json:
        emit_json({**dataclasses.asdict(stats), "stopped": stopped})
        return
    skips = f", {counted(stats.skips, 'skip')}" if stats.skips else ""
    amount = f"{counted(stats.records, 'new record')} ({human_size(stats.bytes)}{skips})"
    emit(f"{amount} ingested in {stats.seconds:.1f} s, {counted(stats.commits, 'commit')}")
