"""Running `ingest` again and again, or following, into a sink that keeps ids and its cursor in memory."""

import asyncio
import contextlib

import streamrec as sr
from tests.support.shards import ID, stored


class Memory(sr.Sink):
    def __init__(self, cursor=None):
        self.ids, self.cursor, self._written = [], cursor, []

    async def open(self, context):
        return self.cursor

    async def write(self, batch):
        self._written += batch["id"].tolist()

    async def commit(self, cursor):
        self.ids, self.cursor, self._written = self.ids + self._written, stored(cursor), []

    async def abort(self):
        self._written = []

    @property
    def states(self):
        return {name: file.state for name, file in self.cursor.files.items()}

    async def run(self, source, **options):
        """The ids that one more run commits."""
        before = len(self.ids)
        self.stats = await sr.ingest(source, self, ID, **options)
        return sorted(self.ids[before:])

    @contextlib.asynccontextmanager
    async def following(self, source, **options):
        stop, self.stats = asyncio.Event(), sr.Stats()
        quick = {"poll_interval": 0.002, "max_latency": 0, "commit_interval": 0}
        self._job = asyncio.create_task(
            sr.ingest(source, self, ID, follow=True, stop=stop, stats=self.stats, **quick | options)
        )
        try:
            yield self
        finally:
            stop.set()
            await self._job

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                if self._job.done():
                    raise AssertionError(f"the job has ended: {self._job.result()}")
                await asyncio.sleep(0.001)

    async def caught_up(self):
        """Wait until the job has seen the folder as it is, and has read all that it does not hold back."""
        stats, quiet = self.stats, 0
        while quiet < 3:
            latest = stats.last_poll_time
            await self.until(lambda: stats.last_poll_time != latest)  # noqa: B023
            quiet = quiet + 1 if stats.backlog_files <= len(stats.held) else 0
