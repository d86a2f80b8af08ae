import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec._kernel._types import MAX_FEATURES
from streamrec.decode._decoder import Misfit
from streamrec.decode._example import MAX_SPARSE_CELLS, ExampleDecoder
from tests.support import kernels
from tests.support.examples import as_lists
from tests.support.wire_forms import entry, example, feature, field, floats, ints, strings

kernel = kernels.kernel
pytestmark = pytest.mark.usefixtures("kernel")

ABSENT = object()


def rows_of(*features):
    return sr.Bytes(example({} if value is ABSENT else {"a": value}) for value in features)


def column(spec, *features):
    return ExampleDecoder({"a": spec})._decode(rows_of(*features))["a"]


def refusal(features, payloads):
    with pytest.raises(Misfit) as caught:
        ExampleDecoder(features)._decode(sr.Bytes(payloads))
    return caught.value


def tensor(array):
    return strings(sr.array_to_tensor(array).SerializeToString())


def test_long_values_reach_a_large_column_whole_at_every_alignment():
    random = np.random.default_rng(0)
    rows = [random.random(size, np.float32) for size in random.integers(240, 1200, 600)]
    listed = column(sr.VarLen("float32"), *(floats(*row.tolist()) for row in rows))
    assert listed.values.nbytes > 1 << 20 and np.array_equal(listed.values, np.concatenate(rows))

    packed = [random.bytes(1031) for _ in range(1100)]
    assert column(sr.Raw("uint8", (1031,)), *map(strings, packed)).tobytes() == b"".join(packed)


def test_absent_kindless_and_empty_are_kept_apart():
    assert column(sr.VarLen("int64"), ABSENT, None, ints(), ints(4)).tolist() == [[], [], [], [4]]
    assert column(sr.Nullable("int64"), ABSENT, None, ints(), ints(0)).tolist() == [None, None, None, 0]
    assert column(sr.Fixed("int64", default=7), ABSENT, None, ints(4)).tolist() == [7, 7, 4]
    assert column(sr.Fixed("int64", (0,)), ints(), ints()).shape == (2, 0)
    assert "found 0" in refusal({"a": sr.Fixed("int64", default=7)}, rows_of(ints())).reason
    assert "with no kind" in refusal({"a": sr.Fixed("int64")}, rows_of(None)).reason
    assert "required" in refusal({"a": sr.Fixed("int64", (0,))}, rows_of(ABSENT)).reason


def test_every_string_of_a_list_is_returned():
    three = strings(b"x", b"", "é".encode())
    assert column(sr.VarLen("bytes"), three, strings(b"\0")).tolist() == [three[1], [b"\0"]]
    assert column(sr.Fixed("string", (3,), "-"), three, ABSENT).tolist() == [["x", "", "é"], ["-"] * 3]


def test_arrays_are_writable_and_outlive_later_batches():
    decoder = ExampleDecoder({"a": sr.Fixed("int64", (2,))})
    first = decoder._decode(rows_of(*[ints(1, 2)] * 100))["a"]
    assert first.flags.writeable and first.flags.c_contiguous and first.flags.aligned
    decoder._decode(rows_of(*[ints(3, 4)] * 100))
    assert first.tolist() == [[1, 2]] * 100


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        (sr.Fixed("int8", (2,), 1), (0, 2)),
        (sr.Fixed("string", (2,)), (0, 2)),
        (sr.Raw("float16", (2, 3)), (0, 2, 3)),
        (sr.Serialized("float32", (4,)), (0, 4)),
    ],
)
def test_no_rows(spec, shape):
    assert column(spec).shape == shape
    assert column(sr.VarLen("bytes")).row_splits.tolist() == [0]
    assert ExampleDecoder(None)._decode(sr.Bytes()) == {}


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("bool", 0, 1),
        ("int4", -8, 7),
        ("uint8", 0, 255),
        ("int32", -(2**31), 2**31 - 1),
        ("uint32", 0, 2**32 - 1),
    ],
)
def test_narrow_integers_are_range_checked(dtype, low, high):
    values = column(sr.Fixed(dtype, (2,)), ints(low, high))
    assert values.dtype.name == dtype and values.tolist() == [[low, high]]
    for bad in (low - 1, high + 1):
        misfit = refusal({"a": sr.VarLen(dtype)}, rows_of(ints(low, low), ints(), ints(bad), ints(bad)))
        assert (misfit.row, misfit.feature) == (2, "a") and f"fit {dtype}, found {bad}" in misfit.reason


