import gzip
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import streamrec as sr
from tests.support.checkpoints import data_file, write_bundle
from tests.support.commands import run, run_process, start, strict_json
from tests.support.datasets import numbered, sequence_example, write_numbered
from tests.support.frames import flip, frame, frames


def payloads(source):
    with sr.read_records(source) as records:
        return [record.data for record in records]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def wait_until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def source(tmp_path):
    write_numbered(tmp_path / "in", 4, 0, 6)
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_index_goes_on_past_a_bad_file(source):
    (source / "bad").write_bytes(b"not records, but long enough")
    report = strict_json(run("index", source, "--json", status=1).stdout)
    assert [file.get("records") for file in report["files"]] == [None, 4, 0, 6]
    assert [name for name in names(source) if "index" in name] == [
        f".part-{n}.tfrecord.srindex" for n in range(3)
    ]
    run("index", source / "part-0.tfrecord", "--format", "dali")
    assert (source / "part-0.tfrecord.idx").read_text().startswith(f"0 {len(frame(numbered(0)))}\n")
    assert "names one index" in run("index", source, "--to", source / "i", status=2).stderr


def test_convert_joins_and_recompresses(source, out, caplog):
    whole = frames(map(numbered, range(10)))
    run("convert", source, "--to", out / "all.gz")
    assert names(out) == [".all.gz.srindex", "all.gz"]
    assert gzip.decompress((out / "all.gz").read_bytes()) == whole
    assert sr.RecordFile(out / "all.gz")[9] == numbered(9)
    assert not caplog.records  # The index still belongs to the file under its final name.
    assert run_process("convert", out / "all.gz", "--to", "-").stdout == whole
    run("convert", source, "--to", out / "all.gz", "--to-compression", "none", "--force")
    assert (names(out), (out / "all.gz").read_bytes()) == (["all.gz"], whole)


@pytest.mark.parametrize(
    ("to", "flags", "sizes"),
    [
        ("x.tfrecord.gz", ["--shards", 3], [4, 3, 3]),
        ("x@12.tfrecord.gz", [], [1] * 10 + [0, 0]),
        ("x.tfrecord.gz", ["--records-per-file", 5], [5, 5]),
        ("x.tfrecord.gz", ["--file-size", 1], [1] * 10),
        ("x.tfrecord.gz", ["--file-size", len(frames(map(numbered, range(6))))], [6, 4]),
    ],
)
def test_convert_splits_in_order(source, out, to, flags, sizes):
    report = strict_json(run("convert", source, "--to", out / to, *flags, "--json").stdout)
    assert [len(payloads(file["path"])) for file in report["files"]] == sizes
    assert payloads(out / f"x@{len(sizes)}.tfrecord.gz") == payloads(source)


def test_convert_repairs_only_when_told(source, out):
    damaged = source / "part-2.tfrecord"
    damaged.write_bytes(flip(damaged.read_bytes(), 14))
    (out / "old").write_bytes(b"as it was")
    run("convert", source, "--to", out / "new", "--records-per-file", 1, status=1)
    run("convert", source, "--to", out / "old", "--force", status=1)
    assert (names(out), (out / "old").read_bytes()) == (["old"], b"as it was")
    with pytest.raises(sr.DataLossError):
        payloads(run_process("convert", source, "--to", "-", status=1).stdout)
    assert (
        f"skipped {damaged}: bytes 0 to"
        in run("convert", source, "--to", out / "new", "--on-error", "skip").stderr
    )
    assert payloads(out / "new") == [numbered(n) for n in range(10) if n != 4]


def test_convert_never_overwrites_its_input(source, out):
    path = source / "part-0.tfrecord"
    before = path.read_bytes()
    (out / "soft").symlink_to(path)
    os.link(path, out / "hard")
    os.link(path, out / "s-00000-of-00001")
    for to in ([path], [out / "soft"], [out / "hard"], [out / "s", "--records-per-file", 99]):
        assert "one of the inputs" in run("convert", source, "--force", "--to", *to, status=2).stderr
    with path.open("rb") as reading, path.open("ab") as appending:
        run_process("convert", "-", "--to", path, "--force", stdin=reading, status=2)
        run_process("convert", path, "--to", "-", stdout=appending, status=2)
    assert "--force" in run("convert", source / "part-2.tfrecord", "--to", path, status=2).stderr
    assert path.read_bytes() == before


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_convert_leaves_nothing_that_looks_whole(out, how):
    with start("convert", "-", "--to", out / "new", stdin=subprocess.PIPE) as process:
        process.stdin.write(frames([bytes(100_000)] * 50))
        process.stdin.flush()
        wait_until(lambda: any(path.stat().st_size for path in out.glob("*/*")))
        process.send_signal(how)
        assert process.wait() != 0
        assert b"Traceback" not in process.stderr.read()
    assert [name for name in names(out) if how != signal.SIGKILL or not name.startswith(".")] == []


def ingested_ids(out):
    return [n for part in sorted(out.glob("part-*")) for n in load_file(part)["id.values"].tolist()]


def test_ingest_goes_on_where_it_stopped(source, out, tmp_path):
    assert run("ingest", source, "--to", out).stdout.startswith("10 new records")
    (source / "more").write_bytes(frame(numbered(10)))
    assert strict_json(run("ingest", source, "--to", out, "--json").stdout)["records"] == 1
    assert ingested_ids(out) == list(range(11))
    (source / "yet-more").write_bytes(frame(numbered(11)))
    run("ingest", source, "--to", tmp_path / "new", "--start-from", out, "--format", "tfrecord")
    assert payloads(tmp_path / "new") == [numbered(11)]


