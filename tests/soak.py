"""Kill followed ingests at random moments while writers append, then count every record.

python -m tests.soak [KILLS] [SEED]
"""

import asyncio
import gzip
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
from tests.support.sinks import FORMATS, example, ids_in_part, log_files, run, visible_ids

WRITERS = 3


class Writers:
    """Append to several files, in pieces that end anywhere, and move on to new files. One writes gzip."""

    def __init__(self, folder, seed):
        self.count = 0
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
        while not self._done.wait(0.004):
            writer = self._random.randrange(WRITERS)
            if not unwritten[writer]:
                generations[writer] += self._random.random() < 0.02
                ids = range(self.count, self.count + self._random.randint(1, 40))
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


def follow(source, format, dest, lock, ready):
    logging.disable()
    options = {"follow": True, "poll_interval": 0.01, "max_latency": 0.005, "commit_interval": 0.005}
    sink_options = {"part_size": 2000, "lock": lock, "lease_timeout": 0.5}
    ready.send(None)
    asyncio.run(run(source, format, dest, sink_options=sink_options, batch_size=50, **options))


def kill_at_random(source, format, dest, lock, rng):
    context = multiprocessing.get_context("forkserver")
    modules = ["streamrec.sinks", "streamrec.pipeline._ingest", "pyarrow.parquet", "tests.support.sinks"]
    context.set_forkserver_preload(modules)
    started, ready = context.Pipe(duplex=False)
    child = context.Process(target=follow, args=(source, format, dest, lock, ready))
    before = log_files(dest, "*.commit")[-1:]
    child.start()
    ready.close()
    started.recv()
    if rng.random() < 0.8:  # Most kills come after a first commit. The rest hit start-up and recovery.
        while child.is_alive() and log_files(dest, "*.commit")[-1:] == before:
            time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.15))
    child.kill()
    child.join()
    assert child.exitcode == -signal.SIGKILL, f"the {format} job ended by itself"


def soak(folder, kills, seed):
    """Return figures, or raise AssertionError."""
    rng = random.Random(seed)
    source = folder / "in"
    seen, figures = {}, Counter()
    with Writers(source, seed) as writers:
        for kill in range(kills):
            format = FORMATS[kill % len(FORMATS)]
            dest = folder / format
            kill_at_random(source, format, dest, "lease" if format == "tfrecord" else "auto", rng)
            figures["kills"] += 1
            figures["kills that left a spool file"] += bool(log_files(dest, "*.spool"))
            for part in set(dest.glob("part-*")) - seen.keys():
                seen[part] = ids_in_part(part)
    for format in FORMATS:
        dest = folder / format
        lock = {"lock": "lease", "lease_timeout": 0.5} if format == "tfrecord" else {}
        asyncio.run(run(source, format, dest, sink_options=lock, batch_size=1000))
        found, expected = Counter(visible_ids(dest)), Counter(range(writers.count))
        assert found == expected, f"{format}: lost {len(expected - found)}, repeated {len(found - expected)}"
        assert sr.sinks.committed_parts(dest) == sorted(map(os.fspath, dest.glob("part-*")))
        assert not log_files(dest, "*.spool")
        figures["parts"] += len(sr.sinks.committed_parts(dest))
    assert all(ids_in_part(part) == ids for part, ids in seen.items()), "a visible part changed"
    return {**figures, "parts written by killed jobs": len(seen), "records in each sink": writers.count}


if __name__ == "__main__":
    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(1 << 32)
    print(f"seed {seed}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name, figure in soak(Path(folder), kills, seed).items():
            print(f"{name}: {figure}")
    print(f"every record arrived exactly once, in {time.monotonic() - began:.0f} s")
