"""The Delta sink, against deltalake and the readers that people use."""

import asyncio
import datetime
import decimal
import shutil
import threading

import numpy as np
import pytest

import streamrec as sr
from streamrec.commit._delta_storage import delta_storage_options
from streamrec.commit._destination_lock import WriterLock
from streamrec.pipeline._cursor import sequence_cursor
from tests.support.mock_bucket import MockBucket
from tests.support.s3 import ACCESS_KEY, SECRET_KEY, s3, s3_mount, s3_url  # noqa: F401
from tests.support.sinks import FEATURES, append, delta_ids, delta_rows, duckdb_connection, numbered, run

deltalake = pytest.importorskip("deltalake", reason="needs the delta extra")
pa = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.anyio


def ids_of(dest):
    return [row["id"] for row in delta_rows(dest)]


def clean_up_log(dest):
    table = deltalake.DeltaTable(dest)
    table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
    table.create_checkpoint()
    table.cleanup_metadata()
    table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    assert not (dest / "_delta_log" / f"{1:020}.json").exists()


async def test_each_reader_gets_each_record_once(source, dest):
    await run(source, "delta", dest, limit=20)
    await run(source, "delta", dest)
    version = deltalake.DeltaTable(dest).version()
    assert (await run(source, "delta", dest)).commits == 0 and deltalake.DeltaTable(dest).version() == version
    assert ids_of(dest) == delta_ids(dest) == list(range(30))
    polars = pytest.importorskip("polars")
    late = polars.scan_delta(str(dest)).filter(polars.col("id") >= 19).collect()
    assert sorted(late["id"]) == list(range(19, 30))
    rows = duckdb_connection().from_arrow(deltalake.DeltaTable(dest).to_pyarrow_dataset())
    assert rows.filter("id <= 10").order("id").fetchall() == [(n,) for n in range(11)]
    files = pa.table(deltalake.DeltaTable(dest).get_add_actions(flatten=True))
    assert sorted(files["max.id"].to_pylist()) == [9, 19, 29]


async def test_types_that_delta_lacks_keep_their_values(tmp_path, dest):
    unsigned = {
        name: np.array([np.iinfo(name).max], name) for name in ("uint8", "uint16", "uint32", "uint64")
    }
    columns = unsigned | {
        "id": np.array([0]),
        "half": np.array([0.5], np.float16),
        "a/matrix": np.array([[[1, 255], [3, 4]]], np.uint8),
        "ragged": [[b"a", b"\xff"]],
        "some text": ["é"],
        "complex": np.array([1 + 2j]),
        "time": np.array(["2026-01-02T03:04:05"], "datetime64[ns]"),
        "absent": sr.Masked(np.zeros((1, 2), np.float32), np.array([False])),
    }
    await sr.ingest(append(tmp_path / "in.tfrecord", [0]), sr.sinks.Delta(dest), transform=lambda _: columns)
    assert delta_rows(dest) == [
        {
            "uint8": 255, "uint16": 65535, "uint32": 2**32 - 1, "uint64": decimal.Decimal(2**64 - 1), "id": 0,
            "half": 0.5, "a/matrix": [[1, 255], [3, 4]], "ragged": [b"a", b"\xff"], "some text": "é",
            "complex": {"real": 1.0, "imag": 2.0}, "absent": None,
            "time": datetime.datetime(2026, 1, 2, 3, 4, 5, tzinfo=datetime.UTC),
        }
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"ID": [1]}, "cannot tell the columns 'id' and 'ID' apart"),
        ({"x": np.array([1], "timedelta64[s]")}, "no type for durations"),
        ({"x": np.array([1], "datetime64[ns]")}, "would lose data"),
        ({"key": [""]}, "read back as null"),
    ],
)
async def test_what_delta_cannot_hold_is_refused(tmp_path, dest, column, message):
    source, sink = append(tmp_path / "in.tfrecord", [0]), sr.sinks.Delta(dest, partition_by="key")
    with pytest.raises(sr.SinkError, match=message):
        await sr.ingest(source, sink, FEATURES, transform=lambda batch: {**batch, "key": ["a"], **column})
    assert sr.sinks.stored_cursor(dest) is None


