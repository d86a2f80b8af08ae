import gc
import io
import os

import pytest

import streamrec as sr
from streamrec import _proto
from streamrec.tables import _read
from tests.support.commands import run
from tests.support.frames import flip, frames
from tests.support.sinks import duckdb_connection
from tests.tables.test_write_examples import COLUMNS

pa = pytest.importorskip("pyarrow", reason="needs the arrow extra")

IDS = {"id": sr.Fixed("int64")}


def examples(**columns):
    return frames(list(sr.encode_examples(columns)))


def event(step, **values):
    summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
    return _proto.Event(wall_time=1, step=step, summary=summary).SerializeToString()


@pytest.fixture
def late(tmp_path):
    """The feature `extra` is only in the last file."""
    (tmp_path / "a").write_bytes(examples(id=list(range(5000))))
    (tmp_path / "b").write_bytes(examples(id=[5000], extra=[1.5]))
    return tmp_path


@pytest.fixture(params=["pyarrow", "polars", "duckdb"])
def consume(request):
    """A function from a stream to a dict of lists."""
    if request.param == "polars":
        polars = pytest.importorskip("polars")
        return lambda stream: polars.DataFrame(stream).to_dict(as_series=False)
    if request.param == "duckdb":
        connection = duckdb_connection()
        return lambda stream: pa.table(connection.sql("select * from stream")).to_pydict()
    return lambda stream: pa.table(stream).to_pydict()


def test_a_table_comes_back_as_it_was_written(tmp_path):
    sr.write_examples(pa.table(COLUMNS), tmp_path / "train@2.gz")
    table = sr.read_table(tmp_path / "train@2.gz")
    assert table.to_pydict() == COLUMNS | {
        "text": [b"a", b"", None, "naïve ☃".encode(), b"nul\0"],
        "tokens": [[1, 2**62], [], [], [-1], [7, 8, 9]],
        "words": [[b"a", "é".encode()], [], [], [b""], [b"z"]],
    }
    specs = sr.infer_schema(tmp_path) | {"text": sr.Nullable("string"), "flag": sr.Nullable("bool")}
    typed = sr.read_table(tmp_path, specs)
    assert typed["text"].to_pylist() == COLUMNS["text"] and typed["flag"].type == pa.bool_()


def test_the_inferred_decoder_is_that_of_the_schema_command(late, tmp_path_factory):
    (path := tmp_path_factory.mktemp("schema") / "json").write_text(run("schema", late, "--json").stdout)
    assert sr.infer_schema(late) == sr.load_schema(path) == {"extra": sr.Nullable("float32"), **IDS}
    assert sr.infer_schema(late, limit=10) == IDS
    assert sr.infer_schema(b"") is None


def test_other_kinds_of_records_are_inferred(tmp_path):
    sr.write_examples({"id": [1, 2], "xy": [[[1, 2]], [[3, 4], [5, 6]]]}, tmp_path / "s", feature_lists="xy")
    assert sr.read_table(tmp_path).to_pydict() == {"id": [1, 2], "xy": [[[1, 2]], [[3, 4], [5, 6]]]}
    assert sr.read_table(io.BytesIO(frames([b"some text"]))).to_pydict() == {"payload": [b"some text"]}


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"batch_size": 7, "ordered": False}])
def test_a_late_feature_is_kept(late, options):
    table = sr.read_table(late, **options).sort_by("id")
    assert table["extra"].to_pylist() == [None] * 5000 + [1.5]


def test_late_columns_do_not_depend_on_the_batches(late):
    def transform(batch):
        last = [row == [5000] for row in batch["id"].tolist()]
        return {**batch, "note": ["x" if n else None for n in last], "tags": [[1] * n for n in last]}

    whole, cut = (
        sr.read_table(late, sr.SequenceExample(), transform=transform, batch_size=n) for n in (9999, 1000)
    )
    assert cut.select(whole.column_names).equals(whole)
    assert cut.slice(4999).to_pydict() == {
        "id": [[4999], [5000]], "extra": [[], [1.5]], "note": [None, "x"], "tags": [[], [1]],
    }  # fmt: skip
    with pytest.raises(ValueError, match="column 'x' was int64 and is now double"):
        sr.read_table(late, IDS, transform=lambda b: {"x": b["id"] / 2 if b["id"][0] else b["id"]})


def test_files_that_grow_between_the_passes_lose_no_feature(late, monkeypatch):
    def read_batches(*arguments, **options):
        with open(late / "a", "ab") as file:
            file.write(examples(id=[1], newer=[2]))
        return sr.read_batches(*arguments, **options)

    monkeypatch.setattr(_read, "read_batches", read_batches)
    with pytest.raises(sr.Error, match="grew"):
        sr.read_table(late)


