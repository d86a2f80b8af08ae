import errno
import os
import random
import shutil

import pytest

from streamrec.discovery import _watch_nodes
from streamrec.discovery._source import Source
from streamrec.discovery._watch import Watcher
from streamrec.storage._retry import Policy
from tests.support.storage import names_of, write_files

pytestmark = pytest.mark.anyio


def watch(source):
    return Watcher(Source(source), Policy(), 0.001)


async def poll(watcher):
    changes = await watcher.poll()
    return [entry.name for entry in changes.changed], sorted(changes.vanished)


async def poll_until_news(watcher):
    for _ in range(2000):
        if any(news := await poll(watcher)):
            return news
    raise AssertionError("no poll saw the change")


async def test_each_change_is_reported_once(tmp_path):
    watcher = watch(root := tmp_path / "in")
    assert await poll(watcher) == ([], [])
    write_files(root, ["b", "sub/a", "c.tmp"])
    assert await poll(watcher) == (["b", "sub/a"], [])
    assert await poll(watcher) == ([], [])
    write_files(root, ["sub/a", "sub/deep/d"], b"longer")
    (root / "c.tmp").rename(root / "c")
    (root / "b").unlink()
    assert await poll(watcher) == (["c", "sub/a", "sub/deep/d"], ["b"])
    shutil.rmtree(root / "sub")
    assert await poll(watcher) == ([], ["sub/a", "sub/deep/d"])


@pytest.mark.parametrize("items", [["a"], ["a/x"], ["*/x"], ["a", "b/*", "c/x"], ["b/s@1"]])
async def test_names_are_those_of_a_listing(tmp_path, items):
    source = [tmp_path / item for item in items]
    watcher = watch(source)
    await watcher.poll()
    write_files(tmp_path, ["a/x", "b/x", "b/s-00000-of-00001", "c/x"])
    names = sorted(names_of(source))
    assert await poll(watcher) == (names, [])
    assert [(await watch(source).look(name)).name for name in names] == names
    assert await watcher.look("unknown") is None


async def test_a_failed_poll_loses_nothing(tmp_path, monkeypatch):
    def status(path, real=_watch_nodes.file_status):
        if path.endswith("old"):
            raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")
        return real(path)

    write_files(tmp_path, ["old"])
    watcher = watch(tmp_path)
    await watcher.poll()
    write_files(tmp_path, ["new"])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="not connected"):
        patch.setattr(_watch_nodes, "file_status", status)
        await watcher.poll()
    assert await poll(watcher) == (["new"], [])


async def test_a_mount_that_was_away_between_polls_is_reported_again(tmp_path):
    write_files(tmp_path, ["in/a"])
    watcher = watch(tmp_path / "in")
    await watcher.poll()
    (tmp_path / "in").rename(tmp_path / "away")
    assert await watcher.look("a") is None
    (tmp_path / "away").rename(tmp_path / "in")
    assert await poll(watcher) == (["a"], [])


@pytest.mark.parametrize("layout", ["{}", "{0}/{0}"], ids=["one folder", "many folders"])
async def test_quiet_files_are_swept_in_turn_and_active_ones_always(tmp_path, monkeypatch, layout):
    names = [layout.format(f"{i:04}") for i in range(4000)]
    write_files(tmp_path, names)
    watcher = watch(tmp_path)
    assert await poll(watcher) == (names, [])

    looked, real = [], _watch_nodes.file_status
    monkeypatch.setattr(_watch_nodes, "file_status", lambda path: looked.append(path) or real(path))
    await watcher.poll()
    assert 0 < len(looked) < len(names) * 0.75

    write_files(tmp_path, [names[2000]], b"woken")
    assert await poll_until_news(watcher) == ([names[2000]], [])
    write_files(tmp_path, [names[2000]], b"and active")
    assert await poll(watcher) == ([names[2000]], [])

    # Bucket mounts do not update a folder's mtime.
    monkeypatch.setattr(_watch_nodes.FolderNode, "looks_changed", lambda self: False)
    write_files(tmp_path, [names[1000] + "b"])
    assert await poll_until_news(watcher) == ([names[1000] + "b"], [])


async def test_a_pipe_cannot_be_followed(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match="cannot be followed"):
        await watch(tmp_path / "fifo").poll()


async def test_many_files_come_and_go_and_are_packed(tmp_path):
    chance, watcher, present = random.Random(0), watch(tmp_path), set()
    for _ in range(12):
        toggled = {f"{n % 2}/é{n}" for n in chance.sample(range(900), chance.choice([3, 300]))}
        write_files(tmp_path, toggled - present)
        for name in toggled & present:
            (tmp_path / name).unlink()
        assert await poll(watcher) == (sorted(toggled - present), sorted(toggled & present))
        present ^= toggled
        assert {name for name in toggled if name in watcher} == toggled & present
    assert {name for _, name in watcher._local_files()} == present
    assert await poll(watcher) == ([], []) and any(node.versions.packed.chunks for node in watcher._nodes)
