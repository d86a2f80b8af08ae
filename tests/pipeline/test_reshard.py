"""Changing the number of shards through `start_from`."""

import asyncio
import contextlib
import itertools
import random

import pytest

import streamrec as sr
from tests.support.commands import run
from tests.support.shards import ID, append_ids, write_shards
from tests.support.sinks import committed_ids

pytestmark = pytest.mark.anyio

QUICK = {"follow": True, "poll_interval": 0.005, "max_latency": 0, "commit_interval": 0.02}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def running(source, sinks, **options):
    stop, stats = asyncio.Event(), [sr.Stats() for _ in sinks]
    async with asyncio.TaskGroup() as jobs:
        for index, sink in enumerate(sinks):
            own = {"shard": (index, len(sinks)), "stats": stats[index]}
            jobs.create_task(sr.ingest(source, sink, ID, stop=stop, **own | QUICK | options))
        try:
            yield stats
        finally:
            stop.set()


@pytest.mark.parametrize("case", ["growing", "cleaned", "one table"])
async def test_one_shard_becomes_two_and_then_three_while_files_arrive(tmp_path, case):
    options = {"files": "immutable", "settle": 0, "after_commit": "delete"} if case == "cleaned" else {}
    table = tmp_path / "table"
    if case == "one table":
        pytest.importorskip("deltalake", reason="needs the delta extra")
    sources, chance, written = [tmp_path / "a", tmp_path / "b"], random.Random(0), []
    for folder in sources:
        folder.mkdir()

    async def write():
        for number in itertools.count():
            folder = chance.choice(sources)
            append_ids(
                folder / ".new" if options else folder / str(chance.randrange(20 + number // 4)), [number]
            )
            if options:
                (folder / ".new").rename(folder / str(number))
            written.append(number)
            await asyncio.sleep(0.002)

    writer, old, every, rows = asyncio.create_task(write()), None, [], 0
    for count in (1, 2, 3):
        new = [tmp_path / f"{index}-of-{count}" for index in range(count)]
        sinks = list(map(sr.sinks.TFRecord, new))
        every += new
        if case == "one table":
            sinks, every = [sr.sinks.Delta(table) for _ in new], [table]
            new = [table / "_streamrec" / f"writer-{dest.name}" for dest in new] if old else [table]
        async with running(sources, sinks, start_from=old, **options) as stats:
            await until(lambda: all(each.rows_written > 15 for each in stats))
            if count == 3:
                writer.cancel()
                await until(lambda: rows + sum(each.rows_written for each in stats) >= len(written))  # noqa: B023
        old, rows = new, rows + sum(each.rows_written for each in stats)
    assert sorted(i for dest in every for i in committed_ids(dest)) == written


def test_resharding_and_cleaning_up_on_the_command_line(tmp_path):
    ids, source = write_shards(tmp_path / "in", [2] * 8), tmp_path / "in"
    for index in range(2):
        to = ["--to", tmp_path / f"old{index}", "--format", "tfrecord"]
        run("ingest", source, *to, "--shard", f"{index}/2", "--limit", 3)
    origins = ["--start-from", tmp_path / "old0", "--start-from", tmp_path / "old1"]
    clean_up = ["--after-commit", "move", "--move-to", tmp_path / "done", "--retain", 0]
    run("ingest", source, "--to", tmp_path / "new", "--format", "tfrecord", *origins, *clean_up)
    assert sorted(i for dest in ("old0", "old1", "new") for i in committed_ids(tmp_path / dest)) == ids
    assert (list(source.iterdir()), len(list((tmp_path / "done").iterdir()))) == ([], 8)


async def test_every_old_shard_is_needed_and_the_count_can_fall(tmp_path):
    ids, old = write_shards(tmp_path / "in", [2] * 12), [tmp_path / str(index) for index in range(3)]
    for index, dest in enumerate(old):
        await sr.ingest(tmp_path / "in", sr.sinks.TFRecord(dest), ID, shard=(index, 3), limit=3)

    async def go_on(start_from):
        await sr.ingest(tmp_path / "in", sr.sinks.TFRecord(tmp_path / "new"), ID, start_from=start_from)

    for wrong in (old[:2], [*old[:2], old[1]]):
        with pytest.raises(sr.CursorError, match="each of its old shards"):
            await go_on(wrong)
    with pytest.raises(sr.CursorError, match="start_from set to all"):
        await go_on(old[:1])
    await go_on([sr.sinks.stored_cursor(old[2]), *old[:2]])
    assert sorted(i for dest in (*old, tmp_path / "new") for i in committed_ids(dest)) == ids


async def test_a_destination_keeps_its_shard(tmp_path):
    write_shards(tmp_path / "in", [1] * 4)
    await sr.ingest(tmp_path / "in", sr.sinks.TFRecord(tmp_path / "out"), ID)
    with pytest.raises(sr.CursorError, match="shard was 0 of 1"):
        await sr.ingest(tmp_path / "in", sr.sinks.TFRecord(tmp_path / "out"), ID, shard=(0, 2))


@pytest.mark.parametrize("lock", ["auto", "lease"])
async def test_start_from_is_refused_while_the_old_job_runs(tmp_path, monkeypatch, lock):
    monkeypatch.setattr("streamrec.commit._log_thread._LOCK_ATTEMPTS", 1)
    write_shards(tmp_path / "in", [1])
    async with running(
        tmp_path / "in", [sr.sinks.TFRecord(tmp_path / "old", lock=lock, lease_timeout=4)]
    ) as stats:
        await until(lambda: stats[0].rows_written)
        with pytest.raises(sr.SinkError, match="still runs"):
            await sr.ingest(
                tmp_path / "in", sr.sinks.TFRecord(tmp_path / "new"), ID, start_from=tmp_path / "old"
            )
    assert sr.sinks.stored_cursor(tmp_path / "new") is None
