"""`cache_dir`: what has been read once is not fetched again, and the cache can never change a result."""

import errno
import fcntl
import gzip
import hashlib
import os
import random
import subprocess
import sys
import time

import pytest

import streamrec as sr
from streamrec.engine._local import CachedFile
from streamrec.storage import _cache, _disk
from streamrec.storage._cache import PIECE, Copy
from streamrec.storage._retry import FileChanged
from streamrec.storage._settings import Cache
from tests.support.frames import frames
from tests.support.storage import payloads

PAYLOADS = [random.Random(i).randbytes(5000) for i in range(200)]
DATA = frames(PAYLOADS)


def downloads(bucket):
    """The number of reads since the last call."""
    count = sum(action == "get" and "srindex" not in key for action, key in bucket.requests)
    bucket.requests.clear()
    return count


def copies(folder):
    return [path for path in folder.glob(".streamrec-cache-1/*") if path.name != "usage"]


def space(folder):
    return sum(path.stat().st_blocks * 512 for path in copies(folder))


@pytest.mark.parametrize("tuning", [{}, {"buffer_size": 3000}, {"memory_limit": 100_000}, {"shuffle": True}])
def test_a_second_epoch_downloads_nothing(bucket, tmp_path, tuning):
    bucket.objects |= {"out/a": DATA, "out/b.gz": gzip.compress(DATA), "out/c": DATA[:5016]}

    def epoch(**options):
        return payloads(bucket.url, **tuning, **options)

    plain = epoch()
    assert sorted(plain) == sorted(PAYLOADS * 2 + PAYLOADS[:1])
    assert epoch(cache_dir=tmp_path) == plain and downloads(bucket)
    assert epoch(cache_dir=tmp_path) == plain and not downloads(bucket)


@pytest.mark.parametrize("server", ["s3", "azurite"])
def test_real_servers_list_the_version_that_they_serve(request, server, tmp_path):
    url = request.getfixturevalue({"s3": "s3_url", "azurite": "azure_url"}[server])
    request.getfixturevalue(server).put(f"{url}/a", DATA)
    assert payloads(url, cache_dir=tmp_path) == payloads(f"{url}/a", cache_dir=tmp_path) == PAYLOADS
    assert [path.read_bytes()[4096:] for path in copies(tmp_path)] == [DATA]


def test_random_access_fetches_only_its_pieces_and_shares_them(bucket, tmp_path):
    bucket.objects["out/a"], url = DATA, f"{bucket.url}/a"
    sr.write_index(url, format="dali")
    for is_cached in (False, True):
        bucket.requests.clear()
        with sr.RecordFile(url, index=f"{url}.idx", cache_dir=tmp_path) as file:
            assert file.take([30, 199, 26]) == [PAYLOADS[30], PAYLOADS[199], PAYLOADS[26]]
        assert bool(downloads(bucket)) != is_cached
    assert space(tmp_path) < len(DATA)
    assert payloads(url, cache_dir=tmp_path) == PAYLOADS and downloads(bucket)
    assert payloads(url, cache_dir=tmp_path) == PAYLOADS and not downloads(bucket)


def test_an_object_that_is_replaced_is_fetched_again_and_never_mixed(bucket, tmp_path):
    bucket.objects["out/a"], url = DATA, f"{bucket.url}/a"
    sr.write_index(url, format="dali")
    with sr.RecordFile(url, index=f"{url}.idx", cache_dir=tmp_path) as file:
        assert file[0] == file[0] == PAYLOADS[0]
        bucket.objects["out/a"] = frames(PAYLOADS[::-1])
        with pytest.raises(FileChanged):
            file[:]
    assert payloads(url, cache_dir=tmp_path) == PAYLOADS[::-1]


