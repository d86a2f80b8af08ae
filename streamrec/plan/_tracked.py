"""The plan of `ingest`: what is new in the files since a cursor, whichever files there are now."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque

import anyio
from anyio.abc import TaskGroup

from streamrec.plan._ledger import FileProgress, Ledger, LedgerState
from streamrec.plan._place import origin
from streamrec.plan._plan import Plan
from streamrec.plan._probe import Probe, local_heads
from streamrec.plan._recognize import Later, Recognizer
from streamrec.plan._shard import by_name
from streamrec.plan._split import Progress, Split
from streamrec.records._codecs import PLAIN
from streamrec.storage._entry import Entry
from streamrec.storage._files import FileSystems
from streamrec.storage._retry import Calls

PLANNED_AT_ONCE = 256


class TrackedPlan(Plan):
    """One pass over the files that are there at the start. A ledger tracks how far each has been read."""

    has_more = True

    async def prepare(self) -> None:
        self._open_ledger()
        entries = await self._list_files()
        self._listed = {entry.name: entry for entry in entries}
        self._ledger.absent |= self._ledger.lines.keys() - self._listed.keys()
        self._changed = deque(filter(self._has_news, entries))
        self._is_first_run = not self._ledger.lines
        self.in_order = self.options.ordered or self.options.limit is not None
        self.stats.files += len(self._changed)
        self.stats.stored_bytes += sum(map(self._unread_bytes, self._changed))

    def _open_ledger(self) -> None:
        options = self.options
        self.identity = {"shard": "{} of {}".format(*options.shard), "offset": options.offset}
        self._ledger = Ledger(self.resume.checked(LedgerState, self.identity) if self.resume else None)
        self._recognizer = Recognizer(options, self._ledger, self._probe, self._look)
        self._is_mine = by_name(*options.shard)
        self._numbers = itertools.count()
        self._file_systems = FileSystems()

    def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks

    async def more(self) -> list[Split]:
        splits: list[Split] = []
        while self._changed and not splits:
            entries = [self._changed.popleft() for _ in range(min(len(self._changed), PLANNED_AT_ONCE))]
            sizes = list(map(self._unread_bytes, entries))
            for split, size in zip(await self._recognize_all(entries), sizes, strict=True):
                if split is None:
                    self.stats.files_done += 1
                    self.stats.stored_bytes_read += size
                else:
                    splits.append(self._numbered(split, size))
        return splits

    async def _recognize_all(self, entries: list[Entry]) -> list[Split | None]:
        if self._is_first_run:  # No file can be one that was read before.
            return [Split(entry, place=origin(self.options.offset), is_tracked=True) for entry in entries]
        splits = await self._new_files(entries)
        waiting = iter([number for number, split in enumerate(splits) if split is None])
        failures: list[Exception] = []

        async def work() -> None:
            for number in waiting:
                try:
                    splits[number] = await self._recognize(entries[number])
                except Exception as error:
                    failures.append(error)
                    tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for _ in range(self.options.max_open_files):
                tasks.start_soon(work)
        if failures:
            raise failures[0]
        return splits

    async def _recognize(self, entry: Entry) -> Split | None:
        while True:
            with contextlib.suppress(Later):  # The ledger changed while the file was being compared with it.
                return await self._recognizer.recognize(entry)

    async def _new_files(self, entries: list[Entry]) -> list[Split | None]:
        """The splits of the files that one look at their first frames shows to be new."""
        heads: dict[str, int] = {}
        if self.options.compression in ("auto", PLAIN) and not self.options.offset:
            local = [
                e for e in entries if e.name not in self._ledger.lines and self._file_systems.is_local(e)
            ]
            with contextlib.suppress(TimeoutError):
                found = (
                    await Calls(local[0].path, self.policy.timeout).run(local_heads, local) if local else []
                )
                heads = {entry.name: head for entry, head in zip(local, found, strict=True)}
        return [self._recognizer.if_new(entry, heads.get(entry.name, 0)) for entry in entries]

    def _numbered(self, split: Split, size: int) -> Split:
        return split._replace(number=next(self._numbers), size=None if split.entry.size is None else size)

    def _probe(self, entry: Entry) -> Probe:
        return Probe(entry, self.options, self.policy, self._tasks)

    async def _look(self, name: str) -> Entry | None:
        return self._listed.get(name)

    def _has_news(self, entry: Entry) -> bool:
        line = self._ledger.lines.get(entry.name)
        is_known = line is not None and line.state == "done" and line._version == entry.version
        return self._is_mine(entry.name) and not (is_known and entry.location is not None)

    def _unread_bytes(self, entry: Entry) -> int:
        """An estimate, in stored bytes."""
        size, line = entry.size or 0, self._ledger.lines.get(entry.name)
        if line is None or size < (line.size or 0):
            return size
        return size - min(size, line.offset if line.state in ("reading", "quarantined") else line.size or 0)

    @property
    def state(self) -> LedgerState:
        return self._ledger.state

    def advance(self, progress: Progress) -> None:
        entry, ending = progress.split.entry, progress.ending
        if ending is None:
            self._ledger.record((entry.name, FileProgress(progress.place, entry.size)))
            return
        if ending.state != "reading":
            line = FileProgress(
                progress.place, ending.size, ending.state, entry.version, entry.mtime, ending.seal
            )
            self._ledger.record((entry.name, line))
        elif progress.place != progress.split.place:
            self._ledger.record((entry.name, FileProgress(progress.place, entry.size)))
        if ending.state in ("done", "unfinished"):
            self.stats.quarantined.pop(entry.path, None)
        self._count_ending(progress)
