import lzma
import multiprocessing
import os
import pickle
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec.records._frames import Position, Signal
from streamrec.records._index import load_index, parse_index
from streamrec.records._reader import FrameReader
from streamrec.records._text_index import parse_text_index
from streamrec.storage._blocking import RandomFile
from tests.support.codecs import COMPRESS, in_pieces
from tests.support.frames import flip, frames
from tests.support.reading import MemoryInput, drain, pass_over

FIXTURES = Path(__file__).parents[1] / "fixtures" / "index-v1"
RANDOM = random.Random(4)
PAYLOADS = [RANDOM.randbytes(RANDOM.randrange(200)) for _ in range(60)]
PLAIN = frames(PAYLOADS)
OFFSETS = [len(frames(PAYLOADS[:count])) for count in range(len(PAYLOADS) + 1)]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(PLAIN)
    return tmp_path / "file"


@pytest.fixture
def reads(monkeypatch):
    sizes, readinto_at = [], RandomFile.readinto_at

    def counted(self, offset, view):
        sizes.append(readinto_at(self, offset, view))
        return sizes[-1]

    monkeypatch.setattr(RandomFile, "readinto_at", counted)
    return sizes


@pytest.mark.parametrize("codec", COMPRESS)
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("member_size", [1000, 1 << 20])
def test_random_access_in_every_codec(path, codec, indexed, member_size):
    path.write_bytes(in_pieces(COMPRESS[codec], PLAIN, member_size))
    if indexed:
        assert sr.write_index(path) == 60
        index = load_index(path)
        assert (index.codec, index.offsets.tolist()) == (codec, OFFSETS)
        assert index.seekable == (codec == "none" or member_size == 1000)
    order = RANDOM.choices(range(-60, 60), k=40)
    with sr.RecordFile(path) as file:
        assert (
            [file[number] for number in order] == file.take(np.array(order)) == [PAYLOADS[n] for n in order]
        )
        assert (len(file), list(file), file[50:5:-7]) == (60, PAYLOADS, PAYLOADS[50:5:-7])
    assert len(os.listdir(path.parent)) == 1 + indexed


def test_a_plain_record_costs_one_read(path, reads):
    with sr.RecordFile(path) as file:
        assert len(file) == 60
        reads.clear()
        assert file[7] == PAYLOADS[7]
    assert reads == [len(PAYLOADS[7]) + 16]


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_our_compressed_files_seek(path, reads, codec):
    payloads = [RANDOM.randbytes(100_000) for _ in range(100)]
    with sr.RecordWriter(path, codec) as writer:
        writer.write_many(payloads)
    reads.clear()
    with sr.RecordFile(path) as file:
        assert len(file) == 100 and sum(reads) < 200_000
        assert file[90] == payloads[90] and sum(reads) < 2_000_000
        reads.clear()
        assert list(file) == payloads and sum(reads) < 1.1 * path.stat().st_size


@pytest.mark.parametrize("codec", ["none", "gzip", "zstd", "snappy"])
def test_a_reader_seeks_by_the_index(path, codec):
    payloads = [RANDOM.randbytes(1000) for _ in range(5000)]
    path.write_bytes(in_pieces(COMPRESS[codec], frames(payloads), 50_000))
    sr.write_index(path)
    there = Position(4950 * 1016, 4950)
    for start, target in (
        (Position(), {"records": 4950}),
        (Position(), {"offset": there.offset - 9}),
        (there, {"records": 0}),
    ):
        source = MemoryInput(path.read_bytes())
        reader = FrameReader(source, "file", index=load_index(path), start=start)
        assert (pass_over(reader, **target), reader.position) == (([], Signal.REACHED), there)
        assert drain(reader).payloads == payloads[4950:]
        assert source.bytes_read < len(source.data) // 10


@pytest.mark.parametrize("codec", ["none", "gzip"])
@pytest.mark.parametrize("salvage", [False, True])
def test_a_reader_checks_the_header_at_each_seek(path, caplog, codec, salvage):
    path.write_bytes(in_pieces(COMPRESS[codec], PLAIN, 1000))
    sr.write_index(path)
    other = in_pieces(COMPRESS[codec], frames(PAYLOADS[::-1]), 900)
    reader = FrameReader(MemoryInput(other), "file", index=load_index(path), salvage=salvage)
    assert pass_over(reader, records=41) == ([], Signal.REACHED)
    assert drain(reader).payloads == PAYLOADS[::-1][41:]
    assert "index does not match" in caplog.text


