"""The sinks' options on the command line and in the daemon's config."""

import json

import pytest

from tests.support.commands import run
from tests.support.daemon import served
from tests.support.mock_bucket import MockBucket
from tests.support.s3 import ACCESS_KEY, SECRET_KEY
from tests.support.sinks import append, delta_rows


def flags(flag, server):
    options = {"endpoint": server.endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    return [f"{flag}={name}={value}" for name, value in options.items()]


def test_a_partitioned_delta_table(tmp_path, dest):
    pytest.importorskip("deltalake", reason="needs the delta extra")
    append(tmp_path / "in/day=mon/a.tfrecord", [0], country=b"NZ")
    command = ["ingest", tmp_path / "in", "--to", dest, "--format", "delta", "--partition-by", "day,country"]
    assert "create is off" in run(*command, "--no-create", status=1).stderr
    run(*command, "--writer", "clicks")
    assert delta_rows(dest) == [{"id": [0], "day": "mon", "country": "NZ"}]
    assert json.loads(run("status", dest / "_streamrec/writer-clicks", "--json").stdout)["records"] == 1
    assert "writer-clicks" in run("status", dest, status=1).stderr
    refusal = run("ingest", tmp_path / "in", "--to", tmp_path / "new", "--partition-by", "day", status=2)
    assert "parquet or delta, not safetensors" in refusal.stderr


def test_each_destination_has_its_own_storage_options(bucket, source):
    with MockBucket() as old, MockBucket() as new:
        run("ingest", source, "--to", old.url, *flags("--to-storage-option", old))
        append(source, [30])
        origin = ["--start-from", old.url, *flags("--start-from-storage-option", old)]
        done = run("ingest", source, "--to", new.url, *flags("--to-storage-option", new), *origin)
        assert done.stdout.startswith("1 new record")
        status = json.loads(run("status", new.url, "--json", *flags("--storage-option", new)).stdout)
        assert (status["records"], status["parts"]) == (31, 1)
    assert not bucket.requests


def test_the_daemon_writes_shards_to_one_table_and_parts_to_another_account(bucket, tmp_path):
    pytest.importorskip("deltalake", reason="needs the delta extra")
    pytest.importorskip("prometheus_client", reason="needs the daemon extra")
    for number in range(6):
        append(tmp_path / f"in/day={number % 2}/{number}.tfrecord", [number])
    common = 'source = "in"\ncommit_interval = 0.1\nfeatures.id = { spec = "Fixed", dtype = "int64" }\n'
    table = 'to = "table"\nformat = "delta"\npartition_by = ["day"]\n'
    config = "".join(f"[pipelines.s{n}]\n{common}{table}shard = [{n}, 2]\n" for n in range(2))
    config += f'[pipelines.absent]\n{common}to = "mount/out"\ncreate = false\n'
    with MockBucket() as other:
        keys = f'access_key_id = "{ACCESS_KEY}", secret_access_key = "{SECRET_KEY}"'
        config += f'[pipelines.parts]\n{common}to = "{other.url}"\n'
        config += f'to_storage_options = {{ endpoint = "{other.endpoint}", {keys} }}\n'
        with served(tmp_path / "streamrec.toml", config) as daemon:
            daemon.until_metric("parts", "rows_committed_total", 6)
            daemon.until(lambda: sum(daemon.metrics(f"s{n}")["rows_committed_total"] for n in range(2)) == 6)
            status, page = daemon.get("/readyz")
            daemon.stop()
        assert other.keys("/part-") and not bucket.requests
    assert delta_rows(tmp_path / "table") == [{"id": n, "day": str(n % 2)} for n in range(6)]
    assert status == 503 and "create is off" in page and not (tmp_path / "mount").exists()
    assert "this is a new destination" in daemon.log and SECRET_KEY not in daemon.log
