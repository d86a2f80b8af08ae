"""The process: its pipelines, its pages, and stopping on a signal."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time

import anyio

from streamrec._errors import printable
from streamrec.daemon._config import Config, ConfigError
from streamrec.daemon._http import Reply, serving
from streamrec.daemon._logs import set_up_logs
from streamrec.daemon._metrics import CONTENT_TYPE, Metrics
from streamrec.daemon._pipeline import Pipeline
from streamrec.storage._retry import Calls

_log = logging.getLogger("streamrec")

STUCK_SECONDS = 30.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DRAIN_SHARE = 0.8  # Of the shutdown timeout. The rest is for sinks to abort and close.
_CHECK_SECONDS = 3.0


def check_storage(config: Config) -> None:
    """Refuse a pipeline that would read its own output. Storage that is down now passes."""
    problems = []

    async def check_all() -> None:
        calls = (Calls(job.name, _CHECK_SECONDS).run(job.reads_its_output) for job in config.jobs)
        for job, answer in zip(
            config.jobs, await asyncio.gather(*calls, return_exceptions=True), strict=True
        ):
            if answer is True:
                problems.append(
                    f"pipelines.{job.name}: its source would list its output: write somewhere else"
                )

    asyncio.run(check_all())
    if problems:
        raise ConfigError(problems)


class Daemon:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._pipelines = [Pipeline(job) for job in config.jobs]
        self._metrics = Metrics(self._pipelines)
        self._stop = asyncio.Event()
        self._heartbeat = time.monotonic()

    def run(self) -> None:
        """Return after SIGTERM or SIGINT. Call it on the main thread, as the process's last act."""
        set_up_logs(self._config.log_format, self._config.log_level)
        pages = {"/metrics": self._metrics_page, "/healthz": self._health, "/readyz": self._readiness}
        with serving(self._config.address, pages) as url:
            asyncio.run(self._run(url))

    async def _run(self, url: str) -> None:
        self._catch_signals(asyncio.get_running_loop())
        _log.info("listening on %s", url)
        with anyio.CancelScope() as draining:
            async with anyio.create_task_group() as tasks:
                for pipeline in self._pipelines:
                    tasks.start_soon(pipeline.run, self._stop)
                while not self._stop.is_set():
                    self._heartbeat = time.monotonic()
                    for pipeline in self._pipelines:
                        pipeline.announce_readiness()
                    with anyio.move_on_after(1):
                        await self._stop.wait()
                _log.info("stopping: committing what has been written")
                draining.deadline = anyio.current_time() + _DRAIN_SHARE * self._config.shutdown_timeout
        if draining.cancel_called:
            _log.warning("a pipeline did not stop in time; the next start goes on from its last commit")

    def _catch_signals(self, loop: asyncio.AbstractEventLoop) -> None:
        # Not the loop's handlers, which a sink that blocks the loop would keep from running.
        def on_signal(number: int, frame: object) -> None:
            for other in _STOP_SIGNALS:  # A second signal ends the process at once, which loses nothing.
                signal.signal(other, signal.SIG_DFL)
            timer = threading.Timer(self._config.shutdown_timeout, _exit_now)
            timer.daemon = True
            timer.start()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._stop.set)

        for number in _STOP_SIGNALS:
            signal.signal(number, on_signal)

    def _metrics_page(self) -> Reply:
        return Reply(200, self._metrics.render(), CONTENT_TYPE)

    def _health(self) -> Reply:
        """Only what a restart of the process would cure."""
        silence = time.monotonic() - self._heartbeat
        if silence > STUCK_SECONDS and not self._stop.is_set():
            return Reply(503, f"the event loop has been blocked for {silence:.0f} s\n".encode())
        return Reply(200, b"ok\n")

    def _readiness(self) -> Reply:
        problems = {p.name: "stopping" if self._stop.is_set() else p.problem for p in self._pipelines}
        lines = (printable(f"{name}: {problem or 'ok'}") + "\n" for name, problem in problems.items())
        return Reply(503 if any(problems.values()) else 200, "".join(lines).encode())


def _exit_now() -> None:
    """Users' code holds up the exit. Commits are atomic, so this is as safe as any kill."""
    # On another thread, since a full pipe would block the log too.
    message = "the shutdown timeout has run out; the next start goes on from the last commit"
    farewell = threading.Thread(target=_log.warning, args=(message,), daemon=True)
    farewell.start()
    farewell.join(0.5)
    os._exit(0)
