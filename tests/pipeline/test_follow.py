import asyncio
import contextlib
import gzip
import os
import shutil
import zlib

import pytest

import streamrec as sr
from streamrec.plan._file import Phase, clock
from tests.support.frames import flip, frame, frames
from tests.support.shards import ID, append_ids, example, ids_of, numbered, stored, write_ids, write_shards

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("clock")]

QUICK = {"follow": True, "poll_interval": 0.002, "max_latency": 0}
LARGE = 4000  # With this padding, a thousand records are too many to compare them all at every look.


class Follower:
    """It counts polls, and puts the plan's clock forward only when the plan has nothing else to do."""

    def __init__(self, stream):
        self.stream = stream
        self.stats = stream.stats

    async def polls(self, count=1, unless=lambda: False):
        for _ in range(count):
            latest = self.stats.last_poll_time
            while self.stats.last_poll_time == latest and not unless():
                await asyncio.sleep(0.001)

    async def _next_ids(self):
        """The next batch's, or none once three polls in a row have left no file to be read."""
        batch, quiet = asyncio.ensure_future(anext(self.stream)), 0
        try:
            while quiet < 3 and not batch.done():
                await self.polls(unless=batch.done)
                phases = {file.phase for file in self.stream._plan.files.values()}
                quiet = 0 if phases & {Phase.QUEUED, Phase.EXAMINING, Phase.READING} else quiet + 1
        finally:
            batch.cancel()
            await asyncio.wait([batch])
        return [] if batch.cancelled() else ids_of([batch.result()])

    async def expect(self, *ranges):
        """Exactly these ids arrive, and then nothing."""
        wanted, got = [i for ids in ranges for i in ids], []
        async with asyncio.timeout(60):
            while (ids := await self._next_ids()) or len(got) < len(wanted):
                got += ids
                await clock.sleep(0 if ids else 5)
        assert sorted(got) == sorted(wanted)
        for ids in ranges:
            assert [i for i in got if i in ids] == list(ids)

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await clock.sleep(5)
                await self.expect()


@contextlib.asynccontextmanager
async def following(source, **options):
    async with sr.read_batches(source, ID, **QUICK | options) as stream:
        yield (follower := Follower(stream))
        await clock.sleep(61)  # Nothing was only being held back.
        await follower.expect()


def replace(path, data):
    path.with_name(".next").write_bytes(data)
    path.with_name(".next").replace(path)


async def test_new_and_growing_files_in_a_folder_that_comes_later(tmp_path):
    folder = tmp_path / "in"
    async with following(folder) as follower:
        await follower.expect()
        folder.mkdir()
        append_ids(folder / "old", range(1))
        await follower.expect(range(1))
        append_ids(folder / "new", range(100, 105))
        append_ids(folder / "old", range(1, 9))
        await follower.expect(range(100, 105), range(1, 9))
        assert {name: file.records for name, file in follower.stream.cursor.files.items()} == {
            "old": 9,
            "new": 5,
        }
        stats = follower.stats
        await follower.until(lambda: (stats.files, stats.files_done, stats.backlog_files) == (2, 2, 0))
        assert follower.stats.stored_bytes_read == sum(path.stat().st_size for path in folder.iterdir())


async def test_a_frame_that_arrives_a_byte_at_a_time(tmp_path):
    async with following(tmp_path) as follower:
        with (tmp_path / "a").open("wb", buffering=0) as file:
            for byte in frames(numbered(range(2))):
                file.write(bytes([byte]))
                await follower.polls()
        await follower.expect(range(2))


async def test_a_tail_that_stays_unfinished_is_reported_and_still_awaited(tmp_path, caplog):
    data, path = frames(numbered(range(3))), tmp_path / "a"
    path.write_bytes(data[:-2])
    async with following(tmp_path) as follower:
        await follower.expect(range(2))
        await follower.until(lambda: follower.stats.unfinished)
        assert follower.stats.unfinished == {str(path): len(frames(numbered(range(2))))}
        assert "unfinished" in caplog.text
        with path.open("ab") as file:
            file.write(data[-2:])
        await follower.expect([2])
        await follower.until(lambda: not follower.stats.unfinished)


@pytest.mark.parametrize("padding", [40, LARGE])
async def test_a_growing_gzip_file_and_a_restart_in_its_middle(tmp_path, padding):
    compressor = zlib.compressobj(wbits=31)

    def write(ids, mode=zlib.Z_SYNC_FLUSH):
        with (tmp_path / "a").open("ab") as file:
            file.write(compressor.compress(frames(numbered(ids, padding))) + compressor.flush(mode))

    async with following(tmp_path) as follower:
        for ids in (range(1000), range(1000, 1005), range(1005, 1010)):
            write(ids)
            await follower.expect(ids)
    write(range(1010, 1020), zlib.Z_FINISH)
    async with following(tmp_path, resume=stored(follower.stream.cursor)) as follower:
        await follower.expect(range(1010, 1020))
        replace(tmp_path / "a", (tmp_path / "a").read_bytes() + gzip.compress(frames(numbered([1020]))))
        await follower.expect([1020])
        replace(tmp_path / "a", (tmp_path / "a").read_bytes())
        await follower.expect()