@pytest.mark.parametrize("damage", ["data", "table", "cut", "zeros", "swapped", "usage"])
@pytest.mark.parametrize("options", [{"verify": False}, {"buffer_size": 100_000}])
def test_a_damaged_entry_is_fetched_again(bucket, tmp_path, damage, options):
    if damage == "table" and "verify" not in options:
        damage = "first entry"  # Where the records' checksums are verified, the other entries are not needed.
    bucket.objects |= {"out/a": DATA, "out/b": frames(PAYLOADS[::-1])}
    expected = payloads(bucket.url, cache_dir=tmp_path)
    path, other = copies(tmp_path)
    stored = bytearray(path.read_bytes())
    flips = {"data": 4096 + 3 * PIECE + 7, "table": 17, "first entry": 1}
    if damage in flips:
        stored[flips[damage]] ^= 1
    others = {
        "cut": stored[:-9],
        "zeros": stored[:4096].ljust(len(stored), b"\0"),
        "swapped": other.read_bytes(),
    }
    path.write_bytes(others.get(damage, stored))
    if damage == "usage":
        path.unlink()
        path.with_name("usage").write_text("junk")
    bucket.requests.clear()
    assert payloads(bucket.url, cache_dir=tmp_path, **options) == expected and downloads(bucket)
    assert payloads(bucket.url, cache_dir=tmp_path, **options) == expected and not downloads(bucket)


def test_a_cached_file_is_loaded_in_ranges_and_resumes(bucket, tmp_path, monkeypatch):
    bucket.objects["out/a"], loaded, load = DATA, [], CachedFile.load
    options = {"cache_dir": tmp_path, "buffer_size": 100_000}
    assert payloads(bucket.url, **options) == PAYLOADS
    monkeypatch.setattr(CachedFile, "load", lambda *given: loaded.append(load(*given)) or loaded[-1])
    with sr.read_records(bucket.url, **options) as records:
        assert [next(records).offset for _ in range(70)] == list(range(0, 70 * 5016, 5016))
        cursor = records.cursor
        assert [record.data for record in records] == PAYLOADS[70:]
    assert sum(len(each) for found, _ in loaded for each in found) >= len(PAYLOADS)
    assert payloads(bucket.url, resume=cursor, **options) == PAYLOADS[70:]


def test_bytes_that_arrived_damaged_do_not_stay_in_the_cache(bucket, tmp_path):
    def flip_once(request):
        if request.action == "get" and "srindex" not in request.key:
            bucket.intercept, reply = lambda request: None, bucket.perform(request)
            return reply._replace(body=reply.body[:100] + b"?" + reply.body[101:])

    bucket.objects["out/a"], bucket.intercept, stats = DATA, flip_once, sr.Stats()
    for _ in range(3):
        bucket.requests.clear()
        assert payloads(bucket.url, cache_dir=tmp_path, stats=stats) == PAYLOADS
    assert (stats.transient_faults, downloads(bucket)) == (1, 0)


def test_the_cache_keeps_to_its_size_and_drops_what_was_used_longest_ago(bucket, tmp_path):
    (own := tmp_path / "mine").write_bytes(DATA * 5)
    bucket.objects |= {f"out/{name}": DATA for name in "abcd"}
    for name in "abcad":
        assert payloads(f"{bucket.url}/{name}", cache_dir=tmp_path, cache_size=3_500_000) == PAYLOADS
        assert space(tmp_path) <= 3_500_000
        time.sleep(0.02)  # File times are coarse.
    for name, is_cached in (("a", True), ("d", True), ("b", False)):
        bucket.requests.clear()
        payloads(f"{bucket.url}/{name}", cache_dir=tmp_path, cache_size=3_500_000)
        assert bool(downloads(bucket)) != is_cached

    bucket.objects["out/large"] = DATA * 3
    assert payloads(f"{bucket.url}/large", cache_dir=tmp_path, cache_size=500_000) == PAYLOADS * 3
    assert space(tmp_path) <= 500_000 and own.exists()


