import copy
import io
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numpy as np
import pytest

import streamrec as sr
from tests.support.datasets import example, write_numbered
from tests.support.frames import frames

torch = pytest.importorskip("torch", reason="needs the torch extra")
stateful = pytest.importorskip("torchdata.stateful_dataloader", reason="needs torchdata")

from torch.utils.data import ConcatDataset, DataLoader, random_split  # noqa: E402

from streamrec.torch import Dataset, IndexedDataset, to_tensors  # noqa: E402
from streamrec.torch._transport import TensorBatch  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital"),
    pytest.mark.timeout(900),  # Spawned workers import PyTorch.
]

FEATURES = {"id": sr.Fixed("int64"), "tokens": sr.VarLen("int64"), "name": sr.Fixed("bytes")}
SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 3, "shuffle_bytes": 600}


@pytest.fixture
def source(tmp_path):
    write_numbered(tmp_path, 10, 0, 23)
    return tmp_path


def steps(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [number for step in steps(batches) for number in step]


def add_noise(batch):
    return {"id": batch["id"] + np.random.default_rng(batch.seed).random(batch.num_rows)}


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_tensors_share_memory_with_columns(source):
    with sr.read_batches(source, FEATURES, batch_size=4) as batches, warnings.catch_warnings(action="error"):
        batch = next(batches)
        tensors = to_tensors(batch)
    assert tensors["id"].data_ptr() == batch["id"].ctypes.data
    assert tensors["tokens"].values.data_ptr() == batch["tokens"].values.ctypes.data
    assert tensors["tokens"].to_padded(-1).tolist() == [[-1, -1], [1, -1], [2, 2], [-1, -1]]
    assert tensors["tokens"].to("cpu").to_padded(length=1).tolist() == [[0], [1], [2], [0]]
    assert tensors["name"] == [b"n0\0", b"n1\0", b"n2\0", b"n3\0"]


@pytest.mark.parametrize("width", [3, 200_000], ids=["through the pipe", "through shared memory"])
def test_every_kind_of_column_reaches_the_parent(width):
    wide = np.arange(2.0 * width).reshape(width, 2).T
    columns = {
        "wide": wide,
        "half": np.array([1.5, -2], ml_dtypes.bfloat16),
        "null": [None, True],
        "words": [[b"a"], []],
        "text": ["é", None],
        "arrays": [np.ones((1, 2), np.uint8), np.empty(0)],
    }
    got = pickle.loads(ForkingPickler.dumps(TensorBatch(to_tensors(sr.Batch(columns)))))
    assert type(got) is dict
    assert np.array_equal(got["wide"], wide)
    assert (got["half"].dtype, got["half"].tolist()) == (torch.bfloat16, [1.5, -2])
    assert (got["null"].values.tolist(), got["null"].valid.tolist()) == ([False, True], [False, True])
    assert (got["words"], got["text"]) == ([[b"a"], []], ["é", None])
    assert [array.tolist() for array in got["arrays"]] == [[[1, 1]], []]


@pytest.mark.parametrize("workers", [0, 4])
def test_workers_read_disjoint_shards(source, workers):
    dataset = Dataset(source, FEATURES, batch_size=4)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert sorted(flat(batches)) == list(range(33))
    assert all(batch["name"] == [b"n%d\0" % n for n in batch["id"]] for batch in batches)
    assert (dataset.counts.rows, dataset.counts.batches) == (33, len(batches))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_never_batches_the_batches(source, workers):
    dataset = Dataset(source, FEATURES, batch_size=4)
    for settings in {}, {"batch_size": None}:
        batches = list(DataLoader(dataset, num_workers=workers, **settings))
        assert (type(batches[0]), flat(batches)) == (dict, list(range(33)))
        assert batches[0]["name"] == [b"n0\0", b"n1\0", b"n2\0", b"n3\0"]
    with pytest.raises(ValueError, match=r"DataLoader\(dataset, batch_size=None\)"):
        list(DataLoader(dataset, batch_size=2, num_workers=workers))


def test_the_seed_of_an_indexed_batch_suits_any_generator(source):
    def draw(batch):
        return {"noise": np.random.RandomState(batch.seed).rand(batch.num_rows)}

    dataset, drawn = IndexedDataset(source, transform=draw), []
    for seed in 0, 1, 0:
        torch.manual_seed(seed)
        drawn.append(dataset[:2]["noise"].tolist())
    assert drawn[0] == drawn[2] != drawn[1]


def test_set_epoch_reaches_persistent_workers(source):
    dataset = Dataset(source, FEATURES, **SHUFFLED)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(flat(loader))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(range(33))
    copy.deepcopy(dataset).set_epoch(9)
    assert dataset.epoch == 0


@pytest.mark.parametrize(
    ("workers", "options"),
    [
        (0, {}),
        (0, {"steps_per_epoch": 12}),
        (2, {"transform": add_noise}),
        (0, {"skip": 3, "limit": 22, "steps_per_epoch": 12, "transform": add_noise}),
        (0, {"skip": 1, "shuffle": False, "steps_per_epoch": 9, "rank": 1, "world_size": 4}),
    ],
)
def test_resuming_at_every_step_matches_the_unbroken_run(source, workers, options):
    def loader():
        dataset = Dataset(source, FEATURES, **SHUFFLED | options)
        return stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    unbroken = loader()
    unbroken.dataset.set_epoch(2)
    states, whole = [saved(unbroken.state_dict())], []
    for batch in unbroken:
        whole.append(batch["id"].tolist())
        states.append(saved(unbroken.state_dict()))
    assert len(whole) >= 9
    for step, state in enumerate(states):
        resumed = loader()
        resumed.load_state_dict(state)
        assert steps(resumed) == whole[step:]


def test_spawned_workers_resume_and_go_on_to_the_next_epoch(source):
    dataset = Dataset(source, FEATURES, **SHUFFLED, epoch=1)
    first = stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=2)
    batches = iter(first)
    next(batches), next(batches), next(batches)
    state, rest = first.state_dict(), steps(batches)
    second = stateful.StatefulDataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="spawn", persistent_workers=True
    )
    second.load_state_dict(state)
    assert steps(second) == rest
    dataset.set_epoch(2)
    assert steps(second) == steps(first) != []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_between_epochs_starts_the_next(source, workers):
    dataset = Dataset(source, FEATURES, **SHUFFLED, epoch=0)
    first, second = (stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=workers) for _ in "ab")
    list(first)
    second.load_state_dict(first.state_dict())
    dataset.set_epoch(1)
    assert steps(second) == steps(first) != []


