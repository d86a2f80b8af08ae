"""The pipelines' stats as Prometheus metrics."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import streamrec as sr
from streamrec._extras import needs_extra
from streamrec.daemon._pipeline import Pipeline
from streamrec.sinks._past_jobs import LETTER_KINDS

with needs_extra("daemon", "streamrec serve"):
    from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        InfoMetricFamily,
        Metric,
        SummaryMetricFamily,
    )
    from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Readings = dict[str, tuple[str, Callable[[Pipeline], float | None]]]


def _lag(stats: sr.Stats) -> float:
    since = stats.uncommitted_since
    return max(stats.lag_seconds, 0 if since is None else time.time() - since)


_COUNTERS: _Readings = {
    "records": ("Records read, replays included.", lambda p: p.stats.records),
    "bytes": ("Uncompressed bytes of those records.", lambda p: p.stats.bytes),
    "rows_committed": ("Rows that the sink has committed.", lambda p: p.stats.rows_written),
    "skips": ("Damaged ranges, misfit records and quarantined files.", lambda p: p.stats.skips),
    "skipped_bytes": ("Bytes of those skips, where known.", lambda p: p.stats.skipped_bytes),
    "retries": ("Reads from storage that were tried again.", lambda p: p.stats.retries),
    "sink_retries": ("Replays after a failure of the sink.", lambda p: p.stats.sink_retries),
    "transient_faults": ("Checksum failures that a reread cleared.", lambda p: p.stats.transient_faults),
    "files_cleaned": ("Source files that were deleted or moved.", lambda p: p.stats.files_cleaned),
    "files_lost": ("Files that went away with unread bytes.", lambda p: p.stats.files_lost),
    "files_changed": ("Immutable files that changed after they were read.", lambda p: p.stats.files_changed),
    "pipeline_failures": ("Times that the pipeline has failed.", lambda p: p.failures),
}
_GAUGES: _Readings = {
    "pipeline_up": ("0 from a failure until the pipeline works again.", lambda p: not p.failed),
    "pipeline_ready": ("Whether /readyz has no complaint about it.", lambda p: p.problem is None),
    "error_rate": ("The share of recent records that were rejected.", lambda p: p.stats.error_rate),
    "uncommitted_records": ("Records that wait for their commit.", lambda p: p.stats.uncommitted_records),
    "files": ("Files in the source.", lambda p: p.stats.files),
    "backlog_files": ("Files known to hold unread data.", lambda p: p.stats.backlog_files),
    "backlog_bytes": (
        "Bytes that are unread or uncommitted.",
        lambda p: p.stats.backlog_bytes + p.stats.uncommitted_bytes,
    ),
    "lag_seconds": ("How long the oldest of that data has waited.", lambda p: _lag(p.stats)),
    "quarantined_files": ("Files given up at damage.", lambda p: len(p.stats.quarantined)),
    "unfinished_files": ("Files stuck inside a record.", lambda p: len(p.stats.unfinished)),
    "held_files": ("Files that may still be arriving, or be half of a move.", lambda p: len(p.stats.held)),
    "storage_errors": ("Sources, files and sinks that fail now.", lambda p: len(p.stats.storage_errors)),
    "last_poll_timestamp_seconds": ("When the source was last polled.", lambda p: p.stats.last_poll_time),
    "last_commit_timestamp_seconds": ("When the last commit ended.", lambda p: p.stats.last_commit_time),
}
# Counters with a second label.
_BREAKDOWNS: dict[str, tuple[str, str, Callable[[sr.Stats], Mapping[str, float]]]] = {
    "dead_letters": (
        "Dead letters that have been committed.",
        "kind",
        lambda stats: {kind: stats.dead_letter_kinds.get(kind, 0) for kind in LETTER_KINDS},
    ),
    "file_events": (
        "What the content of files has shown to have happened to them.",
        "event",
        lambda stats: {
            "rename": stats.renames,
            "copy": stats.copies,
            "rewrite": stats.rewrites,
            "link": stats.links,
        },
    ),
    "stage_seconds": (
        "Time spent in each stage, summed over threads.",
        "stage",
        lambda stats: {stage: times.seconds for stage, times in stats.stages.items()},
    ),
    "stage_wait_seconds": (
        "Time for which each stage held the pipeline up.",
        "stage",
        lambda stats: {stage: times.waited for stage, times in stats.stages.items()},
    ),
}


class Metrics(Collector):
    def __init__(self, pipelines: Callable[[], Sequence[Pipeline]]) -> None:
        self._pipelines = pipelines
        self._reloads = 0
        self._config_is_good = True
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_reload(self, *, is_good: bool) -> None:
        self._config_is_good = is_good
        self._reloads += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        build = {"version": sr.__version__, "kernel": sr.kernel_info().kernel}
        yield InfoMetricFamily("streamrec_build", "The version and kernel in use.", value=build)
        yield CounterMetricFamily("streamrec_reloads", "Reloads of the config, good or not.", self._reloads)
        yield GaugeMetricFamily(
            "streamrec_config_ok", "0 if the last reload was refused.", self._config_is_good
        )
        pipelines = self._pipelines()
        for name, (meaning, label, breakdown) in _BREAKDOWNS.items():
            counter = CounterMetricFamily(f"streamrec_{name}", meaning, labels=["pipeline", label])
            for pipeline in pipelines:
                for key, amount in breakdown(pipeline.stats).items():
                    counter.add_metric([pipeline.name, key], amount)
            yield counter
        for kind, readings in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (meaning, read) in readings.items():
                family = kind(f"streamrec_{name}", meaning, labels=["pipeline"])
                for pipeline in pipelines:
                    if (value := read(pipeline)) is not None:
                        family.add_metric([pipeline.name], value)
                yield family
        commits = SummaryMetricFamily(
            "streamrec_commit_seconds", "Commits, and their time.", labels=["pipeline"]
        )
        for pipeline in pipelines:
            commits.add_metric([pipeline.name], pipeline.stats.commits, pipeline.stats.commit_seconds)
        yield commits
