import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec.decode._dtypes import TENSOR_TYPES
from streamrec.decode._tensor_proto import list_values, to_content
from tests.support.tensors import VALUE_TYPES, assert_same, sample

every_type = pytest.mark.parametrize("kind", VALUE_TYPES, ids=lambda kind: kind.name)


def tensor(dtype, shape, **fields):
    return _proto.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": n} for n in shape]}, **fields)


def read_by_tensorflow(tf, message):
    """Through the C++ decoder, which knows every dtype."""
    array = tf.io.parse_tensor(message.SerializeToString(), tf.as_dtype(message.dtype)).numpy()
    return np.asarray(array, object if message.dtype == 7 else None)


def test_type_table_agrees_with_tensorflow(tf):
    assert len(TENSOR_TYPES) * 2 + 1 == len(_proto.DataType.keys())
    for kind in TENSOR_TYPES:
        assert (kind.name, kind.enum_name) == (
            tf.as_dtype(kind.number).name,
            _proto.DataType.Name(kind.number),
        )


@every_type
@pytest.mark.parametrize("shape", [(), (1,), (7,), (2, 0, 3), (2, 3, 4)])
def test_round_trip(kind, shape):
    array = sample(kind, shape)
    for form in sr.array_to_tensor(array), sr.array_to_tensor(array).SerializeToString():
        result = sr.tensor_to_array(form)
        assert_same(result, array)
        assert isinstance(result, np.ndarray)
        assert result.flags.writeable


@every_type
@pytest.mark.parametrize("given", [0, 1, 4, 6, 9])
def test_both_encodings_and_the_repeated_last_value_equal_tensorflow(tf, kind, given):
    values = sample(kind, (given,))
    listed = tensor(kind.number, (2, 3))
    list_values(listed, values, kind)
    array = sr.tensor_to_array(listed)
    assert array.flags.writeable
    assert_same(array, read_by_tensorflow(tf, listed))
    if given:
        assert_same(array.ravel(), values[np.minimum(np.arange(6), given - 1)])
    packed = tensor(kind.number, (2, 3), tensor_content=to_content(array, kind))
    assert_same(sr.tensor_to_array(packed), array)
    assert_same(read_by_tensorflow(tf, packed), array)


@pytest.mark.parametrize(
    "value", [np.float16([1.5, -2]), np.complex64([[1j]]), True, [b"a", b""], np.uint64(2**63)]
)
def test_takes_tensorflows_own_messages_and_writes_its_bytes(tf, value):
    assert_same(sr.tensor_to_array(tf.make_tensor_proto(value)), tf.constant(value).numpy())
    assert sr.array_to_tensor(value).SerializeToString() == tf.io.serialize_tensor(value).numpy()


def test_a_tensor_summary_needs_no_tensorflow_to_read(tf, tmp_path):
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        tf.summary.write("weights", [[1.0, 2.0]], step=3)
        tf.summary.flush()
    last = list(tf.data.TFRecordDataset(list(map(str, tmp_path.iterdir()))))[-1].numpy()
    assert_same(
        sr.tensor_to_array(_proto.Event.FromString(last).summary.value[0].tensor), np.float32([[1, 2]])
    )


def test_any_layout_and_byte_order_is_stored_row_major_and_little_endian():
    array = np.arange(6, dtype=">i2").reshape(2, 3).T
    assert sr.array_to_tensor(array).tensor_content == bytes([0, 0, 3, 0, 1, 0, 4, 0, 2, 0, 5, 0])