def test_resuming_rereads_nothing_before_the_position(tmp_path):
    first, _ = write_numbered(tmp_path, 90, 10)
    dataset = Dataset(tmp_path, FEATURES, batch_size=46)
    batches = iter(dataset)
    next(batches), next(batches)
    state = dataset.state_dict()
    decoded = []
    resumed = Dataset(tmp_path, FEATURES, batch_size=46, transform=lambda b: decoded.append(b.num_rows) or b)
    resumed.load_state_dict(state)
    assert (flat(resumed), decoded) == (list(range(92, 100)), [8])
    assert len(flat(resumed)) == 100
    first.unlink()
    resumed = Dataset(tmp_path, FEATURES, batch_size=46)
    resumed.load_state_dict(state)
    with pytest.raises(sr.CursorError, match="another read"):
        flat(resumed)


def test_a_state_that_cannot_resume_is_refused(source):
    dataset = Dataset(source, FEATURES, **SHUFFLED)
    next(iter(dataset))
    state = dataset.state_dict()
    for changes, workers, message in [
        ({"seed": 4}, 0, "seed"),
        ({"epoch": 1}, 0, r"set_epoch\(0\)"),
        ({"steps_per_epoch": 5}, 0, "steps_per_epoch was None and is now 5"),
        ({"limit": 20}, 0, "skip and limit"),
        ({"seed": 4}, 2, "seed"),
    ]:
        other = Dataset(source, FEATURES, **SHUFFLED | changes)
        other.load_state_dict(state)
        with pytest.raises(sr.CursorError, match=message):
            list(DataLoader(other, batch_size=None, num_workers=workers))
    with pytest.raises(sr.CursorError, match="upgrade"):
        dataset.load_state_dict({**state, "version": 3})
    list(DataLoader(dataset, batch_size=None, num_workers=1))
    with pytest.raises(RuntimeError, match="workers hold the position"):
        dataset.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_arrives_later_disturbs_no_worker(source, workers):
    def add_a_file(worker):
        if worker == 1:
            (source / "a.tfrecord").write_bytes(frames([example(id=[99], name=[bytes(500)])]))

    dataset = Dataset(source, FEATURES, batch_size=4)
    add_a_file(workers + 1)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, worker_init_fn=add_a_file)
    assert sorted(flat(loader)) == sorted(flat(loader)) == list(range(33))


def test_steps_per_epoch_with_too_little_to_go_round(tmp_path):
    (path,) = write_numbered(tmp_path, 1)
    for rank in range(3):
        dataset = Dataset(path, FEATURES, steps_per_epoch=2, rank=rank, world_size=3)
        assert (len(dataset), steps(dataset)) == (2, [[0], [0]])
    dataset = Dataset(path, FEATURES, steps_per_epoch=1)
    assert steps(DataLoader(dataset, batch_size=None, num_workers=2)) == [[0]]
    with pytest.raises(ValueError, match="no batch at all"):
        steps(Dataset(path, FEATURES, steps_per_epoch=2, drop_remainder=True))


