"""`replay`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._ingest import run_job
from streamrec.cli._options import SchemaFlag, decoder_from, reaches_urls
from streamrec.cli._output import WRONG_CALL, JsonFlag, counted, describe_error, emit, emit_json, fail, note
from streamrec.cli._serve import listing_problems

_CODECS = {"gz": "gzip", "zz": "zlib", "zst": "zstd"}
_WRITER = re.compile(r"(?:.*/writer-(?P<name>[a-z][\w-]*)?\.?(?:(?P<index>[0-9]+)-of-(?P<count>[0-9]+))?)?")

_Job = tuple[Any, Any, dict[str, Any]]  # The sink, the decoder and the options.


@reaches_urls("target", "file")
def replay(
    target: Annotated[
        str,
        typer.Argument(metavar="CONFIG.toml|DEST", help="The daemon's config, or a destination of `ingest`."),
    ],
    pipeline: Annotated[str | None, typer.Argument(help="Which of the config's, if it has several.")] = None,
    file: Annotated[
        str | None, typer.Option(metavar="PATH", help="Store all of this file, in place of the dead letters.")
    ] = None,
    schema: SchemaFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Feed the dead letters through their pipeline again. Each that passes now is stored once.

    The pipeline must not be running. In the daemon, give it `paused = true` and send SIGHUP.
    """
    from streamrec.daemon._variables import hide

    if os.path.isfile(target) or target.endswith(".toml"):
        if schema is not None:
            fail("--schema goes with a destination; a pipeline has its own in the config", WRONG_CALL)
        sink, decoder, options = _from_config(Path(target), pipeline)
    elif pipeline is not None:
        fail(f"a pipeline's name goes with a config file, and {target} is none", WRONG_CALL)
    else:
        sink, decoder, options = _from_destination(target, schema)
    stats = streamrec.Stats()
    try:
        if run_job(streamrec.Replay(file), sink, decoder, **options, stats=stats):
            note("stopped early: run the same command to go on")
    except (streamrec.Error, OSError) as error:
        advice = ". Stop or pause its job first" if "another writer" in str(error) else ""
        fail(hide(describe_error(error)) + advice)
    if as_json:
        emit_json({"rows": stats.rows_written, "dead_letters": stats.dead_letters})
    else:
        emit(f"{counted(stats.rows_written, 'row')} stored, {stats.dead_letters:,} rejected")


def _from_config(path: Path, name: str | None) -> _Job:
    from streamrec.daemon._config import load_config
    from streamrec.daemon._logs import set_up_logs

    with listing_problems(path):
        config = load_config(path)
    jobs = [job for job in config.jobs if name in (None, job.name)]
    if len(jobs) != 1:
        fail(f"name one of the pipelines of {path}: {', '.join(job.name for job in config.jobs)}", WRONG_CALL)
    set_up_logs(config.log_format, "warning")
    return jobs[0].make_sink(), jobs[0].decoder, jobs[0].options


def _from_destination(dest: str, schema: str | None) -> _Job:
    """The job that wrote `dest`, as its commit log describes it."""
    from streamrec.commit._commit_log_reader import load, writers
    from streamrec.commit._destination import open_destination
    from streamrec.decode._schema import decoder_from_json
    from streamrec.sinks._by_name import FORMATS, built_in_sink

    destination = open_destination(dest)
    state = load(destination, with_cursor=False).state
    if not state.entries:
        logs = ", ".join(destination.path_of(destination.in_log(name)) for name in writers(destination))
        fail(f"{destination.path}: " + (f"name one writer's log: {logs}" if logs else "it has no commit"))
    part_format, _, ending = state.format.partition(".")
    if (
        part_format not in FORMATS
        or state.source.get("has_transform")
        or state.schema.get("decoder") == "function"
    ):
        reason = (
            "its job has code of its own. Name the daemon's config, or call ingest with streamrec.Replay()"
        )
        fail(f"{destination.path}: {reason}", WRONG_CALL)
    writer = _WRITER.match(destination.log_folder)
    assert writer is not None
    sink = built_in_sink(
        part_format,
        destination.location,
        _CODECS.get(ending),
        partition_by=state.layout.get("partition_by"),
        writer=writer["name"],
    )
    options = {
        "on_error": "dead_letter",
        "provenance": "_offset" in state.columns,
        "shard": (int(writer["index"]), int(writer["count"])) if writer["count"] else None,
    }
    return sink, decoder_from(schema, None) if schema else decoder_from_json(dict(state.schema)), options
