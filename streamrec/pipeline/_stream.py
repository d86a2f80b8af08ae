"""The life of a stream: `async with` and `async for`, or `with` and `for`, around one background task."""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Self, TypeVar

import anyio

from streamrec.pipeline._budget import Budget, Outbox
from streamrec.pipeline._portal import portal

_T = TypeVar("_T")
_NOTHING: Any = object()
_SIGNAL_CHECK_SECONDS = 0.5  # A signal that lands on another thread does not end a wait.


class Stream(ABC, Generic[_T]):
    """Items made in the background. Leaving the block stops the work and closes the files.

    The work has a task of its own, so no cancel scope or exception group ever wraps the caller's block.
    """

    def __init__(self, memory_limit: int, depth: int) -> None:
        """Up to `depth` results, of `memory_limit` bytes in all, wait for the consumer."""
        self._outbox = Outbox(Budget(memory_limit), depth)
        self._task: asyncio.Task[None] | None = None
        self._scope: anyio.CancelScope | None = None
        self._unpacked: Iterator[_T] = iter(())
        self._error: BaseException | None = None
        self._closed = False
        self._fetching = False
        # For blocking use:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        self._fetcher: asyncio.Task[None] | None = None
        self._fetched: Any = _NOTHING  # Or the next result, until it is unpacked.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # An interrupt cannot leave it locked.

    async def _prepare(self) -> None:
        """Do the work whose errors should come from entering the block."""

    @abstractmethod
    async def _produce(self, outbox: Outbox) -> None:
        """Fill the outbox. An error raised here reaches the consumer after all that was put."""

    def _unpack(self, result: list[Any]) -> Iterator[_T]:
        """Turn one result into items. It runs in the consumer's task or thread, as they are asked for."""
        return iter(result)

    async def _finish(self) -> None:
        """Clean up once the background task has ended."""

    async def __aenter__(self) -> Self:
        if self._scope is not None or self._closed:
            raise RuntimeError("a stream can be read only once: make a new one")
        self._scope = anyio.CancelScope()
        try:
            await self._prepare()
        except BaseException:
            self._closed = True
            raise
        self._task = asyncio.create_task(self._run(self._scope), name="streamrec")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop the work and close the files, as leaving the `async with` block does."""
        self._closed = True
        self._unpacked = iter(())
        if self._task is None or self._scope is None:
            return
        task, self._task = self._task, None
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            self._outbox.discard()
            await asyncio.wait([task])
            self._outbox.discard()
            await self._finish()

    async def _run(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await self._produce(self._outbox)
        except asyncio.CancelledError:
            self._outbox.end(RuntimeError("the stream's background task was cancelled"))
            raise
        except Exception as error:
            self._outbox.end(_bare(error))
        else:
            self._outbox.end()

    def __aiter__(self) -> AsyncIterator[_T]:
        return self if self._scope is not None else self._whole_async()

    async def _whole_async(self) -> AsyncIterator[_T]:
        async with self:
            async for item in self:
                yield item

    async def __anext__(self) -> _T:
        while (item := self._next_unpacked()) is _NOTHING:
            if self._task is None or self._loop is not None:
                raise RuntimeError("enter the stream with `async with` first")
            if (result := await self._next_result()) is None:
                raise StopAsyncIteration
            self._unpacked = self._unpack(result)
        return item

    def __enter__(self) -> Self:
        if self._scope is not None or self._closed:
            raise RuntimeError("a stream can be read only once: make a new one")
        self._pid = os.getpid()
        self._loop = portal.acquire()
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
        if self._loop is None and self._task is not None:
            raise RuntimeError("this stream was entered with `async with`: use `await stream.aclose()`")
        loop, self._loop = self._loop, None
        self._closed = True
        if loop is None or self._pid != os.getpid() or sys.is_finalizing():
            self._task = None
            return
        closing = asyncio.run_coroutine_threadsafe(self.aclose(), loop)
        closing.add_done_callback(lambda _: portal.release())
        # The garbage collector may close a forgotten stream on one of the threads that closing needs.
        if not threading.current_thread().name.startswith("streamrec-"):
            closing.result()

    def __iter__(self) -> Iterator[_T]:
        return self if self._scope is not None else self._whole()

    def _whole(self) -> Iterator[_T]:
        with self:
            while (item := next(self, _NOTHING)) is not _NOTHING:
                yield item

    def __next__(self) -> _T:
        while (item := self._next_unpacked()) is _NOTHING:
            if self._loop is None:
                raise RuntimeError("enter the stream with `with` first")
            if self._pid != os.getpid():
                raise RuntimeError("a stream cannot cross a fork: make a new one in the child")
            # After a KeyboardInterrupt at any of these steps, the next call goes on with the same fetch.
            if self._fetched is _NOTHING:
                self._loop.call_soon_threadsafe(self._start_fetch)
            while self._fetched is _NOTHING and not self._closed:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=_SIGNAL_CHECK_SECONDS)
            if self._closed:  # By another thread.
                continue
            if self._fetched is None:
                raise StopIteration
            self._unpacked, self._fetched = self._unpack(self._fetched), _NOTHING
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

    async def _next_result(self) -> list[Any] | None:
        if self._fetching:
            raise RuntimeError("another task is already waiting for this stream")
        self._fetching = True
        try:
            return await self._outbox.get()
        except StopAsyncIteration as error:  # From a user's function: it must not pass for the end.
            self._error = RuntimeError("a function called by the stream raised StopAsyncIteration")
            raise self._error from error
        except Exception as error:
            self._error = error
            raise
        finally:
            self._fetching = False

    def _next_unpacked(self) -> _T:
        # A failed or closed stream must never look like one that reached its end.
        if self._error is not None:
            raise self._error
        if self._closed:
            raise RuntimeError("the stream is closed")
        try:
            item: _T = next(self._unpacked, _NOTHING)
        except Exception as error:
            self._error = error
            raise
        except BaseException as interruption:
            self._error = RuntimeError(f"the stream was interrupted by {type(interruption).__name__}")
            raise
        return item


def _bare(error: BaseException) -> BaseException:
    """Take an error out of the groups that task groups put around it."""
    while isinstance(error, BaseExceptionGroup) and error.message == "unhandled errors in a TaskGroup":
        error = error.exceptions[0]
    return error