@pytest.mark.parametrize("padding", [40, LARGE])
async def test_a_longer_copy_continues_and_other_content_is_a_new_file(tmp_path, padding):
    path = write_ids(tmp_path / "a", range(1000), padding=padding)
    async with following(tmp_path) as follower:
        await follower.expect(range(1000))
        append_ids(path, [1000])
        await follower.expect([1000])
        replace(path, path.read_bytes() + frames(numbered([1001])))
        await follower.expect([1001])
        write_ids(path, range(2000, 3100), padding=padding)
        await follower.expect(range(2000, 3100))
        replace(path, frames(numbered([7])))
        await follower.expect([7])


async def test_a_change_in_the_middle_with_the_same_size_and_time_is_seen(tmp_path):
    path = write_ids(tmp_path / "a", [1, 2, 3], padding=0)
    before = path.stat()
    async with following(tmp_path) as follower:
        await follower.expect([1, 2, 3])
        with path.open("r+b") as file:
            file.write(frames(numbered([1, 9, 3], padding=0)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        await follower.expect([1, 9, 3])


async def test_a_copy_written_slowly_over_the_file_is_awaited(tmp_path):
    path = write_ids(tmp_path / "a", range(10))
    async with following(tmp_path) as follower:
        await follower.expect(range(10))
        write_ids(path, [])
        await follower.expect()
        append_ids(path, range(5))
        await follower.expect()
        append_ids(path, range(5, 12))
        await follower.expect([10, 11])


@pytest.mark.parametrize("codec", ["plain", "gzip"])
async def test_renames_and_rotation_are_not_read_twice(tmp_path, codec):
    write_ids(tmp_path / "log", range(10), codec)
    async with following(tmp_path) as follower:
        await follower.expect(range(10))
        for generation in range(1, 4):
            for older in reversed(range(generation)):
                (tmp_path / f"log{older or ''}").rename(tmp_path / f"log{older + 1}")
            write_ids(tmp_path / "log", ids := range(generation * 10, generation * 10 + 10), codec)
            await follower.expect(ids)
        await follower.until(lambda: set(follower.stream.cursor.files) == {"log", "log1", "log2", "log3"})


@pytest.mark.parametrize("way", ["rename", "copytruncate"])
async def test_rotation_that_leaves_an_empty_file(tmp_path, way):
    log = write_ids(tmp_path / "log", range(5))
    async with following(tmp_path) as follower:
        await follower.expect(range(5))
        (shutil.copy if way == "copytruncate" else os.rename)(log, tmp_path / "log.1")
        log.write_bytes(b"")
        await follower.expect()
        await follower.expect()
        append_ids(log, range(5, 8))
        await follower.expect(range(5, 8))


@pytest.mark.parametrize("lanes", [1, 16])
async def test_rapid_rotation_while_the_reader_lags(tmp_path, lanes):
    async with following(tmp_path, max_open_files=lanes, buffer_size=256) as follower:
        for generation in range(12):
            for older in reversed(range(generation)):
                (tmp_path / f"log{older}").rename(tmp_path / f"log{older + 1}")
            write_ids(tmp_path / "log0", range(generation * 40, generation * 40 + 40))
            await follower.polls(generation % 3)
        await follower.expect(*(range(start, start + 40) for start in range(0, 480, 40)))


async def test_a_move_that_is_seen_half_done(tmp_path):
    data = write_ids(tmp_path / "a", range(10)).read_bytes()
    async with following(tmp_path) as follower:
        await follower.expect(range(10))
        (tmp_path / "b").write_bytes(data[: len(data) // 2])
        await follower.expect()
        (tmp_path / "b").write_bytes(data + frames(numbered([10])))
        (tmp_path / "a").unlink()
        await follower.expect([10])


@pytest.mark.parametrize("position", [14, 300])
async def test_damage_to_consumed_records_repeats_nothing(tmp_path, position):
    path = write_ids(tmp_path / "a", range(10))
    async with following(tmp_path) as follower:
        await follower.expect(range(10))
        replace(path, flip(path.read_bytes(), position) + frames(numbered([10])))
        await follower.expect([10])


async def test_a_file_rewritten_in_place_while_it_is_read(tmp_path):
    path = write_ids(tmp_path / "a", range(1000, 4000), padding=0)
    async with following(tmp_path, memory_limit=1 << 15, buffer_size=1024, batch_size=50) as follower:
        got = ids_of([await anext(follower.stream)])
        with path.open("r+b") as file:
            file.write(frames(numbered(range(5000, 8000), padding=0)))
        while 5000 not in got or got[-1] != 7999:
            got += ids_of([await asyncio.wait_for(anext(follower.stream), 30)])
    assert [i for i in got if i >= 5000] == list(range(5000, 8000))


async def test_files_that_end_in_zeros_hold_up_no_others(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(frames(numbered([ord(name)])) + bytes(100))
    async with following(tmp_path, max_open_files=1, tail_timeout=86400) as follower:
        await follower.expect([97], [98])
        write_ids(tmp_path / "c", [1])
        await follower.expect([1])


async def test_an_offset_is_never_applied_to_a_second_file(tmp_path):
    write_ids(tmp_path / "a", range(3))
    with pytest.raises(ValueError, match="one file"):
        async with following(tmp_path, offset=len(frames(numbered([0])))) as follower:
            await follower.expect([1, 2])
            write_ids(tmp_path / "b", range(10, 20))
            await follower.expect([10])


async def test_a_file_renamed_while_a_slow_consumer_holds_it_up(tmp_path):
    write_ids(tmp_path / "a", range(3000))
    async with following(tmp_path, memory_limit=1 << 16, buffer_size=1024, batch_size=50) as follower:
        first = ids_of([await anext(follower.stream)])
        (tmp_path / "a").rename(tmp_path / "b")
        await follower.polls(3)
        await follower.expect(range(len(first), 3000))
        await follower.until(lambda: set(follower.stream.cursor.files) == {"b"})


async def test_files_that_start_alike_are_all_read(tmp_path):
    async with following(tmp_path) as follower:
        for number in range(1, 21):
            replace(tmp_path / str(number), frames(numbered([0, number])))
        got = []
        while len(got) < 40:
            got += ids_of([await asyncio.wait_for(anext(follower.stream), 30)])
        await follower.expect()
    assert sorted(got) == [0] * 20 + list(range(1, 21))


async def test_a_folder_that_vanishes_erases_nothing(tmp_path):
    ids = write_shards(tmp_path / "in", [5, 5], "mixed")
    async with following(tmp_path / "in") as follower:
        await follower.expect(ids[:5], ids[5:])
        (tmp_path / "in").rename(tmp_path / "away")
        await follower.expect()
        assert len(follower.stream.cursor.files) == 2
        append_ids(tmp_path / "away" / "part-0000", [10])
        shutil.copytree(tmp_path / "away", tmp_path / "back")
        (tmp_path / "back").rename(tmp_path / "in")
        await follower.expect([10])


async def test_zeros_where_blocks_have_not_arrived_are_no_damage(tmp_path):
    path, data = tmp_path / "a", frames(numbered(range(6)))
    path.write_bytes(data[:-50] + bytes(50))
    async with following(tmp_path) as follower:
        await follower.expect(range(5))
        with path.open("r+b") as file:
            file.write(data)
        await follower.expect([5])


async def test_a_damaged_file_is_quarantined_once_and_read_on_when_mended(tmp_path):
    data, skips = frames(numbered(range(6))), []
    (tmp_path / "bad").write_bytes(flip(data, len(data) - 6))
    (tmp_path / "misfit").write_bytes(frame(example(id=b"text")))
    write_ids(tmp_path / "good", range(10, 15))
    async with following(tmp_path, on_error="skip_file", on_skip=skips.append) as follower:
        await follower.expect(range(5), range(10, 15))
        await follower.until(lambda: len(skips) == 2)
        append_ids(tmp_path / "misfit", [99])
        await follower.expect()
        assert (len(skips), follower.stream.cursor.files["bad"].state) == (2, "quarantined")
        replace(tmp_path / "bad", data)
        await follower.expect([5])
        await follower.until(lambda: list(follower.stats.quarantined) == [str(tmp_path / "misfit")])


async def test_damage_ends_the_stream_by_default(tmp_path):
    (tmp_path / "bad").write_bytes(flip(frames(numbered(range(2))), 14))
    with pytest.raises(sr.CorruptError):
        async with following(tmp_path) as follower:
            await follower.expect([0])


async def test_shards_go_by_path(tmp_path):
    ids = write_shards(tmp_path, [1] * 30)
    for index in range(3):
        async with following(tmp_path, shard=(index, 3)) as follower:
            await follower.expect(*([i] for i in ids if zlib.crc32(b"part-%04d" % i) % 3 == index))


async def test_records_can_be_followed_up_to_a_limit(tmp_path):
    append_ids(tmp_path / "a", range(2))
    async with sr.read_records(tmp_path, follow=True, poll_interval=0.01, skip=1, limit=3) as records:
        got = [await anext(records)]
        append_ids(tmp_path / "a", range(2, 9))
        got += [record async for record in records]
    assert [record.data for record in got] == numbered(range(1, 4))
