"""Following: reading with a ledger for ever, as files arrive and grow."""

from __future__ import annotations

import itertools
import logging
import time
from functools import partial
from typing import NamedTuple

import anyio

from streamrec._errors import printable
from streamrec.discovery._watch import Changes, Watcher
from streamrec.pipeline._budget import Wakeup
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._cursor import Change
from streamrec.pipeline._file_reader import FileReader
from streamrec.pipeline._ledger_reading import LedgerReading
from streamrec.pipeline._place import FileProgress, Place
from streamrec.pipeline._pump import Pump
from streamrec.pipeline._reading import Flow, Later
from streamrec.pipeline._small_files import grouped
from streamrec.pipeline._steps import Mark
from streamrec.storage._entry import Entry
from streamrec.storage._retry import FileChanged, backoff

_log = logging.getLogger("streamrec")

_LOOKED_AT_ONCE = 1024
_SOURCE = "<listing>"


class _Backlog(NamedTuple):
    entry: Entry
    since: float
    failures: int = 0


class FollowedReading(LedgerReading):
    """Files take turns as they have news, so order holds within each file only.

    Storage failures never end it: they are reported, and the file or the listing is tried again.
    """

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        self._watcher = Watcher(flow.source, flow.policy, flow.options.poll_interval)
        self._backlog: dict[str, _Backlog] = {}  # Every file with news, until a visit has read it.
        self._grown: dict[str, None] = {}  # Of those, the ones that wait for a lane. These go first,
        self._new: dict[str, None] = {}  # so that a heap of new files does not hold up a live one.
        self._postponed: dict[str, float] = {}
        self._visiting: set[str] = set()
        self._tails: dict[str, tuple[str, int, float]] = {}  # Unfinished: path, offset, and since when.
        self._arrivals = Wakeup()
        lines = self._ledger.lines
        self._quarantined = {
            name: ("", line._place) for name, line in lines.items() if line.state == "quarantined"
        }

    async def prepare(self) -> None:
        if not self._flow.source.followable:
            raise ValueError("follow=True needs paths, folders, globs or URLs")

    def start(self) -> None:
        self._track = self._flow.track(ordered=False)
        self._flow.tasks.start_soon(self._watch)
        self._track.run(self._launch)

    async def _watch(self) -> None:
        failures, first = 0, True
        while True:
            pause = self._flow.options.poll_interval
            try:
                changes = await self._watcher.poll()
            except OSError as error:
                self._report_failure(_SOURCE, error)
                pause, failures = max(pause, backoff(failures)), failures + 1
            else:
                failures, self._flow.stats.last_poll_time = 0, time.time()
                self._flow.stats.storage_errors.pop(_SOURCE, None)
                if first:
                    self._ledger.absent |= self._ledger.lines.keys()
                    first = False
                await self._take_changes(changes)
            self._keep_house()
            await anyio.sleep(pause)

    async def _take_changes(self, changes: Changes) -> None:
        if self._flow.options.offset and len(changes.changed) > 1:
            raise ValueError("offset= is a place in one file, and the source has several")
        self._ledger.absent.difference_update(entry.name for entry in changes.changed)
        for name in changes.vanished:
            self._note_gone(name)
        now = time.monotonic()
        for count, entry in enumerate(changes.changed, 1):
            if self._has_news(entry) or entry.name in self._visiting:
                self._enlist(entry, now)
            if count % _LOOKED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()

    def _enlist(self, entry: Entry, now: float) -> None:
        waiting = self._backlog.get(entry.name)
        self._backlog[entry.name] = waiting._replace(entry=entry) if waiting else _Backlog(entry, now)
        if entry.name not in self._visiting and entry.name not in self._postponed:
            self._queue(entry.name)

    def _queue(self, name: str) -> None:
        if name not in self._new and name not in self._grown:
            (self._grown if name in self._ledger.lines else self._new)[name] = None
        self._arrivals.notify()

    def _note_gone(self, name: str) -> None:
        """The ledger keeps its line: the file may come back with its mount, or under another name."""
        stats = self._flow.stats
        if name in self._ledger.lines:
            self._ledger.absent.add(name)
        self._recognizer.forget(name)
        if quarantined := self._quarantined.get(name):
            stats.quarantined.pop(quarantined[0], None)
        for waiting in (self._grown, self._new, self._postponed):
            waiting.pop(name, None)
        if name not in self._visiting and (unread := self._backlog.pop(name, None)):
            stats.storage_errors.pop(unread.entry.path, None)
            _log.warning("%s: the file went away before it was read to its end", printable(unread.entry.path))
        if tail := self._tails.pop(name, None):
            stats.unfinished.pop(tail[0], None)
            _log.warning(
                "%s: the file went away with its record at offset %d unfinished", printable(tail[0]), tail[1]
            )

    def _keep_house(self) -> None:
        now, stats = time.monotonic(), self._flow.stats
        for name in [name for name, due in self._postponed.items() if due <= now]:
            del self._postponed[name]
            self._queue(name)
        for path, offset, since in self._tails.values():
            if path not in stats.unfinished and now - since >= self._flow.options.tail_timeout:
                stats.unfinished[path] = offset
                _log.warning(
                    "%s: the data at offset %d has been unfinished for %.0f s",
                    printable(path),
                    offset,
                    now - since,
                )
        self._recognizer.drop_stale()
        unread = sum(name not in self._ledger.lines for name in self._backlog)
        stats.files = len(self._ledger.lines) - len(self._ledger.absent) + unread
        stats.files_done = max(
            0, stats.files - len(self._backlog.keys() | self._tails.keys()) - len(stats.quarantined)
        )
        stats.backlog_files = len(self._backlog)
        stats.backlog_bytes = sum(self._unread_bytes(waiting.entry) for waiting in self._backlog.values())
        stats.lag_seconds = now - min((waiting.since for waiting in self._backlog.values()), default=now)

    async def _launch(self) -> None:
        while True:
            await self._track.free_lane()
            queue = self._grown or self._new
            if not queue:
                await self._arrivals.wait()
                continue
            front = [self._backlog[name].entry for name in itertools.islice(queue, _LOOKED_AT_ONCE)]
            group = next(grouped(self._flow, front, self._small_size))
            for entry in group:
                del queue[entry.name]
                self._visiting.add(entry.name)
            self._flow.stats.stored_bytes += sum(map(self._unread_bytes, group))
            self._flow.files_at_once = min(len(self._backlog), self._flow.options.max_open_files)
            await self._track.start(partial(self._visit_all, group))

    async def _visit(self, entry: Entry, channel: Channel) -> None:
        name = entry.name
        try:
            await self._read(entry, channel)
        except Later as later:
            self._postpone(name, later.seconds)
        except FileChanged:
            self._postpone(name, 0.0)
        except OSError as error:
            # A missing file is retried too, until the listing agrees that it has gone.
            failures = self._backlog[name].failures
            self._backlog[name] = self._backlog[name]._replace(failures=failures + 1)
            if failures or not isinstance(error, FileNotFoundError):
                self._report_failure(entry.path, error)
            self._postpone(name, backoff(failures))
        else:
            return
        try:
            current = await self._look(name)
        except OSError:
            return
        if current is None:
            self._note_gone(name)
        elif name in self._backlog:
            self._enlist(current, time.monotonic())

    def _postpone(self, name: str, seconds: float) -> None:
        self._visiting.discard(name)
        self._recognizer.busy.discard(name)
        self._postponed[name] = time.monotonic() + seconds

    def _report_failure(self, path: str, error: OSError) -> None:
        errors = self._flow.stats.storage_errors
        if errors.get(path) != str(error):
            _log.warning("%s: %s; trying again", printable(path), printable(str(error)))
        errors[path] = str(error)

    async def _look(self, name: str) -> Entry | None:
        return await self._watcher.look(name)

    def _post(self, channel: Channel, changes: list[Change]) -> None:
        for name, line in changes:
            self._ledger.set(name, line)
        channel.put(Mark(partial(self._journal.record, *changes)))

    def _note_queued(self, entry: Entry, place: Place) -> None:
        line = self._ledger.lines.get(entry.name)
        if line is None or line._place != place:
            self._ledger.set(entry.name, FileProgress(place, entry.size))

    def _end(
        self, entry: Entry, line: FileProgress, channel: Channel, pump: Pump | None, reader: FileReader | None
    ) -> None:
        if pump and self._quarantined.pop(entry.name, (None, None))[1] == line._place:
            pump.quarantine = None  # It has been reported, and a file that grows would be so at every poll.
        if line.state == "quarantined":
            self._quarantined[entry.name] = entry.path, line._place
        super()._end(entry, line, channel, pump, reader)

    def _note_end(self, entry: Entry, line: FileProgress, reader: FileReader | None) -> None:
        name, stats = entry.name, self._flow.stats
        self._ledger.set(name, line)
        self._recognizer.remember(entry, line, reader.frames if reader else None)
        stats.storage_errors.pop(entry.path, None)
        if line.state != "unfinished" or self._tails.get(name, (None, None))[1] != line.offset:
            stats.unfinished.pop(entry.path, None)
            self._tails.pop(name, None)
        if line.state == "unfinished":
            self._tails.setdefault(name, (entry.path, line.offset, time.monotonic()))
        self._visiting.discard(name)
        latest = self._backlog.pop(name).entry
        if latest.version != entry.version:
            self._enlist(latest, time.monotonic())
