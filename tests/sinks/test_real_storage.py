"""Azurite and an rclone mount as destinations, also when they are killed."""

import asyncio
import os
import time

import pytest

import streamrec as sr
from tests.support.azurite import azure_url, azurite  # noqa: F401
from tests.support.rclone import rclone_mount  # noqa: F401
from tests.support.s3 import s3, s3_url  # noqa: F401
from tests.support.sinks import append, committed_ids, delta_ids, run, until, visible_ids

# ruff: noqa: F811
pytestmark = pytest.mark.anyio


async def test_azure_as_destination(format, source, azure_url):
    await run(source, format, azure_url + "/a b", limit=20)
    await run(source, format, azure_url + "/a b")
    assert committed_ids(azure_url + "/a b") == list(range(30))


async def test_a_delta_table_in_azure(source, azurite, azure_url, monkeypatch):
    pytest.importorskip("deltalake", reason="needs the delta extra")
    # Azurite cannot list from a given name on, which deltalake works round only when it is told.
    monkeypatch.setenv("AZURE_STORAGE_USE_EMULATOR", "true")
    monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", azurite.endpoint.rpartition("/")[0])
    await run(source, "delta", azure_url, limit=20)
    await run(source, "delta", azure_url)
    assert delta_ids(azure_url) == list(range(30))


async def test_a_large_part_in_azure(tmp_path, azurite, azure_url):
    source = append(tmp_path / "big.tfrecord", range(10), blob=os.urandom(1 << 20))
    await sr.ingest(source, sr.sinks.TFRecord(azure_url))
    assert list(map(azurite.get, sr.sinks.committed_parts(azure_url))) == [source.read_bytes()]


async def test_killing_azurite_in_mid_job(tmp_path, azurite, azure_url):
    """It comes back without the last seconds' writes, though it had confirmed them."""
    source, stats = append(tmp_path / "in.tfrecord", range(20)), sr.Stats()
    await run(source, "safetensors", azure_url)
    began = time.time()
    while not any(file.stat().st_mtime > began for file in azurite.folder.glob("*db_blob__.json")):
        await asyncio.sleep(0.05)
    append(source, range(20, 150))
    job = asyncio.create_task(run(source, "safetensors", azure_url, sink_retries=None, stats=stats))
    await until(job, lambda: stats.commits >= 3)
    azurite.kill()
    await until(job, lambda: stats.sink_retries)
    await asyncio.to_thread(azurite.start)
    await job
    assert committed_ids(azure_url) == list(range(150))


async def test_an_rclone_mount_as_destination(format, source, rclone_mount):
    await run(source, format, rclone_mount.path, limit=20)
    await run(source, format, rclone_mount.path)
    assert visible_ids(rclone_mount.path) == committed_ids(rclone_mount.url) == list(range(30))


async def test_killing_the_rclone_mount_in_mid_job(tmp_path, rclone_mount):
    source, stats = append(tmp_path / "in.tfrecord", range(200)), sr.Stats()
    job = asyncio.create_task(run(source, "safetensors", rclone_mount.path, sink_retries=None, stats=stats))
    for commits in (3, 8):
        await until(job, lambda: stats.commits >= commits)  # noqa: B023
        retries = stats.sink_retries
        rclone_mount.kill()
        await until(job, lambda: stats.sink_retries > retries)  # noqa: B023
        await asyncio.to_thread(rclone_mount.restart)
    await job
    assert visible_ids(rclone_mount.path) == committed_ids(rclone_mount.url) == list(range(200))


async def test_a_job_that_starts_before_its_mount_waits_for_it(source, rclone_mount):
    await run(source, "tfrecord", rclone_mount.path, limit=20)
    rclone_mount.close()
    stats = sr.Stats()
    job = asyncio.create_task(run(source, "tfrecord", rclone_mount.path, sink_retries=None, stats=stats))
    await until(job, lambda: stats.sink_retries >= 2)
    assert not os.listdir(rclone_mount.root)
    await asyncio.to_thread(rclone_mount.start)
    await job
    assert committed_ids(rclone_mount.url) == list(range(30))
