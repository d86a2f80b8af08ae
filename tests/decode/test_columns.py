import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamrec as sr
from streamrec.decode._columns import concat_columns, take_rows
from streamrec.decode._convert import as_column

_NUMBERS = st.integers(-(2**63), 2**63 - 1)
_ROW_TYPES = [
    _NUMBERS,
    st.binary(max_size=4),
    st.text(max_size=3),
    st.none() | _NUMBERS,
    st.none() | st.binary(max_size=4),
    st.lists(_NUMBERS, max_size=3),
    st.lists(st.binary(max_size=3), max_size=3),
    st.lists(st.lists(_NUMBERS, max_size=2), max_size=2),
    st.integers(0, 300).map(lambda n: list(range(n))),
]
any_rows = st.sampled_from(_ROW_TYPES).flatmap(lambda row: st.lists(row, min_size=1, max_size=8))


@given(any_rows, st.data())
def test_columns_act_like_lists(rows, data):
    column = as_column(rows)
    assert len(column) == len(rows)
    assert pickle.loads(pickle.dumps(column)).tolist() == column.tolist() == rows
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1)))
    assert take_rows(column, indices).tolist() == [rows[i] for i in indices]
    mask = data.draw(st.lists(st.booleans(), min_size=len(rows), max_size=len(rows)))
    assert take_rows(column, mask).tolist() == [row for row, keep in zip(rows, mask, strict=True) if keep]
    cut = data.draw(st.slices(len(rows)))
    assert take_rows(column, cut).tolist() == rows[cut]


@given(any_rows, st.integers(0, 8))
def test_parts_made_apart_join_to_the_whole(rows, cut):
    assert concat_columns([as_column(rows[:cut]), as_column(rows[cut:])]).tolist() == rows


def test_parts_of_other_types_do_not_join():
    with pytest.raises(ValueError, match="rows of int64 and of float64"):
        concat_columns([np.array([1]), np.array([1.5])])
    with pytest.raises(ValueError, match="rows of bytes and of string"):
        concat_columns([sr.Bytes([b"a"]), sr.Strings(["a"])])


def test_bytes_keep_trailing_nuls():
    values = [b"a\0\0", b"\0", b""]
    column = sr.Bytes(values)
    assert column == values
    assert column[0] == b"a\0\0"
    assert np.asarray(column).tolist() == values
    assert sr.Ragged(column, [0, 3, 3]).to_padded(b"\0").tolist() == [values, [b"\0"] * 3]


def test_pickled_bytes_leave_their_bundle_behind():
    column = sr.Bytes([bytes(1 << 20), b"small"])[1:]
    data = pickle.dumps(sr.Batch({"b": column}))
    assert len(data) < 1000
    assert pickle.loads(data)["b"] == [b"small"]


def test_a_carried_remainder_lets_go_of_old_buffers():
    rest = sr.Bytes([b"first"])
    for number in range(50):
        rest = concat_columns([rest, sr.Bytes([b"%d" % number])])[1:]
    assert rest == [b"49"]
    assert len(rest._buffers) == 1


def test_shaped_bytes():
    column = as_column(np.array([[b"a", b"b"], [b"c", b"d\0"]], object))
    assert column.shape == (2, 2)
    assert column[-1] == [b"c", b"d\0"]
    assert concat_columns([column[::-1], column[:1]]) == [[b"c", b"d\0"], [b"a", b"b"], [b"a", b"b"]]
    assert len(as_column(np.empty((3, 0), object)).take([0, 2])) == 2


def test_to_padded():
    column = sr.Ragged(np.arange(1, 6, dtype=np.int32), [0, 3, 3, 5])
    assert column.to_padded().dtype == np.int32
    assert column.to_padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 5, 0]]
    assert column.to_padded(-1, length=2).tolist() == [[1, 2], [-1, -1], [4, 5]]
    assert column.to_padded(length=4).shape == (3, 4)
    assert column[:0].to_padded().shape == (0, 0)
    assert as_column([[[1], [2, 3]], []]).to_padded().tolist() == [[[1, 0], [2, 3]], [[0, 0], [0, 0]]]


def test_a_list_of_arrays_has_one_kind_whatever_its_shapes():
    same, mixed = as_column([np.ones(2), np.ones(2)]), as_column([np.ones(2), np.ones((1, 3))])
    assert isinstance(same, sr.Arrays)
    assert same.stack().shape == (2, 2)
    assert [array.shape for array in concat_columns([same, mixed])[1:]] == [(2,), (2,), (1, 3)]
    with pytest.raises(ValueError, match="rows that differ"):
        mixed.stack()


def test_batch_take_and_pickle():
    batch = sr.Batch({"n": [1, 2, 3], "s": ["a", "b", "c"]}, cursor="here", seed=7)
    taken = pickle.loads(pickle.dumps(batch.take(batch["n"] > 1)))
    assert (taken.num_rows, taken.cursor, taken.seed) == (2, "here", 7)
    assert {name: column.tolist() for name, column in taken.items()} == {"n": [2, 3], "s": ["b", "c"]}
    assert batch.take([]).num_rows == 0
    with pytest.raises(IndexError, match="mask has 1 entries for 3 rows"):
        batch.take([True])
    with pytest.raises(IndexError, match="row 3"):
        batch.take([3])


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"a": [1], "b": [1, 2]}, ValueError, "'a' has 1, 'b' has 2"),
        ({"a": 1}, TypeError, "column 'a'.*not int"),
        ({"a": b"xy"}, TypeError, "column 'a'.*not bytes"),
        ({"a": [1, "x"]}, TypeError, "int, str"),
        ({"a": [b"x", "y"]}, TypeError, "expected bytes, found str"),
        ({"a": [{}]}, TypeError, "dict"),
        ({"a": [2**63, -1]}, TypeError, "these int values"),
        ({"a": sr.Ragged([1, 2], [0, 3])}, ValueError, "row_splits"),
        ({"a": sr.Masked([1, 2], [True])}, ValueError, "does not fit 2 rows"),
        ({1: [1]}, TypeError, "names must be str"),
    ],
)
def test_batch_refuses(columns, error, message):
    with pytest.raises(error, match=message):
        sr.Batch(columns)
