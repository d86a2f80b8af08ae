import asyncio
import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import streamrec as sr
from streamrec.cli._main import app
from streamrec.daemon._config import load_config
from streamrec.daemon._pipeline import Pipeline
from tests.support.daemon import served
from tests.support.frames import flip, frames
from tests.support.sinks import until
from tests.support.storage import write_files

USER_CODE = """
import asyncio, pathlib, sys, time
import streamrec as sr

class Lines(sr.Sink):
    def __init__(self, name):
        self.path = pathlib.Path(__file__).with_name(name)

    async def write(self, batch):
        if self.path.with_name("broken").exists():
            sys.exit("the sink gave up\\n\\x1b[2J")
        with self.path.open("ab") as file:
            file.writelines(payload + b"\\n" for payload in batch["payload"])

async def waits(batch):
    print("is stuck", file=sys.stderr, flush=True)
    await asyncio.sleep(1000)

async def blocks(batch):
    print("is stuck", file=sys.stderr, flush=True)
    time.sleep(1000)
"""
PATIENT = "[server]\nshutdown_timeout = 120"  # So that a loaded machine does not cut the last commit off.


def copying(source="in", to="out", commit_interval=0.1):
    return f"""
        [pipelines.copy]
        source = "{source}"
        to = "{to}"
        format = "tfrecord"
        commit_interval = {commit_interval}
    """


def own(sink):
    return f"""
        [pipelines.own]
        source = "in"
        decoder = "streamrec:Payloads"
        sink = "user_code:{sink}"
        state = "state"
        commit_interval = 0.1
    """


@pytest.fixture
def config(tmp_path):
    (tmp_path / "user_code.py").write_text(USER_CODE)
    write_files(tmp_path, ["in/a"], frames([b"1", b"2"]))
    return tmp_path / "config.toml"


