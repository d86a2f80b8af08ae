"""The plan of `follow=True`: a ledger that is kept for ever, as files arrive and grow.

A file with news waits in a queue, is recognised, becomes a split, and is done when that split's ending has
been folded into the ledger. Only then can it be queued again. Files take turns, so order holds within each
file only. Storage failures never end the plan: they are reported, and the file or the listing is tried again.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import deque
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from streamrec import _kernel
from streamrec._errors import printable
from streamrec.discovery._watch import Changes, Watcher
from streamrec.plan._recognize import Later
from streamrec.plan._split import Progress, Split
from streamrec.plan._tracked import PLANNED_AT_ONCE, TrackedPlan
from streamrec.records._header import FOOTER_SIZE
from streamrec.storage._entry import Entry
from streamrec.storage._retry import FileChanged, backoff

_log = logging.getLogger("streamrec")

_LOOKED_AT_ONCE = 1024
_SOURCE = "<listing>"
_SETTLE_SECONDS = 1.0
_BYTES_AT_ONCE = 4 << 20


@dataclass(slots=True)
class _News:
    """A file that has something to read."""

    entry: Entry
    since: float
    is_busy: bool = False  # It is being recognised or read.
    failures: int = 0


class FollowPlan(TrackedPlan):
    in_order = False

    async def prepare(self) -> None:
        if not self.source.followable:
            raise ValueError("follow=True needs paths, folders, globs or URLs")
        self._open_ledger()
        self._watcher = Watcher(self.source, self.policy, self.options.poll_interval)
        self._backlog: dict[str, _News] = {}
        self._grown: dict[str, None] = {}  # Of those, the ones that wait for their turn. These go first,
        self._new: dict[str, None] = {}  # so that a heap of new files does not hold up a live one.
        self._postponed: dict[str, float] = {}
        self._ready: deque[Split] = deque()
        self._tails: dict[str, tuple[str, int, float]] = {}  # Unfinished: path, offset, and since when.
        self._damage: dict[str, tuple[int, float]] = {}  # The file's size when damage was seen, and when.
        self._quarantined: dict[str, str] = {}  # The path of each name that the stats list.
        self._changed_state = asyncio.Event()
        self._probes = anyio.Semaphore(self.options.max_open_files)
        self._loop = asyncio.get_running_loop()

    def start(self, tasks: TaskGroup) -> None:
        super().start(tasks)
        tasks.start_soon(self._watch)
        tasks.start_soon(self._plan)

    async def more(self) -> list[Split]:
        while not self._ready:
            await self._wait()
        splits = [self._ready.popleft()]
        room = _BYTES_AT_ONCE - (splits[0].size or 0)
        while self._ready and (room := room - (self._ready[0].size or 0)) >= 0:
            splits.append(self._ready.popleft())
        self._wake()
        return splits

    def _count_ending(self, progress: Progress) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._note_ending, progress)

    async def _wait(self) -> None:
        await self._changed_state.wait()

    def _wake(self) -> None:
        self._changed_state.set()
        self._changed_state.clear()

    async def _watch(self) -> None:
        failures, first = 0, True
        while True:
            pause = self.options.poll_interval
            try:
                changes = await self._watcher.poll()
            except OSError as error:
                self._report_failure(_SOURCE, error)
                pause, failures = max(pause, backoff(failures)), failures + 1
            else:
                failures, self.stats.last_poll_time = 0, time.time()
                self.stats.storage_errors.pop(_SOURCE, None)
                if first:
                    self._ledger.absent |= self._ledger.lines.keys()
                    first = False
                await self._take_changes(changes)
            self._keep_house()
            await anyio.sleep(pause)

    async def _take_changes(self, changes: Changes) -> None:
        if self.options.offset and len(changes.changed) > 1:
            raise ValueError("offset= is a place in one file, and the source has several")
        self._ledger.absent.difference_update(entry.name for entry in changes.changed)
        for name in changes.vanished:
            self._note_gone(name)
        for count, entry in enumerate(changes.changed, 1):
            if self._has_news(entry) or entry.name in self._backlog:
                self._enlist(entry)
            if count % _LOOKED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()

    def _enlist(self, entry: Entry) -> None:
        news = self._backlog.setdefault(entry.name, _News(entry, time.monotonic()))
        news.entry = entry
        if not news.is_busy and entry.name not in self._postponed:
            self._queue(entry.name)

    def _queue(self, name: str) -> None:
        if name not in self._new and name not in self._grown:
            (self._grown if name in self._ledger.lines else self._new)[name] = None
        self._wake()

    def _note_gone(self, name: str) -> None:
        """The ledger keeps its line: the file may come back with its mount, or under another name."""
        stats = self.stats
        if name in self._ledger.lines:
            self._ledger.absent.add(name)
        self._recognizer.forget(name)
        stats.quarantined.pop(self._quarantined.pop(name, ""), None)
        for waiting in (self._grown, self._new, self._postponed, self._damage):
            waiting.pop(name, None)
        if (unread := self._backlog.get(name)) and not unread.is_busy:
            del self._backlog[name]
            stats.storage_errors.pop(unread.entry.path, None)
            _log.warning("%s: the file went away before it was read to its end", printable(unread.entry.path))
        if tail := self._tails.pop(name, None):
            stats.unfinished.pop(tail[0], None)
            message = "%s: the file went away with its record at offset %d unfinished"
            _log.warning(message, printable(tail[0]), tail[1])

    def _keep_house(self) -> None:
        now, stats = time.monotonic(), self.stats
        for name in [name for name, due in self._postponed.items() if due <= now]:
            del self._postponed[name]
            self._queue(name)
        for path, offset, since in self._tails.values():
            if path not in stats.unfinished and now - since >= self.options.tail_timeout:
                stats.unfinished[path] = offset
                message = "%s: the data at offset %d has been unfinished for %.0f s"
                _log.warning(message, printable(path), offset, now - since)
        unread = sum(name not in self._ledger.lines for name in self._backlog)
        stats.files = len(self._ledger.lines) - len(self._ledger.absent) + unread
        unfinished = len(self._backlog.keys() | self._tails.keys()) + len(stats.quarantined)
        stats.files_done = max(0, stats.files - unfinished)
        stats.backlog_files = len(self._backlog)
        stats.backlog_bytes = sum(self._unread_bytes(news.entry) for news in self._backlog.values())
        stats.lag_seconds = now - min((news.since for news in self._backlog.values()), default=now)

    async def _plan(self) -> None:
        """Turn the files that wait into splits, a little ahead of the engine."""
        while True:
            queue = self._grown or (self._new if len(self._ready) < PLANNED_AT_ONCE else {})
            if not queue:
                await self._wait()
                continue
            entries = [self._backlog[name].entry for name in itertools.islice(queue, PLANNED_AT_ONCE)]
            for entry in entries:
                del queue[entry.name]
                self._backlog[entry.name].is_busy = True
            for entry, split in zip(entries, await self._new_files(entries), strict=True):
                if split is not None:
                    self._make_ready(split, self._unread_bytes(entry))
                else:
                    await self._probes.acquire()
                    self._tasks.start_soon(self._visit, entry)

    async def _visit(self, entry: Entry) -> None:
        size, line = self._unread_bytes(entry), self._ledger.lines.get(entry.name)
        try:
            settled = await self._settled_size(entry)
            split = await self._recognizer.recognize(entry)
        except (Later, OSError) as error:
            await self._try_again(entry, error)
        else:
            if split is None:
                self._note_read(entry)
            else:
                was_quarantined = line is not None and (line.state, line._place) == (
                    "quarantined",
                    split.place,
                )
                self._make_ready(split._replace(was_quarantined=was_quarantined), size, settled)
        finally:
            self._probes.release()

    async def _settled_size(self, entry: Entry) -> float:
        """Up to where damage counts. On a network mount, zeros show where the writer's blocks are late."""
        if entry.name not in self._damage:
            return 0
        size, waited = self._damage[entry.name][0], time.monotonic() - self._damage[entry.name][1]
        if waited < self.options.tail_timeout:
            if waited < _SETTLE_SECONDS:
                return 0
            async with self._probe(entry) as probe:
                if await probe.seal(entry.size or 0, FOOTER_SIZE) == _kernel.crc32c(bytes(FOOTER_SIZE)):
                    return 0
        return math.inf if (entry.size or 0) <= size else size

    def _make_ready(self, split: Split, size: int, settled: float = 0) -> None:
        self.stats.stored_bytes += size
        split = self._numbered(split._replace(settled=settled), size)
        (self._ready.appendleft if split.place.offset else self._ready.append)(split)
        self._wake()

    def _note_ending(self, progress: Progress) -> None:
        split, ending = progress.split, progress.ending
        assert ending is not None
        entry = split.entry
        self._recognizer.note_ended(entry.name)
        if ending.state != "reading":
            self._note_read(entry)
        elif isinstance(ending.cause, OSError):
            with contextlib.suppress(RuntimeError):  # The read has been closed.
                self._tasks.start_soon(self._try_again, entry, ending.cause)
        else:
            if split.settled or entry.name not in self._damage:  # It is not the damage that was seen before.
                self._damage[entry.name] = entry.size or 0, time.monotonic()
            self._postpone(entry.name, min(_SETTLE_SECONDS, self.options.tail_timeout))

    def _note_read(self, entry: Entry) -> None:
        """A file has been read as far as it went, and the ledger has its line."""
        name, stats = entry.name, self.stats
        line = self._ledger.lines.get(name)
        stats.storage_errors.pop(entry.path, None)
        if line is not None and line.state == "quarantined":
            self._quarantined[name] = entry.path
        else:
            stats.quarantined.pop(self._quarantined.pop(name, ""), None)
        is_unfinished = line is not None and line.state == "unfinished"
        if line is None or not is_unfinished or self._tails.get(name, (None, None))[1] != line.offset:
            stats.unfinished.pop(entry.path, None)
            self._tails.pop(name, None)
        if line is not None and is_unfinished:
            self._tails.setdefault(name, (entry.path, line.offset, time.monotonic()))
        latest = self._backlog.pop(name).entry
        if latest.version != entry.version:
            self._enlist(latest)

    async def _try_again(self, entry: Entry, error: Exception) -> None:
        news, pause = self._backlog[entry.name], 0.0
        if isinstance(error, OSError) and not isinstance(error, FileChanged):
            # A missing file is retried too, until the listing agrees that it has gone.
            if news.failures or not isinstance(error, FileNotFoundError):
                self._report_failure(entry.path, error)
            pause, news.failures = backoff(news.failures), news.failures + 1
        self._postpone(entry.name, pause)
        with contextlib.suppress(OSError):
            if (current := await self._look(entry.name)) is None:
                self._note_gone(entry.name)
            elif entry.name in self._backlog:
                self._enlist(current)

    def _postpone(self, name: str, seconds: float) -> None:
        self._backlog[name].is_busy = False
        self._postponed[name] = time.monotonic() + seconds

    def _report_failure(self, path: str, error: OSError) -> None:
        errors = self.stats.storage_errors
        if errors.get(path) != str(error):
            _log.warning("%s: %s; trying again", printable(path), printable(str(error)))
        errors[path] = str(error)

    async def _look(self, name: str) -> Entry | None:
        return await self._watcher.look(name)
