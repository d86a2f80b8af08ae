import errno
import io
import os
import threading
import time

import pytest

import streamrec as sr
from streamrec.discovery._source import Source, glob
from streamrec.ingestion._feed import SAMPLE_PARTS
from streamrec.storage import _blocking
from streamrec.storage._retry import Policy
from tests.support.storage import names_of, write_files

CLUTTER = [
    ".hidden", "_SUCCESS", "a.srindex", "a.idx", "a.tfindex", "a.crc", "info.json", "notes.txt", "LICENSE",
    "a.tmp", "a.part", "a_.gstmp", "a._COPYING_", "_temporary/0/a", ".git/a", "beam-temp-a-1f/a",
    "lost+found/a",
]  # fmt: skip


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*"])
def test_clutter_is_left_out_and_the_rest_sorted(tmp_path, pattern):
    write_files(tmp_path, ["b", "a", "sub/c", "sub.json/d", *CLUTTER])
    os.mkfifo(tmp_path / "fifo")
    assert names_of(f"{tmp_path}/{pattern}") == ["a", "b", "sub.json/d", "sub/c"]


def test_what_is_spelled_out_is_not_left_out(tmp_path):
    write_files(tmp_path, ["a", "b.bak", *CLUTTER])
    assert names_of(tmp_path / "notes.txt") == names_of(tmp_path / "*.txt") == ["notes.txt"]
    assert names_of(tmp_path, include="*.txt") == ["notes.txt"]
    assert names_of(tmp_path / "_temporary*") == ["_temporary/0/a"]
    assert names_of(tmp_path, exclude="*.bak") == ["a"]
    assert names_of(tmp_path, exclude=[]) == sorted(["a", "b.bak", *CLUTTER])


def test_filters_match_names_or_paths(tmp_path):
    write_files(tmp_path, ["a.gz", "x/b.gz", "x/c", "y/d.gz"])
    assert names_of(tmp_path, include="*.gz", exclude="y") == ["a.gz", "x/b.gz"]
    assert names_of(tmp_path, include=["x/*", "a*"]) == ["a.gz", "x/b.gz", "x/c"]
    assert names_of(tmp_path, include="**/*.gz") == names_of(tmp_path / "**/*.gz")
    assert names_of(tmp_path / "?/*.gz") == ["x/b.gz", "y/d.gz"]


def test_a_path_that_exists_is_no_pattern(tmp_path):
    write_files(tmp_path, ["a[1]", "a1", "d[1]/x", "d1/y", "s@1", "s-00000-of-00001"])
    assert [names_of(tmp_path / name) for name in ("a[1]", "d[1]", "s@1")] == [["a[1]"], ["x"], ["s@1"]]


def test_any_name_is_listed(tmp_path):
    names = sorted(["a b", "new\nline", "é", os.fsdecode(b"\xff"), "100%"])
    write_files(tmp_path, names)
    assert names_of(tmp_path) == names_of(tmp_path / "*") == names_of(tmp_path.as_uri()) == names


def test_names_survive_a_move_and_new_files(tmp_path):
    write_files(tmp_path / "old", ["a/x", "b/x", "c"])
    assert names_of([tmp_path / "old" / name for name in ("b", "a/*", "c", "c")]) == [
        "b/x",
        "a/x",
        "c",
        "c//2",
    ]
    (tmp_path / "old").rename(tmp_path / "new")
    write_files(tmp_path / "new", ["b/c", "0"])
    moved = names_of([tmp_path / "new" / name for name in ("0", "b", "a/*", "c", "c")])
    assert moved == ["0", "b/c", "b/x", "a/x", "c", "c//2"]


def test_shard_spec(tmp_path):
    shards = [f"t-0000{i}-of-00003.gz" for i in range(3)]
    write_files(tmp_path, [*shards, "t-00000-of-00002.gz", shards[0] + ".srindex"])
    assert names_of(tmp_path / "t@3.gz") == shards
    (tmp_path / shards[1]).unlink()
    with pytest.raises(FileNotFoundError, match=r"t@3\.gz has only 2 .*missing.*t-00001-of-00003"):
        names_of(tmp_path / "t@3.gz")


@pytest.mark.parametrize("name", ["missing", "*.gz", "t@2", "empty", "file/under"])
def test_no_match_is_an_error_unless_allowed(tmp_path, name):
    write_files(tmp_path, ["file", "empty/_SUCCESS"])
    with pytest.raises(FileNotFoundError) as raised:
        names_of([tmp_path / "file", tmp_path / name])
    assert raised.value.filename == str(tmp_path / name)
    assert Source(tmp_path / name).list_blocking(missing_ok=True) == []


