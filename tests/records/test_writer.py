import asyncio
import errno
import gzip
import io
import random
import subprocess
import sys
import zlib

import numpy as np
import pytest
import zstandard

import streamrec as sr
from streamrec.records._frames import Signal
from streamrec.records._index import load_index
from tests.support.frames import frames
from tests.support.reading import read_all

RANDOM = random.Random(3)
PAYLOADS = [b"", b"abc", *(RANDOM.randbytes(RANDOM.randrange(3000)) * 2 for _ in range(900))]
INFLATE = {
    None: bytes,
    "gzip": gzip.decompress,
    "zlib": zlib.decompress,
    "zstd": lambda data: zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read(),
}


def write(path, payloads, *arguments, **options):
    with sr.RecordWriter(path, *arguments, **options) as writer:
        writer.write_many(payloads)
    return path


@pytest.mark.parametrize("codec", INFLATE)
@pytest.mark.parametrize("payloads", [PAYLOADS, sr.Bytes(PAYLOADS), []], ids=["list", "column", "empty"])
def test_other_libraries_inflate_what_we_write(tmp_path, codec, payloads):
    data = write(tmp_path / "file", payloads, codec).read_bytes()
    assert INFLATE[codec](data) == frames(payloads)
    assert read_all(data).ending is Signal.END
    assert (tmp_path / ".file.srindex").exists() == (codec in ("gzip", "zstd"))


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_members_end_at_records_and_the_index_equals_a_built_one(tmp_path, codec):
    path = write(tmp_path / "file", PAYLOADS, codec, level=1)
    index = load_index(path)
    assert len(index.members) == 3 and set(index.members[:, 1]) <= set(index.offsets)
    sr.write_index(path, tmp_path / "built")
    assert (tmp_path / "built").read_bytes() == (tmp_path / ".file.srindex").read_bytes()
    write(path, [b"new"])
    assert not (tmp_path / ".file.srindex").exists()


def test_single_records_and_columns_keep_their_order():
    file, mutable = io.BytesIO(), bytearray(b"one")
    with sr.RecordWriter(file) as writer:
        writer.write(b"zero")
        writer.write(mutable)
        mutable[:] = b"two"
        writer.write_many(sr.Bytes([b"a", b"b"]))
        writer.write(np.arange(2, dtype="<u2"))
    assert file.getvalue() == frames([b"zero", b"one", b"a", b"b", b"\0\0\1\0"])


@pytest.mark.parametrize("codec", INFLATE)
def test_flush_makes_records_readable(tmp_path, codec):
    with sr.RecordWriter(tmp_path / "file", codec) as writer:
        for count, payload in enumerate(PAYLOADS[:4], 1):
            writer.write(payload)
            writer.flush()
            writer.flush()
            assert read_all((tmp_path / "file").read_bytes(), growing=True).payloads == PAYLOADS[:count]


@pytest.mark.anyio
async def test_tasks_share_a_writer(tmp_path):
    async def produce(tag):
        for payload in PAYLOADS:
            await writer.awrite(tag + payload)
        await writer.awrite_many(sr.Bytes([tag + b"end"]))
        await writer.aflush()

    async with sr.RecordWriter(tmp_path / "file", "zstd") as writer:
        await asyncio.gather(produce(b"a"), produce(b"b"))
    found = read_all((tmp_path / "file").read_bytes()).payloads
    for tag in (b"a", b"b"):
        assert [data[1:] for data in found if data[:1] == tag] == [*PAYLOADS, b"end"]


def test_wrong_calls(tmp_path):
    path = tmp_path / "file"
    for options in ({"compression": "bz2"}, {"compression": "auto"}, {"compression": "gzip", "level": 10}):
        with pytest.raises(ValueError, match="compression"):
            sr.RecordWriter(path, **options)
    with pytest.raises(TypeError, match="binary"):
        sr.RecordWriter(io.StringIO())
    with sr.RecordWriter(path) as writer:
        for call, argument in ((writer.write, "text"), (writer.write, 5), (writer.write_many, b"ab")):
            with pytest.raises(TypeError):
                call(argument)
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    assert path.read_bytes() == b""


def test_a_failed_write_fails_every_later_call():
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "full")

    writer = sr.RecordWriter(Full())
    for call in (lambda: (writer.write(b"x"), writer.flush()), lambda: writer.write(b"y"), writer.close):
        with pytest.raises(OSError, match="full"):
            call()


