import gzip
import itertools
import random
import struct
import zlib

import pytest

import streamrec as sr
from streamrec import _kernel
from streamrec.records import _search
from streamrec.records._frames import Signal
from streamrec.records._reader import FrameReader
from tests.support.codecs import COMPRESS, COMPRESSED, bgzf_block, in_pieces
from tests.support.frames import flip, frame, frames, masked_crc
from tests.support.reading import MemoryInput, assert_resumes, assert_tiles, pass_over, read_all

PAYLOADS = [b"first", b"", b"abc" * 30, bytes(range(50)), b"x", b"the last one"]
PLAIN = frames(PAYLOADS)
OFFSETS = [len(frames(PAYLOADS[:count])) for count in range(len(PAYLOADS) + 1)]
RANDOM = random.Random(2)
MANY = [b"%d " % number + bytes(RANDOM.choices(b"abcdefgh", k=200)) for number in range(5000)]


def header(length):
    return struct.pack("<Q", length) + masked_crc(struct.pack("<Q", length))


def wreck(data, offset):
    """Damage a header past repair."""
    return data[:offset] + b"\xee" * 12 + data[offset + 12 :]


@pytest.mark.parametrize("codec", COMPRESS)
def test_every_cut_gives_a_prefix_and_an_error_unless_the_rest_is_a_whole_file(codec):
    first = COMPRESS[codec](PLAIN[: OFFSETS[3]])
    data = first + COMPRESS[codec](PLAIN[OFFSETS[3] :])
    whole = OFFSETS if codec == "none" else [0, len(first), len(data)]
    for size in range(len(data) + 1):
        found = read_all(data[:size])
        count = len(found.payloads)
        assert found.payloads == PAYLOADS[:count]
        assert count >= 3 * (size >= len(first))
        assert found.ending == (
            Signal.END if size in whole else (sr.TruncatedError, OFFSETS[count], count)
        ), size
        assert found == read_all(data[:size], chunk=3, seekable=False)
        salvaged = read_all(data[:size], salvage=True)
        assert (salvaged.payloads, len(salvaged.skips)) == (found.payloads, size not in whole)
        assert_tiles(salvaged.ranges, size if codec == "none" else None)


@pytest.mark.parametrize("flush", [zlib.Z_NO_FLUSH, zlib.Z_PARTIAL_FLUSH, zlib.Z_SYNC_FLUSH])
def test_a_cut_gzip_file_gives_every_record_that_zlib_can_reach(flush):
    payloads = [payload[:20] for payload in MANY[:60]]
    deflater = zlib.compressobj(wbits=31)
    data = b"".join(deflater.compress(frame(payload)) + deflater.flush(flush) for payload in payloads)
    data += deflater.flush()
    for size in range(12, len(data)):
        found = read_all(data[:size])
        assert len(found.payloads) == len(zlib.decompressobj(31).decompress(data[:size])) // 36, size
        assert "writer never closed" in str(found.error)


def test_a_cut_in_the_last_bits_of_a_record_agrees_with_zlib():
    data, inflater, inflated, checked = gzip.compress(frames(MANY[:1500])), zlib.decompressobj(31), 0, 0
    ends = list(itertools.accumulate(len(payload) + 16 for payload in MANY[:300]))
    for size in range(1, len(data)):
        inflated += len(output := inflater.decompress(data[size - 1 : size]))
        if output and inflated in ends:
            assert len(read_all(data[:size]).payloads) == ends.index(inflated) + 1
            checked += 1
    assert checked > 50


@pytest.mark.parametrize("codec", ["gzip", "zlib"])
def test_offsets_after_damage_do_not_depend_on_how_a_file_arrives(codec):
    member, rng = COMPRESS[codec](frames(MANY[:100])), random.Random(6)
    for _ in range(40):
        place = rng.randrange(100, len(member) - 60)
        data = member[:place] + rng.randbytes(50) + member[place + 50 :] + member
        assert read_all(data, salvage=True) == read_all(data, salvage=True, chunk=999, size=3000)


