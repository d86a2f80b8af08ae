"""Exactly once, whatever an object store answers."""

import asyncio
import json
import os
import threading
import time
from pathlib import Path

import pytest

import streamrec as sr
from streamrec.commit._destination_lock import WriterLock
from streamrec.pipeline._cursor import sequence_cursor
from tests.support.mock_bucket import MockBucket, Reply, error
from tests.support.s3 import ACCESS_KEY, SECRET_KEY
from tests.support.sinks import FEATURES, append, committed_ids, ids_in_part, make_sink, numbered, run, until

pytestmark = pytest.mark.anyio

IDS = list(range(30))


def answer(bucket, action, suffix, reply, times=1):
    """Let `reply(request)` answer the next such requests. Returns a list that gets each."""
    hit = []

    def intercept(request):
        if request.action == action and request.key.endswith(suffix) and len(hit) < times:
            hit.append(request)
            return reply(request)
        return None

    bucket.intercept = intercept
    return hit


@pytest.mark.parametrize("left", ["nothing", "an empty object", "zeros"])
async def test_a_copy_that_was_accepted_and_not_made_loses_no_part(bucket, source, left):
    def accept(request):
        if left == "nothing":
            return error(200, "ServiceUnavailable")
        size = len(bucket.objects[bucket.keys("spool$")[0]])
        bucket.objects[request.key] = bytes(size if left == "zeros" else 0)
        return Reply(202, headers=(("x-ms-copy-status", "pending"),))

    hit = answer(bucket, "copy", "", accept, times=2)
    stats = await run(source, "tfrecord", bucket.url)
    assert len(hit) == 2 and stats.rows_written == 30
    assert committed_ids(bucket.url) == IDS and not bucket.keys("spool$")


async def test_a_part_that_cannot_be_copied_keeps_its_spool(bucket, source):
    answer(bucket, "copy", "", lambda request: error(200, "ServiceUnavailable"), times=1000)
    with pytest.raises(OSError, match="accepted a copy"):
        await run(source, "tfrecord", bucket.url, sink_retries=1)
    assert len(bucket.keys("spool$")) == 1
    bucket.intercept = lambda request: None
    await run(source, "tfrecord", bucket.url)
    assert committed_ids(bucket.url) == IDS


def visible_ids(bucket):
    """What somebody sees who reads every part and knows nothing of the log."""
    return [number for key in bucket.keys("/part-") for number in ids_in_part(f"{bucket.url}/{key[4:]}")]


async def opened(bucket, format="tfrecord", **options):
    sink = make_sink(format, bucket.url, **options)
    return sink, await sink.open(sr.SinkContext())


@pytest.mark.parametrize("took_effect", [False, True], ids=["refused", "answer lost"])
@pytest.mark.parametrize(
    ("action", "suffix"),
    [
        ("put", "fence"), ("put", ".lease"), ("put", ".spool"), ("put", ".commit"), ("copy", ""),
        ("delete", ".spool"), ("list", ""), ("head", ""), ("get", ""),
    ],
)  # fmt: skip
async def test_one_503_costs_no_replay(bucket, source, action, suffix, took_effect):
    def refuse(request):
        if took_effect:
            bucket.perform(request)
        return error(503, "SlowDown")

    hit = answer(bucket, action, suffix, refuse)
    await run(source, "tfrecord", bucket.url, sink_retries=0)
    assert hit and visible_ids(bucket) == IDS


@pytest.mark.parametrize("suffix", [".lease", ".commit"])
async def test_a_409_without_a_winner_is_tried_again(bucket, source, suffix):
    hit = answer(bucket, "put", suffix, lambda request: error(409, "ConditionalRequestConflict"), times=2)
    await run(source, "tfrecord", bucket.url, sink_retries=0)
    assert len(hit) == 2 and visible_ids(bucket) == IDS


@pytest.mark.parametrize("status", [409, 503])
async def test_a_name_that_another_writer_won_meanwhile_is_not_taken_for_ours(bucket, source, status):
    def lose(request):
        bucket.objects[request.key] = b"the winner's"
        return error(status, "Conflict")

    hit = answer(bucket, "put", ".commit", lose)
    with pytest.raises(OSError, match="another writer has committed"):
        await run(source, "tfrecord", bucket.url, sink_retries=0)
    assert bucket.objects[hit[0].key] == b"the winner's" and visible_ids(bucket) == []


