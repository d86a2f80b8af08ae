"""Kill followed ingests at random moments while a producer writes, and then account for every record.

Each sink has two jobs, one for growing files and one for immutable ones. All have dead letters and clean-up
on, and Parquet and Delta have partitions. Each job has a source and a producer of its own.
"""

import itertools
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import streamrec as sr
from tests.soak.job import FORKS, PRELOADED, Job, Progress, Stage
from tests.soak.producer import DAYS, Producer
from tests.support.sinks import delta_rows, ids_in_part, log_files

JOBS = (
    ("safetensors", "growing", "delete"),
    ("parquet", "growing", "move"),
    ("tfrecord", "growing", "move"),
    ("delta", "growing", "delete"),
    ("safetensors", "immutable", "move"),
    ("parquet", "immutable", "delete"),
    ("tfrecord", "immutable", "delete"),
    ("delta", "immutable", "move"),
)
STUCK_SECONDS = 300
CLEANING_UP = "cleaning up"
_STEPS_PER_COMMIT = 5  # The producer keeps pace with the job, which so meets files that are still growing.


def _targets(rng):
    """Of every four kills, two hit a working job, one its clean-up and one an earlier stage."""
    for early in itertools.cycle((Stage.RECOVERING, Stage.RESUMING, Stage.RECOVERING, Stage.STARTING)):
        yield from rng.sample([Stage.WORKING, Stage.WORKING, CLEANING_UP, early], 4)


class Trial:
    """One job, which is started and killed again and again."""

    def __init__(self, job, rng):
        self._job = job
        self._rng = rng
        self._producer = Producer(job.source, random.Random(rng.random()), is_growing=job.files == "growing")
        self._targets = _targets(rng)
        self._seconds = dict.fromkeys(Stage, 0.01)  # What each stage, or one commit, has last taken.
        self._seen = {}  # The ids of each part, from when it was first visible.

    def kill_once(self):
        """Return the names of the figures that this kill counts for."""
        rng, target, progress = self._rng, next(self._targets), FORKS.RawValue(Progress)
        part_size = rng.choice((500, 100_000))  # Commits by size, or by time and on catching up.
        calls = rng.randint(1, 6) if target == CLEANING_UP else None
        commits, share = rng.randint(1, 3), rng.random()
        child = FORKS.Process(target=self._job.follow, args=(progress, part_size, calls))
        child.start()
        self._began, self._steps = time.monotonic(), 0
        try:
            if target == CLEANING_UP:
                self._produce_while(child, progress, lambda: True)
            else:
                for stage in list(Stage)[:target]:
                    self._time(stage, child, progress, lambda stage=stage: progress.stage <= stage)
                for count in range(1, commits) if target == Stage.WORKING else ():
                    self._time(target, child, progress, lambda count=count: progress.commits <= count)
                end = time.monotonic() + share * self._seconds[target]
                self._produce_while(child, progress, lambda: time.monotonic() < end)
        finally:
            child.kill()
            child.join()
        assert child.exitcode == -signal.SIGKILL, f"{self._job} ended by itself"
        for part in set(self._parts()) - self._seen.keys():
            self._seen[part] = ids_in_part(part)
        facts = {
            "kills": True,
            f"kills while {CLEANING_UP if calls else Stage(progress.stage).name.lower()}": True,
            "kills inside a commit": progress.is_committing,
            "kills that left a spool file": log_files(self._job.dest, "*.spool"),
            "kills with a source file half removed": any(self._job.source.glob(".*")),
        }
        return [name for name, is_so in facts.items() if is_so]

    def _time(self, stage, child, progress, condition):
        began = time.monotonic()
        self._produce_while(child, progress, condition)
        self._seconds[stage] = time.monotonic() - began

    def _produce_while(self, child, progress, condition):
        while condition() and child.is_alive():
            waited = time.monotonic() - self._began
            assert waited < STUCK_SECONDS, f"{self._job} is stuck {Stage(progress.stage).name.lower()}"
            allowed = _STEPS_PER_COMMIT * (1 + progress.commits) + waited
            if progress.stage >= Stage.RESUMING and self._steps < allowed:
                self._steps += 1
                self._producer.step()
            time.sleep(0.004)

    def _parts(self):
        return sorted(self._job.dest.rglob("part-??????????-*"))

    def finish(self):
        """Let the job run to its end, check everything that it has left, and return figures."""
        job, producer = self._job, self._producer
        producer.close()
        before = len(sr.sinks.dead_letters(job.dest))
        stats = job.ingest(job.sink())
        _assert_same(f"{job}: rows", self._rows(), [(number, number % DAYS) for number in producer.good])
        letters = sr.sinks.dead_letters(job.dest)
        found = [
            (Path(each.path).name, each.offset) if each.kind == "damage" else (each.kind, each.payload)
            for each in letters
        ]
        _assert_same(f"{job}: dead letters", found, producer.bad + producer.damage)
        assert all(ids_in_part(part) == ids for part, ids in self._seen.items()), f"{job}: a part changed"
        assert not log_files(job.dest, "*.spool")
        assert not (errors := job.errors.read_text()), f"{job} logged errors:\n{errors}"

        damaged = {name for name, _ in producer.damage}  # Clean-up keeps these, and only these.
        _assert_same(f"{job}: source files", os.listdir(job.source), damaged)
        _assert_same(f"{job}: the ledger", list(sr.sinks.stored_cursor(job.dest).files), damaged)
        if job.after_commit == "move":
            files = [*job.source.glob("*"), *job.archive.glob("*")]
            kept = sr.count_records(files, on_error="skip", on_skip=lambda _: None)
            assert kept == producer.count, f"{job}: {kept} of {producer.count} records are still in files"
        return {
            "records": producer.count + producer.damage.total(),
            "records stored by killed jobs": len(producer.good) - stats.rows_written + before,
            "dead letters": len(letters),
            "parts": len(self._parts()),
        }

    def _rows(self):
        """Each row's id and day, as a reader sees them who knows nothing of the commit log."""
        if self._job.format == "delta":
            return [(row["id"], row["day"]) for row in delta_rows(self._job.dest)]
        assert sorted(sr.sinks.committed_parts(self._job.dest)) == sorted(map(os.fspath, self._parts()))
        is_partitioned = self._job.format == "parquet"
        return [
            (number, int(part.parent.name.removeprefix("day=")) if is_partitioned else number % DAYS)
            for part in self._parts()
            for number in ids_in_part(part)
        ]


def _assert_same(what, found, expected):
    missing, extra = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
    assert not (missing or extra), (
        f"{what}: {missing.total()} missing, such as {list(missing)[:5]};"
        f" {extra.total()} too many, such as {list(extra)[:5]}"
    )


def soak(folder, kills, seed):
    """Return figures, or raise AssertionError. The seed fixes the plan, and the clock decides the rest."""
    FORKS.set_forkserver_preload(PRELOADED)
    rng, figures = random.Random(seed), Counter()
    trials = [Trial(Job(folder / "-".join(job), *job), rng) for job in JOBS]
    for trial in itertools.islice(itertools.cycle(trials), kills):
        figures.update(trial.kill_once())
        if figures["kills"] % 50 == 0:
            print(f"{figures['kills']} of {kills} kills", flush=True)
    for trial in trials:
        figures.update(trial.finish())
    return dict(sorted(figures.items()))
