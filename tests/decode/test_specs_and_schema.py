import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec.decode._choose import make_decoder
from streamrec.decode._schema import schema_document

FIXTURE = Path(__file__).parents[1] / "fixtures" / "schema-v1.json"
FEATURES = {
    "id": sr.Fixed("int64"),
    "score": sr.Fixed("float32", (2,), [0.5, float("nan")]),
    "name": sr.Fixed("bytes", default=b"\xff\0"),
    "größe": sr.Nullable(np.uint8),
    "tokens": sr.VarLen("int64"),
    "pixels": sr.Raw("uint8", (2, 2)),
    "state": sr.Serialized("bfloat16"),
}


def test_specs_are_values():
    assert pickle.loads(pickle.dumps(FEATURES)) == FEATURES
    assert len({sr.Fixed(np.int64, [2]), sr.Fixed("int64", 2), sr.Nullable("int64", 2)}) == 2
    with pytest.raises(AttributeError, match="immutable"):
        FEATURES["id"].dtype = "int8"


def test_defaults_fill_the_shape():
    assert sr.Fixed("int8", (2, 2), 3)._default_values().tolist() == [3] * 4
    assert sr.Fixed("int64", (2, 2), np.arange(4)).default == ((0, 1), (2, 3))
    assert sr.Fixed("string", (2,), "é\0")._default_values().tolist() == ["é\0".encode()] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sr.Fixed("int65"), "dtype must be"),
        (lambda: sr.Fixed(None), "dtype must be"),
        (lambda: sr.VarLen(object), "dtype must be"),
        (lambda: sr.VarLen("complex64"), "Raw or Serialized"),
        (lambda: sr.Raw(">f4", ()), "big-endian"),
        (lambda: sr.Raw("bytes", ()), "numeric dtype"),
        (lambda: sr.Fixed("int64", (-1,)), "use VarLen"),
        (lambda: sr.Fixed("int64", (None,)), "use VarLen"),
        (lambda: sr.Fixed("int64", (2**20, 2**20)), "past the limits"),
        (lambda: sr.Fixed("uint8", default=256), "does not fit dtype uint8"),
        (lambda: sr.Fixed("uint64", default=-1), "does not fit"),
        (lambda: sr.Fixed("int64", default=1.5), "does not fit"),
        (lambda: sr.Fixed("string", default=b"\xff"), "does not fit"),
        (lambda: sr.Fixed("int64", (3,), [1, 2]), "2 values"),
    ],
)
def test_wrong_specs_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("decoder", "message"),
    [(sr.Payloads, "parentheses"), ({"a": "int64"}, "'a' needs a spec"), (["a"], "decoder must be")],
)
def test_wrong_decoders_are_refused(decoder, message):
    with pytest.raises(TypeError, match=message):
        make_decoder(decoder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_version_loads_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "schema"
    path.write_text(FIXTURE.read_text("utf-8"), encoding, newline="\r\n")
    assert sr.load_schema(path) == FEATURES


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: FEATURES,
        lambda: sr.SequenceExample({"id": sr.Fixed("int64")}, {"steps": sr.VarLen("float32")}),
        lambda: sr.Tensors(),
        lambda: sr.Tensors("float32", (2,)),
        lambda: sr.Events(),
        lambda: sr.Payloads(),
    ],
)
def test_every_decoder_survives_the_file(tmp_path, make):
    described = make_decoder(make())._describe()
    (tmp_path / "s.json").write_text(json.dumps(schema_document(described), allow_nan=False))
    assert make_decoder(sr.load_schema(tmp_path / "s.json"))._describe() == described


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2, "features": {}}', "version 2.*upgrade"),
        ('{"features": {}}', '"version": 1'),
        ("[]", '"version": 1'),
        ('{"version": 1}', '"features" is missing'),
        ('{"version": 1,\n"features": {]', "not JSON.*line 2"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ('{"version": 1, "feature": {}}', "unknown key 'feature'"),
        ('{"version": 1, "decoder": [], "features": {}}', '"decoder" must be one of'),
        ('{"version": 1, "features": {"a": 1, "a": 2}}', "'a' is given twice"),
        ('{"version": 1, "features": {"a": {"spec": "Fixed"}}}', "'a': \"dtype\" is missing"),
        ('{"version": 1, "features": {"a": {"spec": "VarLen", "dtype": "int64", "size": []}}}', "'size'"),
        (
            '{"version": 1, "features": {"a": {"spec": "Fixed", "dtype": "int64", "shape": "x"}}}',
            "'a': shape",
        ),
    ],
)
def test_a_wrong_file_names_itself_and_the_cause(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(ValueError, match=f"s.json: .*{message}"):
        sr.load_schema(tmp_path / "s.json")