def test_text_is_utf8_and_keeps_trailing_nuls():
    assert sr.array_to_tensor([["é\0"], ["b"]]).string_val == ["é\0".encode(), b"b"]
    assert sr.array_to_tensor(b"a\0").string_val == [b"a\0"]
    assert sr.array_to_tensor(np.array(["x", "yz"])).string_val == [b"x", b"yz"]


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        (tensor("DT_STRING", [2], tensor_content=bytes.fromhex("0102616263")), [b"a", b"bc"]),
        (tensor("DT_INT8", [1], int_val=[300]), [44]),
        (tensor("DT_INT4", [2], tensor_content=b"\x0f\xff"), [-1, -1]),
        (tensor("DT_BOOL", [2], tensor_content=b"\x02\x00"), [True, False]),
        (tensor("DT_FLOAT_REF", [], float_val=[2]), 2),
        (tensor("DT_FLOAT", [2], int_val=[5]), [0, 0]),
        (tensor("DT_UINT8", [1], int_val=[5], tensor_content=b"\x06"), [6]),
        (_proto.TensorProto(dtype="DT_HALF", half_val=[48128], tensor_shape={"unknown_rank": True}), -1),
    ],
)
def test_odd_but_valid_forms(message, wanted):
    assert sr.tensor_to_array(message).tolist() == wanted


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"\xff\xff", "not a serialized TensorProto"),
        (b"", "dtype is not set"),
        (tensor(77, []), "unknown dtype number 77"),
        (tensor("DT_VARIANT", []), "variant tensor .* has no array"),
        (tensor("DT_FLOAT", [2, -1]), r"\[2, -1\] has an unknown"),
        (tensor("DT_FLOAT", [0, 2**62, 2**62]), "too large"),
        (tensor("DT_FLOAT", [2], tensor_content=b"abcd"), "has 4 bytes.* needs 8"),
        (tensor("DT_STRING", [2**40], tensor_content=b"abcd"), "lacks the lengths"),
        (tensor("DT_STRING", [1], tensor_content=b"\x05ab"), "has 3 bytes.* needs 6"),
        (tensor("DT_COMPLEX64", [2], scomplex_val=[1, 2, 3]), "pairs"),
    ],
)
def test_invalid_tensors(message, reason):
    with pytest.raises(sr.DecodeError, match=reason):
        sr.tensor_to_array(message)


def test_a_small_proto_cannot_ask_for_a_huge_array():
    for huge in (
        tensor("DT_FLOAT", [2**40], float_val=[1]),
        tensor("DT_STRING", [2**20], string_val=[b"x" * 2000]),
    ):
        with pytest.raises(sr.LimitError) as caught:
            sr.tensor_to_array(huge)
        assert (caught.value.limit, caught.value.option) == (2**30, "max_tensor_size")
    assert sr.tensor_to_array(tensor("DT_FLOAT", [4], float_val=[1]), max_tensor_size=16).sum() == 4
    with pytest.raises(sr.LimitError):
        sr.tensor_to_array(tensor("DT_FLOAT", [5], float_val=[1]), max_tensor_size=16)
    with pytest.raises(sr.LimitError, match="rank 65"):
        sr.tensor_to_array(tensor("DT_FLOAT", [1] * 65))


def test_wrong_arguments():
    with pytest.raises(TypeError, match="not str"):
        sr.tensor_to_array("text")
    with pytest.raises(TypeError, match="datetime64"):
        sr.array_to_tensor(np.array(["2020"], "datetime64[Y]"))
    with pytest.raises(TypeError, match="not NoneType"):
        sr.array_to_tensor([b"a", None])


HEAD = tensor("DT_UINT8", [2]).SerializeToString()


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (HEAD + b"\x18\x01\x22\x02ab", b"ab"),
        (HEAD + b"\x22\x82\x00ab", b"ab"),
        (HEAD + b"\x22\x02ab\x22\x02cd", b"cd"),
        (HEAD + b"\x22\x02ab\x22\x00", b"\0\0"),
        (HEAD + b"\x22\x02ab\xf8\x07\x01", b"ab"),
        (b"\x22\x02ab" + HEAD, b"ab"),
    ],
)
def test_content_anywhere_in_the_message(data, wanted):
    assert sr.tensor_to_array(data).tobytes() == wanted


def test_the_array_does_not_share_the_callers_memory():
    data = bytearray(HEAD + b"\x22\x02ab")
    array = sr.tensor_to_array(data)
    data[-2:] = b"longer"
    assert array.tobytes() == b"ab"