def test_damage_is_raised_or_reported_once(late):
    (late / "b").write_bytes(flip(examples(id=[1, 2]), 14))
    with pytest.raises(sr.CorruptError):
        sr.read_table(late)
    skips, stats = [], sr.Stats()
    assert sr.read_table(late, on_error="skip", on_skip=skips.append, stats=stats).num_rows == 5001
    assert (len(skips), stats.records) == (1, 5001)


@pytest.mark.parametrize("decoder", [IDS, sr.Events(), sr.Payloads()], ids=repr)
def test_no_rows_have_the_same_schema(decoder, consume):
    data = frames([event(1, loss=1)]) if isinstance(decoder, sr.Events) else examples(id=[1])
    schema = sr.read_table(data, decoder, provenance=True).schema
    assert sr.read_table(b"", decoder, provenance=True).equals(schema.empty_table())
    assert consume(sr.read_batches(b"", decoder, provenance=True)) == {name: [] for name in schema.names}


def test_wrong_calls_are_refused(late):
    assert sr.read_table(b"").shape == (0, 0)
    with pytest.raises(TypeError, match=r"read_table.*'limit'"):
        sr.read_table(late, limt=1)
    for function in sr.read_table, sr.infer_schema:
        with pytest.raises(ValueError, match="no end"):
            function(late, follow=True)
    reading, writing = os.pipe()
    with open(writing, "wb") as file:
        file.write(examples(id=[1]))
    with open(reading, "rb") as pipe:
        with pytest.raises(ValueError, match="only once"):
            sr.read_table(pipe)
        assert sr.read_table(pipe, IDS).num_rows == 1


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_a_folder_of_runs_is_one_table(tmp_path, options):
    runs = [".", "a/train", "a/validation", "b é"]
    for step, name in enumerate(runs):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "events.out.tfevents.1.host").write_bytes(frames([event(step, x=1, y=2)] * 2))
    table = sr.read_table(tmp_path, **options).sort_by("step")
    assert table["run"].to_pylist() == [name for name in runs for _ in range(4)]
    assert set(sr.read_table(tmp_path / "a/*/events*")["run"].to_pylist()) == {"train", "validation"}
    assert set(sr.read_table([tmp_path / "b é"] * 2)["run"].to_pylist()) == {"b é"}


def test_other_libraries_take_a_stream(late, consume):
    expected = {"extra": [None] * 5000 + [1.5], "id": list(range(5001))}
    assert consume(sr.read_batches(late, sr.infer_schema(late))) == expected
    with sr.read_batches(late, IDS) as stream:
        assert consume(stream) == {"id": expected["id"]}


def test_a_stream_fills_in_an_absent_feature_and_refuses_a_late_one(late, consume):
    assert consume(sr.read_batches([late / "b", late / "a"]))["extra"] == [[1.5]] + [[]] * 5000
    with pytest.raises(BaseException, match="column 'extra' has its first values after"):
        consume(sr.read_batches(late))


def test_a_failed_or_used_stream_never_looks_finished(late, consume):
    stream = sr.read_batches(late, IDS)
    consume(stream)
    with pytest.raises(Exception, match="only once"):
        consume(stream)
    (late / "b").write_bytes(examples(id=[1])[:-1])
    with pytest.raises(BaseException, match="TruncatedError"):
        consume(sr.read_batches(late, IDS))


def test_a_failure_is_repeated(late):
    stream = sr.read_batches(late)
    reader, other = (pa.RecordBatchReader.from_stream(stream) for _ in range(2))
    for _ in range(3):
        with pytest.raises(pa.ArrowException, match="'extra'"):
            reader.read_all()
        with pytest.raises(pa.ArrowException, match="only once"):
            other.read_all()
    with sr.read_batches(late) as stream:
        list(stream)
        with pytest.raises(RuntimeError, match="only once"):
            pa.table(stream)


def test_a_consumer_that_stops_early_closes_the_stream(late):
    stream = sr.read_batches(late, IDS, batch_size=10)
    reader = pa.RecordBatchReader.from_stream(stream)
    assert reader.read_next_batch().num_rows == 10
    del reader
    gc.collect()
    assert "closed" in repr(stream)


def test_ray_names_runs_alike_in_every_task(tmp_path):
    pytest.importorskip("ray", reason="needs the ray extra")
    from streamrec.ray import TFRecordDatasource

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "events").write_bytes(frames([event(1, x=1)]))
    tasks = TFRecordDatasource(tmp_path, sr.Events()).get_read_tasks(2)
    assert [[block["run"].to_pylist() for block in task()] for task in tasks] == [[["a"]], [["b"]]]


@pytest.mark.parametrize("empty", [b"", b"\x0a\x00"])
@pytest.mark.parametrize("other", [b"\x08\x01", b"hello"])
def test_empty_messages_do_not_make_other_records_pass_for_examples(tmp_path, empty, other):
    with sr.RecordWriter(tmp_path / "a") as writer:
        writer.write_many([other, empty, empty])
    assert sr.read_table(tmp_path / "a").to_pydict() == {"payload": [other, empty, empty]}
