"""A commit log driven from the event loop."""

from __future__ import annotations

import asyncio
import collections
import itertools
import random
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from streamrec._errors import SinkError
from streamrec._threads import call_into, io_pool
from streamrec.commit._commit_log import CommitLog
from streamrec.commit._commit_log_format import LogState
from streamrec.commit._commit_log_reader import load, unpublished
from streamrec.commit._delta_log import DELTA_FORMAT
from streamrec.commit._destination import Destination
from streamrec.commit._destination_lock import LockKind, WriterLock

if TYPE_CHECKING:
    from streamrec.pipeline._cursor import Cursor

_T = TypeVar("_T")

LEASE_TIMEOUT = 30.0
_LOCK_ATTEMPTS = 5
_LOCK_PAUSE_SECONDS = 0.5


class LogThread:
    """Runs one job's blocking work on a destination, strictly in order.

    A call that outlives its timeout holds back the later ones. So it cannot race with the recovery that
    follows it, and a hung mount costs one thread however often the job retries.
    """

    def __init__(
        self,
        destination: Destination,
        format: str,
        *,
        lock: LockKind = "unfenced",
        lease_timeout: float = LEASE_TIMEOUT,
        create: bool = True,
    ) -> None:
        self.log = CommitLog(destination, format, WriterLock(destination, lock, lease_timeout), create=create)
        self._closing = threading.Event()
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._calls_lock = threading.Lock()

    def run(self, function: Callable[..., _T], *args: object) -> asyncio.Future[_T]:
        """Call `function` after all earlier calls. Cancelling the result drops a call that has not begun."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        with self._calls_lock:
            self._calls.append(lambda: call_into(future, self._call, (function, *args)))
            if len(self._calls) == 1:
                io_pool.start(self._work)
        return future

    async def open(self) -> None:
        await self.run(self.log.open, self._closing)

    async def close(self) -> None:
        self._closing.set()
        await asyncio.shield(self.run(self.log.close))

    def _call(self, function: Callable[..., _T], *args: object) -> _T:
        try:
            return function(*args)
        except OSError as error:
            if error.errno and not error.filename:  # A failed write or fsync names no file.
                error.filename = self.log.destination.path
            raise

    def _work(self) -> None:
        while True:
            self._calls[0]()
            with self._calls_lock:
                self._calls.popleft()
                if not self._calls:
                    return


async def final_cursor(destination: Destination) -> Cursor:
    """Where the job into an old destination stopped, once every record before that is visible there."""
    for attempt in itertools.count(1):
        try:
            state = await _final_state(destination)
            break
        except SinkError as error:
            if not error.reason.startswith("another writer"):
                raise
            if attempt == _LOCK_ATTEMPTS:
                reason = f"its job still runs ({error.reason}): stop it, or both would get the next records"
                raise SinkError(reason, path=destination.path) from None
        # The new shards of a job all come here at once, and each may hold the lock for a moment.
        await asyncio.sleep(random.uniform(0, _LOCK_PAUSE_SECONDS))
    if state.cursor is None:
        raise SinkError("it has no commit to start from", path=destination.path)
    return state.cursor


async def _final_state(destination: Destination) -> LogState:
    if await io_pool.run(destination.names, destination.log_folder):
        await io_pool.run(WriterLock(destination, "unfenced", LEASE_TIMEOUT).check_free)
    state = (await io_pool.run(load, destination)).state
    if await io_pool.run(unpublished, destination, state) or (state.intents and state.format == DELTA_FORMAT):
        # Its job died inside a commit, and will not be run again to finish it.
        thread = LogThread(destination, state.format)
        try:
            await thread.open()
        finally:
            await thread.close()
        state = thread.log.state
    return state
