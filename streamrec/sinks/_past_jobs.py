"""What a destination's commit log says about the jobs that have written there. All of these block."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from streamrec._errors import SinkError
from streamrec.commit._commit_log_reader import load, writers
from streamrec.commit._dead_letters import LetterKind
from streamrec.commit._destination import open_destination
from streamrec.ingestion._sink import Sink
from streamrec.shards._names import CODEC_OF_SUFFIX
from streamrec.sinks._by_name import FORMATS, built_in_sink

LETTER_KINDS: tuple[str, ...] = get_args(LetterKind)

_WRITER = re.compile(r"(?:.*/writer-(?P<name>[a-z][\w-]*)?\.?(?:(?P<index>[0-9]+)-of-(?P<count>[0-9]+))?)?")


class PastJob(NamedTuple):
    """What `ingest` needs to go on with a job's destination."""

    sink: Sink
    schema: Mapping[str, Any]
    options: dict[str, Any]


def past_job(dest: str) -> PastJob:
    """The job that wrote `dest`. Raises ValueError if it had code of its own."""
    destination = open_destination(dest)
    state = load(destination, with_cursor=False).state
    if not state.entries:
        logs = ", ".join(destination.path_of(destination.in_log(name)) for name in writers(destination))
        raise SinkError(
            f"name one writer's log: {logs}" if logs else "it has no commit", path=destination.path
        )
    part_format, suffix = os.path.splitext(state.format)
    if (
        part_format not in FORMATS
        or state.source.get("has_transform")
        or state.schema.get("decoder") == "function"
    ):
        raise ValueError(
            f"{destination.path}: its job has code of its own. Name the daemon's config, or call ingest with"
            " streamrec.Replay()"
        )
    writer = _WRITER.match(destination.log_folder)
    assert writer is not None
    sink = built_in_sink(
        part_format,
        destination.location,
        CODEC_OF_SUFFIX.get(suffix),
        partition_by=state.layout.get("partition_by"),
        writer=writer["name"],
    )
    shard = (int(writer["index"]), int(writer["count"])) if writer["count"] else None
    return PastJob(sink, state.schema, {"provenance": "_offset" in state.columns, "shard": shard})


def has_log(dest: str) -> bool:
    destination = open_destination(dest)
    names = destination.names(destination.log_folder)
    return any(name.endswith((".commit", ".snapshot")) or name.startswith("writer-") for name in names)


def has_read(dest: str, source: str) -> bool:
    """Whether any writer has committed with this among its sources."""
    destination = open_destination(dest)
    logs = map(destination.for_writer, ("", *writers(destination)))
    states = (load(log, with_cursor=False).state for log in logs)
    return any(state.entries and source in state.source.get("paths", [source]) for state in states)
