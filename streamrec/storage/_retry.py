"""Deadlines and retries for calls to storage."""

from __future__ import annotations

import asyncio
import errno
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from streamrec._threads import io_pool
from streamrec.storage._urls import is_url

_T = TypeVar("_T")
_P = ParamSpec("_P")

_DEFAULT_RETRIES = 8
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_RETRYABLE = frozenset(
    {
        errno.EAGAIN, errno.EBUSY, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EIO, errno.EMFILE,
        errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.ENFILE, errno.ENOTCONN, errno.ESTALE,
    }
)  # fmt: skip

MAX_HUNG_PER_FILE = 2
_MAX_REPLACED_THREADS = 256
_SPARE_THREADS = 32

_jitter = random.Random()  # Not the shared generator, which users seed.


class FileChanged(OSError):
    """A file was replaced while it was being read. Going on would mix two contents."""

    @classmethod
    def at(cls, path: str) -> FileChanged:
        return cls(errno.ESTALE, "the file was replaced while it was being read", path)


class StorageTimeout(TimeoutError):
    """Its own class, since asyncio's futures copy a plain TimeoutError and lose its file name."""


@dataclass(frozen=True)
class Policy:
    """`timeout` is for one call, and `retries` for failures in a row. None means no limit."""

    timeout: float | None = 60
    retries: int | None = _DEFAULT_RETRIES
    on_retry: Callable[[str, OSError], None] | None = None

    @property
    def brisk_seconds(self) -> float:
        """Requests grow only while they take less, or on a thin link they would outgrow the deadline."""
        return (self.timeout or 60) / 16

    def pause_after(self, error: OSError, attempt: int, path: str) -> float:
        """Seconds to wait after failure number `attempt`, from 0. Raises `error` if it is the last."""
        # A mount that has failed is an empty folder while it is mounted again.
        remounting = (
            isinstance(error, FileNotFoundError) and 0 < attempt < _DEFAULT_RETRIES and not is_url(path)
        )
        if not (is_retryable(error) or remounting) or (self.retries is not None and attempt >= self.retries):
            raise error
        if self.on_retry:
            self.on_retry(path, error)
        return backoff(attempt)


def is_retryable(error: BaseException) -> bool:
    """Whether the same call may work later."""
    if not isinstance(error, OSError) or isinstance(error, FileChanged):
        return False
    return isinstance(error, TimeoutError | ConnectionError) or error.errno in _RETRYABLE


def backoff(attempt: int) -> float:
    """Seconds to wait after failure number `attempt`, from 0."""
    return min(_FIRST_PAUSE * 2.0 ** min(attempt, 16), _LONGEST_PAUSE) * _jitter.uniform(0.75, 1.0)


async def retrying(call: Callable[[], Awaitable[_T]], policy: Policy, path: str) -> _T:
    attempt = 0
    while True:
        try:
            return await call()
        except OSError as error:
            await asyncio.sleep(policy.pause_after(error, attempt, path))
        attempt += 1


def retrying_blocking(call: Callable[[], _T], policy: Policy, path: str) -> _T:
    attempt = 0
    while True:
        try:
            return call()
        except OSError as error:
            time.sleep(policy.pause_after(error, attempt, path))
        attempt += 1


async def within(timeout: float | None, path: str, call: Awaitable[_T]) -> _T:
    """Await `call`, or raise a TimeoutError that names `path`."""
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await call
    except TimeoutError:
        if not deadline.expired():
            raise
    raise StorageTimeout(errno.ETIMEDOUT, f"storage gave no answer in {timeout:g} s (io_timeout)", path)


class _HungCalls:
    """Counts the calls that were given up on and still hold a thread."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.by_path: Counter[str] = Counter()

    def add(self, path: str, call: Future[Any]) -> None:
        with self._lock:
            self.by_path[path] += 1
            io_pool.allow(_SPARE_THREADS + min(self.by_path.total(), _MAX_REPLACED_THREADS))
        call.add_done_callback(lambda _: self._remove(path))

    def _remove(self, path: str) -> None:
        with self._lock:
            self.by_path[path] -= 1
            if self.by_path[path] <= 0:
                del self.by_path[path]


_hung = _HungCalls()


class Calls(Executor):
    """Runs one file's blocking calls on the I/O threads, one at a time and each under a deadline.

    A thread cannot be interrupted, so a call that hangs keeps its thread. The pool gets another in its
    place, and a file on which too many calls hang is refused more until one of them returns.
    """

    def __init__(self, path: str, timeout: float | None, *, part: int | None = None) -> None:
        self._path = path
        self._key = path if part is None else f"{path}\0{part}"  # Ranges are read, and hang, side by side.
        self._timeout = timeout
        self._latest: Future[Any] | None = None

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        if self._timeout is not None and _hung.by_path[self._key] >= MAX_HUNG_PER_FILE:
            raise StorageTimeout(errno.ETIMEDOUT, "earlier calls to storage still hang", self._path)
        self._latest = future = io_pool.submit(fn, *args, **kwargs)
        return future

    async def wait(self, call: Awaitable[_T]) -> _T:
        """Await something that runs on this executor."""
        try:
            return await within(self._timeout, self._path, call)
        except TimeoutError as error:
            self._give_up(self._key)
            if type(error) is TimeoutError and error.errno:  # From the system, as on a soft NFS mount.
                raise StorageTimeout(error.errno, error.strerror, self._path) from None
            raise
        except asyncio.CancelledError:
            self._give_up("")  # It holds a thread, but says nothing about the file.
            raise

    async def run(self, function: Callable[..., _T], *args: object) -> _T:
        return await self.wait(asyncio.wrap_future(self.submit(function, *args)))

    def _give_up(self, path: str) -> None:
        call, self._latest = self._latest, None
        if call and not call.cancel() and not call.done():
            _hung.add(path, call)
