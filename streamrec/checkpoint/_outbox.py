"""Tensors that are being loaded or wait for the consumer, within a limit on their bytes."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any


class Budget:
    """Bytes read or decoded, and not yet delivered. It lives on the event loop."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._waiters: list[tuple[Callable[[], bool], asyncio.Future[None]]] = []

    async def until(self, attempt: Callable[[], bool]) -> None:
        """Wait until `attempt` succeeds. Attempts are made in order of arrival, after every change."""
        if not attempt():
            future = asyncio.get_running_loop().create_future()
            self._waiters.append((attempt, future))
            await future

    def release(self, nbytes: int = 0) -> None:
        """Give bytes back, or just note that what waiters depend on has changed."""
        self.used -= nbytes
        waiting, self._waiters = self._waiters, []
        for waiter in waiting:
            attempt, future = waiter
            if future.done():
                continue
            if attempt():
                future.set_result(None)
            else:
                self._waiters.append(waiter)


class Wakeup:
    """Lets one task sleep until another has news for it. Cancelling the sleeper loses nothing."""

    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None

    async def wait(self, timeout: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._future = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, self.notify)
        try:
            await self._future
        finally:
            self._future = None
            if timer is not None:
                timer.cancel()

    def notify(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)


class Outbox:
    """Results on their way to the consumer, in order. Each is the future of a list of items."""

    def __init__(self, budget: Budget, depth: int) -> None:
        self.budget = budget
        self._depth = depth
        self._results: deque[asyncio.Future[list[Any]]] = deque()
        self._costs: dict[asyncio.Future[list[Any]], int] = {}
        self._news = Wakeup()
        self._ended = False

    async def room(self, nbytes: int) -> None:
        """Wait until a result that takes `nbytes` more may be started. An empty outbox takes any."""
        budget = self.budget
        await budget.until(
            lambda: (
                not self._results
                or (len(self._results) < self._depth and budget.used + nbytes <= budget.limit)
            )
        )

    def put(self, result: asyncio.Future[list[Any]], nbytes: int = 0) -> None:
        """Queue a result. Delivering it releases `nbytes`."""
        self.budget.used += nbytes
        self._costs[result] = nbytes
        self._results.append(result)
        result.add_done_callback(self._on_done)

    def end(self, error: BaseException | None = None) -> None:
        """Nothing follows but the error, if there is one."""
        if error is not None:
            result = asyncio.get_running_loop().create_future()
            result.set_exception(error)
            self.put(result)
        self._ended = True
        self._news.notify()

    def discard(self) -> None:
        """Drop what was not delivered, and the work on it that has not begun."""
        for result in self._results:
            result.cancel()
        self._results.clear()
        self._costs.clear()
        self.end()

    async def get(self) -> list[Any] | None:
        """The next result, or None at the end. Cancelling the call loses nothing."""
        if self._results and self._results[0].done():
            await asyncio.sleep(0)  # The readers must have their turn, however far ahead they are.
        while not (self._results and self._results[0].done()):
            if self._ended and not self._results:
                return None
            await self._news.wait()
        result = self._results.popleft()
        self.budget.release(self._costs.pop(result))
        return result.result()

    def _on_done(self, result: asyncio.Future[list[Any]]) -> None:
        if not result.cancelled():
            result.exception()  # Marks it as seen: the consumer may leave before reaching it.
        if self._results and self._results[0] is result:
            self._news.notify()
