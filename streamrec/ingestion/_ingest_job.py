"""The loop of `ingest`: write, commit, and after a failure abort, reopen and replay."""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio

from streamrec._errors import SinkError, printable
from streamrec._threads import io_pool
from streamrec.commit._commit_log import Enclosure
from streamrec.ingestion._rejects import ErrorRateExceeded, Rejects, letter_of
from streamrec.ingestion._sink import BatchRefused, Sink, SinkContext
from streamrec.pipeline._cursor import Cursor
from streamrec.storage._retry import backoff
from streamrec.storage._urls import display

if TYPE_CHECKING:
    from streamrec._options import Options
    from streamrec._stats import Stats
    from streamrec.commit._dead_letters import DeadLetter
    from streamrec.decode._batch import Batch
    from streamrec.ingestion._feed import BatchSource
    from streamrec.records._frames import Skip

_T = TypeVar("_T")
_logger = logging.getLogger("streamrec")

CLEANUP_SECONDS = 2.0  # For each of abort and close, once the job is cancelled.
LETTER_BYTES = 16 << 20  # Dead letters wait in memory, so this many bring their commit forward.


class StopEvent(Protocol):
    """An `asyncio.Event` or an `anyio.Event`."""

    def is_set(self) -> bool: ...
    async def wait(self) -> object: ...


