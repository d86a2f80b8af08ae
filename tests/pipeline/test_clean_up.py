"""`after_commit`: which files go, which stay, and what a kill at any step leaves."""

import asyncio
import gzip
import os
import subprocess
import sys
import threading

import pytest

import streamrec as sr
from streamrec.discovery._source import glob
from streamrec.discovery._watch import Watcher
from streamrec.ingestion import _clean_up, _remove
from streamrec.plan._recognize import Recognizer
from streamrec.plan._tracked import TrackedPlan
from tests.support.frames import flip, frames
from tests.support.ingesting import Memory
from tests.support.shards import ID, append_ids, numbered, read_ids, write_ids, write_shards
from tests.support.sinks import committed_ids

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("clock")]

DELETE = {"after_commit": "delete", "retain": 0}


@pytest.fixture
def sink():
    return Memory()


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("files", ["growing", "immutable"])
async def test_committed_files_go_with_their_lines_and_their_names_are_free(source, sink, files):
    for _ in range(2):
        ids = write_shards(source, [3, 0, 4, 5], "mixed")
        assert await sink.run(source, files=files, **DELETE) == ids
        assert (names(source), sink.states, sink.stats.files_cleaned) == ([], {}, 4)


async def test_nothing_goes_by_default_and_what_was_read_earlier_goes_later(source, sink):
    write_shards(source, [1, 1])
    await sink.run(source)
    assert len(names(source)) == 2
    (source / "part-0000").unlink()
    assert (await sink.run(source, **DELETE), names(source), sink.states) == ([], [], {})


@pytest.mark.parametrize("on_error", ["skip", "skip_file", "dead_letter"])
async def test_files_with_anything_unread_stay(source, tmp_path, on_error):
    data = frames(numbered(range(9)))
    (source / "cut").write_bytes(data[:-2])
    (source / "cut.gz").write_bytes(gzip.compress(frames(numbered(range(10, 19))))[:-30])
    (source / "rotten.gz").write_bytes(flip(gzip.compress(frames(numbered(range(20, 29)))), 40))
    (source / "damaged").write_bytes(flip(frames(numbered(range(30, 39))), 14))
    write_ids(source / "whole", range(50, 150))
    for _ in range(2):
        await sr.ingest(source, sr.sinks.TFRecord(tmp_path / "out"), ID, on_error=on_error, **DELETE)
        assert names(source) == ["cut", "cut.gz", "damaged", "rotten.gz"]


async def test_a_file_stays_until_its_last_record_is_committed(source, sink):
    write_shards(source, [5, 5])
    await sink.run(source, limit=7, **DELETE)
    assert names(source) == ["part-0001"]

    class Failing(Memory):
        async def commit(self, cursor):
            raise KeyError

    with pytest.raises(KeyError):
        await Failing(sink.cursor).run(source, **DELETE)
    assert names(source) == ["part-0001"]


