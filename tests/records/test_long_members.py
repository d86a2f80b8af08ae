"""No whole record is lost before a cut or damage, however far into a gzip or zlib member that lies."""

import random
import struct
import zlib

import pytest

import streamrec as sr
from streamrec.records._members import _JOINED_FEED
from streamrec.records._window import Window
from tests.support.frames import frames


def count_until(error, source):
    count = 0
    with pytest.raises(error), sr.read_records(source) as records:
        for _ in records:
            count += 1
    return count


async def piped(data):
    for start in range(0, len(data), 65536):
        yield data[start : start + 65536]


def long_member(first, window_bits):
    """A member, and cuts of it at which zlib has given exactly some number of whole records."""
    rng = random.Random(0)
    tail = [bytes(rng.choices(b"ab", k=40)) for _ in range(400)]
    deflater = zlib.compressobj(1, wbits=window_bits)
    head = deflater.compress(frames([first])) + deflater.flush(zlib.Z_FULL_FLUSH)
    # Literals alone, with short codes: isal takes several of those in one step.
    literals = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
    body = literals.compress(frames(tail)) + literals.flush(zlib.Z_SYNC_FLUSH)
    inflater, size, cuts = zlib.decompressobj(-15), 0, {}
    for place in range(len(body)):
        size += len(inflater.decompress(body[place : place + 1]))
        if size and size % 56 == 0:
            cuts[len(head) + place + 1] = 1 + size // 56
    return head + body, cuts


def cuts_that_isal_misses(data, cuts, window_bits):
    from isal import isal_zlib

    found = []
    for cut in cuts:
        given = (
            len(module.decompressobj(window_bits).decompress(data[:cut])) for module in (isal_zlib, zlib)
        )
        if len(set(given)) > 1:
            found.append(cut)
        if len(found) == 2:
            return found
    raise AssertionError("no cut shows the difference that these tests are about")


@pytest.mark.parametrize("window_bits", [31, 15], ids=["gzip", "zlib"])
def test_a_cut_in_a_pipe(window_bits):
    data, cuts = long_member(random.Random(1).randbytes(3 << 20), window_bits)
    for cut in cuts_that_isal_misses(data, cuts, window_bits):
        assert count_until(sr.TruncatedError, piped(data[:cut])) == cuts[cut]


def test_a_cut_far_into_a_file(tmp_path):
    short, short_cuts = long_member(b"", 31)
    data, cuts = long_member(bytes(65 << 20), 31)
    cut = cuts_that_isal_misses(short, short_cuts, 31)[0] + len(data) - len(short)
    (tmp_path / "file").write_bytes(data[:cut])
    assert count_until(sr.TruncatedError, tmp_path / "file") == cuts[cut]


def test_damage_in_a_pipe():
    data, _ = long_member(random.Random(1).randbytes(3 << 20), 31)
    assert count_until(sr.CorruptError, piped(data + b"\xff" * 100)) == 401


@pytest.mark.parametrize("window_bits", [31, 15], ids=["gzip", "zlib"])
def test_long_members_in_a_pipe_are_read_whole_and_checked(window_bits):
    payloads = [random.Random(n).randbytes(100_000) * 3 + bytes(600_000) for n in range(10)]
    data = zlib.compress(frames(payloads), 1, window_bits)
    assert len(data) > 5 << 19
    with sr.read_records(piped(data * 2)) as records:
        assert [record.data for record in records] == payloads * 2
    assert count_until(sr.CorruptError, piped(data[:-1] + bytes([data[-1] ^ 1]))) == 10


def test_the_checksum_of_a_gzip_header_is_verified():
    member = zlib.compress(frames([b"a"]), wbits=31)
    header = member[:3] + b"\x1e" + member[4:10] + b"\2\0xy" + b"name\0" + b"comment\0"
    whole = header + struct.pack("<H", zlib.crc32(header) & 0xFFFF) + member[10:]
    assert zlib.decompress(whole, 31) == frames([b"a"])
    assert sr.count_records(whole) == 1
    assert count_until(sr.CorruptError, member + whole.replace(b"name", b"nome")) == 1


@pytest.mark.parametrize("window_bits", [31, 15], ids=["gzip", "zlib"])
def test_larger_feeds_do_not_change_what_is_saved_from_damage(tmp_path, monkeypatch, window_bits):
    rng, feeds, take = random.Random(2), set(), Window.take
    monkeypatch.setattr(Window, "take", lambda window, count: feeds.add(count) or take(window, count))
    payloads = [rng.randbytes(200).hex().encode() for _ in range(6000)]
    member, tail = (zlib.compress(frames(each), 1, window_bits) for each in (payloads, [b"tail"]))

    def read(buffer_size):
        skips = []
        feeds.clear()
        options = {"on_error": "skip", "on_skip": skips.append, "buffer_size": buffer_size}
        with sr.read_records(tmp_path / "file", **options) as records:
            return [(record.offset, record.data) for record in records], list(map(str, skips))

    # Around the end of a single feed, of a joined one, and anywhere.
    for place in (16 + 5 * 128 << 10) - 3, (16 + 6 * 128 << 10) + 1, rng.randrange(1 << 20, len(member)):
        damaged = member[:place] + b"\xff" * 300 + member[place + 300 :]
        (tmp_path / "file").write_bytes(damaged + tail)
        single = read(1 << 18)
        assert _JOINED_FEED not in feeds
        joined = read(4 << 20)
        assert _JOINED_FEED in feeds
        assert joined == single
        assert len(single[0]) > 2000
        assert single[0][-1][1] == b"tail"
        assert single[1]
