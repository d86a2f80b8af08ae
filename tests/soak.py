"""Kill followed ingests at random moments while writers append, then count every record.

python -m tests.soak [KILLS] [SEED]
"""

import asyncio
import enum
import gzip
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import streamrec as sr
from tests.support.frames import frame
from tests.support.sinks import (
    FEATURES,
    FORMATS,
    example,
    ids_in_part,
    log_files,
    make_sink,
    run,
    visible_ids,
)

WRITERS = 3
STUCK_SECONDS = 120
PRELOADED = ["streamrec.sinks", "streamrec.ingestion._ingest", "pyarrow.parquet", "tests.support.sinks"]


class Stage(enum.IntEnum):
    STARTING = 0
    RECOVERING = 1  # Taking the lock, and finishing what the last job left.
    RESUMING = 2  # Finding its place in the source, and making its first commit of rows.
    WORKING = 3


class Writers:
    """Append to several files, in pieces that end anywhere, and move on to new files. One writes gzip."""

    def __init__(self, folder, seed):
        self.count = 0
        self.hurry = False  # Slow between jobs, so that the jobs keep up and meet growing files.
        self._folder = folder
        self._random = random.Random(seed)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._write)

    def __enter__(self):
        self._folder.mkdir()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _write(self):
        generations, unwritten = [0] * WRITERS, [b""] * WRITERS
        while not self._done.wait(0.002 if self.hurry else 0.03):
            writer = self._random.randrange(WRITERS)
            if not unwritten[writer]:
                generations[writer] += self._random.random() < 0.02
                ids = range(self.count, self.count + self._random.randint(1, 20))
                data = b"".join(frame(example(id=number)) for number in ids)
                self.count, unwritten[writer] = ids.stop, data if writer else gzip.compress(data)
            size = self._random.choice((self._random.randint(1, len(unwritten[writer])), 1 << 20))
            self._append(writer, generations[writer], unwritten[writer][:size])
            unwritten[writer] = unwritten[writer][size:]
        for writer in range(WRITERS):
            self._append(writer, generations[writer], unwritten[writer])

    def _append(self, writer, generation, data):
        with (self._folder / f"writer{writer}-{generation:04}.tfrecord").open("ab") as file:
            file.write(data)


def sink_options(format):
    return {"lock": "lease", "lease_timeout": 0.5} if format == "tfrecord" else {}


def follow(source, format, dest, part_size, stage, committing):
    """The job to kill. It shows in shared memory how far it has come."""
    logging.disable()
    sink, stats = make_sink(format, dest, part_size=part_size, **sink_options(format)), sr.Stats()
    real_open, real_commit = sink.open, sink.commit

    async def open_sink(context):
        stage.value = max(stage.value, Stage.RECOVERING)
        cursor = await real_open(context)
        stage.value = max(stage.value, Stage.RESUMING)
        return cursor

    async def commit(cursor):
        if stats.rows_written:
            stage.value = Stage.WORKING
        committing.value = True
        await real_commit(cursor)
        committing.value = False

    sink.open, sink.commit = open_sink, commit
    options = {"follow": True, "poll_interval": 0.01, "max_latency": 0.005, "commit_interval": 0.005}
    decoder = None if format == "tfrecord" else FEATURES
    asyncio.run(sr.ingest(source, sink, decoder, batch_size=50, stats=stats, **options))


class Killer:
    """Starts jobs of one format, and kills each at a random moment of a chosen stage."""

    def __init__(self, source, format, dest, writers, rng):
        self._job = (source, format, dest)
        self._writers = writers
        self._rng = rng
        self._seconds = dict.fromkeys(Stage, 0.01) | {Stage.WORKING: 0.2}  # The others as last measured.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)

    def kill_one(self, target):
        """Return the stage that the job died in, and whether it was inside a commit."""
        stage, committing = self._context.RawValue("b"), self._context.RawValue("b")
        part_size = self._rng.choice((2000, 100_000))  # Commits by size, or by time and catching up.
        child = self._context.Process(target=follow, args=(*self._job, part_size, stage, committing))
        child.start()
        try:
            for passing in list(Stage)[:target]:
                began = time.monotonic()
                while stage.value <= passing and child.is_alive():
                    assert time.monotonic() - began < STUCK_SECONDS, f"{self._job} is stuck {passing.name}"
                    time.sleep(0.0005)
                self._seconds[passing] = time.monotonic() - began
            self._writers.hurry = target == Stage.WORKING
            time.sleep(self._rng.uniform(0, self._seconds[target]))
        finally:
            child.kill()
            child.join()
            self._writers.hurry = False
        assert child.exitcode == -signal.SIGKILL, f"{self._job} ended by itself"
        return Stage(stage.value), committing.value


def targets(rng):
    """Each five kills of a format hit a working job four times, and an earlier stage once."""
    for early in itertools.cycle((Stage.RECOVERING, Stage.RESUMING, Stage.RECOVERING, Stage.STARTING)):
        yield from rng.sample([Stage.WORKING] * 4 + [early], 5)


def soak(folder, kills, seed):
    """Return figures, or raise AssertionError."""
    rng = random.Random(seed)
    source = folder / "in"
    seen, figures = {}, Counter()
    with Writers(source, seed) as writers:
        killers = {format: Killer(source, format, folder / format, writers, rng) for format in FORMATS}
        plans = {format: targets(rng) for format in FORMATS}
        for format in itertools.islice(itertools.cycle(FORMATS), kills):
            dest = folder / format
            stage, committing = killers[format].kill_one(next(plans[format]))
            figures["kills"] += 1
            figures[f"kills while {stage.name.lower()}"] += 1
            figures["kills inside a commit"] += committing
            figures["kills that left a spool file"] += bool(log_files(dest, "*.spool"))
            for part in set(dest.glob("part-*")) - seen.keys():
                seen[part] = ids_in_part(part)
    for format in FORMATS:
        dest = folder / format
        asyncio.run(run(source, format, dest, sink_options=sink_options(format), batch_size=1000))
        found, expected = Counter(visible_ids(dest)), Counter(range(writers.count))
        assert found == expected, f"{format}: lost {len(expected - found)}, repeated {len(found - expected)}"
        assert sr.sinks.committed_parts(dest) == sorted(map(os.fspath, dest.glob("part-*")))
        assert not log_files(dest, "*.spool")
        figures["parts"] += len(sr.sinks.committed_parts(dest))
    assert all(ids_in_part(part) == ids for part, ids in seen.items()), "a visible part changed"
    figures["parts written by killed jobs"] = len(seen)
    figures["records in all sinks"] = writers.count * len(FORMATS)
    figures["records written by killed jobs"] = sum(map(len, seen.values()))
    return dict(sorted(figures.items()))


if __name__ == "__main__":
    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 210
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(1 << 32)
    print(f"seed {seed}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name, figure in soak(Path(folder), kills, seed).items():
            print(f"{name}: {figure}")
    print(f"every record arrived exactly once, in {time.monotonic() - began:.0f} s")