def test_wider_types_keep_their_defaults_exactly():
    assert column(sr.Fixed("float64", default=0.1), floats(0.5), ABSENT).tolist() == [0.5, 0.1]
    assert column(sr.Fixed("uint64", (1,), 2**64 - 1), None, ints(5)).tolist() == [[2**64 - 1], [5]]
    assert column(sr.Fixed("bfloat16", default=2), floats(0.5), None).tolist() == [0.5, 2]
    assert "found -1" in refusal({"a": sr.Fixed("uint64")}, rows_of(ints(-1))).reason


@pytest.mark.parametrize(
    ("spec", "good", "bad", "reason"),
    [
        (sr.Fixed("int64"), ints(1), floats(), "expected int64 values, found float32"),
        (sr.VarLen("string"), strings(), ints(1), "expected bytes values, found int64"),
        (sr.Fixed("float32", (2,)), floats(1, 2), floats(1, 2, 3), 'for Fixed("float32", (2,)), found 3'),
        (sr.Nullable("bytes"), ABSENT, strings(b"", b""), "expected 1 value for"),
        (sr.Fixed("string", (2,)), strings(b"", b""), strings(b"", b"\xff"), "expected UTF-8"),
        (
            sr.Raw("int16", (2,)),
            strings(b"1234"),
            strings(b"123"),
            "expected 4 bytes for int16 of shape (2,), found 3",
        ),
        (sr.Serialized("int64", (1,)), tensor([1]), tensor([1.0]), "int64, found one of float64"),
        (sr.Serialized("int64", (1, 2)), tensor([[1, 2]]), tensor([[1], [2]]), "found (2, 1)"),
        (sr.Serialized("int64"), tensor([1]), strings(b"\xff"), "TensorProto"),
    ],
)
def test_a_misfit_names_its_row_and_feature_and_what_was_found(spec, good, bad, reason):
    payloads = rows_of(*[good] * 70, bad, good, bad)
    misfit = refusal({"a": spec}, payloads)
    assert (misfit.row, misfit.feature) == (70, "a")
    assert misfit.reason.startswith("feature 'a': ") and reason in misfit.reason
    assert [found.row for found in ExampleDecoder({"a": spec})._misfits(payloads)] == [70, 72]


def test_the_first_bad_row_is_refused_whatever_its_column_or_problem():
    features = {"a": sr.Fixed("int64"), "b": sr.Fixed("uint8"), "c": sr.Fixed("string")}
    good = {"a": ints(1), "b": ints(1), "c": strings(b"")}
    changes = [{"a": None}, {"b": ints(256)}, {"c": strings(b"\xff")}, {"c": ints(1)}]
    bad = [b"\xff", *(example({**good, **change}) for change in changes)]
    for first in bad:
        assert refusal(features, [example(good), first, *bad]).row == 1


def test_misfits_are_found_far_into_a_bundle():
    payloads = rows_of(*[ints(1)] * 4095, None, None, ints(1), None)
    assert [misfit.row for misfit in ExampleDecoder({"a": sr.Fixed("int64")})._misfits(payloads)] == [
        4095,
        4096,
        4098,
    ]


