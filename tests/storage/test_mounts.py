"""Failing storage, through the public API."""

import errno
import os
import random
import subprocess
import sys
import threading

import anyio
import psutil
import pytest

import streamrec as sr
from tests.support.frames import flip, frames
from tests.support.storage import until, write_files

pytestmark = pytest.mark.anyio

PAYLOADS = [random.Random(i).randbytes(10_000) for i in range(300)]
SMALL = {"buffer_size": 1 << 16, "memory_limit": 1 << 20}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(frames(PAYLOADS))
    return tmp_path / "a"


async def take(records, count):
    with anyio.fail_after(90):
        return [(await anext(records)).data for _ in range(count)]


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ENOTCONN, None], ids=str)
async def test_faults_and_hangs_lose_and_repeat_nothing(path, mount, number):
    mount.fail(number, after=1_000_000, times=1 if number is None else 3)
    async with sr.read_records(path, io_timeout=0.5, **SMALL) as records:
        assert [record.data async for record in records] == PAYLOADS
    assert records.stats.retries >= (1 if number is None else 3)
    offsets = [offset for _, offset, _ in mount.reads]
    assert offsets == sorted(offsets)


async def test_bytes_that_are_wrong_once_are_read_again(path, mount):
    good = path.read_bytes()
    path.write_bytes(flip(good, 1_000_000))

    def heal_when_read_again(name, offset):
        if len(mount.reads) > 1 and offset < mount.reads[-2][1]:
            path.write_bytes(good)

    mount.fault = heal_when_read_again
    async with sr.read_records(path, **SMALL) as records:
        assert [record.data async for record in records] == PAYLOADS
    assert records.stats.transient_faults == 1


async def test_a_hung_file_blocks_neither_the_others_nor_leaving(path, mount):
    path.with_name("b").write_bytes(frames(PAYLOADS[::-1]))
    mount.fault = lambda name, offset: name == str(path) and mount.released.wait()
    with anyio.fail_after(20):
        async with sr.read_records(path.parent, ordered=False, io_timeout=None, **SMALL) as records:
            assert await take(records, 300) == PAYLOADS[::-1]


def test_a_hung_read_does_not_hold_up_exit(path):
    script = """if True:
        import os, sys, time, streamrec as sr, streamrec._kernel
        from streamrec.storage._files import FileSystems
        FileSystems.is_local = lambda *args: False
        def unsupported(*args):
            raise OSError(95, "Operation not supported")
        sr._kernel.read_cached = unsupported
        os.preadv = lambda *args: time.sleep(1000)
        with sr.read_records(sys.argv[1], io_timeout=0.1, io_retries=1, buffer_size=65536) as records:
            list(records)
    """
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, timeout=60)
    assert "io_timeout" in done.stderr and str(path) in done.stderr


async def test_few_of_many_shards_are_open_at_once(tmp_path, mount, monkeypatch):
    write_files(tmp_path, map(str, range(60)), frames(PAYLOADS[:20]))
    opened, process, real_open, counting = [], psutil.Process(), os.open, threading.Lock()

    def open_and_count(*args, **options):
        with counting:  # A count takes time, and would include files that were never open together.
            fd = real_open(*args, **options)
            opened.append(sum(file.path.startswith(str(tmp_path)) for file in process.open_files()))
        return fd

    monkeypatch.setattr(os, "open", open_and_count)
    async with sr.read_records(tmp_path, max_open_files=4, buffer_size=1 << 16) as records:
        assert [record.data async for record in records] == PAYLOADS[:20] * 60
    assert len(opened) == 60 and max(opened) <= 4


async def test_a_followed_mount_may_fail_then_list_empty_then_return(tmp_path, monkeypatch, quick_retries):
    def dead(path):
        raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN), path)

    write_files(root := tmp_path / "mount", ["a"], frames([b"one"]))
    async with sr.read_records(root, follow=True, poll_interval=0.01) as records:
        assert await take(records, 1) == [b"one"]
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", dead)
            await until(lambda: records.stats.storage_errors)
            root.rename(tmp_path / "away")
            root.mkdir()
        await until(lambda: not records.stats.storage_errors and records.stats.files == 0)
        write_files(tmp_path / "away", ["a"], frames([b"one", b"two"]))
        (tmp_path / "away").replace(root)
        assert await take(records, 1) == [b"two"]


async def outage(service, stats):
    """Kill it, and bring it back once the reader has noticed."""
    service.kill()
    try:
        await until(lambda: stats.retries or stats.storage_errors, 60)
    finally:
        await anyio.to_thread.run_sync(service.start)


@pytest.mark.parametrize("follow", [False, True])
async def test_killing_the_mount_in_mid_read(s3, s3_mount, follow):
    s3.put(f"{s3_mount.url}/a", frames(PAYLOADS * 3))  # From another client, so there is no notification.
    async with sr.read_records(s3_mount.path, follow=follow, io_retries=None, **SMALL) as records:
        got = await take(records, 100)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(outage, s3_mount, records.stats)
            await anyio.lowlevel.checkpoint()
            got += await take(records, 800)
        assert got == PAYLOADS * 3
        s3.put(f"{s3_mount.url}/b", frames([b"late"]))
        if follow:
            assert await take(records, 1) == [b"late"]
        else:
            assert await anext(records, None) is None


async def test_killing_the_rclone_mount_of_a_source_in_mid_ingest(s3, rclone_mount, tmp_path):
    for name in "ab":
        s3.put(f"{rclone_mount.url}/{name}", frames(PAYLOADS))
    await until((rclone_mount.path / "b").exists, 60)
    got, stats, tuning = [], sr.Stats(), {"batch_size": 10, "io_retries": None, **SMALL}

    async def sink(batch):
        if not got:
            tasks.start_soon(outage, rclone_mount, stats)
            await anyio.lowlevel.checkpoint()
        got.extend(batch["payload"].tolist())

    async with anyio.create_task_group() as tasks:
        await sr.ingest(rclone_mount.path, sink, sr.Payloads(), state=tmp_path, stats=stats, **tuning)
    assert got == PAYLOADS * 2 and sr.sinks.stored_cursor(tmp_path).records == len(got)


async def test_killing_the_s3_server_in_mid_read(s3, s3_url):
    s3.put(f"{s3_url}/a", frames(PAYLOADS))
    s3.put(f"{s3_url}/b", frames(PAYLOADS[::-1]))
    async with sr.read_records(s3_url, io_retries=None, **SMALL) as records:
        got = await take(records, 50)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(outage, s3, records.stats)
            await anyio.lowlevel.checkpoint()
            got += [record.data async for record in records]
    assert got == PAYLOADS + PAYLOADS[::-1]
