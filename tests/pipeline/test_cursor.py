import json
import pickle
import shutil
from pathlib import Path

import pytest

import streamrec as sr
from tests.support.frames import flip, frames
from tests.support.shards import TIGHT, ids_of, numbered, read_all, read_ids, stored, write_ids, write_shards

FIXTURES = Path(__file__).parent.parent / "fixtures" / "cursors-v1"
COUNTS = [37, 0, 5, 50, 1, 24]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("codec", ["plain", "mixed"])
@pytest.mark.parametrize("choice", [{}, {"skip": 40}, {"skip": 3, "limit": 60}, {"shard": (2, 5), "skip": 2}])
def test_resuming_after_every_batch(tmp_path, ordered, codec, choice):
    write_shards(tmp_path, COUNTS, codec)
    batches = read_all(tmp_path, batch_size=9, ordered=ordered, buffer_size=256, **choice)
    assert sorted(ids_of(batches)) == read_ids(tmp_path, **choice)
    for taken, batch in enumerate(batches, 1):
        rest = read_ids(
            tmp_path, resume=stored(batch.cursor), batch_size=31, ordered=taken % 2 == 0, **choice
        )
        assert sorted(rest) == sorted(ids_of(batches[taken:]))
        assert batch.cursor.records == len(ids_of(batches[:taken]))


def test_each_skip_is_reported_once_across_resumes(tmp_path):
    data = frames(numbered(range(60)))
    for position in range(100, len(data), 450):
        data = flip(data, position)
    (tmp_path / "a").write_bytes(data)
    whole, pieced, ids, cursor = [], [], [], None
    expected = read_ids(tmp_path, on_error="skip", on_skip=whole.append)
    while True:
        options = {"batch_size": 4, "on_error": "skip", "on_skip": pieced.append, "resume": cursor}
        with sr.read_batches(tmp_path, {"id": sr.Fixed("int64")}, **options) as batches:
            if (batch := next(batches, None)) is None:
                break
        ids += ids_of([batch])
        cursor = stored(batch.cursor)
    assert (ids, pieced) == (expected, whole)
    assert len(whole) > 5


def test_a_mount_may_move(tmp_path):
    ids = write_shards(tmp_path / "here", COUNTS, "mixed")
    cursor = read_all(tmp_path / "here", batch_size=50)[0].cursor
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    assert read_ids(tmp_path / "there", resume=pickle.loads(pickle.dumps(cursor)), **TIGHT) == ids[50:]


def test_a_finite_cursor_stays_small(tmp_path):
    write_shards(tmp_path, [2] * 500)
    assert max(len(batch.cursor.to_json()) for batch in read_all(tmp_path, batch_size=99)) < 400


def test_a_cursor_of_another_read_is_refused_with_what_differs(tmp_path):
    write_shards(tmp_path, COUNTS)
    cursor = read_all(tmp_path, batch_size=10)[0].cursor
    with pytest.raises(sr.CursorError, match="shard was 0 of 1 and is now 0 of 2"):
        read_all(tmp_path, resume=cursor, shard=(0, 2))
    with pytest.raises(sr.CursorError, match="shuffle was False"):
        read_all(tmp_path, resume=cursor, shuffle=True)
    with pytest.raises(sr.CursorError, match="follow=True"):
        read_all(tmp_path, resume=cursor, follow=True)
    write_ids(tmp_path / "z", [1])
    with pytest.raises(sr.CursorError, match=r"files was 6 .* now 7"):
        read_all(tmp_path, resume=cursor)


def test_other_content_of_the_same_size_is_noticed(tmp_path):
    path = write_ids(tmp_path / "a", range(20), padding=0)
    cursor = read_all(path, batch_size=10)[0].cursor
    write_ids(path, range(20, 40), padding=0)
    with pytest.raises(sr.CursorError, match="no longer holds"):
        read_all(path, resume=cursor)


def test_an_iterable_refuses_to_resume():
    async def chunks():
        yield frames(numbered(range(4)))

    cursor = read_all(chunks(), batch_size=2)[0].cursor
    with pytest.raises(sr.CursorError, match="cannot resume"):
        read_all(chunks(), resume=cursor)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 99}, "upgrade streamrec"),
        ({"format": "other"}, "not a streamrec cursor"),
        ({"records": -1}, "damaged"),
        ({"tracks": [[0, [[0, [1]]]]]}, "damaged"),
        ({"kind": []}, "damaged"),
    ],
)
def test_a_bad_cursor_is_told_so(change, words):
    fields = json.loads((FIXTURES / "listing.json").read_text())
    with pytest.raises(sr.CursorError, match=words):
        sr.Cursor.from_json(json.dumps(fields | change))


def fixture(name, base=None):
    return sr.Cursor.from_json((FIXTURES / name).read_text(), base)


def test_version_1_cursors_resume():
    assert read_ids(FIXTURES / "data", resume=fixture("listing.json")) == list(range(14, 30))
    shuffled = read_ids(
        FIXTURES / "data", resume=fixture("shuffled.json"), shuffle=True, seed=7, shuffle_bytes=800
    )
    assert shuffled == json.loads((FIXTURES / "shuffled-rest.json").read_text())
    assert fixture("sequence.json").records == 3


@pytest.mark.anyio
async def test_a_version_1_ledger_and_its_delta_resume():
    cursor = fixture("ledger-delta.json", fixture("ledger.json"))
    assert {name: file.records for name, file in cursor.files.items()} == {"part-0000": 10, "part-0001": 4}
    batches = []

    async def keep(batch):
        batches.append(batch)

    await sr.ingest(FIXTURES / "data", keep, {"id": sr.Fixed("int64")}, start_from=cursor)
    assert ids_of(batches) == list(range(14, 30))
    with pytest.raises(sr.CursorError, match="delta"):
        fixture("ledger-delta.json")
