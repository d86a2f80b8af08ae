"""What the parts hold, as other people's readers see it, and how columns may change."""

import json
import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import streamrec as sr
from streamrec.pipeline._cursor import sequence_cursor
from streamrec.sinks import _parts
from tests.support.frames import frames
from tests.support.sinks import (
    FEATURES,
    append,
    committed_ids,
    duckdb_connection,
    example,
    make_sink,
    payloads_in,
    run,
    tree,
)

pytestmark = pytest.mark.anyio

FIXTURES = Path(__file__).parents[1] / "fixtures" / "sinks-v1"


@pytest.fixture
def pq():
    return pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")


@pytest.fixture(params=[1, 1 << 30], ids=["a chunk a batch", "one chunk"])
def chunking(request, monkeypatch):
    monkeypatch.setattr(_parts, "CHUNK_SIZE", request.param)


def every_kind():
    return sr.Batch(
        {
            "flag": np.array([True, False, True]),
            "matrix": np.arange(12, dtype=np.float32).reshape(3, 2, 2)[:, ::-1],
            "nothing": np.zeros((3, 0), np.int16),
            "brain": np.array([1.5, -2, 0], ml_dtypes.bfloat16),
            "complex": np.array([1j, 2, 3 - 1j]),
            "blob": [b"a\0", b"", b"\xff"],
            "pairs": np.array([[b"a", b"b"], [b"", b"d"], [b"e", b"f"]], object),
            "text \N{SNOWMAN}": ["é", "", "c"],
            "tokens": [[1, 2], [], [3]],
            "words": [["a"], ["b", "c"], []],
            "steps": [[[1], [2, 3]], [], [[]]],
            "maybe": [1, None, 3],
            "maybe pair": sr.Masked(np.ones((3, 2), np.int8), [False, True, True]),
            "maybe text": [None, "b", None],
            "images": [np.ones((1, 2), np.uint8), np.zeros((0, 3), np.uint8), np.array(7, np.uint8)],
            "mixed": [np.ones(2, np.int32), np.array([b"x"], object), np.array(0.5)],
        }
    )


async def store(sink, batches, schema=None):
    try:
        await sink.open(sr.SinkContext(schema or {}))
        for batch in batches:
            await sink.write(batch if isinstance(batch, sr.Batch) else sr.Batch(batch))
        await sink.commit(sequence_cursor("", 1))
    finally:
        await sink.close()
    return sr.sinks.committed_parts(sink.destination)


def as_lists(batch):
    return {name: column.tolist() for name, column in batch.items()}


def rows_in(format, dest):
    if format == "parquet":
        pq = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
        return pq.read_table(dest, schema=sr.sinks.arrow_schema(dest)).to_pylist()
    parts = [as_lists(sr.sinks.read_safetensors(part)) for part in sr.sinks.committed_parts(dest)]
    return [dict(zip(part, row, strict=True)) for part in parts for row in zip(*part.values(), strict=True)]


@pytest.mark.usefixtures("chunking")
async def test_safetensors_holds_every_kind_of_column(dest):
    batch = every_kind()
    (part,) = await store(sr.sinks.Safetensors(dest), [batch, batch.take([2, 0]), batch])
    back, expected = sr.sinks.read_safetensors(part), batch.take([0, 1, 2, 2, 0, 0, 1, 2])
    assert as_lists(back) == as_lists(expected) and repr(back) == repr(expected)
    assert [array.dtype for array in back["mixed"]] == [array.dtype for array in expected["mixed"]]
    with safetensors.safe_open(part, "np") as file:
        assert json.loads(file.metadata()["streamrec"])["rows"] == 8
        assert file.get_tensor("matrix").tolist() == expected["matrix"].tolist()
        assert file.get_tensor("tokens.values").tolist() == [1, 2, 3, 3, 1, 2, 1, 2, 3]
        assert file.get_tensor("tokens.row_splits").tolist() == [0, 2, 2, 3, 4, 6, 8, 8, 9]
        assert file.get_tensor("blob.data").tobytes() == b"".join(expected["blob"])
        assert file.get_slice("brain").get_dtype() == "BF16"
        assert file.get_slice("complex").get_shape() == [8, 16]


