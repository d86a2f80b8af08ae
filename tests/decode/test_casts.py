"""No cast changes a number unasked, apart from rounding a float's last digits."""

import numpy as np
import pytest

import streamrec as sr
from tests.support.frames import frames
from tests.support.wire_forms import example, floats, ints


def read(values, spec):
    with sr.read_batches(frames([example({"x": floats(value)}) for value in values]), {"x": spec}) as batches:
        (batch,) = batches
    return batch["x"]


@pytest.mark.parametrize("spec", [sr.Fixed, sr.Nullable, sr.VarLen])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", 70000),
        ("float16", -65520),
        ("bfloat16", 3.4e38),
        ("float8_e4m3fn", 500),
        ("float8_e4m3fn", np.inf),
        ("float4_e2m1fn", 8),
        ("float4_e2m1fn", np.nan),
    ],
)
def test_a_float_past_the_range_of_its_spec_is_an_error(spec, dtype, value):
    with pytest.raises(sr.DecodeError, match=f"record 1 .*fit {dtype}"):
        read([1, value], spec(dtype))


def test_a_narrow_spec_rounds_and_keeps_what_is_not_finite():
    found = read([0.1, 1e-10, 65519, -np.inf, np.nan], sr.Fixed("float16"))
    np.testing.assert_array_equal(found, np.array([0.1, 0, 65504, -np.inf, np.nan], "float16"), strict=True)


@pytest.mark.parametrize(("dtype", "default"), [("float16", 70000), ("float32", 1e300)])
def test_a_default_must_fit(dtype, default):
    with pytest.raises(ValueError, match="does not fit"):
        sr.Fixed(dtype, default=default)


@pytest.mark.parametrize("value", [0.1, 1 / 3, 1234567.891, 2.0**24, 2.0**100, -1e30, 1e-40, 0.0, np.inf])
def test_floats_are_written_as_the_nearest_float32(value):
    for column in [value], np.array([value]):
        assert sr.encode_examples({"x": column}) == [example({"x": floats(value)})]


@pytest.mark.parametrize("value", [1e300, -1e39, 1e-300, 1700000001.5, 123456789.0, 2.0**24 + 1])
def test_a_float_that_float32_would_lose_is_refused(value):
    for column in [0.5, value], np.array([[value]]), [[value], []], [None, value], [np.array([value])]:
        with pytest.raises(ValueError, match=r"column 'x'.* would become .*astype"):
            sr.encode_examples({"x": column})
    with pytest.raises(ValueError, match="would become"):
        sr.encode_examples({}, sequence={"x": [[value]]})


def test_the_advice_of_that_error_works():
    times = np.array([1700000001.5])
    assert sr.encode_examples({"x": times.astype("float32")}) == [example({"x": floats(1700000000)})]
    written = sr.encode_examples({"x": sr.Arrays(times)})
    with sr.read_batches(frames(written), {"x": sr.Serialized("float64", ())}) as batches:
        assert [batch["x"].tolist() for batch in batches] == [[1700000001.5]]


def test_what_lies_under_a_null_is_not_judged():
    valid = [False, True]
    columns = {"f": sr.Masked([1e300, 1.0], valid), "u": sr.Masked(np.array([2**63, 1], "uint64"), valid)}
    assert sr.encode_examples(columns) == [example({}), example({"f": floats(1), "u": ints(1)})]
    assert len(sr.encode_examples({}, sequence={"s": sr.Masked([[1e300], [1.0]], valid)})) == 2


@pytest.mark.parametrize(
    "column",
    [
        [2**63],
        [2**64],
        [-(2**63) - 1],
        [2**53 + 1, 0.5],
        [[2**53 + 1], [0.5]],
        [np.array([2**53 + 1]), np.array([0.5])],
        [np.array([1]), np.array(["a"])],
        np.ma.array([[1, 2]], mask=[[False, True]]),
    ],
)
def test_other_values_that_would_change_are_refused(column):
    with pytest.raises((TypeError, ValueError), match="column 'x'"):
        sr.encode_examples({"x": column})


def test_integers_are_not_rounded_in_batches_tensors_or_padding():
    assert sr.Batch({"x": [1, 0.5]})["x"].tolist() == [1.0, 0.5]
    with pytest.raises(ValueError, match="9007199254740993"):
        sr.Batch({"x": [2**53 + 1, 0.5]})
    with pytest.raises(ValueError, match="9223372036854775809"):
        sr.array_to_tensor([[2**63 + 1, -1]])
    with pytest.raises(ValueError, match=r"fill 0\.5"):
        sr.Ragged([1], [0, 1, 1]).to_padded(0.5)
