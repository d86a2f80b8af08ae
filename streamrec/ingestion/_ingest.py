"""`ingest`: its arguments, and the checks that come before a job starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Unpack

from streamrec._stats import Stats
from streamrec.commit._destination import open_destination
from streamrec.commit._log_thread import final_cursor
from streamrec.ingestion._feed import BatchSource, RecordSource
from streamrec.ingestion._ingest_job import Job, StopEvent
from streamrec.ingestion._sink import LoggedSink, Sink, as_sink, is_async
from streamrec.ingestion._state import SinkWithState
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._options import BatchOptions, Options, _integer, _seconds

if TYPE_CHECKING:
    from streamrec.decode._batch import Batch
    from streamrec.decode._choose import DecoderLike


async def ingest(
    source: Any,
    sink: Sink | Callable[[Batch], Awaitable[object]],
    decoder: DecoderLike = None,
    *,
    state: str | os.PathLike[str] | None = None,
    commit_interval: float | None = 10.0,
    start_from: Cursor | str | os.PathLike[str] | None = None,
    stop: StopEvent | None = None,
    sink_timeout: float | None = 300.0,
    sink_retries: int | None = 8,
    **options: Unpack[BatchOptions],
) -> Stats:
    """Stream `source` into `sink`, from where the sink's last commit ended, and return the job's stats.

    `source`, `decoder` and `options` are those of `read_batches`; a `checkpoint.Source` is a source too.
    An error of the source is raised after every good record before it has been committed.

    Args:
        state: A folder or URL that keeps the cursor for a sink that does not store it.
        commit_interval: The most seconds that a written row waits for its commit. None: no such limit.
        start_from: A cursor, or an old destination, to begin at if the sink has no commit yet.
        stop: An event. Once it is set, the job commits what it has written and returns.
        sink_timeout: Seconds for each call of the sink. Running out is a retryable failure.
        sink_retries: How often to replay without a commit in between. None: for ever.
    """
    checked = Options.of(options, BatchOptions)
    if commit_interval is not None and commit_interval != 0:
        commit_interval = _seconds("commit_interval", commit_interval)
    if sink_timeout is not None:
        sink_timeout = _seconds("sink_timeout", sink_timeout)
    if sink_retries is not None:
        sink_retries = _integer("sink_retries", sink_retries, 0)
    if stop is not None and not is_async(getattr(stop, "wait", None)):  # A thread's would block the loop.
        kind = f"{type(stop).__module__}.{type(stop).__name__}"
        raise TypeError(f"stop must be an asyncio.Event or an anyio.Event, not {kind}")
    if not isinstance(start_from, Cursor | str | os.PathLike | None):
        raise TypeError(f"start_from must be a Cursor or a destination, not {type(start_from).__name__}")
    if start_from is not None and checked.resume is not None:
        raise ValueError("start_from and resume both say where to begin; give one")
    origin = checked.resume if start_from is None else start_from
    options.pop("resume", None)
    options.pop("stats", None)

    name = getattr(sink, "__name__", type(sink).__name__)
    sink = as_sink(sink)
    folder = None
    if isinstance(sink, LoggedSink):
        if state is not None:
            raise ValueError(f"{type(sink).__name__} keeps its cursor in its destination; leave out state")
        name = folder = sink.destination
        if decoder is None and not isinstance(source, BatchSource):
            decoder = sink._default_decoder()
    elif state is not None:
        destination = open_destination(state)
        sink, folder = SinkWithState(sink, destination), destination.path
    if not isinstance(source, BatchSource):
        source = RecordSource(source, decoder, options)
    elif decoder is not None:
        raise TypeError("this source gives batches, so it takes no decoder")

    async def first_cursor() -> Cursor | None:
        if origin is None or isinstance(origin, Cursor):
            return origin
        return await final_cursor(open_destination(origin))

    job = Job(
        source=source,
        sink=sink,
        name=name,
        folder=folder,
        options=options,
        stats=Stats() if checked.stats is None else checked.stats,
        first_cursor=first_cursor,
        commit_interval=commit_interval,
        stop=stop,
        timeout=sink_timeout,
        retries=sink_retries,
    )
    with sink._reserved() if isinstance(sink, LoggedSink) else contextlib.nullcontext():
        await job.run()
    return job.stats