@pytest.mark.parametrize("bits", [0x01, 0x80, 0xFF, 0x5A])
def test_every_flip_in_a_plain_file_is_an_error_and_costs_one_record(bits):
    for place in range(len(PLAIN)):
        data = flip(PLAIN, place, bits)
        hit = sum(offset <= place for offset in OFFSETS) - 1
        found = read_all(data)
        assert (found.payloads, found.ending) == (PAYLOADS[:hit], (sr.CorruptError, OFFSETS[hit], hit))
        salvaged = read_all(data, salvage=True)
        assert salvaged.payloads == PAYLOADS[:hit] + PAYLOADS[hit + 1 :]
        assert [(skip.start, skip.end) for skip in salvaged.skips] == [(OFFSETS[hit], OFFSETS[hit + 1])]
        assert salvaged.positions[-1][0] == (len(PLAIN), len(PAYLOADS), True)
        assert salvaged == read_all(data, salvage=True, chunk=5, seekable=False, size=30)


@pytest.mark.parametrize("codec", COMPRESSED)
def test_a_flip_in_compressed_data_is_never_silent_and_salvage_is_repeatable(codec):
    data = COMPRESS[codec](PLAIN) * 2
    for place in range(len(data)):
        damaged = flip(data, place, 0x10)
        found = read_all(damaged)
        assert found.payloads == (PAYLOADS * 2)[: len(found.payloads)]
        assert found.error or found.payloads == PAYLOADS * 2
        salvaged = read_all(damaged, salvage=True)
        assert salvaged.ending is Signal.END and bool(salvaged.skips) == bool(found.error)
        assert set(salvaged.payloads) <= set(PAYLOADS)
        assert_tiles(salvaged.ranges)
        assert salvaged == read_all(damaged, salvage=True, chunk=11, seekable=False, size=40), place
        if place >= len(data) // 2:
            assert found.payloads[: len(PAYLOADS)] == PAYLOADS
        elif place >= 6 and "snappy" not in codec:
            assert salvaged.payloads[-len(PAYLOADS) :] == PAYLOADS, place


@pytest.mark.parametrize(
    ("codec", "place"), [("gzip", -6), ("gzip", -2), ("zlib", -1), ("zstd", -1), ("bz2", -3), ("xz", -9)]
)
@pytest.mark.parametrize("seekable", [True, False])
def test_a_wrong_trailer_comes_after_every_record(codec, place, seekable):
    data = COMPRESS[codec](frames(MANY[:1000]))
    found = read_all(flip(data, len(data) + place), seekable=seekable)
    assert found.payloads == MANY[:1000]
    assert found.ending == (sr.CorruptError, len(frames(MANY[:1000])), 1000)


@pytest.mark.parametrize(("chunk", "seekable"), [(None, True), (50_000, False)])
def test_records_in_the_output_of_a_failing_inflate_call_are_delivered(chunk, seekable):
    deflater = zlib.compressobj(wbits=31)
    data = deflater.compress(frames(MANY)) + deflater.flush(zlib.Z_SYNC_FLUSH) + b"\x07" * 50
    found = read_all(data, chunk=chunk, seekable=seekable)
    assert found.payloads == MANY
    assert isinstance(found.error, sr.CorruptError)


@pytest.mark.parametrize("junk", [b"\0", bytes(100), b"junk" * 5])
@pytest.mark.parametrize("codec", ["gzip", "zlib", "zstd", "bz2"])
def test_junk_after_the_last_member_is_reported(codec, junk):
    found = read_all(COMPRESS[codec](PLAIN) + junk)
    assert found.payloads == PAYLOADS
    assert isinstance(found.error, sr.DataLossError)


