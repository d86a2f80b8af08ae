"""The contract check passes good sinks and catches broken ones."""

import asyncio
from types import SimpleNamespace

import pytest

import streamrec as sr
from streamrec.testing import check_sink
from tests.support.sinks import FORMATS, make_sink, visible_ids

pytestmark = pytest.mark.anyio


class Good(sr.Sink):
    def __init__(self, store):
        self.store, self.pending = store, []

    async def open(self, context):
        return self.store.cursor and sr.Cursor.from_json(self.store.cursor)

    async def write(self, batch):
        self.pending += batch["id"].tolist()

    async def commit(self, cursor):
        await asyncio.sleep(0.001)
        self.flush()
        self.store.cursor = cursor.to_json()
        await asyncio.sleep(0)

    async def abort(self):
        self.pending = []

    def flush(self):
        self.store.rows, self.pending = self.store.rows + self.pending, []


class KeepsAbortedRows(Good):
    async def abort(self):
        pass


class WritesThrough(Good):
    async def write(self, batch):
        self.store.rows += batch["id"].tolist()


class KeepsOnlyTheLastBatch(Good):
    async def write(self, batch):
        self.pending = batch["id"].tolist()


class ForgetsTheCursor(Good):
    async def open(self, context):
        return None


class StoresTheCursorOnWrite(Good):
    async def write(self, batch):
        await super().write(batch)
        self.store.cursor = batch.cursor.to_json()


class SkipsEmptyCommits(Good):
    async def commit(self, cursor):
        if self.pending:
            await super().commit(cursor)


class FlushesOnClose(Good):
    async def close(self):
        self.flush()


class ClearsOnOpen(Good):
    async def open(self, context):
        self.store.rows = []
        return await super().open(context)


class CommitsInTwoSteps(Good):
    async def commit(self, cursor):
        await asyncio.sleep(0)
        self.flush()
        await super().commit(cursor)


async def check(kind, **options):
    store = SimpleNamespace(rows=[], cursor=None)
    await check_sink(lambda: kind(store), lambda: store.rows, **options)
    return store


async def test_a_good_sink_passes():
    assert len((await check(Good)).rows) > 20


@pytest.mark.parametrize("format", FORMATS)
async def test_the_built_in_sinks_pass(format, tmp_path):
    if format == "parquet":
        pytest.importorskip("pyarrow", reason="needs the arrow extra")
    await check_sink(lambda: make_sink(format, tmp_path), lambda: visible_ids(tmp_path))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (KeepsAbortedRows, "after a commit, rows are repeated"),
        (WritesThrough, "after an abort .* never committed"),
        (KeepsOnlyTheLastBatch, "committed rows are missing"),
        (ForgetsTheCursor, "open returned None"),
        (StoresTheCursorOnWrite, "open returned <Cursor"),
        (SkipsEmptyCommits, "after a commit without rows"),
        (FlushesOnClose, "after a close without a commit"),
        (ClearsOnOpen, "committed rows are missing"),
        (CommitsInTwoSteps, "cancelled at await number 2"),
    ],
)
async def test_a_broken_sink_is_caught(kind, message):
    with pytest.raises(AssertionError, match=message):
        await check(kind)


async def test_at_least_once_allows_repeats_but_no_loss():
    rows = []

    async def function(batch):
        rows.extend(batch["n"])

    async def read_back():
        return rows

    await check_sink(lambda: function, read_back, exactly_once=False, make_columns=lambda n: {"n": n})
    for kind in (KeepsOnlyTheLastBatch, StoresTheCursorOnWrite):
        with pytest.raises(AssertionError):
            await check(kind, exactly_once=False)
