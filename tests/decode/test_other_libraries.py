"""Columns of Arrow, pandas and Polars keep their values, kinds and nulls, wherever they are given."""

import datetime
import decimal

import numpy as np
import pytest

import streamrec as sr
from tests.support.frames import frames
from tests.support.wire_forms import example, floats, ints, strings

pa = pytest.importorskip("pyarrow", reason="needs the arrow extra")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

IDS = [2**62 + 1, None, 2**62 + 2]
TEXTS = ["é", None, ""]
TOKENS = [[2**62 + 1, 2], None, []]

# The rows, their Arrow type, how the column is described, and the features that they are stored as.
CASES = {
    "ids": (IDS, pa.int64(), "nullable int64", [ints(IDS[0]), None, ints(IDS[2])]),
    "no null": ([1, 2], pa.uint8(), "uint8", [ints(1), ints(2)]),
    "only nulls": ([None, None], pa.int16(), "nullable int16", [None, None]),
    "flags": ([True, None, False], pa.bool_(), "nullable bool", [ints(1), None, ints(0)]),
    "floats": ([0.5, None], pa.float32(), "nullable float32", [floats(0.5), None]),
    "texts": (TEXTS, pa.string(), "nullable string", [strings("é".encode()), None, strings(b"")]),
    "blobs": ([b"a\0", b""], pa.large_binary(), "bytes", [strings(b"a\0"), strings(b"")]),
    "tokens": (TOKENS, pa.list_(pa.int64()), "nullable ragged int64", [ints(*TOKENS[0]), None, ints()]),
    "empty lists": ([[], []], pa.large_list(pa.int32()), "ragged int32", [ints(), ints()]),
    "words": ([["a"], []], pa.list_(pa.string()), "ragged string", [strings(b"a"), strings()]),
    "vectors": ([None, [1, 2]], pa.list_(pa.float32(), 2), "nullable float32 (2,)", [None, floats(1, 2)]),
    "pairs": (
        [None, ["a", "b"]],
        pa.list_(pa.string(), 2),
        "nullable string (2,)",
        [None, strings(b"a", b"b")],
    ),
    "grids": ([[[1], [2]]], pa.list_(pa.list_(pa.int8(), 1), 2), "int8 (2, 1)", [ints(1, 2)]),
}
HOLDERS = {
    "array": lambda array: array,
    "slice": lambda array: pa.concat_arrays([array[-1:], array, array])[1 : len(array) + 1],
    "chunks": lambda array: pa.chunked_array([array[:1], array[:0], array[1:]]),
    "dictionary": lambda array: pa.DictionaryArray.from_arrays(list(range(len(array)))[::-1], array[::-1]),
    "pandas": lambda array: pd.Series(array, dtype=pd.ArrowDtype(array.type)),
    "polars": pl.Series,
}


def check(column, rows, description):
    """Return `column` from a transform and from a decoding function."""
    for options in (
        {"decoder": sr.Payloads(), "transform": lambda _: {"x": column}},
        {"decoder": lambda _: {"x": column}},
    ):
        with sr.read_batches(frames([b""]), **options) as batches:
            (batch,) = batches
        assert batch["x"].tolist() == rows
        assert repr(batch) == f"<Batch of {len(rows)} rows: {{'x': {description}}}>"
        assert not isinstance(batch["x"], np.ndarray) or batch["x"].flags.writeable


def records(features):
    return [example({} if feature is None else {"x": feature}) for feature in features]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("case", CASES)
def test_arrow_data_in_any_holder(case, holder):
    rows, kind, description, features = CASES[case]
    column = HOLDERS[holder](pa.array(rows, kind))
    check(column, rows, description)
    assert sr.encode_examples({"x": column}) == records(features)


@pytest.mark.parametrize(
    ("column", "case"),
    [
        (pd.Series(IDS, dtype="Int64"), "ids"),
        (pd.array(IDS, dtype="Int64"), "ids"),
        (pd.Index(IDS, dtype="Int64"), "ids"),
        (pd.Series([IDS[0], pd.NA, IDS[2]], dtype=object), "ids"),
        (pd.Series(IDS, dtype="Int64").astype("category"), "ids"),
        (pd.Series([1, 2], dtype="uint8"), "no null"),
        (pd.Series([1, 2], dtype="UInt8"), "no null"),
        (pd.Series([True, None, False], dtype="boolean"), "flags"),
        (pd.Series([0.5, None], dtype="Float32"), "floats"),
        (pd.Series(TEXTS), "texts"),
        (pd.Series(TEXTS, dtype="string[python]"), "texts"),
        (pd.Series(["é", np.nan, ""], dtype=object), "texts"),
        (pd.Categorical(TEXTS), "texts"),
        (pd.Series([b"a\0", b""]), "blobs"),
        (pd.Series(TOKENS), "tokens"),
        (pa.array(TOKENS).to_pandas(), "tokens"),
        (pa.array(TOKENS).to_pandas().to_numpy(), "tokens"),
        (pd.Series([np.array(TOKENS[0]), None, []]), "tokens"),
        (pd.Series([np.empty(0, "int32")] * 2), "empty lists"),
        (pa.array([["a"], []]).to_pandas(), "words"),
        (pl.Series(TEXTS, dtype=pl.Categorical), "texts"),
        (pl.Series(TEXTS, dtype=pl.Enum(["", "é"])), "texts"),
        (pl.Series(TEXTS, dtype=pl.Object), "texts"),
        (pa.array(TEXTS).dictionary_encode(), "texts"),
        (pa.nulls(2, pa.int16()).dictionary_encode(), "only nulls"),
        (pa.array(TEXTS, pa.string_view()), "texts"),
        (pa.array(TOKENS, pa.list_view(pa.int64())), "tokens"),
        (pa.RunEndEncodedArray.from_arrays([1, 2, 3], IDS), "ids"),
    ],
)
def test_each_librarys_own_types(column, case):
    rows, _, description, features = CASES[case]
    check(column, rows, description)
    assert sr.encode_examples({"x": column}) == records(features)


