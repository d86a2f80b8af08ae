"""Reading one plain file on several workers gives what reading it from end to end gives."""

import gzip
import itertools
import os
import random
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec import _kernel
from streamrec._options import Options
from streamrec.engine._cut import Pace
from streamrec.engine._scheduler import Scheduler
from streamrec.records._reader import FrameReader
from tests.support.frames import flip, frames

NUMBER = {"n": sr.Fixed("int64")}


@pytest.fixture
def loaded(monkeypatch):
    """The number of records that each of the kernel's loads has given."""
    loaded, read_ranges = [], _kernel.read_ranges

    def watched(*arguments, **options):
        result = read_ranges(*arguments, **options)
        loaded.append(len(result[1]))
        return result

    monkeypatch.setattr(_kernel, "read_ranges", watched)
    return loaded


def outcome(source, **options):
    skips, records = [], []
    try:
        with sr.read_records(
            source, on_skip=lambda skip: skips.append((skip.start, skip.end)), **options
        ) as stream:
            records.extend((record.data, record.offset, record.index) for record in stream)
    except sr.Error as error:
        return records, (type(error), error.offset, error.index)
    return records, skips


def batch_outcome(source, decoder=None, **options):
    seen = []
    try:
        with sr.read_batches(source, decoder or sr.Payloads(), provenance=True, **options) as stream:
            for batch in stream:
                columns = {name: batch[name].tolist() for name in batch if name != "_path"}
                seen.append((columns, batch.seed, batch.cursor.records))
    except sr.Error as error:
        return seen, (type(error), error.offset, error.index)
    return seen, (stream.stats.records, stream.stats.bytes)


def awkward_file(chance, seed):
    def payload():
        kind = chance.random()
        if kind < seed % 3 * 0.2:
            return frames(chance.randbytes(chance.randrange(20)) for _ in range(5))
        return chance.randbytes(chance.randrange(5000 if kind > 0.99 else 200))

    data = frames(payload() for _ in range(600))
    for _ in range(seed % 4):
        data = flip(data, chance.randrange(len(data)))
    return data[: len(data) - seed % 5]


def tuning(chance):
    return {"buffer_size": 2048, "memory_limit": chance.choice([1, 1 << 20]), "workers": chance.randint(1, 4)}


@pytest.mark.parametrize("seed", range(30))
def test_nested_frames_large_records_and_damage(tmp_path, seed):
    chance = random.Random(seed)
    data = awkward_file(chance, seed)
    (tmp_path / "a").write_bytes(data)
    options = {
        "on_error": chance.choice(["raise", "skip"]),
        "max_record_size": chance.choice([199, 3000, 9000]),
    }
    assert outcome(tmp_path / "a", **options, **tuning(chance)) == outcome(data, **options)


@pytest.mark.parametrize("seed", range(40))
def test_batches_are_the_same_when_the_decoding_jobs_read(tmp_path, seed):
    chance = random.Random(seed)
    contents = [awkward_file(chance, 0), awkward_file(chance, 20), awkward_file(chance, seed)]
    write_all(tmp_path, contents)
    options = {
        "batch_size": chance.choice([1, 7, 100, 1000]),
        "drop_remainder": chance.random() < 0.3,
        "skip": chance.choice([0, 0, 650]),
    }
    assert batch_outcome(tmp_path, **options, **tuning(chance)) == batch_outcome(contents, **options)


def write_all(folder, contents):
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)


def numbered(first, count):
    return frames(sr.encode_examples({"n": np.arange(first, first + count)}))


def numbers(source, **options):
    with sr.read_batches(source, NUMBER, batch_size=150, buffer_size=2048, **options) as stream:
        return [(batch["n"].tolist(), batch.cursor) for batch in stream]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("shards", [1, 2])