def test_a_safetensors_part_of_version_1(tmp_path):
    part = FIXTURES / "every-kind.safetensors"
    assert as_lists(sr.sinks.read_safetensors(part)) == as_lists(every_kind())
    data, other = part.read_bytes(), tmp_path / "other"
    for content, error, message in [
        (data.replace(b'version\\": 1', b'version\\": 2'), sr.DecodeError, "newer streamrec"),
        (data[:-1], sr.TruncatedError, "ends inside"),
        (b"", sr.CorruptError, "not a whole"),
        (safetensors.numpy.save({"a": np.ones(2)}), sr.DecodeError, "no column map"),
    ]:
        other.write_bytes(content)
        with pytest.raises(error, match=message):
            sr.sinks.read_safetensors(other)


@pytest.mark.parametrize("other", ["a.values", "a.row_splits", "__metadata__"])
async def test_a_name_collision_is_refused(dest, other):
    with pytest.raises(sr.SinkError, match=f"both need the tensor '{other}'"):
        await store(sr.sinks.Safetensors(dest), [{"a": [[1]]}, {other: [1]}])
    assert tree(dest) == {}


@pytest.mark.usefixtures("chunking")
async def test_parquet_holds_every_kind_of_column(dest, pq):
    duckdb = pytest.importorskip("duckdb", reason="needs DuckDB")
    batch = every_kind()
    await store(sr.sinks.Parquet(dest), [batch, batch])
    table = pq.read_table(dest, schema=sr.sinks.arrow_schema(dest))
    assert table.to_pylist() == batch.to_arrow().to_pylist() * 2
    assert pq.read_table(dest).schema == table.schema == pq.read_schema(dest / "_streamrec/_common_metadata")
    query = duckdb.execute(
        'SELECT tokens, maybe, "maybe pair" FROM read_parquet(?)', [f"{dest}/**/*.parquet"]
    )
    assert query.fetchall() == [([1, 2], 1, None), ([], None, [1, 1]), ([3], 3, [1, 1])] * 2


async def test_a_parquet_folder_is_readable_while_a_part_is_being_written(dest, pq, monkeypatch):
    duckdb = pytest.importorskip("duckdb", reason="needs DuckDB")
    monkeypatch.setattr(_parts, "CHUNK_SIZE", 1)
    await store(sr.sinks.Parquet(dest), [{"id": [1]}])
    sink = sr.sinks.Parquet(dest)
    await sink.open(sr.SinkContext())
    for number in (2, 3):
        await sink.write(sr.Batch({"id": [number]}))
    assert list(dest.rglob("*.spool"))
    assert pq.read_table(dest).to_pylist() == [{"id": 1}]
    assert duckdb.execute("SELECT id FROM read_parquet(?)", [f"{dest}/**/*.parquet"]).fetchall() == [(1,)]
    await sink.close()


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("format", ["safetensors", "parquet"])
async def test_without_a_spec_late_features_are_kept(format, tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", [0, 1])
    append(source, [2], late=b"x")
    append(source, [3])
    await sr.ingest(source, make_sink(format, dest), batch_size=1)
    append(source, [4], later=0.5)
    await sr.ingest(source, make_sink(format, dest))
    rows = [{name: value for name, value in row.items() if value} for row in rows_in(format, dest)]
    assert rows == [
        {"id": [0]},
        {"id": [1]},
        {"id": [2], "late": [b"x"]},
        {"id": [3]},
        {"id": [4], "later": [0.5]},
    ]


async def test_the_published_schema_is_the_union(source, dest, pq):
    await sr.ingest(source, sr.sinks.Parquet(dest), FEATURES)
    append(source, [30], score=0.5)
    await sr.ingest(source, sr.sinks.Parquet(dest), {"score": sr.Nullable("float32"), **FEATURES})
    schema = pq.read_schema(dest / "_streamrec/_common_metadata")
    assert pq.read_table(dest, schema=schema)["score"].to_pylist() == [None] * 30 + [0.5]
    duckdb = pytest.importorskip("duckdb", reason="needs DuckDB")
    query = "SELECT count(*), sum(score) FROM read_parquet(?, union_by_name = true)"
    assert duckdb.execute(query, [f"{dest}/*.parquet"]).fetchall() == [(31, 0.5)]


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("format", ["safetensors", "parquet"])
async def test_a_transforms_nulls_and_empty_lists_fix_no_type(format, dest):
    rows = [{"a": None, "b": []}, {"a": "x", "b": [1]}, {"a": None, "b": []}, {"a": "y", "b": [2, 3]}]
    batches = [{"id": [0], **{name: [value] for name, value in row.items()}} for row in rows]
    await store(make_sink(format, dest), batches)
    assert [{"a": row.get("a"), "b": row.get("b") or []} for row in rows_in(format, dest)] == rows


@pytest.mark.parametrize("format", ["safetensors", "parquet"])
async def test_a_feature_that_changes_kind_is_refused_after_the_good_rows(format, tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", [0], score=1)
    await sr.ingest(source, make_sink(format, dest))
    append(source, [1])
    append(tmp_path / "in.tfrecord", [2], score=0.5)
    for _ in range(2):
        with pytest.raises(
            sr.DecodeError, match=r"record 2 .* 'score': expected int64 values, found float32"
        ):
            await sr.ingest(source, make_sink(format, dest), batch_size=1)
        assert [row["id"] for row in rows_in(format, dest)] == [[0], [1]]
    with pytest.raises(sr.SinkError, match="'score' was ragged int64 and is now ragged float32"):
        await sr.ingest(source, make_sink(format, dest), transform=lambda batch: batch)


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        ({"id": sr.Fixed("int32")}, r"'id' was Fixed\(dtype=\"int64\".* is now Fixed\(dtype=\"int32\""),
        ({"id": sr.Fixed("int64", (1,), default=0)}, "default=0"),
        ({"other": sr.VarLen("int64")}, "'id' is missing"),
        (None, "it had a spec and now has none"),
        (sr.Payloads(), 'the decoder was "example" and is now "payloads"'),
    ],
)
async def test_any_other_change_of_spec_is_refused(source, dest, decoder, message):
    await run(source, "safetensors", dest)
    before = tree(dest)
    with pytest.raises(sr.SinkError, match=message):
        await sr.ingest(source, sr.sinks.Safetensors(dest), decoder)
    assert tree(dest) == before


