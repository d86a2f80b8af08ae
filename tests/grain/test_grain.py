import inspect
import itertools
import json
import pickle

import numpy as np
import pytest

import streamrec as sr
from streamrec._options import TABLE, names_in
from tests.support.corpora import SPECS, tokens_in, write_corpus
from tests.support.datasets import example, write_numbered
from tests.support.frames import flip, frames

grain = pytest.importorskip("grain", reason="needs the grain extra")

from etils import epath  # noqa: E402

from streamrec.grain import IterDataset, RandomAccessSource, merge_states  # noqa: E402
from streamrec.grain._iter_dataset import _REFUSED  # noqa: E402

ID = {"id": sr.Fixed("int64")}
SHUFFLED = {"batch_size": 4, "shuffle": True, "seed": 3, "shuffle_bytes": 600}


@pytest.fixture
def source(tmp_path):
    write_numbered(tmp_path / "data", 10, 0, 23)
    return tmp_path / "data"


@pytest.fixture
def packed(tmp_path):
    """A mixed and packed dataset, and its tokens."""
    web = write_corpus(tmp_path / "web", [20, 15])
    code = write_corpus(tmp_path / "code", [12], first=1000, layout="gzip")
    data = sr.mix([sr.dataset(tmp_path / name, SPECS) for name in ("web", "code")], [3, 1])
    return data.pack("tokens", 5), sorted(itertools.chain(*web.values(), *code.values()))


def steps(batches, column="id"):
    return [batch[column].tolist() for batch in batches]


def flat(batches):
    return [number for step in steps(batches) for number in step]


def stored(state):
    return json.loads(json.dumps(state))


def test_a_record_is_a_dict_of_its_values(source):
    records = RandomAccessSource(source, ID | {"tokens": sr.VarLen("int32"), "name": sr.VarLen("bytes")})
    record = pickle.loads(pickle.dumps(records))[32]
    assert (len(records), record["id"], record["tokens"].tolist()) == (33, 32, [32, 32])
    assert (record["tokens"].dtype, record["name"].tolist()) == (np.int32, [b"n32\0"])
    with pytest.raises(IndexError):
        records[33]


def test_grain_shuffles_and_batches_the_records_on_its_threads(source):
    records = RandomAccessSource(source, ID | {"name": sr.VarLen("bytes")})
    batches = list(grain.MapDataset.source(records).shuffle(0).batch(8).to_iter_dataset())
    assert flat(batches) == list(grain.MapDataset.range(33).shuffle(0))
    assert all(batch["name"].tolist() == [[b"n%d\0" % n] for n in batch["id"]] for batch in batches)


def test_a_record_of_a_sliced_and_mapped_dataset_does_not_depend_on_its_neighbours(source):
    def noisy(batch):
        return {"id": batch["id"], "noise": np.random.default_rng(batch.seed).random(batch.num_rows)}

    records = grain.MapDataset.source(RandomAccessSource(sr.dataset(source, ID).slice(7, -3).map(noisy)))
    (batch,) = records.batch(99)
    assert batch["id"].tolist() == list(range(7, 30))
    assert batch["noise"].tolist() == [record["noise"] for record in records]
    assert len(set(batch["noise"])) == 23


def test_what_has_no_fixed_record_for_an_index_is_refused(source):
    with pytest.raises(TypeError, match="not flattened, mixed or packed"):
        RandomAccessSource(sr.dataset(source).pack("tokens", 4))
    with pytest.raises(ValueError, match="1 records gave 0 rows"):
        RandomAccessSource(sr.dataset(source).map(lambda batch: batch.take([])))[0]
    with pytest.raises(ValueError, match="random_map"):
        RandomAccessSource(source, {"name": sr.Image(resize=(2, 2), crop="random")})


def test_grains_loader_resumes_only_on_the_same_records(source):
    def loader(data):
        sampler = grain.samplers.IndexSampler(20, shuffle=True, seed=0, num_epochs=1)
        return iter(grain.DataLoader(data_source=RandomAccessSource(data), sampler=sampler))

    first, second, other = (loader(sr.dataset(source, ID).slice(start)) for start in (1, 1, 2))
    next(first), next(first)
    second.set_state(state := first.get_state())
    assert steps(second) == steps(first) != []
    with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
        other.set_state(state)


