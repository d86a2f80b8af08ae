"""A few stored bytes that describe something huge are shown briefly, or refused."""

import gzip
import json
import resource

import numpy as np
import pytest

import streamrec as sr
from streamrec import graph
from tests.support.checkpoints import write_bundle
from tests.support.commands import run, run_process
from tests.support.frames import frames

HOLLOW = np.empty((2**28, 0), "f4")


def run_in_little_memory(*arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    return run_process(*arguments, preexec_fn=limit).stdout


def constant(*shape):
    dims = "".join(f"dim {{ size: {size} }} " for size in shape)
    tensor = f"tensor {{ dtype: DT_INT32 tensor_shape {{ {dims}}} {'' if 0 in shape else 'int_val: 7'} }}"
    return f'node {{ name: "c" op: "Const" attr {{ key: "value" value {{ {tensor} }} }} }}'


def test_a_tensor_with_many_rows_and_no_values(tmp_path):
    (tmp_path / "file").write_bytes(frames([sr.array_to_tensor(HOLLOW).SerializeToString()]))
    (tmp_path / "schema").write_text(run("schema", tmp_path / "file", "--json").stdout)
    (tmp_path / "graph").write_text(constant(*HOLLOW.shape))
    prefix = write_bundle(tmp_path / "c", {"w": HOLLOW})
    for command in (
        ("cat", tmp_path / "file"),
        ("graph", "consts", tmp_path / "graph"),
        ("ckpt", "show", prefix),
    ):
        shown = json.loads(run_in_little_memory(*command, "--json"))
        assert (shown["shape"], shown["values"]) == ([2**28, 0], [])
    for form in "--json", "--table":
        assert b"[]" in run_in_little_memory("cat", tmp_path / "file", "--schema", tmp_path / "schema", form)


@pytest.mark.parametrize("shape", [(2, 0), (70_000,), (2, 70_000), (40_000, 1, 3)])
def test_large_arrays_are_spelled_in_steps_as_the_same_json(tmp_path, shape):
    (tmp_path / "graph").write_text(constant(*shape))
    whole = {"name": "c", "dtype": "int32", "shape": shape, "values": np.full(shape, 7).tolist()}
    assert run("graph", "consts", tmp_path / "graph", "--json").stdout == json.dumps(whole) + "\n"


def nested(content, *tags):
    for tag in reversed(tags):
        length = bytes(len(content) >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)) + b"\0"
        content = bytes([tag]) + length + content
    return content


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"\n\0" * (8 << 20),
        lambda: nested(b"\x1a\0" * (8 << 20), 0x0A),
        lambda: nested(bytes(32 << 20), 0x0A, 0x2A, 0x12, 0x42, 0x52),
        lambda: b"node{}" * (8 << 20),
    ],
    ids=["nodes", "inputs", "packed integers", "text"],
)
def test_a_small_gzip_graph_of_countless_fields_is_refused(make):
    with pytest.raises(sr.LimitError, match="fields, the limit for a gzip file"):
        graph.load(gzip.compress(make()))


def test_a_gzip_graph_with_a_large_constant_of_zeros_loads():
    message = graph.load(constant(8 << 20).replace("int_val: 7", "").encode())
    assert (
        graph.constants(graph.load(gzip.compress(graph.pack(message).SerializeToString())))["c"].size
        == 8 << 20
    )
