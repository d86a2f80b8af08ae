"""Exactly once, whatever storage does."""

import asyncio
import errno
import itertools
import os
import random
import shutil
import subprocess
import sys
import threading

import pytest

import streamrec as sr
from streamrec.commit import _commit_log
from tests.support.faults import Crash, Faults
from tests.support.sinks import append, committed_ids, ids_in_part, log_files, run, until, visible_ids

pytestmark = pytest.mark.anyio


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


def failing(step, suffix, code, times=1):
    left = iter(range(times))

    def hook(name, path):
        if name == step and path.endswith(suffix) and next(left, None) is not None:
            raise OSError(code, os.strerror(code))

    return hook


@pytest.mark.parametrize(
    ("format", "crash", "rename"),  # Each pair of their values occurs.
    [
        ("tfrecord", False, True),
        ("tfrecord", True, False),
        ("safetensors", False, False),
        ("safetensors", True, True),
        ("parquet", False, True),
        ("parquet", True, False),
    ],
    indirect=["format"],
)
async def test_a_failure_at_each_step(format, tmp_path, faults, monkeypatch, crash, rename):
    monkeypatch.setattr(_commit_log, "SNAPSHOT_EVERY", 2)  # So that compaction has steps too.
    source = append(tmp_path / "in.tfrecord", range(20))
    steps = set()
    for number in itertools.count():
        dest = tmp_path / str(number)
        hit = faults.fail_step(number, crash=crash, rename=rename)
        try:
            await run(source, format, dest)
        except Crash:
            faults.power_off()
            faults.fail_step(-1, crash=False, rename=rename)
            safe = committed_ids(dest)
            assert safe == list(range(len(safe)))
            before = {part: os.stat(part).st_mtime_ns for part in sr.sinks.committed_parts(dest)}
            await run(source, format, dest)
            assert all(os.stat(part).st_mtime_ns == mtime for part, mtime in before.items())
        faults.hook = lambda step, path: None
        assert visible_ids(dest) == committed_ids(dest) == list(range(20)), (number, hit)
        assert not log_files(dest, "*.spool")
        if not hit:
            break
        steps.update(hit)
    assert steps >= {"create", "write", "fsync", "fsync folder", "close/done", "unlink", "list"}
    assert ("rename/done" in steps) == rename


async def test_a_crash_at_each_step_of_recovery(tmp_path, source, faults):
    def die_while_copying(step, path):
        if step == "rename":
            raise OSError(errno.ENOTSUP, "Operation not supported")
        if step == "fsync" and "part-" in path:
            raise Crash

    faults.hook = die_while_copying
    with pytest.raises(Crash):
        await run(source, "safetensors", tmp_path / "torn")
    faults.power_off()
    assert list((tmp_path / "torn").glob("part-*")) and not sr.sinks.committed_parts(tmp_path / "torn")
    for number in range(25):
        dest = shutil.copytree(tmp_path / "torn", tmp_path / str(number))
        faults.fail_step(number, crash=True, rename=False)
        with pytest.raises(Crash):
            await run(source, "safetensors", dest)
        faults.power_off()
        faults.fail_step(-1, crash=False, rename=False)
        await run(source, "safetensors", dest)
        assert visible_ids(dest) == list(range(30))


@pytest.mark.parametrize("step", ["fsync", "close/done"])
async def test_nothing_is_committed_when_fsync_or_close_fails(format, source, dest, faults, step):
    faults.hook = failing(step, ".spool", errno.EIO, times=100)
    with pytest.raises(OSError) as caught:
        await run(source, format, dest, sink_retries=2)
    assert caught.value.errno == errno.EIO
    assert sr.sinks.stored_cursor(dest) is None
    assert os.listdir(dest) == ["_streamrec"] and log_files(dest) == []


async def test_a_consumer_removes_a_part_before_its_commit_is_confirmed(source, dest, faults):
    def die_after_publishing(step, path):
        if step == "rename/done":
            raise Crash

    faults.hook = die_after_publishing
    with pytest.raises(Crash):
        await run(source, "safetensors", dest)
    (part,) = sr.sinks.committed_parts(dest)
    consumed = ids_in_part(part)
    os.unlink(part)
    faults.hook = lambda step, path: None
    await run(source, "safetensors", dest)
    assert consumed + visible_ids(dest) == list(range(30))


