"""A shuffle opens a file once for each block, and must never take blocks from two contents."""

import os

import pytest

import streamrec as sr
from streamrec.storage import _disk
from tests.support.frames import frames

OLD, NEW = ([b"%b %05d" % (age, number) * 400 for number in range(150)] for age in (b"old", b"new"))
SHUFFLED = {"shuffle": True, "shuffle_bytes": 40_000, "memory_limit": 200_000, "batch_size": 10}


@pytest.fixture(params=["disk", "disk without an index", "mount", "bucket", "web"])
def stored(request, tmp_path, monkeypatch):
    """A source of one file that holds OLD, and a function that replaces its content."""
    path, index = tmp_path / "a", tmp_path / ".a.srindex"
    path.write_bytes(frames(OLD))
    if request.param != "disk without an index":
        sr.write_index(path)
    if request.param in ("bucket", "web"):
        server = request.getfixturevalue(request.param)
        files, folder = (server.objects, "out") if request.param == "bucket" else (server.files, "")
        files |= {f"{folder}/a": path.read_bytes(), f"{folder}/{index.name}": index.read_bytes()}
        return f"{server.url}/a", lambda data: files.update({f"{folder}/a": data})
    if request.param == "mount":
        request.getfixturevalue("mount")
        monkeypatch.setattr(_disk, "COARSEST_MTIME_SECONDS", -1)  # So that a new file is cached.

    def replace(data):
        mtime = path.stat().st_mtime
        (tmp_path / "next").write_bytes(data)
        os.utime(tmp_path / "next", (mtime + 0.5, mtime + 0.5))
        os.replace(tmp_path / "next", path)

    return path, replace


def read_changing(source, change, into, **options):
    with sr.read_batches(source, sr.Payloads(), **SHUFFLED, **options) as batches:
        for number, batch in enumerate(batches):
            into += batch["payload"].tolist()
            if number == 0:
                change()


@pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])
@pytest.mark.parametrize("new", [NEW, NEW * 2, NEW[:1]], ids=["as long", "longer", "shorter"])
def test_a_file_that_is_replaced_in_mid_epoch_is_an_error(stored, tmp_path, new, cached):
    (source, replace), got = stored, []
    cache_dir = tmp_path / "cache" if cached else None
    try:
        read_changing(source, lambda: replace(frames(new)), got, on_error="skip", cache_dir=cache_dir)
    except OSError as error:
        assert "was replaced" in str(error)
        assert set(got) < set(OLD)
    else:  # The cache may have had the whole of the old content by then.
        assert cached and sorted(got) == OLD


@pytest.mark.parametrize("stored", ["disk", "disk without an index", "mount"], indirect=True)
def test_a_file_that_grows_in_mid_epoch_gives_what_it_had(stored):
    (source, replace), got = stored, []
    read_changing(source, lambda: replace(frames(OLD + NEW)), got)
    assert sorted(got) == OLD