def test_restoring_any_state_matches_the_unbroken_run(packed):
    data, tokens = packed
    dataset = IterDataset(data, **SHUFFLED, repeat=2).map(lambda batch: {"tokens": batch["tokens"]})
    batches = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=3))
    states, whole = [stored(batches.get_state())], []
    for batch in batches:
        whole.append(batch["tokens"].tolist())
        states.append(stored(batches.get_state()))
    assert sorted(tokens_in({"tokens": step} for step in whole)) == sorted(tokens * 2)
    for step, state in enumerate(states):
        batches.set_state(state)
        assert steps(batches, "tokens") == whole[step:]


def test_it_passes_grains_own_check_of_checkpoints(source):
    grain.experimental.assert_equal_output_after_checkpoint(IterDataset(source, ID, **SHUFFLED))


def test_grains_checkpoint_handler_saves_and_restores_it(source, tmp_path, monkeypatch):
    # Grain would start JAX to ask, which looks for accelerators and makes later forks unsafe.
    monkeypatch.setattr("grain._src.core.sharding.get_process_index_and_count", lambda: (0, 1))
    first, second = (iter(IterDataset(source, ID, **SHUFFLED)) for _ in range(2))
    next(first), next(first)
    handler = grain.checkpoint.CheckpointHandler()
    handler.save(epath.Path(tmp_path), first)
    assert steps(handler.restore(epath.Path(tmp_path), second)) == steps(first) != []


@pytest.mark.timeout(900)  # Each spawned process imports Grain.
def test_grains_processes_divide_a_shard_and_resume(source):
    dataset = IterDataset(source, ID, **SHUFFLED, shard=(1, 2))
    batches = iter(dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=2)))
    head, state = flat([next(batches)]), stored(batches.get_state())
    following = steps(itertools.islice(batches, 2))
    batches.set_state(state)
    rest = list(batches)
    batches.close()
    assert steps(rest)[:2] == following
    others = [flat(IterDataset(source, ID, **SHUFFLED, shard=(index, 4))) for index in (0, 1)]
    assert sorted(head + flat(rest) + others[0] + others[1]) == list(range(33))


@pytest.mark.parametrize("taken", [(3, 1), (0, 2), (0, 0)])
def test_merged_states_go_on_with_any_number_of_shards(packed, taken):
    data, tokens = packed
    rows, state = [], None
    for counts in taken, (1, 0, 2), (None,):
        states = []
        for index, count in enumerate(counts):
            batches = iter(IterDataset(data, **SHUFFLED, shard=(index, len(counts))))
            if state:
                batches.set_state(state)
            rows += itertools.islice(batches, count)
            states.append(stored(batches.get_state()))
        state = merge_states(reversed(states))
    assert sorted(tokens_in(rows)) == tokens


def test_states_that_do_not_fit_are_refused(source):
    batches = iter(IterDataset(source, ID, **SHUFFLED, shard=(0, 2)))
    next(batches)
    with pytest.raises(sr.CursorError, match="none for shard 1"):
        merge_states([batches.get_state()])
    with pytest.raises(sr.CursorError, match="not the state"):
        batches.set_state({"next_index": 3})
    other = iter(IterDataset(source, ID, **SHUFFLED | {"seed": 4}, shard=(0, 2)))
    other.set_state(batches.get_state())
    with pytest.raises(sr.CursorError, match="seed"):
        next(other)


def test_damage_is_raised_again_and_never_looks_like_the_end(tmp_path):
    payloads = [example(id=[n]) for n in range(6)]
    (tmp_path / "f").write_bytes(flip(frames(payloads), len(frames(payloads[:4])) + 14))
    batches = iter(IterDataset(tmp_path, ID, 2))
    assert flat(itertools.islice(batches, 2)) == [0, 1, 2, 3]
    for _ in range(2):
        with pytest.raises(sr.CorruptError, match="record 4"):
            next(batches)


def test_closing_ends_the_read(source):
    batches = iter(IterDataset(source, ID, 2, repeat=True).map(dict))
    next(batches)
    stream = batches._parent._stream
    batches.close()
    assert "closed" in repr(stream)
    with pytest.raises(ValueError, match="closed"):
        next(batches._parent)


def test_it_shows_the_options_that_it_takes(source):
    defaults = {name: each.default for name, each in inspect.signature(IterDataset).parameters.items()}
    unused = {*_REFUSED, "poll_interval", "tail_timeout", "max_latency"}
    expected = {
        name: TABLE[name].default for name in names_in("read", "batch", "repeat") if name not in unused
    }
    assert {name: default for name, default in defaults.items() if name in TABLE} == expected
    with pytest.raises(TypeError, match=r"slice\(\)"):
        IterDataset(source, limit=3)