def test_ingest_to_parquet_with_a_schema(source, out, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
    (tmp_path / "s.json").write_text(run("schema", source, "--json").stdout)
    run("ingest", source, "--to", out, "--format", "parquet", "--schema", tmp_path / "s.json", "--provenance")
    row = parquet.read_table(out).to_pylist()[4]
    assert row == {
        "id": 4,
        "name": b"n4\0",
        "tokens": [4],
        "_path": str(source / "part-2.tfrecord"),
        "_offset": 0,
    }


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_followed_ingest_commits_and_exits_on_a_signal(source, out, how):
    with start("ingest", source, "--to", out, "--follow", "--commit-interval", 0.1, "--json") as process:
        try:
            wait_until(lambda: len(ingested_ids(out)) == 10)
            with (source / "part-0.tfrecord").open("ab") as file:
                file.write(frame(numbered(10)))
            wait_until(lambda: len(ingested_ids(out)) == 11)
        finally:
            process.send_signal(how)
        output, errors = process.communicate()
    assert (process.returncode, errors, strict_json(output)["records"]) == (0, b"", 11)
    # Followed files take turns, so order holds within each file only.
    assert sorted(ingested_ids(out), key=lambda id: 4 <= id < 10) == [0, 1, 2, 3, 10, 4, 5, 6, 7, 8, 9]
    assert ingested_ids(out)[-1] == 10


def test_a_signal_commits_what_no_interval_has(out):
    flags = ["--commit-interval", 3600, "--format", "tfrecord", "--batch-size", 1, "--json"]
    with start("ingest", "-", "--to", out, *flags, "--memory-limit", "1MB", stdin=subprocess.PIPE) as process:
        # More than its memory holds, so some records are with the sink by the time this returns.
        process.stdin.write(frames([bytes(100_000)] * 400))
        process.stdin.flush()
        assert not list(out.glob("part-*"))
        process.terminate()
        assert process.wait() == 0
        assert len(payloads(out)) == strict_json(process.stdout.read())["rows_written"] > 0


@pytest.mark.parametrize("index_format", ["streamrec", "dali"])
def test_index_replaces_only_an_index(source, out, index_format):
    first, _, last = sorted(source.iterdir())
    before = last.read_bytes()
    assert "not an index" in run("index", first, "--format", index_format, "--to", last, status=2).stderr
    assert last.read_bytes() == before
    for path in (first, last):
        run("index", path, "--format", index_format, "--to", out / "index")
    with sr.RecordFile(last, index=out / "index") as file:
        assert len(file) == 6


def test_a_dali_index_goes_on_past_a_compressed_file(source):
    (source / "a.gz").write_bytes(gzip.compress(frame(b"x")))
    assert "uncompressed" in run("index", source, "--format", "dali", status=1).stderr
    assert (source / "part-2.tfrecord.idx").exists()
    run("index", source, "--compression", "nonsense", status=2)


def test_convert_refuses_to_add_to_the_shards_of_an_earlier_split(source, out):
    assert not run("convert", source, "--to", out / "a[1]@3.gz").stderr
    before, again = names(out), ("convert", source, "--to", out / "a[1]@2.gz")
    assert "3 files of another split" in run(*again, status=2).stderr
    assert names(out) == before
    assert "3 files of another split" in run(*again, "--force").stderr
    assert not run("convert", source, "--to", out / "b@2.gz").stderr


@pytest.mark.parametrize(
    ("flag", "good", "bad"),
    [
        ("--lock", "lease", "none"),
        ("--lease-timeout", 5, -1),
        ("--sink-timeout", 60, -1),
        ("--sink-retries", 0, -1),
        ("--max-latency", 0, -1),
    ],
)
def test_ingest_passes_on_its_flags(source, out, flag, good, bad):
    assert flag[2:].replace("-", "_") in run("ingest", source, "--to", out, flag, bad, status=2).stderr
    report = run("ingest", source, "--to", out, flag, good, "--spool-dir", out.parent, "--json").stdout
    assert strict_json(report)["rows_written"] == 10


def test_ingest_says_how_to_read_other_messages(tmp_path, out):
    (tmp_path / "f").write_bytes(frame(sequence_example({"id": [1]}, xy=[[1.0]])))
    assert "--schema" in run("ingest", tmp_path / "f", "--to", out, status=1).stderr


def test_an_output_that_is_named_for_another_format_gets_a_warning(source, out):
    checkpoint = write_bundle(out / "m", {"w": np.zeros(2)})
    for command, wrong, right in [
        (["convert", source], "a.parquet", "a.tfrecords"),
        (["ingest", source], "b.parquet", "b.safetensors"),
        (["ckpt", "export", checkpoint], "c.npz", "c.safetensors"),
    ]:
        assert f"{wrong} is written as" in run(*command, "--to", out / wrong).stderr
        assert not run(*command, "--to", out / right).stderr


def test_a_closed_pipe_does_not_turn_a_failed_check_into_success(source, out):
    checkpoint = write_bundle(out / "m", {"w": np.zeros(2)})
    data_file(checkpoint).unlink()
    (source / "bad").write_text("not records, but long enough")
    for name in "AB":
        (out / name).write_text(f'op {{ name: "{name}" }}')
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        for command in (
            ["verify", source],
            ["index", source],
            ["ckpt", "verify", checkpoint],
            ["ops", "check", out / "A", out / "B"],
        ):
            run_process(*command, status=1, stdout=closed, env={**os.environ, "PYTHONUNBUFFERED": "1"})
