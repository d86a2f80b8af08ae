import io
import itertools
import logging

import pytest

import streamrec as sr
from tests.support.frames import digest, flip, frame, frames
from tests.support.kernels import KERNELS, use_kernel
from tests.support.shards import CODECS, TIGHT, numbered, stored, write_ids, write_shards

PAYLOADS = numbered(range(60))
OFFSETS = [0, *itertools.accumulate(len(frame(payload)) for payload in PAYLOADS)]


def payloads(source, **options):
    with sr.read_records(source, **options) as records:
        return [record.data for record in records]


def until_error(source, error_type, **options):
    got = []
    with pytest.raises(error_type) as caught, sr.read_records(source, **options) as records:
        got.extend(record.data for record in records)
    return got, caught.value


@pytest.mark.parametrize("kernel", KERNELS)
def test_corpus(corpus, expected, kernel):
    with use_kernel(kernel):
        for name, facts in expected["records"].items():
            found = payloads(corpus / name)
            assert (len(found), digest(found)) == (facts["count"], facts["payloads"]), name


@pytest.mark.anyio
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("options", [{}, TIGHT])
async def test_records_know_their_place(tmp_path, codec, options):
    path = write_ids(tmp_path / "a", range(60), codec)
    async with sr.read_records(path, **options) as records:
        got = [record async for record in records]
    assert got == [sr.Record(PAYLOADS[i], str(path), OFFSETS[i], OFFSETS[i + 1], i) for i in range(60)]
    stats = records.stats
    assert (stats.records, stats.bytes, stats.files, stats.files_done) == (60, OFFSETS[-1], 1, 1)
    assert stats.stored_bytes_read == stats.stored_bytes == path.stat().st_size


@pytest.mark.parametrize("codec", CODECS)
def test_offset_skip_and_limit(tmp_path, codec):
    path = write_ids(tmp_path / "a", range(60), codec)
    assert payloads(path, offset=OFFSETS[20], skip=5, limit=7) == PAYLOADS[25:32]
    assert payloads(path, offset=OFFSETS[60]) == payloads(path, skip=61) == payloads(path, limit=0) == []
    assert until_error(path, sr.CorruptError, offset=OFFSETS[3] + 1)[1].offset == OFFSETS[3] + 1
    assert until_error(path, sr.TruncatedError, offset=OFFSETS[60] + 1)[0] == []


@pytest.mark.parametrize("ordered", [True, False])
def test_skip_and_limit_count_across_files(tmp_path, ordered):
    write_shards(tmp_path, [10, 0, 25, 1, 24], "mixed")
    for skip in (0, 9, 10, 11, 35, 36, 59, 60):
        assert payloads(tmp_path, skip=skip, limit=20, ordered=ordered, **TIGHT) == PAYLOADS[skip : skip + 20]
        assert sorted(payloads(tmp_path, skip=skip, ordered=ordered)) == sorted(PAYLOADS[skip:])


def test_offset_needs_one_file(tmp_path):
    write_shards(tmp_path, [1, 1])
    with pytest.raises(ValueError, match="one file"):
        payloads(tmp_path, offset=16)


def test_damage_past_the_limit_is_not_met():
    assert payloads(frames(PAYLOADS)[:-1], limit=59) == PAYLOADS[:59]


@pytest.mark.anyio
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_any_chunking_of_an_iterable(codec, size):
    data = CODECS[codec](frames(PAYLOADS))

    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]
            yield b""

    async with sr.read_records(chunks(), skip=3) as records:
        assert [record.data async for record in records] == PAYLOADS[3:]


def test_the_error_names_the_file_among_many(tmp_path):
    write_shards(tmp_path, [3] * 20)
    bad = tmp_path / "part-0011"
    bad.write_bytes(flip(bad.read_bytes(), OFFSETS[34] - OFFSETS[33] + 13))
    got, error = until_error(tmp_path, sr.CorruptError)
    assert got == PAYLOADS[:34]
    assert (error.path, error.index, error.offset) == (str(bad), 1, OFFSETS[34] - OFFSETS[33])


def test_a_failed_stream_keeps_failing():
    with sr.read_records(frames(PAYLOADS[:1]) + b"x") as records:
        next(records)
        for _ in range(2):
            with pytest.raises(sr.TruncatedError):
                next(records)


def test_the_three_policies_for_a_damaged_shard(tmp_path, caplog):
    write_shards(tmp_path, [20, 20, 20])
    bad = tmp_path / "part-0001"
    start = OFFSETS[25] - OFFSETS[20]
    bad.write_bytes(flip(bad.read_bytes(), start + 14))
    assert until_error(tmp_path, sr.CorruptError)[0] == PAYLOADS[:25]

    skips = []
    assert payloads(tmp_path, on_error="skip", on_skip=skips.append) == PAYLOADS[:25] + PAYLOADS[26:]
    assert [(s.path, s.start, s.end) for s in skips] == [(str(bad), start, OFFSETS[26] - OFFSETS[20])]

    stats = sr.Stats()
    with caplog.at_level(logging.WARNING, "streamrec"):
        assert payloads(tmp_path, on_error="skip_file", stats=stats) == PAYLOADS[:25] + PAYLOADS[40:]
    assert (list(stats.quarantined), stats.skips) == ([str(bad)], 1)
    assert f"{bad}: bytes {start} to the end" in caplog.text


