"""The real rsync and AWS command line fill a folder that is followed, and each record comes once."""

import asyncio
import os
import shutil

import pytest

from tests.support.frames import frames
from tests.support.ingesting import Memory
from tests.support.shards import append_ids, numbered, write_ids

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("clock")]


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}: run .ci/install-servers")


async def call(*command):
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0


async def has_exactly(sink, clock, count):
    await sink.until(lambda: len(sink.ids) >= count)
    clock.advance(100)
    await sink.caught_up()
    assert (sorted(sink.ids), sink.stats.files_lost) == (list(range(count)), 0)


@pytest.mark.parametrize(
    "way", ["--partial", "--append", "--inplace --whole-file", "--delay-updates", "--backup --suffix=.old~"]
)
async def test_rsync(tmp_path, clock, way):
    rsync, sink = program("rsync"), Memory()
    (far := tmp_path / "far").mkdir()
    async with sink.following(tmp_path / "in"):
        for start in range(0, 300, 100):
            if start == 200:
                (far / "log").rename(far / "log.1")
                way = way.replace("--append", "--inplace")  # It would not notice that the file is another.
            append_ids(far / "log", range(start, start + 50))
            write_ids(far / f"part-{start}", range(start + 50, start + 100), "gzip")
            await call(
                rsync, "--recursive", "--times", "--checksum", *way.split(), f"{far}/", tmp_path / "in"
            )
            await has_exactly(sink, clock, start + 100)


async def test_aws_s3_sync(s3, s3_url, tmp_path, clock, monkeypatch):
    aws, sink = program("aws"), Memory()
    (config := tmp_path / "config").write_text("[default]\ns3 =\n  max_bandwidth = 1MB/s\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    folder = tmp_path / "in"
    command = [aws, "--endpoint-url", s3.endpoint, "s3", "sync", "--quiet", s3_url, folder]
    folder.mkdir()
    write_ids(folder / "a", range(100), padding=4000)
    s3.put(f"{s3_url}/a", frames(numbered(range(500), 4000)))
    async with sink.following(folder):
        await has_exactly(sink, clock, 100)
        killed = await asyncio.create_subprocess_exec(*command)
        try:
            await sink.until(
                lambda: any(item.name != "a" and item.stat().st_size for item in os.scandir(folder))
            )
        finally:
            killed.kill()
            await killed.wait()
        await sink.caught_up()
        config.write_text("")
        await call(*command)
        await has_exactly(sink, clock, 500)
