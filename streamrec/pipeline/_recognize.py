"""Telling where to go on in a file: from its line in the ledger, from another name's, or from its start.

A file is known by what was consumed of it. Its inode, size and time only decide how much is checked.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import anyio

from streamrec._errors import printable
from streamrec.pipeline._catch_up import catch_up, seal
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._cursor import DISPLACED, Change
from streamrec.pipeline._file_reader import FileReader
from streamrec.pipeline._ledger import Ledger
from streamrec.pipeline._open_file import Gap, Item
from streamrec.pipeline._place import FileProgress, Place
from streamrec.pipeline._reading import Flow, Later
from streamrec.pipeline._steps import Chunk, File
from streamrec.records._reader import FrameReader
from streamrec.storage._entry import Entry

_T = TypeVar("_T")
_log = logging.getLogger("streamrec")

# Up to these sizes, all that was consumed is read again and compared: for a file that looks untouched or
# appended to, and for any other. Beyond them, its first and its last consumed record are.
_ALWAYS_THOROUGH = 1 << 20
_THOROUGH = 256 << 20
_GRACE_SECONDS = 2.0  # For a copy to be completed, or its original to be removed.
_MOST_RECENT = 4096
_MOST_PARKED = 32
_PARK_SECONDS = 600.0


class Unchanged(Exception):
    """The file has nothing new."""


class _Parked(NamedTuple):
    frames: FrameReader
    line: FileProgress
    since: float


class Recognizer:
    """`post` records changes to the ledger, and `look` gives the file that now has a name."""

    def __init__(
        self,
        flow: Flow,
        ledger: Ledger,
        post: Callable[[Channel, list[Change]], None],
        look: Callable[[str], Awaitable[Entry | None]],
    ) -> None:
        self.busy: set[str] = set()  # Names whose records are being queued.
        self._flow = flow
        self._ledger = ledger
        self._post = post
        self._look = look
        self._lock = anyio.Lock()
        self._recent: dict[str, Entry] = {}
        self._doubts: dict[str, tuple[str, float, float]] = {}
        self._parked: dict[str, _Parked] = {}

    async def find_place(self, reader: FileReader, channel: Channel) -> Place:
        """Leave the reader behind what has been consumed of its content, under whatever name."""
        name = reader.entry.name
        line = self._ledger.lines.get(name)
        if line is not None and await self._continues(reader, line):
            if self._ledger.lines.get(name) is not line:
                raise Later  # A file under another name has claimed the line meanwhile.
            return self._settle(reader.entry, line._place)
        first = await reader.peek()
        if line is not None and line.offset > self._flow.origin.offset:
            self._displace(reader.entry, line, channel)
        if not isinstance(first, Chunk) or not self._ledger.knows_head(first.head):
            return self.begin(reader.entry, first)
        if self._ledger.may_be_half_a_copy(first.head, reader.entry.size or 0):
            self._hesitate(reader.entry)
        # Followed files that start alike are told apart one at a time, or two might both seem new.
        async with self._lock if self._flow.options.follow else contextlib.nullcontext():
            if (place := await self._find_rename(reader, channel)) is not None:
                return self._settle(reader.entry, place)
            return self.begin(reader.entry, await reader.peek())

    def begin(self, entry: Entry, first: Item) -> Place:
        """Take a file as new. From now on, its content is known."""
        flow = self._flow
        if flow.options.offset and any(
            line.offset > flow.origin.offset for line in self._ledger.lines.values()
        ):
            raise ValueError(f"offset= is a place in one file, and {printable(entry.path)} is now another")
        if flow.options.follow and isinstance(first, Chunk):
            self._ledger.set(entry.name, FileProgress(first.place_after(0), entry.size))
        return self._settle(entry, flow.origin)

    def _settle(self, entry: Entry, place: Place) -> Place:
        self._doubts.pop(entry.name, None)
        self.busy.add(entry.name)
        _keep(self._recent, entry.name, entry, _MOST_RECENT)
        return place

    def _hesitate(self, entry: Entry, *, until_still: bool = True) -> None:
        """Put a decision off for a moment, or until the file has stayed the same for a moment."""
        options, now = self._flow.options, time.monotonic()
        if not options.follow:
            return
        version, since, still_since = self._doubts.get(entry.name, (entry.version, now, now))
        if until_still and version != entry.version:
            still_since = now
        self._doubts[entry.name] = entry.version, since, still_since
        if now - still_since < _GRACE_SECONDS and now - since < options.tail_timeout:
            raise Later

    async def _continues(self, reader: FileReader, line: FileProgress) -> bool:
        entry, place = reader.entry, line._place
        if place.offset <= self._flow.origin.offset:
            return False
        untouched = entry.mtime is not None and (entry.size, entry.mtime) == (line.size, line._mtime)
        last = self._recent.get(entry.name)
        grown = last is not None and last.inode == entry.inode and (entry.size or 0) > (last.size or 0)
        trusted = untouched or last == entry or (grown and entry.inode is not None)
        thorough = not place.last_size or place.offset <= (_ALWAYS_THOROUGH if trusted else _THOROUGH)
        if not thorough and line._seal is not None and await seal(reader, line.size or 0) == line._seal:
            # Compressed: checking even the last record would inflate everything.
            if untouched and line.state == "done" and self._ledger.lines.get(entry.name) is line:
                raise Unchanged
            parked = self._parked.pop(entry.name, None)
            if parked is not None and parked.line is line:
                reader.go_on_with(parked.frames, place, line.size or 0)
                return True
        if not thorough:
            first = await reader.peek()
            thorough = not (isinstance(first, Chunk) and first.head == place.head)
        return await catch_up(reader, place, thorough=thorough)

    def _displace(self, entry: Entry, line: FileProgress, channel: Channel) -> None:
        if self._ledger.lines.get(entry.name) is not line:
            return
        path = printable(entry.path)
        if line.state == "done":
            _log.info("%s: the name now holds other content", path)
        else:
            _log.warning(
                "%s: the name now holds other content; the old was read to offset %d", path, line.offset
            )
        self._post(channel, self._ledger.displacing(entry.name))

    async def _find_rename(self, reader: FileReader, channel: Channel) -> Place | None:
        ledger, name = self._ledger, reader.entry.name
        suspects: list[tuple[str, FileProgress]] = []
        while isinstance(item := await reader.next(), Chunk | Gap):
            if isinstance(item, Chunk) and item.digests is not None:
                suspects += ledger.suspects(item.digests.tolist())
        reader.release()
        is_copy = False
        for other, line in reversed(suspects):  # The longest match first.
            if other == name:
                continue
            if not await self._has_left(other, line, channel):
                is_copy = True
            elif await catch_up(reader, line._place, thorough=not line._place.last_size):
                if ledger.lines.get(other) is not line or (other in self.busy and self._flow.options.follow):
                    raise Later
                self._post(channel, [(other, None), (name, FileProgress(line._place, line.size))])
                return line._place
        if is_copy:
            self._hesitate(reader.entry, until_still=False)  # Object stores rename by copying, then deleting.
        return None

    async def _has_left(self, name: str, line: FileProgress, channel: Channel) -> bool:
        """Whether the name no longer holds the content that its line describes."""
        entry = None if name.endswith(DISPLACED) else await self._look(name)
        if entry is None:
            return True
        if entry.version == line._version:
            return False
        try:
            async with FileReader(self._flow, channel, entry, File(entry.path, bool), digest=True) as reader:
                return not await catch_up(reader, line._place, thorough=line.offset <= _THOROUGH)
        except FileNotFoundError:
            return True

    def remember(self, entry: Entry, line: FileProgress, frames: FrameReader | None) -> None:
        """Keep what makes the next look at a growing file cheap."""
        self._parked.pop(entry.name, None)
        if frames is not None and line._seal is not None and line.offset > _ALWAYS_THOROUGH:
            _keep(self._parked, entry.name, _Parked(frames, line, time.monotonic()), _MOST_PARKED)

    def forget(self, name: str) -> None:
        for memory in (self._recent, self._doubts, self._parked, self._flow.damage_seen):
            memory.pop(name, None)

    def drop_stale(self) -> None:
        oldest = time.monotonic() - _PARK_SECONDS
        self._parked = {name: parked for name, parked in self._parked.items() if parked.since > oldest}


def _keep(memory: dict[str, _T], name: str, value: _T, most: int) -> None:
    memory.pop(name, None)
    memory[name] = value
    if len(memory) > most:
        del memory[next(iter(memory))]