def test_a_copy_keeps_its_index(path, tmp_path):
    sr.write_index(path)
    shutil.copy(path.with_name(".file.srindex"), tmp_path / ".copy.srindex")
    shutil.copy(path, tmp_path / "copy")
    os.utime(tmp_path / ".copy.srindex", (0, 0))
    assert len(load_index(tmp_path / "copy")) == 60


@pytest.mark.parametrize("payloads", [PAYLOADS[::-1], PAYLOADS[:-1], [*PAYLOADS, b"more"]], ids=range(3))
def test_a_stale_or_swapped_index_is_not_used(path, caplog, payloads):
    sr.write_index(path)
    path.write_bytes(frames(payloads))
    os.utime(path, (0, 0))
    with sr.RecordFile(path) as file:
        assert list(file) == payloads
    assert "stale" in caplog.text
    with pytest.raises(sr.CorruptError, match="stale"):
        sr.RecordFile(path, index=path.with_name(".file.srindex"))


def test_an_edit_between_the_samples_is_noticed(path):
    head, tail = [bytes(50_000)], [bytes(1_000_000)]
    path.write_bytes(frames([*head, b"a", b"b", *tail]))
    sr.write_index(path)
    os.utime(path.with_name(".file.srindex"), (0, 0))
    path.write_bytes(frames([*head, bytes(18), *tail]))
    assert load_index(path) is None


@pytest.mark.parametrize("size", [1_000_000, 5_000_000])
def test_an_edit_that_keeps_the_size_and_the_mtime_is_noticed(path, size):
    head, tail = [bytes(50_000)], [bytes(size), b"last"]
    path.write_bytes(frames([*head, b"a", b"b", *tail]))
    os.utime(path, (0, 0))
    sr.write_index(path)
    time.sleep(0.02 * (size > 4 << 20))  # In a small file, an edit within the clock's tick is noticed too.
    path.write_bytes(frames([*head, bytes(18), *tail]))
    os.utime(path, (0, 0))
    assert sr.count_records(path) == 4
    with sr.read_records(path, skip=3) as records:
        assert [record.data for record in records] == [b"last"]


@pytest.mark.parametrize("codec", COMPRESS)
def test_an_index_never_overwrites_records(path, codec):
    other, stored = path.with_name("other"), COMPRESS[codec](PLAIN)
    other.write_bytes(stored)
    with pytest.raises(ValueError, match="overwrite a record file"):
        sr.write_index(path, other)
    assert other.read_bytes() == stored


@pytest.mark.parametrize("format", ["streamrec", "dali"])
def test_an_index_replaces_an_index_and_a_failure_names_it(path, format):
    assert sr.write_index(path, format=format) == sr.write_index(path, format=format) == 60
    to = path.parent / "absent" / "index"
    with pytest.raises(FileNotFoundError) as raised:
        sr.write_index(path, to, format=format)
    assert raised.value.filename == str(to)


def test_take_knows_a_mask_from_indices(path):
    mask = np.arange(60) % 7 == 3
    with sr.RecordFile(path) as file:
        assert file.take(mask) == file.take(mask.tolist()) == PAYLOADS[3::7]
        with pytest.raises(IndexError, match="mask has 2"):
            file.take([True, False])


def test_every_cut_and_flip_of_an_index_is_refused():
    data = (FIXTURES / "records.gz.srindex").read_bytes()
    for place in range(len(data)):
        for damaged in (data[:place], flip(data, place)):
            with pytest.raises(sr.Error, match="index"):
                parse_index(damaged, "file")


def test_version_1_opens_and_a_newer_one_is_refused():
    index = load_index(FIXTURES / "records.gz")
    assert (index.codec, len(index), index.members[:, 1].tolist()) == ("gzip", 6, [0, 48, 96])
    with sr.RecordFile(FIXTURES / "records.gz") as file:
        assert file[3] == b"record 3"
    with pytest.raises(sr.Error, match="version 3"):
        parse_index(flip(index.to_bytes(), 8, 2), "file")
    with pytest.raises(sr.CorruptError):
        parse_index(replace(index, offsets=index.offsets[::-1]).to_bytes(), "file")


