"""A file's items as the pipeline takes them: damage is read twice, and cached data on several workers."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Callable

from streamrec._errors import printable
from streamrec.pipeline._catch_up import catch_up
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._open_file import Gap, Item, OpenFile, damaged_at
from streamrec.pipeline._place import Place
from streamrec.pipeline._reading import Flow, Later
from streamrec.pipeline._sprint import Sprint, is_overwritten
from streamrec.pipeline._sprinter import Sprinter
from streamrec.pipeline._steps import Chunk, File
from streamrec.records._bundle import Signal
from streamrec.records._codecs import PLAIN
from streamrec.records._header import FOOTER_SIZE
from streamrec.storage._entry import Entry
from streamrec.storage._retry import FileChanged

_log = logging.getLogger("streamrec")

_PEEK_GAPS = 16
_SETTLE_SECONDS = 1.0


class FileReader(OpenFile):
    """Gives a file's items in order. Damage comes as an item too, and only once a second read confirms it."""

    def __init__(
        self, flow: Flow, channel: Channel, entry: Entry, file: File, *, digest: bool = False
    ) -> None:
        super().__init__(flow, channel, entry, file, digest)
        self._sprinter = Sprinter(flow, channel)
        self._reread_until: float = -1  # Damage before this offset has been read twice.

    async def __aexit__(self, *exc_info: object) -> None:
        self._sprinter.stop()
        await super().__aexit__()

    def start_at(self, place: Place, *, salvage: bool = False) -> None:
        self._sprinter.stop()
        super().start_at(place, salvage=salvage)

    async def peek(self) -> Item:
        """Go to the file's origin, and look at its first item that is not a gap. Nothing is consumed."""
        self.start_at(self.origin)
        self._has_read = False
        seen: list[Item] = []
        while not seen or (isinstance(seen[-1], Gap) and len(seen) < _PEEK_GAPS):
            seen.append(await self._confirmed(self.read))
        self.ahead.extendleft(reversed(seen))
        self.release()
        return seen[-1]

    async def next(self, stop: int | None = None) -> Item:
        """The next item. `stop` is the offset beyond which the caller will want no more."""
        if self.sprint and (sprinted := await self._next_sprinted(self.sprint)):
            return sprinted
        before = self.place
        item = await self._confirmed(self.read)
        if isinstance(item, Chunk) and not self.ahead:
            if self._input.slow or self.entry.location is None:
                self._channel.lead = sys.maxsize
            elif self.frames.codec != PLAIN:
                self._channel.lead = self._options.workers  # One thread inflates each file.
            else:
                self._channel.lead = 0  # Reading it early would push the current file out of the CPU's cache.
                self._refuse_overwritten(before)
                self._sprinter.consider(self._input, item, stop, self.meter)
        return item

    @property
    def sprint(self) -> Sprint | None:
        """What `next` will go on with. The caller may have its records taken elsewhere first."""
        return self._sprinter.sprint

    async def _next_sprinted(self, sprint: Sprint) -> Item | None:
        self.release()
        if chunk := await self._sprinter.next(sprint):
            self.place = chunk.end()
            return chunk
        place = sprint.place
        self._refuse_overwritten(place)
        self.start_at(place)
        if place.offset == self._input.size and self._input.read_cached(place.offset, bytearray(1)) == 0:
            self._input.seek(place.offset)  # A worker would take long to get round to finding this out.
            return Signal.END
        return None

    async def pass_over(self, *, records: int | None = None, offset: int | None = None) -> Item:
        """Go on from `start_at` by headers alone. Gives REACHED, END or damage; then see `place`."""
        item = await self._confirmed(
            lambda: self._adopt(self.frames.pass_over(records=records, offset=offset))
        )
        if isinstance(item, Signal):
            self.place = Place(*self.frames.position)
        return item

    async def _confirmed(self, call: Callable[[], Item]) -> Item:
        if self.ahead:
            return self.ahead.popleft()
        item = await self.advance(call)
        offset = damaged_at(item)
        if offset is not None and offset >= self._reread_until and self.entry.replayable:
            item = await self._reread(call, offset)
        if isinstance(item, Gap):
            self.place = item.place
        elif item is Signal.END and self.entry.location is not None:
            self._refuse_shortened()
        return item

    async def _reread(self, call: Callable[[], Item], offset: int) -> Item:
        compressed = self.frames.codec != PLAIN
        self.release()
        if self._options.follow:
            await self._let_writer_finish(offset, compressed)
        await self.reopen()
        if not await catch_up(self, self.place):
            raise FileChanged.at(self.entry.path)
        item = self.ahead.popleft() if self.ahead else await self.advance(call)
        if damaged_at(item) == offset:
            # Every reread of a compressed file inflates it from its start, so it gets only this one.
            self._reread_until = math.inf if compressed else offset + self._options.buffer_size
        else:
            self._flow.stats.transient_faults += 1
            _log.warning(
                "%s: a second read cleared the damage at offset %d", printable(self.entry.path), offset
            )
        return item

    async def _let_writer_finish(self, offset: int, compressed: bool) -> None:
        """A follower on a network mount can see zeros where the writer's blocks have not arrived yet."""
        seen, size, now = self._flow.damage_seen, self.entry.size or 0, time.monotonic()
        if self.entry.name not in seen or (
            offset >= seen[self.entry.name][0] and size > seen[self.entry.name][0]
        ):
            seen[self.entry.name] = size, now
        patience = self._options.tail_timeout
        if compressed or await self.stored_bytes(max(0, size - FOOTER_SIZE), size) != bytes(FOOTER_SIZE):
            patience = min(patience, _SETTLE_SECONDS)
        if (left := seen[self.entry.name][1] + patience - now) > 0:
            raise Later(min(left, _SETTLE_SECONDS))

    def _refuse_shortened(self) -> None:
        """A file that is cut while it is open, at a frame or member or behind the reader, looks whole."""
        if self._input.position < (self._input.size or 0):
            raise FileChanged.at(self.entry.path)

    def _refuse_overwritten(self, before: Place) -> None:
        if is_overwritten(self._input, before):
            raise FileChanged.at(self.entry.path)
