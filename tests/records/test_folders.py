"""Whole folders and buckets, through the public API."""

import pytest

import streamrec as sr
from tests.support.codecs import COMPRESS
from tests.support.frames import flip, frames
from tests.support.s3 import s3, s3_url  # noqa: F401

PAYLOADS = [b"record %04d" % number for number in range(1000)]
FRAME_SIZE = 27


def payloads(source, **options):
    with sr.read_records(source, **options) as records:
        return [record.data for record in records]


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [
        ("none", ""),
        ("gzip", ".gz"),
        ("zlib", ".deflate"),
        ("hadoop-snappy", ".snappy"),
        ("bz2", ".bz2"),
        ("xz", ".xz"),
        ("zstd", ".zst"),
    ],
)
def test_a_spark_or_beam_folder_reads_as_it_is(tmp_path, codec, suffix):
    for number, part in enumerate([[], PAYLOADS[:600], [], PAYLOADS[600:]]):
        (tmp_path / f"part-{number}.tfrecord{suffix}").write_bytes(COMPRESS[codec](frames(part)))
        (tmp_path / f".part-{number}.tfrecord{suffix}.crc").write_bytes(b"crc\0\0\0\2\0")
    (tmp_path / f"part-4.tfrecord{suffix}").touch()
    (tmp_path / "_SUCCESS").touch()
    assert payloads(tmp_path) == PAYLOADS
    assert sr.count_records(tmp_path) == 1000


def test_one_damaged_shard_of_a_hundred_is_named_or_skipped(tmp_path):
    for number in range(100):
        data = frames(PAYLOADS[10 * number : 10 * number + 10])
        (tmp_path / f"{number:02}").write_bytes(flip(data, 3 * FRAME_SIZE + 14) if number == 57 else data)
    with pytest.raises(sr.CorruptError) as raised:
        payloads(tmp_path)
    error = raised.value
    assert (error.path, error.index, error.offset) == (str(tmp_path / "57"), 3, 3 * FRAME_SIZE)
    skips = []
    assert (
        payloads(tmp_path, on_error="skip", max_errors=1, on_skip=skips.append)
        == PAYLOADS[:573] + PAYLOADS[574:]
    )
    assert [(skip.path, skip.start, skip.end) for skip in skips] == [(error.path, 81, 108)]
    assert payloads(tmp_path, on_error="skip_file") == PAYLOADS[:573] + PAYLOADS[580:]


def test_a_swapped_index_changes_no_count_and_no_skip(tmp_path):
    longer = [first + b"." * 16 + second for first, second in zip(PAYLOADS[::2], PAYLOADS[1::2], strict=True)]
    (tmp_path / "a").write_bytes(frames(PAYLOADS))
    (tmp_path / "b").write_bytes(frames(longer))
    sr.write_index(tmp_path / "a", tmp_path / ".b.srindex")
    sr.write_index(tmp_path / "b", tmp_path / ".a.srindex")
    assert [sr.count_records(tmp_path / name) for name in "ab"] == [1000, 500]
    assert payloads(tmp_path / "b", skip=490) == longer[490:]


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_indexing_and_random_access_in_a_bucket(s3, s3_url, caplog, codec):  # noqa: F811
    url = f"{s3_url}/data"
    s3.put(url, COMPRESS[codec](frames(PAYLOADS)))
    assert sr.write_index(url) == 1000
    with sr.RecordFile(url, index="/.".join(url.rsplit("/", 1)) + ".srindex") as file:
        assert (len(file), file[777]) == (1000, PAYLOADS[777])
    s3.put(url, COMPRESS[codec](frames(PAYLOADS[:5])))
    with sr.RecordFile(url) as file:
        assert list(file) == PAYLOADS[:5]
    assert "stale" in caplog.text
