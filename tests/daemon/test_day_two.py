"""What an operator does with a daemon that runs: reload it, watch it, and deal with its dead letters."""

import asyncio
import contextlib
import json
import os
import sys

import pytest

import streamrec as sr
from streamrec.daemon import _sources
from streamrec.daemon._config import load_config
from streamrec.daemon._pipeline import Pipeline
from tests.support.commands import run, run_process
from tests.support.daemon import served
from tests.support.frames import frames
from tests.support.sinks import append, committed_ids, delta_rows, example, until

USER_CODE = """
def picky(batch):
    if odd := [number for number in batch["id"].tolist() if number % 100 == 7]:
        raise ValueError(f"{odd[0]} is unlucky")
    return batch

def leaky(dsn):
    raise ConnectionError(f"cannot reach {dsn!r} with the password {dsn.split(':')[2].split('@')[0]}")
"""
PATIENT = "[server]\nshutdown_timeout = 120\n"


def pipeline(name, more="", source="in", feature="id"):
    return f"""
        [pipelines.{name}]
        source = {source!r}
        to = "out/{name}"
        commit_interval = 0.05
        features.{feature} = {{spec = "Fixed", dtype = "int64"}}
        {more}
    """


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "day_two_code.py").write_text(USER_CODE)
    return tmp_path / "config.toml"


def ids(tmp_path, name):
    return sorted(committed_ids(tmp_path / "out" / name))


def test_a_reload_changes_only_what_changed_and_a_bad_config_changes_nothing(config, tmp_path):
    append(tmp_path / "in/a", [0, 1])
    with served(config, PATIENT + pipeline("same") + pipeline("changed") + pipeline("gone")) as daemon:
        for name in ("same", "changed", "gone"):
            daemon.until_metric(name, "rows_committed_total", 2)
        daemon.reload(PATIENT + pipeline("same", "batchsize = 1"))
        assert daemon.metrics(None)["config_ok"] == 0 and "did you mean batch_size" in daemon.log
        append(tmp_path / "in/a", [2])
        daemon.until_metric("gone", "rows_committed_total", 3)

        daemon.reload(PATIENT + pipeline("same") + pipeline("changed", "batch_size = 1") + pipeline("new"))
        append(tmp_path / "in/a", [3])
        for name in ("same", "changed", "new"):
            daemon.until(lambda name=name: ids(tmp_path, name) == [0, 1, 2, 3])
        daemon.until(lambda: daemon.get("/readyz") == (200, "same: ok\nchanged: ok\nnew: ok\n"))
        assert (daemon.metrics(None)["config_ok"], daemon.metrics("gone")) == (1, {})
        daemon.stop()
    assert [daemon.log.count(f"[{name}] starting") for name in ("same", "changed")] == [1, 2]
    assert ids(tmp_path, "gone") == [0, 1, 2]


def test_dead_letters_from_the_first_sign_to_their_replay(config, tmp_path):
    append(tmp_path / "in/a", [0.5, *range(200)])
    dest = tmp_path / "out/a"
    with served(config, PATIENT + pipeline("a", 'transform = "day_two_code:picky"')) as daemon:
        daemon.until_metric("a", "rows_committed_total", 198)
        daemon.until_metric("a", "dead_letters_total.exception", 2)
        metrics = daemon.metrics("a")
        assert (metrics["dead_letters_total.misfit"], metrics["error_rate"]) == (1, 3 / 201)
        assert metrics["stage_seconds_total.transform"] > 0 and "stage_wait_seconds_total.decode" in metrics

        status = json.loads(run("status", dest, "--json").stdout)
        assert [(each["count"], each["reason"]) for each in status["reasons"]] == [
            (2, "the transform raised ValueError('7 is unlucky')"),
            (1, "feature 'id': expected int64 values, found float32"),
        ]
        assert "; 3 dead letters;" in (text := run("status", dest).stdout) and "in/a, offset 0" in text
        assert "code of its own" in run("replay", dest, status=2).stderr
        assert b"pause its job" in run_process("replay", config, status=1).stderr

        daemon.reload(PATIENT + pipeline("a", "paused = true"))
        assert run_process("replay", config, "a").stdout == b"2 rows stored, 1 rejected\n"
        daemon.reload(PATIENT + pipeline("a"))
        append(tmp_path / "in/a", [200])
        daemon.until_metric("a", "rows_committed_total", 1)
        daemon.stop()
    assert ids(tmp_path, "a") == list(range(201)) and len(sr.sinks.dead_letters(dest)) == 1


