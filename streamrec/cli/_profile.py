"""`profile`: read for a few seconds, and say which stage is the limit."""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Annotated, Any

import typer

import streamrec
from streamrec._threads import usable_cores
from streamrec.cli._options import FOLLOWING, SchemaFlag, Sources, decoder_from, reader_flags
from streamrec.cli._output import JsonFlag, counted, emit, emit_json, emit_table, human_size

_BUSY = 0.75  # A process that uses this share of its workers' time is short of cores.
_TOO_SHORT = 0.05  # Seconds. In a shorter read, starting up outweighs every stage.


@reader_flags(without=(*FOLLOWING, "max_latency"), scopes=("read", "batch"))
def profile(
    sources: Sources,
    options: dict[str, Any],
    schema: SchemaFlag = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Read in shuffled order.")] = False,
    seconds: Annotated[float, typer.Option(min=0.001, help="The longest time to read for.")] = 3.0,
    as_json: JsonFlag = False,
) -> None:
    """Read for a few seconds, and say which stage is the limit and what would help."""
    stream = streamrec.read_batches(sources, decoder_from(schema, None), shuffle=shuffle, **options)
    start_up, elapsed, cores = asyncio.run(_read_for(stream, seconds))
    stats, workers = stream.stats, options.get("workers") or usable_cores()
    stages = {name: times for name, times in stats.stages.items() if times.seconds}
    # With no task finished, all the time went to waiting for the first bytes.
    limit = max(stages, key=lambda name: stages[name].waited) if stats.records else "storage"
    advice = _advice(limit, cores / workers >= _BUSY, workers, has_spec=schema is not None)
    if elapsed < _TOO_SHORT:
        advice = ["The read was too short to tell. Give a larger source."]
    if as_json:
        emit_json(
            {
                "records": stats.records,
                "bytes": stats.bytes,
                "start_up_seconds": start_up,
                "seconds": elapsed,
                "cores": cores,
                "stages": {name: {"seconds": t.seconds, "waited": t.waited} for name, t in stages.items()},
                "limit": limit,
                "advice": advice,
            }
        )
        return
    emit(
        f"{counted(stats.records, 'record')} in {elapsed:.2f} s, after {start_up:.2f} s of planning:"
        f" {stats.records / elapsed:,.0f} records and {human_size(stats.bytes / elapsed)} a second,"
        f" on {cores:.1f} cores"
    )
    waited = sum(times.waited for times in stages.values()) or 1.0
    rows = [(name, f"{t.seconds:.2f} s", f"{t.waited / waited:.0%}") for name, t in stages.items()]
    emit_table(("stage", "time, on all threads", "share of the waiting"), rows)
    emit(f"The limit: {limit}")
    for line in advice:
        emit(f"- {line}")


async def _read_for(stream: streamrec.BatchStream, seconds: float) -> tuple[float, float, float]:
    """The seconds of starting up and of reading, and the number of cores that reading kept busy."""
    called = time.perf_counter()
    async with stream:
        started, used = time.perf_counter(), time.process_time()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds) as timeout:
                async for _ in stream:
                    pass
        if not timeout.expired():
            await anext(stream, None)  # A timeout of storage is a failure, which the stream raises again.
        elapsed = time.perf_counter() - started
        return started - called, elapsed, (time.process_time() - used) / elapsed


def _advice(limit: str, is_busy: bool, workers: int, *, has_spec: bool) -> list[str]:
    advice = []
    if limit == "storage" and is_busy:
        advice.append("The time goes to copying and checking bytes, so the storage itself keeps up.")
    elif limit == "storage":
        advice += [
            "The workers wait for bytes. A larger --memory-limit keeps more requests under way, and"
            " --max-open-files does the same for many small files.",
            "For data that is read again, --cache-dir keeps a local copy of remote and mounted files.",
        ]
    elif limit == "inflate":
        advice.append(
            "Only one thread can inflate a file that has no index. `streamrec convert` writes indexed files"
            " that all workers can share, and zstd or no compression costs less than gzip."
        )
    elif limit == "decode" and not has_spec:
        advice.append(
            "Every feature is decoded, and its kind is found first. Keep the features that you need from"
            " `streamrec schema --json`, and pass that file as --schema."
        )
    elif limit == "decode":
        advice.append("Leave the features that you do not need out of the spec.")
    elif limit == "shuffle":
        advice.append("Permuting tiny records is the cost. Fewer and larger records shuffle faster.")
    elif limit == "consumer":
        advice.append("Handing out batches is the cost. Raise --batch-size.")
    if is_busy:
        advice.append(
            f"There are more cores than the {counted(workers, 'worker')} can use. Raise --workers."
            if workers < usable_cores()
            else "Every core is busy. More cores would help, or more machines, each with its --shard."
        )
    return advice
