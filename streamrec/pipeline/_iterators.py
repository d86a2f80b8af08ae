"""Iterating over a stream without a `with` block.

`for` and `async for` get one of these iterators from a stream that has not been entered. It enters the stream
at its first step, and leaves it at the end, at an error, or when the iterator is dropped.

The iterators are not generators, because a generator that has raised anything, even a timeout's cancellation,
says from then on that it is finished. Each does keep a small generator that holds the stream open, since
Python and asyncio close a generator that is dropped or that outlives its event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Generator
from typing import TYPE_CHECKING, Generic, Self, TypeVar

if TYPE_CHECKING:
    from streamrec.pipeline._stream import Stream

_T = TypeVar("_T")


def _hold_open(stream: Stream[_T]) -> Generator[None, None, None]:
    with stream:
        yield


async def _hold_open_async(stream: Stream[_T]) -> AsyncGenerator[None, None]:
    async with stream:
        yield


class BlockingIterator(Generic[_T]):
    def __init__(self, stream: Stream[_T]) -> None:
        self._stream = stream
        self._holder = _hold_open(stream)
        self._has_begun = False
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        if self._has_ended:
            raise StopIteration
        try:
            if not self._has_begun:
                self._has_begun = True
                next(self._holder, None)
            return next(self._stream)
        except Exception as error:
            self._has_ended = isinstance(error, StopIteration)
            self._holder.close()
            raise
        finally:
            del self  # The traceback of an interrupt must not keep a dropped iterator's files open.

    def close(self) -> None:
        """Stop the work and close the files."""
        self._stream.close()


class AwaitingIterator(Generic[_T]):
    def __init__(self, stream: Stream[_T]) -> None:
        self._stream = stream
        self._holder = _hold_open_async(stream)
        self._entering: asyncio.Future[None] | None = None
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        if self._has_ended:
            raise StopAsyncIteration
        try:
            if self._entering is None:
                # In a task of its own, so that it goes on after a timeout around this call.
                self._entering = asyncio.ensure_future(anext(self._holder))
                self._entering.add_done_callback(lambda task: task.cancelled() or task.exception())
            if not self._entering.done():
                await asyncio.wait([self._entering])
            if not self._entering.cancelled():
                self._entering.result()
            return await anext(self._stream)
        except Exception as error:
            self._has_ended = isinstance(error, StopAsyncIteration)
            await self._stream.aclose()
            raise
        finally:
            del self  # The traceback of a cancellation must not keep a dropped iterator's files open.

    async def aclose(self) -> None:
        """Stop the work and close the files."""
        if self._entering is not None:
            self._entering.cancel()
        await self._stream.aclose()

    def __del__(self) -> None:
        if self._entering is not None and not self._entering.done():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._entering.get_loop().call_soon_threadsafe(self._entering.cancel)
