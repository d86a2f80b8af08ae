import json
import os
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from streamrec.cli._main import app
from tests.support.checkpoints import data_file, write_bundle
from tests.support.frames import flip

TENSORS = {
    "dense/kernel": np.arange(6, dtype="f4").reshape(3, 2) / 3,
    "dense/kernel/Adam": np.full(2000, np.nan, "f2"),
    "odd\x1b[2J": np.array(b"\x1b\xff", object),
}


@pytest.fixture
def prefix(tmp_path):
    return write_bundle(
        tmp_path / "m", TENSORS, slices={"dense/kernel": [((0, 1), (0, 2)), ((1, 3), (0, 2))]}
    )


def run(*arguments):
    return CliRunner().invoke(app, ["ckpt", *map(str, arguments)], catch_exceptions=False)


def test_ls_needs_only_the_index(prefix):
    data_file(prefix).unlink()
    assert run("ls", prefix).stdout.splitlines() == [
        "name               dtype    shape   bytes  slices",
        "dense/kernel       float32  [3, 2]     24       2",
        "dense/kernel/Adam  float16  [2000]   4000       1",
        "odd\\x1b[2J         string   []          7       1",
        "3 tensors, 2,007 parameters, 4.0 kB",
    ]
    report = json.loads(
        run("ls", prefix, "--json", "--regex", "--include", "^d", "--count-exclude", "Adam$").stdout
    )
    assert (len(report["tensors"]), report["parameters"], report["version"]) == (2, 6, 2)
    assert report["tensors"][0] == {
        "name": "dense/kernel",
        "dtype": "float32",
        "shape": [3, 2],
        "bytes": 24,
        "slices": 2,
        "variable": "dense/kernel",
        "optimizer_state": False,
    }


def test_show(prefix):
    shown = run("show", prefix, "dense/kernel", "--rows", "1:", "--printoptions", "precision=2").stdout
    assert shown == "tensor: dense/kernel (float32) [3, 2]\n[[0.67 1.  ]\n [1.33 1.67]]\n"
    everything = run("show", prefix).stdout
    assert everything.endswith(
        "[nan nan nan ... nan nan nan]\ntensor: odd\\x1b[2J (string) []\nb'\\x1b\\xff'\n"
    )
    assert run("show", prefix, "*Adam", "--full").stdout.count("nan") == 2000
    lines = map(json.loads, run("show", prefix, "--json", "--rows", ":1").stdout.splitlines())
    assert [line["values"] for line in lines] == [
        [[0, float(np.float32(1 / 3))]],
        ["NaN"],
        {"base64": "G/8="},
    ]


def test_show_says_why_a_variant_has_no_values(tmp_path):
    prefix = write_bundle(
        tmp_path / "m", {"v": np.ones(1)}, edit=lambda entries: setattr(entries[b"v"], "dtype", 21)
    )
    assert (run("show", prefix).exit_code, run("show", prefix, "v").exit_code) == (0, 1)
    assert "no array" in run("show", prefix).stdout
    assert "no array" in run("show", prefix, "v").stderr


def test_verify_lists_every_damaged_tensor(prefix):
    assert (run("verify", prefix).exit_code, run("verify", prefix).stdout) == (0, "ok: 3 tensors, 4.0 kB\n")
    data_file(prefix).write_bytes(flip(data_file(prefix).read_bytes(), 10)[:-1])
    result = run("verify", prefix)
    first, second, total = result.stdout.splitlines()
    assert first.startswith(
        f"{data_file(prefix)}: offset 8: tensor 'dense/kernel': the checksum does not match"
    )
    assert "the file has only 4030" in second
    assert (result.exit_code, total) == (1, "damaged: 2 of 3 tensors, 4.0 kB")
    assert list(json.loads(run("verify", prefix, "--json").stdout)["problems"]) == [
        "dense/kernel",
        "odd\x1b[2J",
    ]


def test_export(prefix, tmp_path):
    out = tmp_path / "out.safetensors"
    result = run(
        "export", prefix, "--to", out, "--exclude", "*/Adam", "--rename", "/=.", "--rename", r"^(\w+)=net.\1"
    )
    assert (result.exit_code, result.stdout) == (0, f"wrote 1 tensor, 24 B\n{out}\n")
    assert "safetensors has no string type" in result.stderr
    assert load_file(out)["net.dense.kernel"].tolist() == TENSORS["dense/kernel"].tolist()
    report = json.loads(
        run("export", prefix, "--to", tmp_path / "s.safetensors", "--max-shard-size", "1kB", "--json").stdout
    )
    assert (len(report["files"]), list(report["skipped"])) == (3, ["odd\x1b[2J"])


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["show", "dense/bias"], 1, "no tensor matches 'dense/bias'"),
        (["show", "--rows", "3"], 2, "START:STOP"),
        (["show", "--printoptions", "colour=1"], 2, "colour"),
        (["show", "--printoptions", "precision=x"], 2, "precision"),
        (["ls", "--regex", "--include", "("], 2, "not a regular expression"),
        (["export", "--to", "unused.safetensors", "--rename", "abc"], 2, "REGEX=TEXT"),
        (["export", "--to", "unused.safetensors", "--rename", r"d=\3"], 2, "cannot use"),
        (["export", "--to", "unused.safetensors", "--rename", "/.*="], 2, "would both be named 'dense'"),
    ],
)
def test_failures(prefix, arguments, code, message):
    result = run(arguments[0], prefix, *arguments[1:])
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


def test_a_terminated_export_leaves_no_draft(prefix, tmp_path, monkeypatch):
    def terminate(*_):
        assert os.listdir(tmp_path / "out")
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("streamrec.checkpoint._export._header", terminate)
    result = CliRunner().invoke(app, ["ckpt", "export", str(prefix), "--to", f"{tmp_path}/out/"])
    assert (result.exit_code, os.listdir(tmp_path / "out")) == (143, [])
