import contextlib
import runpy
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import streamrec as sr
from streamrec.pipeline._cursor import sequence_cursor
from streamrec.testing import check_sink
from tests.support.sinks import append

SCRIPT = str(Path(__file__).parents[2] / "examples" / "sql_sink.py")


def rows_in(database):
    with contextlib.closing(sqlite3.connect(database)) as db:
        return db.execute("SELECT id, text FROM events").fetchall()


def columns(numbers):
    return {"id": numbers, "text": ["x"] * len(numbers)}


@pytest.mark.anyio
async def test_it_keeps_the_contract(tmp_path):
    sink, database = runpy.run_path(SCRIPT)["SqlSink"], tmp_path / "events.db"
    await check_sink(lambda: sink(database), lambda: [n for n, _ in rows_in(database)], make_columns=columns)


@pytest.mark.anyio
async def test_a_second_writer_repeats_nothing(tmp_path):
    first, second = (runpy.run_path(SCRIPT)["SqlSink"](tmp_path / "events.db") for _ in range(2))
    for sink in (first, second):
        await sink.open(sr.SinkContext())
    await first.write(sr.Batch(columns([1])))
    await first.commit(sequence_cursor("", 1))
    await second.write(sr.Batch(columns([1])))
    with pytest.raises(sr.SinkError, match="another writer"):
        await second.commit(sequence_cursor("", 1))
    for sink in (first, second):
        await sink.close()
    assert rows_in(tmp_path / "events.db") == [(1, "x")]


def test_a_second_run_adds_only_what_is_new(tmp_path):
    source, database = append(tmp_path / "in.tfrecord", [0, 1]), tmp_path / "events.db"
    command = [sys.executable, SCRIPT, source, database]
    assert subprocess.check_output(command, text=True).startswith("2 rows")
    append(source, [2], text=b"'); DROP TABLE events; --")
    assert subprocess.check_output(command, text=True).startswith("1 rows")
    assert rows_in(database) == [(0, None), (1, None), (2, "'); DROP TABLE events; --")]
