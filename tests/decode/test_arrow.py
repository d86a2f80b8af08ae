import io

import ml_dtypes
import numpy as np
import pytest

import streamrec as sr
from streamrec.decode._convert import as_column

pa = pytest.importorskip("pyarrow", reason="needs the arrow extra")
pq = pytest.importorskip("pyarrow.parquet")

_GRID = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
CASES = {
    "int8": (np.array([1, -2], np.int8), "int8"),
    "bool": (np.array([True, False]), "bool"),
    "half": (np.array([1.5, 2], np.float16), "halffloat"),
    "bfloat16": (np.array([1.5, -2], ml_dtypes.bfloat16), "float"),
    "int4": (np.array([7, -8], ml_dtypes.int4), "int8"),
    "shaped": (_GRID, "fixed_size_list<item: fixed_size_list<item: float>[3]>[2]"),
    "strided": (_GRID[:, 0, 1], "float"),
    "no values": (np.zeros((2, 0), np.int64), "large_list<item: int64>"),
    "bytes": (sr.Bytes([b"\xff\0", b""]), "large_binary"),
    "strings": (sr.Strings(["é", ""]), "large_string"),
    "shaped bytes": (as_column(np.array([[b"a"], [b"b"]], object)), "fixed_size_list<item: large_binary>[1]"),
    "ragged": (as_column([[1], [], [2, 3]])[1:], "large_list<item: int64>"),
    "steps": (as_column([[[b"a"], []], []]), "large_list<item: large_list<item: large_binary>>"),
    "null": (as_column([None, 1.5]), "double"),
    "null bool": (as_column([None, True]), "bool"),
    "null bytes": (as_column([b"a", None]), "large_binary"),
    "null shaped": (sr.Masked(_GRID[:, 0], [False, True]), "fixed_size_list<item: float>[3]"),
}


@pytest.mark.parametrize("name", CASES)
def test_types_and_values_survive_parquet(name):
    column, arrow_type = CASES[name]
    record_batch = sr.Batch({"c": column}).to_arrow()
    record_batch.validate(full=True)
    assert str(record_batch.schema.field("c").type) == arrow_type
    assert sr.Batch({"c": column}).take([]).to_arrow().schema == record_batch.schema
    file = io.BytesIO()
    pq.write_table(pa.Table.from_batches([record_batch]), file)
    assert pq.read_table(file)["c"].to_pylist() == record_batch["c"].to_pylist() == column.tolist()


def test_numbers_are_not_copied():
    values = np.arange(6)
    columns = {
        "f": values.reshape(3, 2),
        "r": sr.Ragged(values, [0, 1, 2, 6]),
        "m": sr.Masked(values[:3], [1, 0, 1]),
    }
    for array in sr.Batch(columns).to_arrow().columns:
        assert array.buffers()[-1].address == values.ctypes.data


def test_tensors_keep_their_shapes():
    arrays = [np.ones((2, 1), np.int16), np.array(5, np.int16)]
    columns = {"typed": sr.Arrays(arrays, np.int16), "any": sr.Arrays([arrays[1], np.array([b"x"], object)])}
    rows = sr.Batch({**columns, "z": np.array([1 + 2j, 0])}).to_arrow().to_pydict()
    assert rows["typed"] == [{"shape": [2, 1], "data": [1, 1]}, {"shape": [], "data": [5]}]
    assert rows["any"] == [
        {"dtype": "int16", "shape": [], "data": b"\5\0", "strings": None},
        {"dtype": "bytes", "shape": [1], "data": None, "strings": [b"x"]},
    ]
    assert rows["z"][0] == {"real": 1.0, "imag": 2.0}


def test_rows_without_columns():
    assert sr.Batch({}, 3).to_arrow().num_rows == 3


def test_a_mask_over_a_mask_keeps_both():
    column = sr.Masked(sr.Masked([1, 2, 3], [True, False, True]), [False, True, True])
    assert sr.Batch({"a": column}).to_arrow()["a"].to_pylist() == [None, None, 3]
