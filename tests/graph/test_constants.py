import copy
import json
import struct

import numpy as np
import pytest
from google.protobuf import text_format

import streamrec as sr
from streamrec import _proto, graph
from streamrec.graph._constants import stored_constants
from tests.support.tensors import VALUE_TYPES, assert_same, sample


def const(name, tensor):
    return _proto.NodeDef(
        name=name, op="Const", attr={"value": {"tensor": tensor}, "dtype": {"type": tensor.dtype}}
    )


def graph_of(*tensors):
    return _proto.GraphDef(node=[const(f"c{n}", tensor) for n, tensor in enumerate(tensors)])


def filled(count, **fields):
    return _proto.TensorProto(dtype="DT_FLOAT", tensor_shape={"dim": [{"size": count}]}, **fields)


def tensors_of(loaded):
    return {
        name: tensor for name, tensor, kind in stored_constants(loaded, functions=True) if kind.has_values
    }


def read_by_tensorflow(tf, tensor):
    if tensor.dtype == tf.string and tensor.tensor_content:  # Which make_ndarray cannot read.
        return tf.io.parse_tensor(tensor.SerializeToString(), tf.string).numpy()
    return tf.make_ndarray(tensor)


def without_values(loaded):
    for _, tensor, kind in stored_constants(loaded, functions=True):
        tensor.ClearField("tensor_content")
        tensor.ClearField(kind.field)
    return loaded


def test_tensorflow_reads_the_same_from_each_corpus_graph_after_unpack_pack_and_text(tf, corpus_graphs):
    for path, original in corpus_graphs.items():
        unpacked, packed = graph.unpack(original), graph.pack(original)
        assert not any(tensor.tensor_content for tensor in tensors_of(unpacked).values())
        forms = [tensors_of(each) for each in (original, unpacked, packed)]
        for name in forms[0]:
            wanted, *others = (read_by_tensorflow(tf, form[name]) for form in forms)
            for found in others:
                assert_same(found, wanted)
            assert not forms[2][name].float_val and not forms[2][name].int_val
        assert without_values(unpacked) == without_values(packed) == without_values(copy.deepcopy(original))
        if len(original.node) < 500:
            text, theirs = (
                graph.to_text(original),
                tf.compat.v1.GraphDef.FromString(original.SerializeToString()),
            )
            assert text_format.Parse(text, type(theirs)()) == theirs, path
            if not original.library.function:  # protobuf leaves out a map key of 0, which only they have.
                assert text == text_format.MessageToString(theirs, as_utf8=False), path
            assert graph.load(text.encode()) == original


@pytest.mark.parametrize("kind", VALUE_TYPES, ids=lambda kind: kind.name)
def test_pack_and_unpack_of_every_dtype_and_rank(kind):
    arrays = [sample(kind, shape) for shape in [(), (4,), (2, 0), (1, 2, 1, 2, 1, 2, 1, 2)]]
    original = graph_of(*map(sr.array_to_tensor, arrays))
    original.library.function.add(signature={"name": "f"}, node_def=original.node[1:2])
    for _, tensor, _ in stored_constants(original, functions=True):
        tensor.dtype = kind.number
    untouched = copy.deepcopy(original)
    unpacked = graph.load(graph.to_text(graph.unpack(original)).encode())
    packed = graph.pack(unpacked, strings=True)
    assert original == untouched
    assert graph.unpack(packed) == unpacked
    for form, field, other in (
        (unpacked, kind.field, "tensor_content"),
        (packed, "tensor_content", kind.field),
    ):
        found = graph.constants(form, functions=True)
        for name, array in zip(["c0", "c1", "c2", "c3", "c1@f"], [*arrays, arrays[1]], strict=True):
            assert_same(found[name], array)
            assert bool(getattr(tensors_of(form)[name], field)) == bool(array.size)
            assert not getattr(tensors_of(form)[name], other)


def test_all_else_stays_as_it_was():
    original = graph_of(
        _proto.TensorProto(dtype="DT_VARIANT", variant_val=[{"type_name": "list"}]),
        sr.array_to_tensor([b"a"]),
    )
    original.node.add(name="other", op="Fill", attr={"value": {"tensor": sr.array_to_tensor([1, 2])}})
    original.node.add(name="open", op="Const", attr={"value": {"placeholder": "v"}})
    original.node[1].attr["value"].tensor.MergeFromString(b"\xf8\x07\x01")
    assert graph.pack(original) == graph.unpack(original) == original
    assert list(graph.constants(original)) == ["c1"]


def test_pack_writes_out_a_repeated_value_within_one_limit_for_the_graph():
    short = graph_of(filled(3, float_val=[1, 2]), filled(2))
    assert [tensor.tensor_content for tensor in tensors_of(graph.pack(short)).values()] == [
        struct.pack("<3f", 1, 2, 2),
        bytes(8),
    ]
    for function in graph.pack, graph.constants:
        function(short, max_tensor_size=20)
        with pytest.raises(sr.LimitError, match=r"node 'c1'.* 20 bytes"):
            function(short, max_tensor_size=19)


def test_bad_constants_name_their_node():
    for function in graph.unpack, graph.constants:
        with pytest.raises(sr.DecodeError, match="node 'c1': tensor_content has 3 bytes"):
            function(graph_of(filled(1), filled(1, tensor_content=b"abc")))
    with pytest.raises(sr.DecodeError, match="two constants are named 'x'"):
        graph.constants(_proto.GraphDef(node=[const("x", filled(1))] * 2))
    with pytest.raises(sr.DecodeError, match="node 'x' has no attribute 'value'"):
        graph.constants(_proto.GraphDef(node=[{"name": "x", "op": "Const"}]))
    with pytest.raises(TypeError, match=r"graph\.load"):
        graph.pack("model.pb")