@pytest.mark.parametrize("codec", ["gzip", "zlib", "zstd", "bz2", "xz"])
def test_salvage_finds_the_member_appended_to_a_cut_one(codec):
    cut = COMPRESS[codec](frames(MANY[:300]))
    found = read_all(cut[: len(cut) // 2] + COMPRESS[codec](frames(MANY[300:400])), salvage=True)
    assert found.payloads[-100:] == MANY[300:400]
    assert found.skips and set(found.payloads) <= set(MANY)


@pytest.mark.parametrize(
    "data",
    [
        wreck(flip(frames(MANY[:30]), 500), len(frames(MANY[:7])))[:-5],
        flip(flip(in_pieces(bgzf_block, frames(MANY[:30]), 1000), 700, 0xFF), 1801, 0xFF)[:-20],
        flip(gzip.compress(PLAIN), len(gzip.compress(PLAIN)) - 5) + gzip.compress(PLAIN),
        flip(in_pieces(COMPRESS["zstd"], frames(MANY[:30]), 1000), 900),
        (gzip.compress(PLAIN) + flip(gzip.compress(PLAIN), 1)) * 3,
    ],
    ids=range(5),
)
def test_restarting_from_any_position_goes_on_alike(data):
    whole = read_all(data, salvage=True, size=1)
    assert whole.skips and whole.payloads
    for position, done in whole.positions:
        assert_resumes(data, whole, position, done)


def test_pass_over_skips_like_read():
    data = wreck(flip(frames(MANY[:30]), len(frames(MANY[:2])) + 3), len(frames(MANY[:7])))[:-5]
    read = read_all(data, salvage=True)
    reader = FrameReader(MemoryInput(data), "file", salvage=True)
    assert pass_over(reader, records=99) == (read.skips, Signal.END)
    assert (len(read.skips), reader.position) == (3, read.positions[-1][0])


def test_a_search_loses_only_the_damaged_records():
    payloads = [RANDOM.randbytes(400_000) for _ in range(5)]
    data = wreck(wreck(frames(payloads), 0), 800_032) + bytes(5000)
    found = read_all(data, salvage=True)
    assert found.payloads == [payloads[1], payloads[3], payloads[4]]
    assert "zeros" in found.skips[-1].reason and found.skips[-1].error.index is None
    assert_tiles(found.ranges, len(data))


def test_frames_inside_a_payload_surface_only_when_its_header_is_past_repair():
    data = frames([b"before", frames([b"inner 1", b"inner 2"]), b"after"])
    assert read_all(flip(data, 22), salvage=True).payloads == [b"before", b"after"]
    assert read_all(wreck(data, 22), salvage=True).payloads == [b"before", b"inner 1", b"inner 2", b"after"]


def test_a_stray_header_does_not_swallow_good_records():
    data = wreck(frames([b"before", header(100), *PAYLOADS]), 22)
    assert read_all(data, salvage=True).payloads == [b"before", *PAYLOADS]


@pytest.mark.parametrize("seekable", [True, False])
def test_the_search_is_linear_on_overlapping_false_headers(monkeypatch, seekable):
    work, allocate, is_intact = [], _kernel.allocate, _search.payload_is_intact
    monkeypatch.setattr(_kernel, "allocate", lambda size: work.append(size) or allocate(size))
    monkeypatch.setattr(_search, "payload_is_intact", lambda data: work.append(len(data)) or is_intact(data))
    data = b"\xee" * 12 + header(60_001) * 10_000 + PLAIN
    assert read_all(data, salvage=True, seekable=seekable, size=4096).payloads[-1] == PAYLOADS[-1]
    assert sum(work) < 25 * len(data)


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_an_oversize_record_is_refused_or_skipped(codec):
    data = COMPRESS[codec](PLAIN)
    error = read_all(data, max_record_size=89).error
    assert (type(error), error.index, error.limit, error.option) == (sr.LimitError, 2, 89, "max_record_size")
    assert read_all(data, max_record_size=90).payloads == PAYLOADS
    found = read_all(data, max_record_size=89, salvage=True)
    assert found.payloads == PAYLOADS[:2] + PAYLOADS[3:]
    assert str(found.skips[0]).startswith(f"file: bytes {OFFSETS[2]} to {OFFSETS[3]}: a record of 90 bytes")


def test_without_verify_only_headers_are_checked():
    assert read_all(flip(PLAIN, 12), verify=False).payloads == [b"girst", *PAYLOADS[1:]]
    assert isinstance(read_all(flip(PLAIN, 9), verify=False).error, sr.CorruptError)
