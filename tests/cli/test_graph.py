import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from typer.testing import CliRunner

import streamrec as sr
from streamrec import _proto, graph
from streamrec.cli._main import app

GRAPH = _proto.GraphDef(
    node=[
        {"name": "w", "op": "Const", "attr": {"value": {"tensor": sr.array_to_tensor(np.float32([1, 2.5]))}}}
    ]
)
TEXT, BINARY = graph.to_text(GRAPH).encode(), GRAPH.SerializeToString()


def run(*arguments, stdin=b""):
    return CliRunner().invoke(app, ["graph", *map(str, arguments)], input=stdin, catch_exceptions=False)


def test_real_pipes():
    data = TEXT
    for command in ["unpack"], ["encode", "-"], ["decode", "/dev/stdin", "/dev/stdout"], ["pack", "-", "-"]:
        done = subprocess.run(
            [sys.executable, "-m", "streamrec", "graph", *command], input=data, capture_output=True
        )
        data = done.stdout
        assert (done.returncode, done.stderr) == (0, b"")
        assert (b"float_val: 2.5" in data) == (command[0] in ("unpack", "decode"))
    assert data == TEXT


def test_files_and_tfkits_convert_flags(tmp_path):
    (tmp_path / "in").write_bytes(TEXT)
    assert run("encode", tmp_path / "in", tmp_path / "out").stdout == ""
    assert (tmp_path / "out").read_bytes() == BINARY
    result = run("convert", "--input-format", "pb", "--output-format", "json", tmp_path / "out")
    assert result.stdout.endswith("}\n")
    assert json.loads(result.stdout)["node"][0]["attr"]["value"]["tensor"]["tensorContent"] == "AACAPwAAIEA="
    assert run("convert", "--output-format", "pbtxt", stdin=BINARY).stdout_bytes == TEXT
    assert (
        run("unpack", "--output-format", "pb", stdin=TEXT).stdout_bytes
        == graph.unpack(GRAPH).SerializeToString()
    )


def test_consts(tmp_path):
    assert (
        run("consts", stdin=BINARY).stdout == "name  dtype    shape  values\nw     float32  [2]    1.0, 2.5\n"
    )
    nested = _proto.GraphDef(library={"function": [{"signature": {"name": "f"}, "node_def": GRAPH.node}]})
    assert (
        run("consts", "-", tmp_path / "out", "--functions", "--json", stdin=nested.SerializeToString()).stdout
        == ""
    )
    assert json.loads((tmp_path / "out").read_text()) == {
        "name": "w@f",
        "dtype": "float32",
        "shape": [2],
        "values": [1, 2.5],
    }


def test_a_saved_model_with_several_graphs():
    model = _proto.SavedModel(
        meta_graphs=[{"meta_info_def": {"tags": [tag]}, "graph_def": GRAPH} for tag in "ab"]
    )
    assert "--tag picks another" in run("decode", stdin=model.SerializeToString()).stderr
    result = run("decode", "--tag", "b", stdin=model.SerializeToString())
    assert (result.stdout_bytes, result.stderr) == (TEXT, "")


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["encode"], b"node {\n x: 1 }", "<stdin>: line 2"),
        (["decode"], BINARY + b"\xf8\x07\x01", "<stdin>: the graph has fields"),
        (["decode", "--max-file-size", "10"], BINARY, "--max-file-size"),
    ],
    ids=range(3),
)
def test_a_failure_leaves_the_output_as_it_was(tmp_path, arguments, stdin, message):
    (tmp_path / "out").write_text("before")
    result = run(*arguments, "-", tmp_path / "out", stdin=stdin)
    assert result.exit_code == 1
    assert message in result.stderr
    assert (os.listdir(tmp_path), (tmp_path / "out").read_text()) == (["out"], "before")


def test_the_input_is_never_overwritten(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(BINARY)
    assert run("decode", tmp_path, tmp_path / "saved_model.pb").exit_code == 2
    assert (tmp_path / "saved_model.pb").read_bytes() == BINARY


def test_a_replaced_file_stays_private(tmp_path):
    (tmp_path / "out").touch(0o600)
    run("decode", "-", tmp_path / "out", stdin=BINARY)
    assert ((tmp_path / "out").read_bytes(), (tmp_path / "out").stat().st_mode & 0o777) == (TEXT, 0o600)


@pytest.mark.parametrize(
    ("command", "dtype", "count"), [("decode", "u1", 2_000_000), ("unpack", "f4", 150_000)]
)
def test_text_is_written_as_it_is_made(tmp_path, command, dtype, count):
    large = _proto.GraphDef(node=GRAPH.node)
    large.node[0].attr["value"].tensor.CopyFrom(sr.array_to_tensor(np.ones(count, dtype)))
    (tmp_path / "in").write_bytes(large.SerializeToString())
    run(command, stdin=BINARY)  # Imports are not counted.
    tracemalloc.start()
    try:
        run(command, tmp_path / "in", tmp_path / "out")
        assert tracemalloc.get_traced_memory()[1] < 7_000_000
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out").read_text().count(
        "\\001" if command == "decode" else "float_val: 1.0\n"
    ) == count


@pytest.mark.parametrize("command", ["pack", "unpack", "convert"])
def test_the_suffix_of_the_output_chooses_its_form(tmp_path, command):
    for form in "pb", "pbtxt", "json":
        run(command, "-", tmp_path / f"g.{form}", stdin=TEXT)
        wanted = run(command, "--output-format", form, stdin=TEXT).stdout_bytes
        assert (tmp_path / f"g.{form}").read_bytes() == wanted
    run(command, "-", tmp_path / "g.pb", "--output-format", "pbtxt", stdin=TEXT)
    assert (tmp_path / "g.pb").read_text().startswith("node {")