async def test_added_columns(tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", [0])
    await sr.ingest(source, sr.sinks.Delta(dest), FEATURES)
    append(source, [1], score=0.5)
    await sr.ingest(source, sr.sinks.Delta(dest), FEATURES | {"score": sr.Nullable("float32")})
    assert delta_rows(dest) == [{"id": 0, "score": None}, {"id": 1, "score": 0.5}]


async def test_a_table_that_others_made(source, tmp_path):
    deltalake.write_deltalake(tmp_path / "fits", pa.table({"note": ["theirs"], "id": [-1]}))
    await run(source, "delta", tmp_path / "fits")
    assert delta_rows(tmp_path / "fits")[:2] == [{"id": -1, "note": "theirs"}, {"id": 0, "note": None}]
    deltalake.write_deltalake(tmp_path / "text", pa.table({"id": ["a"]}))
    deltalake.write_deltalake(tmp_path / "rule", pa.table({"id": [99]}))
    deltalake.DeltaTable(tmp_path / "rule").alter.add_constraint({"large": "id > 50"})
    for name, message in (("text", "column 'id' is \"string\""), ("rule", "delta.constraints.large")):
        with pytest.raises(sr.SinkError, match=message):
            await run(source, "delta", tmp_path / name)
        assert sr.sinks.stored_cursor(tmp_path / name) is None
    with pytest.raises(sr.SinkError, match="it is a Delta table"):
        await run(source, "parquet", tmp_path / "text")


@pytest.mark.parametrize("keys", [None, ["it's", None], [True], [datetime.date(2026, 1, 1)]], ids=str)
async def test_small_files_are_merged(tmp_path, dest, keys):
    def add_key(batch):
        return {**batch, "key": pa.array(keys).take(batch["id"] % len(keys))} if keys else batch

    source = append(tmp_path / "in.tfrecord", range(40))
    options = {"partition_by": "key"} if keys else {}
    await run(source, "delta", dest, sink_options=options, batch_size=2, transform=add_key)
    assert len(sr.sinks.committed_parts(dest)) == 4 * len(keys or [0])  # 17 in one, and three later.
    assert delta_rows(dest) == [{"id": n} | ({"key": keys[n % len(keys)]} if keys else {}) for n in range(40)]


async def test_a_large_file_is_not_rewritten_for_a_trickle(tmp_path, dest):
    source = append(tmp_path / "in.tfrecord", range(20_000))
    await run(source, "delta", dest, batch_size=20_000)
    (large,) = sr.sinks.committed_parts(dest)
    await run(append(source, range(20_000, 20_017)), "delta", dest, batch_size=1)
    assert large in sr.sinks.committed_parts(dest) and len(sr.sinks.committed_parts(dest)) == 2


async def test_a_clean_up_of_the_log_loses_and_repeats_nothing(source, dest):
    await run(source, "delta", dest, limit=20)
    clean_up_log(dest)
    await run(source, "delta", dest)
    assert ids_of(dest) == list(range(30))


@pytest.mark.parametrize("folder", ["_streamrec", "_delta_log"])
async def test_a_table_that_has_lost_one_of_its_logs_is_refused(source, dest, folder):
    await run(source, "delta", dest, limit=20)
    shutil.rmtree(dest / folder)
    with pytest.raises(sr.SinkError, match=folder):
        await run(source, "delta", dest)


async def test_shards_write_to_one_table_together(tmp_path, dest):
    for number in range(12):
        append(tmp_path / "in" / f"{number}.tfrecord", range(5 * number, 5 * number + 5))

    def shard(index):
        def own_column(batch):
            return {**batch, f"from_{index}": batch["id"]}

        return run(tmp_path / "in", "delta", dest, shard=(index, 3), batch_size=1, transform=own_column)

    await asyncio.gather(*map(shard, range(3)))
    assert sum(stats.records for stats in await asyncio.gather(*map(shard, range(3)))) == 0
    assert ids_of(dest) == list(range(60)) and len(delta_rows(dest)[0]) == 4
    assert len(sr.sinks.committed_parts(dest)) < 40
    assert sum(sr.sinks.stored_cursor(dest / f"_streamrec/writer-{n}-of-3").records for n in range(3)) == 60
    with pytest.raises(sr.SinkError, match=r"name one: .*writer-0-of-3"):
        sr.sinks.stored_cursor(dest)
    for other in (None, (0, 2)):
        with pytest.raises(sr.SinkError, match="another number of shards"):
            await run(tmp_path / "in", "delta", dest, shard=other)
    await run(append(tmp_path / "more.tfrecord", [60]), "delta", dest, sink_options={"writer": "more"})
    assert ids_of(dest) == list(range(61))


async def test_shards_that_were_replaced_cannot_go_on(tmp_path, dest):
    async def commit(shard, has_origin):
        sink = sr.sinks.Delta(dest)
        sink._begin_job(sr._options.Options(shard=shard), None, has_origin=has_origin)
        try:
            await sink.open(sr.SinkContext())
            await sink.commit(sequence_cursor("", 0))
        finally:
            await sink.close()

    await commit(None, False)
    await commit((0, 2), True)
    await commit((0, 2), False)
    with pytest.raises(sr.SinkError, match="were replaced"):
        await commit(None, True)


@pytest.mark.parametrize("cleaned", [False, True], ids=["", "log cleaned up"])
@pytest.mark.parametrize("frozen", ["before the table's commit", "after it"])
async def test_a_frozen_writer_that_wakes_up(dest, monkeypatch, frozen, cleaned):
    for name in ("acquire", "check"):
        monkeypatch.setattr(WriterLock, name, lambda *_: None)
    stale, successor = sr.sinks.Delta(dest), sr.sinks.Delta(dest)
    await stale.open(sr.SinkContext())
    real_commit = deltalake.DeltaTable.create_write_transaction
    is_frozen, wake = threading.Event(), threading.Event()

    def freezing(*args, **keywords):
        monkeypatch.setattr(deltalake.DeltaTable, "create_write_transaction", real_commit)
        if frozen == "after it":
            real_commit(*args, **keywords)
        is_frozen.set()
        wake.wait()
        if frozen != "after it":
            real_commit(*args, **keywords)

    monkeypatch.setattr(deltalake.DeltaTable, "create_write_transaction", freezing)
    await stale.write(numbered(0, 1))
    late_commit = asyncio.create_task(stale.commit(sequence_cursor("", 1)))
    await asyncio.to_thread(is_frozen.wait, 60)
    try:
        assert (await successor.open(sr.SinkContext())).records == 1
        await successor.write(numbered(1, 2))
        await successor.commit(sequence_cursor("", 2))
        deltalake.DeltaTable(dest).optimize.compact()  # Now the late file would no longer replace itself.
        if cleaned:
            clean_up_log(dest)
    finally:
        wake.set()
    (outcome,) = await asyncio.gather(late_commit, return_exceptions=True)
    assert stale.is_retryable(outcome) and ids_of(dest) == [0, 1]
    await stale.close()
    await successor.close()


@pytest.mark.parametrize("paused", ["between commits", "inside a commit"])
async def test_a_writer_that_others_overtake_while_the_log_is_cleaned_up(tmp_path, bucket, paused):
    """The version that it writes next is free again, and lies behind the checkpoint where nobody reads."""
    slow, entry = sr.sinks.Delta(bucket.url, writer="slow"), f"out/_delta_log/{2:020}.json"

    def overtake():
        bucket.intercept = lambda request: None
        source = append(tmp_path / "in.tfrecord", range(2, 5))
        sr.ingest_blocking(source, sr.sinks.Delta(bucket.url, part_size=1), FEATURES, batch_size=1)
        deltalake.DeltaTable(
            bucket.url, storage_options=delta_storage_options(bucket.url)
        ).create_checkpoint()
        for key in bucket.keys(r"_delta_log/0+[0-3]\.json"):
            del bucket.objects[key]

    await slow.open(sr.SinkContext())
    for number, stop in ((0, 1), (1, 5), (5, 6)):
        await slow.write(numbered(number, number + 1))
        if number == 1 and paused == "between commits":
            await asyncio.to_thread(overtake)
        elif number == 1:
            bucket.intercept = lambda request: overtake() if request[:2] == ("put", entry) else None
        await slow.commit(sequence_cursor("", stop))
        assert delta_ids(bucket.url) == list(range(stop))
    await slow.close()


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
async def test_a_fifth_of_all_requests_fail(bucket, source):
    bucket.fail_at_random(0.2, seed=2)
    await run(source, "delta", bucket.url, batch_size=15)
    bucket.intercept = lambda request: None
    assert delta_ids(bucket.url) == list(range(30))


async def test_storage_options_reach_deltalake(bucket, source, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", bucket.endpoint)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "the environment's")
    with MockBucket() as other:
        keys = set()
        other.intercept = lambda request: keys.add(
            request.headers["X-Amz-Security-Token"]
            or request.headers["Authorization"].split("=")[1].split("/")[0]
        )
        options = {"endpoint": other.endpoint, "access_key_id": "other", "secret_access_key": SECRET_KEY}
        await run(source, "delta", other.url, sink_options={"storage_options": options | {"region": "r"}})
        assert len(other.keys(r"_delta_log/.*\.json")) == 4 and keys == {"other"} != {ACCESS_KEY}
    assert not bucket.requests


async def test_a_table_in_a_real_bucket(tmp_path, s3_url):  # noqa: F811
    source = append(tmp_path / "in.tfrecord", range(20))
    options = {
        "sink_options": {"partition_by": "key"},
        "transform": lambda batch: {**batch, "key": ["a/b é"]},
    }
    await run(source, "delta", s3_url, batch_size=1, **options)
    assert delta_ids(s3_url) == list(range(20)) and len(sr.sinks.committed_parts(s3_url)) == 4


async def test_a_mount_without_hard_links_is_refused_before_any_commit(source, s3_mount):  # noqa: F811
    with pytest.raises(sr.SinkError, match="give the bucket's URL"):
        await run(source, "delta", s3_mount.path / "table")
    assert sr.sinks.stored_cursor(s3_mount.path / "table") is None
