import asyncio
import re
import threading
import weakref

import google_crc32c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamrec as sr
from streamrec.checkpoint import (
    CheckpointReader,
    Source,
    TensorNotFoundError,
    _crc,
    _numbers,
    _stream,
    read_tensors,
)
from streamrec.storage._blocking import RandomFile
from tests.support.checkpoints import data_file, write_bundle
from tests.support.frames import flip
from tests.support.tensors import assert_same

MIB = 1 << 20
SMALL = {
    "z/kernel": np.arange(6.0).reshape(2, 3),
    "a/kernel": np.arange(4, dtype="i4"),
    "a/kernel/Adam": np.ones(4, "f2"),
    "step": np.array(7),
    "words[0]": np.array([b"a\0", b"bc"], object),
}


@pytest.fixture
def small(tmp_path):
    return write_bundle(tmp_path / "small", SMALL)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    tensors = {f"t{n}": np.random.default_rng(n).integers(0, 2**32, (9, MIB // 4), "u4") for n in range(4)}
    return write_bundle(tmp_path_factory.mktemp("large") / "m", tensors), tensors


@pytest.fixture
def reads(monkeypatch):
    """The sizes of the reads from data files."""
    sizes, real = [], RandomFile.readinto_at

    def counting(self, offset, view):
        if ".data-" in self.path:
            sizes.append(len(view))
        return real(self, offset, view)

    monkeypatch.setattr(RandomFile, "readinto_at", counting)
    return sizes


@given(st.binary(max_size=40), st.binary(max_size=5000))
def test_crcs_combine(first, second):
    combined = _crc.combine(google_crc32c.value(first), google_crc32c.value(second), len(second))
    assert combined == google_crc32c.value(first + second)


@pytest.mark.anyio
async def test_file_order_with_async_and_plain_with(small, large):
    for prefix, tensors in (small, SMALL), large:
        async with read_tensors(prefix) as stream:
            found = [item async for item in stream]
        assert stream.stats.records == len(tensors)
        assert stream.stats.bytes == stream.stats.stored_bytes == data_file(prefix).stat().st_size
        with read_tensors(prefix, workers=3) as stream:
            found += stream
        assert [name for name, _ in found] == [*tensors] * 2
        for name, array in found:
            assert_same(array, tensors[name])
            assert array.flags.writeable


@pytest.mark.parametrize(
    ("include", "exclude", "names"),
    [
        ("*/kernel", None, ["z/kernel", "a/kernel"]),
        (["step", "a/*"], "*/Adam", ["a/kernel", "step"]),
        ("words[0]", None, ["words[0]"]),
        (re.compile("Ad|^s"), None, ["a/kernel/Adam", "step"]),
        (None, ["*/*", "absent"], ["step", "words[0]"]),
    ],
)
def test_patterns(small, include, exclude, names):
    assert [name for name, _ in read_tensors(small, include, exclude=exclude)] == names


def test_wrong_calls(small):
    with pytest.raises(TensorNotFoundError, match="no tensor matches 'Adam'; did you mean 'a/kernel/Adam'"):
        read_tensors(small, "Adam").__enter__()
    with pytest.raises(TypeError, match="name pattern"):
        read_tensors(small, [3])
    with pytest.raises(TypeError, match="follow"):
        read_tensors(small, follow=True)
    with pytest.raises(ValueError, match="scalar"):
        CheckpointReader(small).get_rows("step", 0, 1)


def test_tensors_before_the_damage_are_delivered(small, large, tmp_path):
    for prefix, position, good in (
        (small, 50, ["z/kernel"]),
        (write_bundle(tmp_path / "l", large[1]), 26 * MIB + 5, ["t0", "t1"]),
    ):
        data_file(prefix).write_bytes(flip(data_file(prefix).read_bytes(), position))
        names = []
        with pytest.raises(sr.CorruptError, match="checksum"), read_tensors(prefix) as stream:
            for name, _ in stream:
                names.append(name)
        assert names == good


@pytest.mark.anyio
@pytest.mark.parametrize(("limit", "most"), [(MIB, 1), (10 * MIB, 2), (20 * MIB, 3)])
async def test_memory_is_the_limit_plus_the_tensor_in_hand(large, monkeypatch, limit, most):
    alive, peak, real = [], 0, _numbers.NumberLoader.__init__

    def tracking(self, *arguments):
        nonlocal peak
        real(self, *arguments)
        alive.append(weakref.ref(self._data))
        peak = max(peak, sum(ref() is not None for ref in alive))

    monkeypatch.setattr(_numbers.NumberLoader, "__init__", tracking)
    async with read_tensors(large[0], memory_limit=limit) as stream:
        async for _, array in stream:
            await asyncio.sleep(0.05)
            del array
    assert len(alive) == 4
    assert peak <= most


def test_rows_are_read_alone_unless_verified(large, reads):
    reader, array = CheckpointReader(large[0]), large[1]["t1"]
    assert_same(reader.get_rows("t1", 3, 5, verify=False), array[3:5])
    assert sum(reads) == 2 * MIB
    assert_same(reader.get_rows("t1", 3, 5), array[3:5])
    assert sum(reads) == 11 * MIB


def test_any_rows_of_any_partition_in_any_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(_numbers, "CHUNK_SIZE", 14)
    array = np.arange(7 * 4 * 2, dtype="i2").reshape(7, 4, 2)
    boxes = [
        ((0, 2), (0, 4), (0, 2)),
        ((2, 7), (0, 3), (0, 2)),
        ((2, 7), (3, 4), (0, 1)),
        ((2, 7), (3, 4), (1, 2)),
    ]
    tensors = {"whole": array, "parts": array, "text": array.astype("S").astype(object)}
    prefix = write_bundle(tmp_path / "m", tensors, slices={"parts": boxes, "text": boxes}, big_endian=True)
    reader, edges = CheckpointReader(prefix), [None, -2, 0, 1, 2, 3, 7, 99]
    for name, values in tensors.items():
        for start in edges:
            for stop in edges:
                for verify in False, True:
                    assert_same(reader.get_rows(name, start, stop, verify=verify), values[start:stop])
    data_file(prefix).write_bytes(flip(data_file(prefix).read_bytes(), 100))
    assert_same(reader.get_rows("whole", 0, 1), array[:1])
    with pytest.raises(sr.CorruptError):
        CheckpointReader(prefix).get_rows("whole", 0, 1)


@pytest.mark.anyio
async def test_a_hung_read_times_out_and_a_cancelled_wait_loses_nothing(small, monkeypatch):
    release, real = threading.Event(), RandomFile.readinto_at

    def hanging(self, offset, view):
        if ".data-" in self.path:
            release.wait(150)
        return real(self, offset, view)

    monkeypatch.setattr(RandomFile, "readinto_at", hanging)
    # On a busy machine, opening could miss the short deadline too.
    monkeypatch.setattr(_stream, "within", lambda timeout, path, call: call)
    with pytest.raises(TimeoutError, match=r"z/kernel.*io_timeout"):
        async with read_tensors(small, io_timeout=0.3) as stream:
            await anext(stream)
    async with read_tensors(small) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.05)
        release.set()
        assert [name async for name, _ in stream] == list(SMALL)


@pytest.mark.anyio
async def test_leaving_early_stops_the_work(large, reads):
    before = asyncio.all_tasks()
    async with read_tensors(large[0], memory_limit=10 * MIB) as stream:
        await anext(stream)
    assert asyncio.all_tasks() == before
    assert sum(reads) <= 18 * MIB


class Collector:
    def __init__(self, fail_at=None):
        self.batches, self.fail_at = [], fail_at

    async def write(self, batch):
        if len(self.batches) == self.fail_at:
            raise RuntimeError("the sink broke")
        self.batches.append(batch)

    @property
    def names(self):
        return [name for batch in self.batches for name in batch]


@pytest.mark.anyio
async def test_ingest_gives_a_sink_one_row_batches_and_resumes_from_each(small):
    sink = Collector()
    stats = await sr.ingest(Source(small), sink.write)
    assert (stats.records, sink.names) == (5, list(SMALL))
    assert {batch.num_rows for batch in sink.batches} == {1}
    assert_same(sink.batches[0]["z/kernel"], SMALL["z/kernel"][np.newaxis])
    assert sink.batches[4]["words[0]"].tolist() == [[b"a\0", b"bc"]]
    for passed, batch in enumerate(sink.batches, 1):
        rest = Collector()
        await sr.ingest(Source(small), rest.write, start_from=sr.Cursor.from_json(batch.cursor.to_json()))
        assert rest.names == list(SMALL)[passed:]
    write_bundle(small, {**SMALL, "step": np.array(8)})
    with pytest.raises(sr.CursorError):
        await sr.ingest(Source(small), sink.write, start_from=sink.batches[0].cursor)


@pytest.mark.anyio
async def test_ingest_options(small):
    sink = Collector()
    await sr.ingest(Source(small, exclude="step"), sink.write, shard=(0, 2), skip=1, limit=1)
    await sr.ingest(Source(small, "step"), sink.write, transform=lambda batch: {"next": batch["step"] + 1})
    assert sink.names == ["a/kernel/Adam", "next"]
    assert sink.batches[1]["next"].tolist() == [8]
    with pytest.raises(ValueError, match="follow is an option for record files"):
        await sr.ingest(Source(small), sink.write, follow=True)


@pytest.mark.anyio
async def test_ingest_into_safetensors_exactly_once(small, tmp_path):
    from safetensors.numpy import load_file

    for records in 5, 0:
        assert (await sr.ingest(Source(small), sr.sinks.Safetensors(tmp_path / "out"))).records == records
    (part,) = sr.sinks.committed_parts(tmp_path / "out")
    assert_same(load_file(part)["z/kernel"], SMALL["z/kernel"][np.newaxis])
