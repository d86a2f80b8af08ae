import numpy as np
import pytest

import streamrec as sr
from tests.support.datasets import example
from tests.support.frames import flip, frames
from tests.support.shards import ID, ids_of, numbered, write_shards

pytest.importorskip("torch", reason="needs the torch extra")

from torch.utils.data import DataLoader

from streamrec.torch import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def by_rank(source, ranks, workers=0, features=ID, **options):
    datasets = (Dataset(source, features, 16, rank=n, world_size=ranks, **options) for n in range(ranks))
    return [list(DataLoader(dataset, batch_size=None, num_workers=workers)) for dataset in datasets]


def all_ids(*arguments, **options):
    return sorted(number for batches in by_rank(*arguments, **options) for number in ids_of(batches))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (5, 0), (2, 2)])
@pytest.mark.parametrize(("counts", "codec"), [([1000], "plain"), ([300, 0, 250, 2, 448], "mixed")])
def test_limit_and_skip_are_a_clean_split(tmp_path, counts, codec, ranks, workers, shuffle):
    write_shards(tmp_path, counts, codec)
    options = {"shuffle": shuffle, "shuffle_bytes": 4000}
    assert all_ids(tmp_path, ranks, workers, limit=402, seed=1, **options) == list(range(402))
    assert all_ids(tmp_path, ranks, workers, skip=402, epoch=3, **options) == list(range(402, 1000))


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_range_near_the_ends_of_files(tmp_path, shuffle):
    ids = write_shards(tmp_path, [3, 0, 2, 3], "mixed")
    for skip in (0, 2, 3, 5, 7, 8, 9):
        for limit in (0, 1, 3, 5, 2**63 - 1):
            assert all_ids(tmp_path, 2, skip=skip, limit=limit, shuffle=shuffle) == ids[skip:][:limit]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("choice", [{"limit": 900}, {"skip": 1100}])
def test_ranks_get_similar_shares_in_full_batches(tmp_path, choice, shuffle):
    write_shards(tmp_path, [2000], padding=0)
    for batches in by_rank(tmp_path, 3, shuffle=shuffle, **choice):
        ids = ids_of(batches)
        assert 250 < len(ids) < 350
        assert (ids == sorted(ids)) != shuffle
        assert {len(batch["id"]) for batch in batches[:-1]} == {16}
        assert list(batches[0]) == ["id"]


def test_the_other_options_apply_to_the_chosen_records(tmp_path):
    write_shards(tmp_path, [30, 70])

    def transform(batch):
        return {"id": batch["id"], "rows": np.full(batch.num_rows, batch.num_rows), "file": batch["_path"]}

    options = {"skip": 20, "limit": 40, "shuffle": True, "provenance": True, "transform": transform}
    (batches,) = by_rank(tmp_path, 1, drop_remainder=True, **options)
    assert [batch["rows"].tolist() for batch in batches] == [[16] * 16] * 2
    assert set(ids_of(batches)) < set(range(20, 60))
    assert batches[0]["file"] == [str(tmp_path / f"part-000{int(n >= 30)}") for n in batches[0]["id"]]


def test_a_file_that_is_given_twice_counts_twice(tmp_path):
    write_shards(tmp_path, [10])
    twice = [tmp_path / "part-0000"] * 2
    assert all_ids(twice, 2, skip=7, limit=5, shuffle=True) == [0, 1, 7, 8, 9]


def test_features_that_only_some_records_have_are_kept(tmp_path):
    records = [example(id=[n], **({"x": [1.5]} if n == 17 else {})) for n in range(40)]
    (tmp_path / "f").write_bytes(frames(records))
    ((batch,),) = by_rank(tmp_path, 1, features=None, skip=10, limit=16)
    assert batch["x"].row_lengths().tolist() == [int(n == 17) for n in range(10, 26)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("damaged", [3, 9, 10, 11])
def test_damage_never_puts_a_record_on_both_sides(tmp_path, damaged, shuffle):
    payloads = numbered(range(20))
    (tmp_path / "f").write_bytes(flip(frames(payloads), len(frames(payloads[:damaged])) + 14))
    good = [n for n in range(20) if n != damaged]
    options = {"on_error": "skip", "shuffle": shuffle}
    assert all_ids(tmp_path, 2, limit=10, **options) == [n for n in good if n < 10]
    assert all_ids(tmp_path, 2, skip=10, **options) == [n for n in good if n >= 10]
    with pytest.raises(sr.CorruptError):
        all_ids(tmp_path, 2, skip=2, limit=12, shuffle=shuffle, transform=lambda batch: batch)


def test_followed_files_have_a_limit_only_with_one_reader(tmp_path):
    write_shards(tmp_path, [10])
    assert all_ids(tmp_path, 1, follow=True, limit=4) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="single reader"):
        all_ids(tmp_path, 2, follow=True, limit=4)