def test_attributes():
    node = const("x", filled(3, float_val=[2]))
    assert graph.has_attr(node, "dtype")
    assert graph.get_dtype_attr(node, "dtype") == np.float32
    assert sr.tensor_to_array(graph.get_tensor_attr(node, "value")).tolist() == [2, 2, 2]
    with pytest.raises(sr.DecodeError, match=r"'x' has no attribute 'T' \(it has dtype, value\)"):
        graph.get_dtype_attr(node, "T")
    assert not graph.has_attr(node, "T")
    with pytest.raises(sr.DecodeError, match="'dtype' of node 'x' holds 'type', not 'tensor'"):
        graph.get_tensor_attr(node, "dtype")


@pytest.mark.parametrize(("sizes", "count"), [([], 1), ([2, 3], 6), ([-1, 0], 0), ([2**20] * 4, 2**80)])
def test_element_count(sizes, count):
    tensor = _proto.TensorProto(tensor_shape={"dim": [{"size": size} for size in sizes]})
    assert [graph.element_count(each) for each in (sizes, tensor, tensor.tensor_shape)] == [count] * 3


@pytest.mark.parametrize("shape", [[-1, 3], _proto.TensorShapeProto(unknown_rank=True)])
def test_an_open_shape_has_no_element_count(shape):
    with pytest.raises(sr.DecodeError, match="unknown"):
        graph.element_count(shape)


def test_text_keeps_every_bit_of_every_float():
    edges = [0x8000_0000, 1, 0x7F7F_FFFF, 0xFF80_0000, 0x7FC0_0000, 0xFFC0_0000, 0x15AE_43FD]
    doubles = np.array([0xFFF8 << 48, 1, 0x3FD5555555555555], "u8").view("f8")
    listed = graph.unpack(
        graph_of(sr.array_to_tensor(np.array(edges, "u4").view("f4")), sr.array_to_tensor(doubles))
    )
    listed.node[0].attr["f"].f = -np.nan
    again = graph.load(graph.to_text(listed).encode())
    assert again.SerializeToString(deterministic=True) == listed.SerializeToString(deterministic=True)

    payloads = np.array([0x7FC0_0123, 0x7F80_0001], "u4").view("f4")
    text = graph.to_text(graph.unpack(graph_of(sr.array_to_tensor(payloads))))
    assert_same(graph.constants(graph.load(text.encode()))["c0"], payloads)


def test_what_text_cannot_hold_is_refused_unless_lossy():
    newer, odd = graph_of(filled(1)), graph_of(filled(1))
    newer.node[0].MergeFromString(b"\xf8\x07\x01")
    assert graph.load(newer.SerializeToString()) == newer
    for write in graph.to_text, graph.to_json:
        with pytest.raises(sr.DecodeError, match="node 'c0' has fields"):
            write(newer)
    assert graph.load(graph.to_text(newer, lossy=True).encode()) == graph_of(filled(1))
    odd.node[0].attr["f"].MergeFromString(b"\x25\x01\x00\xc0\x7f")
    with pytest.raises(sr.DecodeError, match="NaN with a payload"):
        graph.to_text(odd)
    assert "f: nan" in graph.to_text(odd, lossy=True)


def test_rare_fields_survive_text_and_json():
    rare = _proto.GraphDef(
        version=3,
        debug_info={"files": ["a.py"], "frames_by_id": {7: {"line": 0}}, "name_to_trace_id": {"n": 0}},
        node=[
            {"name": '\x1b\n"', "op": "X", "attr": {"T": {"type": 77}, "": {}}, "experimental_type": {"i": 0}}
        ],
        library={"function": [{"arg_attr": {0: {}}, "control_ret": {"a": ""}}], "registered_gradients": [{}]},
    )
    assert graph.to_text(rare).replace("\n", "").isprintable()
    assert graph.load(graph.to_text(rare).encode()) == rare
    assert json.loads(graph.to_json(rare))["debugInfo"]["framesById"] == {"7": {"line": 0}}


def test_tensorflows_own_messages_work_too(tf):
    with tf.Graph().as_default() as built:
        tf.constant([1.5, 2], name="w")
    unpacked = graph.unpack(built.as_graph_def())
    assert isinstance(unpacked, tf.compat.v1.GraphDef)
    assert unpacked.node[0].attr["value"].tensor.float_val == [1.5, 2]
    assert graph.pack(unpacked) == built.as_graph_def()
    assert graph.constants(graph.load(graph.to_text(unpacked).encode()))["w"].tolist() == [1.5, 2]


@pytest.mark.parametrize(
    "function", [graph.constants, graph.pack, graph.unpack, graph.to_text, graph.to_json]
)
def test_a_path_is_not_a_graph(function):
    with pytest.raises(TypeError, match=r"use streamrec\.graph\.load"):
        function("frozen.pb")


def test_none_is_an_unknown_dimension():
    with pytest.raises(sr.DecodeError, match="unknown dimension"):
        graph.element_count([None, 3])


def test_a_constant_of_unknown_dtype_is_left_as_it_is():
    unknown = _proto.TensorProto(dtype=99, tensor_content=b"??")
    mixed = graph_of(unknown, sr.array_to_tensor(np.float32([1, 2])))
    unpacked = graph.unpack(mixed)
    assert [graph.get_tensor_attr(node, "value") for node in unpacked.node] == [
        unknown,
        filled(2, float_val=[1, 2]),
    ]
    assert graph.pack(unpacked) == mixed
    with pytest.raises(sr.DecodeError, match="node 'c0': unknown dtype number 99"):
        graph.constants(mixed)