class _SinkFailed(Exception):
    """Tells the sink's errors from the source's, which a replay would only meet again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass
class _Uncommitted:
    cursor: Cursor | None = None
    rows: int = 0
    batches: int = 0
    due: float = math.inf
    accepted: int = 0
    rejected: int = 0
    letters: list[DeadLetter] = field(default_factory=list)
    letter_bytes: int = 0
    replay: Mapping[str, Any] | None = None

    def add_letters(self, letters: list[DeadLetter]) -> None:
        self.letters += letters
        self.letter_bytes += sum(len(each.payload or b"") + len(each.reason) + 256 for each in letters)


@dataclass(kw_only=True, eq=False)
class Job:
    source: BatchSource
    sink: Sink
    name: str
    folder: str | None  # The destination or state folder.
    options: Options
    stats: Stats
    first_cursor: Callable[[], Awaitable[Cursor | None]]
    commit_interval: float | None
    stop: StopEvent | None
    timeout: float | None
    retries: int | None

    _committed: Cursor | None = None
    _uncommitted: _Uncommitted = field(default_factory=_Uncommitted)
    _failures: int = 0
    _batches_per_commit: float = math.inf
    _has_read: bool = False
    _needs_abort: bool = False
    _counted: tuple[int, int] = (0, 0)  # The stats' records and bytes, as of the latest batch.
    _waiting: anyio.CancelScope = field(default_factory=anyio.CancelScope)

    async def run(self) -> None:
        started, seconds_before = time.monotonic(), self.stats.seconds
        failure: BaseException | None = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._watch_stop)
                try:
                    await self._attempts()
                    await self._call("abort", self._abort)
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as error:  # Carried out by hand, so that no ExceptionGroup wraps it.
                    failure = error.error if isinstance(error, _SinkFailed) else error
                    await self._tidy("abort", self._abort)
                tasks.cancel_scope.cancel()
        except BaseException:
            await self._tidy("abort", self._abort, hurry=True)
            await self._tidy("close", self.sink.close, hurry=True)
            raise
        if failure is not None:
            await self._tidy("close", self.sink.close)
            raise failure
        await self._within_timeout("close", self.sink.close)
        self.stats.seconds = seconds_before + time.monotonic() - started

    async def _attempts(self) -> None:
        for attempt in itertools.count():
            try:
                return await self._attempt(attempt)
            except _SinkFailed as failed:
                error = failed.error
            pause = self._pause_after(error)
            await self._tidy("abort", self._abort)
            with self._until_stop():
                await anyio.sleep(pause)
            if self._stopped():
                return None

    async def _attempt(self, attempt: int) -> None:
        context = SinkContext(self.source._describe(), attempt)
        with self._until_stop() as opening:
            if self.folder is not None and not self._has_read:
                await self._refuse_own_output(self.folder)
            stored = await self._call("open", self.sink.open, context)
        if opening.cancelled_caught:
            return
        self._reopened(stored)
        self.source._keep_kinds(self.sink._stored_kinds())
        await self._read(await self.first_cursor() if self._committed is None else self._committed)

    async def _read(self, resume: Cursor | None) -> None:
        failure, rejects = None, Rejects(self.options)
        async with (
            self.source._feed(resume, self.stats, replace(self.options, on_skip=rejects.note)) as batches,
            self.source._cleaning_up(lambda: self._committed) as clean_up,
        ):
            try:
                await self._pump(batches, resume, rejects)
            except Exception as error:
                failure = error
        if isinstance(failure, ErrorRateExceeded) and not rejects.allows(
            self._uncommitted.rejected, self._uncommitted.accepted
        ):
            raise failure  # With a commit, each new start would get a little further into the bad records.
        if isinstance(failure, _SinkFailed):
            if not isinstance(failure.error, BatchRefused):
                raise failure
            failure = failure.error
        await self._commit()
        while clean_up and (cursor := await clean_up.finish(is_stopped=self._stopped())):
            self._uncommitted.cursor = cursor
            await self._commit()
        if failure is not None:
            raise failure

    async def _refuse_own_output(self, folder: str) -> None:
        try:
            is_listed = await io_pool.run(self.source._would_list, folder)
        except OSError as error:  # An outage at the start is waited out like any other.
            raise _SinkFailed(error) from None
        if is_listed:
            reason = "the source would list the files written here, and read them back; write somewhere else"
            raise SinkError(reason, path=display(folder))

    def _reopened(self, stored: object) -> None:
        if not isinstance(stored, Cursor | None):
            raise TypeError(f"a sink's open returns a Cursor or None, not {type(stored).__name__}")
        if stored is not None:
            if stored == self._uncommitted.cursor:  # Only the answer to the commit was lost.
                self._count_commit()
            self._committed = stored
        self._clear_uncommitted()
        if not self._has_read:  # Otherwise only a commit shows that it works: a full disk opens well.
            self.stats.storage_errors.pop(self.name, None)

    async def _pump(self, batches: AsyncIterator[Batch], resume: Cursor | None, rejects: Rejects) -> None:
        self._start_counting()
        while not self._stopped():
            batch = None
            self._has_read = True
            with self._until_stop(self._uncommitted.due):
                batch = await anext(batches, None)
                if batch is None:
                    rejects.take(0)  # Those among a remainder that was dropped.
                    if self._uncommitted.cursor is None:  # So that `start_from` is stored in any case.
                        self._uncommitted.cursor = self._committed or resume
                    return
            if batch is not None:
                cursor = batch.cursor
                await self._write(batch, rejects, self.options)
                self._uncommitted.cursor = cursor
            if self._is_commit_due(has_written=batch is not None and batch.num_rows > 0):
                await self._commit()

    def _is_commit_due(self, *, has_written: bool) -> bool:
        return (
            anyio.current_time() >= self._uncommitted.due
            or self._uncommitted.batches >= self._batches_per_commit
            or self._uncommitted.letter_bytes >= LETTER_BYTES
            or (has_written and self.sink.wants_commit())
        )

    def _start_counting(self) -> None:
        self._counted = self.stats.records, self.stats.bytes

    async def _write(
        self,
        batch: Batch,
        rejects: Rejects,
        options: Options,
        to_letter: Callable[[Skip], DeadLetter] = letter_of,
    ) -> None:
        """Hand on a batch, and keep the dead letters among its records for the same commit."""
        uncommitted, stats, rows = self._uncommitted, self.stats, batch.num_rows
        accepted, nbytes = stats.records - self._counted[0], stats.bytes - self._counted[1]
        self._start_counting()
        try:
            skips = rejects.take(accepted)
        finally:
            stats.error_rate = rejects.rate
        if uncommitted.due == math.inf and self.commit_interval is not None:
            uncommitted.due = anyio.current_time() + self.commit_interval
        if rows:
            self._needs_abort = True
            await self._call("write", self.sink.write, batch)
            uncommitted.rows += rows
            uncommitted.batches += 1
        if options.on_error == "dead_letter":
            uncommitted.add_letters(list(map(to_letter, skips)))
        uncommitted.accepted += accepted
        uncommitted.rejected += len(skips)
        stats.uncommitted_records = uncommitted.accepted + uncommitted.rejected
        stats.uncommitted_bytes += nbytes + sum((skip.end or skip.start) - skip.start for skip in skips)
        if stats.uncommitted_records and stats.uncommitted_since is None:
            stats.uncommitted_since = time.time()

    def _clear_uncommitted(self) -> None:
        self._uncommitted, stats = _Uncommitted(), self.stats
        stats.uncommitted_records, stats.uncommitted_bytes, stats.uncommitted_since = 0, 0, None

    async def _commit(self) -> None:
        uncommitted, cursor = self._uncommitted, self._uncommitted.cursor
        has_news = uncommitted.rows or uncommitted.letters or uncommitted.replay
        if cursor is not None and (has_news or cursor != self._committed):
            self._needs_abort = True
            started = time.monotonic()
            if (thread := self.sink._log_thread()) is not None:
                source = None if uncommitted.replay else self.source._whereabouts()
                thread.log.enclosure = Enclosure(uncommitted.letters, uncommitted.replay, source)
            await self._call("commit", self.sink.commit, cursor)
            self.stats.commit_seconds += time.monotonic() - started
            self._needs_abort = False
            self._committed = cursor
            self._count_commit()
        self._clear_uncommitted()

    def _count_commit(self) -> None:
        self.stats.commits += 1
        self.stats.rows_written += self._uncommitted.rows
        self.stats.last_commit_time = time.time()
        self.stats.storage_errors.pop(self.name, None)
        self._failures = 0
        self._batches_per_commit *= 2
        if letters := self._uncommitted.letters:
            self.stats.dead_letters += len(letters)
            for letter in letters:
                self.stats.dead_letter_kinds[letter.kind] = (
                    self.stats.dead_letter_kinds.get(letter.kind, 0) + 1
                )
            _logger.warning("dead letters in this commit: %d. The first is %s", len(letters), letters[0])

    def _pause_after(self, error: Exception) -> float:
        """Seconds to wait before replaying. Raises if there is to be no replay."""
        message = printable(str(error) or type(error).__name__)
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        retryable = self.sink.is_retryable(error) or (full and self.options.follow)
        if not retryable or (self.retries is not None and self._failures >= self.retries):
            raise error
        if self._has_read and not self.source._replayable:
            reason = f"the sink failed ({message}), and a pipe or iterable cannot be replayed"
            raise SinkError(reason, path=self.name) from error
        if self._failures:
            # A sink that fails more often than it commits would never get ahead. Start small, and double.
            self._batches_per_commit = 1.0
        pause = backoff(self._failures)
        self._failures += 1
        self._needs_abort = True
        self.stats.sink_retries += 1
        self.stats.storage_errors[self.name] = message
        _logger.warning(
            "%s: %s; replaying from the last commit in %.1f s", printable(self.name), message, pause
        )
        return pause

    async def _abort(self) -> None:
        if self._needs_abort:
            try:
                await self.sink.abort()
            except Exception:
                self._needs_abort = False
                raise
            self._needs_abort = False

    async def _call(self, step: str, method: Callable[..., Awaitable[_T]], *args: Any) -> _T:
        try:
            return await self._within_timeout(step, method, *args)
        except Exception as error:
            raise _SinkFailed(error) from None

    async def _within_timeout(self, step: str, method: Callable[..., Awaitable[_T]], *args: Any) -> _T:
        with anyio.move_on_after(self.timeout):
            return await method(*args)
        reason = f"the sink's {step} did not return in {self.timeout:g} s (sink_timeout)"
        raise TimeoutError(errno.ETIMEDOUT, reason)

    async def _tidy(self, step: str, method: Callable[[], Awaitable[None]], *, hurry: bool = False) -> None:
        """Abort or close while another error is on its way out, which nothing here may hide."""
        try:
            with anyio.fail_after(CLEANUP_SECONDS if hurry else self.timeout, shield=hurry):
                await method()
        except Exception as error:
            _logger.warning("%s: the sink's %s failed: %r", printable(self.name), step, error)

    def _stopped(self) -> bool:
        return self.stop is not None and self.stop.is_set()

    @contextlib.contextmanager
    def _until_stop(self, deadline: float = math.inf) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope(deadline=deadline) as self._waiting:
            if self._stopped():
                self._waiting.cancel()
            yield self._waiting

    async def _watch_stop(self) -> None:
        if self.stop is not None:
            await self.stop.wait()
            self._waiting.cancel()