async def test_growing_files_are_retained_by_default_and_each_change_starts_the_time_again(
    source, sink, clock
):
    path = write_ids(source / "a", [1])
    async with sink.following(source, after_commit="delete"):
        await sink.until(lambda: sink.ids)
        clock.advance(500)
        append_ids(path, [2])
        clock.stamp(path)
        await sink.until(lambda: len(sink.ids) == 2)
        clock.advance(500)
        await sink.caught_up()
        assert path.exists()
        clock.advance(200)
        await sink.until(lambda: not sink.states)
    assert (names(source), sink.ids, sink.stats.files_lost) == ([], [1, 2], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
async def test_a_file_that_is_open_for_writing_stays(source, sink):
    with (source / "a").open("wb", buffering=0) as file:
        file.write(frames(numbered([1])))
        await sink.run(source, **DELETE)
        file.write(frames(numbered([2])))
    assert (await sink.run(source, **DELETE), names(source)) == ([2], [])


@pytest.mark.parametrize("change", ["append", "replace", "append and then replace"])
async def test_a_change_at_the_last_moment_is_not_deleted(source, sink, monkeypatch, change):
    path, rename = write_ids(source / "a", [1]), os.rename

    def late_rename(old, new):
        monkeypatch.undo()
        append_ids(path, [2]) if "append" in change else rename(write_ids(source / ".a", [2, 3]), path)
        rename(old, new)
        if "then" in change:
            write_ids(path, [3])

    monkeypatch.setattr(_remove.os, "rename", late_rename)
    for _ in range(2):
        await sink.run(source, **DELETE)
    assert (sorted(sink.ids), names(source)) == ([1, 2] if change == "append" else [1, 2, 3], [])


async def test_a_link_is_not_read_again_when_its_twin_has_gone(source, sink):
    os.link(write_ids(source / "a", [1, 2]), source / "b")
    for _ in range(3):
        await sink.run(source, **DELETE)
    assert (sink.ids, names(source), sink.states) == ([1, 2], [], {})


async def test_a_line_outlives_a_folder_that_is_away(source, sink, monkeypatch):
    write_ids(source / "a", [1])
    with monkeypatch.context() as patch:
        patch.setattr(_remove, "_is_being_written", lambda path: os.stat(path))
        await sink.run(source, **DELETE)
    away = source.rename(source.with_name("away"))
    async with sink.following(source, tail_timeout=0.001, **DELETE):
        await sink.caught_up()
    away.rename(source)
    assert (await sink.run(source, **DELETE), names(source)) == ([], [])


async def test_a_file_that_is_renamed_during_a_pass_is_not_read_again(source):
    class Rotating(Memory):
        async def write(self, batch):
            await super().write(batch)
            if (source / "a").exists():
                (source / "a").rename(source / "a.1")

    write_ids(source / "a", [1, 2])
    sink = Rotating()
    for _ in range(2):
        await sink.run(source, **DELETE)
    assert (sink.ids, names(source), sink.states) == ([1, 2], [], {})


async def test_a_line_stays_while_the_name_that_has_taken_it_on_is_not_committed(source, sink, monkeypatch):
    write_ids(source / "a", [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(_remove, "_is_being_written", lambda path: os.stat(path))
        await sink.run(source, **DELETE)
    (source / "a").rename(source / "b")
    stop, more = asyncio.Event(), TrackedPlan.more

    async def stop_at_the_end(plan):
        while await more(plan):
            pass
        stop.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(TrackedPlan, "more", stop_at_the_end)
        await sink.run(source, stop=stop, **DELETE)
    await sink.run(source, **DELETE)
    assert sink.ids == [1, 2]


async def test_a_line_outlives_a_listing_that_fails(source, sink, monkeypatch, clock):
    async def fail(watcher):
        raise PermissionError("a folder cannot be read")

    def look(*arguments):
        looks.append(outcome := _remove.remove(*arguments))
        return outcome

    write_ids(source / "a", [1, 2])
    looks = []
    monkeypatch.setattr(_clean_up, "remove", look)
    async with sink.following(source, after_commit="delete"):
        await sink.until(lambda: sink.ids)
        with monkeypatch.context() as patch:
            patch.setattr(Watcher, "poll", fail)
            await sink.until(lambda: sink.stats.storage_errors)
            (source / "a").rename(source / "b")
            await sink.until(lambda: clock.advance(100) or len(looks) > 2 or not sink.states)
    await sink.run(source)
    assert sink.ids == [1, 2]


async def test_an_equal_file_that_comes_during_a_removal_is_no_rename(source, sink, monkeypatch):
    def remove_and_wait(*arguments):
        outcome = _remove.remove(*arguments)
        if not examined.is_set():
            write_ids(source / ".b", [1, 2]).rename(source / "b")
            examined.wait(60)
        return outcome

    async def noting(self, file, entry):
        try:
            return await recognize(self, file, entry)
        finally:
            if entry.name == "b":
                examined.set()

    examined, recognize = threading.Event(), Recognizer.recognize
    monkeypatch.setattr(_clean_up, "remove", remove_and_wait)
    monkeypatch.setattr(Recognizer, "recognize", noting)
    write_ids(source / "a", [1, 2])
    async with sink.following(source, **DELETE):
        await sink.until(lambda: sink.stats.files_cleaned == 2)
    assert (sink.ids, sink.stats.renames) == ([1, 2, 1, 2], 0)


@pytest.mark.parametrize(("sources", "to"), [(["in/in/x"], "in/in"), (["in/in", "in/b"], "in"), (["in"], "")])
async def test_no_file_is_moved_to_where_it_would_be_read_again(source, sink, tmp_path, sources, to):
    (source / "in").mkdir()
    path = write_ids(source / "in" / "x", [1])
    write_shards(source / "b", [0])
    sources = [tmp_path / each for each in sources]
    for _ in range(2):
        await sink.run(sources, after_commit="move", move_to=tmp_path / to, retain=0)
    assert (sink.ids, path.exists()) == ([1], True)
    assert "read again" in sink.stats.storage_errors[str(path)]


async def test_moving_keeps_folders_and_overwrites_nothing(source, sink, tmp_path):
    (source / "day").mkdir()
    for number in (1, 2):
        write_ids(source / "day" / "a.tfrecord", [number])
        await sink.run(source, files="immutable", after_commit="move", move_to=tmp_path / "done")
    assert (names(source), names(tmp_path / "done")) == ([], ["day/a-2.tfrecord", "day/a.tfrecord"])
    assert read_ids(tmp_path / "done") == [2, 1]


async def test_a_failure_to_clean_up_is_reported_and_stops_nothing(source, sink, tmp_path):
    write_ids(source / "a", [1])
    (tmp_path / "done").write_text("a file is in the way")
    move = {"after_commit": "move", "move_to": tmp_path / "done", "retain": 0}
    assert (await sink.run(source, **move), names(source)) == ([1], ["a"])
    assert "cannot be cleaned up" in sink.stats.storage_errors[str(source / "a")]
    (tmp_path / "done").unlink()
    assert (await sink.run(source, **move), names(source), names(tmp_path / "done")) == ([], [], ["a"])


async def test_options_that_cannot_work_are_refused(source, sink):
    write_ids(source / "a", [1])
    for options, reason in [
        ({"after_commit": "move"}, "needs move_to"),
        ({"move_to": "elsewhere"}, "goes with"),
        ({"after_commit": "move", "move_to": source / "done"}, "read them again"),
        ({"after_commit": "delete", "skip": 1}, "skip"),
    ]:
        with pytest.raises(ValueError, match=reason):
            await sink.run(source, **options)
    for other in (b"", "http://127.0.0.1:9/a"):
        with pytest.raises(ValueError, match="after_commit"):
            await sink.run(other, **DELETE)


@pytest.mark.parametrize("to", [None, "bucket", "disk"])
async def test_buckets(s3, s3_url, sink, tmp_path, to):
    for number in range(3):
        s3.put(f"{s3_url}/in/day/{number}", frames(numbered([number])))
    done = f"{s3_url}/done" if to == "bucket" else tmp_path
    move = {"after_commit": "move", "move_to": done} if to else {}
    assert await sink.run(f"{s3_url}/in", **DELETE | move) == [0, 1, 2]
    assert (glob(f"{s3_url}/in"), sink.states, await sink.run(f"{s3_url}/in")) == ([], {}, [])
    assert not to or read_ids(f"{done}/day") == [0, 1, 2]


async def test_from_a_mount_to_a_bucket(s3_mount, s3_url, sink):
    ids = write_shards(s3_mount.path / "in", [2, 2])
    assert (
        await sink.run(s3_mount.path / "in", after_commit="move", move_to=f"{s3_url}/done", retain=0) == ids
    )
    assert (names(s3_mount.path / "in"), sink.states, read_ids(f"{s3_url}/done")) == ([], {}, ids)


# Forks once for each step, since starting Python takes longer than all the rest.
KILLER = """if True:
    import itertools, os, shutil, signal, sys
    import streamrec as sr, streamrec.ingestion._ingest, streamrec.sinks._tfrecord

    def run(folder, steps):
        def deadly(call):
            def counted(*arguments, **keywords):
                if any(f"{folder}/{name}" in str(arguments) for name in ("in/", "done/")) or call is fsync:
                    next(steps) or os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments, **keywords)
            return counted

        fsync = os.fsync
        os.rename, os.link, os.unlink, os.fsync = map(deadly, (os.rename, os.link, os.unlink, os.fsync))
        sr.ingest_blocking(
            f"{folder}/in", sr.sinks.TFRecord(f"{folder}/out"), {"id": sr.Fixed("int64")},
            files=sys.argv[1], settle=0, after_commit="move", move_to=f"{folder}/done", retain=0,
        )

    for step in itertools.count():
        shutil.copytree("in", f"{step}/in")
        if not os.fork():
            run(os.path.abspath(str(step)), itertools.count(step, -1))
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            print(step)
            sys.exit(status)
"""


@pytest.mark.parametrize("files", ["growing", "immutable"])
async def test_a_kill_at_any_step(source, tmp_path, files):
    write_shards(source, [2, 2])
    command = [sys.executable, "-c", KILLER, files]
    steps = int(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)
    assert steps > 10
    for folder in (tmp_path / str(step) for step in range(steps)):
        ids = [0, 1, 2, 3]
        if not (folder / "in" / "part-0000").exists():  # A producer uses the name again.
            write_ids(folder / "in" / "part-0000", [4])
            ids.append(4)
        options = {"files": files, "after_commit": "move", "move_to": folder / "done", "retain": 0}
        await sr.ingest(folder / "in", sr.sinks.TFRecord(folder / "out"), ID, **options)
        assert sorted(committed_ids(folder / "out")) == sorted(read_ids(folder / "done")) == ids
        assert (names(folder / "in"), dict(sr.sinks.stored_cursor(folder / "out").files)) == ([], {})