@pytest.mark.parametrize("trouble", ["full", "not a folder", "locked"])
def test_a_cache_that_cannot_be_written_only_costs_speed(bucket, tmp_path, monkeypatch, caplog, trouble):
    def pwrite(fd, data, offset, real=os.pwrite):
        if len(data) > PIECE // 2:
            real(fd, data[:1000], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(fd, data, offset)

    bucket.objects["out/a"] = DATA
    (tmp_path / ".streamrec-cache-1").mkdir()
    with (tmp_path / ".streamrec-cache-1/usage").open("w") as usage:
        if trouble == "full":
            monkeypatch.setattr(os, "pwrite", pwrite)
        elif trouble == "locked":
            monkeypatch.setattr(_cache, "_LOCK_SECONDS", 0.01)
            fcntl.flock(usage, fcntl.LOCK_EX)
        folder = usage.name if trouble == "not a folder" else tmp_path
        for _ in range(2):
            assert payloads(bucket.url, cache_dir=folder) == PAYLOADS and downloads(bucket)
    assert sum("reads go on without caching" in message for message in caplog.messages) == (
        trouble != "locked"
    )


def test_processes_share_a_cache_that_is_too_small_for_them(web, tmp_path):
    script = """if True:
        import hashlib, random, sys, streamrec as sr
        urls = sys.argv[2:] * 3
        random.shuffle(urls)
        for url in urls:
            with sr.RecordFile(url, verify=False, cache_dir=sys.argv[1], cache_size=2_500_000) as file:
                assert hashlib.sha1(b"".join(file)).hexdigest() == url.rpartition("/")[2]
    """
    for turn in range(4):
        records = PAYLOADS[turn:] + PAYLOADS[:turn]
        web.files["/" + hashlib.sha1(b"".join(records)).hexdigest()] = frames(records)
    command = [sys.executable, "-c", script, tmp_path, *(web.url + name for name in web.files)]
    processes = [subprocess.Popen(command) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert 0 < space(tmp_path) <= 2_500_000


def test_web_files_are_cached_by_their_whole_url_and_only_with_a_version(web, tmp_path):
    contents = {"/a?1": DATA, "/a?2": frames(PAYLOADS[::-1])}
    headers = {"ETag": '"same"'}
    web.answer = lambda request: (200, contents[request.path], headers)
    for _ in range(2):
        web.requests.clear()
        assert (
            payloads([web.url + name for name in contents], cache_dir=tmp_path) == PAYLOADS + PAYLOADS[::-1]
        )
    assert len(web.requests) == 2  # Each is asked for its version.
    headers.clear()
    assert payloads(web.url + "/a?1", cache_dir=tmp_path / "unused") == PAYLOADS
    assert not (tmp_path / "unused").exists()


def test_files_on_a_mount_are_cached_and_those_on_a_local_disk_are_not(s3_mount, tmp_path, monkeypatch):
    (path := s3_mount.path / "a").write_bytes(DATA)
    (tmp_path / "local").write_bytes(DATA)
    monkeypatch.setattr(_disk, "COARSEST_MTIME_SECONDS", 1000)
    assert payloads(path, cache_dir=tmp_path) == PAYLOADS and not copies(tmp_path)  # It may still grow.
    monkeypatch.setattr(_disk, "COARSEST_MTIME_SECONDS", -1)
    assert payloads([path, tmp_path / "local"], cache_dir=tmp_path) == PAYLOADS * 2
    assert len(copies(tmp_path)) == 1
    s3_mount.restart()
    with monkeypatch.context() as patch:
        patch.setattr(_disk._MountedRanges, "read", lambda *args: pytest.fail("the mount was read"))
        assert payloads(path, cache_dir=tmp_path) == PAYLOADS
    path.write_bytes(frames(PAYLOADS[:50:-1]))
    assert payloads(path, cache_dir=tmp_path) == PAYLOADS[:50:-1]


def test_a_large_file_reads_back_from_its_copy(tmp_path):
    copy, data = Copy(Cache(str(tmp_path), 1 << 30), "large", 1 << 32), DATA[: 2 * PIECE]
    for offset in (0, (1 << 32) - len(data)):
        copy.store(offset, data)
        assert copy.readinto(offset, memoryview(found := bytearray(len(data)))) == len(data) and found == data


def test_any_range_of_a_partial_copy_reads_right(tmp_path):
    rng, copy = random.Random(0), Copy(Cache(str(tmp_path), 1 << 30), "file", len(DATA))
    stored = {0, 1, 2, 5, 7}
    for number in stored:
        copy.store(number * PIECE, DATA[number * PIECE : (number + 1) * PIECE + 5 * (number == 5)])
    for _ in range(300):
        offset = rng.choice((rng.randrange(len(DATA)), rng.randrange(8) * PIECE))
        view = memoryview(bytearray(rng.choice((1, PIECE, rng.randrange(1, 4 * PIECE)))))
        missing = next(number for number in range(offset // PIECE, 9) if number not in stored)
        end = max(offset, min(offset + len(view), missing * PIECE, len(DATA)))
        assert view[: copy.readinto(offset, view)] == DATA[offset:end]