def test_every_cursor_resumes_and_shards_are_whole(tmp_path, ordered, shards):
    write_all(tmp_path, [numbered(first, 700) for first in (0, 700, 1400)])
    everything = []
    for index in range(shards):
        options = {"ordered": ordered, "shard": (index, shards)}
        batches = numbers(tmp_path, **options)
        for done, (_, cursor) in enumerate(batches, 1):
            rest = [n for values, _ in numbers(tmp_path, resume=cursor, **options) for n in values]
            assert sorted(rest) == sorted(n for values, _ in batches[done:] for n in values)
        everything += [n for values, _ in batches for n in values]
    assert (everything if ordered else sorted(everything)) == list(range(2100))


def test_a_record_that_does_not_fit_comes_after_all_before_it(tmp_path):
    data = numbered(0, 1000) + frames(sr.encode_examples({"n": [b"text"]})) + numbered(0, 1000)
    write_all(tmp_path, [data])
    seen, (kind, offset, index) = batch_outcome(tmp_path, NUMBER, batch_size=64, buffer_size=2048)
    assert [n for columns, _, _ in seen for n in columns["n"]] == list(range(1000))
    assert (kind, offset, index) == (sr.DecodeError, len(numbered(0, 1000)), 1000)


def test_a_file_rewritten_in_mid_read_is_not_mixed(tmp_path):
    write_all(tmp_path, [numbered(20_000, 5000)])
    seen = []
    stream = sr.read_batches(tmp_path, NUMBER, batch_size=50, buffer_size=2048, workers=2)
    with pytest.raises(OSError, match="replaced"), stream:
        for batch in stream:
            seen += batch["n"].tolist()
            if len(seen) == 1000:
                with (tmp_path / "0").open("r+b") as file:
                    file.write(numbered(40_000, 5000))
    assert seen == list(range(20_000, 20_000 + len(seen)))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("kept", [0, 4000])
def test_a_file_cut_between_frames_in_mid_read_does_not_look_whole(tmp_path, kept, on_error):
    write_all(tmp_path, [numbered(20_000, 5000)])
    seen = []
    options = {"batch_size": 50, "buffer_size": 2048, "memory_limit": 1 << 15, "on_error": on_error}
    with pytest.raises(OSError, match="replaced"), sr.read_batches(tmp_path, NUMBER, **options) as stream:
        for batch in stream:
            seen += batch["n"].tolist()
            if len(seen) == 1000:
                os.truncate(tmp_path / "0", kept * len(numbered(20_000, 1)))
    assert seen == list(range(20_000, 20_000 + len(seen)))


def test_a_gzip_file_cut_between_members_in_mid_read_does_not_look_whole(tmp_path):
    member = gzip.compress(frames([random.Random(0).randbytes(10_000)]))
    write_all(tmp_path, [member * 300])
    stream = sr.read_records(tmp_path, buffer_size=1 << 14, memory_limit=1 << 16)
    with pytest.raises(OSError, match="replaced"), stream:
        next(stream)
        os.truncate(tmp_path / "0", 200 * len(member))
        list(stream)


def test_records_that_shrink_do_not_swell_a_job(tmp_path):
    """A load that was sized for a few large records must not be decoded whole when it holds thousands."""
    write_all(tmp_path, [frames([*sr.encode_examples({"pad": [bytes(4000)] * 100}), *[b""] * 10_000])])
    decoded, taken, most_ahead = [], 0, 0

    class Counting(sr.Payloads):
        def _decode(self, payloads):
            decoded.append(len(payloads))
            return {"wide": np.empty((len(payloads), 1000))}

    with sr.read_batches(tmp_path, Counting(), batch_size=10, buffer_size=1 << 16, workers=2) as stream:
        for batch in stream:
            taken += batch.num_rows
            most_ahead = max(most_ahead, 10 * len(decoded) - taken)
    assert taken == 10_100 and most_ahead < 500


