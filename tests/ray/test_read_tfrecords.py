import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import streamrec as sr
from tests.support.commands import run
from tests.support.corpora import LAYOUTS, SPECS, write_corpus
from tests.support.datasets import example, numbered, write_numbered
from tests.support.frames import flip, frame, frames
from tests.support.ray_cluster import local_cluster

ray = pytest.importorskip("ray", reason="needs the ray extra")
pq = pytest.importorskip("pyarrow.parquet")

from streamrec.ray import TFRecordDatasource, read_tfrecords  # noqa: E402

pytestmark = pytest.mark.timeout(900)  # The first test that needs the cluster waits for it.

FEATURES = {"id": sr.Fixed("int64"), "tokens": sr.VarLen("int64"), "name": sr.Fixed("bytes")}


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as started:
        yield started


def ids(task):
    return [number for block in task() for number in block["id"].to_pylist()]


def test_tasks_split_large_files_and_group_small_ones(tmp_path):
    write_numbered(tmp_path, 3000, 10, 0, 10, 10)
    tasks = TFRecordDatasource(tmp_path, FEATURES, split_bytes=1000).get_read_tasks(4)
    parts = [ids(task) for task in tasks]
    assert [number for part in parts for number in part] == list(range(3030))
    assert [len(task.metadata.input_files) for task in tasks] == [1, 1, 1, 1, 4]
    assert all(650 < len(part) < 850 for part in parts[:4])
    assert [ids(task) for task in tasks] == parts
    assert len(TFRecordDatasource(tmp_path, FEATURES).get_read_tasks(4)) == 2


def test_compressed_files_split_only_with_an_index(tmp_path):
    path = tmp_path / "f.gz"
    with sr.RecordWriter(path, "gzip") as writer:
        writer.write_many(sr.encode_examples({"id": range(400), "pad": [bytes(20_000)] * 400}))
    tasks = TFRecordDatasource(path, {"id": sr.Fixed("int64")}, split_bytes=1).get_read_tasks(3)
    assert (len(tasks), [number for task in tasks for number in ids(task)]) == (3, list(range(400)))
    (tmp_path / ".f.gz.srindex").unlink()
    assert len(TFRecordDatasource(path, split_bytes=1).get_read_tasks(3)) == 1


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_the_size_estimate_is_of_decoded_columns(tmp_path, compress):
    (path,) = write_numbered(tmp_path, 30_000)
    path.write_bytes(compress(path.read_bytes()))
    source = TFRecordDatasource(path, {"id": sr.Fixed("int64")})
    assert source.estimate_inmemory_data_size() == pytest.approx(30_000 * 8, rel=0.2)


def test_a_task_refuses_a_file_that_has_changed(tmp_path):
    (path,) = write_numbered(tmp_path, 3)
    (task,) = TFRecordDatasource(path, FEATURES).get_read_tasks(1)
    path.write_bytes(path.read_bytes() + frame(numbered(3)))
    with pytest.raises(OSError, match="changed since"):
        ids(task)


def test_a_file_that_arrives_later_disturbs_no_task(tmp_path):
    write_numbered(tmp_path, 300, 100)
    source = TFRecordDatasource(tmp_path, FEATURES, split_bytes=1)
    (tmp_path / "a.tfrecord").write_bytes(frames(map(numbered, range(500, 700))))
    assert [number for task in source.get_read_tasks(5) for number in ids(task)] == list(range(400))


@pytest.mark.parametrize("tasks", [1, 4])
def test_skip_file_leaves_out_the_same_records_with_any_number_of_tasks(tmp_path, tasks):
    (path,) = write_numbered(tmp_path, 400)
    path.write_bytes(flip(path.read_bytes(), len(frames(map(numbered, range(5)))) + 14))
    source = TFRecordDatasource(path, FEATURES, split_bytes=1, on_error="skip_file")
    assert [number for task in source.get_read_tasks(tasks) for number in ids(task)] == list(range(5))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tasks", [1, 3, 7])
def test_the_tasks_of_a_slice_have_its_records_once(tmp_path, layout, tasks):
    write_corpus(tmp_path, [200, 0, 30, 100], layout=layout)
    data = sr.dataset(tmp_path, SPECS)
    for bounds in (None, "10%"), (150, 310), (-5, None), (9, 9):
        found = TFRecordDatasource(data.slice(*bounds), split_bytes=1).get_read_tasks(tasks)
        expected = range(33) if "10%" in bounds else range(330)[slice(*bounds)]
        assert [number for task in found for number in ids(task)] == list(expected)


