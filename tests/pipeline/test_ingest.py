"""`ingest` with users' own sinks."""

import asyncio
import errno
import threading

import anyio
import pytest

import streamrec as sr
from streamrec.discovery._source import Source
from streamrec.ingestion import _ingest_job
from tests.support.frames import flip
from tests.support.sinks import FEATURES, append, until

pytestmark = pytest.mark.anyio


class Recorder(sr.Sink):
    """An exactly-once sink in memory. `fail` maps (call, its number) to an error, or to "hang"."""

    def __init__(self, fail=None):
        self.calls, self.rows, self.pending, self.cursor = [], [], [], None
        self.fail = fail or {}
        self.busy = False

    async def _call(self, name):
        assert not self.busy, "calls overlap"
        self.calls.append(name)
        self.busy = True
        try:
            await anyio.sleep(0)
            if failure := self.fail.get((name, self.calls.count(name))) or self.fail.get(name):
                if failure == "hang":
                    await anyio.sleep_forever()
                raise failure
        finally:
            self.busy = False

    async def open(self, context):
        self.context = context
        await self._call("open")
        return self.cursor

    async def write(self, batch):
        self.pending += batch["id"].tolist()
        await self._call("write")

    async def commit(self, cursor):
        self.rows, self.pending, self.cursor = self.rows + self.pending, [], cursor
        await self._call("commit")

    async def abort(self):
        self.pending = []
        await self._call("abort")

    async def close(self):
        await self._call("close")


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "in" / "a.tfrecord", range(30))


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    attempts = []
    monkeypatch.setattr(_ingest_job, "backoff", lambda attempt: attempts.append(attempt) or 0)
    return attempts


def ingest(source, sink, **options):
    return sr.ingest(source, sink, FEATURES, **{"batch_size": 10, **options})


def follow(source, sink, **options):
    return asyncio.create_task(
        ingest(source, sink, follow=True, poll_interval=0.01, max_latency=0.01, **options)
    )


async def test_the_order_of_calls(source):
    sink = Recorder()
    stats = await ingest(source, sink)
    assert sink.calls == ["open", "write", "write", "write", "commit", "close"]
    assert sink.rows == list(range(30)) and list(sink.context.schema["features"]) == ["id"]
    assert (stats.records, stats.rows_written, stats.commits) == (30, 30, 1)
    sink.calls.clear()
    await ingest(source, sink)
    assert sink.calls == ["open", "close"]


async def test_a_function_with_state(source, tmp_path):
    seen = []

    async def sink(batch):
        if 20 in batch["id"] and seen[-1] == 19 and not failed:
            failed.append(True)
            raise KeyError("the user's own")
        seen.extend(batch["id"].tolist())

    failed = []
    with pytest.raises(KeyError, match="the user's own"):
        await ingest(source, sink, state=tmp_path / "state", commit_interval=0)
    assert sr.sinks.stored_cursor(tmp_path / "state").records == 20
    for _ in range(2):
        await ingest(source, sink, state=tmp_path / "state")
    assert seen == list(range(30))


async def test_a_failure_is_logged_under_the_name_of_the_users_sink(source, tmp_path, caplog):
    async def upload(batch):
        raise ConnectionError("refused")

    for sink, name in ((upload, "upload"), (Recorder({"write": ConnectionError("refused")}), "Recorder")):
        with pytest.raises(ConnectionError):
            await ingest(source, sink, state=tmp_path / "state", sink_retries=1)
        assert caplog.messages[-1].startswith(f"{name}: refused; replaying")


async def test_state_never_runs_ahead_of_the_sink_and_has_one_writer(source, tmp_path):
    sink, state = Recorder({"commit": "hang"}), tmp_path / "state"
    job = asyncio.create_task(ingest(source, sink, state=state))
    await until(job, lambda: "commit" in sink.calls)
    with pytest.raises(sr.SinkError, match="another writer"):
        await ingest(source, Recorder(), state=state)
    job.cancel()
    await asyncio.wait([job])
    assert sr.sinks.stored_cursor(state) is None
    assert (await ingest(source, Recorder(), state=state)).rows_written == 30


