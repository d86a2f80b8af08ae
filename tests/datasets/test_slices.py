"""Making, slicing and counting datasets, and the length of a stream."""

import io
import itertools
import pickle

import pytest

import streamrec as sr
from streamrec._options import Options
from tests.support.corpora import LAYOUTS, SPECS, ids_of, read, write_corpus

SIZES = [30, 0, 1, 45, 24]


@pytest.fixture(scope="module", params=LAYOUTS)
def data(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    write_corpus(folder, SIZES, layout=request.param)
    return sr.dataset(folder, SPECS)


def test_slices_are_those_of_a_list(data):
    everything = list(range(100))
    for start, stop in [
        (None, None),
        (0, 30),
        (30, 31),
        (29, 77),
        (-5, None),
        (5, -200),
        (60, 50),
        (90, 500),
    ]:
        part = data.slice(start, stop)
        assert ids_of(part) == everything[start:stop]
        assert part.count() == sr.count_records(part) == len(everything[start:stop])
    assert ids_of(data.slice(10, 90).slice("25%", -10).slice(1)) == everything[31:80]
    assert ids_of(data.slice("-2%")) == [98, 99]
    assert (data.slice(None, "-0.1%").count(), data.slice("-0.1%").count()) == (100, 0)
    assert ids_of(data.slice(0, 10).slice("25%", "35%")) == [
        2,
        3,
    ]  # Halves go to the even number, as in TFDS.
    assert [record.index for record in sr.read_records(data.slice(28, 33))] == [28, 29, 0, 0, 1]


@pytest.mark.parametrize("shuffle", [False, True])
def test_slices_never_overlap_under_any_shuffle_shards_or_workers(data, shuffle):
    for (start, stop), shards in itertools.product([(0, 37), (37, 41), (41, 100)], [1, 2, 5]):
        part = data.slice(f"{start}%", f"{stop}%")
        options = {"shuffle": shuffle, "epoch": shards, "shuffle_bytes": 3000, "workers": shards}
        ids = [id for index in range(shards) for id in ids_of(part, shard=(index, shards), **options)]
        assert sorted(ids) == list(range(start, stop))


def test_a_slice_of_a_file_with_many_members_starts_inside_one(tmp_path):
    with sr.RecordWriter(tmp_path / "a", "gzip", index=True) as writer:
        for id in range(60):
            writer.write_many(sr.encode_examples({"id": [id], "filler": [bytes(100_000)]}))
    part = sr.dataset(tmp_path / "a", {"id": sr.Fixed("int64")}).slice(13, 47)
    for shuffle in False, True:
        ids = [id for n in range(3) for id in ids_of(part, shard=(n, 3), shuffle=shuffle)]
        assert sorted(ids) == list(range(13, 47))


def test_every_copy_reads_the_files_that_were_listed(tmp_path, monkeypatch):
    write_corpus(tmp_path / "a", [3, 3])
    monkeypatch.chdir(tmp_path)
    stored = pickle.dumps(sr.dataset("a/part-*", SPECS))
    (tmp_path / "a/part-late").write_bytes((tmp_path / "a/part-000").read_bytes())
    monkeypatch.chdir("/")
    assert ids_of(pickle.loads(stored)) == list(range(6))


def test_a_leading_slice_leaves_later_files_unread(tmp_path):
    write_corpus(tmp_path, [5, 5, 5, 5])
    (tmp_path / "part-003").write_bytes(b"not records at all")
    assert ids_of(sr.dataset(tmp_path, SPECS).slice(2, 7)) == [2, 3, 4, 5, 6]
    with pytest.raises(sr.DataLossError, match="part-003"):
        sr.dataset(tmp_path, SPECS).slice("50%")


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("claimed", [299, 301])
def test_a_file_with_another_count_than_its_metadata_is_an_error(tmp_path, shuffle, claimed):
    write_corpus(tmp_path, [300])
    (entry,) = Options().make_source(tmp_path).list_blocking()
    data, skips = sr.dataset([entry._replace(records=claimed)], SPECS), []
    assert data.count() == claimed
    with pytest.raises(sr.DataLossError, match=f"has 300 records, .* {claimed}"):
        read(data, shuffle=shuffle)
    assert len(ids_of(data, shuffle=shuffle, on_error="skip", on_skip=skips.append)) == 300
    assert len(skips) == 1


def test_slices_can_be_joined(data):
    joined = sr.Dataset._concat([data.slice(None, 5), data.slice(3, 7), data.slice(99)])
    assert ids_of(joined) == [0, 1, 2, 3, 4, 3, 4, 5, 6, 99]
    assert sorted(ids_of(joined, shuffle=True)) == sorted(ids_of(joined))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_remainder": True, "repeat": 3},
        {"skip": 11, "limit": 50},
        {"skip": 95, "limit": 50},
        {"repeat": True, "limit": 333},
        {"shard": (1, 3)},
        {"shard": (2, 3), "shuffle": True, "shuffle_bytes": 2000},
    ],
)
def test_a_stream_of_indexed_files_has_a_length(tmp_path, options):
    write_corpus(tmp_path, SIZES, layout="indexed")
    options = {"batch_size": 3, **options}
    for source in (tmp_path, SPECS), (sr.dataset(tmp_path, SPECS).slice(2, -1),):
        for resume in None, read(*source, batches=1, **options)[1]:
            stream = sr.read_batches(*source, resume=resume, **options)
            assert len(stream) == sum(1 for _ in stream)


