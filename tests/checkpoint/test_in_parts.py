"""Strings and V1 tensors are decoded a part at a time."""

import tracemalloc

import numpy as np
import pytest

import streamrec as sr
from streamrec.checkpoint import CheckpointReader, _strings, _v1_values
from tests.support.checkpoints import data_file, write_bundle, write_v1
from tests.support.frames import flip
from tests.support.tensors import VALUE_TYPES, assert_same, sample


@pytest.fixture
def tiny_parts(monkeypatch):
    monkeypatch.setattr(_v1_values, "PART_SIZE", 16)
    monkeypatch.setattr(_strings, "CHUNK_SIZE", 7)
    monkeypatch.setattr(_strings, "_LENGTHS_STEP", 5)


@pytest.mark.parametrize("write", [write_v1, write_bundle])
def test_any_rows_across_the_edges_of_parts(tmp_path, tiny_parts, write):
    tensors = {kind.name: sample(kind, (13, 3)) for kind in VALUE_TYPES}
    tensors["long"] = np.array([bytes([n]) * n * 20 for n in range(13)], object)
    reader = CheckpointReader(write(tmp_path / "m", tensors))
    for name, array in tensors.items():
        assert_same(reader.get_tensor(name), array)
        for start, stop in (0, 1), (2, 11), (5, 5), (12, 13):
            for verify in False, True:
                assert_same(reader.get_rows(name, start, stop, verify=verify), array[start:stop])


def test_v1_values_in_another_wire_form_or_broken(tmp_path, tiny_parts):
    def written(values):
        saved = b"\x1a" + bytes([len(values)]) + values
        entry = b"\x12" + bytes([len(saved)]) + saved
        path = write_v1(tmp_path / "m", {"w": np.zeros(22, "i4")}, edit=lambda e: e.update({max(e): entry}))
        return CheckpointReader(path).get_tensor("w")

    run = b"\x3a\x0a" + bytes(range(10))
    assert written(run + b"\x38\x07\x38\x08" + run).tolist() == [*range(10), 7, 8, *range(10)]
    with pytest.raises(sr.CorruptError, match="'w': its data is malformed"):
        written(run + run[:-1])
    with pytest.raises(sr.CorruptError, match="22 elements, but 30 are stored"):
        written(run * 3)


def test_damage_outside_the_rows_of_strings_is_found(tmp_path, tiny_parts):
    prefix = write_bundle(tmp_path / "m", {"s": np.array([b"first", b"second", b"third"], object)})
    data = data_file(prefix).read_bytes()
    for word in b"first", b"third":
        data_file(prefix).write_bytes(flip(data, data.index(word)))
        assert CheckpointReader(prefix).get_rows("s", 1, 2, verify=False).tolist() == [b"second"]
        with pytest.raises(sr.CorruptError, match="checksum"):
            CheckpointReader(prefix).get_rows("s", 1, 2)


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [1, 400])
def test_strings_are_held_once(tmp_path, monkeypatch, count):
    monkeypatch.setattr(_strings, "CHUNK_SIZE", 100_000)
    size = 4_000_000
    reader = CheckpointReader(
        write_bundle(tmp_path / "m", {"s": np.array([bytes(size // count)] * count, object)})
    )
    assert size <= peak_of(lambda: reader.get_tensor("s")) < 1.2 * size
    assert peak_of(lambda: reader.get_rows("s", 1, 3, verify=True)) < 0.2 * size


def test_a_v1_tensor_needs_its_block_and_its_array(tmp_path, monkeypatch):
    monkeypatch.setattr(_v1_values, "PART_SIZE", 1 << 14)
    array = np.ones(1_000_000, "u1")
    path = write_v1(tmp_path / "m", {"w": array})
    assert peak_of(lambda: CheckpointReader(path).get_tensor("w")) < 2.5 * array.nbytes
    assert peak_of(lambda: CheckpointReader(path).get_rows("w", 5, 9)) < 1.5 * array.nbytes
