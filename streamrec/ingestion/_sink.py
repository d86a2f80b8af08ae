"""The protocol between `ingest` and the places where batches go."""

from __future__ import annotations

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from streamrec._errors import Error, SinkError
from streamrec.storage._retry import is_retryable

if TYPE_CHECKING:
    from streamrec._options import Options
    from streamrec.commit._destination import Destination
    from streamrec.commit._log_thread import LogThread
    from streamrec.decode._batch import Batch
    from streamrec.pipeline._cursor import Cursor


class RetryableError(Error):
    """Raise this from a sink to make `ingest` abort, reopen it and replay from the last commit."""


class BatchRefused(SinkError):
    """A batch does not fit the destination. None of it was taken, so the earlier ones can be committed."""


@dataclass(frozen=True)
class SinkContext:
    """What a sink is told when it opens.

    `schema` describes the decoder and its features, as JSON. `attempt` is 0 when a job starts, and counts
    up each time that the job opens the sink again after a failure.
    """

    schema: Mapping[str, Any] = field(default_factory=dict)
    attempt: int = 0


class Sink(ABC):
    """Where `ingest` sends batches. Only `write` is required, and calls come one at a time.

    A job calls `open`, then `write` and `commit` any number of times, then `close`. After a failure it calls
    `abort`, then `open` again or `close`. A sink that stores the cursor with its rows in one atomic
    `commit`, and returns it from `open`, gets every record exactly once.
    """

    async def open(self, context: SinkContext) -> Cursor | None:
        """Get ready, and return the cursor of the last commit if this sink stores one."""
        return None

    @abstractmethod
    async def write(self, batch: Batch) -> None:
        """Take a batch of one row or more. It need not be durable until `commit`."""

    async def commit(self, cursor: Cursor) -> None:
        """Make every batch since the last commit durable. There may be none, if only `cursor` moved."""
        return None

    async def abort(self) -> None:
        """Discard what was written since the last commit. Any other call may have stopped halfway."""
        return None

    async def close(self) -> None:
        """Let go of connections and locks. It is called once, even if `open` failed."""
        return None

    def wants_commit(self) -> bool:
        """Asked after each `write`: whether to commit now, without waiting for the commit interval."""
        return False

    def is_retryable(self, error: Exception) -> bool:
        """Whether to replay after `error`. Extend it with the passing faults of your own client library."""
        if isinstance(error, RetryableError | TimeoutError | ConnectionError):
            return True
        return isinstance(error, OSError) and is_retryable(error)

    def _log_thread(self) -> LogThread | None:
        """The commit log of an open sink, if it has one of ours."""
        return None

    def _stored_kinds(self) -> Mapping[str, str]:
        """The dtypes of the columns that an open sink has stored, where it knows them."""
        return {}


class LoggedSink(Sink):
    """A sink with a commit log of its own, in the folder `destination`."""

    destination: str
    _destination: Destination
    _is_reserved = False

    @contextlib.contextmanager
    def _reserved(self) -> Iterator[None]:
        """Keep other jobs from this object: its lock would not tell them apart."""
        if self._is_reserved:
            raise SinkError("another writer is using this sink", path=self.destination)
        self._is_reserved = True
        try:
            yield
        finally:
            self._is_reserved = False

    def _begin_job(self, options: Options, schema: Mapping[str, Any] | None, *, has_origin: bool) -> Options:
        """Learn a job's options, and return those to read with. `schema` is None unless it reads records.

        `has_origin` says whether the job was told where to begin.
        """
        return options

    def _begin_replay(self) -> None:
        """Learn, after `_begin_job`, that the job reads none of its source."""

    def _default_decoder(self) -> Any:
        """The decoder to use when the job names none."""
        return None


class FunctionSink(Sink):
    """A bare async function as a sink."""

    def __init__(self, function: Callable[[Batch], Awaitable[object]]) -> None:
        self._function = function

    async def write(self, batch: Batch) -> None:
        outcome = self._function(batch)
        if not inspect.isawaitable(outcome):
            raise TypeError(f"a sink function must be async, and {self._function!r} is not")
        await outcome


def is_async(function: Any) -> bool:
    """Whether this is an `async def`, bare or under decorators."""
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))


def as_sink(sink: object) -> Sink:
    """The `Sink` for what the caller passed as one."""
    if isinstance(sink, Sink):
        for name in ("open", "write", "commit", "abort", "close"):
            if not is_async(getattr(sink, name)):
                raise TypeError(f"{type(sink).__name__}.{name} must be async")
        for name in ("wants_commit", "is_retryable"):  # Their coroutine would count as true.
            if is_async(getattr(sink, name)):
                raise TypeError(f"{type(sink).__name__}.{name} must not be async")
        return sink
    if isinstance(sink, type):
        raise TypeError(f"the sink is the class {sink.__name__}; pass an instance of it")
    if callable(sink):
        return FunctionSink(sink)
    raise TypeError(
        f"a sink is a Sink, such as sinks.Safetensors(dest), or an async function, not {type(sink).__name__}"
    )
