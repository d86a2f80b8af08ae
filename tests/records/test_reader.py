import gzip
import io
import lzma
import random
import struct
import zlib

import pytest
import zstandard

import streamrec as sr
from streamrec import _kernel
from streamrec.records._frames import Frames, Position, Signal
from streamrec.records._reader import FrameReader
from tests.support.codecs import COMPRESS, bgzf_block, hadoop_block, in_pieces
from tests.support.frames import digest, frame, frames, masked_crc
from tests.support.reading import LendingInput, MemoryInput, drain, pass_over, read_all

RANDOM = random.Random(1)
PAYLOADS = [RANDOM.randbytes(RANDOM.randrange(40)) * RANDOM.randrange(4) for _ in range(40)]
PLAIN = frames(PAYLOADS)
OFFSETS = [len(frames(PAYLOADS[:count])) for count in range(len(PAYLOADS) + 1)]


@pytest.fixture
def allocations(monkeypatch):
    sizes, allocate = [], _kernel.allocate
    monkeypatch.setattr(_kernel, "allocate", lambda size: sizes.append(size) or allocate(size))
    return sizes


@pytest.mark.parametrize("codec", COMPRESS)
@pytest.mark.parametrize(("chunk", "size"), [(None, 1 << 20), (1, 1 << 20), (7, 100), (None, 1)])
@pytest.mark.parametrize("member_size", [len(PLAIN), 301])
def test_every_codec_reads_alike_for_any_chunking(codec, chunk, size, member_size):
    source = MemoryInput(in_pieces(COMPRESS[codec], PLAIN, member_size), chunk, seekable=not chunk)
    reader = FrameReader(source, "file")
    found = drain(reader, size)
    assert (found.payloads, found.ending, reader.codec) == (PAYLOADS, Signal.END, codec)
    assert [start for start, _, _ in found.ranges] == OFFSETS[:-1]
    assert reader.position == (len(PLAIN), len(PAYLOADS), True)


@pytest.mark.parametrize("codec", COMPRESS)
@pytest.mark.parametrize(("piece", "size"), [(1, 100), (13, 1 << 20), (300, 100), (300, 700), (5000, 1)])
def test_borrowed_pieces_read_like_copied_ones_also_around_damage(codec, piece, size):
    whole, choices = in_pieces(COMPRESS[codec], PLAIN * 3, 900), random.Random(piece)
    for spot in [len(whole), *choices.sample(range(len(whole)), 4)]:
        for data in whole[:spot], whole[:spot] + b"\xff\0" + whole[spot + 2 :]:
            found = drain(FrameReader(LendingInput(data, piece), "file", salvage=True), size)
            assert found == read_all(data, salvage=True)


def test_only_the_frames_across_two_pieces_are_copied():
    payloads = [RANDOM.randbytes(1000) for _ in range(2000)]
    source = LendingInput(frames(payloads), 50_000)
    found = drain(FrameReader(source, "file"), 50_000)
    assert found.payloads == payloads and source.lent > 0.9 * source.size


def test_a_large_record_behind_borrowed_ones_is_announced_before_it_gets_memory(allocations):
    reader = FrameReader(LendingInput(frames([bytes(100)] * 400 + [bytes(90_000)]), 3000), "file")
    while reader.read(5000) not in (Signal.AGAIN, Signal.END):
        pass
    assert reader.pending_size > 90_000 > max(allocations)


@pytest.mark.parametrize("codec", COMPRESS)
def test_large_and_highly_compressible_records(codec):
    payloads = [b"a", bytes(3_000_000), RANDOM.randbytes(300_000), b"", bytes(70_000)]
    assert read_all(COMPRESS[codec](frames(payloads)), size=50_000).payloads == payloads


@pytest.mark.parametrize("codec", ["gzip", "zlib", "zstd", "bz2", "xz"])
def test_empty_members_anywhere(codec):
    empty, full = COMPRESS[codec](b""), COMPRESS[codec](PLAIN)
    assert read_all(empty + full + empty * 3 + full + empty).payloads == PAYLOADS * 2
    for growing in (False, True):
        found = read_all(empty, growing=growing)
        assert (found.payloads, found.ending) == ([], Signal.END)


