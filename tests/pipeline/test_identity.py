"""What is inferred about renamed, copied, rewritten and removed files, and what is said of it."""

import json
import os
import shutil
from pathlib import Path

import pytest

import streamrec as sr
from tests.support.frames import flip, frames
from tests.support.ingesting import Memory
from tests.support.shards import append_ids, numbered, write_ids, write_shards

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("clock")]

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def sink():
    return Memory()


def counts(stats):
    names = ("renames", "copies", "rewrites", "links", "files_lost", "files_changed")
    return {name: getattr(stats, name) for name in names if getattr(stats, name)}


@pytest.mark.parametrize("draft", ["a.3fA9c1De", "a.58203917", "other"])
async def test_a_longer_file_is_renamed_over_a_known_name(tmp_path, sink, draft):
    write_ids(tmp_path / "a", range(5))
    await sink.run(tmp_path)
    write_ids(tmp_path / draft, range(50))
    await sink.run(tmp_path)
    (tmp_path / draft).rename(tmp_path / "a")
    await sink.run(tmp_path)
    copied = range(5) if draft == "other" else []
    assert sorted(sink.ids) == sorted([*range(50), *copied]) and sink.states == {"a": "done"}


async def test_an_upload_in_place_that_stalls(tmp_path, sink, clock):
    path = write_ids(tmp_path / "a", range(100))
    await sink.run(tmp_path)
    write_ids(path, range(60))
    clock.advance(30)
    assert (await sink.run(tmp_path), list(sink.stats.held)) == ([], [str(path)])
    path.write_bytes(frames(numbered(range(70)))[:-3])
    clock.advance(86400)
    assert await sink.run(tmp_path) == []
    write_ids(path, range(101))
    assert (await sink.run(tmp_path), counts(sink.stats)) == ([100], {})


async def test_a_shorter_file_that_begins_alike_is_new(tmp_path, sink, clock):
    path = write_ids(tmp_path / "a", range(10))
    await sink.run(tmp_path)
    write_ids(path, [0, 11, 12])
    assert (await sink.run(tmp_path), counts(sink.stats)) == ([0, 11, 12], {"rewrites": 1})
    write_ids(path, [0, 11])
    assert await sink.run(tmp_path) == []
    clock.advance(61)
    assert await sink.run(tmp_path) == [0, 11]


@pytest.mark.parametrize(("count", "first"), [(1, 0), (5, 0), (100, 100)])
async def test_a_new_file_begins_like_one_that_was_deleted_earlier(tmp_path, sink, clock, count, first):
    write_ids(tmp_path / "monday", range(count))
    await sink.run(tmp_path)
    (tmp_path / "monday").unlink()
    await sink.run(tmp_path)
    clock.advance(3)
    clock.stamp(write_ids(tmp_path / "tuesday", range(count + 2)))
    assert await sink.run(tmp_path) == list(range(first, count + 2))


async def test_a_file_that_comes_back_later_under_another_name(tmp_path, sink, clock):
    write_ids(tmp_path / "a", range(5))
    await sink.run(tmp_path)
    append_ids((tmp_path / "a").rename(tmp_path / ".away"), [5])
    await sink.run(tmp_path)
    clock.advance(3600)
    (tmp_path / ".away").rename(tmp_path / "b")
    assert (await sink.run(tmp_path), counts(sink.stats)) == ([5], {"renames": 1})


@pytest.mark.parametrize("seconds", [5, 11])
async def test_a_move_by_copying_has_ten_seconds(tmp_path, sink, clock, seconds):
    path = write_ids(tmp_path / "a", range(10))
    async with sink.following(tmp_path):
        await sink.until(lambda: sink.ids)
        os.rename(shutil.copy(path, tmp_path / ".b"), tmp_path / "b")
        await sink.until(lambda: sink.stats.held)
        clock.advance(seconds)
        await sink.until(lambda: seconds < 10 or len(sink.ids) == 20)
        path.unlink()
        await sink.until(lambda: sink.states.get("b") == "done")
    expected = (10, {"renames": 1}) if seconds < 10 else (20, {"copies": 1})
    assert (len(sink.ids), counts(sink.stats)) == expected


