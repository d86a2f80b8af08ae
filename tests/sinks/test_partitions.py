"""`partition_by`, read back by other people's readers."""

import errno
import itertools
import os

import numpy as np
import pytest

import streamrec as sr
from tests.support.faults import Crash, Faults
from tests.support.sinks import FEATURES, append, committed_ids, delta_rows, duckdb_connection, log_files

pq = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
pytestmark = pytest.mark.anyio

AWKWARD = ["a/b", "..", "a=b", "50%", "%41", "a b+c", "é😀", "line\nbreak", "NULL", "_x", "a\\b:*?#", None]


@pytest.fixture(params=["Parquet", "Delta"])
def sink_class(request):
    if request.param == "Delta":
        pytest.importorskip("deltalake", reason="needs the delta extra")
    return getattr(sr.sinks, request.param)


def rows_of(dest):
    if (dest / "_delta_log").exists():
        return delta_rows(dest)
    return pq.read_table(dest, schema=sr.sinks.arrow_schema(dest)).sort_by("id").to_pylist()


def keyed(values):
    """A transform that adds the column `key`, which goes round `values`."""
    return lambda batch: {"id": batch["id"], "key": [values[n % len(values)] for n in batch["id"]]}


async def test_any_text_and_null_comes_back(sink_class, source, dest):
    await sr.ingest(source, sink_class(dest, partition_by="key"), FEATURES, transform=keyed(AWKWARD))
    expected = [{"id": n, "key": AWKWARD[n % len(AWKWARD)]} for n in range(30)]
    assert rows_of(dest) == expected
    assert {part.parent.parent for part in dest.rglob("part-*")} == {dest}
    polars = pytest.importorskip("polars")
    if sink_class is sr.sinks.Delta:
        assert polars.read_delta(str(dest)).sort("id").to_dicts() == expected
        return
    pattern = f"{dest}/**/*.parquet"
    assert polars.scan_parquet(pattern, hive_partitioning=True).sort("id").collect().to_dicts() == expected
    found = duckdb_connection().sql(f"SELECT id, key FROM read_parquet('{pattern}') ORDER BY id").fetchall()
    assert found == [tuple(row.values()) for row in expected]


async def test_integers_booleans_and_dates_nest_in_the_order_given(sink_class, source, dest):
    def columns(batch):
        ids = batch["id"]
        return {"id": ids, "day": (ids % 2).astype("datetime64[D]"), "odd": ids % 2 == 1, "n": ids % 3 - 1}

    await sr.ingest(source, sink_class(dest, partition_by=["n", "day", "odd"]), FEATURES, transform=columns)
    assert rows_of(dest) == sr.Batch(columns({"id": np.arange(30)})).to_arrow().to_pylist()
    (part,) = (dest / "n=-1/day=1970-01-02/odd=true").iterdir()
    assert pq.ParquetFile(part).read().to_pydict() == {"id": [3, 9, 15, 21, 27]}


async def test_a_feature_that_is_read_without_a_spec(sink_class, tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", [0], country=b"NZ")
    append(source, [1])
    await sr.ingest(source, sink_class(dest, partition_by=["country"]))
    assert sorted(path.name for path in dest.glob("*=*")) == [
        "country=NZ",
        "country=__HIVE_DEFAULT_PARTITION__",
    ]
    assert sorted(committed_ids(dest)) == [[0], [1]]


@pytest.mark.parametrize(
    "transform", [None, lambda batch: {"id": batch["id"][::-1]}], ids=["plain", "reordered"]
)
async def test_a_folder_of_the_sources_path(sink_class, tmp_path, dest, transform):
    append(tmp_path / "in/day=mon/a.tfrecord", [0, 1])
    append(tmp_path / "in/day=t%2Fue/hour=3/a.tfrecord", [2, 3, 4])
    append(tmp_path / "in/other/a.tfrecord", [5])
    await sr.ingest(tmp_path / "in", sink_class(dest, partition_by=["day"]), FEATURES, transform=transform)
    days = ["mon", "mon", "t/ue", "t/ue", "t/ue", None]
    assert rows_of(dest) == [{"id": n, "day": day} for n, day in enumerate(days)]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files as Linux lists them")
async def test_open_partitions_are_bounded(tmp_path, dest, monkeypatch):
    monkeypatch.setattr("streamrec.sinks._parts.CHUNK_SIZE", 1)
    faults, most = Faults(monkeypatch), []

    def count_open(step, path):
        if step == "write":
            targets = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
            most.append(sum(target.endswith(".spool") for target in targets))

    faults.hook = count_open
    source = append(tmp_path / "in.tfrecord", range(60))
    sink = sr.sinks.Parquet(dest, partition_by="key", max_open_partitions=3)
    stats = await sr.ingest(source, sink, FEATURES, transform=keyed(range(5)), batch_size=20)
    assert max(most) == 3 and stats.commits == 1
    assert rows_of(dest) == [{"id": n, "key": n % 5} for n in range(60)]
    assert len(sr.sinks.committed_parts(dest)) == 9  # Five, and two more for each later batch.


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0.5], "not an integer, boolean, date or text"),
        ([b"\xff"], "not UTF-8"),
        (["é" * 50], "too long"),
        ([[1, 2]], "2 values in one row"),
        (["__HIVE_DEFAULT_PARTITION__"], "read back as null"),
    ],
)
async def test_values_that_no_folder_can_hold_are_refused(sink_class, source, dest, values, message):
    with pytest.raises(sr.SinkError, match=f"'key'.*{message}"):
        await sr.ingest(source, sink_class(dest, partition_by="key"), FEATURES, transform=keyed(values))
    assert sr.sinks.stored_cursor(dest) is None