async def test_a_spool_that_is_deleted_before_its_commit_is_written_again(format, source, dest, faults):
    deleted = []

    def delete_a_spool(step, path):
        if step == "fsync" and path.endswith(".spool") and not deleted:
            os.unlink(path)
            deleted.append(path)

    faults.hook = delete_a_spool
    await run(source, format, dest)
    assert deleted and visible_ids(dest) == list(range(30))


async def test_a_damaged_spool_is_never_published(source, dest, faults):
    faults.hook = failing("rename", "", errno.EROFS)
    with pytest.raises(OSError):
        await run(source, "safetensors", dest)
    (spool,) = log_files(dest, "*.spool")
    spool.write_bytes(spool.read_bytes()[:-1] + b"\xff")
    with pytest.raises(sr.SinkError, match="does not match the size and checksum"):
        await run(source, "safetensors", dest)
    assert visible_ids(dest) == []


@pytest.mark.parametrize("suffix", [".spool", "3.commit"])
async def test_a_full_disk_stops_a_finite_job_and_the_next_goes_on(format, source, dest, faults, suffix):
    faults.hook = failing("write", suffix, errno.ENOSPC)
    with pytest.raises(OSError, match=f"No space.*{dest.name}"):
        await run(source, format, dest)
    await run(source, format, dest)
    assert visible_ids(dest) == list(range(30))


async def test_a_followed_job_waits_for_space(source, dest, faults):
    faults.hook = failing("write", ".spool", errno.ENOSPC, times=3)
    stats = await run(source, "tfrecord", dest, follow=True, limit=30)
    assert visible_ids(dest) == list(range(30))
    assert (stats.sink_retries, stats.rows_written, stats.storage_errors) == (3, 30, {})


def test_a_write_that_the_kernel_cuts_short(format, tmp_path, dest):
    ids = random.Random(0).sample(range(1 << 40), 3000)  # They do not compress.
    source = append(tmp_path / "big.tfrecord", ids)
    script = f"""
import asyncio, errno, resource
from tests.support.sinks import run
job = lambda **options: asyncio.run(run({str(source)!r}, {format!r}, {str(dest)!r}, **options))
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, resource.RLIM_INFINITY))
try:
    job(batch_size=3000)
except OSError as error:
    print(errno.errorcode[error.errno])
job(batch_size=100)
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("EFBIG\n", "")
    assert visible_ids(dest) == ids


@pytest.mark.parametrize("lock", ["auto", "lease"])
@pytest.mark.parametrize("looks", ["gone", "empty", "empty log"])
async def test_a_vanished_destination_is_not_taken_for_a_fresh_one(source, dest, tmp_path, looks, lock):
    stats = sr.Stats()
    options = {"follow": True, "limit": 60, "poll_interval": 0.01, "sink_retries": None, "stats": stats}
    job = asyncio.create_task(run(source, "safetensors", dest, sink_options={"lock": lock}, **options))
    await until(job, lambda: stats.rows_written == 30)
    dest.rename(tmp_path / "away")
    if looks != "gone":
        (dest / ("_streamrec" if looks == "empty log" else "")).mkdir(parents=True)
    append(source, range(30, 60))
    await until(job, lambda: stats.sink_retries >= 4)
    assert str(dest) in stats.storage_errors and not list(dest.glob("part-*"))
    if dest.exists():
        dest.rename(tmp_path / "mount point")
    (tmp_path / "away").rename(dest)
    await job
    assert visible_ids(dest) == list(range(60))


async def test_a_commit_that_hangs_past_its_timeout_is_not_repeated(source, dest, faults):
    stats, release = sr.Stats(), threading.Event()
    faults.hook = lambda step, path: step == "rename" and release.wait()
    job = asyncio.create_task(run(source, "tfrecord", dest, sink_timeout=1, sink_retries=None, stats=stats))
    await until(job, lambda: stats.sink_retries >= 2)
    release.set()
    await job
    assert visible_ids(dest) == list(range(30))
    assert stats.rows_written == 30