def refuse_key(code):
    def reply(request):
        failure = f"<Error><Key>{request.key}</Key><Code>{code}</Code><Message>No.</Message></Error>"
        return Reply(200, f"<DeleteResult>{failure}</DeleteResult>".encode())

    return reply


@pytest.mark.parametrize("code", ["SlowDown", "InternalError", "OperationAborted"])
async def test_a_bulk_delete_that_reports_a_busy_key_is_tried_again(bucket, source, code):
    hit = answer(bucket, "delete", ".spool", refuse_key(code), times=3)
    await run(source, "tfrecord", bucket.url, sink_retries=0)
    assert len(hit) == 3 and committed_ids(bucket.url) == IDS and not bucket.keys("spool$")


async def test_a_bulk_delete_that_is_forbidden_says_so(bucket, source):
    answer(bucket, "delete", ".spool", refuse_key("AccessDenied"))
    with pytest.raises(PermissionError, match="AccessDenied"):
        await run(source, "tfrecord", bucket.url)
    await run(source, "tfrecord", bucket.url)
    assert visible_ids(bucket) == IDS


@pytest.mark.parametrize(
    ("bucket", "versioned"), [("s3", False), ("s3", True), ("gs", True)], indirect=["bucket"]
)
async def test_a_fifth_of_all_requests_fail(bucket, versioned, tmp_path):
    source = append(tmp_path / "in.tfrecord", range(200))
    bucket.versioned = versioned
    bucket.fail_at_random(0.2, seed=1)
    stats = await run(source, "safetensors", bucket.url)
    bucket.intercept = lambda request: None
    assert visible_ids(bucket) == committed_ids(bucket.url) == list(range(200)) and stats.rows_written == 200


async def test_a_failed_piece_of_a_large_part_is_sent_again_alone(bucket, tmp_path):
    source = append(tmp_path / "big.tfrecord", range(20), blob=os.urandom(1 << 20))
    hit = answer(bucket, "upload", "", lambda request: error(503, "SlowDown"), times=2)
    await sr.ingest(source, sr.sinks.TFRecord(bucket.url), sink_retries=0)
    assert len(hit) == 2 and [action for action, _ in bucket.requests].count("begin") == 1
    assert [bucket.objects[key] for key in bucket.keys("/part-")] == [source.read_bytes()]


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
async def test_a_versioned_bucket_stores_each_part_once(bucket, format, source):
    bucket.versioned = True
    await run(source, format, bucket.url, limit=20)
    await run(source, format, bucket.url)
    stored = [data for _, data in bucket.history]
    assert [stored.count(bucket.objects[key]) for key in bucket.keys("/part-")] == [1, 1, 1]
    assert visible_ids(bucket) == committed_ids(bucket.url) == IDS


@pytest.mark.parametrize("arrived", [False, True])
async def test_a_direct_upload_that_was_cut_off_is_settled_by_the_next_job(bucket, format, source, arrived):
    def cut_off(request):
        if arrived:
            bucket.perform(request)
        return error(403, "AccessDenied")

    bucket.versioned = True
    await run(source, format, bucket.url, limit=10)
    answer(bucket, "put", f".{format}", cut_off)
    with pytest.raises(PermissionError):
        await run(source, format, bucket.url)
    assert sr.sinks.stored_cursor(bucket.url).records == 10 and committed_ids(bucket.url) == IDS[:10]
    assert (await run(source, format, bucket.url)).rows_written == (10 if arrived else 20)
    assert visible_ids(bucket) == committed_ids(bucket.url) == IDS
    assert (len(sr.sinks.committed_parts(bucket.url)), len(bucket.keys("/part-"))) == (3, 3 if arrived else 4)


