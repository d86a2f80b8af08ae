"""A ledger whose lines are packed into a table, which a start does not go through one by one."""

import random
import shutil
import zlib

import pytest

import streamrec as sr
from streamrec.discovery import _watch
from streamrec.plan._ledger import LedgerState
from streamrec.plan._line import Line
from streamrec.plan._place import Place
from streamrec.plan._table import Table
from tests.support.frames import frames
from tests.support.ingesting import Memory
from tests.support.shards import ID, append_ids, numbered, write_ids, write_shards

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("clock")]


def packed(sink):
    bookmark = sink.cursor._bookmark
    sink.cursor._bookmark = bookmark._replace(state=bookmark.state.rebuilt(bookmark.state.packed()))
    return sink


async def again(sink, source, follow, count, **options):
    """The ids of one more run, which should be `count`."""
    if not follow:
        return await sink.run(source, **options)
    before = len(sink.ids)
    async with sink.following(source, **options):
        await sink.until(lambda: len(sink.ids) >= before + count)
        await sink.caught_up()
    return sorted(sink.ids[before:])


@pytest.mark.parametrize("follow", [False, True])
async def test_what_happened_while_the_job_was_down(tmp_path, monkeypatch, follow):
    monkeypatch.setattr(_watch, "_CATCH_UP_SECONDS", 0)
    write_shards(tmp_path, [2] * 300)
    await (sink := Memory()).run(tmp_path)
    append_ids(tmp_path / "part-0001", [1001])
    append_ids(tmp_path / "part-0002", [1002])
    (tmp_path / "part-0003").rename(tmp_path / "part-0004")
    (tmp_path / "part-0005").rename(tmp_path / "renamed")
    (tmp_path / "part-0006").unlink()
    (tmp_path / "link").hardlink_to(tmp_path / "part-0007")
    write_ids(tmp_path / "new", [1000])
    assert await again(packed(sink), tmp_path, follow, 2, exclude="part-0002") == [1000, 1001]
    assert (sink.stats.renames, sink.stats.files_lost) == (2, 0)
    assert sink.cursor._bookmark.state.changes()["part-0006"].gone
    assert not follow or sink.stats.files == 299
    assert await again(packed(sink), tmp_path, follow, 1) == [1002]


@pytest.mark.parametrize("follow", [False, True])
async def test_a_copy_of_an_old_file_is_no_rename(tmp_path, follow):
    write_shards(tmp_path, [2] * 20)
    await (sink := Memory()).run(tmp_path)
    for path in sorted(tmp_path.iterdir())[:2]:
        shutil.copy(path, f"{path}-copy")
    assert await again(packed(sink), tmp_path, follow, 4, tail_timeout=1e-6) == [0, 1, 2, 3]


@pytest.mark.parametrize("follow", [False, True])
async def test_shards_in_a_bucket(s3, s3_url, follow):
    sinks = [Memory(), Memory()]
    for number in range(16):
        s3.put(f"{s3_url}/{number}", frames(numbered([number])))
    for index, sink in enumerate(sinks):
        await sink.run(s3_url, shard=(index, 2))
    for number in range(8, 24):
        s3.put(f"{s3_url}/{number}", frames(numbered([number, 100 + number])))
    for index, sink in enumerate(sinks):
        count = sum(1 + (n >= 16) for n in range(8, 24) if zlib.crc32(b"%d" % n) % 2 == index)
        await again(packed(sink), s3_url, follow, count, shard=(index, 2))
    assert sorted(sinks[0].ids + sinks[1].ids) == [*range(24), *range(108, 124)]


def test_a_table_against_a_dict():
    chance, model, state = random.Random(0), {}, LedgerState(Table(), [], 0, 0)
    for step, count in enumerate([9000, 5, 50, 2000, 5, 9000, 5], 1):
        line = Line(Place(step), step)
        changes = {f"é{n}": line if step == 1 or n % 3 else None for n in chance.sample(range(10000), count)}
        earlier, state = state, LedgerState(state.table.changed(changes), [], 0, step)
        assert state.changes_since(earlier) == {k: v for k, v in changes.items() if v != model.get(k)}
        model = {name: line for name, line in (model | changes).items() if line}
        assert dict(state.where(lambda rows: rows["size"] > 0)) == model
        assert (len(state.table), [*map(state.table.get, changes)]) == (len(model), [*changes.values()])
        stored = LedgerState.from_json({**state.to_json(None), "attached": b""}, None)
        assert dict(stored.packed()) == {name: line.packed() for name, line in model.items()}


async def test_a_packed_ledger_is_committed_to_a_bucket(s3, s3_url, tmp_path):
    write_shards(tmp_path, [1] * 3)
    await (sink := Memory()).run(tmp_path)
    await sr.ingest(tmp_path, sr.sinks.TFRecord(s3_url), ID, start_from=packed(sink).cursor)
    assert sr.sinks.stored_cursor(s3_url).files == sink.cursor.files


async def test_packed_lines_are_cleaned_up(tmp_path, monkeypatch):
    monkeypatch.setattr("streamrec.plan._ledger._SHORTEST_JOURNAL", 1)
    ids = write_shards(tmp_path, [1] * 40)
    async with (sink := Memory()).following(tmp_path, after_commit="delete", retain=0):
        await sink.until(lambda: sink.stats.files_cleaned == 40)
    assert (sorted(sink.ids), sink.states, list(tmp_path.iterdir())) == (ids, {}, [])