async def test_wrong_names_and_changes_are_refused(sink_class, source, dest):
    for names in (["_path"], ["a/b"], ["a", "a"], [""]):
        with pytest.raises(ValueError, match="partition_by"):
            sink_class(dest, partition_by=names)
    for name, message in (("typo", "neither a column nor"), ("id", "every column")):
        with pytest.raises(sr.SinkError, match=message):
            await sr.ingest(source, sink_class(dest, partition_by=name), FEATURES)
    await sr.ingest(source, sink_class(dest, partition_by="key"), FEATURES, transform=keyed([1]), limit=5)
    with pytest.raises(sr.SinkError, match=r"written with partition_by=\['key'\], not \[\]"):
        await sr.ingest(source, sink_class(dest), FEATURES, transform=keyed([1]))


async def test_a_column_with_a_value_for_each_row_is_refused(tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", range(10_001))
    with pytest.raises(sr.LimitError, match="10,001 partitions"):
        await sr.ingest(
            source, sr.sinks.Parquet(dest, partition_by="key"), FEATURES, transform=keyed(range(1 << 20))
        )
    assert os.listdir(dest) == ["_streamrec"]


@pytest.mark.parametrize("kept", [0, 2])
async def test_a_log_that_is_behind_its_partitions_is_refused(sink_class, source, dest, kept):
    def job():
        sink = sink_class(dest, partition_by="key", part_size=1)
        return sr.ingest(
            source, sink, FEATURES, transform=lambda b: {**b, "key": b["id"] // 10}, batch_size=10
        )

    await job()
    for entry in log_files(dest, "*.commit")[kept:]:
        entry.unlink()
    with pytest.raises(sr.SinkError, match="does not know"):
        await job()


async def test_a_crash_at_each_step_of_a_commit_of_partitions_and_dead_letters(
    sink_class, tmp_path, monkeypatch
):
    def job():
        sink = sink_class(dest, partition_by="key")
        return sr.ingest(source, sink, FEATURES, transform=keyed("ab"), on_error="dead_letter")

    faults, source = Faults(monkeypatch), append(tmp_path / "in.tfrecord", [0, 1, b"bad", 2, 3])
    for number in itertools.count(step=2):
        dest = tmp_path / str(number)
        hit = faults.fail_step(number, crash=True)
        try:
            await job()
        except Crash:
            faults.power_off()
            faults.fail_step(-1, crash=False)
            await job()
        faults.fail_step(-1, crash=False)
        assert rows_of(dest) == [{"id": n, "key": "ab"[n % 2]} for n in range(4)], hit
        assert len(sr.sinks.dead_letters(dest)) == 1 and not log_files(dest, "*.spool")
        if not hit:
            break
    assert number > 40


async def test_a_failed_publication_is_finished_by_start_from(sink_class, source, tmp_path, monkeypatch):
    def refuse_second(step, path):
        if step == "rename" and "key=b" in path:
            raise OSError(errno.EROFS, "Read-only file system")

    faults = Faults(monkeypatch)
    faults.hook = refuse_second
    with pytest.raises(OSError, match="Read-only"):
        await sr.ingest(
            source, sink_class(tmp_path / "old", partition_by="key"), FEATURES, transform=keyed("ab")
        )
    faults.hook = lambda step, path: None
    await sr.ingest(source, sr.sinks.TFRecord(tmp_path / "new"), start_from=tmp_path / "old")
    assert [row["id"] for row in rows_of(tmp_path / "old")] == list(range(30))
    assert committed_ids(tmp_path / "new") == []


async def test_partitions_in_a_versioned_bucket(bucket, source, caplog):
    bucket.versioned = True
    sink = sr.sinks.Parquet(bucket.url, partition_by="key", part_size=1)
    await sr.ingest(source, sink, FEATURES, transform=keyed(["a/b", "é"]), batch_size=10)
    assert {key.split("/")[1] for key in bucket.keys("/part-")} == {"key=a%2Fb", "key=%C3%A9"}
    assert sorted(committed_ids(bucket.url)) == list(range(30))
    assert caplog.text.count("lifecycle rule") == 1
