import datetime
import os

import pytest

import streamrec as sr
from tests.support.commands import run
from tests.support.frames import flip

pa = pytest.importorskip("pyarrow", reason="needs the arrow extra")
pq = pytest.importorskip("pyarrow.parquet")


def columns_of(source, decoder=None):
    (batch,) = sr.read_batches(source, decoder)
    return {name: column.tolist() for name, column in batch.items()}


def test_parquet_becomes_the_shards_that_write_examples_makes(tmp_path):
    table = pa.table({"id": [2**62, None, 3] * 50, "text": ["é", "", None] * 50, "v": [[0.5], [], None] * 50})
    pq.write_table(table, tmp_path / "any name", row_group_size=40)
    assert "150 records" in run("convert", tmp_path / "any name", "--to", tmp_path / "a@4.gz").stdout
    for number, path in enumerate(sr.write_examples(table, tmp_path / "b@4.gz")):
        records = [[r.data for r in sr.read_records(p)] for p in (path, tmp_path / f"a-0000{number}-*")]
        assert records[0] == records[1]
    run("convert", tmp_path / "any name", "--to", tmp_path / "c", "--shuffle")
    ids = columns_of(tmp_path / "c")["id"]
    assert ids != [[2**62], [], [3]] * 50 and sorted(ids) == sorted([[2**62], [], [3]] * 50)


def test_partition_folders_become_columns(tmp_path):
    table = pa.table({"id": [1, 2, 3], "year": [2024, 2025, None], "zip": ["007", "a/b", "10"]})
    pq.write_to_dataset(table, tmp_path / "in", ["year", "zip"])
    (tmp_path / "in" / "_SUCCESS").touch()
    run("convert", tmp_path / "in", "--to", tmp_path / "out")
    expected = {"id": [[1], [2], [3]], "year": [[2024], [2025], []], "zip": [[b"007"], [b"a/b"], [b"10"]]}
    assert columns_of(tmp_path / "out") == expected
    (tmp_path / "in" / "_delta_log").mkdir()
    assert "Delta table" in run("convert", tmp_path / "in", "--to", tmp_path / "new", status=2).stderr


def test_columns_that_an_example_cannot_hold_are_cast_or_left_out(tmp_path):
    time = pa.array([datetime.datetime(2026, 1, 1)], pa.timestamp("ms"))
    pq.write_table(pa.table({"time": time, "big": [[123456789.0]], "xy": [[[1], [2, 3]]]}), tmp_path / "in")
    command = "convert", tmp_path / "in", "--to", tmp_path / "out"
    assert "column 'time'" in run(*command, status=2).stderr
    for wrong in ["--cast", "time"], ["--cast", "time=whatever"], ["--column", "tme"], ["--limit", 1]:
        run(*command, *wrong, status=2)
    assert "column 'big'" in run(*command, "--column", "big", "--cast", "big=int8", status=2).stderr
    assert os.listdir(tmp_path) == ["in"]
    run(*command, "--cast", "time=int64", "--cast", "big=float32", "--feature-list", "xy")
    expected = {"time": [[1767225600000]], "big": [[123456792.0]], "xy": [[[1], [2, 3]]]}
    assert columns_of(tmp_path / "out", sr.SequenceExample()) == expected
    run(*command, "--force", "--column", "big", "--cast", "big=int64")
    assert columns_of(tmp_path / "out") == {"big": [[123456789]]}


def test_a_damaged_parquet_file_is_named_and_nothing_appears(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        pq.write_table(pa.table({"id": range(1000)}), tmp_path / "in" / name, write_page_checksum=True)
    whole = (tmp_path / "in" / "b").read_bytes()
    for damaged in whole[:-20], flip(whole, 2000):
        (tmp_path / "in" / "b").write_bytes(damaged)
        errors = run("convert", tmp_path / "in", "--to", tmp_path / "out@2", status=1).stderr
        assert f"{tmp_path}/in/b: it cannot be read as Parquet" in errors
    assert os.listdir(tmp_path) == ["in"]