def test_max_errors_bounds_the_skips():
    data = frames(PAYLOADS)
    for record in (5, 15, 25):
        data = flip(data, OFFSETS[record] + 13)
    assert len(payloads(data, on_error="skip", max_errors=3)) == 57
    got, error = until_error(data, sr.LimitError, on_error="skip", max_errors=2)
    assert len(got) == 23
    assert (error.option, error.offset, type(error.__cause__)) == ("max_errors", OFFSETS[25], sr.CorruptError)


@pytest.mark.parametrize("codec", CODECS)
def test_max_bytes_counts_inflated_bytes(codec):
    data = CODECS[codec](frames(PAYLOADS))
    assert payloads(data, max_bytes=OFFSETS[60]) == PAYLOADS
    got, error = until_error(data, sr.LimitError, max_bytes=OFFSETS[30] + 1)
    assert (got, error.option, error.offset) == (PAYLOADS[:30], "max_bytes", OFFSETS[30])


@pytest.mark.parametrize(
    "content", [frame(bytes(20 << 20)), frame(b"a") + bytes(20 << 20)], ids=["huge", "junk"]
)
def test_max_bytes_stops_what_never_becomes_a_record(content):
    _, error = until_error(CODECS["zstd"](content), sr.LimitError, max_bytes=1000, on_error="skip")
    assert error.option == "max_bytes"


class FlipsOnce(io.BytesIO):
    """Gives one wrong byte the first time that it is read."""

    def __init__(self, data, position):
        super().__init__(flip(data, position, 0x10))
        self.position = position

    def seek(self, *where):
        if self.position is not None and self.position < self.tell() and where[0] == 0 and self.was_read:
            self.getbuffer()[self.position] ^= 0x10
            self.position = None
        return super().seek(*where)

    was_read = False

    def read(self, *size):
        self.was_read = True
        return super().read(*size)

    def readinto(self, view):
        self.was_read = True
        return super().readinto(view)


@pytest.mark.parametrize("codec", ["plain", "gzip"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_damage_is_read_again_before_it_counts(codec, on_error):
    data, stats = CODECS[codec](frames(PAYLOADS)), sr.Stats()
    assert payloads(FlipsOnce(data, len(data) // 2), on_error=on_error, stats=stats) == PAYLOADS
    assert (stats.transient_faults, stats.skips) == (1, 0)


@pytest.mark.parametrize("ordered", [True, False])
def test_the_cursor_follows_each_record(tmp_path, ordered):
    write_shards(tmp_path, [20, 15, 25], "mixed")
    with sr.read_records(tmp_path, ordered=ordered, **TIGHT) as records:
        trail = [(record.data, stored(records.cursor), records.stats.records) for record in records]
    assert [count for _, _, count in trail] == list(range(1, 61))
    for taken in range(1, 61, 4):
        rest = payloads(tmp_path, resume=trail[taken - 1][1])
        assert sorted(rest) == sorted(data for data, _, _ in trail[taken:])


def test_count_records(tmp_path):
    write_shards(tmp_path, [20, 0, 15, 25], "mixed")
    assert sr.count_records(tmp_path) == 60
    assert sr.count_records(tmp_path, skip=7, limit=50) == 50
    sr.write_index(tmp_path / "part-0000")
    stats = sr.Stats()
    assert sr.count_records(tmp_path, stats=stats) == 60
    assert stats.bytes == OFFSETS[60] - OFFSETS[20]
    assert sr.count_records(tmp_path, skip=18) == 42
    with pytest.raises(sr.TruncatedError):
        sr.count_records(frames(PAYLOADS)[:-1])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"skip": -1}, ValueError, "skip must be at least 0"),
        ({"limit": 1.5}, TypeError, "limit must be an integer"),
        ({"shard": (2, 2)}, ValueError, "below the count"),
        ({"shard": 1}, TypeError, "index, count"),
        ({"on_error": "ignore"}, ValueError, "'skip_file'"),
        ({"compression": "rar"}, ValueError, "rar"),
        ({"resume": "{}"}, TypeError, "Cursor.from_json"),
        ({"poll_interval": 0}, ValueError, "positive"),
        ({"batch_size": 3}, TypeError, "batch_size"),
    ],
)
def test_a_wrong_call_fails_at_once(options, error, words):
    with pytest.raises(error, match=words):
        sr.read_records(b"", **options)