def test_a_table_is_resharded_by_reloads_and_the_old_shards_still_replay(config, tmp_path):
    pytest.importorskip("deltalake", reason="needs the delta extra")

    def shards(count, more):
        table = f'format = "delta"\nafter_commit = "delete"\nfiles = "immutable"\nsettle = 0\n{more}'
        return "".join(
            pipeline(f"s{index}-{count}", f"shard = [{index}, {count}]\n{table}").replace(
                f"out/s{index}-{count}", "table"
            )
            for index in range(count)
        )

    def arrive(numbers):
        for number in numbers:
            append(tmp_path / "upload", [number]).rename(tmp_path / f"in/{number}")

    def is_cleaned_up():
        return not any((tmp_path / "in").iterdir())

    (tmp_path / "in").mkdir()
    arrive(range(10))
    with served(config, PATIENT + shards(1, 'transform = "day_two_code:picky"')) as daemon:
        daemon.until_metric("s0-1", "files_cleaned_total", 10)
        arrive(range(10, 20))
        daemon.reload(PATIENT + shards(1, "paused = true") + shards(2, 'start_from = ["table"]'))
        arrive(range(20, 30))
        daemon.until(is_cleaned_up)
        logs = [f"table/_streamrec/writer-{index}-of-2" for index in range(2)]
        daemon.until(lambda: daemon.get("/readyz")[0] == 200)
        assert run_process("replay", config, "s0-1").stdout == b"1 row stored, 0 rejected\n"
        daemon.reload(PATIENT + shards(3, f"start_from = {logs}"))
        arrive(range(30, 40))
        daemon.until(is_cleaned_up)
        daemon.stop()
    assert [row["id"] for row in delta_rows(tmp_path / "table")] == list(range(40))
    assert " error " not in daemon.log
    assert "writer-2-of-3" in run("status", tmp_path / "table").stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--format safetensors --provenance",
        "--format tfrecord --to-compression gzip",
        "--format parquet --partition-by day",
        "--format delta --writer w --shard 0/1",
    ],
)
def test_replay_with_a_destination_goes_by_its_commit_log(tmp_path, flags):
    pytest.importorskip("deltalake", reason="needs the delta extra")
    source, dest, schema = tmp_path / "in/day=1/a", tmp_path / "out", tmp_path / "schema.json"
    append(append(source, [0], score=1), [1])
    specs = {name: {"spec": "Fixed", "dtype": "int64"} for name in ("id", "score")}
    schema.write_text(json.dumps({"version": 1, "features": specs}))
    done = run(
        "ingest", source, "--to", dest, "--schema", schema, "--on-error", "dead_letter", *flags.split()
    )
    assert "1 dead letter" in done.stdout
    log = dest / "_streamrec/writer-w" if "delta" in flags else dest
    assert json.loads(run("replay", log, "--json").stdout) == {"rows": 0, "dead_letters": 1}
    schema.write_text(
        json.dumps({"version": 1, "features": specs | {"score": specs["score"] | {"default": 0}}})
    )
    assert run("replay", log, "--schema", schema).stdout == "1 row stored, 0 rejected\n"
    run("replay", log, "--file", append(tmp_path / "more/day=2/b", [2]))
    assert (sorted(committed_ids(dest)), sr.sinks.dead_letters(dest)) == ([0, 1, 2], [])


