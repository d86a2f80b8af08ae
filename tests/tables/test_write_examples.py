import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec.tables import _examples
from tests.support.commands import run
from tests.support.mock_bucket import bucket  # noqa: F401

COLUMNS = {
    "id": [2**63 - 1, -(2**63), 2**53 + 1, None, 0],
    "text": ["a", "", None, "naïve ☃", "nul\0"],
    "blob": [b"\xff\0", None, b"", b"x" * 300, b"y"],
    "score": [0.5, None, -2.0, float("inf"), 1.25],
    "flag": [True, False, None, True, False],
    "tokens": [[1, 2**62], [], None, [-1], [7, 8, 9]],
    "words": [["a", "é"], None, [], [""], ["z"]],
}


def stored_rows(source):
    """Each record's features, as the protobuf library reads them."""
    with sr.read_records(source) as records:
        examples = [_proto.Example.FromString(record.data).features.feature for record in records]
    return [{name: list(getattr(f, f.WhichOneof("kind")).value) for name, f in e.items()} for e in examples]


def expected_rows(columns):
    def listed(value):
        values = value if isinstance(value, list) else [value]
        return [item.encode() if isinstance(item, str) else item for item in values]

    rows = zip(*columns.values(), strict=True)
    return [{n: listed(v) for n, v in zip(columns, row, strict=True) if v is not None} for row in rows]


def ids(source):
    return [row["id"][0] for row in stored_rows(source)]


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_form(form, columns):
    if form == "mapping":
        return columns
    if form == "mappings":
        return ({name: values[n : n + 2] for name, values in columns.items()} for n in (0, 2, 4))
    pa = pytest.importorskip("pyarrow")
    table = pa.table(columns)
    if form == "sliced chunks":
        return pa.concat_tables([table, table.slice(0, 3), table.slice(3), table]).slice(5, 5)
    if form == "stream":
        return table.to_reader(max_chunksize=2)
    if form == "pandas":
        return table.to_pandas(types_mapper=pytest.importorskip("pandas").ArrowDtype)
    if form == "polars":
        return pytest.importorskip("polars").from_arrow(table)
    if form == "duckdb":
        settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        return pytest.importorskip("duckdb").connect(config=settings).from_arrow(table)
    return table


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    "form", ["mapping", "mappings", "table", "sliced chunks", "stream", "pandas", "polars", "duckdb"]
)
def test_every_form_of_a_table_gives_the_same_shards(tmp_path, monkeypatch, form, chunk_bytes):
    monkeypatch.setattr(_examples, "_CHUNK_BYTES", chunk_bytes)
    paths = sr.write_examples(as_form(form, COLUMNS), tmp_path / "new" / "train@3.gz")
    assert paths == [str(tmp_path / "new" / f"train-0000{n}-of-00003.gz") for n in range(3)]
    assert [len(stored_rows(path)) for path in paths] == [2, 2, 1]
    assert stored_rows(tmp_path / "new" / "train@3.gz") == expected_rows(COLUMNS)
    assert all(gzip.decompress(Path(path).read_bytes()) for path in paths)
    assert len(os.listdir(tmp_path / "new")) == 6  # The shards and their indexes.


def test_tensorflow_reads_the_shards(tmp_path, tf):
    columns = {name: values * 4000 for name, values in COLUMNS.items()}
    paths = sr.write_examples(as_form("table", columns), tmp_path / "train@2.gz")
    dtypes = {"score": tf.float32, **dict.fromkeys(("text", "blob", "words"), tf.string)}
    features = {name: tf.io.RaggedFeature(dtypes.get(name, tf.int64)) for name in columns}
    (records,) = tf.data.TFRecordDataset(paths, "GZIP").batch(10**5)
    rows = expected_rows(columns)
    for name, column in tf.io.parse_example(records, features).items():
        assert column.to_list() == [row.get(name, []) for row in rows]


