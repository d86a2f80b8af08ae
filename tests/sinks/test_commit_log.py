"""The log's damage rules, compaction and stored format."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

import streamrec as sr
from streamrec.commit import _commit_log
from streamrec.commit._commit_log_format import seal
from tests.support.frames import flip
from tests.support.sinks import FEATURES, append, committed_ids, log_files, run, tree, visible_ids

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sinks-v1"
DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": lambda path: path.write_bytes(flip(path.read_bytes(), 60)),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": Path.unlink,
}


async def test_a_second_run_goes_on_and_on_unchanged_input_writes_nothing(format, source, dest):
    first = await run(source.parent, format, dest)
    assert first.records == first.rows_written == 30 and first.last_commit_time and first.commit_seconds
    before = tree(dest)
    again = await run(source.parent, format, dest)
    assert (again.records, again.commits, tree(dest)) == (0, 0, before)
    append(source, range(30, 35))
    append(source.parent / "b.tfrecord", range(35, 50))
    assert (await run(source.parent, format, dest)).rows_written == 20
    assert visible_ids(dest) == committed_ids(dest) == list(range(50))
    assert sr.sinks.stored_cursor(dest).records == 50


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_to_any_one_file_is_survived_or_refused(source, tmp_path, damage, monkeypatch):
    monkeypatch.setattr(_commit_log, "SNAPSHOT_EVERY", 4)
    append(source, range(30, 70))
    await run(source, "tfrecord", tmp_path / "whole", limit=70)
    for part in sr.sinks.committed_parts(tmp_path / "whole"):
        os.unlink(part)  # A consumer took them, so only the log knows of them.
    append(source, range(70, 80))
    names, refused = [path.name for path in log_files(tmp_path / "whole")], []
    for name in names:
        dest = shutil.copytree(tmp_path / "whole", tmp_path / name)
        DAMAGE[damage](dest / "_streamrec" / name)
        try:
            await run(source, "tfrecord", dest)
        except sr.SinkError as error:
            assert name in str(error) and visible_ids(dest) == []
            refused.append(name)
        else:
            assert visible_ids(dest) == list(range(70, 80)), name
    assert sum(name.endswith("snapshot") for name in names) == 2
    assert refused and refused == names[names.index("000000000012.snapshot") + 1 : -1]  # Not last or covered.


async def test_both_snapshots_damaged(source, dest, monkeypatch):
    monkeypatch.setattr(_commit_log, "SNAPSHOT_EVERY", 2)
    await run(source, "tfrecord", dest)
    for snapshot in log_files(dest, "*.snapshot"):
        DAMAGE["cut"](snapshot)
    for read in (sr.sinks.stored_cursor, sr.sinks.committed_parts):
        with pytest.raises(sr.SinkError, match="cannot be read"):
            read(dest)


@pytest.mark.parametrize("kept", [0, 2])
async def test_a_log_that_is_behind_its_parts_is_refused(source, dest, kept):
    await run(source, "tfrecord", dest)
    for entry in log_files(dest)[kept:]:
        entry.unlink()
    with pytest.raises(sr.SinkError, match="does not know"):
        await run(source, "tfrecord", dest)
    with pytest.raises(sr.SinkError, match="does not know"):
        sr.sinks.committed_parts(dest)
    assert visible_ids(dest) == list(range(30))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "newer streamrec"),
        ({"id": "00000000"}, "another log"),
        ({"parts": 9, "intents": [{"path": "a", "spool": "../keep", "size": 1, "crc32c": 1}]}, "malformed"),
        (
            {"intents": [{"path": "../keep", "spool": "0" * 16 + ".spool", "size": 1, "crc32c": 1}]},
            "malformed",
        ),
    ],
)
async def test_a_whole_last_entry_is_never_taken_for_torn(source, dest, change, message):
    await run(source, "tfrecord", dest)
    last = log_files(dest)[-1]
    fields = json.loads(last.read_bytes().split(b"\n")[1])
    last.write_bytes(seal(json.dumps(fields | change).encode()))
    before = tree(dest)
    with pytest.raises(sr.SinkError, match=message):
        await run(source, "tfrecord", dest)
    assert tree(dest) == before


async def test_the_log_stays_small_and_readable_while_it_is_compacted(tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", range(80))
    done, counts, errors = threading.Event(), [], []

    def watch():
        while not done.wait(0.01):
            try:
                cursor = sr.sinks.stored_cursor(dest)
                counts.append((cursor.records if cursor else 0, len(sr.sinks.committed_parts(dest))))
            except Exception as error:
                errors.append(error)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        await run(source, "tfrecord", dest, batch_size=1)
    finally:
        done.set()
        watcher.join()
    assert not errors and counts == sorted(counts) and len(set(counts)) > 2
    assert committed_ids(dest) == list(range(80))
    assert len(log_files(dest)) <= 2 * _commit_log.SNAPSHOT_EVERY + 2


async def test_an_entry_holds_only_the_files_that_changed(tmp_path, dest):
    for number in range(200):
        append(tmp_path / "in" / f"{number:03}.tfrecord", [number])
    await run(tmp_path / "in", "tfrecord", dest, batch_size=1000)
    append(tmp_path / "in" / "new.tfrecord", [200])
    before = set(log_files(dest))
    await run(tmp_path / "in", "tfrecord", dest)
    added = b"".join(path.read_bytes() for path in set(log_files(dest)) - before)
    assert b"new.tfrecord" in added and b"100.tfrecord" not in added


async def test_foreign_files_are_left_alone(format, source, dest):
    (dest / "_streamrec").mkdir(parents=True)
    names = [
        f"part-00000.{format}",
        f"part-0000000000.{format}",
        "_streamrec/my.spool",
        "_streamrec/1.commit",
    ]
    for name in names:
        (dest / name).write_text(name)
    await run(source, format, dest, limit=10)
    names.append(f"part-0000000001-0123abcd.{format}")  # A part of another destination.
    (dest / names[-1]).write_text(names[-1])
    await run(source, format, dest)
    assert committed_ids(dest) == list(range(30))
    assert [(dest / name).read_text() for name in names] == names


async def test_another_format_is_refused(source, dest):
    await run(source, "tfrecord", dest)
    with pytest.raises(sr.SinkError, match="format 'tfrecord', not 'safetensors'"):
        await run(source, "safetensors", dest)


async def test_start_from_carries_the_position_once(source, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    await run(source, "tfrecord", old)
    await run(source, "safetensors", new, start_from=old)
    assert sr.sinks.stored_cursor(new).records == 30 and committed_ids(new) == []
    shutil.rmtree(old)
    for stop in (40, 50):
        append(source, range(stop - 10, stop))
        await run(source, "safetensors", new, start_from=old)
    assert committed_ids(new) == list(range(30, 50))
    with pytest.raises(sr.SinkError, match="no commit to start from"):
        await run(source, "safetensors", tmp_path / "third", start_from=old)


async def test_start_from_publishes_the_last_commit_of_a_killed_job(format, tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    old, new = tmp_path / format, tmp_path / "new"
    assert committed_ids(old) == list(range(20)) and sr.sinks.stored_cursor(old).records == 25
    append(tmp_path / "in" / "a.tfrecord", range(25, 30))
    await run(tmp_path / "in", "safetensors", new, start_from=old)
    assert committed_ids(old) + committed_ids(new) == list(range(30))


async def test_a_start_from_of_another_read_is_not_stored(source, tmp_path, dest):
    await run(source, "tfrecord", tmp_path / "old", shard=(0, 2))
    with pytest.raises(sr.CursorError):
        await run(source, "tfrecord", dest, start_from=sr.sinks.stored_cursor(tmp_path / "old"))
    assert sr.sinks.stored_cursor(dest) is None


async def test_a_destination_of_version_1_is_continued(format, tmp_path):
    """tests/fixtures/sinks-v1 holds the records 0 to 24, with the last commit still to be published."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    dest = tmp_path / format
    assert committed_ids(dest) == list(range(20)) and sr.sinks.stored_cursor(dest).records == 25
    append(tmp_path / "in" / "a.tfrecord", range(25, 30))
    await run(tmp_path / "in", format, dest)
    assert committed_ids(dest) == list(range(30))


