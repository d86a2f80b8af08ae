"""`state=`: a commit log kept for a sink that has none."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from streamrec.commit._destination import Destination
from streamrec.commit._log_thread import LogThread
from streamrec.commit._promise import promise, settle_promise
from streamrec.ingestion._sink import Sink, SinkContext

if TYPE_CHECKING:
    from streamrec.decode._batch import Batch
    from streamrec.pipeline._cursor import Cursor


class SinkWithState(Sink):
    """Stores the cursor after each commit of another sink. A crash between the two repeats records."""

    def __init__(self, sink: Sink, state: Destination, *, create: bool = True) -> None:
        self._sink = sink
        self._thread = LogThread(state, "state", create=create)
        self._log_failure: OSError | None = None

    async def open(self, context: SinkContext) -> Cursor | None:
        await self._use_log(self._thread.open())
        own = await self._sink.open(context)
        await self._use_log(self._thread.run(settle_promise, self._thread.log, own))
        return self._thread.log.state.cursor if own is None else own

    async def write(self, batch: Batch) -> None:
        await self._sink.write(batch)

    async def commit(self, cursor: Cursor) -> None:
        log = self._thread.log
        stores_cursor = getattr(self._sink.open, "__func__", None) is not Sink.open
        is_promised = stores_cursor and bool(log.enclosure.letters) and log.enclosure.replay is None
        if is_promised:
            await self._use_log(self._thread.run(promise, log, cursor))
        await self._sink.commit(cursor)
        await self._use_log(self._thread.run(log.commit, cursor))
        await self._use_log(self._thread.run(log.publish))
        if is_promised:
            await self._use_log(self._thread.run(settle_promise, log, None))

    async def abort(self) -> None:
        await self._sink.abort()

    async def close(self) -> None:
        try:
            await self._sink.close()
        finally:
            await self._thread.close()

    def wants_commit(self) -> bool:
        return self._sink.wants_commit()

    def is_retryable(self, error: Exception) -> bool:
        if error is self._log_failure:
            return super().is_retryable(error) or self._thread.log.is_outage(error)
        return self._sink.is_retryable(error)

    def _log_thread(self) -> LogThread:
        return self._thread

    async def _use_log(self, call: Awaitable[None]) -> None:
        try:
            await call
        except OSError as error:
            self._log_failure = error
            raise
