import pickle
import subprocess
import sys

import pytest

import streamrec as sr
from tests.tfds.folders import answers, edit_json, ids

SECOND_SHARD = "numbers-train.array_record-00001-of-00004"


@pytest.fixture
def folder(numbers):
    module = pytest.importorskip("array_record.python.array_record_module", reason="needs array-record")
    for shard in list(numbers.glob("*.tfrecord-*")):
        path = shard.with_name(shard.name.replace("tfrecord", "array_record"))
        writer = module.ArrayRecordWriter(str(path), "group_size:1")
        with sr.read_records(shard) as records:
            for record in records:
                writer.write(record.data)
        writer.close()
        shard.unlink()
    edit_json(numbers / "dataset_info.json", lambda info: info.update(fileFormat="array_record"))
    return numbers


def test_every_split_picks_what_tfds_picked(folder):
    for split, expected in answers()["splits"].items():
        assert " ".join(map(str, ids(sr.tfds.load(folder, split)))) == expected


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 0}], ids=str)
def test_shards_and_cursors_give_each_record_once(folder, options):
    dataset, seen = pickle.loads(pickle.dumps(sr.tfds.load(folder, "train[3:]"))), []
    for shard in range(5):
        with sr.read_batches(dataset, batch_size=3, shard=(shard, 5), **options) as batches:
            first = next(batches, None)
        if first:
            seen += first["id"].tolist() + ids(dataset, shard=(shard, 5), resume=first.cursor, **options)
    assert sorted(seen) == list(range(3, 37))


FORKING = """
import sys
import streamrec as sr
from streamrec.torch import Dataset
from torch.utils.data import DataLoader

def through_a_worker():
    loader = DataLoader(Dataset(data, shuffle=True), None, num_workers=1, multiprocessing_context="fork")
    return sorted(number for batch in loader for number in batch["id"].tolist())

data = sr.tfds.load(sys.argv[1], "train[3:]")
print(through_a_worker())
print(sr.read_table(data).num_rows)
through_a_worker()
"""


def test_forked_workers_read_the_shards_unless_their_parent_has(folder):
    pytest.importorskip("torch", reason="needs the torch extra")
    # This process has written the shards, so its own forks could crash.
    done = subprocess.run([sys.executable, "-c", FORKING, folder], capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(list(range(3, 37))), "34"], done.stderr
    assert "had used array-record" in done.stderr and "'spawn'" in done.stderr


def test_pytorch_refuses_random_access(folder):
    pytest.importorskip("torch", reason="needs the torch extra")
    from streamrec.torch import IndexedDataset

    with pytest.raises(TypeError, match="only read forward"):
        IndexedDataset(sr.tfds.load(folder, "train[3:]"))


def test_rays_tasks_read_the_shards(folder):
    pytest.importorskip("ray.data", reason="needs the ray extra")
    from streamrec.ray import TFRecordDatasource

    tasks = TFRecordDatasource(sr.tfds.load(folder, "train[3:]"), split_bytes=1).get_read_tasks(8)
    tables = [table for task in pickle.loads(pickle.dumps(tasks)) for table in task()]
    assert [number for table in tables for number in table["id"].to_pylist()] == list(range(3, 37))


def test_a_bucket_is_read(folder, bucket):
    bucket.objects.update({f"out/{path.name}": path.read_bytes() for path in folder.iterdir()})
    assert ids(sr.tfds.load(bucket.url, "train[8:21]")) == list(range(8, 21))


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_damage_is_an_error_and_can_be_skipped(folder, damage):
    data = bytearray((folder / SECOND_SHARD).read_bytes())
    data[500] ^= damage == "flipped"
    (folder / SECOND_SHARD).write_bytes(data[: {"cut": len(data) // 2, "empty": 0}.get(damage)])
    dataset, skips = sr.tfds.load(folder, "train"), []
    with pytest.raises(sr.DataLossError, match=SECOND_SHARD):
        ids(dataset)
    assert set(ids(dataset, on_error="skip", on_skip=skips.append)) >= {*range(10), *range(19, 37)}
    assert {skip.path for skip in skips} == {str(folder / SECOND_SHARD)}


def test_without_the_package_the_extra_is_named(numbers, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    edit_json(numbers / "dataset_info.json", lambda info: info.update(fileFormat="array_record"))
    (numbers / SECOND_SHARD).touch()
    assert sr.tfds.info(numbers).file_format == "array_record"
    with pytest.raises(sr.MissingExtraError, match=r"streamrec\[array-record\]"):
        sr.tfds.load(numbers, "train[1shard]")
