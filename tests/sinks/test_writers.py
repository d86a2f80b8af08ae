"""One writer at a time, on a disk, a real S3 server and a real mount of it."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import streamrec as sr
from streamrec.commit import _commit_log, _destination_lock
from streamrec.commit._destination import open_destination
from streamrec.pipeline._cursor import sequence_cursor
from tests.support.s3 import SECRET_KEY, s3, s3_mount, s3_url  # noqa: F401
from tests.support.sinks import append, committed_ids, log_files, make_sink, numbered, run, until, visible_ids

pytestmark = pytest.mark.anyio

LEASE = {"lock": "lease", "lease_timeout": 0.8}
LASTING = {"lease_timeout": 12}  # A loaded machine renews it in time. A rival waits for one renewal.
LEASE_FIXTURE = Path(__file__).parents[1] / "fixtures" / "sinks-v1" / "000000000007.lease"


@pytest.fixture(params=["flock", "lease", "s3", "s3fs"])
def anywhere(request, dest):
    """A destination, and the options for its sinks."""
    if request.param == "s3":
        return request.getfixturevalue("s3_url"), LASTING
    if request.param == "s3fs":
        return request.getfixturevalue("s3_mount").path / "out", LASTING
    return dest, {**LEASE, **LASTING} if request.param == "lease" else {}


async def opened(dest, **options):
    sink = make_sink("safetensors", dest, **options)
    await sink.open(sr.SinkContext())
    return sink


def all_ids(dest):
    """The rows of every part, whether the log knows it or not."""
    names = [name for name in open_destination(dest).names() if name.startswith("part-")]
    assert len(names) == len(sr.sinks.committed_parts(dest))
    return committed_ids(dest)


async def test_a_second_writer_is_refused_until_the_first_closes(source, anywhere):
    dest, options = anywhere
    first = await opened(dest, **options)
    with pytest.raises(sr.SinkError, match="another writer"):
        await run(source, "safetensors", dest, sink_options=options)
    await first.close()
    await run(source, "safetensors", dest, sink_options=options)
    assert all_ids(dest) == list(range(30))
    assert not [name for name in open_destination(dest).names("_streamrec") if name.endswith("lease")]


async def test_writers_that_start_together(source, anywhere):
    dest, options = anywhere
    jobs = [run(source, "safetensors", dest, sink_options=options) for _ in range(3)]
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    assert all(isinstance(outcome, sr.Stats | sr.SinkError) for outcome in outcomes), outcomes
    assert all_ids(dest) == list(range(30))


@pytest.mark.parametrize("locks", [("auto", "lease"), ("lease", "auto")], ids="-then-".join)
async def test_writers_with_different_locks_exclude_each_other(source, dest, locks):
    first = await opened(dest, lock=locks[0])
    with pytest.raises(sr.SinkError, match="another writer"):
        await run(source, "safetensors", dest, sink_options={"lock": locks[1]})
    await first.close()
    assert visible_ids(dest) == []


async def test_a_local_writer_respects_the_lease_of_one_that_mounts_its_disk(source, dest):
    remote = make_sink("safetensors", dest, **LASTING)
    remote._destination.local_folder = lambda: None
    await remote.open(sr.SinkContext())
    with pytest.raises(sr.SinkError, match="another writer holds the lease"):
        await run(source, "safetensors", dest)
    await remote.close()


async def test_one_sink_object_serves_one_job_at_a_time(source, dest):
    sink = sr.sinks.TFRecord(dest)
    outcomes = await asyncio.gather(sr.ingest(source, sink), sr.ingest(source, sink), return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["SinkError", "Stats"]
    shutil.rmtree(dest)
    await sr.ingest(source, sink)
    assert visible_ids(dest) == list(range(30))


@pytest.mark.parametrize("lock", ["auto", "lease"])
async def test_no_wait_after_sigkill_even_if_a_forked_child_lives_on(source, dest, lock):
    script = f"""