@pytest.mark.parametrize(
    ("spec", "absent"),
    [(sr.Fixed("int64", default=7), 7), (sr.Nullable("int64"), None)],
    ids=["default", "Nullable"],
)
async def test_a_feature_may_become_optional(tmp_path, dest, spec, absent):
    parquet = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
    source = append(append(tmp_path / "in.tfrecord", [0], score=1), [1])
    with pytest.raises(sr.DecodeError):
        await sr.ingest(source, sr.sinks.Parquet(dest), FEATURES | {"score": sr.Fixed("int64")})
    await sr.ingest(source, sr.sinks.Parquet(dest), FEATURES | {"score": spec})
    assert parquet.read_table(dest).to_pydict() == {"id": [0, 1], "score": [1, absent]}
    with pytest.raises(sr.SinkError, match="'score' was"):
        await sr.ingest(source, sr.sinks.Parquet(dest), FEATURES | {"score": sr.Fixed("int64", default=8)})


@pytest.mark.parametrize("partition_by", [None, "id"])
async def test_the_readers_of_the_manual_find_every_row_and_column(tmp_path, dest, partition_by):
    parquet = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    source = append(tmp_path / "in.tfrecord", [0, 1], early=1, late=2)
    features = FEATURES | {"early": sr.Fixed("int64")}
    await sr.ingest(source, sr.sinks.Parquet(dest, partition_by=partition_by), features, limit=1)
    pattern = f"{dest}/**/*.parquet"
    assert polars.scan_parquet(pattern, hive_partitioning=True).collect().to_dicts() == [
        {"id": 0, "early": 1}
    ]
    features["late"] = sr.Fixed("int64")
    await sr.ingest(source, sr.sinks.Parquet(dest, partition_by=partition_by), features)
    schema, rows = (
        sr.sinks.arrow_schema(dest),
        [{"id": 0, "early": 1, "late": None}, {"id": 1, "early": 1, "late": 2}],
    )
    assert parquet.read_table(dest, schema=schema).to_pylist() == rows
    assert pandas.read_parquet(dest, schema=schema)["late"].sum() == 2
    options = {"hive_partitioning": True, "schema": polars.Schema(schema), "missing_columns": "insert"}
    assert polars.scan_parquet(pattern, **options).collect().to_dicts() == rows
    query = f"SELECT id, late FROM read_parquet('{pattern}', union_by_name = true) ORDER BY id"
    assert duckdb_connection().sql(query).fetchall() == [(0, None), (1, 2)]


async def test_a_wrong_first_spec_does_not_bind_the_destination(source, dest):
    with pytest.raises(sr.DecodeError):
        await sr.ingest(source, sr.sinks.Safetensors(dest), {"id": sr.Fixed("float32")})
    await run(source, "safetensors", dest)
    assert committed_ids(dest) == list(range(30))


