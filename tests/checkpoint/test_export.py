import json
import os

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file

import streamrec as sr
from streamrec.checkpoint import export_safetensors
from tests.support.checkpoints import data_file, write_bundle
from tests.support.frames import flip
from tests.support.tensors import VALUE_TYPES, assert_same, sample

TENSORS = {"a": np.arange(3, dtype="u1"), "b": np.arange(10.0), "c": np.array(1, "i4"), "d": np.zeros((0, 2))}


@pytest.fixture
def prefix(tmp_path):
    return write_bundle(tmp_path / "in" / "m", TENSORS)


def test_every_dtype_is_written_aligned_or_reported(tmp_path):
    tensors = {kind.dtype.name: sample(kind, (3,)) for kind in VALUE_TYPES}
    report = export_safetensors(write_bundle(tmp_path / "m", tensors), tmp_path / "new" / "m.safetensors")
    lacking = {
        "object",
        "complex128",
        "float8_e4m3b11fnuz",
        "float4_e2m1fn",
        "int4",
        "uint4",
        "int2",
        "uint2",
    }
    assert set(report.skipped) == lacking
    data = (tmp_path / "new" / "m.safetensors").read_bytes()
    stored = dict(safetensors.deserialize(data))
    assert {name: bytes(each["data"]) for name, each in stored.items()} == {
        name: array.tobytes() for name, array in tensors.items() if name not in lacking
    }
    codes = {
        "float16": "F16",
        "bfloat16": "BF16",
        "uint64": "U64",
        "float8_e4m3fn": "F8_E4M3",
        "bool": "BOOL",
    }
    assert {name: stored[name]["dtype"] for name in codes} == codes
    size = int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8 : 8 + size]).items():
        assert (8 + size + entry["data_offsets"][0]) % tensors[name].itemsize == 0


def test_shards_and_their_index(prefix, tmp_path):
    report = export_safetensors(prefix, f"{tmp_path}/out/", max_shard_size=50, rename=str.upper)
    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)] + ["model.safetensors.index.json"]
    assert [os.path.basename(file) for file in report.files] == names == sorted(os.listdir(tmp_path / "out"))
    index = json.loads((tmp_path / "out" / names[-1]).read_text())
    assert index["metadata"] == {"total_size": 87}
    for name, array in TENSORS.items():
        assert_same(load_file(tmp_path / "out" / index["weight_map"][name.upper()])[name.upper()], array)
    assert export_safetensors(prefix, tmp_path / "out", max_shard_size=50).files == report.files
    with pytest.raises(FileExistsError, match="earlier export"):
        export_safetensors(prefix, tmp_path / "out")


def test_a_failed_export_leaves_what_was_there(prefix, tmp_path):
    dest = tmp_path / "out" / "m.safetensors"
    export_safetensors(prefix, dest, include=["a", "c"])
    data_file(prefix).write_bytes(flip(data_file(prefix).read_bytes(), 85))
    with pytest.raises(sr.CorruptError, match="tensor 'c'"):
        export_safetensors(prefix, dest)
    assert os.listdir(dest.parent) == [dest.name]
    assert set(load_file(dest)) == {"a", "c"}


def test_refusals(prefix, tmp_path):
    with pytest.raises(ValueError, match="'b' and tensor 'a' would both be named 'x'"):
        export_safetensors(prefix, tmp_path / "o.safetensors", rename=lambda name: "x")
    with pytest.raises(ValueError, match="metadata"):
        export_safetensors(prefix, tmp_path / "o.safetensors", rename=lambda name: "__metadata__")
    with pytest.raises(ValueError, match="leave no tensor"):
        export_safetensors(prefix, tmp_path / "o.safetensors", exclude="*")
    with pytest.raises(ValueError, match="not '-'"):
        export_safetensors(prefix, "-")
    with pytest.raises(FileExistsError):
        export_safetensors(prefix, data_file(prefix))
    with pytest.raises(sr.DecodeError, match="not UTF-8"):
        export_safetensors(write_bundle(tmp_path / "odd", {"\udcff": np.ones(1)}), tmp_path / "o.safetensors")