def test_large_batches_keep_to_the_limit_with_many_workers(tmp_path, monkeypatch):
    """Neither the first jobs, of unknown size, nor loads that wait for a slow one may pile up."""
    write_all(tmp_path, [numbered(20_000, 6000)])
    decoded, taken, most_ahead = [], 0, 0
    read_ranges, loads, overtaken = _kernel.read_ranges, itertools.count(), threading.Event()

    def uneven(*arguments, **options):
        number = next(loads)
        if number == 20:
            overtaken.wait(0.2)
        elif number == 29:
            overtaken.set()
        return read_ranges(*arguments, **options)

    class Wide(sr.Payloads):
        def _decode(self, payloads):
            decoded.append(len(payloads))
            return {"wide": np.empty((len(payloads), 10_000), np.uint8)}

    monkeypatch.setattr(_kernel, "read_ranges", uneven)
    options = {"batch_size": 100, "buffer_size": 8192, "workers": 8, "memory_limit": 7_000_000}
    with sr.read_batches(tmp_path, Wide(), **options) as stream:
        for batch in stream:
            taken += batch.num_rows
            most_ahead = max(most_ahead, 100 * len(decoded) - taken)
    assert taken == 6000 and most_ahead <= 700


def test_records_too_long_to_be_searched_for_are_loaded_once(tmp_path, monkeypatch, loaded):
    write_all(tmp_path, [frames([bytes([n]) * (1 << 24) for n in (1, 2, 3)])])
    monkeypatch.setattr(FrameReader, "read", None)
    with sr.read_batches(tmp_path, sr.Payloads(), batch_size=1, workers=2) as stream:
        assert [batch["payload"][0][-1] for batch in stream] == [1, 2, 3]
    assert sum(loaded) == 3


def test_a_slow_load_leaves_the_other_worker_two_more(tmp_path, monkeypatch):
    write_all(tmp_path, [numbered(0, 20_000)])
    read_ranges, overtaken = _kernel.read_ranges, threading.Event()

    def uneven(ranges, **options):
        number = ranges[0][1] // (8192 * 15 // 16 + 1)
        if number == 20:
            assert overtaken.wait(30)
        elif number == 22:
            overtaken.set()
        return read_ranges(ranges, **options)

    monkeypatch.setattr(_kernel, "read_ranges", uneven)
    with sr.read_batches(tmp_path, NUMBER, batch_size=20_000, buffer_size=8192, workers=2) as stream:
        assert [batch.num_rows for batch in stream] == [20_000]
    assert overtaken.is_set()


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("read", [sr.read_records, sr.read_batches])
def test_a_limit_at_the_end_of_a_file_stops_short_of_it_however_the_file_is_loaded(tmp_path, pack, read):
    write_all(tmp_path, [pack(numbered(0, 3000)), pack(numbered(3000, 10))])
    ends = set()
    for workers, buffer_size in itertools.product([1, 2, 8], [2048, 1 << 14, None]):
        with read(tmp_path, limit=3000, workers=workers, buffer_size=buffer_size) as stream:
            list(stream)
        ends.add((stream.stats.files_done, stream.cursor.to_json()))
    ((files_done, cursor),) = ends
    assert files_done == 0
    rest = numbers(tmp_path, resume=sr.Cursor.from_json(cursor))
    assert [n for values, _ in rest for n in values] == list(range(3000, 3010))


def test_a_file_ends_once_if_the_limit_goes_past_its_rejected_last_record(tmp_path):
    write_all(tmp_path, [numbered(0, 9) + frames([b"junk"]), numbered(9, 5)])
    with sr.read_batches(tmp_path, NUMBER, limit=10, on_error="skip") as stream:
        assert [n for batch in stream for n in batch["n"].tolist()] == list(range(10))
    assert (stream.stats.files_done, stream.stats.skips) == (1, 1)


def test_quick_decoding_stays_one_batch_ahead(tmp_path, monkeypatch):
    write_all(tmp_path, [frames([bytes(10_000)] * 500)])
    monkeypatch.setattr("streamrec.engine._cut._QUICK_BYTES_A_SECOND", 0)
    decoded, ahead = [], []

    class Counting(sr.Payloads):
        def _decode(self, payloads):
            decoded.append(len(payloads))
            return super()._decode(payloads)

    with sr.read_batches(tmp_path, Counting(), batch_size=10, buffer_size=1 << 15, workers=4) as stream:
        for taken, _ in enumerate(stream, 1):
            time.sleep(0.002)
            ahead.append(len(decoded) - taken)
    assert len(ahead) == 50 and max(ahead[5:]) == 1


