"""`status` shows what is not yet safe to delete."""

import json
import os

import pytest

import streamrec as sr
from tests.support.commands import run
from tests.support.mock_bucket import MockBucket
from tests.support.s3 import ACCESS_KEY, SECRET_KEY
from tests.support.sinks import FEATURES, append, example, tree


def ingest(source, dest, **options):
    sr.ingest_blocking(source, sr.sinks.Safetensors(dest), FEATURES, **options)


def pending(dest, *flags):
    files = json.loads(run("status", dest, "--pending", "--json", *flags).stdout)["files"]
    return {each["file"]: each["state"] for each in files}


def test_what_has_come_since_the_last_commit_is_pending(tmp_path, monkeypatch):
    source, dest = tmp_path / "in", tmp_path / "out"
    for number, name in enumerate(("kept", "grown", "modified", "removed")):
        append(source / name, [number])
    monkeypatch.chdir(tmp_path)
    ingest("in", dest, exclude="*.txt")
    monkeypatch.chdir(dest)
    assert pending(dest) == {}

    append(source / "grown", [10])
    append(source / "day/new", [11])
    (source / "notes.txt").touch()
    (source / "removed").unlink()
    os.utime(append(tmp_path / "other", [12]), (0, 0))
    (tmp_path / "other").replace(source / "modified")
    assert pending(dest) == {"day/new": "new", "grown": "grown", "modified": "modified"}
    assert pending(dest, "--no-check-source") == {}
    [grown] = [each for each in sr.sinks.status(dest).files if each.file == "grown"]
    assert (grown.records, grown.size) == (1, 2 * grown.offset)

    ingest(source, dest, exclude="*.txt")
    assert pending(dest) == {}


def test_each_shard_shows_its_own_new_files(tmp_path):
    sources = [append(tmp_path / folder / "first", [number]).parent for number, folder in enumerate("ab")]
    for index in range(2):
        append(sources[0] / f"second{index}", [2 + index])
    for index in range(2):
        ingest(sources, tmp_path / f"out{index}", shard=(index, 2))
    for number in range(10):
        append(sources[number % 2] / f"new{number}", [10 + number])
    for index in range(2):
        dest = tmp_path / f"out{index}"
        known, new = set(sr.sinks.stored_cursor(dest).files), set(pending(dest))
        ingest(sources, dest, shard=(index, 2))
        assert 0 < len(new) < 10 and set(sr.sinks.stored_cursor(dest).files) - known == new


def test_a_source_that_is_absent_does_not_pass_for_one_with_nothing_pending(tmp_path):
    ingest(append(tmp_path / "in/a", [0]).parent, tmp_path / "out")
    (tmp_path / "in").rename(tmp_path / "away")
    assert "in does not exist" in run("status", tmp_path / "out").stderr
    assert "--no-check-source" in run("status", tmp_path / "out", "--pending", status=1).stderr
    assert pending(tmp_path / "out", "--no-check-source") == {}


def test_a_source_with_its_own_options_is_listed_only_with_them(tmp_path, bucket):
    with MockBucket() as other:
        options = {"endpoint": other.endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        with sr.RecordWriter(f"{other.url}/a", storage_options=options) as writer:
            writer.write(example(id=0))
        ingest(other.url, tmp_path / "out", storage_options=options)
        with sr.RecordWriter(f"{other.url}/b", storage_options=options) as writer:
            writer.write(example(id=1))
        assert "storage options" in run("status", tmp_path / "out", "--pending", status=1).stderr
        flags = [f"--source-storage-option={name}={value}" for name, value in options.items()]
        assert pending(tmp_path / "out", *flags) == {"b": "new"}
    assert not bucket.requests
    assert not any(SECRET_KEY.encode() in data for data in tree(tmp_path / "out").values())


@pytest.mark.parametrize("state", ["lost", "changed"])
def test_files_whose_records_will_never_be_read_are_shown(tmp_path, state):
    path, options = (
        append(tmp_path / "in/a", [0]),
        {"on_error": "skip_file", "files": "immutable", "settle": 0},
    )
    append(tmp_path / "in/b", [1])
    if state == "lost":
        append(path, [0.5, 2])
    ingest(path.parent, tmp_path / "out", **options)
    path.unlink() if state == "lost" else append(path, [3])
    ingest(path.parent, tmp_path / "out", **options)
    assert pending(tmp_path / "out") == {"a": state}
