"""Any bytes give frames, skips or an Error, and the same ones however they are fed or resumed."""

from streamrec.records._frames import Signal
from streamrec.records._reader import FrameReader
from tests.support.codecs import COMPRESS, bgzf_block, in_pieces
from tests.support.frames import frame, frames
from tests.support.reading import MemoryInput, assert_resumes, assert_tiles, pass_over, read_all

_LIMIT = {"max_record_size": 5000}


def seeds():
    plain = frames([b"first", b"", frames([b"inner"]), b"abc" * 40, bytes(range(30))])
    for compress in (*COMPRESS.values(), bgzf_block):
        yield b"\x05" + compress(plain)
        yield b"\x17" + in_pieces(compress, plain, 90)
    yield b"\x83" + plain


def check(data):
    """The first byte gives a chunk size, and says whether the rest is wrapped in valid gzip members."""
    flags, data = data[0] if data else 0, data[1:]
    if flags & 0x80:
        data = in_pieces(COMPRESS["gzip"], data, 100)
    chunk = (flags & 0x3F) + 1
    whole = read_all(data, salvage=True, size=1, **_LIMIT)
    assert whole.ending is Signal.END
    assert_tiles(whole.ranges)
    assert whole == read_all(data, salvage=True, chunk=chunk, seekable=bool(flags & 0x40), **_LIMIT)

    strict = read_all(data, **_LIMIT)
    assert strict.ranges == whole.ranges[: len(strict.ranges)]
    assert (strict.error is None) == (not whole.skips)
    if strict.error:
        assert (strict.error.offset, type(strict.error)) == (whole.skips[0].start, type(whole.skips[0].error))

    reader = FrameReader(MemoryInput(data), "file", salvage=True, **_LIMIT)
    skips, _ = pass_over(reader, records=1 << 40)
    assert skips == [skip for skip in whole.skips if "payload" not in skip.reason]
    if reader.codec == "none":
        assert_tiles(whole.ranges, len(data))
        assert all(data[start:end] == frame(found) for start, end, found in whole.ranges if found is not None)

    if whole.positions:
        position, done = whole.positions[flags % len(whole.positions)]
        assert_resumes(data, whole, position, done, **_LIMIT)
