"""What a RecordWriter leaves behind when it does not get to finish."""

import asyncio
import contextlib
import errno
import io
import os
import subprocess
import sys
import tempfile

import pytest

import streamrec as sr
from tests.support.frames import frames

CODECS = [None, "gzip", "zlib", "zstd"]
OLD, NEW = [b"old"] * 5, [b"one", b"two"]


def read(source):
    with sr.read_records(source) as records:
        return [record.data for record in records]


def read_until_cut(source):
    found = []
    with pytest.raises(sr.TruncatedError), sr.read_records(source) as records:
        found.extend(record.data for record in records)
    return found


def interrupt(target, codec, *, flush=False, error=KeyError):
    with pytest.raises(error), sr.RecordWriter(target, codec) as writer:
        writer.write(NEW[0])
        if flush:
            writer.flush()
        writer.write(NEW[1])
        raise error


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", f"import os, sys, streamrec as sr\n{code}", *arguments], capture_output=True
    )


@pytest.fixture
def path(tmp_path):
    with sr.RecordWriter(tmp_path / "file", "gzip") as writer:
        writer.write_many(OLD)
    return tmp_path / "file"


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_an_exception_keeps_the_old_file_and_makes_no_new_one(path, error, caplog):
    interrupt(path, None, error=error)
    interrupt(path.with_name("new"), "gzip", error=error)
    assert read(path) == OLD
    assert sorted(os.listdir(path.parent)) == [".file.srindex", "file"]
    assert ("was not finished" in caplog.text) == (error is SystemExit)


@pytest.mark.anyio
@pytest.mark.parametrize("has_entered", [False, True])
async def test_a_cancelled_task_keeps_the_old_file(path, has_entered):
    entered = asyncio.Event()

    async def write():
        async with sr.RecordWriter(path) as writer:
            await writer.awrite(b"new")
            entered.set()
            await asyncio.Event().wait()

    before, task = path.read_bytes(), asyncio.create_task(write())
    await (entered.wait() if has_entered else asyncio.sleep(0))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert path.read_bytes() == before
    assert sorted(os.listdir(path.parent)) == [".file.srindex", "file"]


@pytest.mark.parametrize("codec", CODECS)
def test_what_others_can_already_see_ends_truncated(path, codec):
    interrupt(path, codec, flush=True)
    assert read_until_cut(path) == NEW
    assert os.listdir(path.parent) == ["file"]
    interrupt(buffer := io.BytesIO(), codec)
    assert read_until_cut(buffer.getvalue()) == NEW


@pytest.mark.parametrize("codec", ["", "GZIP", "ZLIB"])
def test_tensorflow_sees_the_cut_too(tf, path, codec):
    interrupt(path, codec, flush=True)
    with pytest.raises(tf.errors.DataLossError):
        list(tf.data.TFRecordDataset(str(path), codec))


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_a_killed_writer_leaves_nothing_that_looks_whole(path, codec):
    code = """
writers = [sr.RecordWriter(target, sys.argv[2]) for target in (sys.argv[1], open(1, "wb", 0))]
for writer in writers:
    writer.write_many([bytes(1 << 20)] * 3)
os.kill(os.getpid(), 9)"""
    piped = python(code, path, codec).stdout
    assert read(path.parent) == OLD
    assert len(read_until_cut(piped)) >= 2


@pytest.mark.parametrize("can_rename", [True, False])
def test_a_follower_reads_what_is_flushed_while_the_writer_is_open(tmp_path, monkeypatch, can_rename):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "this mount has no rename")

    if not can_rename:
        monkeypatch.setattr(os, "replace", refuse)
    with (
        sr.RecordWriter(tmp_path / "file", "gzip") as writer,
        sr.read_records(tmp_path, follow=True, poll_interval=0.01) as records,
    ):
        for payload in NEW:
            writer.write(payload)
            writer.flush()
            assert next(records).data == payload
    assert read(tmp_path) == NEW
    assert sorted(os.listdir(tmp_path)) == [".file.srindex", "file"]


def test_links_permissions_and_open_temporary_files_survive(path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to("file")
    with tempfile.NamedTemporaryFile(dir=path.parent) as temporary:
        for target in link, temporary.name:
            with sr.RecordWriter(target) as writer:
                writer.write_many(NEW)
        assert temporary.read() == path.read_bytes() == frames(NEW)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


def test_a_forgotten_writer_of_a_program_that_crashed_ends_truncated(path):
    python("writer = sr.RecordWriter(sys.argv[1]); writer.write_many([b'one', b'two']); 1 / 0", path)
    assert read_until_cut(path) == NEW


def test_writers_in_globals_are_quiet_at_exit_with_torch(tmp_path):
    pytest.importorskip("torch")
    code = """
import torch
os.chdir(sys.argv[1])
unused, forgotten = sr.RecordWriter("unused"), sr.RecordWriter("forgotten", "gzip")
forgotten.write_many([b"one", b"two"])
with sr.RecordWriter("closed") as closed:
    closed.write_many([b"one", b"two"])
torch.callback = lambda: closed  # As a hook does, this keeps the globals alive while modules are torn down.
sys.kept = list(sys.modules.values())"""
    done = python(code, tmp_path)
    assert (done.returncode, done.stderr) == (0, b"")
    assert read(tmp_path / "forgotten") == read(tmp_path / "closed") == NEW


def test_a_failed_index_leaves_the_old_one(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    with contextlib.chdir(path.parent), pytest.raises(OSError, match=r"full: '\.file\.srindex'"):
        sr.write_index("file")
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
