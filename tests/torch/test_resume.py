"""Datasets as sources, and resuming with a plain DataLoader, also on other ranks and workers."""

import io
import itertools
import json
from pathlib import Path

import pytest

import streamrec as sr
from tests.support.corpora import SPECS, tokens_in, write_corpus
from tests.support.datasets import write_numbered

torch = pytest.importorskip("torch", reason="needs the torch extra")

from torch.utils.data import ChainDataset, DataLoader  # noqa: E402

from streamrec.torch import Dataset, IndexedDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

FIXTURES = Path(__file__).parents[1] / "fixtures"
ID = {"id": sr.Fixed("int64")}
SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 3, "shuffle_bytes": 600}


@pytest.fixture
def numbers(tmp_path):
    write_numbered(tmp_path / "numbers", 10, 0, 23)
    return sr.dataset(tmp_path / "numbers", ID)


@pytest.fixture
def packed(tmp_path):
    """A mixed and packed dataset, and its tokens."""
    web = write_corpus(tmp_path / "web", [30, 25])
    code = write_corpus(tmp_path / "code", [20], first=1000, layout="gzip")
    data = sr.mix([sr.dataset(tmp_path / name, SPECS) for name in ("web", "code")], [3, 1])
    return data.pack("tokens", 5), sorted(itertools.chain(*web.values(), *code.values()))


