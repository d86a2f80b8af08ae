"""Telling where to go on in a file: from its line in the ledger, from another name's, or from its start.

A file is known by what was consumed of it. Its inode, size and time only decide how much is checked.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio

from streamrec._errors import printable
from streamrec._options import Options
from streamrec.plan._ledger import DISPLACED, FileProgress, Ledger
from streamrec.plan._place import origin
from streamrec.plan._probe import Probe
from streamrec.plan._split import FileState, Split
from streamrec.records._frames import Signal
from streamrec.storage._entry import Entry

_log = logging.getLogger("streamrec")

# Up to these sizes, all that was consumed is read again and compared: for a file that looks untouched or
# appended to, and for any other. Beyond them, its first and its last consumed record are.
_ALWAYS_THOROUGH = 1 << 20
_THOROUGH = 256 << 20
_GRACE_SECONDS = 2.0  # For a copy to be completed, or its original to be removed.
_MOST_RECENT = 4096


class Later(Exception):
    """A file cannot be judged yet."""


class Recognizer:
    """`probe` opens a file, and `look` gives the file that now has a name."""

    def __init__(
        self,
        options: Options,
        ledger: Ledger,
        probe: Callable[[Entry], Probe],
        look: Callable[[str], Awaitable[Entry | None]],
    ) -> None:
        self._options = options
        self._origin = origin(options.offset)
        self._ledger = ledger
        self._probe = probe
        self._look = look
        self._lock = anyio.Lock()
        self._recent: dict[str, Entry] = {}
        self._doubts: dict[str, tuple[str, float, float]] = {}
        # Of each followed file that is being read: its head, and the digest of a part that it has.
        self._busy: dict[str, tuple[int, int]] = {}

    def if_new(self, entry: Entry, head: int) -> Split | None:
        """The split of a file that needs no closer look, since neither its name nor its head is known."""
        if not head or entry.name in self._ledger.lines or self._knows(head):
            return None
        return self._begin(entry, head, head)

    async def recognize(self, entry: Entry) -> Split | None:
        """The split that goes on behind what has been consumed of the file's content, under whatever name.

        It is None if there is nothing to read. The ledger then has the file's line as it is now.
        """
        ledger, name = self._ledger, entry.name
        if not entry.replayable:
            return self._begin(entry, 0, 0)
        async with self._probe(entry) as probe:
            line = ledger.lines.get(name)
            if line is not None and line.offset > self._origin.offset:
                return await self._with_line(probe, entry, line)
            return await self._without_line(probe, entry)

    async def _with_line(self, probe: Probe, entry: Entry, line: FileProgress) -> Split | None:
        place = line._place
        untouched = entry.mtime is not None and (entry.size, entry.mtime) == (line.size, line._mtime)
        last = self._recent.get(entry.name)
        grown = last is not None and last.inode == entry.inode and (entry.size or 0) > (last.size or 0)
        trusted = untouched or last == entry or (grown and entry.inode is not None)
        thorough = not place.last_size or place.offset <= (_ALWAYS_THOROUGH if trusted else _THOROUGH)
        # In a compressed file, checking even the last record would inflate everything.
        is_sealed = not thorough and line._seal is not None and await probe.seal(line.size or 0) == line._seal
        holds = is_sealed or await probe.holds(place, thorough=thorough or await probe.head() != place.head)
        if self._ledger.lines.get(entry.name) is not line:
            raise Later  # A file under another name has claimed the line meanwhile.
        if is_sealed and untouched and line.state == "done":
            self._ledger.record((entry.name, replace(line, _version=entry.version)))
            return None
        if holds:
            return self._go_on(entry, line)._replace(is_appended=is_sealed)
        if line.state == "done":
            _log.info("%s: the name now holds other content", printable(entry.path))
        else:
            message = "%s: the name now holds other content; the old was read to offset %d"
            _log.warning(message, printable(entry.path), line.offset)
        self._ledger.displace(entry.name)
        return await self._without_line(probe, entry)

    async def _without_line(self, probe: Probe, entry: Entry) -> Split | None:
        head = await probe.head()
        if (
            not head
            and self._options.follow
            and isinstance(probe.stopped_by, Signal)
            and not probe.met_damage
        ):
            # Reading it now could find records that nobody has compared with the ledger.
            state: FileState = "done" if probe.stopped_by is Signal.END else "unfinished"
            self._ledger.record(
                (entry.name, FileProgress(self._origin, entry.size, state, entry.version, entry.mtime))
            )
            return None
        if not self._knows(head):
            return self._begin(entry, head, head)
        if self._ledger.may_be_half_a_copy(head, entry.size or 0):
            self._hesitate(entry)
        # Followed files that start alike are told apart one at a time, or two might both seem new.
        async with self._lock if self._options.follow else contextlib.nullcontext():
            return await self._among_alike(probe, entry, head)

    async def _among_alike(self, probe: Probe, entry: Entry, head: int) -> Split:
        ledger, digest, is_copy = self._ledger, head, False
        suspects: list[tuple[str, FileProgress]] = []
        # The lines of files that are being read change under us. One that may be this file must finish first.
        busy = {name: part for name, (its_head, part) in self._busy.items() if its_head == head}
        async with probe.steps() as steps:
            async for step in steps:
                digests = [] if step.digests is None else step.digests.tolist()
                if not set(busy.values()).isdisjoint(digests):
                    raise Later
                suspects += ledger.suspects(digests)
                digest = step.place.digest
        for other, line in reversed(suspects):  # The longest match first.
            if other == entry.name or other in busy:
                continue
            if not await self._has_left(other, line):
                is_copy = True
            elif await probe.holds(line._place, thorough=not line._place.last_size):
                if ledger.lines.get(other) is not line or other in self._busy:
                    raise Later
                line = FileProgress(line._place, line.size)
                ledger.record((other, None), (entry.name, line))
                return self._go_on(entry, line)
        if any(its_head == head and name not in busy for name, (its_head, _) in self._busy.items()):
            raise Later
        if is_copy:
            self._hesitate(entry, until_still=False)  # Object stores rename by copying, then deleting.
        return self._begin(entry, head, digest)

    async def _has_left(self, name: str, line: FileProgress) -> bool:
        """Whether the name no longer holds the content that its line describes."""
        entry = None if name.endswith(DISPLACED) else await self._look(name)
        if entry is None:
            return True
        if entry.version == line._version:
            return False
        try:
            async with self._probe(entry) as probe:
                return not await probe.holds(line._place, thorough=line.offset <= _THOROUGH)
        except FileNotFoundError:
            return True

    def _knows(self, head: int) -> bool:
        is_busy = any(its_head == head for its_head, _ in self._busy.values())
        return bool(head) and (is_busy or self._ledger.knows_head(head))

    def _begin(self, entry: Entry, head: int, digest: int) -> Split:
        """Take a file as new."""
        lines = self._ledger.lines
        if self._options.offset and (
            self._busy or any(line.offset > self._origin.offset for line in [*lines.values()])
        ):
            raise ValueError(f"offset= is a place in one file, and {printable(entry.path)} is now another")
        self._settle(entry, head, digest)
        return Split(entry, place=self._origin, is_tracked=True, head=head)

    def _go_on(self, entry: Entry, line: FileProgress) -> Split:
        self._settle(entry, line._place.head, line._place.digest)
        return Split(entry, place=line._place, is_tracked=True)

    def _settle(self, entry: Entry, head: int, digest: int) -> None:
        self._doubts.pop(entry.name, None)
        if self._options.follow:
            self._busy[entry.name] = head, digest
        self._recent.pop(entry.name, None)
        self._recent[entry.name] = entry
        if len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]

    def _hesitate(self, entry: Entry, *, until_still: bool = True) -> None:
        """Put a decision off for a moment, or until the file has stayed the same for a moment."""
        now = time.monotonic()
        if not self._options.follow:
            return
        version, since, still_since = self._doubts.get(entry.name, (entry.version, now, now))
        if until_still and version != entry.version:
            still_since = now
        self._doubts[entry.name] = entry.version, since, still_since
        if now - still_since < _GRACE_SECONDS and now - since < self._options.tail_timeout:
            raise Later

    def note_ended(self, name: str) -> None:
        """The file's split has ended, and its line is final."""
        self._busy.pop(name, None)

    def forget(self, name: str) -> None:
        self._recent.pop(name, None)
        self._doubts.pop(name, None)