def test_a_missing_feature_lists_the_keys_found():
    reason = refusal({"lable": sr.Fixed("int64")}, [example({"label": ints(1), "\x1b[2J": None})]).reason
    assert "feature 'lable': required" in reason and "'label'" in reason and "\x1b" not in reason
    many = example({f"k{i:03}": None for i in range(500)})
    assert refusal({"a": sr.Fixed("int64")}, [many]).reason.endswith("'k019' and 480 more")


@pytest.mark.parametrize("features", [None, {"a": sr.Fixed("int64")}])
@pytest.mark.parametrize(
    ("payload", "advice"),
    [
        (_proto.Event(wall_time=1.7e9, step=3).SerializeToString(), "Events()"),
        (tensor([1, 2])[1][0], "Tensors()"),
        (field(1, example({"x": ints(1)})) * 2, "Payloads()"),
        (field(5, b"foreign"), "Payloads()"),
        (b"\xff\xd8\xff\xe0 an image", "Payloads()"),
    ],
)
def test_another_message_is_told_what_to_use(features, payload, advice):
    assert advice in refusal(features, [payload]).reason


def test_feature_lists_are_never_dropped_in_silence():
    record = example({"id": ints(1)}, {"steps": [ints(2)]})
    for features in (None, {"steps": sr.VarLen("int64")}, {"steps": sr.Fixed("int64", default=0)}):
        assert "read it with SequenceExample(" in refusal(features, [record]).reason
    assert as_lists(ExampleDecoder({"id": sr.Fixed("int64")})._decode(sr.Bytes([record]))) == {"id": [1]}
    assert as_lists(ExampleDecoder(None)._decode(sr.Bytes([example({"id": ints(1)}, {})]))) == {"id": [[1]]}


def test_no_spec_gives_every_feature_that_has_a_kind():
    records = [example({"z": ints(), "none": None, "s": None}), b"", example({"s": strings(b"x")})]
    columns = ExampleDecoder(None)._decode(sr.Bytes(records))
    assert list(as_lists(columns).items()) == [("s", [[], [], [b"x"]]), ("z", [[], [], []])]
    assert columns["z"].values.dtype == np.int64


def test_no_spec_holds_rows_to_the_first_kind():
    records = [example({"a": ints(1)})] * 40 + [example({"b": ints(1), "a": floats(1)})] * 40
    records += [example({"b": floats(1)}), field(1, entry("a", field(3, b"\x0a\x01\x80")))]
    misfit = refusal(None, records)
    assert (misfit.row, misfit.feature) == (
        40,
        "a",
    ) and "expected int64 values, found float32" in misfit.reason
    assert [misfit.row for misfit in ExampleDecoder(None)._misfits(sr.Bytes(records))] == [*range(40, 80), 81]


def test_an_unknown_field_beside_any_value_does_not_make_a_record_foreign():
    record = field(9) + example({"a": ints(1), "b": ints(2)})
    assert as_lists(ExampleDecoder(None)._decode(sr.Bytes([record]))) == {"a": [[1]], "b": [[2]]}
    assert ExampleDecoder(None)._decode(sr.Bytes([record + example({"a": None, "b": None})])) == {}


def test_no_spec_refuses_a_name_that_is_not_utf8():
    record = field(1, field(1, field(1, b"\xff"), field(2, feature(ints(1)))))
    assert "not a valid tf.Example" in refusal(None, [record]).reason


def test_raw_arrays():
    arrays = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    values = column(sr.Raw("float32", (2, 3)), *(strings(array.tobytes()) for array in arrays))
    assert values.dtype == np.float32 and values.flags.writeable and (values == arrays).all()
    large = np.arange(5000, dtype=np.int16)
    assert (column(sr.Raw("int16", 5000), *[strings(large.tobytes())] * 2) == large).all()
    assert column(sr.Raw("bool", 3), strings(b"\0\1\7")).view(np.uint8).tolist() == [[0, 1, 1]]


