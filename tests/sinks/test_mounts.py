"""Destinations on mounts that behave as gcsfuse, mountpoint-s3 and their like do."""

import asyncio
import errno
import logging
import os
from pathlib import Path

import pytest

import streamrec as sr
from streamrec.commit import _destination_folder
from tests.support.faults import Faults
from tests.support.sinks import FEATURES, append, log_files, run, until, visible_ids

pytestmark = pytest.mark.anyio


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.setattr(_destination_folder, "file_system_type", lambda device: "fuse")
    return Faults(monkeypatch)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO], ids=["gcsfuse", "mountpoint-s3"])
@pytest.mark.parametrize("suffix", ["3.commit", ".lease", ".tfrecord"])
async def test_the_loser_of_a_race_leaves_the_winners_file(source, dest, faults, suffix, code):
    """These mounts create an object when its file is closed, and only then find the name taken."""
    won = []

    def lose_at_close(step, path):
        if step == "rename":
            raise OSError(errno.ENOSYS, "Function not implemented")
        if step == "close/done" and path.endswith(suffix) and not won:
            won.append(Path(path))
            won[0].write_bytes(b"the winner's")
            raise OSError(code, os.strerror(code))

    faults.hook = lose_at_close
    with pytest.raises(OSError):
        await run(source, "tfrecord", dest, sink_retries=0)
    assert won[0].read_bytes() == b"the winner's"


async def test_a_writer_that_lost_its_lease_in_mid_copy_leaves_the_spool(source, dest, faults, monkeypatch):
    def take_over(step, path):
        if step == "rename":
            raise OSError(errno.ENOSYS, "Function not implemented")
        if step == "close/done" and "part-" in path:
            os.unlink(path)  # As its successor does with a part that looks torn.
            monkeypatch.setattr("streamrec.commit._lease.Lease.is_held", lambda self: False)

    faults.hook = take_over
    with pytest.raises(OSError, match="no longer holds"):
        await run(source, "tfrecord", dest, sink_retries=0)
    assert len(log_files(dest, "*.spool")) == 1
    monkeypatch.undo()
    await run(source, "tfrecord", dest)
    assert visible_ids(dest) == list(range(30))


def like_mountpoint_s3(step, path):
    """It has no rename, and a folder goes with its last file."""
    if step == "rename":
        raise OSError(errno.ENOSYS, "Function not implemented")
    if step == "unlink/done" and not os.listdir(os.path.dirname(path)):
        os.rmdir(os.path.dirname(path))


async def test_an_early_failure_on_a_mount_whose_empty_folders_vanish(source, dest, faults):
    failures = [OSError(errno.EIO, "injected")] * 2

    def hook(step, path):
        like_mountpoint_s3(step, path)
        if step == "fsync" and path.endswith(".spool") and failures:
            raise failures.pop()

    faults.hook = hook
    assert (await run(source, "tfrecord", dest)).sink_retries == 2
    assert visible_ids(dest) == list(range(30))


async def test_a_mount_that_forbids_deleting_names_the_flag(source, dest, faults):
    def hook(step, path):
        like_mountpoint_s3(step, path)
        if step == "unlink":
            raise OSError(errno.EPERM, "Operation not permitted")

    faults.hook = hook
    options = {"sink_options": {"lease_timeout": 1}}
    with pytest.raises(PermissionError, match="--allow-delete"):
        await run(source, "tfrecord", dest, **options)
    faults.hook = like_mountpoint_s3
    await run(source, "tfrecord", dest, **options)
    assert visible_ids(dest) == list(range(30))


async def test_a_destination_that_was_seen_on_a_mount_waits_for_it(source, tmp_path, monkeypatch):
    mount, away = tmp_path / "mount", tmp_path / "away"
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == mount and not away.exists())
    await run(source, "tfrecord", mount / "out")
    mount.rename(away)
    mount.mkdir()
    append(source, range(30, 40))
    stats = sr.Stats()
    job = asyncio.create_task(run(source, "tfrecord", mount / "out", sink_retries=None, stats=stats))
    await until(job, lambda: stats.sink_retries >= 2)
    assert f"on the mount {mount}, which is absent" in stats.storage_errors[str(mount / "out")]
    assert not os.listdir(mount)
    away.rename(mount)
    await job
    assert visible_ids(mount / "out") == list(range(40))


async def test_a_new_destination_is_logged_and_create_forbids_one(source, dest, tmp_path, caplog):
    async def sink(batch):
        raise AssertionError

    with pytest.raises(sr.SinkError, match="create is off"):
        await run(source, "tfrecord", dest, create=False)
    with pytest.raises(sr.SinkError, match="create is off"):
        await sr.ingest(source, sink, FEATURES, state=dest, create=False)
    assert not dest.exists()
    caplog.set_level(logging.INFO, "streamrec")
    await run(source, "tfrecord", dest, limit=10)
    await run(source, "tfrecord", dest, create=False)
    assert visible_ids(dest) == list(range(30)) and caplog.text.count("this is a new destination") == 1
