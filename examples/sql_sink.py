"""Stream records into an SQL database exactly once: rows and cursor go into one transaction.

    python examples/sql_sink.py 'incoming/*.tfrecord' events.db

Records have an int64 `id` and may have a `text`. Kill it at any moment and run it again.
It uses SQLite; any database with transactions works the same way.
"""

import asyncio
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import streamrec as sr

FEATURES = {"id": sr.Fixed("int64"), "text": sr.Nullable("string")}


class SqlSink(sr.Sink):
    def __init__(self, path):
        self._path = path
        self._db = None
        self._stored = None
        # One thread runs calls in order, so `abort` waits for a `commit` that a timeout left running.
        self._thread = ThreadPoolExecutor(1)

    async def open(self, context):
        await self._run(self._open)
        return None if self._stored is None else sr.Cursor.from_json(self._stored)

    async def write(self, batch):
        await self._run(self._write, batch)

    async def commit(self, cursor):
        await self._run(self._commit, cursor)

    async def abort(self):
        await self._run(self._disconnect)

    async def close(self):
        await self._run(self._disconnect)
        self._thread.shutdown(wait=False)

    def is_retryable(self, error):
        busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
        return busy or super().is_retryable(error)

    async def _run(self, function, *args):
        await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def _open(self):
        self._db = sqlite3.connect(self._path)
        self._db.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE IF NOT EXISTS events (id INTEGER, text TEXT);
            CREATE TABLE IF NOT EXISTS progress (job TEXT PRIMARY KEY, cursor TEXT);
            INSERT OR IGNORE INTO progress VALUES ('events', NULL);
        """)
        (self._stored,) = self._db.execute("SELECT cursor FROM progress WHERE job = 'events'").fetchone()

    def _write(self, batch):
        rows = zip(batch["id"].tolist(), batch["text"].tolist(), strict=True)
        self._db.executemany("INSERT INTO events VALUES (?, ?)", rows)  # This begins a transaction.

    def _commit(self, cursor):
        text = cursor.to_json()
        # Comparing with the cursor that we started from keeps a second writer from repeating our rows.
        update = "UPDATE progress SET cursor = ? WHERE job = 'events' AND cursor IS ?"
        if self._db.execute(update, (text, self._stored)).rowcount != 1:
            raise sr.SinkError("another writer has committed", path=str(self._path))
        self._db.commit()
        self._stored = text

    def _disconnect(self):
        db, self._db = self._db, None
        if db is not None:
            db.close()  # This rolls back what was not committed.


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    stats = asyncio.run(sr.ingest(sys.argv[1], SqlSink(sys.argv[2]), FEATURES, commit_interval=1))
    print(f"{stats.rows_written} rows in {stats.commits} commits")