def steps(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(batches):
    return [number for step in steps(batches) for number in step]


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def tracked(dataset, workers, **settings):
    return dataset.track(DataLoader(dataset, batch_size=None, num_workers=workers, **settings))


def run_job(data, counts, workers, states=None, **options):
    """Each rank takes its count of batches, or all for None. It gives their batches and their states."""
    batches, after = [], []
    for rank, count in enumerate(counts):
        dataset = Dataset(data, **SHUFFLED | options, rank=rank, world_size=len(counts))
        if states:
            dataset.load_state_dict(states)
        batches.append(list(itertools.islice(tracked(dataset, workers), count)))
        after.append(saved(dataset.state_dict()))
    return batches, after


def test_a_dataset_with_stages_is_read_as_by_read_batches(packed):
    data, _ = packed
    with sr.read_batches(data, **SHUFFLED, repeat=2, epoch=5) as batches:
        expected = [batch["positions"].tolist() for batch in batches]
    dataset = Dataset(data, **SHUFFLED, repeat=2, epoch=5)
    assert [batch["positions"].tolist() for batch in dataset] == expected


def test_what_cannot_go_with_a_dataset_is_refused_at_once(numbers, packed):
    for arguments, message in [
        ({"source": numbers, "features": ID}, "its own decoder"),
        ({"source": numbers, "include": "a*"}, "listed its files already"),
        ({"source": numbers, "follow": True}, "follow"),
        ({"source": [numbers, numbers]}, "sr.mix"),
        ({"source": packed[0], "limit": 3}, r"slice\(\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Dataset(**arguments)
    with pytest.raises(TypeError, match="not flattened, mixed or packed"):
        IndexedDataset(packed[0])


def test_random_access_to_a_sliced_and_mapped_dataset(numbers):
    dataset = IndexedDataset(numbers.slice(8, -5).map(lambda batch: {"id": batch["id"] * 2}))
    assert flat(DataLoader(dataset, batch_size=7)) == list(range(16, 56, 2))
    assert (len(dataset), dataset[-1]["id"]) == (20, 54)
    assert len(IndexedDataset(numbers.slice(0, 0))) == 0


@pytest.mark.parametrize(("workers", "options"), [(3, {}), (2, {"steps_per_epoch": 11, "limit": 30})])
def test_resuming_a_plain_loader_at_every_step_matches_the_unbroken_run(numbers, workers, options):
    unbroken = Dataset(numbers, **SHUFFLED, **options, epoch=2)
    states, whole = [saved(unbroken.state_dict())], []
    for batch in tracked(unbroken, workers):
        whole.append(batch["id"].tolist())
        states.append(saved(unbroken.state_dict()))
    assert len(whole) >= 9
    for step, state in enumerate(states):
        dataset = Dataset(numbers, **SHUFFLED, **options)
        dataset.load_state_dict(state)
        assert steps(DataLoader(dataset, batch_size=None, num_workers=workers)) == whole[step:]


def test_a_loaded_state_serves_one_pass(numbers):
    ((head,), (state,)) = run_job(numbers, [3], 2)
    dataset = Dataset(numbers, **SHUFFLED)
    dataset.load_state_dict(state)
    assert dataset.state_dict() == state
    lengths = [len(flat(DataLoader(dataset, batch_size=None, num_workers=n))) for n in (2, 3, 0)]
    assert lengths == [33 - len(flat(head)), 33, 33]


def test_tracking_holds_under_the_loaders_other_settings(numbers):
    dataset = Dataset(numbers, **SHUFFLED)
    settings = {
        "in_order": False,
        "persistent_workers": True,
        "collate_fn": lambda batch: batch["id"].tolist(),
    }
    loader = tracked(dataset, 2, **settings)
    head, state = list(itertools.islice(loader, 3)), dataset.state_dict()
    assert sorted(itertools.chain(*loader)) == list(range(33))
    dataset.load_state_dict(state)
    assert sorted(itertools.chain(*head, *loader)) == list(range(33))
    dataset.set_epoch(1)
    assert sorted(itertools.chain(*loader)) == list(range(33))


def test_no_state_is_given_or_dropped_wrongly_without_tracking(numbers):
    dataset = Dataset(numbers, **SHUFFLED)
    next(iter(tracked(dataset, 1)))
    state = dataset.state_dict()
    loader = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    next(iter(loader))
    with pytest.raises(RuntimeError, match=r"dataset.track\(loader\)"):
        dataset.state_dict()
    dataset.load_state_dict(state)
    with pytest.raises(sr.CursorError, match="persistent workers had started"):
        list(loader)
    with pytest.raises(TypeError, match="made directly of this dataset"):
        dataset.track(DataLoader(ChainDataset([dataset])))


@pytest.mark.parametrize("first", [(3, 4), (1, 0), (0, 0)])
@pytest.mark.parametrize("repeat", [False, 2])
def test_from_two_ranks_to_three_to_one_every_token_comes_once(packed, first, repeat):
    data, tokens = packed
    rows, states = [], None
    for counts, workers in (first, 2), ((2, 0, 3), 0), ((1, 1, 1), 2), ((None,), 0):
        batches, states = run_job(data, counts, workers, states, repeat=repeat)
        rows += itertools.chain(*batches)
    assert sorted(tokens_in(rows)) == sorted(tokens * (repeat or 1))


def test_the_states_of_all_ranks_keep_the_order_if_nothing_changes(numbers):
    (whole, _), (_, states) = (run_job(numbers, counts, 2) for counts in ([None, None], [1, 2]))
    rest, _ = run_job(numbers, [None, None], 2, states[::-1])
    assert [steps(rank) for rank in rest] == [steps(whole[0])[1:], steps(whole[1])[2:]]


@pytest.mark.parametrize(("steps_per_epoch", "left"), [(6, 4), (3, 2)])
def test_the_same_share_of_the_steps_is_left_on_other_ranks(tmp_path, steps_per_epoch, left):
    write_numbered(tmp_path, 400)
    data = sr.dataset(tmp_path, ID)
    head, states = run_job(data, [2, 2], 2, steps_per_epoch=6)
    rest, _ = run_job(data, [None] * 3, 0, states, steps_per_epoch=steps_per_epoch)
    assert list(map(len, rest)) == [left] * 3
    assert len(set(flat(itertools.chain(*head, *rest)))) == 4 * (4 + 3 * left)


def test_workers_that_become_ranks_have_equal_steps_left(tmp_path):
    write_numbered(tmp_path, 400)
    data = sr.dataset(tmp_path, ID)
    head, states = run_job(data, [3, 3], 2, steps_per_epoch=8)
    rest, _ = run_job(data, [None] * 4, 0, states, steps_per_epoch=4)
    assert list(map(len, rest)) == [3] * 4
    assert len(set(flat(itertools.chain(*head, *rest)))) == 4 * (6 + 12)


def test_a_shard_that_has_wrapped_leaves_nothing_to_do(numbers):
    _, states = run_job(numbers, [7, 1], 0, steps_per_epoch=20)
    assert states[0]["readers"][0]["counts"]["wraps"] == 1
    missing = sorted(flat(run_job(numbers, [0, None], 0)[0][1][1:]))  # The rest of the second shard.
    (rest,), _ = run_job(numbers, [None], 0, states, steps_per_epoch=20)
    assert (len(rest), sorted(flat(rest)[: len(missing)])) == (16, missing)


def test_an_ended_epoch_gives_way_to_the_next_on_other_ranks(numbers):
    _, states = run_job(numbers, [None] * 2, 2, drop_remainder=True, batch_size=5)
    (resumed, _), (fresh, _) = (run_job(numbers, [None], 0, given, epoch=1) for given in (states, None))
    assert steps(resumed[0]) == steps(fresh[0])


def test_states_that_are_not_those_of_one_whole_job_are_refused(numbers):
    _, states = run_job(numbers, [1, 1], 0)
    _, later = run_job(numbers, [2, 2], 0)
    for given, message in [
        (states[0], "shard 0 of 2, but this is shard 0 of 3.* one state of every rank"),
        ([*states, later[1]], "one state of every rank"),
        ([states[0], run_job(numbers, [1, 1], 0, seed=4)[1][1]], "seed was 3"),
        ([states[0], run_job(numbers, [1, 1], 0, epoch=4)[1][1]], r"epochs \[0, 4\]"),
        ([{"model": 1}], "not the state"),
        ("text", "not the state"),
    ]:
        with pytest.raises(sr.CursorError, match=message):
            run_job(numbers, [None] * 3, 0, given)


@pytest.mark.parametrize("name", ["plain-0", "shuffled-0", "skip-and-limit-0"])
def test_a_state_of_version_1_resumes_a_plain_loader(name):
    folder = FIXTURES / "loader-v1"
    case = json.loads((folder / "cases.json").read_text())[name]
    state = torch.load(folder / f"{name}.pt", weights_only=True)["dataset_state"]

    def rest(workers):
        dataset = Dataset(folder / "data", ID, 7, **case["options"])
        dataset.load_state_dict(state)
        return sorted(flat(tracked(dataset, workers)))

    assert rest(1) == case["rest"]
    if name == "plain-0":
        assert rest(2) == case["rest"]
    else:
        with pytest.raises(sr.CursorError, match=r"streamrec 0\.1\.0"):
            rest(2)


def test_the_stored_states_of_version_2_resume_on_other_ranks():
    folder = FIXTURES / "loader-v2"
    stored = json.loads((folder / "two-ranks.json").read_text())
    data = sr.dataset(FIXTURES / "loader-v1" / "data", ID)
    rest, _ = run_job(data, [None] * 3, 0, stored["states"])
    assert sorted(flat(itertools.chain(*rest)) + stored["seen"]) == list(range(160))
