"""What a second `ingest` reads after the files have changed."""

import itertools
import os
import random

import pytest

import streamrec as sr
from streamrec._options import Options
from streamrec.ingestion._feed import RecordSource
from tests.support.frames import flip, frames
from tests.support.shards import ID, TIGHT, append_ids, ids_of, numbered, stored, write_ids, write_shards

pytestmark = pytest.mark.anyio


class Runs:
    def __init__(self, source, **options):
        self.source, self.options, self.cursor = source, options, None

    async def batches(self):
        self.stats = sr.Stats()
        options = Options(**self.options)
        feed = RecordSource(self.source, ID, options)._feed(self.cursor, self.stats, options)
        async with feed as stream:
            batches = [batch async for batch in stream]
        self.cursor = stored(batches[-1].cursor) if batches else self.cursor
        return batches

    async def ids(self):
        return ids_of(batch for batch in await self.batches() if batch.num_rows)


@pytest.mark.parametrize("options", [{}, TIGHT, {"ordered": False, "buffer_size": 256}])
async def test_resuming_after_every_batch_and_deltas_between_any_two(tmp_path, options):
    ids = write_shards(tmp_path, [37, 0, 5, 50, 1, 24], "mixed")
    runs = Runs(tmp_path, batch_size=9, skip=3, **options)
    batches, seen = await runs.batches(), ids[:3]
    for batch in batches:
        seen += ids_of([batch]) if batch.num_rows else []
        runs.cursor = stored(batch.cursor)
        assert sorted(seen + await runs.ids()) == ids
        for earlier in (batches[0].cursor, stored(batches[1].cursor)):
            assert sr.Cursor.from_json(batch.cursor.to_json(since=earlier), stored(earlier)) == batch.cursor


async def test_deltas_stay_small_with_many_files(tmp_path):
    write_shards(tmp_path, [1] * 700)
    batches = await Runs(tmp_path, batch_size=2).batches()
    replayed = stored(batches[0].cursor)
    for earlier, later in itertools.pairwise(batches):
        delta = later.cursor.to_json(since=earlier.cursor)
        assert len(delta) < 900
        replayed = sr.Cursor.from_json(delta, replayed)
    assert replayed == batches[-1].cursor
    assert [file.state for file in replayed.files.values()] == ["done"] * 700


async def test_unchanged_files_are_not_opened_and_touched_ones_not_repeated(tmp_path):
    ids = write_shards(tmp_path, [600, 600], "mixed", padding=4000)
    runs = Runs(tmp_path)
    assert await runs.ids() == ids
    assert (await runs.batches(), runs.stats.files) == ([], 0)
    for path in tmp_path.iterdir():
        path.chmod(0o600)
    assert (await runs.ids(), runs.stats.files) == ([], 2)
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    assert await runs.ids() == []
    assert await runs.batches() == []


@pytest.mark.parametrize("seed", range(8))
async def test_any_history_of_appends_renames_swaps_and_replacements(tmp_path, seed):
    chance, runs, written, got = random.Random(seed), Runs(tmp_path, **TIGHT if seed % 2 else {}), 0, []
    for _ in range(12):
        kept = set()  # Files with records that no run has seen.
        for _ in range(chance.randint(1, 4)):
            one, other = (tmp_path / name for name in chance.sample("abcde", 2))
            action, ids = chance.random(), range(written, written + chance.randint(1, 20))
            if action < 0.5 or not one.exists():
                append_ids(one, ids)
            elif action < 0.65 and one not in kept:
                write_ids(one, ids)
            else:
                if other.exists():
                    other.rename(tmp_path / ".swap")
                one.rename(other)
                if (tmp_path / ".swap").exists():
                    (tmp_path / ".swap").rename(one)
                kept = {{one: other, other: one}.get(path, path) for path in kept}
                continue
            written = ids.stop
            kept.add(one)
        got += await runs.ids()
        assert sorted(got) == list(range(written))


async def test_a_skipped_cut_record_is_read_once_it_is_whole(tmp_path):
    data, skips = flip(frames(numbered(range(9))), 14), []
    (tmp_path / "a").write_bytes(data[:-2])
    runs = Runs(tmp_path, on_error="skip", on_skip=skips.append)
    assert (await runs.ids(), await runs.ids(), len(skips)) == (list(range(1, 8)), [], 2)
    (tmp_path / "a").write_bytes(data)
    runs.options = {}
    assert await runs.ids() == [8]


async def test_a_name_that_is_rewritten_for_ever_does_not_grow_the_ledger(tmp_path):
    runs = Runs(tmp_path)
    for generation in range(50):
        write_ids(tmp_path / "a", [generation, generation], padding=0)
        assert await runs.ids() == [generation] * 2
    assert runs.cursor.to_json().count("done") == 33


async def test_bytes_are_known_by_their_content():
    runs = Runs(frames(numbered([1, 2], padding=0)))
    assert (await runs.ids(), await runs.ids()) == ([1, 2], [])
    runs.source = frames(numbered([3, 4], padding=0))
    assert await runs.ids() == [3, 4]


async def test_bytes_that_arrive_after_the_listing_are_counted(tmp_path):
    (tmp_path / "a").touch()
    stats = sr.Stats()
    async with RecordSource(tmp_path, ID, Options())._feed(None, stats, Options()) as batches:
        append_ids(tmp_path / "a", range(5))  # The file is listed, and no reader has had a turn yet.
        assert sum([batch.num_rows async for batch in batches]) == 5
    assert stats.stored_bytes_read == stats.stored_bytes == (tmp_path / "a").stat().st_size
