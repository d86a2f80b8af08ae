"""A checkpoint stream's threads. Its reads may hang, so they are not the threads that decode records."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from streamrec._threads import call_into, user_code_pool

_T = TypeVar("_T")

_GRACE_SECONDS = 0.5


class Workers:
    """Runs up to `limit` jobs at once, lowest priority number first.

    Jobs queue here and not on the event loop, so a thread that ends one takes the next without waiting.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._queue: list[tuple[int, int, asyncio.Future[Any], Callable[..., Any], tuple[object, ...]]] = []
        self._arrivals = itertools.count()
        self._running = 0

    def run(self, function: Callable[..., _T], *args: object, priority: int = 0) -> asyncio.Future[_T]:
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        with self._lock:
            heapq.heappush(self._queue, (priority, next(self._arrivals), future, function, args))
            has_room = self._running < self._limit
            self._running += has_room
        if has_room:
            user_code_pool.start(self._work)
        return future

    async def stop(self) -> None:
        """Drop queued jobs, and give running ones a moment to end."""
        with self._lock:
            self._queue.clear()
        with anyio.move_on_after(_GRACE_SECONDS, shield=True):
            while self._running:
                await anyio.sleep(0.0005)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._queue:
                self._running -= 1
                return False
            _, _, future, function, args = heapq.heappop(self._queue)
        call_into(future, function, args)
        return True