def test_tfds_splits_are_not_mixed(tmp_path):
    shards = [f"mnist/3.0.1/mnist-{split}.tfrecord-00000-of-00001" for split in ("test", "train")]
    write_files(tmp_path, [*shards, "mnist/3.0.1/dataset_info.json"])
    with pytest.raises(sr.Error, match=r"test is '.*mnist-test\.tfrecord-\*', train is") as raised:
        names_of(tmp_path)
    assert len(names_of(str(raised.value).split("'")[1])) == 1
    assert names_of(tmp_path, include="*-train.*") == shards[1:]


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    write_files(tmp_path, ["in/a", "other/b"])
    (tmp_path / "in/self").symlink_to(".")
    (tmp_path / "in/out").symlink_to("../other")
    (tmp_path / "other/back").symlink_to("../in")
    assert names_of(tmp_path / "in") == ["a", "out/b"]
    (tmp_path / "in/broken").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match="link leads to no file"):
        names_of(tmp_path / "in")


def test_an_unreadable_subfolder_is_an_error(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if "locked" in str(path):  # Root may read anything, so the refusal is injected.
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    write_files(tmp_path, ["a", "locked/b"])
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(PermissionError, match="locked"):
        names_of(tmp_path)
    assert names_of(tmp_path, exclude="locked") == ["a"]


@pytest.mark.anyio
async def test_the_listing_deadline_is_for_progress(tmp_path, monkeypatch):
    write_files(tmp_path, (f"{i}/a" for i in range(40)))
    real, released = os.stat, threading.Event()
    monkeypatch.setattr(os, "stat", lambda *args, **options: time.sleep(0.02) or real(*args, **options))
    assert len(await Source(tmp_path).list(Policy(timeout=0.6, retries=0))) == 40
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="io_timeout"):
        patch.setattr(os, "scandir", lambda path: released.wait())
        await Source(tmp_path).list(Policy(timeout=0.1, retries=0))
    released.set()


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (3, TypeError, "not int"),
        ([None], TypeError, "not NoneType"),
        (io.StringIO(), TypeError, "binary mode"),
        ("", ValueError, "not a path"),
        ("ftp://host/a", ValueError, "ftp:// is not supported"),
    ],
)
def test_wrong_sources_are_refused_at_once(source, kind, message):
    with pytest.raises(kind, match=message):
        Source(source)


def test_would_list(tmp_path):
    write_files(tmp_path, ["in/a", "elsewhere/b"])
    (tmp_path / "in/link").symlink_to("../elsewhere")
    folder = Source(tmp_path / "in")
    assert all(
        folder.would_list(tmp_path / name, SAMPLE_PARTS)
        for name in ("in", "in/out", "in/x/../y", "elsewhere/out")
    )
    assert not any(folder.would_list(tmp_path / name, SAMPLE_PARTS) for name in ("in2", "in/.out", "."))
    assert Source(tmp_path / "in/*.tfrecord").would_list(tmp_path / "in", SAMPLE_PARTS)
    assert Source(tmp_path / "in/part-*-*").would_list(tmp_path / "in", SAMPLE_PARTS)
    assert Source(tmp_path / "in", include="*.zz").would_list(tmp_path / "in/out", SAMPLE_PARTS)
    assert not Source(tmp_path / "in/*.tfrecord").would_list(tmp_path / "in/out", SAMPLE_PARTS)
    assert not Source(tmp_path / "in", exclude="out").would_list(tmp_path / "in/out", SAMPLE_PARTS)


def test_what_can_be_read_only_once_cannot_be_given_twice(tmp_path):
    async def chunks():
        yield b""

    os.mkfifo(tmp_path / "fifo")
    for pipe in ("-", tmp_path / "fifo", chunks()):
        with pytest.raises(ValueError, match="is given twice"):
            names_of([pipe, b"", pipe])
    assert names_of([chunks(), chunks()]) == ["<stream>", "<stream>//2"]


def test_blocking_access(tmp_path, mount):
    path = tmp_path / "a"
    path.write_bytes(bytes(range(100)))
    with _blocking.open_random(path) as file:
        assert file.read_at(10, 2) == b"\x0a\x0b"
        mount.fail(errno.ESTALE, after=0, times=2)
        assert file.read_at(98, 1 << 60) == b"\x62\x63"
        assert file.read_at(1 << 63, 1) == file.read_at(0, 0) == b""
    assert _blocking.read_bytes(path, 100) == bytes(range(100))
    with pytest.raises(sr.LimitError, match="99 bytes"):
        _blocking.read_bytes(path, 99)
    with pytest.raises(IsADirectoryError):
        _blocking.open_random(tmp_path)
    assert (_blocking.list_dir(tmp_path), glob(tmp_path / "?")) == (["a"], [str(path)])


@pytest.mark.parametrize("as_list", [False, True])
def test_slow_stats_overlap(tmp_path, monkeypatch, as_list):
    def stat(path, real=os.stat):
        threads.add(threading.get_ident())
        time.sleep(0.03)
        return real(path)

    names, threads = [f"{i:02}" for i in range(30)], set()
    write_files(tmp_path, names)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat)
        assert names_of([tmp_path / name for name in names] if as_list else tmp_path) == names
    assert len(threads) > 4