@pytest.fixture
def loaded(config, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    config.write_text(copying())
    return load_config(config)


def output(dest):
    with sr.read_records(sr.sinks.committed_parts(dest)) as records:
        return sorted(record.data for record in records)


def status(*arguments):
    return CliRunner().invoke(app, ["status", *map(str, arguments)])


def states(dest):
    return json.loads(status(dest, "--json").stdout)["states"]


def test_signals_commit_and_restarts_repeat_nothing(config, tmp_path):
    with served(config, PATIENT + copying(commit_interval=3600)) as daemon:
        daemon.until_metric("copy", "records_total", 2)
        assert (daemon.get("/readyz"), daemon.get("/healthz")) == ((200, "copy: ok\n"), (200, "ok\n"))
        daemon.until(lambda: " info [copy] ready\n" in daemon.log)
        assert daemon.get("/other")[0] == 404
        assert daemon.metrics("copy")["rows_committed_total"] == 0
        daemon.stop()
    assert output(tmp_path / "out") == [b"1", b"2"]

    write_files(tmp_path, ["in/a"], frames([b"1", b"2", b"3"]))
    with served(config) as daemon:  # It is killed before any commit.
        daemon.until_metric("copy", "records_total", 1)
    with served(config) as daemon:
        daemon.until_metric("copy", "bytes_total", 17)
        daemon.stop(signal.SIGINT)
    assert output(tmp_path / "out") == [b"1", b"2", b"3"]


def test_a_damaged_file_is_quarantined_while_the_rest_flows(config, tmp_path):
    write_files(tmp_path, ["in/bad\x1b"], flip(frames([b"3", b"lost", b"after"]), 30))
    write_files(tmp_path, ["in/cut"], frames([b"4", b"5"])[:-1])
    with served(config, copying() + 'tail_timeout = 0.1\non_error = "skip_file"') as daemon:
        daemon.until_metric("copy", "quarantined_files", 1)
        daemon.until_metric("copy", "unfinished_files", 1)
        daemon.until_metric("copy", "rows_committed_total", 4)
        write_files(tmp_path, ["in/z"], frames([b"6"]))
        daemon.until_metric("copy", "rows_committed_total", 5)
        metrics = daemon.metrics("copy")
        assert (metrics["skips_total"], metrics["pipeline_up"], daemon.get("/readyz")[0]) == (1, 1, 200)
        assert metrics["commit_seconds_count"] >= 2 and metrics["commit_seconds_sum"] > 0
        daemon.until(lambda: states(tmp_path / "out") == {"done": 2, "quarantined": 1, "unfinished": 1})
        running = json.loads(status(tmp_path / "out", "--json").stdout)
        daemon.stop()
    assert any(" warning [copy] " in line and "bad\\x1b" in line for line in daemon.log.splitlines())
    assert output(tmp_path / "out") == [b"1", b"2", b"3", b"4", b"6"]

    assert (running["records"], running["files"][0]) == (
        5,
        {"file": "a", "state": "done", "records": 2, "offset": 34, "size": 34},
    )
    *table, summary = status(tmp_path / "out", "--pending").stdout.splitlines()
    assert [row.split()[:4] for row in table[1:]] == [
        ["bad\\x1b", "quarantined", "1", "17"],
        ["cut", "unfinished", "1", "17"],
    ]
    assert re.fullmatch(
        r"5 records read; \d parts here; 4 files, 2 done, 1 quarantined, 1 unfinished", summary
    )

    with served(config) as daemon:  # The alert holds through a restart, until the file is dealt with.
        daemon.until_metric("copy", "quarantined_files", 1)
        write_files(tmp_path, ["repaired"], frames([b"3", b"lost", b"after"]))
        (tmp_path / "repaired").rename(tmp_path / "in/bad\x1b")
        daemon.until_metric("copy", "rows_committed_total", 2)
        daemon.until_metric("copy", "quarantined_files", 0)
    assert output(tmp_path / "out") == [b"1", b"2", b"3", b"4", b"6", b"after", b"lost"]


def test_a_pipeline_fails_and_recovers_alone(config, tmp_path):
    (tmp_path / "broken").touch()
    text = '[server]\nlog_format = "json"' + copying() + own("Lines") + 'sink_options = {name = "lines"}'
    with served(config, text) as daemon:
        daemon.until(lambda: daemon.metrics("own")["pipeline_failures_total"] >= 1)
        write_files(tmp_path, ["in/b"], frames([b"3"]))
        daemon.until_metric("copy", "rows_committed_total", 3)
        assert daemon.get("/readyz") == (
            503,
            "copy: ok\nown: failed: SystemExit: the sink gave up\\n\\x1b[2J\n",
        )
        assert (daemon.get("/healthz")[0], daemon.metrics("own")["pipeline_up"]) == (200, 0)
        (tmp_path / "broken").unlink()
        daemon.until_metric("own", "rows_committed_total", 3)
        assert daemon.get("/readyz")[0] == 200
        daemon.stop()
    assert sorted((tmp_path / "lines").read_text().split()) == ["1", "2", "3"]
    errors = [entry for entry in map(json.loads, daemon.log.splitlines()) if entry["level"] == "error"]
    assert {entry["pipeline"] for entry in errors} == {"own"} and "user_code.py" in errors[0]["traceback"]


@pytest.mark.anyio
async def test_a_restarted_pipeline_does_not_take_a_lost_mount_for_a_new_destination(loaded, tmp_path):
    async def run_until(condition):
        stop = asyncio.Event()
        task = asyncio.create_task(pipeline.run(stop))
        await until(task, condition)
        stop.set()
        await task

    pipeline = Pipeline(*loaded.jobs)
    await run_until(lambda: pipeline.stats.rows_written == 2)
    (tmp_path / "out").rename(tmp_path / "away")
    await run_until(lambda: pipeline.failures or (tmp_path / "out").exists())
    assert "is it still mounted?" in pipeline.problem and not (tmp_path / "out").exists()
    (tmp_path / "away").rename(tmp_path / "out")
    write_files(tmp_path, ["in/b"], frames([b"3"]))
    await run_until(lambda: pipeline.stats.rows_written == 3)
    assert output(tmp_path / "out") == [b"1", b"2", b"3"]


@pytest.mark.parametrize("sink", ["waits", "blocks"])
def test_a_stuck_sink_does_not_hold_up_shutdown_and_commits_nothing(config, tmp_path, sink):
    with served(config, "[server]\nshutdown_timeout = 1" + own(sink)) as daemon:
        daemon.until(lambda: "is stuck" in daemon.log)
        assert daemon.metrics("own")["rows_committed_total"] == 0
        daemon.stop()
    assert "next start goes on from" in daemon.log
    cursor = sr.sinks.stored_cursor(tmp_path / "state")
    assert cursor is None or cursor.records == 0


def test_bucket_to_bucket_through_an_outage(config, s3, s3_url):
    s3.put(f"{s3_url}/in/a", frames([b"1", b"2"]))
    with served(config, PATIENT + copying(f"{s3_url}/in", f"{s3_url}/out")) as daemon:
        daemon.until_metric("copy", "rows_committed_total", 2)
        s3.kill()
        daemon.until(lambda: daemon.get("/readyz")[0] == 503)
        assert "storage fails" in daemon.get("/readyz")[1]
        s3.start()
        s3.put(f"{s3_url}/in/b", frames([b"3"]))
        daemon.until_metric("copy", "rows_committed_total", 3)
        daemon.until(lambda: states(f"{s3_url}/out") == {"done": 2})
        daemon.stop()
    assert output(f"{s3_url}/out") == [b"1", b"2", b"3"]
    assert s3.env["AWS_SECRET_ACCESS_KEY"] not in daemon.log


def test_a_port_in_use_is_one_line_and_nothing_starts(config, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config.write_text(f'[server]\nlisten = "127.0.0.1:{taken.getsockname()[1]}"' + copying())
        command = [sys.executable, "-m", "streamrec", "serve", config]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "cannot listen on" in done.stderr
    assert not (tmp_path / "out").exists()


def test_health_fails_only_when_the_loop_is_stuck(loaded):
    from streamrec.daemon import _daemon

    daemon = _daemon.Daemon(loaded)
    assert (daemon._health().status, daemon._readiness().body) == (200, b"copy: starting\n")
    daemon._heartbeat -= _daemon.STUCK_SECONDS + 1
    assert daemon._health().status == 503


def test_status_of_a_folder_that_no_job_wrote(tmp_path):
    result = status(tmp_path / "typo")
    assert result.exit_code == 1 and "no job has written here" in result.stderr
