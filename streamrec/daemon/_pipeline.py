"""A running pipeline: one `ingest`, started again whenever it fails."""

from __future__ import annotations

import asyncio
import errno
import logging
import time

import anyio

import streamrec as sr
from streamrec.daemon._job import Job
from streamrec.daemon._logs import current_pipeline
from streamrec.daemon._sources import SourceCheck
from streamrec.sinks._past_jobs import has_log
from streamrec.storage._retry import Calls, Policy
from streamrec.storage._urls import is_url

_log = logging.getLogger("streamrec")

FIRST_RESTART_SECONDS = 1.0
LONGEST_RESTART_SECONDS = 60.0
_PROVEN_SECONDS = 30.0  # Without a commit, a restarted pipeline counts as failed until it has run this long.


class Pipeline:
    """The HTTP threads read `stats`, `failures` and `problem`."""

    def __init__(self, job: Job, former: Pipeline | None = None) -> None:
        """`former` had this name before the config was reloaded."""
        self.name = job.name
        self.stats = sr.Stats()
        self.failures = 0
        self.job = job
        self._sources = SourceCheck(job, self.stats)
        self._error: str | None = None
        self._started: float | None = None  # Of the present run.
        self._commits_before = 0
        self._had_log: bool = (
            former is not None
            and former.job.output == job.output
            and (former._had_log or former.stats.commits > 0)
        )
        self._ready = False

    @property
    def failed(self) -> bool:
        """Whether it has failed, and has not shown since that it works."""
        started = self._started
        return self._error is not None and (
            started is None
            or (self.stats.commits == self._commits_before and time.monotonic() - started < _PROVEN_SECONDS)
        )

    @property
    def problem(self) -> str | None:
        """Why it is not ready. A quarantined file is no such reason: the rest flows on."""
        if self.failed:
            return f"failed: {self._error}"
        for path, message in self.stats.storage_errors.copy().items():
            return f"storage fails: {path}: {message}"
        return "starting" if self.stats.last_poll_time is None else self._sources.problem

    async def run(self, stop: asyncio.Event) -> None:
        current_pipeline.set(self.name)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._sources.run)
            await self._keep_ingesting(stop)
            tasks.cancel_scope.cancel()
        _log.info("stopped; rows committed: %d", self.stats.rows_written)

    async def _keep_ingesting(self, stop: asyncio.Event) -> None:
        pause = FIRST_RESTART_SECONDS
        while not stop.is_set():
            self._started, self._commits_before = time.monotonic(), self.stats.commits
            try:
                await self._ingest(stop)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                # A user's sink may call sys.exit, or let a cancellation of its own escape.
                await anyio.lowlevel.checkpoint_if_cancelled()
                if isinstance(error, sr.LimitError) and error.option == "max_error_rate":
                    # A restart would forget the rate, and let a trickle of bad records through.
                    self._note_failure(error, "; it stays stopped until the config is reloaded")
                    await stop.wait()
                    return
                if time.monotonic() - self._started > _PROVEN_SECONDS:
                    pause = FIRST_RESTART_SECONDS
                self._note_failure(error, "" if stop.is_set() else f"; starting again in {pause:g} s")
            with anyio.move_on_after(pause):
                await stop.wait()
            pause = min(2 * pause, LONGEST_RESTART_SECONDS)

    def announce_readiness(self) -> None:
        """Log that it has become ready. What keeps it from that is logged where it happens."""
        was_ready, self._ready = self._ready, self.problem is None
        if self._ready and not was_ready:
            token = current_pipeline.set(self.name)
            _log.info("ready")
            current_pipeline.reset(token)

    async def _ingest(self, stop: asyncio.Event) -> None:
        job = self.job
        for gauge in (self.stats.storage_errors, self.stats.unfinished):
            gauge.clear()
        _log.info("starting")
        if job.output and not is_url(job.output):
            await self._refuse_lost_mount(job.output)
        await sr.ingest(
            job.source,
            job.make_sink(),
            job.decoder,
            follow=True,
            stop=stop,
            stats=self.stats,
            sink_retries=None,
            **job.options,
        )

    async def _refuse_lost_mount(self, output: str) -> None:
        """Raise if a log that was there is gone, since a new job would take that for a new destination."""
        try:
            is_there = await Calls(output, Policy().timeout).run(has_log, output)
        except OSError:
            return  # The job reports that, and waits.
        if not is_there and (self._had_log or self.stats.commits):
            raise OSError(errno.ENOTCONN, "the destination has vanished; is it still mounted?", output)
        self._had_log = is_there

    def _note_failure(self, error: BaseException, plan: str) -> None:
        expected = isinstance(error, sr.Error | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        trace = None if expected or message == self._error else error
        self._error, self._started = message, None
        self.failures += 1
        _log.error("failed: %s%s", message, plan, exc_info=trace)