def gzip_with_every_header_field():
    body = gzip.compress(PLAIN)[10:]
    header = b"\x1f\x8b\x08\x1e\1\2\3\4\0\3" + b"\3\0abc" + b"name\0" + b"comment\0"
    return header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + body


def streamed_zstd():
    file = io.BytesIO()
    with zstandard.ZstdCompressor().stream_writer(file, closefd=False) as writer:
        for payload in PAYLOADS:
            writer.write(frame(payload))
            writer.flush()
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        in_pieces(bgzf_block, PLAIN, 500) + bgzf_block(b""),
        gzip_with_every_header_field(),
        zlib.compress(PLAIN, 0),
        zlib.compress(PLAIN, 9, wbits=9),
        streamed_zstd(),
        b"\x50\x2a\x4d\x18\3\0\0\0abc" + COMPRESS["zstd"](PLAIN) + b"\x5e\x2a\x4d\x18\0\0\0\0",
        lzma.compress(PLAIN) + bytes(8),
        lzma.compress(PLAIN, lzma.FORMAT_ALONE),
        hadoop_block(PLAIN) + bytes(4),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("chunk", [None, 1])
def test_variants_that_other_tools_write(data, chunk):
    found = read_all(data, chunk=chunk)
    assert (found.payloads, found.ending) == (PAYLOADS, Signal.END)


def test_an_empty_hadoop_shard_is_told_from_a_cut_header_by_its_name():
    assert read_all(bytes(4), path="part-0.tfrecord.snappy").ending is Signal.END
    assert read_all(bytes(4), compression="hadoop-snappy").ending is Signal.END
    assert isinstance(read_all(bytes(4)).error, sr.TruncatedError)


@pytest.mark.parametrize("length", [35615, 559903, 376, 40056])
def test_a_first_length_that_equals_a_magic_number_is_still_plain(length):
    assert read_all(frame(bytes(length))).payloads == [bytes(length)]


def test_the_size_hint_is_not_the_end():
    source = MemoryInput(PLAIN * 50)
    source.size = 100
    assert drain(FrameReader(source, "file")).payloads == PAYLOADS * 50