@pytest.mark.parametrize("call", [("open", 1), ("write", 1), ("write", 3), ("commit", 1), ("commit", 2)])
@pytest.mark.parametrize("failure", [sr.RetryableError("busy"), OSError(errno.EIO, "I/O error"), "hang"])
async def test_a_retryable_failure_aborts_reopens_and_replays(source, call, failure):
    sink = Recorder({call: failure})
    stats = await ingest(source, sink, commit_interval=0, sink_timeout=1)
    at = sink.calls.index("abort")
    assert sink.calls[at - 1 : at + 2] == [call[0], "abort", "open"] and sink.calls.count("close") == 1
    assert sink.rows == list(range(30)) and sink.context.attempt == 1
    assert (stats.sink_retries, stats.rows_written) == (1, 30)


async def test_retries_back_off_and_run_out(source, pauses):
    sink = Recorder({"write": ConnectionResetError("down"), "abort": RuntimeError("also down")})
    with pytest.raises(ConnectionResetError):
        await ingest(source, sink, sink_retries=3)
    assert sink.calls == ["open", "write", "abort"] * 4 + ["close"] and pauses == [0, 1, 2]


async def test_a_failure_stays_reported_until_the_sink_has_committed(source):
    class Watched(Recorder):
        async def write(self, batch):
            reported.append(dict(stats.storage_errors))
            await super().write(batch)

    stats, reported = sr.Stats(), []
    sink = Watched({("open", 1): sr.RetryableError("down"), ("write", 1): sr.RetryableError("full")})
    await ingest(source, sink, stats=stats, commit_interval=0)
    assert reported == [{}, {"Watched": "full"}, {}, {}]


async def test_an_outage_at_the_start_is_waited_out(source, tmp_path, monkeypatch):
    failures = [OSError(errno.ENOTCONN, "not connected")]

    def would_list(self, folder, names):
        if failures:
            raise failures.pop()
        return False

    monkeypatch.setattr(Source, "would_list", would_list)
    stats = await ingest(source, Recorder(), state=tmp_path / "state")
    assert (stats.sink_retries, stats.rows_written) == (1, 30)


async def test_a_timeout_names_the_call(source):
    with pytest.raises(TimeoutError, match=r"write did not return in 0.5 s \(sink_timeout\)"):
        await ingest(source, Recorder({"write": "hang"}), sink_timeout=0.5, sink_retries=0)


async def test_a_sink_that_fails_more_often_than_it_commits_gets_ahead(source):
    sink = Recorder({("write", number): sr.RetryableError("flaky") for number in range(3, 300, 3)})
    await ingest(source, sink, batch_size=1, commit_interval=None, sink_retries=3)
    assert sink.rows == list(range(30))


async def test_a_pipe_cannot_be_replayed(source):
    async def pipe():
        yield source.read_bytes()

    sink = Recorder({("open", 1): sr.RetryableError("nothing is read yet")})
    await ingest(pipe(), sink)
    assert sink.rows == list(range(30))
    with pytest.raises(sr.SinkError, match=r"\(busy\), and a pipe or iterable cannot be replayed"):
        await ingest(pipe(), Recorder({("write", 2): sr.RetryableError("busy")}))