def test_a_failed_close_is_raised_and_leaves_no_index(tmp_path, monkeypatch):
    class Unclosable(io.FileIO):
        def close(self):
            if not self.closed:
                super().close()
                raise OSError(errno.EIO, "upload failed")

    monkeypatch.setattr("streamrec.storage._replace.open", lambda *a: Unclosable(*a[:2]), raising=False)
    with pytest.raises(OSError, match="upload failed"):
        write(tmp_path / "file", [b"x"], "gzip")
    assert list(tmp_path.iterdir()) == []


def test_an_index_that_cannot_be_written_fails_the_close_only_if_it_was_asked_for(tmp_path, caplog):
    path = tmp_path / ("n" * 250)  # No room for the suffix.
    write(path, [b"x"], "gzip")
    assert "has no index" in caplog.text
    assert gzip.decompress(path.read_bytes()) == frames([b"x"])
    with sr.RecordFile(path) as file:
        assert list(file) == [b"x"]
    with sr.read_records(path, skip=1) as records:
        assert list(records) == []
    with pytest.raises(OSError, match="too long"):
        write(path, [b"x"], "gzip", index=True)


def test_partial_writes_are_completed():
    class Trickle(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:7])
            return len(data[:7])

    assert write(Trickle(), PAYLOADS[:3]).data == frames(PAYLOADS[:3])


@pytest.mark.parametrize("opener", ["open", "gzip.open"])
def test_a_killed_writer_leaves_a_file_that_says_so(tmp_path, opener):
    code = (
        f"import gzip, os, sys; file = {opener}(sys.argv[1], 'wb');"
        "file.write(sys.stdin.buffer.read()); file.flush(); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "file"], input=frames(PAYLOADS[:9])[:-3])
    found = read_all((tmp_path / "file").read_bytes())
    assert found.payloads == PAYLOADS[:8]
    assert isinstance(found.error, sr.TruncatedError) and "writer never closed" in str(found.error)


@pytest.mark.parametrize("ending", ["", "del writer", "os.fork() and os.wait()"])
def test_a_forgotten_writer_loses_and_repeats_nothing(tmp_path, ending):
    code = (
        "import os, sys, streamrec; writer = streamrec.RecordWriter(sys.argv[1], 'gzip');"
        f"writer.write(b'one'); writer.write(b'two'); {ending}"
    )
    run = subprocess.run(
        [sys.executable, "-Wd", "-c", code, tmp_path / "file"], capture_output=True, check=True
    )
    assert gzip.decompress((tmp_path / "file").read_bytes()) == frames([b"one", b"two"])
    assert run.stderr.count(b"ResourceWarning: a RecordWriter was never closed") == 1


def read_with(tf, path, compression):
    return list(tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator())


def test_plain_output_is_tensorflows(tf, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        for payload in PAYLOADS:
            writer.write(payload)
    assert write(tmp_path / "ours", PAYLOADS).read_bytes() == (tmp_path / "theirs").read_bytes()


@pytest.mark.parametrize("codec", ["GZIP", "ZLIB"])
def test_tensorflow_reads_past_needless_flushes(tf, tmp_path, codec):
    with sr.RecordWriter(tmp_path / "file", codec) as writer:
        for payloads in ([], PAYLOADS[:2], [], PAYLOADS[2:], []):
            writer.write_many(payloads)
            writer.flush()
    assert read_with(tf, tmp_path / "file", codec) == PAYLOADS


def test_tensorflow_reads_past_a_member_that_ends_near_its_buffer_size(tf, tmp_path):
    noise, path, trapped = RANDOM.randbytes(1 << 18), tmp_path / "file", 0
    for size in range(len(noise) - 80, len(noise) - 20):
        payloads = [noise[:size], b"after"]
        path.write_bytes(b"".join(gzip.compress(frames([payload]), 0) for payload in payloads))
        trapped += read_with(tf, path, "GZIP") != payloads
        with sr.RecordWriter(path, "gzip", level=0, index=False) as writer:
            writer.write(payloads[0])
            writer.flush()
            writer.write(payloads[1])
        assert read_with(tf, path, "GZIP") == payloads
    assert trapped, "these sizes should include some that TensorFlow misreads when written naively"


def test_only_bytes_are_taken_for_a_record():
    file = io.BytesIO()
    with sr.RecordWriter(file) as writer:
        for wrong in (np.array([b"a"], object), np.str_("a"), np.int64(1), np.array(["a"])):
            with pytest.raises(TypeError, match="must be bytes"):
                writer.write(wrong)
        writer.write_many([np.bytes_(b"a"), bytearray(b"b"), memoryview(b"c"), np.array([100], np.uint8)])
    assert file.getvalue() == frames([b"a", b"b", b"c", b"d"])
