"""`storage_options` and `cache_dir` work wherever a source is taken, and the secrets go nowhere else."""

import json
import logging
import pickle
import subprocess
import sys
import traceback

import pytest

import streamrec as sr
from tests.support.commands import run
from tests.support.daemon import served
from tests.support.datasets import numbered
from tests.support.frames import frames
from tests.support.mock_bucket import MockBucket, Reply

ID = {"id": sr.Fixed("int64")}
SECRETS = {"access_key_id": "AKIDHUNTER", "secret_access_key": "hunter2secret", "token": "hunter2token"}


@pytest.fixture
def other(bucket, quick_retries):
    """A bucket that only its `options` lead to. The environment leads to one that must get no request."""
    with MockBucket() as server:
        server.objects["out/a"] = frames(map(numbered, range(20)))
        server.options = {"endpoint": server.endpoint, "region": "us-east-1", **SECRETS}
        server.intercept = lambda request: (
            None if "AKIDHUNTER" in request.headers.get("Authorization", "") else Reply(403)
        )
        yield server
    assert bucket.requests == []


def downloads(server):
    count = server.requests.count(("get", "out/a"))
    server.requests.clear()
    return count


def leaks(*things):
    text = "".join(map(repr, things))
    return [value for value in SECRETS.values() if value in text]


def stored(folder):
    return [path.read_bytes() for path in folder.rglob("*") if path.is_file()]


def count_in_batches(url, **options):
    with sr.read_batches(url, ID, **options) as batches:
        return sum(batch.num_rows for batch in batches)


def count_followed(url, **options):
    with sr.read_records(url, follow=True, limit=20, **options) as records:
        return len(list(records))


def count_ingested(url, **options):
    return sr.ingest_blocking(url, lambda batch: None, ID, **options).records


def count_by_command(url, storage_options, cache_dir):
    flags = [f"--storage-option={key}={value}" for key, value in storage_options.items()]
    return len(run("cat", url, *flags, "--cache-dir", cache_dir, "--cache-size", "1GiB").stdout.splitlines())


def count_in_ray_tasks(url, **options):
    cloudpickle = pytest.importorskip("ray.cloudpickle", reason="needs the ray extra")
    from streamrec.ray import TFRecordDatasource

    tasks = cloudpickle.loads(cloudpickle.dumps(TFRecordDatasource(url, ID, **options).get_read_tasks(1)))
    return sum(block.num_rows for task in tasks for block in task())


@pytest.mark.parametrize(
    "count",
    [
        sr.count_records,
        count_in_batches,
        count_followed,
        count_ingested,
        count_by_command,
        count_in_ray_tasks,
    ],
)
def test_a_source_has_its_own_identity_and_cache(other, tmp_path, caplog, count):
    caplog.set_level(logging.DEBUG)
    options = {"storage_options": other.options, "cache_dir": tmp_path}
    assert count(other.url, **options) == 20 and downloads(other)
    assert count(other.url, **options) == 20 and not downloads(other)
    assert not leaks(caplog.text, stored(tmp_path))


def test_the_secrets_are_in_no_cursor_stream_part_or_error(other, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    options = {"storage_options": other.options, "provenance": True}
    with sr.read_batches(other.url, ID, **options) as batches:
        batch = next(batches)
        shown = [batches, batches.stats, pickle.dumps(batch), batch.cursor.to_json()]
    sr.ingest_blocking(other.url, sr.sinks.Safetensors(tmp_path), ID, **options)
    for status in (400, 403, 503):  # Servers quote the request that they refuse.
        other.intercept = lambda request: Reply(status, str(request.headers).encode())  # noqa: B023
        with pytest.raises(OSError) as raised:
            count_in_batches(other.url, io_retries=1, **options)
        shown += [traceback.format_exception(raised.value), pickle.dumps(raised.value)]
    assert not leaks(shown, caplog.text, stored(tmp_path))


TRAINING = """
import json, pickle, sys, torch, streamrec as sr
from streamrec.torch import Dataset, IndexedDataset

url, options, features = sys.argv[1], json.loads(sys.argv[2]), {"id": sr.Fixed("int64")}
datasets = {
    IndexedDataset(url, features, **options): 4,
    Dataset(url, features, 4, **options): None,
    Dataset(url, features, 4, limit=20, **options): None,
}
for dataset, size in datasets.items():
    loader = torch.utils.data.DataLoader(dataset, size, num_workers=2, multiprocessing_context="fork")
    assert sorted(number for batch in loader for number in batch["id"].tolist()) == list(range(20))
    print(pickle.dumps(dataset))
"""


def test_the_pytorch_datasets_take_them_to_their_workers_and_into_no_pickle(other, tmp_path):
    pytest.importorskip("torch", reason="needs the torch extra")
    options = {"storage_options": other.options, "cache_dir": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", TRAINING, other.url, json.dumps(options)], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert b"out/a" in done.stdout and not leaks(done.stdout, done.stderr)
    assert other.objects["out/a"] in b"".join(stored(tmp_path))


def test_a_checkpoint_does_not_ignore_the_options_of_ingest(other):
    with pytest.raises(ValueError, match=r"storage_options .* give it to checkpoint\.Source"):
        sr.ingest_blocking(sr.checkpoint.Source(other.url), lambda _: None, storage_options=other.options)


def test_the_daemon_takes_them_from_its_config(other, tmp_path):
    pytest.importorskip("prometheus_client", reason="needs the daemon extra")
    table = ", ".join(f'{key} = "{value}"' for key, value in other.options.items())
    config = (
        f'[pipelines.a]\nsource = "{other.url}"\nto = "out"\nformat = "tfrecord"\ncommit_interval = 0.1\n'
        f'storage_options = {{ {table} }}\ncache_dir = "cache"\ncache_size = "1GiB"\n'
    )
    with served(tmp_path / "streamrec.toml", config) as daemon:
        daemon.until_metric("a", "rows_committed_total", 20)
        pages = [daemon.get(page) for page in ("/readyz", "/metrics")]
        daemon.stop()
    assert other.objects["out/a"] in b"".join(stored(tmp_path / "cache"))
    assert not leaks(pages, daemon.log, stored(tmp_path / "out"))
