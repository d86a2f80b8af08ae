"""`ingest` and its blocking form: their arguments, and the checks that come before a job starts."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from streamrec._options import AfterCommit, Files, OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec._threads import user_code_pool
from streamrec.commit._destination import open_destination
from streamrec.decode._batch import Batch
from streamrec.decode._choose import DecoderLike
from streamrec.ingestion._feed import BatchSource, RecordSource
from streamrec.ingestion._ingest_job import Job, StopEvent
from streamrec.ingestion._replay import Replay, ReplayJob
from streamrec.ingestion._sink import LoggedSink, Sink, as_sink, is_async
from streamrec.ingestion._start_from import Origin, StartFrom
from streamrec.ingestion._state import SinkWithState
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._dataset import Dataset
from streamrec.records._frames import Skip

_POLL_SECONDS = 0.05


@takes_options
async def ingest(
    source: Any,
    sink: Sink | Callable[[Batch], Awaitable[object]],
    decoder: DecoderLike = None,
    *,
    state: str | os.PathLike[str] | None = None,
    state_storage_options: Mapping[str, Any] | None = None,
    start_from: Origin | Sequence[Origin] | None = None,
    start_from_storage_options: Mapping[str, Any] | None = None,
    stop: StopEvent | None = None,
    create: bool = True,
    max_error_rate: float = 0.5,
    commit_interval: float | None = 10.0,
    sink_timeout: float | None = 300.0,
    sink_retries: int | None = 8,
    files: Files = "growing",
    settle: float = 5.0,
    after_commit: AfterCommit = "keep",
    move_to: str | os.PathLike[str] | None = None,
    retain: float | None = None,
    compression: str | None = "auto",
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_missing_shards: bool = False,
    offset: int = 0,
    shard: tuple[int, int] | None = None,
    skip: int = 0,
    limit: int | None = None,
    ordered: bool = True,
    resume: Cursor | None = None,
    follow: bool = False,
    poll_interval: float = 0.25,
    tail_timeout: float = 60.0,
    verify: bool = True,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    on_skip: Callable[[Skip], object] | None = None,
    max_record_size: int = 1 << 30,
    max_bytes: int | None = None,
    workers: int | None = None,
    memory_limit: int = 256 << 20,
    buffer_size: int | None = None,
    max_open_files: int = 16,
    io_timeout: float | None = 60.0,
    io_retries: int | None = 8,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = 10 << 30,
    stats: Stats | None = None,
    batch_size: int = 1024,
    drop_remainder: bool = False,
    transform: Callable[[Batch], Mapping[str, Any]] | None = None,
    provenance: bool = False,
    max_latency: float = 0.25,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    shuffle_bytes: int = 64 << 20,
) -> Stats:
    """Stream `source` into `sink`, from where the sink's last commit ended, and return the job's stats.

    `source`, `decoder` and the options for reading are those of `read_batches`, but a job cannot `shuffle`.
    A `checkpoint.Source` or a `Replay` is a source too. An error of the source is raised after every good
    record before it has been committed.

    Args:
        state: A folder or URL that keeps the cursor for a sink that does not store it.
        state_storage_options: The `storage_options` for `state`. Those of the source are not used for it.
        start_from_storage_options: Those for `start_from`. By default, those of the sink or of `state`.
        commit_interval: The most seconds that a written row waits for its commit. None: no such limit.
        start_from: A cursor, or an old destination, to begin at if the sink has no commit yet. With a list
            of one for each old shard, the number of shards may change.
        stop: An event. Once it is set, the job commits what it has written and returns.
        sink_timeout: Seconds for each call of the sink. Running out is a retryable failure.
        sink_retries: How often to replay without a commit in between. None: for ever.
    """
    options = Options.among(locals())
    if options.shuffle:
        raise ValueError(
            "ingest cannot shuffle, since a later run must find the files that are new: ingest in order, and"
            " shuffle when you read"
        )
    if options.on_error == "dead_letter" and options.drop_remainder:
        raise ValueError("on_error='dead_letter' accounts for every record, so leave out drop_remainder")
    is_replay = isinstance(source, Replay)
    if is_replay:
        options.create, options.after_commit, options.move_to = False, "keep", None
    if not isinstance(state, str | os.PathLike | None):
        raise TypeError(f"state must be a folder or URL, not {type(state).__name__}")
    if stop is not None and not is_async(getattr(stop, "wait", None)):  # A thread's would block the loop.
        kind = f"{type(stop).__module__}.{type(stop).__name__}"
        raise TypeError(f"stop must be an asyncio.Event or an anyio.Event, not {kind}")
    if start_from is not None and options.resume is not None:
        raise ValueError("start_from and resume both say where to begin; give one")

    name = getattr(sink, "__name__", type(sink).__name__)
    sink = as_sink(sink)
    output = None
    if isinstance(sink, LoggedSink):
        if state is not None:
            raise ValueError(f"{type(sink).__name__} keeps its cursor in its destination; leave out state")
        name, output = sink.destination, sink._destination
        if decoder is None and not isinstance(source, BatchSource | Dataset):
            decoder = sink._default_decoder()
    elif state is not None:
        output = open_destination(state, state_storage_options)
        sink = SinkWithState(sink, output, create=options.create)
    if output is None and (is_replay or options.on_error == "dead_letter"):
        raise ValueError(
            "dead letters are kept in a built-in sink's destination, or else in state=: give one"
        )
    if state is None and state_storage_options is not None:
        raise ValueError(
            "state_storage_options goes with state; a built-in sink takes its own storage_options"
        )
    folder = None if output is None else output.location
    old = None if start_from is None else StartFrom(start_from, start_from_storage_options, folder)
    make_job: Callable[..., Job] = Job
    if isinstance(source, Replay):
        make_job, source = partial(ReplayJob, file=source._file), []
    if not isinstance(source, BatchSource):
        source = RecordSource(source, decoder, options)
    elif decoder is not None:
        raise TypeError("this source gives batches, so it takes no decoder")

    async def first_cursor() -> Cursor | None:
        return options.resume if old is None else await old.cursor()

    job = make_job(
        source=source,
        sink=sink,
        name=name,
        folder=folder,
        options=options,
        stats=Stats() if options.stats is None else options.stats,
        first_cursor=first_cursor,
        commit_interval=options.commit_interval,
        stop=stop,
        timeout=options.sink_timeout,
        retries=options.sink_retries,
    )
    with sink._reserved() if isinstance(sink, LoggedSink) else contextlib.nullcontext():
        if isinstance(sink, LoggedSink):
            schema = source._describe() if isinstance(source, RecordSource) else None
            job.options = sink._begin_job(options, schema, has_origin=bool(old or options.resume))
            if is_replay:
                sink._begin_replay()
        await job.run()
    return job.stats


@takes_options
def ingest_blocking(
    source: Any,
    sink: Sink | Callable[[Batch], object],
    decoder: DecoderLike = None,
    *,
    state: str | os.PathLike[str] | None = None,
    state_storage_options: Mapping[str, Any] | None = None,
    start_from: Origin | Sequence[Origin] | None = None,
    start_from_storage_options: Mapping[str, Any] | None = None,
    stop: threading.Event | None = None,
    create: bool = True,
    max_error_rate: float = 0.5,
    commit_interval: float | None = 10.0,
    sink_timeout: float | None = 300.0,
    sink_retries: int | None = 8,
    files: Files = "growing",
    settle: float = 5.0,
    after_commit: AfterCommit = "keep",
    move_to: str | os.PathLike[str] | None = None,
    retain: float | None = None,
    compression: str | None = "auto",
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_missing_shards: bool = False,
    offset: int = 0,
    shard: tuple[int, int] | None = None,
    skip: int = 0,
    limit: int | None = None,
    ordered: bool = True,
    resume: Cursor | None = None,
    follow: bool = False,
    poll_interval: float = 0.25,
    tail_timeout: float = 60.0,
    verify: bool = True,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    on_skip: Callable[[Skip], object] | None = None,
    max_record_size: int = 1 << 30,
    max_bytes: int | None = None,
    workers: int | None = None,
    memory_limit: int = 256 << 20,
    buffer_size: int | None = None,
    max_open_files: int = 16,
    io_timeout: float | None = 60.0,
    io_retries: int | None = 8,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = 10 << 30,
    stats: Stats | None = None,
    batch_size: int = 1024,
    drop_remainder: bool = False,
    transform: Callable[[Batch], Mapping[str, Any]] | None = None,
    provenance: bool = False,
    max_latency: float = 0.25,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    shuffle_bytes: int = 64 << 20,
) -> Stats:
    """Run `ingest` to its end from code that is not async, such as a script or a notebook.

    The arguments are those of `ingest`, except that `stop` is a `threading.Event`, and a function given as
    the sink may be a plain one. The job has a thread and an event loop of its own. Ctrl-C commits what has
    been written, and then raises KeyboardInterrupt.
    """
    arguments = dict(locals())
    if not isinstance(stop, threading.Event | None):
        raise TypeError(f"stop must be a threading.Event, not {type(stop).__module__}.{type(stop).__name__}")
    stopping = arguments["stop"] = _ThreadStop(stop)
    if callable(sink) and not isinstance(sink, Sink | type) and not is_async(sink):
        arguments["sink"] = _on_a_thread(sink)
    context = contextvars.copy_context()
    job = user_code_pool.submit(lambda: context.run(asyncio.run, ingest(**arguments)))
    try:
        _wait_for(job)
    except BaseException:
        stopping.is_interrupted = True
        _wait_for(job)
        raise
    return job.result()


def _wait_for(job: concurrent.futures.Future[Stats]) -> None:
    while not job.done():  # In steps, since a signal that lands on another thread does not end a wait.
        concurrent.futures.wait([job], _POLL_SECONDS)


class _ThreadStop:
    """A stop event that other threads can set."""

    def __init__(self, event: threading.Event | None) -> None:
        self._event = event
        self.is_interrupted = False

    def is_set(self) -> bool:
        return self.is_interrupted or (self._event is not None and self._event.is_set())

    async def wait(self) -> None:
        while not self.is_set():
            await asyncio.sleep(_POLL_SECONDS)


def _on_a_thread(function: Callable[[Batch], object]) -> Callable[[Batch], Awaitable[None]]:
    """An async sink that calls a plain function, so that reading goes on meanwhile."""
    lock = threading.Lock()  # A call that ran out of time may still be going when its batch is replayed.

    def call(batch: Batch) -> object:
        with lock:
            return function(batch)

    async def write(batch: Batch) -> None:
        if inspect.isawaitable(outcome := await user_code_pool.run(call, batch)):
            await outcome

    write.__name__ = getattr(function, "__name__", type(function).__name__)
    return write