import asyncio, os, sys, streamrec as sr
sink = sr.sinks.TFRecord({str(dest)!r}, lock={lock!r}, lease_timeout=1000)
asyncio.run(sink.open(sr.SinkContext()))
if not os.fork():
    print("child", flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as writer:
        assert writer.stdout.readline() == b"child\n"
        if lock == "auto":
            with pytest.raises(sr.SinkError, match="another writer"):
                await run(source, "tfrecord", dest)
        writer.kill()
        assert writer.wait() == -signal.SIGKILL
        await run(source, "tfrecord", dest, sink_options={"lock": lock}, sink_timeout=30, sink_retries=0)
    assert visible_ids(dest) == list(range(30))


@pytest.mark.parametrize("lock", ["auto", "lease"])
@pytest.mark.parametrize("content", ["version 1", "clock ahead", "torn"])
async def test_a_silent_writers_lease_runs_out(source, dest, content, lock):
    fields = json.loads(LEASE_FIXTURE.read_text())
    if content == "clock ahead":
        fields["expires"] = time.time() + 1e6
    fields["timeout"] = 0.2
    (dest / "_streamrec").mkdir(parents=True)
    (dest / "_streamrec" / LEASE_FIXTURE.name).write_text("" if content == "torn" else json.dumps(fields))
    await run(source, "tfrecord", dest, sink_options={**LEASE, "lock": lock}, sink_retries=None)
    assert visible_ids(dest) == list(range(30)) and not log_files(dest, "*.lease")


async def test_stop_ends_the_wait_for_a_lease(source, dest, caplog):
    first, stop = await opened(dest, lock="lease", lease_timeout=1000), asyncio.Event()
    job = asyncio.create_task(run(source, "safetensors", dest, sink_options=LEASE, stop=stop))
    await until(job, lambda: "waiting up to" in caplog.text)
    stop.set()
    assert (await job).records == 0
    await first.write(numbered(0, 3))
    await first.commit(sequence_cursor("", 1))
    await first.close()


async def test_a_file_system_without_flock_gets_a_lease(dest, monkeypatch):
    def flock(*_):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(_destination_lock.fcntl, "flock", flock)
    sink = await opened(dest)
    assert len(log_files(dest, "*.lease")) == 1
    await sink.close()


@pytest.mark.parametrize("commits", [0, 1, 6], ids=["idle", "one commit", "compacted"])
@pytest.mark.parametrize("paused_before", ["spool", "create", "move"])
async def test_a_stale_writer_is_fenced(s3_url, monkeypatch, paused_before, commits):  # noqa: F811
    """A writer freezes inside a commit, believing that it has the lease, and wakes after a takeover."""
    monkeypatch.setattr(_commit_log, "SNAPSHOT_EVERY", 2)
    for name in ("acquire", "check"):
        monkeypatch.setattr(_destination_lock.WriterLock, name, lambda *_: None)
    stale = await opened(s3_url)
    await stale.write(numbered(0, 1))
    await stale.commit(sequence_cursor("", 1))
    frozen, wake = threading.Event(), threading.Event()
    method = getattr(stale._destination, paused_before)
    setattr(stale._destination, paused_before, lambda *args: (frozen.set(), wake.wait(), method(*args))[2])
    await stale.write(numbered(1, 2))
    late_commit = asyncio.create_task(stale.commit(sequence_cursor("", 2)))
    await asyncio.to_thread(frozen.wait)

    successor = make_sink("safetensors", s3_url)
    position = (await successor.open(sr.SinkContext())).records
    for position in range(position + 1, position + 1 + commits):  # noqa: B020
        await successor.write(numbered(position - 1, position))
        await successor.commit(sequence_cursor("", position))
    for part in sr.sinks.committed_parts(s3_url)[1:]:
        open_destination(s3_url).delete(os.path.basename(part))  # Consumed, so the names are free again.
    wake.set()
    (outcome,) = await asyncio.gather(late_commit, return_exceptions=True)

    if (paused_before, commits) == ("spool", 0):  # Nobody has written since, so it is not stale yet.
        assert outcome is None and all_ids(s3_url) == [0, 1]
    else:
        assert stale.is_retryable(outcome)
        assert all_ids(s3_url) == [0] and sr.sinks.stored_cursor(s3_url).records == position
    await stale.close()
    await successor.close()


async def test_a_bucket_as_destination(format, source, s3_url):  # noqa: F811
    await run(source, format, s3_url + "/a b", limit=20)
    await run(source, format, s3_url + "/a b/")
    assert all_ids(s3_url + "/a b") == list(range(30))
    destination = open_destination(s3_url + "/a b")
    for name in destination.names("_streamrec"):
        assert SECRET_KEY.encode() not in destination.read(f"_streamrec/{name}")


async def test_a_file_url_as_destination(source, tmp_path):
    dest = tmp_path / "a b"
    await run(source, "tfrecord", dest.as_uri())
    assert visible_ids(dest) == committed_ids(dest.as_uri()) == list(range(30))


async def test_a_part_that_needs_a_multipart_upload(tmp_path, s3_url):  # noqa: F811
    source = append(tmp_path / "big.tfrecord", range(20), blob=os.urandom(1 << 20))
    await sr.ingest(source, sr.sinks.TFRecord(s3_url, spool_dir=tmp_path))
    (part,) = sr.sinks.committed_parts(s3_url)
    assert open_destination(s3_url).read(os.path.basename(part)) == source.read_bytes()


async def test_a_mount_as_destination(format, source, s3_mount):  # noqa: F811
    await run(source, format, s3_mount.path / "out", limit=20)
    await run(source, format, s3_mount.path / "out")
    assert visible_ids(s3_mount.path / "out") == all_ids(s3_mount.url + "/out") == list(range(30))
    assert open_destination(s3_mount.path / "out").local_folder() is None


async def test_state_on_any_storage(source, anywhere):
    payloads = []

    async def sink(batch):
        payloads.extend(batch["payload"])

    for limit in (10, None, None):
        await sr.ingest(source, sink, sr.Payloads(), state=anywhere[0], limit=limit)
    assert len(payloads) == len(set(payloads)) == 30


@pytest.mark.parametrize("victim", ["server", "mount"])
async def test_killing_the_storage_in_mid_job(request, tmp_path, s3, s3_url, victim):  # noqa: F811
    storage = s3 if victim == "server" else request.getfixturevalue("s3_mount")
    dest = s3_url if victim == "server" else storage.path
    source, stats = append(tmp_path / "in.tfrecord", range(200)), sr.Stats()
    job = asyncio.create_task(run(source, "safetensors", dest, sink_retries=None, stats=stats))
    await until(job, lambda: stats.commits >= 3)
    storage.kill()
    await until(job, lambda: stats.sink_retries)
    await asyncio.to_thread(storage.restart)
    await job
    assert all_ids(s3_url) == list(range(200))