@pytest.mark.parametrize("actual", COMPRESS)
@pytest.mark.parametrize("forced", ["", "GZIP", "ZLIB", "zstd", "SNAPPY"])
def test_a_forced_codec_fits_or_names_the_right_one(actual, forced):
    found = read_all(COMPRESS[actual](PLAIN), compression=forced)
    if (forced.lower() or "none") == actual:
        assert found.payloads == PAYLOADS
    else:
        assert isinstance(found.error, sr.CorruptError)
        assert f"Use {actual!r}" in str(found.error)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"PAR1" + bytes(40), "Parquet"),
        (b'{"label": 1, "text": "hello"}\n', "JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"x^2,y\n" + b"1,2\n" * 900, "text"),
        (b"hello", "text"),
        (b"0 100\r\n100 50\r\n", "text index"),
        (gzip.compress(b"a,b,c\n" * 50), "content of this gzip file appears to be text"),
        (gzip.compress(gzip.compress(PLAIN)), "appears to be gzip"),
        (RANDOM.randbytes(100), "not a TFRecord"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("chunk", [None, 1])
def test_other_files_are_told_what_they_are(data, name, chunk):
    error = read_all(data, chunk=chunk).error
    assert isinstance(error, sr.DataLossError)
    assert name in str(error) and "TFRecord" in str(error)


@pytest.mark.parametrize("seekable", [True, False])
@pytest.mark.parametrize(("length", "error"), [(1 << 60, sr.LimitError), (1 << 29, sr.TruncatedError)])
def test_a_claimed_length_allocates_nothing(allocations, seekable, length, error):
    claim = struct.pack("<Q", length)
    found = read_all(frame(b"ok") + claim + masked_crc(claim) + bytes(50_000), seekable=seekable)
    assert (found.payloads, found.ending) == ([b"ok"], (error, 18, 1))
    assert max(allocations) < 200_000


def test_small_inputs_allocate_little(allocations):
    read_all(frame(bytes(84)))
    assert allocations == [101]
    allocations.clear()
    read_all(PLAIN, chunk=10, seekable=False)
    assert sum(allocations) <= 16 << 10


def test_a_large_record_is_announced_and_gets_one_buffer(allocations):
    reader = FrameReader(MemoryInput(frames([bytes(500_000)] * 3)), "file")
    assert reader.read(4096) is Signal.AGAIN
    assert (reader.pending_size, allocations) == (500_016, [4096])
    assert len(drain(reader, 4096).payloads) == 3
    assert [size // 1000 for size in allocations] == [4, 500, 500, 500]


@pytest.mark.parametrize("codec", ["gzip", "zstd", "bz2", "xz"])
def test_a_bomb_is_inflated_in_bounded_steps(codec):
    reader = FrameReader(MemoryInput(COMPRESS[codec](frame(bytes(1000)) * 10_000)), "file")
    assert isinstance(reader.read(100_000), Frames)
    assert reader.consumed <= 100_012


@pytest.mark.parametrize("codec", COMPRESS)
@pytest.mark.parametrize("seekable", [True, False])
def test_start_and_pass_over_reach_every_record(codec, seekable):
    data = in_pieces(COMPRESS[codec], PLAIN, 700)
    for number in range(0, len(PAYLOADS) + 1, 4):
        there = Position(OFFSETS[number], number)
        assert read_all(data, seekable=seekable, start=there).payloads == PAYLOADS[number:]
        for target in ({"records": number}, {"offset": there.offset}, {"offset": there.offset - 15}):
            reader = FrameReader(MemoryInput(data, 99, seekable=seekable), "file")
            assert pass_over(reader, **target) == ([], Signal.REACHED)
            assert reader.position == there
            assert drain(reader).payloads == PAYLOADS[number:]
    beyond = read_all(data, seekable=seekable, start=Position(len(PLAIN) + 1, 0, False))
    assert isinstance(beyond.error, sr.TruncatedError)


def test_a_start_inside_a_record_says_so():
    assert "start of a frame" in str(read_all(PLAIN, start=Position(5, 0, False)).error)


def test_plain_files_are_sought_not_read():
    data = frames([bytes(2_000_000)] * 10)
    source = MemoryInput(data)
    reader = FrameReader(source, "file")
    assert pass_over(reader, records=11) == ([], Signal.END)
    assert reader.position.records == 10 and source.bytes_read < len(data) // 10
    source = MemoryInput(data)
    assert len(drain(FrameReader(source, "file", start=Position(9 * 2_000_016, 9))).payloads) == 1
    assert source.bytes_read < 2_010_000
    with pytest.raises(sr.TruncatedError, match="record 9 at offset 18000144"):
        pass_over(FrameReader(MemoryInput(data[:-1]), "file"), records=11)


@pytest.mark.parametrize("codec", COMPRESS)
def test_a_growing_file_is_read_as_it_comes(codec):
    first = COMPRESS[codec](PLAIN[: OFFSETS[5]])
    data = first + COMPRESS[codec](PLAIN[OFFSETS[5] : OFFSETS[9]])
    reader = FrameReader(MemoryInput(b""), "file", growing=True)
    payloads, clean_ends = [], []
    for size in range(len(data) + 1):
        position, reader.input = reader.input.position, MemoryInput(data[:size])
        reader.input.seek(position)
        found = drain(reader)
        payloads += found.payloads
        assert found.error is None
        clean_ends += [size] * (found.ending is Signal.END)
    assert payloads == PAYLOADS[:9]
    assert clean_ends == (OFFSETS[:10] if codec == "none" else [0, len(first), len(data)])


def test_the_corpus(corpus, expected):
    assert expected["records"]
    for name, facts in expected["records"].items():
        found = read_all((corpus / name).read_bytes(), size=100_000)
        assert (len(found.payloads), digest(found.payloads)) == (facts["count"], facts["payloads"]), name


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB", "SNAPPY"])
def test_what_tensorflow_writes(tf, tmp_path, compression):
    payloads = [*PAYLOADS, RANDOM.randbytes(300_000), *PAYLOADS]
    path = tmp_path / "file"
    tf.data.experimental.TFRecordWriter(str(path), compression).write(
        tf.data.Dataset.from_tensor_slices(payloads)
    )
    for name in ("auto", compression):
        found = read_all(path.read_bytes(), compression=name)
        assert (found.payloads, found.ending) == (payloads, Signal.END)
