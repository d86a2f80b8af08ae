"""A record that would grow many times over when it is parsed is refused before that."""

import tracemalloc

import numpy as np
import pytest

import streamrec as sr
from tests.support.commands import run
from tests.support.frames import frames
from tests.support.wire_forms import example, field, strings, varint

INTEGERS = 2**27 + 1
STRINGS = 2**24 + 1


def tensor(dtype, count, values):
    return b"\x08" + varint(dtype) + field(2, field(2, b"\x08" + varint(count))) + values


def event(values):
    return b"\x09" + np.float64(1).tobytes() + field(5, values)


TENSORS = {
    "varints": lambda: tensor(9, INTEGERS, field(10, bytes(INTEGERS))),
    "empty strings": lambda: tensor(7, STRINGS, b"\x42\0" * STRINGS),
    "lengths of strings": lambda: tensor(7, STRINGS, field(4, bytes(STRINGS))),
    "dimensions": lambda: b"\x08\x01" + field(2, b"\x12\0" * 2**22),
}


def read(payload, decoder):
    with sr.read_batches(frames([payload]), decoder) as batches:
        (batch,) = batches
    return batch


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_is_refused_in_little_memory(name):
    payload = TENSORS[name]()
    with pytest.raises(sr.LimitError, match="limit of"):
        sr.tensor_to_array(payload)
    if name == "varints":
        tracemalloc.start()
        try:
            with pytest.raises(sr.LimitError, match="max_tensor_size raises it"):
                sr.tensor_to_array(payload)
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("decoder", "wrap"),
    [
        (sr.Tensors(), lambda payload: payload),
        (sr.Events(), lambda payload: event(field(1, field(8, payload)))),
        ({"x": sr.Serialized("bytes")}, lambda payload: example({"x": strings(payload)})),
    ],
    ids=["Tensors", "Events", "Serialized"],
)
def test_each_decoder_of_tensors_names_the_record(decoder, wrap):
    with pytest.raises(sr.LimitError, match="record 0"):
        read(wrap(TENSORS["lengths of strings"]()), decoder)


@pytest.mark.parametrize("count", [10_000, 2**22])
def test_an_event_of_empty_values_is_refused(count):
    with pytest.raises(sr.LimitError, match="record 0"):
        read(event(b"\x0a\0" * count), sr.Events())


@pytest.mark.parametrize("decoder", [None, {"x": sr.VarLen("int64")}, {"x": sr.Fixed("int64")}])
def test_an_example_of_too_many_integers_is_refused(decoder):
    payload = field(1, field(1, field(1, b"x"), field(2, field(3, field(1, bytes(INTEGERS))))))
    with pytest.raises(sr.LimitError, match="record 0"):
        read(payload, decoder)


def test_cat_refuses_it_and_names_the_file(tmp_path):
    with sr.RecordWriter(path := tmp_path / "small.zst", "zstd") as writer:
        writer.write(field(1, field(1, field(1, b"x"), field(2, field(1, b"\x0a\0" * STRINGS)))))
    result = run("cat", path, status=1)
    assert "small.zst" in result.stderr and "limit of" in result.stderr


def test_large_honest_tensors_are_read():
    words = np.array([b"%d" % number for number in range(600_000)] + [bytes(200)], object)
    assert read(sr.array_to_tensor(words).SerializeToString(), sr.Tensors())["tensor"][0].tolist() == list(
        words
    )
    listed = tensor(9, 2**21, field(10, b"\x05" * 2**21))
    assert read(listed, sr.Tensors(max_tensor_size=0))["tensor"][0].sum() == 5 * 2**21