def test_a_transform_keeps_its_lead_behind_quick_decoding(tmp_path, monkeypatch):
    write_all(tmp_path, [frames([bytes(10_000)] * 500)])
    monkeypatch.setattr("streamrec.engine._cut._QUICK_BYTES_A_SECOND", 0)
    transformed = threading.Semaphore(0)

    def transform(batch):
        transformed.release()
        return batch

    options = {"batch_size": 10, "buffer_size": 1 << 15, "workers": 2, "transform": transform}
    with sr.read_batches(tmp_path, sr.Payloads(), **options) as stream:
        for lead in [4, *[1] * 30]:
            next(stream)
            assert all(transformed.acquire(timeout=30) for _ in range(lead))


@pytest.mark.parametrize("workers", [2, 96])
def test_the_next_gzip_file_inflates_while_the_first_is_read(tmp_path, monkeypatch, workers):
    contents = frames([bytes(1000)] * 8000)
    write_all(tmp_path, [gzip.compress(contents, 0)] * 2)
    second, read, overtaken = str(sorted(tmp_path.iterdir())[1]), FrameReader.read, threading.Event()

    def watched(reader, size):
        if reader.path == second and reader.position.offset > 1 << 19:
            overtaken.set()
        return read(reader, size)

    monkeypatch.setattr(FrameReader, "read", watched)
    options = {"batch_size": 10, "workers": workers, "memory_limit": 4 << 20, "buffer_size": 1 << 16}
    with sr.read_batches(tmp_path, sr.Payloads(), max_open_files=2, **options) as stream:
        assert overtaken.wait(30)
        assert sum(batch.num_rows for batch in stream) == 16_000


def test_tasks_are_no_smaller_on_a_machine_with_many_cores():
    def batches_a_task(workers):
        options = Options(workers=workers)
        pace = Pace(Scheduler(options, sr.Stats(), runs_user_code=False), options, runs_user_code=False)
        pace.learn(rows=1000, nbytes=100_000, decoded=100_000, seconds=1e-5)
        return pace.batches_a_task(100, 100_000, 10_000_000)

    assert batches_a_task(96) == batches_a_task(2) == 64


def test_a_job_that_fails_ends_the_stream_at_a_cursor_that_resumes(tmp_path, monkeypatch):
    write_all(tmp_path, [numbered(0, 3000)])
    read_ranges, calls, seen = _kernel.read_ranges, itertools.count(), []

    def failing(*arguments, **options):
        if next(calls) == 5:
            raise MemoryError
        return read_ranges(*arguments, **options)

    monkeypatch.setattr(_kernel, "read_ranges", failing)
    stream = sr.read_batches(tmp_path, NUMBER, batch_size=50, buffer_size=2048, workers=3)
    with pytest.raises(MemoryError), stream:
        for batch in stream:
            seen += batch["n"].tolist()
    seen += [n for values, _ in numbers(tmp_path, resume=stream.cursor) for n in values]
    assert seen == list(range(3000))