def test_tasks_draw_other_numbers_than_each_other_and_the_same_when_retried(tmp_path):
    write_numbered(tmp_path, 10, 10, 10)
    data = sr.dataset(tmp_path, FEATURES).map(lambda batch: {"id": [batch.seed] * batch.num_rows})
    tasks = TFRecordDatasource(data).get_read_tasks(3)
    assert len({ids(task)[0] for task in tasks + tasks}) == 3


def test_mixed_and_packed_datasets_are_refused(tmp_path):
    write_numbered(tmp_path, 1)
    data = sr.dataset(tmp_path, FEATURES)
    for refused in sr.mix([data, data]), data.pack("tokens", 4):
        with pytest.raises(TypeError, match=r"union\(\)"):
            TFRecordDatasource(refused)


def test_options_that_would_apply_to_each_task_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"limit\(\)"):
        read_tfrecords(tmp_path, limit=3)


def test_rows_over_two_nodes(cluster, tmp_path, monkeypatch):
    write_numbered(tmp_path / "in", 500, 0, 20)
    monkeypatch.chdir(tmp_path)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    rows = sorted(read_tfrecords("in", FEATURES, override_num_blocks=4).take_all(), key=lambda row: row["id"])
    assert rows == [{"id": n, "tokens": [n] * (n % 3), "name": b"n%d\0" % n} for n in range(520)]


def test_a_sliced_mapped_and_flattened_dataset(cluster, tmp_path):
    documents = write_corpus(tmp_path, [300, 100])
    data = sr.dataset(tmp_path, SPECS).slice(50, "90%").map(lambda batch: batch.take(batch["id"] % 2 == 0))
    rows = read_tfrecords(data.flatten("tokens"), override_num_blocks=4).take_all()
    expected = [(n, token) for n in range(50, 360, 2) for token in documents[n]]
    assert sorted((row["id"], row["tokens"]) for row in rows) == expected
    assert read_tfrecords(data.slice(0, 0)).count() == 0


def test_without_specs_no_feature_is_lost_between_blocks(cluster, tmp_path):
    (tmp_path / "f").write_bytes(frames([example(id=[0], x=[1.5]), example(id=[1], y=[b"y"])]))
    (table,) = read_tfrecords(tmp_path / "f", batch_size=1).iter_batches(batch_size=9, batch_format="pyarrow")
    assert table.to_pydict() == {"id": [[0], [1]], "x": [[1.5], None], "y": [None, [b"y"]]}


def test_damage_fails_the_job_unless_skipped(cluster, tmp_path):
    (path,) = write_numbered(tmp_path, 20)
    path.write_bytes(flip(path.read_bytes(), 14))
    with pytest.raises(sr.CorruptError, match="record 0 at offset 0"):
        read_tfrecords(path, FEATURES).materialize()
    assert read_tfrecords(path, FEATURES, on_error="skip").count() == 19


def test_a_worker_killed_in_mid_task_loses_and_repeats_nothing(cluster, tmp_path, monkeypatch):
    write_numbered(tmp_path / "in", 6000, 2000)
    marker = tmp_path / "killed"

    def die_once(batch):
        if 5500 in batch["id"] and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    # Small blocks and little read-ahead, so that the task has handed blocks on before it dies.
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 4000)
    options = {"batch_size": 100, "memory_limit": 1 << 16, "transform": die_once}
    dataset = read_tfrecords(tmp_path / "in", FEATURES, **options)
    found = [number for batch in dataset.iter_batches(batch_size=None) for number in batch["id"].tolist()]
    assert int(marker.read_text()) != os.getpid()
    assert sorted(found) == list(range(8000))


def test_the_parquet_example(cluster, tmp_path):
    write_numbered(tmp_path / "in", 100, 50)
    (tmp_path / "schema.json").write_text(run("schema", tmp_path / "in", "--json").stdout)
    script = Path(__file__).parents[2] / "examples" / "ray_to_parquet.py"
    subprocess.run([sys.executable, script, "in", "schema.json", "out"], cwd=tmp_path, check=True)
    table = pq.read_table(tmp_path / "out").sort_by("id")
    assert table["id"].to_pylist() == list(range(150))
    assert table["tokens"][149].as_py() == [149, 149]
