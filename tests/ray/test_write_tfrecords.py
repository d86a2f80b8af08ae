import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import streamrec as sr
from tests.support.mock_bucket import bucket  # noqa: F401
from tests.support.ray_cluster import local_cluster

ray = pytest.importorskip("ray", reason="needs the ray extra")
pa = pytest.importorskip("pyarrow")

from streamrec.ray import TFRecordDatasink, write_tfrecords  # noqa: E402

pytestmark = pytest.mark.timeout(900)  # The first test that needs the cluster waits for it.


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as started:
        yield started


def column(source, name="id"):
    return [row for batch in sr.read_batches(source) for row in batch[name].tolist()]


def attempt(sink, task, ids):
    return sink.write([pa.table({"id": ids})], SimpleNamespace(task_idx=task))


def test_only_the_attempts_that_ray_kept_are_published(tmp_path):
    sink = TFRecordDatasink(tmp_path)
    sink.on_write_start()
    second = attempt(sink, 1, [3])
    attempt(sink, 0, [-1])  # Its node was lost before the result arrived.
    first, empty = attempt(sink, 0, [1, 2]), attempt(sink, 2, [])
    attempt(sink, 0, [-2])
    assert not list(tmp_path.glob("part*"))
    sink.on_write_complete(SimpleNamespace(write_returns=[second, empty, first], num_rows=3))
    with pytest.raises(FileNotFoundError, match="does not see the driver's folder"):
        attempt(sink, 0, [-3])
    assert sorted(os.listdir(tmp_path)) == [f"part-0000{n}-of-00002.tfrecord" for n in range(2)]
    assert column(tmp_path) == [[1], [2], [3]]


def test_tasks_that_disagree_on_a_kind_publish_nothing(tmp_path):
    sink = TFRecordDatasink(tmp_path)
    sink.on_write_start()
    results = [attempt(sink, 0, [1]), attempt(sink, 1, [1.5])]
    with pytest.raises(TypeError, match="'id' holds int64 in some rows and float in others"):
        sink.on_write_complete(SimpleNamespace(write_returns=results, num_rows=2))
    assert not list(tmp_path.glob("part*"))


def test_rows_are_written_and_replaced_only_on_request(cluster, tmp_path, monkeypatch):
    def more(batch):
        return {
            "id": batch["id"],
            "name": batch["id"].astype(str),
            "image": np.ones((len(batch["id"]), 2, 2)),
        }

    monkeypatch.chdir(tmp_path)
    paths = write_tfrecords(ray.data.range(100, override_num_blocks=3).map_batches(more), "out")
    assert paths == sorted(map(str, (tmp_path / "out").iterdir()))
    assert column(paths) == [[n] for n in range(100)]
    assert (column(paths, "name")[42], column(paths, "image")[42]) == ([b"42"], [1.0] * 4)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_tfrecords(ray.data.range(5), "out", compression="gzip")
    (path,) = write_tfrecords(ray.data.range(5).limit(0), "out", compression="gzip", overwrite=True)
    assert path.endswith("part-00000-of-00001.tfrecord.gz")
    assert (column("out"), len(os.listdir("out"))) == ([], 2)


def test_a_worker_killed_after_its_file_was_whole_repeats_nothing(cluster, tmp_path):
    marker = tmp_path / "killed"

    class DiesOnce(TFRecordDatasink):
        def write(self, blocks, ctx):
            result = super().write(blocks, ctx)
            if ctx.task_idx == 1 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    ray.data.range(3000, override_num_blocks=3).write_datasink(DiesOnce(tmp_path / "out"))
    assert marker.exists()
    assert (column(tmp_path / "out"), len(os.listdir(tmp_path / "out"))) == ([[n] for n in range(3000)], 3)


def test_a_failed_job_leaves_nothing(cluster, tmp_path):
    def spoil(batch):
        return {"id": batch["id"] * (1e300 if 99 in batch["id"] else 1.0)}

    with pytest.raises(ValueError, match="float32"):
        write_tfrecords(ray.data.range(100, override_num_blocks=4).map_batches(spoil), tmp_path)
    assert not os.listdir(tmp_path)


def test_the_workers_get_the_storage_options(cluster, bucket):  # noqa: F811
    options = {
        "endpoint": bucket.endpoint,
        "region": "us-east-1",
        "access_key_id": "a",
        "secret_access_key": "b",
    }
    write_tfrecords(ray.data.range(10, override_num_blocks=2), bucket.url, storage_options=options)
    assert (column(bucket.url), len(bucket.objects)) == ([[n] for n in range(10)], 2)
