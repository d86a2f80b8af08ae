"""The plan of `follow=True`: a ledger that is kept for ever, as files arrive and grow.

A file with news waits in a queue, is recognised, becomes a split, and is done when that split's ending has
been folded into the ledger. Only then can it be queued again; `_file.py` shows the phases. Files take turns,
so order holds within each file only. Storage failures never end the plan: they are reported, and the file or
the listing is tried again.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import deque

import anyio
from anyio.abc import TaskGroup

from streamrec import _kernel
from streamrec._errors import printable
from streamrec.discovery._watch import Changes, Watcher
from streamrec.plan._file import File, Phase, clock
from streamrec.plan._identity import Wait, move_seconds
from streamrec.plan._line import Line
from streamrec.plan._recognize import Later
from streamrec.plan._split import Progress, Split
from streamrec.plan._tracked import MOST_NOTED_GONE, PLANNED_AT_ONCE, TrackedPlan
from streamrec.records._header import FOOTER_SIZE
from streamrec.storage._entry import Entry
from streamrec.storage._retry import FileChanged, backoff

_log = logging.getLogger("streamrec")

_LOOKED_AT_ONCE = 512
_SOURCE = "<listing>"
_SETTLE_SECONDS = 1.0
_BYTES_AT_ONCE = 4 << 20
_REST_PER_LOOK = 4  # A doubtful file that keeps growing is read again at most a fifth of the time.
_BUSY = (Phase.EXAMINING, Phase.READING, Phase.LEAVING)
_BACKLOG = (Phase.QUEUED, Phase.EXAMINING, Phase.WAITING, Phase.READING)


class FollowPlan(TrackedPlan):
    in_order = False
    _is_first_run = _is_watching = False

    async def prepare(self) -> None:
        if not self.source.followable:
            raise ValueError("follow=True needs paths, folders, globs or URLs")
        self._open_ledger()
        # The queued files. Grown ones go first, so that a heap of new files holds up no live one.
        self._grown: dict[str, None] = {}
        self._new: dict[str, None] = {}
        self._ready: deque[Split] = deque()
        self._present = 0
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

    # Watching.

    async def _watch(self) -> None:
        failures = 0
        while True:
            pause = self.options.poll_interval
            try:
                await self._poll()
            except OSError as error:
                self._report_failure(_SOURCE, error)
                pause, failures = max(pause, backoff(failures)), failures + 1
            else:
                failures = 0
                self.stats.storage_errors.pop(_SOURCE, None)
                pause = 0 if self._watcher.is_behind else pause
            await self._keep_house()
            await anyio.sleep(pause)

    async def _poll(self) -> None:
        if not self._is_watching:
            await self._name_files()
            self._roll = await self._new_roll()
            recall = self._roll.recall if self.ledger.state.table else None
            self._watcher = Watcher(self.source, self.policy, self.options.poll_interval, recall)
            self._is_watching = True
        changes = await self._watcher.poll()
        self.stats.last_poll_time = time.time()
        if self._roll is not None:
            await self._note_absent(self._roll, self._watcher.__contains__)
            self._roll = None
        await self._take_changes(changes)
        self.is_listed = not self._watcher.is_behind

    async def _take_changes(self, changes: Changes) -> None:
        if self.options.offset and len(changes.changed) > 1:
            raise ValueError("offset= is a place in one file, and the source has several")
        self._present += changes.recalled
        for count, name in enumerate(filter(self._is_mine, changes.vanished), 1):
            self._present -= 1
            self._note_vanished(name, is_noted=count <= MOST_NOTED_GONE)
            if count % _LOOKED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
        # A file that was never read has no line, and is known under its new name by what storage calls it.
        unread = {
            file.entry.inode or file.entry.version: file
            for file in (self.files.values() if changes.changed else ())
            if file.phase is Phase.MISSING and file.unread
        }
        for count, entry in enumerate(changes.changed, 1):
            if (moved := unread.get(entry.inode or entry.version)) and entry.size >= moved.entry.size:  # type: ignore[operator]
                moved.unread = 0
            self._present += entry.name in changes.added and self._is_mine(entry.name)
            self._take(entry)
            if count % _LOOKED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()

    def _take(self, entry: Entry) -> None:
        """Take in how a file looks now."""
        news, file = self._news(entry, is_first_sight=not self.is_listed), self.files.get(entry.name)
        if file is None or file.phase is Phase.MISSING:
            self.files.pop(entry.name, None)
            if news is not None:
                self.files[entry.name] = news
                self._queue(news)
            return
        is_changed = entry.version != file.entry.version
        if is_changed:
            file.still_since = clock.now()
        file.entry, file.is_gone, file.unread = entry, False, news.unread if news else 0
        if file.phase in (Phase.UNFINISHED, Phase.QUARANTINED):
            file.since = clock.now()
            self._queue(file)
        elif file.phase is Phase.WAITING and is_changed:
            file.due = min(file.due, file.not_before)

    def _queue(self, file: File) -> None:
        name, file.phase = file.entry.name, Phase.QUEUED
        self.stats.held.pop(file.entry.path, None)
        (self._new if self.ledger.get(name) is None else self._grown)[name] = None
        self._wake()

    def _note_vanished(self, name: str, *, is_noted: bool = True) -> None:
        file, line = self.files.get(name), self.ledger.get(name)
        self._recognizer.forget(name)
        if file is not None and file.phase in _BUSY:
            file.is_gone = True
        elif file is not None and file.phase is not Phase.MISSING:
            self._drop(file)
            if line is not None:
                self._note_gone(name, line, file.entry)
            if file.phase in _BACKLOG and file.unread and not file.proven:
                now = clock.now()
                self.files[name] = File(file.entry, Phase.MISSING, now, now, file.unread)
        elif file is None and line is not None and is_noted:
            self._note_gone(name, line, Entry(name, name))

    def _drop(self, file: File) -> None:
        stats, entry = self.stats, file.entry
        del self.files[entry.name]
        for queue in (self._grown, self._new):
            queue.pop(entry.name, None)
        for listed in (stats.quarantined, stats.unfinished, stats.storage_errors, stats.held):
            listed.pop(entry.path, None)

    async def _keep_house(self) -> None:
        """End the waits that are over, and bring the stats up to date."""
        now, stats, options = clock.now(), self.stats, self.options
        backlog = unread = unfinished = unrecognised = 0
        oldest, missing = now, []
        for count, (key, file) in enumerate(list(self.files.items()), 1):
            phase = file.phase if self.files.get(key) is file else None
            if phase is Phase.WAITING and (file.due <= now or self._has_lost_its_original(file)):
                self._queue(file)
                phase = file.phase
            elif phase is Phase.MISSING and now - file.since >= move_seconds(options):
                missing.append((key, file))
            if (
                file.tail
                and now - file.tail[1] >= options.tail_timeout
                and phase in (Phase.UNFINISHED, Phase.WAITING)
            ):
                self._report_tail(file.entry.path, *file.tail)
            if phase in _BACKLOG:
                backlog, unread, oldest = backlog + 1, unread + file.unread, min(oldest, file.since)
                unrecognised += phase in (Phase.QUEUED, Phase.EXAMINING) and file.since <= now - move_seconds(
                    options
                )
            unfinished += phase in (Phase.UNFINISHED, Phase.QUARANTINED)
            if count % (8 * _LOOKED_AT_ONCE) == 0:
                await anyio.lowlevel.checkpoint()
        stats.files, stats.files_done = self._present, max(0, self._present - backlog - unfinished)
        stats.backlog_files, stats.backlog_bytes, stats.lag_seconds = backlog, unread, now - oldest
        if unrecognised or not self.is_listed:  # A missing file may be among those that await their turn.
            missing = []
        for key, file in missing:
            with contextlib.suppress(OSError):
                await self._report_lost(key, file)
        self.note_changed_ledger()

    def _has_lost_its_original(self, file: File) -> bool:
        if not file.original or file.original in self._watcher:
            return False
        file.original = ""
        return file.not_before <= clock.now() and file.proven is not None

    def _report_tail(self, path: str, offset: int, since: float) -> None:
        if path not in self.stats.unfinished:
            self.stats.unfinished[path] = offset
            message = "%s: the data at offset %d has been unfinished for %.0f s"
            _log.warning(message, printable(path), offset, clock.now() - since)

    def note_changed_ledger(self) -> None:
        if not self._ready:
            self._ready += self._news_of_the_ledger()
            self._wake()

    def would_have_found(self, key: str, line: Line, *, was_absent: bool) -> bool:
        stats = self.stats
        is_current = _SOURCE not in stats.storage_errors and stats.lag_seconds < self.options.tail_timeout
        return was_absent and is_current

    def note_cleaned(self, name: str) -> None:
        file = self.files.pop(name)
        if file.is_gone:
            self._note_vanished(name)
        elif file.entry.version:  # There was news meanwhile.
            self._take(file.entry)

    # Recognising.

    async def _plan(self) -> None:
        """Turn the files that wait into splits, a little ahead of the engine."""
        while True:
            queue = self._grown or (self._new if len(self._ready) < PLANNED_AT_ONCE else {})
            if not queue:
                await self._wait()
                continue
            files = [self.files[name] for name in itertools.islice(queue, PLANNED_AT_ONCE)]
            entries = [file.entry for file in files]
            for file in files:
                del queue[file.entry.name]
                file.phase = Phase.EXAMINING
            for file, entry, outcome in zip(files, entries, await self._without_a_probe(files), strict=True):
                if outcome is not None:
                    self._act(file, entry, outcome)
                else:
                    await self._probes.acquire()
                    self._tasks.start_soon(self._visit, file, entry)
            await anyio.lowlevel.checkpoint()

    async def _visit(self, file: File, entry: Entry) -> None:
        started = clock.now()
        try:
            settled = await self._settled_size(file, entry)
            outcome = await self._recognizer.recognize(file, entry)
        except (Later, OSError) as error:
            await self._try_again(file, error)
        else:
            file.not_before = clock.now() + _REST_PER_LOOK * min(clock.now() - started, _SETTLE_SECONDS)
            self._act(
                file, entry, outcome._replace(settled=settled) if isinstance(outcome, Split) else outcome
            )
        finally:
            self._probes.release()

    def _act(self, file: File, entry: Entry, outcome: Split | Wait | None) -> None:
        if isinstance(outcome, Wait):
            self.stats.held[entry.path] = outcome.reason
            if outcome.seconds == math.inf:
                file.tail = file.tail or (0, clock.now())
            self._postpone(file, outcome.seconds if entry.version == file.entry.version else 0)
            return
        self.stats.held.pop(entry.path, None)
        if outcome is None:
            self._note_read(file, entry)
        else:
            self.stats.stored_bytes += file.unread
            split = self._numbered(
                outcome._replace(settled=0) if file.damage is None else outcome, file.unread
            )
            (self._ready.appendleft if split.place.offset else self._ready.append)(split)
            self._wake()

    async def _settled_size(self, file: File, entry: Entry) -> float:
        """Up to where damage counts. On a network mount, zeros show where the writer's blocks are late."""
        if file.damage is None:
            return 0
        size, waited = file.damage[0], clock.now() - file.damage[1]
        if waited < self.options.tail_timeout:
            if waited < _SETTLE_SECONDS:
                return 0
            async with self._probe(entry) as probe:
                if await probe.seal(entry.size or 0, FOOTER_SIZE) == _kernel.crc32c(bytes(FOOTER_SIZE)):
                    return 0
        return math.inf if (entry.size or 0) <= size else size

    # After a read.

    def _note_ending(self, progress: Progress) -> None:
        split, ending = progress.split, progress.ending
        assert ending is not None
        file = self.files[split.entry.name]
        self._recognizer.note_ended(split.entry.name, file)
        file.phase = Phase.EXAMINING
        if ending.state != "reading":
            self._note_read(file, split.entry)
        elif isinstance(ending.cause, OSError):
            with contextlib.suppress(RuntimeError):  # The read has been closed.
                self._tasks.start_soon(self._try_again, file, ending.cause)
        else:
            if split.settled or file.damage is None:  # It is not the damage that was seen before.
                file.damage = split.entry.size or 0, clock.now()
            self._postpone(file, min(_SETTLE_SECONDS, self.options.tail_timeout))

    def _note_read(self, file: File, entry: Entry) -> None:
        """A file has been read as far as `entry` went, and the ledger has its line."""
        stats, line = self.stats, self.ledger.get(entry.name)
        state = line.state if line else "done"
        file.failures, file.proven = 0, None
        stats.storage_errors.pop(entry.path, None)
        if state != "quarantined":
            stats.quarantined.pop(entry.path, None)
        offset = line.place.offset if line and state == "unfinished" else None
        if file.tail is None or file.tail[0] != offset:
            stats.unfinished.pop(entry.path, None)
            file.tail = None if offset is None else (offset, clock.now())
        file.phase = Phase.QUARANTINED if state == "quarantined" else Phase.UNFINISHED
        if file.entry.version != entry.version and not file.is_gone:
            self._take(file.entry)
            return
        if state == "done":
            del self.files[entry.name]
        if file.is_gone:
            self._note_vanished(entry.name)

    async def _try_again(self, file: File, error: Exception) -> None:
        name, pause = file.entry.name, 0.0
        if isinstance(error, OSError) and not isinstance(error, FileChanged):
            # A missing file is retried too, until the listing agrees that it has gone.
            if file.failures or not isinstance(error, FileNotFoundError):
                self._report_failure(file.entry.path, error)
            pause, file.failures = backoff(file.failures), file.failures + 1
        with contextlib.suppress(OSError):
            if (current := await self._look(name)) is None:
                file.is_gone = True
            else:
                self._take(current)
        file.not_before = clock.now() + pause
        self._postpone(file, pause)

    def _postpone(self, file: File, seconds: float) -> None:
        file.phase, file.due = Phase.WAITING, clock.now() + seconds
        if file.is_gone:
            self._note_vanished(file.entry.name)

    def _report_failure(self, path: str, error: OSError) -> None:
        errors = self.stats.storage_errors
        if errors.get(path) != str(error):
            _log.warning("%s: %s; trying again", printable(path), printable(str(error)))
        errors[path] = str(error)

    async def _look(self, name: str) -> Entry | None:
        return await self._watcher.look(name)