def test_nulls_inside_a_list_are_kept_or_refused():
    for kind in pa.list_(pa.int64()), pa.list_(pa.int64(), 2):
        column = pa.chunked_array([[[1, 2]], [[3, None]]], kind)
        check(column, [[1, 2], [3, None]], "ragged nullable int64")
        with pytest.raises(TypeError, match=r"column 'x'.* a null among its values"):
            sr.encode_examples({"x": column})


def test_times_and_tensors():
    noon = datetime.datetime(2024, 1, 1, 12)
    zoned = pd.Series([noon, None], dtype="datetime64[us]").dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in pa.array([noon, None]), pl.Series([noon, None]), zoned:
        check(column, [noon, None], "nullable datetime64[us]")
    grid = np.arange(12).reshape(2, 2, 3)
    for array in grid, grid.transpose(0, 2, 1):
        check(pa.FixedShapeTensorArray.from_numpy_ndarray(array), array.tolist(), f"int64 {array.shape[1:]}")


@pytest.mark.parametrize("column", [[[], []], pd.Series([[], []]), pl.Series([[], []]), [np.array([])] * 2])
def test_empty_lists_with_no_type_are_read_as_any_type(column):
    written = sr.encode_examples({"x": column})
    for dtype in "int64", "float32", "bytes":
        with sr.read_batches(frames(written), {"x": sr.VarLen(dtype)}) as batches:
            assert [batch["x"].tolist() for batch in batches] == [[[], []]]


def test_empty_steps_with_no_type_are_read_as_any_type():
    written = sr.encode_examples({}, sequence={"x": [[[], []]]})
    with sr.read_batches(frames(written), sr.SequenceExample({}, {"x": sr.VarLen("int64")})) as batches:
        assert [batch["x"].tolist() for batch in batches] == [[[[], []]]]


TABLE = pa.table({"id": IDS, "text": TEXTS, "tokens": TOKENS})
TABLES = {
    "table": lambda: TABLE,
    "record batch": lambda: TABLE.to_batches()[0],
    "reader": TABLE.to_reader,
    "polars": lambda: pl.DataFrame(TABLE),
    "pandas": lambda: TABLE.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
    "pandas with an index": lambda: TABLES["pandas"]().set_index("id"),
}


@pytest.mark.parametrize("table", TABLES)
def test_whole_tables(table):
    assert {name: column.tolist() for name, column in sr.Batch(TABLES[table]()).items()} == TABLE.to_pydict()
    assert sr.encode_examples(TABLES[table]()) == sr.encode_examples(TABLE.to_pydict())


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("option", ["decoder", "transform"])
def test_a_function_may_return_a_table(table, option):
    with sr.read_batches(
        frames([b""]), **{"decoder": sr.Payloads(), option: lambda _: TABLES[table]()}
    ) as read:
        assert [batch.to_arrow().to_pydict() for batch in read] == [TABLE.to_pydict()]


def test_a_table_as_a_sequence_or_as_one_column():
    assert sr.encode_examples({}, sequence=pl.DataFrame({"s": [[1, 2]]})) == [
        example({}, {"s": [ints(1), ints(2)]})
    ]
    check(pd.DataFrame({"a": [1, 2], "b": [3, 4]}), [[1, 3], [2, 4]], "int64 (2,)")


def test_a_batch_comes_back_from_arrow():
    batch = sr.Batch(
        {
            "complex": sr.Masked(np.array([1j, 2], "complex64"), [True, False]),
            "steps": [[[1], []], []],
            "images": sr.Masked([np.ones((1, 2), "uint8"), np.zeros(3, "uint8")], [False, True]),
            "mixed": [np.ones((2, 1), "int32"), np.array([b"x"], object)],
        }
    )
    back = sr.Batch(batch.to_arrow())
    assert repr(back) == repr(batch)
    assert [column.tolist() for column in back.values()] == [column.tolist() for column in batch.values()]


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"x": pa.array([decimal.Decimal("0.1")])}, TypeError, "column 'x'.*decimal128"),
        ({"x": pa.array([{"a": 1}])}, TypeError, "column 'x'.*struct"),
        ({"x": [pl.Series(IDS)]}, TypeError, "column 'x'.*nulls"),
        ({"x": pd.DataFrame({"a": [2**62 + 1], "b": [0.5]})}, ValueError, "among floats"),
        (pa.table([[1], [2]], names=["x", "x"]), ValueError, "2 columns named 'x'"),
        (pd.DataFrame([[1]]), TypeError, "names must be str"),
        (pa.array([1]), TypeError, "expected a mapping"),
    ],
)
def test_what_no_column_holds_is_refused(columns, error, message):
    with pytest.raises(error, match=message):
        sr.Batch(columns)
