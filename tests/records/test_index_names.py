"""Where indexes are written and found, and text indexes that stop early."""

import glob
import shutil
from pathlib import Path

import pytest

import streamrec as sr
from tests.support.frames import frames

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_no_pattern_for_shards_matches_an_index(tmp_path):
    with sr.RecordWriter(tmp_path / "train-0.gz", "gzip") as writer:
        writer.write(b"x")
    (tmp_path / "train-1").write_bytes(frames([b"y"]))
    sr.write_index(tmp_path / "train-1")
    assert sorted(glob.glob("train-*", root_dir=tmp_path)) == ["train-0.gz", "train-1"]
    assert sorted(glob.glob(".*", root_dir=tmp_path)) == [".train-0.gz.srindex", ".train-1.srindex"]


@pytest.mark.parametrize("name", ["records.gz.srindex", ".records.gz.srindex"])
def test_an_index_is_found_under_both_names_and_goes_with_its_content(tmp_path, caplog, name):
    stored = next(FIXTURES.rglob("records.gz.srindex"))
    path = shutil.copy(stored.with_suffix(""), tmp_path)
    count = sr.count_records(path, stats=(without := sr.Stats()))
    shutil.copy(stored, tmp_path / name)
    assert sr.count_records(path, stats=(indexed := sr.Stats())) == count
    assert indexed.stored_bytes_read < without.stored_bytes_read
    with sr.RecordWriter(path) as writer:
        writer.write(b"x")
    assert not (tmp_path / name).exists() and not caplog.text


@pytest.mark.parametrize("text", ["", "\r\n", "0 17\n", "0 17\n17 17\n", "0 17\n17 17\n34 1"])
def test_a_text_index_that_stops_early_is_refused(tmp_path, text):
    (tmp_path / "file").write_bytes(frames([b"a", b"b", b"c"]))
    (tmp_path / "idx").write_text(text)
    with pytest.raises(sr.CorruptError, match=r"idx: the index (ends after|is stale)"):
        sr.RecordFile(tmp_path / "file", index=tmp_path / "idx")


def test_an_empty_text_index_fits_an_empty_file(tmp_path):
    (tmp_path / "file").touch()
    sr.write_index(tmp_path / "file", format="dali")
    with sr.RecordFile(tmp_path / "file", index=tmp_path / "file.idx") as file:
        assert len(file) == 0
