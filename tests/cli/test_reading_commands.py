import gzip
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec._checks import parse_size
from tests.support.commands import COMMAND, run, run_process, start, strict_json
from tests.support.datasets import example, numbered, sequence_example, write_numbered
from tests.support.frames import flip, frame, frames


def write(path, *payloads):
    path.write_bytes(frames(payloads))
    return path


def lines_of(*arguments):
    return [strict_json(line) for line in run(*arguments).stdout.splitlines()]


def ids(*arguments):
    return [line["features"]["id"][0] for line in lines_of(*arguments)]


def test_version_and_help():
    info = sr.kernel_info()
    assert run_process("--version").stdout.decode().split() == [
        "streamrec", sr.__version__, "(kernel:", f"{info.kernel},", "cpu:", *f"{info.cpu})".split(),
    ]  # fmt: skip
    assert {"count", "convert", "ingest", "serve", "ckpt"} <= set(run("--help").stdout.split())


def test_count(tmp_path):
    paths = write_numbered(tmp_path, 3, 0, 1200)
    assert run("count", tmp_path).stdout == "1203\n"
    assert strict_json(run("count", *paths, "--skip", 3, "--json").stdout) == {"records": 1200, "skips": 0}
    result = run_process("count", "-", input=gzip.compress(paths[0].read_bytes()))
    assert (result.stdout, result.stderr) == (b"3\n", b"")


def test_reader_flags_reach_the_reader(tmp_path):
    first, _ = write_numbered(tmp_path, 5, 5)
    assert ids("cat", tmp_path, "--skip", 4, "--limit", 2) == [4, 5]
    assert ids("cat", tmp_path, "--include", "*-1.*", "--memory-limit", "1MiB", "--workers", 1)[0] == 5
    assert ids("head", first, "--json", "-n", 1, "--offset", len(frame(numbered(0)))) == [1]
    halves = [ids("cat", first, "--shard", f"{number}/2") for number in range(2)]
    assert all(halves)
    assert sorted(halves[0] + halves[1]) == list(range(5))
    assert "--max-record-size" in run("cat", first, "--max-record-size", 4, status=1).stderr


def test_sizes():
    assert [parse_size(text) for text in ("12", "2kB", "2 KiB", "1.5M")] == [12, 2000, 2048, 3 << 19]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "2/2"], "below the count"),
        (["--shard", "half"], "INDEX/COUNT"),
        (["--skip", "-1"], "at least 0"),
        (["--on-error", "ignore"], "'skip'"),
        (["--compression", "rar"], "rar"),
        (["--max-bytes", "lots"], "not a size"),
        (["--schema", "absent.json"], "absent.json"),
        (["--offset", "4"], "one file"),
    ],
)
def test_a_wrong_call_exits_with_2(tmp_path, flags, message):
    write_numbered(tmp_path, 1, 1)
    assert message in run("cat", tmp_path, *flags, status=2).stderr


def test_bad_data_is_one_line_after_the_good_records(tmp_path):
    path = tmp_path / "cut"
    path.write_bytes(frames([numbered(0), numbered(1)])[:-3])
    result = run_process("cat", path, status=1)
    assert len(result.stdout.splitlines()) == len(result.stderr.splitlines()) == 1
    assert result.stderr.decode().startswith(f"error: {path}: record 1 at offset {len(frame(numbered(0)))}")
    assert str(tmp_path / "absent") in run("count", tmp_path / "absent", status=1).stderr


def test_verify_lists_each_damaged_range(tmp_path):
    good = write(tmp_path / "good", *[b"abcd"] * 5)
    assert run("verify", good).stdout.startswith("ok: 5 good records")
    bad = tmp_path / "bad"
    bad.write_bytes(flip(good.read_bytes(), 33)[:-1])
    run("index", good)
    report = strict_json(run("verify", tmp_path, "--json", status=1).stdout)
    found = [(d["path"], d["offset"], d["end"], d["record"], d["kind"]) for d in report["damage"]]
    assert found == [(str(bad), 20, 40, 1, "corrupt"), (str(bad), 80, 99, 4, "truncated")]
    assert (report["ok"], report["files"], report["records"]) == (False, 2, 8)
    text = run("verify", bad, status=1).stdout
    assert f"{bad}: bytes 20 to 40" in text
    assert "2 damaged ranges" in text
    assert "--max-errors" in run("verify", bad, "--max-errors", 1, status=1).stderr


def test_head_shows_any_payload(tmp_path):
    event = _proto.Event(wall_time=1.5, step=7, summary={"value": [{"tag": "loss", "simple_value": 0.5}]})
    path = write(
        tmp_path / "mixed",
        example(long=list(range(10_000)), image=[b"\xff" * 50_000], none=None, ratio=[0.1]),
        sequence_example({"id": [1]}, steps=[[1, 2], [3]]),
        event.SerializeToString(),
        sr.array_to_tensor(np.eye(2, dtype=np.int8)).SerializeToString(),
        b"\x08\x96\x01\x1a\x05\x0a\x03abc",
        b"plain words",
    )
    shown = [" ".join(line.split()) for line in run("head", path).stdout.splitlines()]
    assert max(map(len, shown)) < 120 + len(str(path))
    assert {
        "none no kind", "ratio float32[1] 0.1", "steps int64[2 steps] [1, 2], [3]", "loss scalar 0.5",
        "int8[2, 2] 1, 0, 0, 1", "1 varint 150", '3.1 bytes "abc"', 'bytes[11] "plain words"',
    } <= set(shown)  # fmt: skip
    lines = lines_of("cat", path)
    assert [line["type"] for line in lines] == [
        "example",
        "sequence_example",
        "event",
        "tensor",
        "message",
        "bytes",
    ]
    assert lines[0]["features"]["long"] == list(range(10_000))
    assert lines[1]["feature_lists"] == {"steps": [[1, 2], [3]]}
    assert lines[2]["values"] == [{"kind": "scalar", "tag": "loss", "value": 0.5}]
    assert lines[4]["fields"][1] == {"field": 3, "message": [{"field": 1, "bytes": "abc"}]}
    assert lines_of("cat", path, "--raw")[4]["data"] == {"base64": "CJYBGgUKA2FiYw=="}


