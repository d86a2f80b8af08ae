import pickle

import numpy as np
import pytest

import streamrec as sr
from streamrec._kernel._types import MAX_STEP_FILL
from streamrec.decode._decoder import Misfit
from tests.support import kernels
from tests.support.examples import as_lists
from tests.support.wire_forms import example, field, floats, ints, strings

kernel = kernels.kernel
pytestmark = pytest.mark.usefixtures("kernel")

CLIPS = sr.Bytes(
    [
        example({"id": ints(1)}, {"xy": [floats(1, 2), floats(3, 4)], "words": [strings(b"a", b"b"), None]}),
        example({"id": ints(2)}, {"xy": []}),
    ]
)


def steps_of(*rows):
    return sr.Bytes(example({}, {} if steps is None else {"a": steps}) for steps in rows)


def refusal(decoder, payloads):
    with pytest.raises(Misfit) as caught:
        decoder._decode(payloads)
    return caught.value


def test_context_and_two_feature_lists():
    decoder = sr.SequenceExample(
        {"id": sr.Fixed("int64")}, {"xy": sr.Fixed("float32", 2), "words": sr.VarLen("string")}
    )
    columns = pickle.loads(pickle.dumps(decoder))._decode(CLIPS)
    assert as_lists(columns) == {"id": [1, 2], "xy": [[[1, 2], [3, 4]], []], "words": [[["a", "b"], []], []]}
    assert columns["xy"].values.shape == (2, 2) and columns["xy"].row_splits.tolist() == [0, 2, 2]
    assert as_lists(decoder._decode(CLIPS[:0])) == {"id": [], "xy": [], "words": []}
    assert decoder._describe()["sequence"]["words"] == sr.VarLen("string")._to_json()


def test_none_means_everything_and_an_empty_mapping_nothing():
    assert list(sr.SequenceExample()._decode(CLIPS)) == ["id", "words", "xy"]
    assert list(sr.SequenceExample({})._decode(CLIPS)) == ["words", "xy"]
    assert as_lists(sr.SequenceExample(sequence={})._decode(CLIPS)) == {"id": [[1], [2]]}
    assert sr.SequenceExample()._describe() == {
        "decoder": "sequence_example",
        "features": None,
        "sequence": None,
    }


@pytest.mark.parametrize(("spec", "blank"), [(sr.Fixed("int64", default=9), 9), (sr.Nullable("int8"), None)])
def test_optional_steps_and_lists(spec, blank):
    columns = sr.SequenceExample({}, {"a": spec})._decode(steps_of([ints(1), None], None))
    assert columns["a"].tolist() == [[1, blank], []]


def test_steps_that_hold_arrays():
    frames = np.arange(6, dtype=np.uint8).reshape(3, 2)
    raw = [strings(frame.tobytes()) for frame in frames]
    protos = [strings(sr.array_to_tensor(frame).SerializeToString()) for frame in frames]
    for spec, steps in (
        (sr.Raw("uint8", 2), raw),
        (sr.Serialized("uint8", 2), protos),
        (sr.Serialized("uint8"), protos),
    ):
        column = sr.SequenceExample({}, {"a": spec})._decode(steps_of(steps[:1], steps[1:]))["a"]
        assert column.tolist() == [frames[:1].tolist(), frames[1:].tolist()]


@pytest.mark.parametrize(
    ("spec", "bad", "reason"),
    [
        (sr.Fixed("int64"), None, "required"),
        (sr.Fixed("int64"), ints(), "expected 1 value"),
        (sr.VarLen("int64"), floats(1), "expected int64 values, found float32"),
        (sr.VarLen("uint8"), ints(1, 256), "expected values that fit uint8"),
    ],
)
def test_a_misfit_names_its_step(spec, bad, reason):
    payloads = steps_of([ints(1)] * 3, [], [*[ints(1)] * 70, bad], [bad])
    misfit = refusal(sr.SequenceExample({}, {"a": spec}), payloads)
    assert (misfit.row, misfit.feature) == (2, "a")
    assert misfit.reason.startswith(f"feature list 'a', step 70: {reason}")


def test_a_missing_list_lists_the_keys_found():
    reason = refusal(sr.SequenceExample({}, {"id": sr.Fixed("int64")}), CLIPS).reason
    assert reason.endswith("The record has the features 'id' and the feature lists 'words', 'xy'")


def test_kinds_must_agree_between_steps_and_records():
    payloads = steps_of([None, ints(1)], [floats(1)], [ints(1), floats(1)], [ints(2)])
    assert [misfit.row for misfit in sr.SequenceExample()._misfits(payloads)] == [1, 2]


def test_malformed_feature_lists():
    assert "not a valid" in refusal(sr.SequenceExample({}, {}), sr.Bytes([field(2, b"\xff")])).reason


def test_one_name_cannot_be_two_columns():
    with pytest.raises(ValueError, match="'a' is in both"):
        sr.SequenceExample({"a": sr.VarLen("int64")}, {"a": sr.VarLen("int64")})
    both = sr.Bytes([*CLIPS, example({"a": ints(1)}, {"a": [ints(2)]}), *CLIPS])
    assert [(misfit.row, misfit.feature) for misfit in sr.SequenceExample()._misfits(both)] == [(2, "a")]
    assert sr.SequenceExample({})._decode(both)["a"].tolist()[2] == [[2]]


def test_arguments_are_checked():
    with pytest.raises(TypeError, match="sequence must be a mapping"):
        sr.SequenceExample({}, ["a"])


def test_empty_steps_cannot_demand_unbounded_memory():
    decoder = sr.SequenceExample({}, {"a": sr.Nullable("int64", MAX_STEP_FILL // 8 + 1)})
    misfit = refusal(decoder, steps_of([None] * 1000))
    assert (misfit.error_type, misfit.limit) == (sr.LimitError, MAX_STEP_FILL)
