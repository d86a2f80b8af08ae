"""The process's shared threads: for computing, for users' functions, and for calls that may block.

They are daemon threads, so a hung read cannot hold up exit. They start on demand, end when idle, and a
forked child makes its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

_T = TypeVar("_T")
_P = ParamSpec("_P")

_IDLE_SECONDS = 10.0
_SYSTEM_ROOT = Path("/")


def usable_cores() -> int:
    """The number of cores that this process may run on, and that its container's CPU quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cpu_quotas(_SYSTEM_ROOT)])


@functools.cache
def _cpu_quotas(root: Path) -> list[int]:
    """The CPU quotas of this process's control groups and of the groups above them, in whole cores."""
    try:
        memberships = (root / "proc/self/cgroup").read_bytes().splitlines()
    except OSError:
        return []
    quotas = []
    for line in memberships:
        _, controllers, group = os.fsdecode(line).split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 has a hierarchy for each set of controllers. Version 2 has one, and names no controller.
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(group.lstrip("/"))
        for part in (own, *own.parents):  # A container may see its own group at the top of the hierarchy.
            folder = root / "sys/fs/cgroup" / controllers / part
            with contextlib.suppress(OSError, ValueError):  # With no quota, version 2 has the word "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


class ThreadPool(Executor):
    """A bounded pool of daemon threads."""

    def __init__(self, name: str, max_threads: int) -> None:
        self._name = name
        self._max_threads = max_threads
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def allow(self, threads: int) -> None:
        """Raise the bound to at least `threads`."""
        self._max_threads = max(self._max_threads, threads)

    @property
    def crowded(self) -> bool:
        """Whether jobs are waiting for a thread."""
        return self._unfinished > self._max_threads

    def start(self, job: Callable[[], object]) -> None:
        """Run a job that reports its own outcome and raises nothing."""
        with self._lock:
            self._unfinished += 1
            needs_thread = self._threads < min(self._unfinished, self._max_threads)
            self._threads += needs_thread
        self._jobs.put(job)
        if needs_thread:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future: Future[_T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        self.start(job)
        return future

    def run(self, function: Callable[..., _T], *args: object) -> asyncio.Future[_T]:
        """Call `function` on a thread. Cancelling the result abandons a call that has begun."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self.start(lambda: call_into(future, function, args))
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def call_into(future: asyncio.Future[_T], function: Callable[..., _T], args: tuple[object, ...]) -> None:
    """On a thread: call `function`, and pass its outcome to a future of an event loop."""
    if future.cancelled():
        return
    outcome: tuple[Callable[[Any], None], object]
    try:
        outcome = future.set_result, function(*args)
    except StopIteration as error:  # A future refuses this one, and would stay pending.
        wrapped = RuntimeError("a function run on a worker raised StopIteration")
        wrapped.__cause__ = error
        outcome = future.set_exception, wrapped
    except BaseException as error:
        outcome = future.set_exception, error
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
        future.get_loop().call_soon_threadsafe(_settle, future, *outcome)


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], value: object) -> None:
    if not future.done():
        setter(value)


compute_pool = ThreadPool("streamrec-worker", usable_cores())
# Users' functions may block, or read streams themselves, so they must not hold up the pool above.
user_code_pool = ThreadPool("streamrec-user", max(usable_cores(), 16))
io_pool = ThreadPool("streamrec-io", 48)
