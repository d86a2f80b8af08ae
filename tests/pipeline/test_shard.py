import random

import pytest

import streamrec as sr
from tests.support.frames import flip, frames
from tests.support.shards import example, numbered, read_ids, write_shards


def shards(source, count, **options):
    return [read_ids(source, shard=(index, count), **options) for index in range(count)]


@pytest.mark.parametrize("seed", range(25))
def test_shards_are_disjoint_and_complete(tmp_path, seed):
    chance = random.Random(seed)
    counts = [chance.choice([0, 1, 3, 40, 200]) for _ in range(chance.randint(1, 7))]
    ids = write_shards(tmp_path, counts, chance.choice(["plain", "gzip", "mixed"]))
    for path in sorted(tmp_path.iterdir()):
        if chance.random() < 0.3:
            sr.write_index(path)
    parts = shards(tmp_path, chance.randint(2, 9), buffer_size=chance.choice([300, None]))
    assert sorted(i for part in parts for i in part) == ids


@pytest.mark.parametrize(("codec", "counts"), [("plain", [900]), ("plain", [700, 50, 150]), ("gzip", [900])])
def test_shards_are_balanced_with_fewer_files_than_shards(tmp_path, codec, counts):
    write_shards(tmp_path, counts, codec)
    assert all(170 <= len(part) <= 190 for part in shards(tmp_path, 5))


def test_enough_compressed_files_are_sharded_whole(tmp_path):
    write_shards(tmp_path, [100, 103, 98, 101], "gzip")
    assert [len(part) for part in shards(tmp_path, 4)] == [100, 103, 98, 101]


def test_our_indexed_gzip_is_cut_like_a_plain_file(tmp_path):
    with sr.RecordWriter(tmp_path / "a", compression="gzip") as writer:
        writer.write_many(numbered(range(3000), padding=4000))
    assert [i for part in shards(tmp_path, 3) for i in part] == list(range(3000))


def test_frames_inside_a_payload_are_no_split_points(tmp_path):
    inner = frames(numbered(range(100, 130)))
    (tmp_path / "a").write_bytes(frames(example(id=i, pad=inner) for i in range(5)))
    assert [i for part in shards(tmp_path, 7) for i in part] == list(range(5))


def test_each_damaged_range_is_reported_by_one_shard(tmp_path):
    data = frames(numbered(range(200)))
    for position in range(3, len(data), 997):
        data = flip(data, position)
    (tmp_path / "a").write_bytes(data[:-3])
    whole, parted = [], []
    expected = read_ids(tmp_path, on_error="skip", on_skip=whole.append)
    parts = shards(tmp_path, 6, on_error="skip", on_skip=parted.append)
    assert ([i for part in parts for i in part], parted) == (expected, whole)


def test_skip_and_limit_apply_within_the_shard(tmp_path):
    write_shards(tmp_path / "plain", [50, 50])
    write_shards(tmp_path / "gzip", [100], "gzip")
    for folder in tmp_path.iterdir():
        assert shards(folder, 3, skip=20, limit=9) == [part[20:29] for part in shards(folder, 3)]


def test_bytes_are_sharded_by_record():
    assert shards(frames(numbered(range(5))), 2) == [[0, 2, 4], [1, 3]]
