"""The job that the soak kills. It is forked from a process that has done the imports, so it starts fast."""

import asyncio
import ctypes
import enum
import logging
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import streamrec as sr
from tests.support.sinks import make_sink

FEATURES = {"id": sr.Fixed("int64"), "day": sr.Fixed("int64")}
FORKS = multiprocessing.get_context("forkserver")
PRELOADED = [
    __name__, "streamrec.sinks", "streamrec.ingestion._ingest", "streamrec._proto",
    "anyio._backends._asyncio", "pyarrow.parquet", "pyarrow.compute", "deltalake",
    "pandas",  # pyarrow imports pandas if it is there.
]  # fmt: skip
_CLEAN_UP_CALLS = ("os.rename", "os.link", "os.remove")


class Stage(enum.IntEnum):
    STARTING = 0
    RECOVERING = 1  # Taking the lock, and finishing what the last job left.
    RESUMING = 2  # Finding its place in the source, up to its first commit of rows.
    WORKING = 3


class Progress(ctypes.Structure):
    """How far a job has come, in memory that it shares with its killer."""

    _fields_ = (("stage", ctypes.c_int), ("commits", ctypes.c_int), ("is_committing", ctypes.c_bool))


def _refuse_negative_days(batch):
    if (batch["day"] < 0).any():
        raise ValueError("no such day")
    return batch


@dataclass(frozen=True)
class Job:
    folder: Path
    format: str
    files: str
    after_commit: str

    @property
    def source(self):
        return self.folder / "in"

    @property
    def dest(self):
        return self.folder / "out"

    @property
    def archive(self):
        return self.folder / "archive"

    @property
    def errors(self):
        return self.folder / "errors.log"

    def sink(self, **options):
        if self.format in ("parquet", "delta"):
            options["partition_by"] = ["day"]
        if self.format == "tfrecord":
            options |= {"lock": "lease", "lease_timeout": 0.5}
        return make_sink(self.format, self.dest, **options)

    def ingest(self, sink, **options):
        options |= {"transform": _refuse_negative_days, "on_error": "dead_letter", "files": self.files}
        options |= {"after_commit": self.after_commit, "retain": 0}
        options |= {"move_to": self.archive} if self.after_commit == "move" else {}
        options |= {"settle": 0} if self.files == "immutable" else {}
        return asyncio.run(sr.ingest(self.source, sink, FEATURES, **options))

    def follow(self, progress, part_size, clean_up_calls):
        """Run until it is killed. With `clean_up_calls`, it kills itself within that many such calls."""
        logging.basicConfig(filename=self.errors, level=logging.ERROR, force=True)
        sink, stats = self.sink(part_size=part_size), sr.Stats()
        real_open, real_commit = sink.open, sink.commit

        async def open_sink(context):
            progress.stage = max(progress.stage, Stage.RECOVERING)
            cursor = await real_open(context)
            progress.stage = max(progress.stage, Stage.RESUMING)
            return cursor

        async def commit(cursor):
            progress.is_committing = True
            await real_commit(cursor)
            progress.is_committing = False
            if stats.uncommitted_records:
                progress.stage, progress.commits = Stage.WORKING, progress.commits + 1

        sink.open, sink.commit = open_sink, commit
        if clean_up_calls:
            self._die_in_clean_up(clean_up_calls)
        times = {"poll_interval": 0.01, "max_latency": 0.005, "commit_interval": 0.005}
        self.ingest(sink, follow=True, batch_size=200, stats=stats, **times)

    def _die_in_clean_up(self, calls):
        """Its steps take microseconds, so a kill by the clock would hardly ever fall between two."""
        left = iter(range(calls - 1))

        def before(event, arguments):
            is_step = event in _CLEAN_UP_CALLS and os.fspath(arguments[0]).startswith(f"{self.source}/")
            if is_step and next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(before)