def test_arrow_columns_are_encoded_from_their_own_buffers():
    pa = pytest.importorskip("pyarrow")
    from streamrec.decode._encode import stored_features

    table = pa.table({"n": [1, 2], "v": pa.array([[1], [2, 3]], pa.list_(pa.float32())), "s": ["ab", "c"]})
    (n, v, s), _ = stored_features(table, {})
    addresses = [column.chunk(0).buffers()[-1].address for column in table.columns]
    assert [n.values.ctypes.data, v.values.ctypes.data, s.values[0][0].ctypes.data] == addresses


def test_structs_become_a_feature_for_each_field(tmp_path):
    pa = pytest.importorskip("pyarrow")
    image = [{"bytes": b"i", "size": {"w": 3}}, None, {"bytes": None, "size": {"w": 4}}]
    objects = [[{"label": 1, "name": "a"}, {"label": 2, "name": "b"}], [], None]
    (path,) = sr.write_examples(pa.table({"image": image, "objects": objects}), tmp_path / "f")
    assert stored_rows(path) == [
        {"image/bytes": [b"i"], "image/size/w": [3], "objects/label": [1, 2], "objects/name": [b"a", b"b"]},
        {"objects/label": [], "objects/name": []},
        {"image/size/w": [4]},
    ]
    with pytest.raises(ValueError, match="two columns named 'image/bytes'"):
        sr.write_examples(pa.table({"image": image, "image/bytes": [1, 2, 3]}), path)


@pytest.mark.parametrize("form", ["mapping", "table"])
def test_lists_of_lists_are_feature_lists(tmp_path, form):
    columns = {"id": [1, 2], "steps": [[[1, 2], [3]], []]}
    with pytest.raises(TypeError, match="'steps'"):
        sr.write_examples(as_form(form, columns), tmp_path / "f")
    (path,) = sr.write_examples(as_form(form, columns), tmp_path / "f", feature_lists=["steps"])
    decoder = sr.SequenceExample({"id": sr.Fixed("int64")}, {"steps": sr.VarLen("int64")})
    (batch,) = sr.read_batches(path, decoder)
    assert {name: column.tolist() for name, column in batch.items()} == columns


@pytest.mark.parametrize(
    ("to", "options", "sizes"),
    [
        ("x@12.tfrecord", {}, [1] * 10 + [0, 0]),
        ("x.tfrecord", {"records_per_file": 4}, [4, 4, 2]),
        ("x.tfrecord", {"file_size": 100}, [3, 3, 3, 1]),
        ("x.tfrecord", {"file_size": 1}, [1] * 10),
    ],
)
def test_the_output_is_cut_in_order(tmp_path, monkeypatch, to, options, sizes):
    monkeypatch.setattr(_examples, "_CHUNK_BYTES", 50)
    paths = sr.write_examples({"id": np.arange(10)}, tmp_path / to, **options)
    assert [len(ids(path)) for path in paths] == sizes
    assert ids(tmp_path / f"x@{len(sizes)}.tfrecord") == list(range(10))


def test_no_rows_give_empty_files(tmp_path):
    assert [ids(path) for path in sr.write_examples({"id": []}, tmp_path / "a@2.gz")] == [[], []]
    assert [ids(path) for path in sr.write_examples([], tmp_path / "b")] == [[]]


def test_a_producer_may_fill_the_same_array_again(tmp_path):
    def tables(array):
        for number in range(50):
            array[:] = number
            yield {"id": array}

    (path,) = sr.write_examples(tables(np.empty(100, np.int64)), tmp_path / "f")
    assert ids(path) == np.repeat(np.arange(50), 100).tolist()


def test_a_stream_of_batches_is_written_as_it_is_read(tmp_path):
    sr.write_examples({"id": range(3000)}, tmp_path / "a")
    sr.write_examples(sr.read_batches(tmp_path / "a"), tmp_path / "b@2")
    assert ids(tmp_path / "b@2") == list(range(3000))


@pytest.mark.parametrize(
    ("last", "error", "words"),
    [
        (np.array([2**63], np.uint64), ValueError, "does not fit int64"),
        ([1.5], TypeError, "int64 in some rows and float in others"),
        (np.array(["2020-01-01"], "M8[s]"), TypeError, "cast it to int64"),
    ],
)
@pytest.mark.parametrize("to", ["t@2.gz", "t.gz"])
def test_a_late_error_changes_nothing(tmp_path, to, last, error, words):
    sr.write_examples({"id": [1, 2]}, tmp_path / to)
    before = listing(tmp_path)
    with pytest.raises(error, match=f"'id'.*{words}"):
        sr.write_examples([{"id": range(100)}, {"id": last}], tmp_path / to)
    assert listing(tmp_path) == before


