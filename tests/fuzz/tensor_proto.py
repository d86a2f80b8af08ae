"""TensorProto bytes read as they do through protobuf: an array that survives both encodings, or our error."""

from google.protobuf.message import DecodeError as ProtobufError

import streamrec as sr
from streamrec import _proto
from streamrec.decode._dtypes import type_of_dtype
from streamrec.decode._tensor_proto import list_values, to_content
from tests.support.tensors import VALUE_TYPES, assert_same, sample


def encodings(array):
    kind = type_of_dtype(array.dtype)
    packed, listed = sr.array_to_tensor(array), sr.array_to_tensor(array)
    packed.tensor_content = to_content(array, kind)
    packed.ClearField(kind.field)
    listed.ClearField("tensor_content")
    listed.ClearField(kind.field)
    list_values(listed, array, kind)
    return [packed.SerializeToString(), listed.SerializeToString()]


def outcome(tensor):
    try:
        return sr.tensor_to_array(tensor, max_tensor_size=1 << 12)
    except (sr.DecodeError, sr.LimitError) as error:
        return str(error)


def check(data):
    try:
        right = outcome(_proto.TensorProto.FromString(data))
    except ProtobufError:
        right = "not a serialized TensorProto"
    array = outcome(data)
    if isinstance(right, str):
        assert array == right
        return
    assert_same(array, right)
    assert array.flags.writeable
    assert array.nbytes <= max(1 << 12, 16 * len(data))
    for encoded in encodings(array):
        assert_same(sr.tensor_to_array(encoded), array)


def seeds():
    return [data for kind in VALUE_TYPES for shape in [(), (2, 2)] for data in encodings(sample(kind, shape))]
