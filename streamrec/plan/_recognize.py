"""Gathering the facts about a file for `_identity.decide`, and entering its verdict in the ledger.

A file's inode, size and time only decide how much of it is checked.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Awaitable, Callable

import anyio

from streamrec._errors import TruncatedError, printable
from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.plan._file import File, Phase, clock
from streamrec.plan._identity import (
    Begin,
    Changed,
    Facts,
    GoOn,
    Pass,
    Relation,
    Relative,
    Verdict,
    Wait,
    decide,
    without_draft_suffix,
)
from streamrec.plan._ledger import DISPLACED, Change, Ledger, name_in
from streamrec.plan._line import (
    CHANGED,
    CUT,
    LEAVING,
    SHARED,
    Line,
    agreeing_marks,
    whole_seconds,
    with_marks,
)
from streamrec.plan._place import Place, origin
from streamrec.plan._probe import Probe
from streamrec.plan._split import FileState, Split
from streamrec.records._frames import Signal
from streamrec.storage._entry import Entry

_log = logging.getLogger("streamrec")

# Up to these sizes, all that was consumed is read again and compared: for a file that looks untouched or
# appended to, and for any other. Beyond them, its first and its last consumed record are.
_ALWAYS_THOROUGH = 1 << 20
_THOROUGH = 256 << 20
_MOST_RECENT = 4096
_FEW = 8  # Among many files that begin alike, looking at each for every new one would take quadratic time.


class Later(Exception):
    """The ledger changed while a file was compared with it, or is about to."""


class Recognizer:
    """`probe` opens a file, and `look` gives the file that now has a name."""

    def __init__(
        self,
        options: Options,
        stats: Stats,
        ledger: Ledger,
        files: dict[str, File],
        probe: Callable[[Entry], Probe],
        look: Callable[[str], Awaitable[Entry | None]],
    ) -> None:
        self._options = options
        self._stats = stats
        self._origin = origin(options.offset)
        self._ledger = ledger
        self._files = files
        self._probe = probe
        self._look = look
        self._lock = anyio.Lock()
        self._recent: dict[str, Entry] = {}  # How the latest files looked when they were last recognised.
        self._reading: dict[int, dict[str, File]] = {}  # The followed files that are being read, by head.

    def if_new(self, file: File, entry: Entry, head: int) -> Split | None:
        """The split of a file that needs no closer look, since neither its name nor its head is known."""
        is_unknown = self._options.files == "immutable" or (head and not self._knows(head))
        if not is_unknown or self._ledger.get(entry.name) is not None:
            return None
        file.head = file.digest = head
        return self._begin(file, entry)

    async def recognize(self, file: File, entry: Entry) -> Split | Wait | None:
        """The split that goes on behind what has been consumed of the file's content, under whatever name.

        It is None if there is nothing to read. The ledger then has the file's line as it is now.
        """
        file.head = file.digest = file.marks = file.flags = 0
        if not entry.replayable:
            return self._begin(file, entry)
        line = self._ledger.get(entry.name)
        own = line if line is not None and line.place.offset > self._origin.offset else None
        async with self._probe(entry) as probe, contextlib.AsyncExitStack() as stack:
            holds, is_sealed = await self._holds(probe, entry, own) if own else (False, False)
            may_be_mended = own and not holds and own.place.gaps and self._options.files == "growing"
            if own and may_be_mended and (place := await probe.mended(own.place)):
                own, holds = own._replace(place=place), True
                _log.info("%s: mended; reading goes on behind its last good record", printable(entry.path))
            file.head = file.digest = own.place.head if own and holds else await probe.head()
            is_empty = not (file.head or probe.met_damage) and (
                probe.stopped_by is Signal.END or probe.stopped_by is Signal.UNFINISHED
            )
            facts = Facts(
                own, holds, entry.size or 0, is_empty, self._origin, probe.stopped_by is not Signal.END
            )
            if self._has_relatives(file, entry, own if holds else None):
                if self._options.follow:  # One at a time, or two files that start alike might both seem new.
                    await stack.enter_async_context(self._lock)
                facts = await self._with_relatives(probe, file, entry, facts)
            if self._ledger.get(entry.name) != line:
                raise Later  # A file under another name has claimed the line meanwhile.
            return self._carry_out(decide(facts, self._options), facts, file, entry, is_sealed)

    def note_ended(self, name: str, file: File) -> None:
        """The file's split has ended, and its line is final."""
        if (alike := self._reading.get(file.head)) and alike.pop(name, None) and not alike:
            del self._reading[file.head]

    def forget(self, name: str) -> None:
        self._recent.pop(name, None)

    # The facts.

    def _has_grown_in_place(self, entry: Entry) -> bool:
        last = self._recent.get(entry.name)
        is_same_file = last is not None and entry.inode is not None and last.inode == entry.inode
        return is_same_file and last is not None and (entry.size or 0) > (last.size or 0)

    async def _holds(self, probe: Probe, entry: Entry, line: Line) -> tuple[bool, bool]:
        """Whether the file has what its line describes, and whether the stored bytes alone showed that."""
        place = line.place
        is_trusted = (
            _is_untouched(entry, line)
            or self._recent.get(entry.name) == entry
            or self._has_grown_in_place(entry)
        )
        thorough = not place.last_size or place.offset <= (_ALWAYS_THOROUGH if is_trusted else _THOROUGH)
        # In a compressed file, checking even the last record would inflate everything.
        if not thorough and line.seal is not None and await probe.seal(line.size or 0) == line.seal:
            return True, True
        return await probe.holds(place, thorough=thorough or await probe.head() != place.head), False

    def _knows(self, head: int) -> bool:
        return head in self._reading or bool(self._ledger.like("head", Line(Place(head=head), None), 1))

    def _has_relatives(self, file: File, entry: Entry, held: Line | None) -> bool:
        """Whether any other line could have a say about the file."""
        if self._options.files == "immutable" or not file.head:
            return False
        if held is None:
            return self._knows(file.head)
        if held.flags & SHARED or without_draft_suffix(entry.name) != entry.name:
            return True
        alike = self._ledger.like("head", held, _FEW + 1)
        if len(alike) > _FEW:
            return not self._has_grown_in_place(entry)
        is_passed = any(line.place.offset > held.place.offset for line in alike.values())
        return is_passed or file.head in self._reading

    async def _with_relatives(self, probe: Probe, file: File, entry: Entry, facts: Facts) -> Facts:
        ledger, head = self._ledger, file.head
        start = facts.own.place if facts.own and facts.holds_own else self._origin
        file.marks = facts.own.marks if facts.own and facts.holds_own else 0
        # The lines of files that are being read change under us. One that may be this file must finish first.
        busy = {name: other.digest for name, other in self._reading.get(head, {}).items()}
        if start.digest in busy.values():
            raise Later
        end, held = start, dict[str, Line]()
        async with probe.steps(start) as steps:
            async for step in steps:
                end, file.marks = step.place, with_marks(file.marks, step)
                if step.digests is None:
                    continue
                if busy and not set(busy.values()).isdisjoint(step.digests.tolist()):
                    raise Later
                for digest in ledger.known_digests(step.digests):
                    for gone in (0, 1):
                        alike = ledger.like(
                            "digest", Line(Place(head=head, digest=digest), 0, gone=gone), _FEW
                        )
                        held |= {key: line for key, line in alike.items() if line.place.digest == digest}
        file.digest = end.digest
        is_cut = probe.stopped_by is Signal.UNFINISHED or isinstance(probe.stopped_by, TruncatedError)
        shorter = [
            await self._relative(entry, key, line)
            for key, line in held.items()
            if key != entry.name and key not in busy and line.place.offset <= end.offset
        ]
        longer = await self._longer(file, entry, end) if entry.location and not end.gaps else []
        for other in (*shorter, *longer):
            if other.relation != "copy" and ledger.get(other.key) != other.line:
                raise Later
            if (
                other.relation == "rename"
                and (was := self._files.get(other.key))
                and was.phase is Phase.LEAVING
            ):
                raise Later  # It may be clean-up that has taken the other file away.
        if self._reading.get(head, {}).keys() - busy.keys():
            raise Later
        now = clock.now()
        return facts._replace(
            end=end,
            is_cut=is_cut,
            shorter=tuple(shorter),
            longer=tuple(longer),
            appeared=min(file.since, entry.mtime or now),
            still_for=now - file.still_since,
            doubted_for=now - (file.still_since if file.copy_since is None else file.copy_since),
        )

    async def _longer(self, file: File, entry: Entry, end: Place) -> list[Relative]:
        """The lines of which the whole file, which ends at `end`, may be the start."""
        ledger, model = self._ledger, Line(end, None, marks=file.marks)
        alike = ledger.like("head", model, _FEW + 1)
        if len(alike) > _FEW:  # The first record is just a usual header.
            alike = ledger.like("first two records", model, _FEW) if file.marks else {}
            alike |= ledger.formerly(entry.name)
            alike |= {entry.name: own} if (own := ledger.get(entry.name)) else {}
        found = []
        for key, line in alike.items():
            marks = agreeing_marks(file.marks, line.marks)
            is_longer = line.place.offset > end.offset and line.place.records > end.records
            if marks is None or line.place.head != end.head or not is_longer:
                continue
            other = (await self._relative(entry, key, line))._replace(marks=marks)
            if other.relation == "rename":
                found.append(other._replace(is_proven=file.proven == (entry.version, name_in(key))))
            elif (whole := await self._look(key)) and await self._begins_with(whole, end):
                found.append(other._replace(is_proven=True))
        return found

    async def _relative(self, entry: Entry, key: str, line: Line) -> Relative:
        other = None if DISPLACED in key or key == entry.name else await self._look(key)
        relation: Relation = "copy"
        if other is None or not (line.matches(other) or await self._begins_with(other, line.place)):
            relation = "rename"
        elif entry.inode and (entry.device, entry.inode) == (other.device, other.inode):
            relation = "link"
        elif without_draft_suffix(key) == without_draft_suffix(entry.name):
            relation = "draft"
        return Relative(key, line, relation, was_here=name_in(key) == entry.name)

    async def _begins_with(self, entry: Entry, place: Place) -> bool:
        try:
            async with self._probe(entry) as probe:
                return await probe.holds(place, thorough=place.offset <= _THOROUGH)
        except FileNotFoundError:
            return False

    # The verdict.

    def _carry_out(
        self, verdict: Verdict, facts: Facts, file: File, entry: Entry, is_sealed: bool
    ) -> Split | Wait | None:
        own, path = facts.own, printable(entry.path)
        if isinstance(verdict, Wait):
            return self._wait(verdict, facts, file, entry)
        file.copy_since, file.original = None, ""
        if isinstance(verdict, Changed):
            assert own is not None
            self._stats.files_changed += not own.flags & CHANGED
            _log.error("%s: it has changed since it was read, and files='immutable' reads a path once", path)
            self._ledger.record((entry.name, own.seen_as(entry)._replace(flags=own.flags & CUT | CHANGED)))
            return None
        relative = None if isinstance(verdict, Begin) else verdict.relative
        if relative and (reader := self._files.get(relative.key)) and reader.phase is Phase.READING:
            return Wait(0, f"it may be the same file as {printable(reader.entry.path)}", is_brief=False)
        if relative is None and own is not None and facts.holds_own:
            if isinstance(verdict, Pass) or (is_sealed and own.state == "done" and _is_untouched(entry, own)):
                line = own.seen_as(entry)
                self._ledger.record((entry.name, line._replace(flags=line.flags & ~CHANGED)))
                return None
            return self._go_on(file, entry, own)._replace(is_appended=is_sealed)
        freed = self._free_name(file, entry, own) if own is not None and not facts.holds_own else None
        if isinstance(verdict, Begin):
            if verdict.original is not None:
                self._stats.copies += 1
                _log.info("%s: a copy of %s, read as a new file", path, printable(verdict.original.key))
            return self._begin(file, entry)
        if relative is not None and relative.key == entry.name and freed:
            relative = relative._replace(key=freed)
        changes = [self._relate(entry, relative)] if relative else []
        shared = SHARED if relative and relative.relation != "rename" else 0
        if isinstance(verdict, GoOn):
            assert relative is not None
            old = relative.line
            state: FileState = "quarantined" if old.state == "quarantined" else "reading"
            line = Line(old.place, old.size, state, marks=old.marks, flags=shared | old.flags & SHARED)
            self._ledger.record(*changes, (entry.name, line))
            return self._go_on(file, entry, line)
        line = Line(verdict.place, entry.size, "done", marks=file.marks, flags=shared | CUT * facts.is_cut)
        if facts.is_cut and relative is None:
            line = line._replace(state="unfinished")
        self._ledger.record(*changes, (entry.name, line.seen_as(entry)))
        return None

    def _wait(self, wait: Wait, facts: Facts, file: File, entry: Entry) -> Wait:
        if original := wait.original:
            file.original = original.key
            if original.is_proven or original.line.place.offset == facts.end.offset:
                file.proven = entry.version, name_in(original.key)
            if wait.is_brief and file.copy_since is None:
                file.copy_since = file.still_since
        return wait

    def _free_name(self, file: File, entry: Entry, line: Line) -> str:
        if not line.flags & LEAVING:
            self._stats.rewrites += 1
            _log.info("%s: the name now holds other content", printable(entry.path))
        now = clock.now()
        key = self._ledger.displace(entry.name, line._replace(gone=line.gone or whole_seconds(now)))
        if line.has_unread:
            self._files[key] = File(entry, Phase.MISSING, now, now)
        return key

    def _relate(self, entry: Entry, relative: Relative) -> Change:
        """Count what was inferred, and give the change to the other line."""
        path, other = printable(entry.path), printable(name_in(relative.key))
        if relative.relation != "rename":
            self._stats.links += not relative.line.flags & SHARED
            _log.info("%s: the same records as %s, which are not read again", path, other)
            return relative.key, relative.line._replace(flags=relative.line.flags | SHARED)
        if not relative.was_here:
            self._stats.renames += 1
            _log.info("%s: renamed from %s, whose records are not read again", path, other)
        return relative.key, None

    def _begin(self, file: File, entry: Entry) -> Split:
        if self._options.offset and (
            self._reading or any(self._ledger.state.where(lambda rows: rows["offset"] > self._origin.offset))
        ):
            raise ValueError(f"offset= is a place in one file, and {printable(entry.path)} is now another")
        file.marks = 0
        self._start(file, entry)
        return Split(entry, place=self._origin, is_tracked=True, head=file.head)

    def _go_on(self, file: File, entry: Entry, line: Line) -> Split:
        file.head, file.digest = line.place.head, line.place.digest
        file.marks, file.flags = line.marks, line.flags & SHARED
        self._start(file, entry)
        return Split(entry, place=line.place, is_tracked=True)

    def _start(self, file: File, entry: Entry) -> None:
        file.phase = Phase.READING
        if self._options.follow:
            self._reading.setdefault(file.head, {})[entry.name] = file
            self._recent.pop(entry.name, None)
            self._recent[entry.name] = entry
            if len(self._recent) > _MOST_RECENT:
                del self._recent[next(iter(self._recent))]


def _is_untouched(entry: Entry, line: Line) -> bool:
    return entry.mtime is not None and (entry.size, entry.mtime) == (line.size, line.mtime)
