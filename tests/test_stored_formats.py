"""What the first release stored still opens and resumes. tests/fixtures/README.md lists the files."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import streamrec as sr
from tests.support.daemon import served
from tests.support.datasets import example, sequence_example
from tests.support.frames import frames
from tests.support.shards import ID, append_ids, ids_of, read_all, read_ids, stored
from tests.support.sinks import committed_ids

FIXTURES = Path(__file__).parent / "fixtures"
DATA = FIXTURES / "shuffled-v1" / "data"  # The ids 0 to 159.
SHUFFLED = json.loads((FIXTURES / "shuffled-v1" / "cases.json").read_text())
LOADERS = json.loads((FIXTURES / "loader-v1" / "cases.json").read_text())


def unpickled(name):
    return pickle.loads((FIXTURES / "pickles-v1" / f"{name}.pickle").read_bytes())


async def ingested(source, *arguments, **options):
    batches = []

    async def keep(batch):
        batches.append(batch)

    await sr.ingest(source, keep, *arguments, **options)
    return batches


@pytest.mark.parametrize("name", SHUFFLED)
def test_a_shuffled_cursor_gives_each_remaining_record_once(name):
    options, rest = SHUFFLED[name]["options"], SHUFFLED[name]["rest"]
    cursor = sr.Cursor.from_json((FIXTURES / "shuffled-v1" / f"{name}.json").read_text())
    batches = read_all(DATA, resume=cursor, **options)
    assert sorted(ids_of(batches)) == rest
    for taken, batch in enumerate(batches, 1):  # The job may be stopped again before its epoch ends.
        assert (
            sorted(ids_of(batches[:taken]) + read_ids(DATA, resume=stored(batch.cursor), **options)) == rest
        )


def test_pickled_cursors_of_finite_reads_resume():
    assert read_ids(DATA, resume=unpickled("cursor-listing")) == list(range(35, 160))
    case = SHUFFLED["mid-window"]
    assert sorted(read_ids(DATA, resume=unpickled("cursor-shuffled"), **case["options"])) == case["rest"]


@pytest.mark.anyio
async def test_pickled_cursors_of_ingest_resume():
    batches = await ingested(DATA, ID, start_from=unpickled("cursor-ledger"))
    assert sorted(ids_of(batches)) == list(range(35, 160))
    checkpoint = sr.checkpoint.Source(FIXTURES / "pickles-v1" / "model")
    batches = await ingested(checkpoint, start_from=unpickled("cursor-sequence"))
    assert [{name: batch[name].tolist() for name in batch} for batch in batches] == [
        {"c": [[2, 3, 4]]},
        {"d": [[3, 4, 5]]},
    ]


def test_pickled_specs_equal_new_ones_and_decode():
    specs = unpickled("specs")
    new = {
        "id": sr.Fixed("int64"),
        "pair": sr.Fixed("float32", (2,), default=[0.5, 1.5]),
        "word": sr.Fixed("string", default="é"),
        "blob": sr.Fixed("bytes", default=b"\0"),
        "score": sr.Nullable("bfloat16"),
        "tokens": sr.VarLen("int32"),
        "raw": sr.Raw("uint8", (2,)),
        "any_shape": sr.Serialized("int16"),
        "one_shape": sr.Serialized("int16", (2,)),
    }
    assert (specs, repr(specs), set(specs.values())) == (new, repr(new), set(new.values()))
    tensor = [sr.array_to_tensor(np.array([5, 6], np.int16)).SerializeToString()]
    record = example(id=[7], tokens=[1, 2, 3], raw=[b"\3\4"], any_shape=tensor, one_shape=tensor)
    (batch,) = read_all(frames([record]), specs)
    assert batch["any_shape"][0].tolist() == [5, 6]
    assert {name: batch[name].tolist() for name in batch if name != "any_shape"} == {
        "id": [7],
        "pair": [[0.5, 1.5]],
        "word": ["é"],
        "blob": [b"\0"],
        "score": [None],
        "tokens": [[1, 2, 3]],
        "raw": [[3, 4]],
        "one_shape": [[5, 6]],
    }


def test_pickled_decoders_decode():
    decoders = unpickled("decoders")

    def decoded(name, payload):
        (batch,) = read_all(frames([payload]), decoders[name])
        return batch

    batch = decoded("sequence", sequence_example({"id": [7]}, steps=[[1], [2, 3]]))
    assert (batch["id"].tolist(), batch["steps"].tolist()) == ([7], [[[1], [2, 3]]])
    tensor = sr.array_to_tensor(np.array([5, 6], np.int16)).SerializeToString()
    assert decoded("tensors", tensor)["tensor"].tolist() == [[5, 6]]
    assert decoded("any_tensors", tensor)["tensor"][0].tolist() == [5, 6]
    assert decoders["any_tensors"].max_tensor_size == 64
    assert decoded("events", b"\x10\x09")["step"].tolist() == [9]
    assert decoded("payloads", b"any")["payload"].tolist() == [b"any"]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_state_finishes_its_epoch(name):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    stateful = pytest.importorskip("torchdata.stateful_dataloader", reason="needs torchdata")
    from streamrec.torch import Dataset

    case = LOADERS[name]

    def resumed(state):
        dataset = Dataset(FIXTURES / "loader-v1" / "data", ID, 7, **case["options"])
        loader = stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=case["workers"])
        loader.load_state_dict(state)
        return loader

    first = resumed(torch.load(FIXTURES / "loader-v1" / f"{name}.pt", weights_only=True))
    batches = iter(first)
    head = ids_of([next(batches)])
    second = resumed(first.state_dict())  # The job may be stopped again before its epoch ends.
    for ids in head + ids_of(batches), head + ids_of(second):
        assert (sorted(ids) if case["options"].get("shuffle") else ids) == case["rest"]


@pytest.fixture
def daemon_folder(tmp_path):
    """The daemon had read the ids 0 to 19, and ten more have come since."""
    pytest.importorskip("prometheus_client", reason="needs the daemon extra")
    pytest.importorskip("pyarrow", reason="needs the arrow extra")
    folder = shutil.copytree(FIXTURES / "daemon-v1", tmp_path / "daemon")
    append_ids(folder / "in" / "a.tfrecord", range(20, 30))
    return folder


def test_the_least_daemon_config_goes_on_where_it_stopped(daemon_folder):
    config = daemon_folder / "least.toml"
    with served(config, config.read_text() + "commit_interval = 0.1\n") as daemon:
        daemon.until_metric("least", "rows_committed_total", 10)
        daemon.stop()
    parts = map(safetensors.numpy.load_file, sr.sinks.committed_parts(daemon_folder / "out" / "least"))
    assert [number for part in parts for number in part["id.values"].tolist()] == list(range(30))


def test_a_daemon_config_with_every_key_goes_on_where_it_stopped(daemon_folder):
    with served(daemon_folder / "every-key.toml") as daemon:
        for pipeline in "tuned", "moved", "own":
            daemon.until_metric(pipeline, "rows_committed_total", 10)
        daemon.stop()
    assert committed_ids(daemon_folder / "out" / "tuned") == list(range(30))
    assert committed_ids(daemon_folder / "out" / "moved") == list(range(20, 30))
    assert (daemon_folder / "own.txt").read_text().split() == [str(2 * n) for n in range(20, 30)]
