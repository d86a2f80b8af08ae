"""Files that other readers are reported to get wrong, through the public API."""

import gzip
import io
import random
import struct
import zlib

import pytest

import streamrec as sr
from tests.support.codecs import COMPRESS, COMPRESSED
from tests.support.frames import flip, frames, masked_crc

PAYLOADS = [b"record %d" % number for number in range(20)]
PLAIN = frames(PAYLOADS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


def payloads(source, **options):
    with sr.read_records(source, **options) as records:
        return [record.data for record in records]


class BadAtFirst(io.BytesIO):
    """Serves `bad` until it is read from the start a second time."""

    def __init__(self, bad, good):
        super().__init__(bad)
        self.good, self.starts = good, 0

    def _heal(self):
        self.starts += self.tell() == 0
        if self.starts == 2:
            self.getbuffer()[:] = self.good

    def read(self, size=-1):
        self._heal()
        return super().read(size)

    def readinto(self, view):
        self._heal()
        return super().readinto(view)


@pytest.mark.parametrize("codec", ["none", "gzip"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_bad_bytes_at_offset_0_on_one_open_are_no_damage(codec, on_error):
    good, stats = COMPRESS[codec](PLAIN), sr.Stats()
    source = BadAtFirst(b"<Error>SlowDown</Error>".ljust(len(good)), good)
    assert payloads(source, on_error=on_error, stats=stats) == PAYLOADS
    assert (stats.transient_faults, stats.skips) == (1, 0)


@pytest.mark.parametrize("codec", COMPRESSED)
def test_the_codec_comes_from_the_content_and_every_member_is_read(path, codec):
    path.write_bytes(b"".join(map(COMPRESS[codec], [PLAIN[:100], b"", PLAIN[100:]])))
    assert payloads(path) == PAYLOADS
    with pytest.raises(sr.CorruptError, match=f"compressed with {codec}"):
        payloads(path, compression="")


def test_gzip_forced_on_a_plain_file(path):
    path.write_bytes(PLAIN)
    with pytest.raises(sr.CorruptError, match="not compressed"):
        payloads(path, compression="GZIP")


def test_an_absurd_length(path):
    path.write_bytes(random.Random(1).randbytes(5000))
    with pytest.raises(sr.CorruptError, match="not a TFRecord file"):
        payloads(path, compression="")
    length = struct.pack("<Q", 1 << 63)
    path.write_bytes(length + masked_crc(length))
    with pytest.raises(sr.LimitError, match="max_record_size"):
        payloads(path)


def test_the_stored_size_is_not_where_a_gzip_file_ends(path):
    path.write_bytes(gzip.compress(frames([bytes(10_000)] * 500)))
    assert payloads(path) == [bytes(10_000)] * 500


@pytest.mark.parametrize(("level", "window_bits"), [(0, 15), (1, 9), (9, 12)])
def test_any_valid_zlib_stream(path, level, window_bits):
    path.write_bytes(zlib.compress(PLAIN, level, window_bits))
    assert payloads(path) == PAYLOADS


def test_a_dali_index_of_another_file_is_caught_at_the_seek(path, tmp_path):
    path.write_bytes(frames([b"same", b"a", b"bbb", b"same"]))
    sr.write_index(path, tmp_path / "index", format="dali")
    path.write_bytes(frames([b"same", b"bbb", b"a", b"same"]))
    with sr.RecordFile(path, index=tmp_path / "index") as file:
        for number in (1, 2):
            with pytest.raises(sr.CorruptError, match="stale or of another file"):
                file[number]


@pytest.mark.parametrize("cut", [False, True])
def test_far_into_a_member_a_pipe_loses_no_more_than_the_docs_say(cut):
    rng, deflater = random.Random(3), zlib.compressobj(1, wbits=31)
    written = [rng.randbytes(984) for _ in range(3000)]
    stored = deflater.compress(frames(written)) + deflater.flush(zlib.Z_SYNC_FLUSH)
    stored += b"" if cut else flip(bytes(50), 0, 7)

    async def chunks():
        for start in range(0, len(stored), 50_000):
            yield stored[start : start + 50_000]

    found = []
    with pytest.raises(sr.DataLossError) as raised, sr.read_records(chunks()) as records:
        found.extend(record.data for record in records)
    assert found == written[: len(found)]
    assert len(found) >= 3000 - (1 if cut else 17)
    assert (raised.value.index, raised.value.offset) == (len(found), 1000 * len(found))


def test_records_of_20_mb_pass_through_a_smaller_memory_limit(path):
    written = [bytes([number]) * 20_000_000 for number in range(3)]
    with sr.RecordWriter(path) as writer:
        writer.write_many(written)
    assert payloads(path, memory_limit=16 << 20) == written


@pytest.mark.parametrize("codec", ["", "GZIP", "ZLIB", "SNAPPY"])
def test_tensorflows_files_are_read_counted_and_indexed(tf, path, codec):
    written = [random.Random(number).randbytes(number) * 3 for number in range(600)]
    tf.data.experimental.TFRecordWriter(str(path), codec).write(tf.data.Dataset.from_tensor_slices(written))
    assert payloads(path) == written
    assert sr.write_index(path) == sr.count_records(path) == 600
    assert payloads(path, skip=590) == written[590:]
    with sr.RecordFile(path) as file:
        assert file.take([599, 0, 300]) == [written[599], b"", written[300]]
