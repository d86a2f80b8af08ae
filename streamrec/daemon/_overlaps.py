"""The checks of a config that need storage: places that a pipeline must not both read and write or empty."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from streamrec.daemon._job import Job
from streamrec.discovery._select import as_patterns
from streamrec.ingestion._feed import SAMPLE_PARTS
from streamrec.storage._urls import beside

_SAMPLE_NAME = "a.tfrecord"


def overlaps(job: Job, jobs: Sequence[Job]) -> list[str]:
    """The problems of one pipeline, among all those of its config. Blocking."""
    source, problems, move_to = job.make_source(), [], job.options.get("move_to")
    if job.output and source.would_list(job.output, SAMPLE_PARTS):
        problems.append("its source would list its output: write somewhere else")
    if move_to and source.would_list(move_to, [name for _, name in _samples(job)]):
        problems.append("its source would list the files in move_to: move them somewhere else")
    cleans_up = job.options.get("after_commit", "keep") != "keep" and not job.is_paused
    if cleans_up and "retain" not in job.options:
        problems += [
            f"its clean-up could take files that the pipeline {other.name} has not read: set retain to the"
            " seconds that the other may fall behind, or let it read from move_to"
            for other in jobs
            if other is not job and not _has_taken_over(job, other) and _share_files(job, other)
        ]
    return [f"pipelines.{job.name}: {problem}" for problem in problems]


def _has_taken_over(job: Job, old: Job) -> bool:
    """Whether `old` is a paused pipeline that `job` starts from."""
    origins = job.options.get("start_from", [])
    return old.is_paused and any(
        f"{origin}/".startswith(f"{old.output}".rstrip("/") + "/")
        for origin in ([origins] if isinstance(origins, str) else origins)
    )


def _share_files(one: Job, other: Job) -> bool:
    """Whether a path can be found that both would read."""
    (index, count), (other_index, other_count) = (job.options.get("shard", (0, 1)) for job in (one, other))
    if count == other_count and index != other_index:
        return False
    samples = [*_samples(one), *_samples(other)]
    return any(
        all(job.make_source().would_list(folder, [name]) for job in (one, other))
        for folder in dict.fromkeys(folder for folder, _ in samples)
        for name in dict.fromkeys(name for _, name in samples)
    )


def _samples(job: Job) -> Iterator[tuple[str, str]]:
    """The folders and names of some files that a job would probably read."""
    include = as_patterns(job.options.get("include"), "include") or [_SAMPLE_NAME]
    for part in job.make_source().paths:
        if part.is_pattern:
            folder, name = posixpath.split(_matching(part.text))
            yield beside(part.text, folder), name
        else:
            yield from ((part.text, _matching(name)) for name in include)


def _matching(pattern: str) -> str:
    return re.sub(r"\[(.)[^]]*\]|[*?]", lambda match: match[1] or "a", pattern.replace("**/", ""))