@pytest.mark.parametrize("is_copy", [False, True])
async def test_a_file_with_only_the_first_record_of_another_is_given_a_moment(tmp_path, sink, clock, is_copy):
    path = write_ids(tmp_path / "a", range(10))
    await sink.run(tmp_path)
    write_ids(tmp_path / "b", [0])
    clock.meanwhile = lambda: is_copy and path.exists() and path.rename(tmp_path / "b")
    assert await sink.run(tmp_path) + await sink.run(tmp_path) == ([] if is_copy else [0])


NINE = frames(numbered(range(9)))


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(
    ("damaged", "unread"),
    [
        (flip(NINE, 14), 0),
        (flip(NINE, len(NINE) // 2), 4),
        (flip(NINE, len(NINE) - 6), None),
        (NINE + b"x" * 400, None),
    ],
    ids=["first", "middle", "last", "junk at the end"],
)
async def test_mending_skipped_damage_repeats_nothing(tmp_path, sink, damaged, unread, follow):
    (tmp_path / "a").write_bytes(damaged)
    await sink.run(tmp_path, on_error="skip")
    write_ids(tmp_path / ".a", range(12)).rename(tmp_path / "a")
    if follow:
        async with sink.following(tmp_path, on_error="skip"):
            await sink.until(lambda: 11 in sink.ids)
    await sink.run(tmp_path, on_error="skip", after_commit="delete", retain=0)
    assert sink.ids == [number for number in range(12) if number != unread]
    assert (tmp_path / "a").exists() == (unread is not None)


@pytest.mark.parametrize("ids", [[20, *range(1, 9)], [*range(8), 20]])
async def test_other_content_in_the_place_of_a_damaged_file_is_new(tmp_path, sink, ids):
    (tmp_path / "a").write_bytes(flip(NINE, len(NINE) // 2))
    await sink.run(tmp_path, on_error="skip")
    write_ids(tmp_path / "a", ids)
    assert await sink.run(tmp_path, on_error="skip") == sorted(ids)


async def half_read(sink, folder):
    write_ids(folder / "a", range(100))
    assert await sink.run(folder, limit=10) == list(range(10))


async def quarantined(sink, folder):
    (folder / "a").write_bytes(flip(frames(numbered(range(100))), 900))
    await sink.run(folder, on_error="skip_file")


@pytest.mark.parametrize("begin", [half_read, quarantined])
@pytest.mark.parametrize("follow", [False, True])
async def test_a_file_that_is_removed_too_early_is_reported_once(
    tmp_path, sink, clock, caplog, begin, follow
):
    await begin(sink, tmp_path)
    (tmp_path / "a").unlink()
    if follow:
        async with sink.following(tmp_path):
            await sink.caught_up()
            clock.advance(11)
            await sink.until(lambda: sink.states["a"] == "lost")
    else:
        await sink.run(tmp_path)
    assert (sink.states, counts(sink.stats)) == ({"a": "lost"}, {"files_lost": 1})
    await sink.run(tmp_path)
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert len(errors) == 1 and errors[0].startswith(f"{tmp_path / 'a'} was removed")


async def test_a_half_read_file_is_not_lost_by_a_rename_or_a_pattern(tmp_path, sink):
    await half_read(sink, tmp_path)
    await sink.run(tmp_path, exclude="a")
    assert sink.states == {"a": "reading"}
    (tmp_path / "a").rename(tmp_path / "b")
    assert (await sink.run(tmp_path), counts(sink.stats)) == (list(range(10, 100)), {"renames": 1})


async def test_a_half_read_file_that_is_overwritten_is_lost(tmp_path, sink):
    await half_read(sink, tmp_path)
    write_ids(tmp_path / "a", [500])
    assert (await sink.run(tmp_path), counts(sink.stats)) == ([500], {"rewrites": 1, "files_lost": 1})


async def test_an_emptied_folder_is_no_error_and_a_missing_one_is(tmp_path, sink):
    write_shards(tmp_path / "in", [1])
    await sink.run(tmp_path / "in")
    (tmp_path / "in" / "part-0000").unlink()
    assert await sink.run(tmp_path / "in") == []
    (tmp_path / "in").rmdir()
    with pytest.raises(FileNotFoundError):
        await sink.run(tmp_path / "in")


async def test_immutable_files_settle_and_are_read_once(tmp_path, sink, clock, caplog):
    path = write_ids(tmp_path / "a", range(3))
    async with sink.following(tmp_path, files="immutable", settle=600):
        await sink.caught_up()
        clock.advance(500)
        append_ids(path, [3])
        await sink.caught_up()
        clock.advance(500)
        await sink.caught_up()
        assert sink.ids == []
        clock.advance(101)
        await sink.until(lambda: len(sink.ids) == 4)
    clock.stamp(path)
    shutil.copy(path, tmp_path / "b")
    assert (await sink.run(tmp_path, files="immutable"), counts(sink.stats)) == ([0, 1, 2, 3], {})
    append_ids(path, [4])
    write_ids(tmp_path / "b", [5])
    assert (await sink.run(tmp_path, files="immutable"), counts(sink.stats)) == ([], {"files_changed": 2})
    assert sink.states == {"a": "changed", "b": "changed"} and "has changed since it was read" in caplog.text


async def test_immutable_files_of_the_same_names_in_another_folder_are_new(tmp_path, sink):
    for day in range(3):
        (tmp_path / str(day)).mkdir()
        write_ids(tmp_path / str(day) / "part", [day])
        assert await sink.run(tmp_path / str(day), files="immutable") == [day]


# Names and shards.


def fill(root, *folders):
    """Sixteen files in each folder, of one record each."""
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for file in range(16):
            write_ids(root / folder / f"f{file}", [16 * number + file])


async def run_shards(sinks, source, **options):
    runs = [await sink.run(source, shard=(n, len(sinks)), **options) for n, sink in enumerate(sinks)]
    return sorted(i for ids in runs for i in ids)


@pytest.mark.parametrize("files", ["growing", "immutable"])
async def test_sources_come_and_go_and_move(tmp_path, files):
    fill(tmp_path, "data/clicks", "data/views", "elsewhere/clicks", "data/buys")
    sinks = [Memory(), Memory()]

    async def run(*sources, root=tmp_path):
        return await run_shards(sinks, [root / source for source in sources], files=files)

    assert await run("data/clicks") == list(range(16))
    names = set(sinks[0].states)
    assert await run("data/views", "data/clicks") == list(range(16, 32))
    assert await run("data/views", "elsewhere/clicks") == list(range(32, 48))
    assert await run("data/clicks/f1*", "data/views/f3", "data/views") == []
    assert names < set(sinks[0].states) and not any(counts(sink.stats) for sink in sinks)
    assert await run("data") == list(range(48, 64))
    (tmp_path / "data").rename(tmp_path / "moved")
    assert await run("moved") == []


async def test_a_shard_that_starts_later_agrees_with_the_others(tmp_path):
    fill(tmp_path, "clicks", "views")
    sinks = [Memory(), Memory()]
    await sinks[0].run(tmp_path / "clicks", shard=(0, 2))
    await run_shards(sinks, [tmp_path / "clicks", tmp_path / "views"])
    assert sorted(sinks[0].ids + sinks[1].ids) == list(range(32))


@pytest.mark.parametrize("case", ["one-source", "two-sources"])
@pytest.mark.parametrize("added", [[], ["data/buys"], ["elsewhere/clicks"]])
async def test_sharded_ledgers_of_version_1_go_on(tmp_path, case, added):
    old = json.loads((FIXTURES / "ledgers-v1.json").read_text())[case]
    sources = [*old["sources"], *added]
    fill(tmp_path, *sources)
    sinks = [Memory(sr.Cursor.from_json(text)) for text in old["cursors"]]
    for number in range(16):
        append_ids(tmp_path / sources[0] / f"f{number}", [100 + number])
    expected = [*range(16 * len(old["sources"]), 16 * len(sources)), *range(100, 116)]
    assert await run_shards(sinks, [tmp_path / source for source in sources]) == expected
    assert await run_shards(sinks, [tmp_path / source for source in sources]) == []