def test_too_many_errors_stop_a_pipeline_until_a_reload_and_secrets_stay_hidden(
    config, tmp_path, monkeypatch
):
    monkeypatch.setenv("DSN", "postgres://me:hunter2@db/clicks")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_bytes(frames(example(key=n) for n in range(300)))
    leaky = '[pipelines.b]\nsource = "in"\nsink = "day_two_code:leaky"\nsink_options.dsn = "${DSN}"\n'
    with served(config, PATIENT + pipeline("a") + leaky) as daemon:
        daemon.until(lambda: daemon.get("/readyz")[1].count("failed") == 2)
        page = daemon.get("/readyz")[1]
        assert "max_error_rate" in page and "'id': required, but missing" in page
        assert "cannot reach '${DSN}' with the password ${DSN}" in page
        daemon.until(lambda: daemon.metrics("b")["pipeline_failures_total"] >= 2)
        assert daemon.metrics("a")["pipeline_failures_total"] == 1
        daemon.reload(PATIENT + pipeline("a", feature="key"))
        daemon.until_metric("a", "rows_committed_total", 300)
        daemon.stop()
    assert "hunter2" not in daemon.log and "${DSN}" in daemon.log
    assert sr.sinks.dead_letters(tmp_path / "out/a") == []


@pytest.fixture
def running(config, monkeypatch, tmp_path):
    """Runs a config's one pipeline in this process."""
    monkeypatch.setattr(_sources, "CHECK_SECONDS", 0.01)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))

    @contextlib.asynccontextmanager
    async def run_pipeline(text):
        config.write_text(text + "\npoll_interval = 0.01\nmax_latency = 0")
        stop, it = asyncio.Event(), Pipeline(*load_config(config).jobs)
        task = asyncio.create_task(it.run(stop))
        try:
            yield it, lambda condition: until(task, condition)
        finally:
            stop.set()
            await task

    return run_pipeline


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("source", "problem", "cure"),
    [
        ("inn", "inn does not exist", "inn/a"),
        ("inn/*.tfrecord", "inn does not exist", "inn/a.tfrecord"),
        ("in/*.tfrecrod", "no file matches the source", "in/a.tfrecrod"),
        (["in", "other"], "other does not exist", "other/a"),
    ],
)
async def test_a_mistyped_source_is_not_ready_and_says_so(running, tmp_path, caplog, source, problem, cure):
    append(tmp_path / "in/a.tfrecord", [0])
    async with running(pipeline("a", source=source)) as (it, wait):
        await wait(lambda: it.problem != "starting")
        assert problem in it.problem and problem in caplog.text
        append(tmp_path / cure, [1])
        await wait(lambda: it.problem is None)


@pytest.mark.anyio
async def test_a_source_that_is_merely_empty_is_ready(running, tmp_path):
    (tmp_path / "in").mkdir()
    text = pipeline("a", source="in/*.tfrecord")
    async with running(text) as (it, wait):
        await wait(lambda: it.problem is None)
        append(tmp_path / "in/a.tfrecord", [0])
        await wait(lambda: it.stats.rows_written)
    (tmp_path / "in/a.tfrecord").rename(tmp_path / "in/a.done")
    async with running(text) as (it, wait):
        await wait(lambda: it.problem != "starting")
        assert it.problem is None


@pytest.mark.anyio
@pytest.mark.parametrize("folder", ["in", "out"])
async def test_an_absent_mount_is_waited_for(running, tmp_path, monkeypatch, folder):
    mounts, is_mount = {str(tmp_path / folder)}, os.path.ismount
    monkeypatch.setattr(os.path, "ismount", lambda path: str(path) in mounts or is_mount(path))
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    async with running(pipeline("a")) as (it, wait):
        await wait(lambda: it.problem is None)
    mounts.clear()
    (tmp_path / folder).rename(tmp_path / "away")
    (tmp_path / folder).mkdir()
    async with running(pipeline("a")) as (it, wait):
        await wait(lambda: it.problem != "starting")
        assert "which is absent" in it.problem and not any((tmp_path / folder).iterdir())
        (tmp_path / "away").rename(tmp_path / folder)
        mounts.add(str(tmp_path / folder))
        await wait(lambda: it.problem is None)