@pytest.mark.parametrize("arrived", [False, True], ids=["late request", "late answer"])
async def test_a_late_direct_upload_is_fenced(bucket, monkeypatch, arrived):
    """The successor's parts are consumed before the stale writer wakes, so their names are free again."""
    bucket.versioned = True
    for name in ("acquire", "check"):
        monkeypatch.setattr(WriterLock, name, lambda *_: None)
    wake = threading.Event()

    def hold(request):
        if arrived:
            bucket.perform(request)
        wake.wait()
        return error(503, "SlowDown") if arrived else None

    stale, _ = await opened(bucket)
    await stale.commit(sequence_cursor("", 0))
    hit = answer(bucket, "put", ".tfrecord", hold)
    await stale.write(numbered(0, 1))
    late_commit = asyncio.create_task(stale.commit(sequence_cursor("", 1)))
    await until(late_commit, lambda: hit and (bucket.keys("/part-") or not arrived))
    successor, cursor = await opened(bucket)
    await successor.write(numbered(cursor.records, 3))
    await successor.commit(sequence_cursor("", 3))
    consumed = committed_ids(bucket.url)
    for part in sr.sinks.committed_parts(bucket.url):
        del bucket.objects[part.removeprefix("s3://bucket/")]
    wake.set()
    (outcome,) = await asyncio.gather(late_commit, return_exceptions=True)
    assert stale.is_retryable(outcome) and consumed + visible_ids(bucket) == [0, 1, 2]
    await stale.close()
    await successor.close()


async def test_an_undisturbed_lease_writes_nothing(bucket):
    sink, _ = await opened(bucket, lease_timeout=0.2)
    bucket.requests.clear()
    while len(bucket.requests) < 12:
        await asyncio.sleep(0.01)
    assert {action for action, _ in bucket.requests} == {"list", "get"}
    await sink.close()


@pytest.mark.parametrize("version", [1, 2])
async def test_a_lease_is_respected_whatever_its_holders_clock_says(bucket, source, version):
    fixtures = Path(__file__).parents[1] / "fixtures"
    fields = json.loads((fixtures / f"sinks-v{version}" / "000000000007.lease").read_text())
    assert fields.get("expires", 0) < time.time()
    bucket.objects["out/_streamrec/000000000007.lease"] = lease = json.dumps(fields | {"timeout": 3}).encode()
    job = asyncio.create_task(run(source, "tfrecord", bucket.url))
    await until(job, lambda: bucket.keys("knock$"))
    bucket.objects["out/_streamrec/000000000008.lease"] = lease
    with pytest.raises(sr.SinkError, match="another writer holds the lease: process 4242 on worker-1"):
        await job
    assert not bucket.keys("knock$|commit$")


@pytest.mark.parametrize("store", ["ignores", "refuses"])
async def test_a_store_without_conditional_writes_is_refused_unless_allowed(bucket, source, store, caplog):
    bucket.heeds_conditions = False
    if store == "refuses":
        bucket.intercept = lambda request: "If-None-Match" in request.headers and error(501, "NotImplemented")
    with pytest.raises(sr.SinkError, match=r"If-None-Match.*'unfenced'"):
        await run(source, "tfrecord", bucket.url)
    assert not bucket.keys("commit$")
    await run(source, "tfrecord", bucket.url, sink_options={"lock": "unfenced"})
    assert visible_ids(bucket) == IDS and "nothing stops a second writer" in caplog.text


def options_for(server):
    keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    return {"endpoint": server.endpoint, "region": "eu-west-1", **keys}


async def test_each_destination_has_its_own_storage_options(bucket, source):
    seen = []

    async def collect(batch):
        seen.extend(batch["id"])

    with MockBucket() as old, MockBucket() as new:
        at_old, at_new = {"storage_options": options_for(old)}, {"storage_options": options_for(new)}
        await run(source, "tfrecord", old.url, sink_options=at_old, limit=10)
        origin = {"start_from": old.url, "start_from_storage_options": options_for(old)}
        await run(source, "tfrecord", new.url, sink_options=at_new, limit=20, **origin)
        state = {"state": "s3://bucket/state", "state_storage_options": options_for(new)}
        await sr.ingest(source, collect, FEATURES, start_from=new.url, **state)
        parts = sr.sinks.committed_parts(old.url, **at_old) + sr.sinks.committed_parts(new.url, **at_new)
        assert [number for part in parts for number in ids_in_part(part)] + seen == IDS
        assert sr.sinks.stored_cursor("s3://bucket/state", **at_new).records == 30
        assert not any(SECRET_KEY.encode() in data for _, data in old.history + new.history)
    assert not bucket.requests
