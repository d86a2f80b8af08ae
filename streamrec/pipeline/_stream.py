"""The life of a stream: `async with` and `async for`, or `with` and `for`, around one background task.

Entering a stream runs `_prepare` and starts a task, in which `_produce` puts results into the outbox. The
consumer takes them in order, and `_unpack` turns each into items. Leaving cancels the task and runs
`_finish`. Blocking use is the same, with the task on the shared loop of `_portal`.

Only the end of the data ends an iteration. A failure is stored and raised by every later call, a closed
stream raises RuntimeError, and a wait that is cancelled or interrupted changes nothing.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import queue
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar

import anyio

from streamrec._errors import printable
from streamrec._stats import Stats
from streamrec.pipeline._iterators import AwaitingIterator, BlockingIterator
from streamrec.pipeline._portal import portal

_T = TypeVar("_T")
_NOTHING: Any = object()
_SIGNAL_CHECK_SECONDS = 0.5  # A signal that lands on another thread does not end a wait.
_EXIT_SECONDS = 2.0

_blocking_streams: weakref.WeakSet[Stream[Any]] = weakref.WeakSet()


class Outbox(Protocol):
    """Results on their way to the consumer, in order."""

    async def get(self) -> Any:
        """The next result, or None at the end. Cancelling the call loses nothing."""

    def end(self, error: BaseException | None = None) -> None:
        """Nothing follows the results that are queued but the error, if there is one."""

    def discard(self) -> None:
        """Drop what was not delivered."""


class Stream(ABC, Generic[_T]):
    """Items made in the background. Leaving the block stops the work and closes the files.

    The work has a task of its own, so no cancel scope or exception group ever wraps the caller's block.
    """

    _subject = ""  # What is being read, for `repr`.

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._task: asyncio.Task[None] | None = None
        self._scope: anyio.CancelScope | None = None
        self._unpacked: Iterator[_T] = iter(())
        self._error: BaseException | None = None
        self._closing: asyncio.Task[None] | None = None
        self._closed = False
        self._has_ended = False
        self._fetching = False
        # For blocking use:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        self._closed_by_exit = False
        self._fetcher: asyncio.Task[None] | None = None
        self._fetched: Any = _NOTHING  # Or the next result, until it is unpacked.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # An interrupt cannot leave it locked.

    async def _prepare(self) -> None:
        """Do the work whose errors should come from entering the block."""

    @abstractmethod
    async def _produce(self) -> None:
        """Fill the outbox. An error raised here reaches the consumer after all that was put."""

    def _unpack(self, result: Any) -> Iterator[_T]:
        """Turn one result into items. It runs in the consumer's task or thread, as they are asked for."""
        items: Iterator[_T] = iter(result)
        return items

    async def _finish(self) -> None:
        """Clean up once the background task has ended."""

    def __repr__(self) -> str:
        if self._error is not None:
            state = f"failed with {type(self._error).__name__}"
        elif self._has_ended:
            state = "finished"
        else:
            state = "closed" if self._closed else "not started" if self._scope is None else "open"
        subject = f" of {printable(self._subject)}" if self._subject else ""
        stats = getattr(self, "stats", None)
        count = f", {stats.records:,} delivered" if isinstance(stats, Stats) and self._scope else ""
        return f"<{type(self).__name__}{subject}: {state}{count}>"

    async def __aenter__(self) -> Self:
        if self._scope is not None or self._closed:
            raise RuntimeError("a stream can be read only once: make a new one")
        self._scope = anyio.CancelScope()
        try:
            await self._prepare()
        except BaseException as error:
            self._closed = True
            if isinstance(error, Exception):
                self._error = error
            raise
        if self._closed:  # By another task, meanwhile.
            raise RuntimeError("the stream is closed")
        self._task = asyncio.create_task(self._run(self._scope), name="streamrec")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the work and close the files, as leaving the `async with` block does."""
        self._closed = True
        self._unpacked = iter(())
        if self._task is not None and self._scope is not None:
            task, self._task = self._task, None
            self._scope.cancel()
            self._outbox.discard()
            # In a task of its own, so that it is completed even if the caller is cancelled.
            self._closing = asyncio.create_task(self._shut_down(task), name="streamrec")
        if self._closing is not None and not self._closing.done():
            with anyio.CancelScope(shield=True):
                await asyncio.shield(self._closing)

    async def _shut_down(self, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task])
        self._outbox.discard()
        await self._finish()

    async def _run(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await self._produce()
        except asyncio.CancelledError:
            self._outbox.end(RuntimeError("the stream's background task was cancelled"))
            raise
        except GeneratorExit:  # The task was dropped with its loop.
            raise
        except BaseException as error:
            self._outbox.end(_bare(error))
        else:
            self._outbox.end()

    def __aiter__(self) -> AsyncIterator[_T]:
        return self if self._scope is not None else AwaitingIterator(self)

    async def __anext__(self) -> _T:
        while (item := self._next_unpacked()) is _NOTHING:
            if self._task is None or self._loop is not None:
                raise RuntimeError("enter the stream with `async with` first")
            result = await self._next_result()
            if self._closed:  # By another task.
                continue
            if result is None:
                self._has_ended = True
                raise StopAsyncIteration
            self._unpacked = self._items(result)
        return item

    def __enter__(self) -> Self:
        if self._scope is not None or self._closed:
            raise RuntimeError("a stream can be read only once: make a new one")
        self._pid = os.getpid()
        self._loop = portal.acquire()
        _blocking_streams.add(self)
        entering = asyncio.run_coroutine_threadsafe(self.__aenter__(), self._loop)
        try:
            return entering.result()
        except BaseException:
            entering.cancel()
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the work and close the files, as leaving the `with` block does."""
        if self._loop is None and self._task is not None and not self._closed:
            raise RuntimeError("this stream was entered with `async with`: use `await stream.aclose()`")
        closing = self._start_closing()
        # The garbage collector may close a forgotten stream on one of the threads that closing needs.
        if closing is not None and not threading.current_thread().name.startswith("streamrec-"):
            closing.result()

    def _start_closing(self) -> concurrent.futures.Future[None] | None:
        self._closed = True
        loop, self._loop = self._loop, None
        if loop is None:
            return None
        if self._pid != os.getpid() or sys.is_finalizing():
            self._task = None
            return None
        closing = asyncio.run_coroutine_threadsafe(self.aclose(), loop)
        closing.add_done_callback(lambda _: portal.release())
        return closing

    def __iter__(self) -> Iterator[_T]:
        return self if self._scope is not None else BlockingIterator(self)

    def __next__(self) -> _T:
        while (item := self._next_unpacked()) is _NOTHING:
            if (loop := self._loop) is None:
                if self._closed:
                    continue
                raise RuntimeError("enter the stream with `with` first")
            if self._pid != os.getpid():
                raise RuntimeError("a stream cannot cross a fork: make a new one in the child")
            # After a KeyboardInterrupt at any of these steps, the next call goes on with the same fetch.
            if self._fetched is _NOTHING:
                loop.call_soon_threadsafe(self._start_fetch)
            while self._fetched is _NOTHING and not self._closed:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=_SIGNAL_CHECK_SECONDS)
            if self._closed:  # By another thread.
                continue
            if self._fetched is None:
                self._has_ended = True
                raise StopIteration
            self._unpacked, self._fetched = self._items(self._fetched), _NOTHING
        return item

    def _start_fetch(self) -> None:
        if self._fetched is _NOTHING and not self._closed and (self._fetcher is None or self._fetcher.done()):
            self._fetcher = asyncio.create_task(self._fetch())

    async def _fetch(self) -> None:
        try:
            self._fetched = await self._next_result()
        except BaseException as error:  # Raised here, a user's SystemExit would stop the shared loop.
            self._error, self._fetched = error, []
        self._bell.put(None)

    async def _next_result(self) -> Any:
        if self._fetching:
            raise RuntimeError("another task is already waiting for this stream")
        self._fetching = True
        try:
            return await self._outbox.get()
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise  # Only this wait was cancelled, and the result stays in the outbox.
            raise self._fail(error)  # noqa: B904
        except GeneratorExit:
            raise
        except BaseException as error:
            raise self._fail(error)  # noqa: B904
        finally:
            self._fetching = False

    def _items(self, result: Any) -> Iterator[_T]:
        """Put off `_unpack` until `_next_unpacked` asks, so that all its errors are stored."""
        yield from self._unpack(result)

    def _next_unpacked(self) -> _T:
        if self._error is not None:
            raise self._error
        if self._closed:
            if self._closed_by_exit and threading.current_thread() is not threading.main_thread():
                raise SystemExit  # This ends a user's prefetching thread without a traceback.
            raise RuntimeError("the stream is closed")
        try:
            item: _T = next(self._unpacked, _NOTHING)
        except Exception as error:
            raise self._fail(error)  # noqa: B904
        except BaseException as interruption:
            self._error = RuntimeError(f"the stream was interrupted by {type(interruption).__name__}")
            raise
        return item

    def _fail(self, error: BaseException) -> BaseException:
        """Store the error that this call and every later one raises."""
        # From a user's function, these would pass for the end, or for the consumer's own cancellation.
        if isinstance(error, StopAsyncIteration | asyncio.CancelledError):
            cause, error = (
                error,
                RuntimeError(f"a function called by the stream raised {type(error).__name__}"),
            )
            error.__cause__ = cause
        self._error = error
        return error


@atexit.register
def _close_at_exit() -> None:
    """Keep the streams that are still open from starting more work while the interpreter shuts down."""
    closings = []
    for stream in list(_blocking_streams):
        stream._closed_by_exit = not stream._closed
        closings.append(stream._start_closing())
    concurrent.futures.wait(filter(None, closings), _EXIT_SECONDS)


def _bare(error: BaseException) -> BaseException:
    """Take an error out of the groups that task groups put around it."""
    while isinstance(error, BaseExceptionGroup) and error.message == "unhandled errors in a TaskGroup":
        error = error.exceptions[0]
    return error
