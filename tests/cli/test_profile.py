"""`streamrec profile`, and the stages' times that it reads."""

import errno
import time

import numpy as np

import streamrec as sr
from tests.support.commands import run, strict_json
from tests.support.storage import mount, quick_retries  # noqa: F401


def write(path, rows=2000, compression=None):
    with sr.RecordWriter(path, compression) as writer:
        writer.write_many(sr.encode_examples({"id": np.arange(rows)}))
    return path


def test_slow_storage_is_named_as_the_limit(tmp_path, mount):  # noqa: F811
    path = write(tmp_path / "a.tfrecord")
    mount.fault = lambda path, offset: time.sleep(0.3)
    found = strict_json(run("profile", path, "--json", "--seconds", 60).stdout)
    assert (found["records"], found["limit"]) == (2000, "storage")
    assert "--cache-dir" in found["advice"][1]
    assert "The limit: storage" in run("profile", path, "--seconds", 60).stdout


def test_it_stops_in_time_though_storage_hangs(tmp_path, mount):  # noqa: F811
    path = write(tmp_path / "a.tfrecord")
    mount.hang(after=0)
    found = strict_json(run("profile", path, "--json", "--seconds", 0.1).stdout)
    assert (found["records"], found["limit"]) == (0, "storage")


def test_a_timeout_of_storage_is_not_taken_for_the_end_of_the_profile(tmp_path, mount):  # noqa: F811
    path = write(tmp_path / "a.tfrecord")
    mount.fail(errno.ETIMEDOUT, after=0, times=100)
    assert "a.tfrecord" in run("profile", path, "--seconds", 60, "--io-retries", 0, status=1).stderr


def test_only_a_compressed_read_has_an_inflating_stage(tmp_path):
    def stages(path):
        return strict_json(run("profile", path, "--json", "--seconds", 60).stdout)["stages"].keys()

    assert "inflate" in stages(write(tmp_path / "a.gz", 200_000, "gzip"))
    assert "inflate" not in stages(write(tmp_path / "a.tfrecord", 200_000))


def test_the_stage_that_holds_a_read_up_has_the_longest_wait(tmp_path):
    path = write(tmp_path / "a.tfrecord")

    def slowest(transform=None, pause=0.0):
        options = {"batch_size": 100, "transform": transform, "memory_limit": 1 << 14}
        with sr.read_batches(path, {"id": sr.Fixed("int64")}, **options) as batches:
            for _ in batches:
                time.sleep(pause)
        return max(batches.stats.stages.items(), key=lambda item: item[1].waited)[0]

    assert slowest(transform=lambda batch: time.sleep(0.1) or batch) == "transform"
    assert slowest(pause=0.05) == "consumer"