async def test_a_state_folder_of_version_1_is_continued(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    append(tmp_path / "in" / "a.tfrecord", range(25, 30))
    seen = []

    async def sink(batch):
        seen.extend(batch["id"])

    await sr.ingest(tmp_path / "in", sink, FEATURES, state=tmp_path / "state")
    assert seen == list(range(25, 30))


@pytest.mark.parametrize("kind", ["parquet", "delta", "direct"])
async def test_a_destination_of_version_2_is_continued(tmp_path, kind):
    """Each holds the records 0 to 19, and a commit of 20 to 24 that is half published or only proposed."""
    shutil.copytree(FIXTURES.with_name("sinks-v2"), tmp_path, dirs_exist_ok=True)
    source, dest = append(tmp_path / "in" / "a.tfrecord", range(25, 30)).parent, tmp_path / kind
    if kind == "direct":
        await run(source, "tfrecord", dest, sink_options={"compression": "gzip"})
        assert visible_ids(dest) == list(range(30)) and len(list(dest.glob("part-*"))) == 4
        assert len(sr.sinks.committed_parts(dest)) == 2
    else:
        pytest.importorskip("pyarrow" if kind == "parquet" else "deltalake", reason="needs an extra")
        options = {
            "sink_options": {"partition_by": "odd"},
            "transform": lambda b: {**b, "odd": b["id"] % 2 == 1},
        }
        assert (await run(source, kind, dest, **options)).records == 5
    assert sorted(committed_ids(dest)) == list(range(30))
