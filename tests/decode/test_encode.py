import ml_dtypes
import numpy as np
import pytest

import streamrec as sr
from streamrec.decode._example import ExampleDecoder
from tests.support import kernels
from tests.support.examples import Case, as_lists
from tests.support.wire_forms import example, floats, ints, strings

kernel = kernels.kernel
pytestmark = pytest.mark.usefixtures("kernel")


def test_the_known_vector():
    assert sr.encode_examples({"a": [1]}) == [bytes.fromhex("0a0c0a0a0a016112051a030a0101")]


@pytest.mark.parametrize(
    ("column", "features"),
    [
        (np.array([True, False]), [ints(1), ints(0)]),
        (np.arange(8, dtype=">u2").reshape(2, 2, 2)[:, :, 0], [ints(0, 2), ints(4, 6)]),
        (np.array([0.1, -np.inf]), [floats(0.1), floats(-np.inf)]),
        (np.array([1.5], ml_dtypes.bfloat16), [floats(1.5)]),
        (np.zeros((1, 0), np.float32), [floats()]),
        (["é", ""], [strings("é".encode()), strings(b"")]),
        (np.array([[b"a", b"b\0"]], object), [strings(b"a", b"b\0")]),
        ([[1, -1], []], [ints(1, -1), ints()]),
        ([[b"a"], []], [strings(b"a"), strings()]),
        ([np.array([1, 2]), np.array([]), np.array([3])], [ints(1, 2), ints(), ints(3)]),
        (sr.Ragged(np.arange(6).reshape(3, 2), [0, 1, 3]), [ints(0, 1), ints(2, 3, 4, 5)]),
        ([], []),
    ],
)
def test_each_kind_of_column(column, features):
    assert sr.encode_examples({"a": column}) == [example({"a": value}) for value in features]


def test_nulls_are_left_out():
    records = [{"b": ints(1)}, {"a": strings(b"x")}, {}]
    assert sr.encode_examples({"a": [None, "x", None], "b": [[1], None, None]}) == list(map(example, records))


def test_every_width_of_value_and_of_length():
    values = [-1, -(2**63), 2**63 - 1, *(2**bits + step for bits in range(63) for step in (-1, 0))]
    assert sr.encode_examples({"a": values}) == [example({"a": ints(value)}) for value in values]
    texts = [bytes(size) for size in [*range(140), *range(16_360, 16_390), 2**21]]
    assert sr.encode_examples({"k" * 3: texts}) == [example({"kkk": strings(text)}) for text in texts]


def test_arrays_keep_their_shapes():
    arrays = [np.ones((2, 3)), np.zeros((1, 2))]
    for column in (arrays, sr.Arrays(arrays)):
        decoded = ExampleDecoder({"a": sr.Serialized("float64")})._decode(sr.encode_examples({"a": column}))
        assert decoded["a"].tolist() == [array.tolist() for array in arrays]


def test_decoded_batches_survive_a_round_trip():
    for seed in range(25):
        case = Case(seed)
        decoder = ExampleDecoder(case.all_features)
        batch = sr.Batch(decoder._decode(sr.Bytes(case.written_by(example))))
        assert as_lists(decoder._decode(sr.encode_examples(batch))) == case.right_columns(
            case.all_features, {}
        )


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ([1], TypeError, "expected a mapping"),
        ({1: [1]}, TypeError, "names must be str"),
        ({"a": 1}, TypeError, "column 'a'"),
        ({"a": [1], "b": [1, 2]}, ValueError, "'a' has 1, 'b' has 2"),
        ({"a": np.ones(1, complex)}, TypeError, "column 'a': an Example has no list of complex128"),
        ({"a": np.array([2**63], np.uint64)}, ValueError, "does not fit int64"),
        ({"a": [[[1], [2]]]}, TypeError, "one flat list"),
        ({"a": sr.Ragged(np.ones(2), [0, 3])}, ValueError, "column 'a': row_splits"),
    ],
)
def test_what_cannot_be_stored_is_refused(columns, error, message):
    with pytest.raises(error, match=message):
        sr.encode_examples(columns)


@pytest.mark.parametrize(
    ("column", "rows"),
    [
        ([[1, 2], []], [[ints(1), ints(2)], []]),
        ([[[1, 2], []], [[3]]], [[ints(1, 2), ints()], [ints(3)]]),
        ([["a", None], None], [[strings(b"a"), None], None]),
        (np.arange(4).reshape(1, 2, 2), [[ints(0, 1), ints(2, 3)]]),
        (np.zeros((2, 0)), [[], []]),
        (np.array([["a", "b"]]), [[strings(b"a"), strings(b"b")]]),
        ([np.ones((1, 2)), np.zeros((0, 2))], [[floats(1, 1)], []]),
        ([[np.array([1, 2]), np.array([3])]], [[ints(1, 2), ints(3)]]),
        ([[bytes(20_000)] * 3], [[strings(bytes(20_000))] * 3]),
        ([], []),
    ],
)
def test_each_kind_of_sequence(column, rows):
    written = sr.encode_examples({"id": list(range(len(rows)))}, sequence={"s": column})
    lists = [None if steps is None else {"s": steps} for steps in rows]
    assert written == [example({"id": ints(row)}, value) for row, value in enumerate(lists)]


def test_either_part_of_a_sequence_example_may_be_empty():
    assert sr.encode_examples({}, sequence={"s": [[1]]}) == [example({}, {"s": [ints(1)]})]
    assert sr.encode_examples({"a": [1]}, sequence={}) == [example({"a": ints(1)})]


def test_decoded_sequences_survive_a_round_trip():
    for seed in range(25):
        case = Case(seed, sequences=True)
        decoder = sr.SequenceExample(case.all_features, case.all_lists)
        context = decoder._decode(sr.Bytes(case.written_by(example)))
        sequence = {name: context.pop(name) for name in case.all_lists}
        again = decoder._decode(sr.encode_examples(context, sequence=sequence))
        assert as_lists(again) == case.right_columns(case.all_features, case.all_lists)


@pytest.mark.parametrize(
    ("sequence", "error", "message"),
    [
        ([[1]], TypeError, "expected a mapping"),
        ({"s": [1]}, TypeError, "column 's': a row of a sequence is a list of steps"),
        ({"s": [[[[1]]]]}, TypeError, "column 's': .*one flat list"),
        ({"s": [[1], [2]]}, ValueError, "the sequence has 2 rows, and the context has 1"),
    ],
)
def test_what_is_no_sequence_is_refused(sequence, error, message):
    with pytest.raises(error, match=message):
        sr.encode_examples({"a": [1]}, sequence=sequence)