def test_wrong_arguments_are_refused_at_once(source):
    for arguments in ({"shard": (0, 2)}, {"shufle": True}, {"source": "-"}, {"source": io.BytesIO()}):
        with pytest.raises(TypeError):
            Dataset(**{"source": source, **arguments})
    for arguments in ({"batch_size": 0}, {"steps_per_epoch": 0}, {"rank": 1}, {"source": "ftp://host/file"}):
        with pytest.raises(ValueError):
            Dataset(**{"source": source, **arguments})


def test_indexed_items_and_batches(source):
    sr.write_index(source / "part-2.tfrecord")
    dataset = pickle.loads(pickle.dumps(IndexedDataset(source, FEATURES)))
    assert len(dataset) == 33
    item = dataset[-1]
    assert (item["id"], item["name"], item["tokens"].tolist()) == (32, b"n32\0", [32, 32])
    assert dataset[[10, 9, 10]]["id"].tolist() == [10, 9, 10]
    assert dataset[8:12]["name"][-1] == b"n11\0"
    with pytest.raises(IndexError):
        dataset[33]


@pytest.mark.parametrize("workers", [0, 2])
def test_indexed_with_pytorch_helpers(source, workers):
    dataset = IndexedDataset(source, FEATURES)
    train, held_out = random_split(dataset, [25, 8], torch.Generator().manual_seed(0))
    batches = list(DataLoader(train, batch_size=6, num_workers=workers))
    assert flat(batches) == train.indices
    assert batches[0]["tokens"].row_lengths().tolist() == [n % 3 for n in train.indices[:6]]
    both = DataLoader(ConcatDataset([train, held_out]), batch_size=10, shuffle=True, num_workers=workers)
    assert sorted(flat(both)) == list(range(33))
    own = DataLoader(dataset, batch_size=2, collate_fn=lambda samples: [sample["name"] for sample in samples])
    assert next(iter(own)) == [b"n0\0", b"n1\0"]


def test_indexed_errors_name_the_record(tmp_path):
    (tmp_path / "f").write_bytes(frames([example(id=[0]), example(id=[0.5])]))
    with pytest.raises(sr.DecodeError) as caught:
        IndexedDataset(tmp_path, {"id": sr.Fixed("int64")})[[1, 0]]
    assert (caught.value.feature, caught.value.index, caught.value.offset) == (
        "id",
        1,
        16 + len(example(id=[0])),
    )
    with pytest.raises(ValueError, match="one row a record"):
        IndexedDataset(tmp_path, transform=lambda batch: batch.take([]))[0]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "bool", "bfloat16", "float8_e5m2"])
def test_padding_equals_that_of_the_column(dtype):
    values = np.array([1, 0, 2]).astype(getattr(ml_dtypes, dtype, dtype))
    if values.dtype.kind == "u":
        values[0] = np.iinfo(dtype).max
    column = sr.Ragged(values, [0, 1, 1, 3])
    padded = to_tensors({"a": column})["a"].to_padded(1)
    assert padded.dtype == getattr(torch, dtype)
    assert padded.tolist() == column.to_padded(1).tolist()


def test_padding_fills_nulls():
    column = sr.Ragged(sr.Ragged(sr.Masked([1, 2, 3, 4], [True, False, True, True]), [0, 3, 4]), [0, 0, 2])
    assert to_tensors({"a": column})["a"].to_padded(-1)[1].tolist() == [[1, -1, 3], [4, -1, -1]]


def test_nullable_arrays_move_and_refuse_padding():
    column = sr.Ragged(sr.Masked(sr.Arrays([np.ones(2)]), [True]), [0, 1])
    moved = to_tensors({"a": column})["a"].to("meta")
    assert moved.values.values[0].is_meta
    with pytest.raises(TypeError, match="cannot pad"):
        moved.to_padded()


def test_samples_with_different_features_collate(tmp_path):
    path = tmp_path / "f"
    path.write_bytes(frames([example(id=[0], x=[1.5]), example(id=[1], y=[b"y"])]))
    (batch,) = DataLoader(ConcatDataset([IndexedDataset(path)]), batch_size=2)
    assert (batch["x"].row_lengths().tolist(), batch["y"]) == ([1, 0], [[], [b"y"]])
    parts = [IndexedDataset(path, {}), IndexedDataset(path, {"id": sr.Fixed("int64")})]
    with pytest.raises(ValueError, match="only some have the column 'id'"):
        list(DataLoader(ConcatDataset(parts), batch_size=4))