def test_a_stream_has_no_length_where_it_would_have_to_be_read(tmp_path):
    write_corpus(tmp_path, SIZES)
    data = sr.dataset(tmp_path, SPECS)
    counted = data.slice("0%", "100%")
    assert len(sr.read_batches(sr.mix([counted, counted]), batch_size=30)) == 7
    endless = sr.read_batches(data.pack("tokens", 9), batch_size=30, repeat=True, limit=200, shard=(1, 2))
    assert len(endless) == sum(1 for _ in endless) == 7
    for stream in (
        sr.read_batches(tmp_path),
        sr.read_batches(tmp_path / "absent"),
        sr.read_batches(counted, repeat=True),
        sr.read_batches(counted, on_error="skip"),
        sr.read_batches(counted.map(dict)),
    ):
        assert stream
        with pytest.raises(TypeError, match="not known"):
            len(stream)


def test_wrong_arguments_are_named(data):
    for call, error, message in [
        (lambda: data.slice(0.8), TypeError, "start must be an integer"),
        (lambda: data.slice(0, "80"), ValueError, "stop must be .* share"),
        (lambda: data.slice("101%"), ValueError, "start must be"),
        (lambda: data.pack("tokens", 4).slice(1), TypeError, "before mix"),
        (lambda: data.pack("tokens", 0), ValueError, "length must be at least 1"),
        (lambda: data.flatten("steps", {"a": 3}), TypeError, "range"),
        (lambda: sr.mix([data], [1, 2]), ValueError, "1 datasets and 2 weights"),
        (lambda: sr.mix([data], [-1]), ValueError, "0 or more"),
        (lambda: sr.mix({data: 0.7}), TypeError, "weights as another"),
        (lambda: sr.mix(["path"]), TypeError, "sr.dataset"),
        (lambda: sr.read_batches(data, SPECS), TypeError, "own decoder"),
        (lambda: sr.read_batches(data, follow=True), ValueError, "follow"),
        (lambda: sr.read_batches(data, include="*"), TypeError, "give include= to sr.dataset"),
        (lambda: sr.read_batches([data, data]), TypeError, "sr.mix"),
        (lambda: sr.read_batches(data, repeat=0), ValueError, "repeat"),
        (lambda: sr.read_records(data.map(dict)), TypeError, "read_batches"),
        (lambda: sr.dataset("-"), TypeError, "only once"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert sr.dataset(io.BytesIO()).count() == 0
