"""The plan of `ingest`: what is new in the files since a cursor, whichever files there are now."""

from __future__ import annotations

import contextlib
import itertools
import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

import anyio
from anyio.abc import TaskGroup

from streamrec._errors import CursorError, TruncatedError, printable
from streamrec._threads import io_pool
from streamrec.discovery._left_out import SET_ASIDE
from streamrec.discovery._watch_nodes import find_among
from streamrec.plan._file import File, Phase, clock
from streamrec.plan._identity import Wait, settling, without_draft_suffix
from streamrec.plan._ledger import DISPLACED, Ledger, LedgerState, name_in
from streamrec.plan._line import CUT, LEAVING, LOST, STATES, Line, whole_seconds, with_marks
from streamrec.plan._naming import Naming
from streamrec.plan._place import origin
from streamrec.plan._plan import Plan
from streamrec.plan._probe import Probe, local_heads
from streamrec.plan._recognize import Later, Recognizer
from streamrec.plan._reshard import WHOLE
from streamrec.plan._roll import Roll
from streamrec.plan._shard import by_name
from streamrec.plan._split import Progress, Split
from streamrec.records._codecs import PLAIN
from streamrec.storage._blocking import file_entry, is_dir
from streamrec.storage._entry import Entry, changed_at
from streamrec.storage._files import FileSystems
from streamrec.storage._retry import Calls

_log = logging.getLogger("streamrec")

PLANNED_AT_ONCE = 256
MOST_NOTED_GONE = 4096  # In one listing. More are a mount that is away, or were removed long ago.

# Reading it gives no records, and brings the ledger as it then is to the consumer.
_NOTHING = Entry("<ledger>", DISPLACED, 0, handle=b"")
_LISTED_AGAIN = re.compile(r"//[0-9]+\Z")