SETTINGS = {
    "default": {},
    "transform": {"transform": lambda batch: batch},
    "skip": {"on_error": "skip"},
    "skip_file": {"on_error": "skip_file"},
    "limit": {"limit": 5000},
    "max_bytes": {"max_bytes": 1 << 30},
    "shuffle": {"shuffle": True, "seed": 1},
    "follow": {"follow": True, "limit": 5000},
    "unordered": {"ordered": False},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("place", ["disk", "memory"])
def test_the_kernel_loads_local_files_in_every_setting(tmp_path, loaded, setting, place):
    if place == "memory" and not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs a tmpfs at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if place == "memory" else tmp_path) as folder:
        Path(folder, "a").write_bytes(numbered(0, 5000))
        seen = [n for values, _ in numbers(folder, **SETTINGS[setting]) for n in values]
    assert sorted(seen) == list(range(5000)) and sum(loaded) >= 4900


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 1}])
def test_a_read_resumes_behind_the_first_record_after_a_damaged_member(tmp_path, options):
    damaged = gzip.compress(numbered(0, 3))
    write_all(tmp_path, [flip(damaged, len(damaged) - 6) + gzip.compress(numbered(3, 3))])
    options = {"on_error": "skip", "batch_size": 1, **options}
    with sr.read_batches(tmp_path, NUMBER, **options) as stream:
        cursors = [batch.cursor for batch in stream]
    assert len(cursors) == 6
    for done, cursor in enumerate(cursors, 1):
        with sr.read_batches(tmp_path, NUMBER, resume=cursor, **options) as stream:
            assert [batch["n"].item() for batch in stream] == list(range(done, 6))
        assert stream.stats.skips == (done <= 3)


@pytest.fixture(scope="module")
def sparsely_damaged(tmp_path_factory):
    """A file with a flipped bit now and then, in any part of a frame, and the records that it still has."""
    chance = random.Random(0)
    payloads = [chance.randbytes(chance.choice([0, 20, 3000, 90_000])) for _ in range(900)]
    pieces = [frames([payload]) for payload in payloads]
    bad = [*range(70, 900, 70), 141, 899]
    for number in bad:
        pieces[number] = flip(pieces[number], chance.choice([3, 12, 12, len(pieces[number]) - 1]))
    path = tmp_path_factory.mktemp("damaged") / "a"
    path.write_bytes(b"".join(pieces))
    return path, [payload for number, payload in enumerate(payloads) if number not in bad]


@pytest.mark.parametrize("buffer_size", [100_000, 1 << 20, 4 << 20])
def test_rare_damage_in_a_large_file_costs_only_its_own_records(sparsely_damaged, buffer_size):
    path, good = sparsely_damaged
    records, skips = outcome(path, on_error="skip", buffer_size=buffer_size, workers=3)
    assert ([data for data, _, _ in records], len(skips)) == (good, 14)
    assert (records, skips) == outcome(path.read_bytes(), on_error="skip")


def test_every_cursor_resumes_among_rare_damage(sparsely_damaged):
    path, good = sparsely_damaged

    def read(**options):
        with sr.read_batches(path, sr.Payloads(), batch_size=69, on_error="skip", **options) as stream:
            return [(batch["payload"].tolist(), batch.cursor) for batch in stream]

    for done, (_, cursor) in enumerate(read(), 1):
        assert [payload for payloads, _ in read(resume=cursor) for payload in payloads] == good[69 * done :]


def test_damage_drops_only_its_own_surroundings_from_the_page_cache(tmp_path, monkeypatch):
    data = frames([bytes(1 << 16)] * 320)
    (tmp_path / "a").write_bytes(flip(data, 10 << 20))
    dropped = []
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, start, size, advice: dropped.append((start, size)))
    _, (error_type, offset, _) = outcome(tmp_path / "a", buffer_size=1 << 20)
    [(start, size)] = dropped
    assert error_type is sr.CorruptError
    assert start <= offset < 10 << 20 < start + size <= start + (6 << 20)


def test_a_file_that_is_rewritten_while_its_damage_is_confirmed_is_not_spliced(tmp_path, monkeypatch):
    old, new = (
        flip(frames([bytes(8000)] * 10 + [bytes([fill]) * 8000] * 490), 400 * 8016 + 100) for fill in (1, 2)
    )
    (path := tmp_path / "a").write_bytes(old)

    def rewrite(fd, span):
        with path.open("r+b") as file:
            file.write(new)
        os.utime(path, (0, path.stat().st_mtime + 1))
        return True

    monkeypatch.setattr("streamrec.engine._local.agrees_with_disk", rewrite)
    with pytest.raises(OSError, match="was replaced"):
        outcome(path, on_error="skip")