async def test_good_records_are_committed_before_a_data_error(source):
    data = source.read_bytes()
    source.write_bytes(flip(data, len(data) // 30 * 25 + 14))
    sink = Recorder()
    for _ in range(2):
        with pytest.raises(sr.CorruptError) as caught:
            await ingest(source, sink)
        assert caught.value.index == 25 and sink.rows == list(range(25)) and sink.calls[-1] == "close"
    await ingest(source, sink, on_error="skip")
    assert sink.rows == [*range(25), *range(26, 30)]


async def test_an_error_of_the_source_is_not_retried_as_the_sinks(source):
    def transform(batch):
        if 10 in batch["id"]:
            raise ConnectionError("the user's own")
        return batch

    sink = Recorder()
    with pytest.raises(ConnectionError):
        await ingest(source, sink, transform=transform)
    assert sink.calls == ["open", "write", "commit", "close"]


async def test_the_cursor_is_committed_when_every_row_is_dropped(source):
    sink = Recorder()
    await ingest(source, sink, transform=lambda batch: batch.take([]))
    assert sink.calls == ["open", "commit", "close"] and sink.cursor.records == 30


async def test_commits_by_time_while_the_source_is_idle(source):
    sink, stop = Recorder(), anyio.Event()
    job = follow(source, sink, commit_interval=0.02, stop=stop)
    await until(job, lambda: len(sink.rows) == 30)
    append(source, [30])
    await until(job, lambda: len(sink.rows) == 31)
    stop.set()
    assert (await job).rows_written == 31


async def test_stop_commits_what_is_written(source):
    sink, stop = Recorder(), asyncio.Event()
    job = follow(source, sink, commit_interval=None, stop=stop)
    await until(job, lambda: len(sink.pending) == 30)
    stop.set()
    await job
    assert sink.calls[-2:] == ["commit", "close"] and sink.cursor.records == 30


async def test_stop_ends_a_backoff(source, monkeypatch):
    monkeypatch.setattr(_ingest_job, "backoff", lambda attempt: 1000)
    sink, stop = Recorder({"write": sr.RetryableError("down")}), asyncio.Event()
    job = follow(source, sink, stop=stop)
    await until(job, lambda: "abort" in sink.calls)
    stop.set()
    assert (await job).storage_errors == {"Recorder": "down"}
    assert sink.calls == ["open", "write", "abort", "close"]


@pytest.mark.parametrize("cleanup", [None, "hang"])
@pytest.mark.parametrize("by", ["asyncio", "anyio"])
async def test_cancellation_aborts_and_closes(source, monkeypatch, by, cleanup):
    monkeypatch.setattr(_ingest_job, "CLEANUP_SECONDS", 0.05)
    sink, scope = Recorder({("write", 2): "hang", "abort": cleanup, "close": cleanup}), anyio.CancelScope()

    async def job():
        with scope:
            await ingest(source, sink)

    task = asyncio.create_task(job())
    await until(task, lambda: sink.calls.count("write") == 2)
    (task if by == "asyncio" else scope).cancel()
    await asyncio.wait([task])
    assert task.cancelled() if by == "asyncio" else scope.cancelled_caught
    assert sink.calls == ["open", "write", "write", "abort", "close"] and sink.rows == []


async def test_a_failing_close_is_raised_but_hides_no_other_error(source):
    with pytest.raises(OSError, match="at close"):
        await ingest(source, Recorder({"close": OSError("at close")}))
    with pytest.raises(KeyError):
        await ingest(source, Recorder({"write": KeyError(), "close": OSError("at close")}))


async def test_a_folder_that_the_source_would_list_is_refused(source):
    inside = source.parent / "out"
    for sink, state in ((sr.sinks.TFRecord(inside), None), (Recorder(), inside)):
        with pytest.raises(sr.SinkError, match="the source would list"):
            await ingest(source.parent, sink, state=state)
    assert not inside.exists()


@pytest.mark.parametrize(
    ("sink", "options", "error", "message"),
    [
        ("out/", {}, TypeError, "sinks.Safetensors"),
        (Recorder, {}, TypeError, "pass an instance"),
        (len, {}, TypeError, "must be async"),
        (Recorder(), {"commit_interval": -1}, ValueError, "commit_interval"),
        (Recorder(), {"sink_retries": 1.5}, TypeError, "sink_retries"),
        (Recorder(), {"start_from": 7}, TypeError, "start_from"),
        (Recorder(), {"batchsize": 7}, TypeError, "batchsize"),
        (sr.sinks.TFRecord("unused"), {"state": "unused"}, ValueError, "leave out state"),
    ],
)
async def test_wrong_calls(source, sink, options, error, message):
    with pytest.raises(error, match=message):
        await ingest(source, sink, **options)


@pytest.mark.parametrize(
    "method", ["open", "write", "commit", "abort", "close", "wants_commit", "is_retryable"]
)
async def test_a_method_of_the_wrong_kind_is_named_before_any_call(source, method):
    sink, is_plain = Recorder(), method in ("wants_commit", "is_retryable")
    setattr(sink, method, anyio.sleep if is_plain else print)
    with pytest.raises(TypeError, match=f"Recorder.{method} must {'not ' * is_plain}be async"):
        await ingest(source, sink)
    assert sink.calls == []


@pytest.mark.parametrize("stop", [threading.Event(), True], ids=["threading.Event", "bool"])
async def test_stop_must_be_an_async_event(source, stop):
    with pytest.raises(TypeError, match=r"stop must be an asyncio\.Event"):
        await ingest(source, Recorder(), stop=stop)


async def test_an_anyio_event_stops_a_job(source):
    stop = anyio.Event()
    stop.set()
    assert (await ingest(source, Recorder(), stop=stop, follow=True)).records == 0
