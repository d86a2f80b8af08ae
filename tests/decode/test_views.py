import json
import pickle

import numpy as np
import pytest

import streamrec as sr
from streamrec.decode._schema import schema_document

LARGEST = 2**64 - 1


def read(tmp_path, rows, spec, **options):
    with sr.RecordWriter(tmp_path / "data") as writer:
        writer.write_many(sr.encode_examples({"x": sr.Ragged(np.concatenate(rows), [0, 2, 5, 9])}))
    with sr.read_batches(tmp_path / "data", {"x": spec}, **options) as batches:
        return [row for batch in batches for row in batch["x"].tolist()]


def test_a_list_that_does_not_fill_the_shape_is_rejected(tmp_path):
    rows, spec = [[1, 2], [1, 2, 3], [1, 2, 3, 4]], sr.Reshaped("int8", (2, None))
    assert read(tmp_path, rows, spec, on_error="skip") == [[[1], [2]], [[1, 2], [3, 4]]]
    with pytest.raises(sr.DecodeError, match=r"record 1 .*multiple of 2 values .* found 3"):
        read(tmp_path, rows, spec)


def test_unsigned_keeps_the_bits(tmp_path):
    rows = [[-1, 2], [0, 0, 0], [-2, 1, 1, 1]]
    assert read(tmp_path, rows, sr.Unsigned(sr.VarLen("int64")))[::2] == [
        [LARGEST, 2],
        [LARGEST - 1, 1, 1, 1],
    ]
    assert read(tmp_path, rows, sr.Unsigned(sr.Nullable("int64", 2)), limit=1) == [[LARGEST, 2]]


def test_they_survive_a_schema_file_and_a_pickle(tmp_path):
    specs = {"a": sr.Unsigned(sr.Reshaped("int64", (2, -1))), "b": sr.Unsigned(sr.Fixed("int64", default=0))}
    document = schema_document({"features": {name: spec._to_json() for name, spec in specs.items()}})
    (tmp_path / "schema.json").write_text(json.dumps(document))
    assert sr.load_schema(tmp_path / "schema.json") == specs == pickle.loads(pickle.dumps(specs))


@pytest.mark.parametrize(
    "signed", ["int64", sr.Fixed("int32"), sr.Raw("int64", ()), sr.Sparse("int64", "i", "v", 3)]
)
def test_unsigned_takes_only_one_column_of_listed_int64(signed):
    with pytest.raises(TypeError, match="Unsigned takes"):
        sr.Unsigned(signed)
