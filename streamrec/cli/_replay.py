"""`replay`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import streamrec
from streamrec.cli._ingest import run_job
from streamrec.cli._options import SchemaFlag, decoder_from, reaches_urls
from streamrec.cli._output import WRONG_CALL, JsonFlag, counted, describe_error, emit, emit_json, fail, note
from streamrec.cli._serve import listing_problems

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
    from streamrec.decode._schema import decoder_from_json
    from streamrec.sinks._past_jobs import past_job

    sink, stored, options = past_job(dest)
    decoder = decoder_from(schema, None) if schema else decoder_from_json(dict(stored))
    return sink, decoder, {**options, "on_error": "dead_letter"}