@pytest.mark.parametrize(("compression", "suffix"), [(None, ""), ("GZIP", ".gz"), ("zstd", ".zst")])
async def test_tfrecord_copies_any_payload_verbatim(dest, compression, suffix):
    payloads = [b"", b"not a message", os.urandom(70_000)]
    await sr.ingest(frames(payloads), sr.sinks.TFRecord(dest, compression=compression))
    (part,) = sr.sinks.committed_parts(dest)
    assert part.endswith(".tfrecord" + suffix)
    with sr.read_records(dest, compression=compression or "") as records:
        assert [record.data for record in records] == payloads
    if compression != "zstd":
        assert payloads_in(Path(part).read_bytes()) == payloads


async def test_tfrecord_with_a_decoder_writes_its_columns(tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", range(4), dropped=b"x")
    await sr.ingest(source, sr.sinks.TFRecord(dest), FEATURES, transform=lambda b: b.take(b["id"] % 2 == 1))
    (part,) = sr.sinks.committed_parts(dest)
    with sr.read_batches(part) as batches:
        assert as_lists(next(iter(batches))) == {"id": [[1], [3]]}


async def test_a_verbatim_copy_drops_no_column_silently(dest):
    with pytest.raises(sr.SinkError, match="'payload' and nothing else"):
        await sr.ingest(frames([example(id=1)]), sr.sinks.TFRecord(dest), provenance=True)


async def test_a_dtype_that_could_not_be_read_back_is_refused(format, dest):
    with pytest.raises(sr.SinkError, match=r"'pair' .* cannot be stored"):
        await store(make_sink(format, dest), [{"pair": np.zeros(2, [("a", "i4"), ("b", "f4")])}])


@pytest.mark.parametrize("format", ["safetensors", "parquet"])
async def test_events_go_into_the_column_sinks(format, corpus, dest):
    files = sorted(corpus.rglob("*tfevents*"))
    for number, path in enumerate(files):
        await sr.ingest(path, make_sink(format, dest / str(number)), sr.Events(), on_error="skip")
        with sr.read_batches(path, sr.Events(), on_error="skip") as batches:
            tags = [tag for batch in batches for tag in batch["tag"]]
        assert not tags or [row["tag"] for row in rows_in(format, dest / str(number))] == tags
    assert files


async def test_parts_roll_by_size(tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", range(1000))
    await run(source, "safetensors", dest, sink_options={"part_size": 8 * 300}, batch_size=100)
    sizes = [sr.sinks.read_safetensors(part).num_rows for part in sr.sinks.committed_parts(dest)]
    assert sizes == [300, 300, 300, 100]


async def test_a_part_is_not_held_in_memory(format, dest, monkeypatch):
    monkeypatch.setattr(_parts, "CHUNK_SIZE", 1 << 20)
    sink = make_sink(format, dest)
    await store(sink, [{"blob": [b""]}])
    tracemalloc.start()
    try:
        parts = await store(sink, ({"blob": [os.urandom(1 << 18)]} for _ in range(160)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert os.path.getsize(parts[1]) > 40 << 20 and peak < 15 << 20


async def test_a_checkpoint_goes_into_each_sink(format, corpus, dest):
    prefix = min(corpus.rglob("*.index"), key=lambda path: path.stat().st_size)
    with sr.checkpoint.read_tensors(prefix) as stream:
        tensors = dict(stream)
    await sr.ingest(sr.checkpoint.Source(prefix), make_sink(format, dest))
    assert (await sr.ingest(sr.checkpoint.Source(prefix), make_sink(format, dest))).commits == 0
    (part,) = sr.sinks.committed_parts(dest)
    if format == "safetensors":
        back = {name: np.asarray(column)[0, ...] for name, column in sr.sinks.read_safetensors(part).items()}
    elif format == "parquet":
        back = {row["name"]: sr.tensor_to_array(row["tensor"]) for row in rows_in(format, dest)}
    else:
        with sr.read_batches(part, {"name": sr.Fixed("string"), "tensor": sr.Fixed("bytes")}) as batches:
            (batch,) = batches
        back = dict(zip(batch["name"], map(sr.tensor_to_array, batch["tensor"]), strict=True))
    assert tensors and list(back) == list(tensors)
    for name, array in tensors.items():
        np.testing.assert_array_equal(back[name], array, strict=True)
