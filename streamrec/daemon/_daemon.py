"""The process: its pipelines, its pages, and the signals that reload and stop it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import NamedTuple

import anyio

from streamrec._errors import printable
from streamrec._threads import user_code_pool
from streamrec.daemon._config import Config, ConfigError, load_config
from streamrec.daemon._http import Reply, serving
from streamrec.daemon._logs import set_up_logs
from streamrec.daemon._metrics import CONTENT_TYPE, Metrics
from streamrec.daemon._overlaps import overlaps
from streamrec.daemon._pipeline import Pipeline
from streamrec.daemon._variables import hide
from streamrec.storage._retry import Calls

_log = logging.getLogger("streamrec")

STUCK_SECONDS = 30.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DRAIN_SHARE = 0.8  # Of the shutdown timeout. The rest is for sinks to abort and close.
_CHECK_SECONDS = 3.0


def checked_config(path: Path) -> Config:
    """Load a config, and refuse pipelines whose places overlap. Storage that is down passes."""
    config, problems = load_config(path), []

    async def check_all() -> None:
        calls = (Calls(job.name, _CHECK_SECONDS).run(overlaps, job, config.jobs) for job in config.jobs)
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            problems.extend(answer if isinstance(answer, list) else [])

    asyncio.run(check_all())
    if problems:
        raise ConfigError(problems)
    return config


class _Running(NamedTuple):
    pipeline: Pipeline
    stop: asyncio.Event
    scope: anyio.CancelScope
    ended: asyncio.Event


class Daemon:
    def __init__(self, config: Config, address: tuple[str, int] | None = None) -> None:
        """`address` overrides the config's."""
        self._config = config
        self._address = address or config.address
        self._pipelines = [
            Pipeline(job) for job in config.jobs if not job.is_paused
        ]  # Replaced, not changed.
        self._running: dict[str, _Running] = {}
        self._metrics = Metrics(lambda: self._pipelines)
        self._stop = asyncio.Event()
        self._hangup = asyncio.Event()
        self._heartbeat = time.monotonic()

    def run(self) -> None:
        """Return after SIGTERM or SIGINT. Call it on the main thread, as the process's last act."""
        set_up_logs(self._config.log_format, self._config.log_level)
        pages = {"/metrics": self._metrics_page, "/healthz": self._health, "/readyz": self._readiness}
        with serving(self._address, pages) as url:
            asyncio.run(self._run(url))

    async def _run(self, url: str) -> None:
        self._catch_signals(asyncio.get_running_loop())
        _log.info("listening on %s", url)
        async with anyio.create_task_group() as self._tasks:
            self._start(self._pipelines)
            async with anyio.create_task_group() as reloading:
                reloading.start_soon(self._reload_on_hangups)
                while not self._stop.is_set():
                    self._heartbeat = time.monotonic()
                    for pipeline in self._pipelines:
                        pipeline.announce_readiness()
                    with anyio.move_on_after(1):
                        await self._stop.wait()
                reloading.cancel_scope.cancel()
            _log.info("stopping: committing what has been written")
            await self._end(list(self._running))

    def _start(self, pipelines: list[Pipeline]) -> None:
        async def run(running: _Running) -> None:
            with running.scope:
                await running.pipeline.run(running.stop)
            if running.scope.cancel_called:
                _log.warning("it did not stop in time; the next start goes on from its last commit")
            running.ended.set()

        for pipeline in pipelines:
            if pipeline.name not in self._running:
                running = _Running(pipeline, asyncio.Event(), anyio.CancelScope(), asyncio.Event())
                self._running[pipeline.name] = running
                self._tasks.start_soon(run, running)
        for job in self._config.jobs:
            if job.is_paused:
                _log.warning("the pipeline %s is paused", job.name)

    async def _end(self, names: list[str]) -> None:
        """Let these pipelines commit, and cut off any that takes too long."""
        deadline = anyio.current_time() + _DRAIN_SHARE * self._config.shutdown_timeout
        for name in names:
            self._running[name].stop.set()
            self._running[name].scope.deadline = deadline
        for name in names:
            await self._running[name].ended.wait()
            del self._running[name]

    async def _reload_on_hangups(self) -> None:
        while True:
            await self._hangup.wait()
            self._hangup.clear()
            try:
                config = await user_code_pool.run(checked_config, self._config.path)
            except Exception as error:
                for problem in error.problems if isinstance(error, ConfigError) else [repr(error)]:
                    _log.error("not reloaded, and the old config stays: %s: %s", self._config.path, problem)
                self._metrics.count_reload(is_good=False)
            else:
                await self._apply(config)
                self._metrics.count_reload(is_good=True)

    async def _apply(self, config: Config) -> None:
        """Restart the pipelines that have changed or failed. The others never notice."""
        if config.address != self._config.address:
            _log.warning("server.listen has changed, which takes effect only at a restart")
        self._config = config
        set_up_logs(config.log_format, config.log_level)
        old = {pipeline.name: pipeline for pipeline in self._pipelines}
        jobs = [job for job in config.jobs if not job.is_paused]
        kept = {
            job.name: same
            for job in jobs
            if (same := old.get(job.name)) and same.job.definition == job.definition and not same.failed
        }
        await self._end(
            [name for name in old if name not in kept]
        )  # First, as a destination may change hands.
        self._pipelines = [kept.get(job.name) or Pipeline(job, old.get(job.name)) for job in jobs]
        self._start(self._pipelines)
        counts = len(kept), len(old) - len(kept), len(jobs) - len(kept)
        _log.info("reloaded; pipelines unchanged: %d, stopped: %d, started: %d", *counts)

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

        def on_hangup(number: int, frame: object) -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._hangup.set)

        for number in _STOP_SIGNALS:
            signal.signal(number, on_signal)
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, on_hangup)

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
        lines = (printable(f"{name}: {hide(problem or 'ok')}") + "\n" for name, problem in problems.items())
        return Reply(503 if any(problems.values()) else 200, "".join(lines).encode())


def _exit_now() -> None:
    """Users' code holds up the exit. Commits are atomic, so this is as safe as any kill."""
    # On another thread, since a full pipe would block the log too.
    message = "the shutdown timeout has run out; the next start goes on from the last commit"
    farewell = threading.Thread(target=_log.warning, args=(message,), daemon=True)
    farewell.start()
    farewell.join(0.5)
    os._exit(0)
