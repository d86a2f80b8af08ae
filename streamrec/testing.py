"""A contract check for your own sinks, to call from their tests."""

from __future__ import annotations

import inspect
import types
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping
from typing import Any

import anyio
import numpy as np
from numpy.typing import NDArray

from streamrec import Batch, Cursor, Sink, SinkContext
from streamrec._checks import boolean
from streamrec.ingestion._sink import as_sink
from streamrec.pipeline._cursor import sequence_cursor

__all__ = ["check_sink"]

_ROWS_PER_BATCH = 3
_MAX_INTERRUPTIONS = 50
# A real cursor names files, so it is long and may hold any character.
_CURSOR_FILLER = 'it\'s a "name"; 100% \\ \N{SNOWMAN} ' * 200


async def check_sink(
    make_sink: Callable[[], Sink | Callable[[Batch], Awaitable[object]]],
    read_back: Callable[[], Iterable[int] | Awaitable[Iterable[int]]],
    *,
    exactly_once: bool = True,
    make_columns: Callable[[NDArray[np.int64]], Mapping[str, Any]] | None = None,
) -> None:
    """Drive a sink through commits, aborts, restarts and interrupted commits, as `ingest` would.

    Raises AssertionError with the first step that loses a row, repeats one or misplaces the cursor.

    Args:
        make_sink: Gives a new sink at each call, always on the same store, which starts empty.
        read_back: Gives the number of every row that a reader of the store sees, repeats included.
        exactly_once: False checks only that committed rows are kept, which is all that `state=` needs.
        make_columns: Turns row numbers into the columns that the sink takes. By default, `{"id": numbers}`.
    """
    boolean("exactly_once", exactly_once)
    check = _Check(make_sink, read_back, exactly_once, make_columns or (lambda numbers: {"id": numbers}))
    try:
        await check.run()
    finally:
        await check.close()


class _Check:
    def __init__(
        self,
        make_sink: Callable[[], object],
        read_back: Callable[[], Any],
        exactly_once: bool,
        make_columns: Callable[[NDArray[np.int64]], Mapping[str, Any]],
    ) -> None:
        self._make_sink = make_sink
        self._read_back = read_back
        self._exactly_once = exactly_once
        self._make_columns = make_columns
        self._sink = as_sink(make_sink())
        self._is_closed = False
        self._attempt = 0
        self._committed: Cursor | None = None
        self._committed_rows = self._written_rows = self._position = 0

    async def run(self) -> None:
        await self._expect("at the first open", await self._sink.open(SinkContext()))
        await self._write()
        await self._reopen("after an abort before the first commit")
        for _ in range(2):
            await self._write()
            await self._write()
            await self._commit()
        await self._write()
        await self._reopen("after an abort")
        await self._write()
        await self._commit()
        await self._restart("after a restart")
        await self._commit()
        await self._restart("after a commit without rows and a restart")
        await self._write()
        await self._restart("after a close without a commit")
        for pauses in range(_MAX_INTERRUPTIONS):
            if not await self._interrupted_commit(pauses):
                break
        await self._write()
        await self._commit()
        await self._restart("at the end")

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await self._sink.close()

    def _next_cursor(self) -> Cursor:
        self._position += 1
        return sequence_cursor(_CURSOR_FILLER, self._position)

    async def _write(self) -> None:
        numbers = np.arange(self._written_rows, self._written_rows + _ROWS_PER_BATCH, dtype=np.int64)
        await self._sink.write(Batch(self._make_columns(numbers), cursor=self._next_cursor()))
        self._written_rows += _ROWS_PER_BATCH

    async def _commit(self) -> None:
        cursor = self._next_cursor()
        await self._sink.commit(cursor)
        self._committed, self._committed_rows = cursor, self._written_rows
        await self._expect_rows("after a commit")

    async def _interrupted_commit(self, pauses: int) -> bool:
        """Cancel a commit at one of its awaits, as a timeout would. False if it has no more of them."""
        await self._write()
        cursor = self._next_cursor()
        with anyio.CancelScope() as scope:
            await _cancel_after(pauses, self._sink.commit(cursor), scope)
        if not scope.cancelled_caught:
            self._committed, self._committed_rows = cursor, self._written_rows
        await self._reopen(f"after a commit was cancelled at await number {pauses + 1}", or_at=cursor)
        return scope.cancel_called

    async def _reopen(self, when: str, or_at: Cursor | None = None) -> None:
        await self._sink.abort()
        self._attempt += 1
        stored = await self._sink.open(SinkContext(attempt=self._attempt))
        if stored is not None and stored == or_at:
            self._committed, self._committed_rows = stored, self._written_rows
        await self._expect(when, stored)

    async def _restart(self, when: str) -> None:
        await self.close()
        self._sink, self._is_closed, self._attempt = as_sink(self._make_sink()), False, 0
        await self._expect(when, await self._sink.open(SinkContext()))

    async def _expect(self, when: str, stored: Cursor | None) -> None:
        if stored != self._committed and (self._exactly_once or stored is not None):
            raise AssertionError(f"{when}, open returned {stored!r}; the last commit was {self._committed!r}")
        await self._expect_rows(when)
        self._written_rows = self._committed_rows

    async def _expect_rows(self, when: str) -> None:
        numbers = self._read_back()
        found = Counter(map(int, await numbers if inspect.isawaitable(numbers) else numbers))
        expected = Counter(range(self._committed_rows))
        if lost := expected - found:
            raise AssertionError(f"{when}, committed rows are missing: {sorted(lost)}")
        if self._exactly_once and (extra := found - expected):
            raise AssertionError(f"{when}, rows are repeated or were never committed: {sorted(extra)}")


@types.coroutine
def _cancel_after(pauses: int, call: Awaitable[None], scope: anyio.CancelScope) -> Generator[Any, Any, None]:
    steps = call.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            waiting_for = resume(value)
        except StopIteration:
            return
        if (pauses := pauses - 1) < 0:
            scope.cancel()
        try:
            resume, value = steps.send, (yield waiting_for)
        except BaseException as error:
            resume, value = steps.throw, error