def test_dali_indexes(path, tmp_path):
    sr.write_index(path, format="dali")
    lines = (tmp_path / "file.idx").read_text().splitlines()
    assert lines == [f"{OFFSETS[n]} {len(PAYLOADS[n]) + 16}" for n in range(60)]
    subset = tmp_path / "subset.tfindex"
    subset.write_bytes(f"\ufeff{lines[40]}\r\n\r\n{lines[3]}\r\n{lines[59]}".encode())
    with sr.RecordFile(path, index=subset) as file:
        assert list(file) == [PAYLOADS[40], PAYLOADS[3], PAYLOADS[59]]
    path.write_bytes(frames(PAYLOADS[::-1]))
    with pytest.raises(sr.CorruptError, match="another file"):
        sr.RecordFile(path, index=subset)
    subset.write_text("0 20\n20 x\n")
    with pytest.raises(sr.CorruptError, match="line 2"):
        sr.RecordFile(path, index=subset)
    path.write_bytes(COMPRESS["gzip"](PLAIN))
    with pytest.raises(ValueError, match="uncompressed"):
        sr.write_index(path, format="dali")


def test_a_dali_index_may_list_a_cut_last_record(path, tmp_path):
    path.write_bytes(PLAIN[: OFFSETS[2] - 2])
    (tmp_path / "index").write_text(f"0 {OFFSETS[1]}\n{OFFSETS[1]} {OFFSETS[2] - OFFSETS[1] - 2}\n")
    with sr.RecordFile(path, index=tmp_path / "index") as file:
        assert file[0] == PAYLOADS[0]
        with pytest.raises(sr.TruncatedError):
            file[1]


def test_real_dali_indexes(corpus):
    for name, count in (("sequential", 1000), ("small_coco_index", 64), ("train", 47)):
        rows = parse_text_index((corpus / f"records/NVIDIA__DALI_extra/{name}.idx").read_bytes(), name)
        assert len(rows) == count and (rows[:-1].sum(axis=1) == rows[1:, 0]).all()


def test_damage_costs_only_the_record_asked_for(path):
    with sr.RecordFile(path) as file:
        assert len(file) == 60
        path.write_bytes(flip(flip(PLAIN, OFFSETS[6] - 1), OFFSETS[9])[:-1])
        for number, error in ((5, sr.CorruptError), (9, sr.CorruptError), (59, sr.TruncatedError)):
            with pytest.raises(error, match=f"record {number} at offset {OFFSETS[number]}"):
                file[number]
        assert file[6] == PAYLOADS[6]
    with pytest.raises(sr.CorruptError, match="record 5"):
        sr.write_index(path)


def test_wrong_calls(path):
    with sr.RecordFile(path, max_record_size=10) as file:
        for which, error in ((60, IndexError), (-61, IndexError), (1.0, TypeError), (0, sr.LimitError)):
            with pytest.raises(error):
                file[which]
    with pytest.raises(ValueError, match="closed"):
        file[1]
    with pytest.raises(ValueError, match="overwrite"):
        sr.write_index(path, path)
    with pytest.raises(FileNotFoundError):
        sr.RecordFile(path.with_name("absent"))
    with pytest.raises(TypeError, match="one path or URL, not bytes"):
        sr.RecordFile(PLAIN)


def test_an_empty_file(path):
    path.write_bytes(b"")
    assert sr.write_index(path) == len(load_index(path)) == 0
    with sr.RecordFile(path) as file:
        assert list(file) == file[:] == []


@pytest.mark.parametrize("codec", ["none", "gzip"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_forks_and_pickles_share_a_file(path, codec):
    path.write_bytes(in_pieces(COMPRESS[codec], PLAIN, 1000))
    with sr.RecordFile(path) as file, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(file.__getitem__, [*range(60)] * 5)) == PAYLOADS * 5
        with pickle.loads(pickle.dumps(file)) as copy:
            assert list(copy) == PAYLOADS
        child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(list(file) != PAYLOADS))
        child.start()
        child.join()
        assert (child.exitcode, file[0]) == (0, PAYLOADS[0])


def test_torch_splits_a_record_file(path):
    data = pytest.importorskip("torch.utils.data", reason="needs torch")
    with sr.RecordFile(path) as file:
        parts = data.random_split(file, [45, 15])
        assert sorted(part[n] for part in parts for n in range(len(part))) == sorted(PAYLOADS)


def test_random_access_keeps_to_a_codec_that_only_the_caller_knows(path):
    unusual = [{"id": lzma.FILTER_LZMA1, "preset": 0, "lc": 0}]
    path.write_bytes(lzma.compress(PLAIN, lzma.FORMAT_ALONE, filters=unusual))
    with sr.RecordFile(path, compression="xz") as file:
        assert file.take([7, 0]) == [PAYLOADS[7], PAYLOADS[0]]