def test_json_is_valid_for_nan_and_any_bytes(tmp_path):
    path = write(tmp_path / "f", example(f=[float("nan"), float("-inf")], b=[b"\xff", "é".encode()]))
    assert lines_of("cat", path)[0]["features"] == {"b": [{"base64": "/w=="}, "é"], "f": ["NaN", "-Infinity"]}


@pytest.mark.parametrize("command", ["head", "cat", "schema", "verify", "index"])
def test_names_and_content_stay_text(tmp_path, command):
    text = "[bold]\x1b[2J\x9b\r\n\u202e"
    path = Path(os.fsdecode(os.fsencode(tmp_path / text) + b"\xff"))
    path.write_bytes(frames([example(**{text: [text.encode()]})]) + b"cut")
    flags = [] if command in ("verify", "index") else ["--on-error", "skip"]
    result = run(command, path, *flags, status=0 if flags else 1)
    output = result.stdout + result.stderr
    assert "[bold]" in output
    assert output.replace("\n", "").isprintable()


def test_a_closed_pipe_is_quiet(tmp_path):
    with start("cat", *write_numbered(tmp_path, 20_000)) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_output_is_an_error(tmp_path):
    with open("/dev/full", "wb") as full:
        result = run_process("count", *write_numbered(tmp_path, 1), stdout=full, status=1)
    assert result.stderr == b"error: <stdout>: No space left on device\n"


def test_progress_shows_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    result = run_process(
        "count", *write_numbered(tmp_path, 3), stderr=theirs, env={**os.environ, "TERM": "xterm"}
    )
    assert result.stdout == b"3\n"
    os.write(theirs, b"the end")  # A terminal passes output on a little later, and in pieces.
    shown = b""
    while not shown.endswith(b"the end"):
        shown += os.read(ours, 1 << 16)
    assert b"Counting" in shown
    os.close(ours)
    os.close(theirs)


def test_every_file_of_the_corpus(corpus, expected):
    for name, facts in expected["records"].items():
        assert run("count", corpus / name).stdout == f"{facts['count']}\n"
        assert run("verify", corpus / name).stdout.startswith("ok")
        assert run("head", corpus / name, "-n", 3).stdout.count(", offset ") == min(facts["count"], 3)
        types = {line["type"] for line in lines_of("cat", corpus / name, "--limit", 20)}
        if name.startswith("events/"):
            assert types == {"event"}
        elif "elwc" in name or "nucleus/test" in name:
            assert types == {"message"}, name
        elif "features" in facts:
            assert types == {"example"}, name


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'count'" in run("cont", status=2).stderr


def test_stdin_is_read_once_at_most():
    assert "given twice" in run("count", "-", "-", status=2).stderr


@pytest.mark.parametrize(
    ("closed", "status", "stdout", "error"),
    [(0, 1, b"", b"error: "), (1, 1, b"", b"error: "), (2, 0, b"1\n", b"")],
)
def test_a_closed_standard_stream(tmp_path, closed, status, stdout, error):
    path = tmp_path / "f"
    path.write_bytes(flip(frames([b"bad", b"good"]), 13))
    arguments = ["count", path if closed else "-", "--on-error", "skip"]
    script = ["sh", "-c", f'exec "$@" {closed}>&-', "sh", *COMMAND, *arguments]
    result = subprocess.run(script, capture_output=True)
    assert (result.returncode, result.stdout) == (status, stdout)
    assert error in result.stderr
    assert b"Traceback" not in result.stderr


def test_the_flag_that_a_tensor_limit_names_exists(tmp_path):
    tensor = _proto.TensorProto(dtype=1, tensor_shape={"dim": [{"size": 100}]}, float_val=[2])
    path, schema = write(tmp_path / "f", tensor.SerializeToString()), tmp_path / "schema.json"
    schema.write_text(run("schema", path, "--json").stdout)
    for command in (["head"], ["cat"], ["ingest", "--to", tmp_path / "out"]):
        call = [*command, path, "--schema", schema, "--max-tensor-size"]
        assert "--max-tensor-size" in run(*call, 10, status=1).stderr
        run(*call, 400)
    assert "needs a --schema" in run("cat", path, "--max-tensor-size", 1, status=2).stderr


def test_a_decoded_time_keeps_its_seconds(tmp_path):
    path = write(tmp_path / "f", _proto.Event(wall_time=1700000001.5, step=1).SerializeToString())
    (tmp_path / "schema.json").write_text(run("schema", path, "--json").stdout)
    assert "1700000001.5" in run("head", path, "--schema", tmp_path / "schema.json").stdout