def test_serialized_tensors():
    arrays = np.arange(18, dtype=np.int32).reshape(3, 2, 3)
    assert column(sr.Serialized("int32", (2, 3)), *map(tensor, arrays)).tolist() == arrays.tolist()
    listed = _proto.TensorProto(dtype=3, tensor_shape={"dim": [{"size": 2}]}, int_val=[4]).SerializeToString()
    assert column(sr.Serialized("int32", 2), tensor(arrays[0, 0, :2]), strings(listed)).tolist() == [
        [0, 1],
        [4, 4],
    ]
    varying = column(sr.Serialized("int32"), tensor(arrays[0]), tensor(arrays[1, 0]))
    assert [array.shape for array in varying] == [(2, 3), (3,)]
    assert column(sr.Serialized("string", 1), tensor(["é"]), tensor(["b"])).tolist() == [["é"], ["b"]]


def test_a_small_proto_cannot_demand_a_huge_tensor():
    huge = _proto.TensorProto(dtype=3, tensor_shape={"dim": [{"size": 2**40}]}).SerializeToString()
    misfit = refusal({"a": sr.Serialized("int32")}, rows_of(strings(huge)))
    assert (misfit.error_type, misfit.option) == (sr.LimitError, None)


def test_a_huge_shape_reserves_no_more_than_the_records_hold():
    assert "found 1" in refusal({"a": sr.Fixed("int64", 2**31 - 1)}, rows_of(*[ints(1)] * 1000)).reason


def test_large_strings_stay_in_place_and_small_ones_do_not_pin_them(kernel):
    features = {
        "image": sr.Fixed("bytes", default=b"none"),
        "name": sr.Fixed("bytes"),
        "mask": sr.Nullable("bytes"),
    }
    large = strings(b"i" * 9000)
    records = [{"image": large, "name": strings(b"n")}, {"name": strings(b""), "mask": large}]
    payloads = sr.Bytes(map(example, records))
    columns = ExampleDecoder(features)._decode(payloads)
    assert as_lists(columns) == {
        "image": [b"i" * 9000, b"none"],
        "name": [b"n", b""],
        "mask": [None, b"i" * 9000],
    }
    assert [buffer.nbytes for buffer in columns["name"]._buffers] == [1]
    if kernel.Parser.__module__.startswith("streamrec._kernel._compiled"):
        assert columns["image"]._buffers[0] is payloads._buffers[0]


def test_many_features_are_read_up_to_a_limit():
    wide = example({f"f{i}": ints(i) for i in range(3000)})
    assert as_lists(ExampleDecoder(None)._decode(sr.Bytes([wide] * 2))) == {
        f"f{i}": [[i], [i]] for i in range(3000)
    }
    too_wide = field(1, *(b"\x0a\x08\x0a\x06%06d" % i for i in range(MAX_FEATURES + 1)))
    (misfit,) = ExampleDecoder(None)._misfits(sr.Bytes([too_wide, example({"a": ints(1)})]))
    assert (misfit.row, misfit.error_type, misfit.limit) == (0, sr.LimitError, MAX_FEATURES)


def test_empty_records_cannot_demand_splits_for_every_feature(monkeypatch):
    monkeypatch.setattr("streamrec.decode._example.MAX_SPARSE_CELLS", MAX_SPARSE_CELLS >> 10)
    misfit = refusal(None, [example({f"f{i}": ints() for i in range(128)})] + [b""] * 500)
    assert (misfit.row, misfit.error_type, misfit.option) == (128, sr.LimitError, "batch_size")


@pytest.mark.parametrize("features", [None, {"a": sr.VarLen("int64")}])
def test_a_decoder_pickles_and_serves_many_threads(features):
    decoder = pickle.loads(pickle.dumps(ExampleDecoder(features)))
    assert decoder._describe() == {
        "decoder": "example",
        "features": features and {"a": features["a"]._to_json()},
    }
    batches = [sr.Bytes([example({"a": ints(*[i] * 100)})] * 200) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for i, columns in enumerate(pool.map(decoder._decode, batches)):
            assert columns["a"].values.tolist() == [i] * 20_000
