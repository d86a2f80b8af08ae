import collections
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import streamrec as sr
from streamrec.shards import _spool
from streamrec.shards._shuffle import Shuffle
from tests.support.commands import run, run_process, start
from tests.support.frames import flip, frames
from tests.support.mock_bucket import bucket  # noqa: F401

RECORDS = [b"%d " % n * (n % 7) + b"%d" % n for n in range(3000)] + [b"", b"large" * 30_000, b"huge" * 90_000]


def payloads(source):
    return [record.data for record in sr.read_records(source)]


def shuffled(records, seed, memory=1 << 20):
    with Shuffle(seed, memory, None) as shuffle:
        shuffle.add(sr.Bytes(records))
        return [record for chunk in shuffle for record in chunk]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_bytes(frames(RECORDS))
    return tmp_path / "in"


def test_the_order_depends_on_the_seed_alone(source, tmp_path):
    run("convert", source, "--to", tmp_path / "a@4.gz", "--shuffle")
    order = payloads(tmp_path / "a@4.gz")
    assert order != RECORDS and sorted(order) == sorted(RECORDS)
    assert [len(payloads(path)) for path in sorted(tmp_path.glob("a-*"))] == [751, 751, 751, 750]
    run("convert", source, "--to", tmp_path / "parts", "--records-per-file", 70)
    for limit in "8kB", "100kB":  # The first needs piles within piles.
        flags = ["--shuffle", "--memory-limit", limit, "--workers", 1]
        run("convert", tmp_path / "parts-*", "--to", tmp_path / limit, *flags)
        assert payloads(tmp_path / limit) == order
    piped = run_process("convert", "-", "--to", "-", "--shuffle", input=source.read_bytes())
    assert payloads(piped.stdout) == order
    run("convert", source, "--to", tmp_path / "b", "--shuffle", "--seed", 1)
    assert payloads(tmp_path / "b") != order
    assert not list(tmp_path.glob(".streamrec*"))
    assert "--shuffle" in run("convert", source, "--to", tmp_path / "c", "--seed", 1, status=2).stderr


def test_a_seed_gives_the_same_order_in_every_release():
    assert b"".join(shuffled([b"%d" % n for n in range(10)], 0)) == b"3218607459"


def test_every_order_is_equally_likely():
    counts = collections.Counter(b"".join(shuffled([b"a", b"b", b"c", b"d"], seed)) for seed in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 49.7  # Chi-squared at p = 0.001.


def test_sorted_classes_are_mixed_beyond_memory():
    labels = np.array([int(r) for r in shuffled([b"%d" % (n // 256) for n in range(25_600)], 3, 1 << 17)])
    distinct = np.mean([len(set(batch)) for batch in labels.reshape(-1, 256).tolist()])
    assert distinct == pytest.approx(100 * (1 - 0.99**256), abs=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("size", "count"), [(500_000, 300), (20, 1_000_000)])
def test_a_shuffle_stays_within_the_memory_limit(tmp_path, size, count):
    code = """if True:
        import atexit, sys
        from streamrec.cli._main import main
        atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
        main()
    """

    def peak(records):
        with sr.RecordWriter(tmp_path / "in") as writer:
            writer.write_many(sr.Bytes([bytes(size)]).take(np.zeros(records, int)))
        flags = ["--to", tmp_path / "out@2", "--force", "--shuffle", "--memory-limit", "32MiB"]
        done = subprocess.run(
            [sys.executable, "-c", code, "convert", tmp_path / "in", *flags], capture_output=True
        )
        assert sr.count_records(tmp_path / "out@2") == records
        return int(done.stdout.split()[-1]) << 10

    assert peak(count) - peak(1) < 40 << 20


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_shuffle_leaves_no_temporary_file(tmp_path, how):
    flags = ["--shuffle", "--memory-limit", "1MB"]
    with start("convert", "-", "--to", tmp_path / "new@2", *flags, stdin=subprocess.PIPE) as process:
        process.stdin.write(frames([bytes(100_000)] * 100))  # Most of it is on disk when this returns.
        process.stdin.flush()
        process.send_signal(how)
        assert process.wait() != 0
    assert [path for path in tmp_path.rglob("*") if how != signal.SIGKILL or path.is_file()] == []


def test_a_full_disk_names_the_folder_and_leaves_nothing(source, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    flags = ["--shuffle", "--memory-limit", "100kB", "--spool-dir", spool]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = run_process("convert", source, "--to", tmp_path / "out", *flags, status=1, preexec_fn=limit)
    assert f"{spool}: a temporary file" in done.stderr.decode()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in", "spool"]


def test_damage_to_a_temporary_file_is_found():
    with _spool.Spool(None) as spool:
        spool.append(_spool.Piece(sr.Bytes([b"record"])))
        os.pwrite(spool._file.fileno(), b"x", spool._size - 1)
        with pytest.raises(OSError, match="differs from what was written"):
            list(spool)


def test_damaged_input_is_shuffled_only_when_told(source, tmp_path):
    source.write_bytes(flip(source.read_bytes(), 12))
    run("convert", source, "--to", tmp_path / "out", "--shuffle", status=1)
    assert os.listdir(tmp_path) == ["in"]
    assert (
        "(1 skip)"
        in run("convert", source, "--to", tmp_path / "out", "--shuffle", "--on-error", "skip").stdout
    )
    assert sorted(payloads(tmp_path / "out")) == sorted(RECORDS[1:])


def test_a_pipe_is_split_evenly_and_in_order(source, tmp_path):
    run_process("convert", "-", "--to", tmp_path / "a@2", input=source.read_bytes())
    assert [payloads(path) for path in sorted(tmp_path.glob("a-*"))] == [RECORDS[:1502], RECORDS[1502:]]


def test_the_output_may_be_in_a_bucket(source, bucket):  # noqa: F811
    to = f"{bucket.url}/a@2.gz"
    run("convert", source, "--to", to)
    assert "--force" in run("convert", source, "--to", to, status=2).stderr
    assert "one of the inputs" in run("convert", to, "--to", to, "--shuffle", "--force", status=2).stderr
    assert (payloads(to), len(bucket.objects)) == (RECORDS, 4)