def test_a_killed_write_leaves_nothing_to_read(tmp_path):
    code = """if True:
        import os, sys, streamrec as sr
        def tables():
            yield from [{"id": range(1000)}] * 5
            os.kill(os.getpid(), 9)
        sr.write_examples(tables(), sys.argv[1], records_per_file=1000)
    """
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "t"]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("*/[0-9]"))) == 4
    with pytest.raises(FileNotFoundError):
        ids(tmp_path)


def test_another_set_of_the_same_name_is_refused_or_removed(tmp_path):
    sr.write_examples({"id": [1, 2, 3]}, tmp_path / "t@3.gz")
    sr.write_examples({"id": [4, 5, 6]}, tmp_path / "t@3.gz")
    for to, options in ("t@2.gz", {}), ("t.gz", {"records_per_file": 5}):
        with pytest.raises(FileExistsError, match="t-00000-of-00003"):
            sr.write_examples({"id": [7]}, tmp_path / to, **options)
    assert ids(tmp_path) == [4, 5, 6]
    sr.write_examples({"id": [7]}, tmp_path / "t@2.gz", remove_other_shards=True)
    assert (ids(tmp_path), len(os.listdir(tmp_path))) == ([7], 4)


def test_wrong_arguments_are_refused_before_anything_is_made(tmp_path):
    for data, to, options, error in [
        ("data.csv", "x", {}, TypeError),
        ({"a": [1]}, "x@0", {}, ValueError),
        ({"a": [1]}, "x@2", {"file_size": 5}, ValueError),
        ({"a": [1]}, "x.bz2", {}, ValueError),
        ({"a": [1]}, "x", {"level": 3}, ValueError),
        ({"a": [1]}, "x/", {}, ValueError),
        ({"a": [1]}, "x", {"feature_lists": ["b"]}, ValueError),
        ({"a": [1], "b": [1, 2]}, "x", {}, ValueError),
        ({"a": [1]}, f"../{tmp_path.name}", {}, FileExistsError),
    ]:
        with pytest.raises(error):
            sr.write_examples(data, f"{tmp_path}/{to}", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
def test_shards_in_a_bucket_appear_together(bucket):  # noqa: F811
    paths = sr.write_examples({"id": range(10)}, f"{bucket.url}/t@3.gz")
    assert (paths[2], ids(bucket.url)) == (f"{bucket.url}/t-00002-of-00003.gz", list(range(10)))
    with sr.RecordFile(paths[2]) as file:
        assert len(file) == 3
    before = dict(bucket.objects)
    assert len(before) == 6
    with pytest.raises(TypeError):
        sr.write_examples([{"id": range(9)}, {"id": ["x"]}], f"{bucket.url}/u.gz", records_per_file=2)
    assert bucket.objects == before
    sr.write_examples({"id": [7]}, f"{bucket.url}/t@1.gz", remove_other_shards=True)
    assert sorted(bucket.objects) == ["out/.t-00000-of-00001.gz.srindex", "out/t-00000-of-00001.gz"]


def test_compressing_on_several_threads_writes_the_same_bytes(tmp_path):
    random = np.random.default_rng(0)
    records = [random.bytes(size) for size in [300_000] * 20 + [9 << 20] + [300_000] * 9]
    with sr.RecordWriter(tmp_path / "alone.gz", "gzip") as writer:
        writer.write_many(records)
    run("convert", tmp_path / "alone.gz", "--to", tmp_path / "together.gz", "--workers", 3)
    assert (tmp_path / "together.gz").read_bytes() == (tmp_path / "alone.gz").read_bytes()
    with sr.RecordFile(tmp_path / "together.gz") as file:
        assert [file[number] for number in (29, 20, 7)] == [records[29], records[20], records[7]]
