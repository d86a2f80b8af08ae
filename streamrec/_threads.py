"""The process's shared threads: for computing, for storage, for users' functions, and for waiting on pipes.

No stream may starve another. So the pools whose calls may take for ever have no bound of their own, and in
the others a call that has been abandoned gives up its place.

They are daemon threads, so a hung call cannot hold up exit. They start on demand, end when idle, and a
forked child makes its own.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import functools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

_T = TypeVar("_T")
_P = ParamSpec("_P")

_IDLE_SECONDS = 10.0
_SYSTEM_ROOT = Path("/")
_MOST_REPLACED_THREADS = 256
_EXIT_LOOK_SECONDS = 0.25
_EXIT_MOST_SECONDS = 30.0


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
    """A pool of daemon threads."""

    def __init__(self, name: str, max_threads: int = sys.maxsize) -> None:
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
        self._abandoned = 0
        self._busy: set[int] = set()  # The identifiers of the threads that are inside a job.

    def allow(self, threads: int) -> None:
        """Raise the bound to at least `threads`."""
        self._max_threads = max(self._max_threads, threads)

    @property
    def _bound(self) -> int:
        return self._max_threads + min(self._abandoned, _MOST_REPLACED_THREADS)

    @property
    def crowded(self) -> bool:
        """Whether jobs are waiting for a thread."""
        return self._unfinished > self._bound

    def start(self, job: Callable[[], object]) -> None:
        """Run a job that reports its own outcome and raises nothing."""
        with self._lock:
            self._unfinished += 1
        self._jobs.put(job)
        self._grow()

    def _grow(self) -> None:
        with self._lock:
            needs_thread = self._threads < min(self._unfinished, self._bound)
            self._threads += needs_thread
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
        is_running = is_abandoned = False

        def job() -> None:
            nonlocal is_running
            is_running = True
            call_into(future, function, args)
            with self._lock:
                is_running = False
                self._abandoned -= is_abandoned

        def replace_if_abandoned(done: asyncio.Future[_T]) -> None:
            nonlocal is_abandoned
            if done.cancelled():
                with self._lock:
                    is_abandoned = is_running
                    self._abandoned += is_abandoned
                self._grow()

        future.add_done_callback(replace_if_abandoned)
        self.start(job)
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._run_job(self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return

    def _run_job(self, job: Callable[[], object]) -> None:
        self._busy.add(threading.get_ident())
        try:
            job()
        finally:
            self._busy.discard(threading.get_ident())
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
io_pool = ThreadPool("streamrec-io", 48)
# Users' functions may hang, or read streams themselves. Each stream runs at most `workers` of them at once.
user_code_pool = ThreadPool("streamrec-user")
# A pipe or socket may be quiet for ever. Each one that is being read has one call here.
waiting_pool = ThreadPool("streamrec-wait")


@atexit.register
def _leave_native_code() -> None:
    """At exit, wait for the calls that are still computing.

    Python ends a daemon thread at the moment when it asks for the GIL. If it asks from inside C++ code, such
    as an operation of PyTorch, the whole process aborts. So a call that takes long gets SystemExit, which
    ends it once that operation has returned. A call that uses no CPU is hung, and is left behind.
    """
    deadline = time.monotonic() + _EXIT_MOST_SECONDS
    looked, cpu_seconds = time.monotonic(), time.process_time()
    while (busy := user_code_pool._busy | compute_pool._busy) and time.monotonic() < deadline:
        time.sleep(0.01)
        if time.monotonic() - looked > _EXIT_LOOK_SECONDS:
            for thread in map(ctypes.c_ulong, busy):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            if time.process_time() - cpu_seconds < _EXIT_LOOK_SECONDS / 25:
                return
            looked, cpu_seconds = time.monotonic(), time.process_time()