class TrackedPlan(Plan):
    """One pass over the files that are there at the start. A ledger tracks how far each has been read."""

    has_more = True
    recover: Callable[[], Awaitable[None]] | None = None  # Called once files have names, before any listing.
    is_listed = False  # Whether every file of the first listing that has news has been taken in.
    _roll: Roll | None = None
    is_complete = False  # Whether every file has been recognised, and no more will come.

    async def prepare(self) -> None:
        self._open_ledger()
        async with anyio.create_task_group() as self._tasks:
            failure = await _failure_of(self._name_files)
        if failure is not None:
            raise failure
        self._roll = await self._new_roll()
        self._listed_at = whole_seconds(clock.now())
        entries = await self._list_present(self._roll)
        if len(self.source.paths) > 1:
            entries = [
                entry for entry in entries if not (entry.location and _LISTED_AGAIN.search(entry.name))
            ]
        self._listed = {entry.name: entry for entry in entries}
        self._is_first_run = self.ledger.is_empty
        self._changed = deque(await io_pool.run(self._with_news, entries))
        self.files.update((file.entry.name, file) for file in self._changed)
        self._waited = False
        await self._note_absent(self._roll, self._listed.__contains__)
        self.in_order = self.options.ordered or self.options.limit is not None
        self.stats.files += len(self._changed)
        self.stats.stored_bytes += sum(file.unread for file in self._changed)
        self.is_listed = True

    def _open_ledger(self) -> None:
        options, resume = self.options, self.resume
        self.identity = {"shard": "{} of {}".format(*options.shard), "offset": options.offset}
        self._is_merged = resume is not None and resume.identity.get("shard") == WHOLE
        expected = {**self.identity, "shard": WHOLE} if self._is_merged else self.identity
        try:
            self.ledger = Ledger(resume.checked(LedgerState, expected) if resume else None)
        except CursorError as error:
            if "shard was" not in error.reason:
                raise
            advice = "To change the shards, use a new destination with start_from set to all the old ones"
            raise CursorError(f"{error.reason}. {advice}") from None
        self.files: dict[str, File] = {}
        self.naming: Naming | None = None
        # The serial of the latest state that is on its way to the consumer.
        self._told = None if self._is_merged else self.ledger.state.serial
        self._numbers = itertools.count()
        self._file_systems = FileSystems()
        self.stats.held.clear()

    async def _name_files(self) -> None:
        self._is_mine = by_name(*self.options.shard)
        if self.source.followable:
            naming = Naming(self.source, self.options, self.policy, self._probe)
            self.ledger = await naming.fitted(self.ledger, is_merged=self._is_merged)
            self._is_merged = False
            self.naming, self._is_mine = naming, naming.names.shard_test(*self.options.shard)
        self._recognizer = Recognizer(
            self.options, self.stats, self.ledger, self.files, self._probe, self._look
        )
        if self.recover is not None:
            await self.recover()

    async def _new_roll(self) -> Roll:
        await io_pool.run(self.ledger.state.table.index_content)
        return await io_pool.run(
            Roll, self.ledger.state, self._is_mine if self.options.shard[1] > 1 else None
        )

    async def _list_present(self, roll: Roll) -> list[Entry]:
        """A folder that was read before may be empty now, but it must be there."""
        is_needed = roll.may_have_news if self.naming and not self.options.offset else None
        try:
            return await self._list_files(is_needed)
        except FileNotFoundError:
            if self.resume is None or self.naming is None:
                raise
            for part in self.source.paths:
                if not part.remote:
                    found = await Calls(part.path, self.policy.timeout).run(part.resolve)
                    if not (isinstance(found, Entry) or await io_pool.run(is_dir, found.root or ".")):
                        raise
        return await self.source.list(self.policy, missing_ok=True, is_needed=is_needed)

    def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks

    async def more(self) -> list[Split]:
        splits: list[Split] = []
        while not splits and (self._changed or await self._wait_once()):
            files = [self._changed.popleft() for _ in range(min(len(self._changed), PLANNED_AT_ONCE))]
            for file, outcome in zip(files, await self._recognize_all(files), strict=True):
                if isinstance(outcome, Split):
                    splits.append(self._numbered(outcome, file.unread))
                elif outcome is None:
                    del self.files[file.entry.name]
                    self._count_unread(file)
                elif outcome.is_brief and not self._waited:
                    file.phase, file.due = Phase.WAITING, clock.now() + outcome.seconds
                else:
                    self._leave(file, outcome.reason)
        if not (splits or self.is_complete):
            for key, file in list(self.files.items()):
                if file.phase is Phase.MISSING:
                    await self._report_lost(key, file)
            self.is_complete = True
            return self._news_of_the_ledger()
        return splits

    async def _wait_once(self) -> bool:
        """Sit out the brief waits, and then look at those files again."""
        waiting = [file for file in list(self.files.values()) if file.phase is Phase.WAITING and file.due]
        if self._waited or not waiting:
            return False
        self._waited, due = True, max(file.due for file in waiting)
        _log.info("waiting %.1f s for %d new files to settle", due - clock.now(), len(waiting))
        while (left := due - clock.now()) >= 0:
            await clock.sleep(left + 0.001)
        for name in {*(file.entry.name for file in waiting), *(file.original for file in waiting)}:
            if (listed := self._listed.get(name)) and listed.location:
                if entry := await Calls(listed.path, self.policy.timeout).run(
                    file_entry, listed.location, name
                ):
                    self._listed[name] = entry._replace(path=listed.path, location=listed.location)
                else:
                    del self._listed[name]
        for file in waiting:
            if (entry := self._listed.get(file.entry.name)) is None:
                file.phase = Phase.MISSING
                self._count_unread(file)
                continue
            if entry.version != file.entry.version:
                file.entry, file.still_since = entry, clock.now()
            self._changed.append(file)
        return bool(self._changed)

    def _leave(self, file: File, reason: str) -> None:
        file.phase, file.due = Phase.WAITING, 0
        self.stats.held[file.entry.path] = reason
        self.stats.files -= 1
        self.stats.stored_bytes -= file.unread
        _log.warning("%s is left for a later run: %s", printable(file.entry.path), reason)

    def _count_unread(self, file: File) -> None:
        self.stats.files_done += 1
        self.stats.stored_bytes_read += file.unread

    async def _recognize_all(self, files: list[File]) -> list[Split | Wait | None]:
        outcomes = await self._without_a_probe(files)
        waiting = iter([number for number, outcome in enumerate(outcomes) if outcome is None])
        failures: list[Exception] = []

        async def work() -> None:
            for number in waiting:
                try:
                    outcomes[number] = await self._recognize(files[number])
                except Exception as error:
                    failures.append(error)
                    tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for _ in range(min(self.options.max_open_files, outcomes.count(None))):
                tasks.start_soon(work)
        if failures:
            raise failures[0]
        return outcomes

    async def _recognize(self, file: File) -> Split | Wait | None:
        if file.original in self._listed and file.copy_since is None and await self._is_twin(file):
            return Wait(0, f"it has the records of {printable(self._listed[file.original].path)}", False)
        while True:
            with contextlib.suppress(Later):
                return await self._recognizer.recognize(file, file.entry)

    async def _is_twin(self, file: File) -> bool:
        """Lines are final only when a pass ends, so one pass reads one of two names for the same records."""
        heads = []
        for entry in (file.entry, self._listed[file.original]):
            async with self._probe(entry) as probe:
                heads.append(await probe.head())
        file.head = heads[0]
        return heads[0] == heads[1] != 0

    async def _without_a_probe(self, files: list[File]) -> list[Split | Wait | None]:
        """The files that must settle, and those that one look at their first frames shows to be new."""
        options, now, entries = self.options, clock.now(), [file.entry for file in files]
        outcomes: list[Split | Wait | None] = [
            settling(file.entry.name, now - file.still_since, options) if file.entry.location else None
            for file in files
        ]
        plain = [n for n, file in enumerate(files) if outcomes[n] is None and not file.original]
        if self._is_first_run:  # No file can be one that was read before.
            for number in plain:
                files[number].phase = Phase.READING
                outcomes[number] = Split(entries[number], place=origin(options.offset), is_tracked=True)
            return outcomes
        heads: dict[int, int] = {}
        if options.compression in ("auto", PLAIN) and not options.offset and options.files == "growing":
            local = {
                n: entries[n]
                for n in plain
                if self._file_systems.is_local(entries[n]) and self.ledger.get(entries[n].name) is None
            }
            with contextlib.suppress(TimeoutError):
                calls = Calls(entries[0].path, self.policy.timeout)
                found = await calls.run(local_heads, list(local.values())) if local else []
                heads = dict(zip(local, found, strict=True))
        for number in plain:
            outcomes[number] = self._recognizer.if_new(files[number], entries[number], heads.get(number, 0))
        return outcomes

    def _numbered(self, split: Split, size: int) -> Split:
        line = self.ledger.get(split.entry.name) if not self._is_first_run else None
        is_reported = self.options.follow or self.options.on_error == "dead_letter"
        return split._replace(
            number=next(self._numbers),
            size=None if split.entry.size is None else size,
            was_quarantined=is_reported
            and line is not None
            and (line.state, line.place) == ("quarantined", split.place),
        )

    def _news_of_the_ledger(self) -> list[Split]:
        """A split without records, if the ledger has changed in a way that no other split would tell of."""
        if self._told == (serial := self.ledger.state.serial):
            return []
        self._told = serial
        return [Split(_NOTHING, next(self._numbers), 0)]

    def _probe(self, entry: Entry) -> Probe:
        return Probe(entry, self.options, self.policy, self._tasks)

    async def _look(self, name: str) -> Entry | None:
        if name in self._listed or not (self._roll and self._roll.has_met(name)):
            return self._listed.get(name)
        entry = await Calls(name, self.policy.timeout).run(find_among, self.source.paths, name)
        return entry and self.source.cached(entry)

    def _news(self, entry: Entry, *, is_first_sight: bool) -> File | None:
        """The state of a file that may have something to read."""
        if not self._is_mine(entry.name) or entry.name.endswith(SET_ASIDE):
            return None
        line, size = self.ledger.get(entry.name), entry.size or 0
        if line and line.state == "done" and not line.gone and line.matches(entry) and entry.location:
            return None
        if line is not None and size >= (line.size or 0):
            size -= min(
                size, line.place.offset if line.state in ("reading", "quarantined") else line.size or 0
            )
        now = clock.now()
        return File(entry, Phase.QUEUED, now, min(now, changed_at(entry)) if is_first_sight else now, size)

    def _with_news(self, entries: list[Entry]) -> list[File]:
        """Blocking. Of several names that may hold the same records, the best is the others' `original`."""
        files = [file for entry in entries if (file := self._news(entry, is_first_sight=True))]
        stems: Callable[[Entry], object] = lambda entry: without_draft_suffix(entry.name)  # noqa: E731
        inodes: Callable[[Entry], object] = lambda entry: (entry.device, entry.version)  # noqa: E731
        changed = [
            f for f in files if not ((line := self.ledger.get(f.entry.name)) and line.matches(f.entry))
        ]
        on_disk = [file for file in changed if self._file_systems.is_local(file.entry)]
        for key, some in ((stems, changed), (inodes, on_disk)) if self.options.files == "growing" else ():
            groups: dict[object, list[File]] = {}
            for file in some:
                groups.setdefault(key(file.entry), []).append(file)
            for group in (group for group in groups.values() if len(group) > 1):
                best = min(group, key=lambda file: (-(file.entry.size or 0), file.unread))
                for file in group:
                    file.original = file.original if file is best else best.entry.name
        return files

    async def _note_absent(self, roll: Roll, is_present: Callable[[str], bool]) -> None:
        """Mark the lines whose files went away while nobody was looking."""
        if (naming := self.naming) is None:
            return

        def is_absent(key: str) -> bool:
            return not is_present(key) and naming.covers(name_in(key)) and self._is_mine(name_in(key))

        def absent() -> Iterable[tuple[str, Line]]:
            done = STATES.index("done")
            unread = roll.unmet(lambda rows: (rows["state"] != done) & (rows["flags"] & LOST == 0), is_absent)
            others = roll.unmet(lambda rows: rows["gone"] == 0, is_absent)
            return dict([*unread, *itertools.islice(others, MOST_NOTED_GONE)]).items()

        for count, (key, line) in enumerate(await io_pool.run(absent), 1):
            self._note_gone(key, line, Entry(naming.names.path_of(name_in(key)), key))
            if count % PLANNED_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()

    def _note_gone(self, key: str, line: Line, entry: Entry) -> None:
        """The ledger keeps the line: the file may come back with its mount, or under another name."""
        now = clock.now()
        if not line.gone:
            self.ledger.record((key, line._replace(gone=whole_seconds(now))))
        if line.has_unread and not line.flags & LOST:
            self.files[key] = File(entry, Phase.MISSING, now, now)

    async def _report_lost(self, key: str, file: File) -> None:
        """A file that is missing has not turned up under another name."""
        line, naming = self.ledger.get(key), self.naming
        if line is not None and naming is not None and DISPLACED not in key and naming.covers(key):
            calls = Calls(file.entry.path, self.policy.timeout)
            if await calls.run(file_entry, naming.location_of(key)[0]):  # The patterns only leave it out.
                line = None
        if self.files.get(key) is not file or file.phase is not Phase.MISSING:
            return
        del self.files[key]
        if line is not None and self.ledger.get(key) == line:
            self.ledger.record((key, line._replace(flags=line.flags & ~LEAVING | LOST)))
        elif line is not None or not file.unread:
            return
        if without_draft_suffix(name_in(key)) != name_in(key):  # The download has been given up, or redone.
            return
        self.stats.files_lost += 1
        _log.error(
            "%s was %s %s: the rest of it is lost",
            printable(file.entry.path),
            "replaced" if DISPLACED in key else "removed",
            "while it was quarantined, after {} records".format(line.place.records)  # noqa: UP032
            if line and line.state == "quarantined"
            else f"after {line.place.records if line else 0} of its records were read",
        )

    def would_have_found(self, key: str, line: Line, *, was_absent: bool) -> bool:
        """Whether a line's file, which is absent, would have been recognised by now under any other name.

        With `was_absent`, it has been absent for `tail_timeout`. A pass knows only the names of its listing.
        """
        if not self.is_complete or self._roll is None:
            return False
        if DISPLACED in key:
            return line.gone < self._listed_at
        return key not in self._listed and not self._roll.has_met(key)

    def note_cleaned(self, name: str) -> None:
        """Clean-up has finished with a file, whether or not it removed it."""
        del self.files[name]

    def note_changed_ledger(self) -> None:
        """Someone else has recorded something that should be committed."""

    @property
    def state(self) -> LedgerState:
        return self.ledger.state

    def advance(self, progress: Progress) -> None:
        entry, ending, skip = progress.split.entry, progress.ending, progress.skip
        if entry is _NOTHING:
            return
        file, options = self.files[entry.name], self.options
        file.marks = with_marks(file.marks, progress)
        if skip and (skip.end is None or isinstance(skip.error, TruncatedError)):
            file.flags |= CUT
        line = Line(progress.place, entry.size, marks=file.marks, flags=file.flags)
        if ending is not None and ending.state != "reading":
            line = line._replace(size=ending.size, state=ending.state, seal=ending.seal).seen_as(entry)
            if options.after_commit != "keep" and line.is_whole and not options.retain:
                line = line._replace(flags=line.flags | LEAVING)
            self.ledger.record((entry.name, line))
        elif ending is None or progress.place != progress.split.place:
            self.ledger.record((entry.name, line))
        if ending is not None:
            if ending.state in ("done", "unfinished"):
                self.stats.quarantined.pop(entry.path, None)
            self._count_ending(progress)

    def _count_ending(self, progress: Progress) -> None:
        del self.files[progress.split.entry.name]
        super()._count_ending(progress)


async def _failure_of(call: Callable[[], Awaitable[None]]) -> Exception | None:
    """Carry an error out of a task group by hand, so that no ExceptionGroup wraps it."""
    try:
        await call()
    except Exception as error:
        return error
    return None
