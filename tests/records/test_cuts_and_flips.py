"""Every cut and every flip of a small file, as a user of `read_records` meets it."""

import itertools

import pytest

import streamrec as sr
from tests.support.codecs import COMPRESS, COMPRESSED
from tests.support.frames import flip, frames

PAYLOADS = [b"first", b"", b"third" * 4, b"\0\0\0"]
PLAIN = frames(PAYLOADS)
OFFSETS = [0, *itertools.accumulate(len(payload) + 16 for payload in PAYLOADS)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


async def read(source, **options):
    """The records delivered, and the error that followed them."""
    found = []
    try:
        async with sr.read_records(source, **options) as records:
            async for record in records:
                found.append(record)
    except sr.DataLossError as error:
        return found, error
    return found, None


async def salvage(source):
    """The payloads and the skips, which between them must cover each byte once."""
    skips = []
    records, error = await read(source, on_error="skip", on_skip=skips.append)
    assert error is None
    ranges = [(record.offset, record.next_offset) for record in records]
    ranges = sorted(ranges + [(skip.start, skip.end) for skip in skips])
    assert [start for start, _ in ranges] == [0, *(end for _, end in ranges)][:-1]
    return [record.data for record in records], skips


@pytest.mark.anyio
@pytest.mark.parametrize("codec", COMPRESS)
async def test_every_cut(path, codec):
    first = COMPRESS[codec](PLAIN[: OFFSETS[2]])
    stored = first + COMPRESS[codec](PLAIN[OFFSETS[2] :])
    whole = dict(zip(OFFSETS, range(5), strict=True)) if codec == "none" else {0: 0, len(first): 2}
    for cut in range(len(stored)):
        path.write_bytes(stored[:cut])
        records, error = await read(path)
        count = len(records)
        assert [record.data for record in records] == PAYLOADS[:count]
        payloads, skips = await salvage(path)
        assert payloads == PAYLOADS[:count]
        if cut in whole:
            assert (count, error, skips) == (whole[cut], None, [])
            continue
        assert isinstance(error, sr.TruncatedError), (cut, error)
        assert (error.path, error.index, error.offset) == (str(path), count, OFFSETS[count])
        assert count >= max(records for size, records in whole.items() if size <= cut)
        assert [skip.start for skip in skips] == [OFFSETS[count]]


@pytest.mark.anyio
async def test_every_flip_of_a_plain_file(path):
    for hit, (start, end) in enumerate(itertools.pairwise(OFFSETS)):
        for place in range(start, end):
            path.write_bytes(flip(PLAIN, place, 0xFF))
            records, error = await read(path)
            assert [record.data for record in records] == PAYLOADS[:hit]
            assert isinstance(error, sr.CorruptError)
            assert (error.path, error.index, error.offset) == (str(path), hit, start)
            payloads, skips = await salvage(path)
            assert payloads == PAYLOADS[:hit] + PAYLOADS[hit + 1 :]
            assert [(skip.path, skip.start, skip.end) for skip in skips] == [(str(path), start, end)]


@pytest.mark.anyio
@pytest.mark.parametrize("codec", COMPRESSED)
async def test_flips_of_a_compressed_file_never_change_the_records_in_silence(path, codec):
    stored = COMPRESS[codec](PLAIN)
    for place in range(0, len(stored), 5):  # test_damage.py tries every place on the frame reader.
        path.write_bytes(flip(stored, place, 1 << place % 8))
        records, error = await read(path)
        assert [record.data for record in records] == (PAYLOADS[: len(records)] if error else PAYLOADS)
        payloads, skips = await salvage(path)
        assert set(payloads) <= set(PAYLOADS)
        assert bool(skips) == bool(error), place
