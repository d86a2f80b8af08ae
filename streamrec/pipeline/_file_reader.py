"""Reading one file: the loop around its input and its frame reader, with backpressure and rereads."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

from streamrec import _kernel
from streamrec._errors import DataLossError, Error, LimitError, printable
from streamrec._threads import io_pool
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._options import Options
from streamrec.pipeline._place import Place
from streamrec.pipeline._reading import Flow, Later, Meter
from streamrec.pipeline._sprint import Sprint
from streamrec.pipeline._steps import FOOTER, Chunk, File, before_last_frame
from streamrec.records._bundle import Bundle, Position, Signal, Skip
from streamrec.records._codecs import PLAIN
from streamrec.records._index import Index, load_index
from streamrec.records._reader import FrameReader
from streamrec.storage._entry import Entry
from streamrec.storage._input import Input, open_input
from streamrec.storage._retry import FileChanged, StorageTimeout, within

_log = logging.getLogger("streamrec")

_FIRST_BYTES = 256 << 10
_PEEK_GAPS = 16
_SEAL_BYTES = 4096
_SETTLE_SECONDS = 1.0


class Gap(NamedTuple):
    """Damage that was stepped over, and the place behind it."""

    skip: Skip
    place: Place


Item = Chunk | Gap | Signal | Error


def frame_reader(
    source: Input,
    path: str,
    options: Options,
    start: Place,
    index: Index | None = None,
    *,
    salvage: bool = False,
) -> FrameReader:
    return FrameReader(
        source,
        path,
        compression=options.compression,
        verify=options.verify,
        salvage=salvage or options.on_error == "skip",
        max_record_size=options.max_record_size,
        growing=options.follow,
        start=Position(*start[:3]),
        index=index,
    )


def too_many_bytes(limit: int, path: str, offset: int, index: int | None = None) -> LimitError:
    reason = f"the input is larger than {limit} bytes (after inflating): raise max_bytes to read it"
    return LimitError(reason, limit=limit, option="max_bytes", path=path, offset=offset, index=index)


class FileReader:
    """Gives a file's items in order. Damage comes as an item too, and only once a second read confirms it."""

    frames: FrameReader
    _input: Input

    def __init__(
        self, flow: Flow, channel: Channel, entry: Entry, file: File, *, digest: bool = False
    ) -> None:
        self.entry = entry
        self.meter: Meter | None = None
        self._flow = flow
        self._options = flow.options
        self._channel = channel
        self._file = file
        self._digest = digest
        self._index: Index | None = None
        self._place = flow.origin  # Behind the items in `_ahead`.
        self._ahead: deque[Item] = deque()
        self._reserved = 0
        self._sprint = Sprint(flow, channel)
        self._has_read = False
        self._reread_until: float = -1  # Damage before this offset has been read twice.

    async def __aenter__(self) -> Self:
        await self._channel.reserve(0)  # No file is opened while there is no room for what it holds.
        self._input = await self._open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._sprint.stop()
        self.release()
        await self._input.aclose()

    async def _open(self, *, fresh: bool = False) -> Input:
        flow = self._flow
        return await open_input(
            self.entry,
            flow.policy,
            buffer_size=self._options.buffer_size,
            read_ahead=flow.read_ahead,
            tasks=flow.tasks,
            fresh=fresh,
            window=flow.window,
        )

    async def _reopen(self) -> None:
        await self._input.aclose()
        self._input = await self._open(fresh=True)

    async def use_index(self) -> None:
        """Let the file's index, if it has one, shorten the way to a place."""
        if self.entry.location is not None:
            loading = io_pool.run(load_index, self.entry.location)
            with contextlib.suppress(StorageTimeout):  # Checking it can mean reading a huge file whole.
                self._index = await within(self._options.io_timeout, self.entry.path, loading)

    def start_at(self, place: Place, *, salvage: bool = False) -> None:
        if self._input.position:
            self._input.seek(0)
        self.frames = frame_reader(
            self._input, self.entry.path, self._options, place, self._index, salvage=salvage
        )
        self._place = place
        self._ahead.clear()
        self._sprint.stop()

    def go_on_with(self, frames: FrameReader, place: Place, stored_position: int) -> None:
        """Take over a frame reader that had reached the end of this file before it grew."""
        self._input.seek(stored_position)
        frames.input = self._input
        self.frames, self._place = frames, place
        self._ahead.clear()

    @property
    def stored_position(self) -> int:
        return self._input.position

    async def catch_up(self, place: Place, *, thorough: bool = False) -> bool:
        """Go to a place reached earlier, and tell whether the file still holds what was read then.

        That is judged by the frame before the place, or if `thorough` by all frames up to it.
        """
        try:
            if await self._replay(place, thorough):
                return True
            await self._reopen()
            verdict = await self._replay(place, thorough)
            if verdict is None and thorough and place.last_size:
                verdict = await self._replay(place, False)  # Records that rotted after use prove nothing.
            return bool(verdict)
        finally:
            self.release()

    async def _replay(self, place: Place, thorough: bool) -> bool | None:
        """None where new damage is in the way."""
        if not thorough and not place.last_size:
            self.start_at(place)
            return True
        reached = self._flow.origin if thorough else before_last_frame(place)
        self.start_at(reached, salvage=thorough and place.gaps)
        while reached.offset < place.offset:
            item = await self._advance(self._read)
            if isinstance(item, Chunk):
                rows = item.rows_before(place.offset)
                reached = item.place_after(rows - 1)
                if rows < len(item):
                    self._ahead.append(item.cut(rows, len(item)))
            elif isinstance(item, Gap) and place.gaps:
                reached = self._place = item.place
            else:
                return None if _damaged_at(item) is not None else False
        same_frame = not place.last_size or reached.last_crc == place.last_crc
        return same_frame and (reached.offset, reached.digest) == (place.offset, place.digest)

    async def peek(self) -> Item:
        """Go to the file's origin, and look at its first item that is not a gap. Nothing is consumed."""
        self.start_at(self._flow.origin)
        self._has_read = False
        seen: list[Item] = []
        while not seen or (isinstance(seen[-1], Gap) and len(seen) < _PEEK_GAPS):
            seen.append(await self._confirmed(self._read))
        self._ahead.extendleft(reversed(seen))
        self.release()
        return seen[-1]

    async def next(self, stop: int | None = None) -> Item:
        """The next item. `stop` is the offset beyond which the caller will want no more."""
        before = self._place
        if self._sprint.is_on:
            self.release()
            if (bundle := await self._sprint.next(before)) is not None:
                self._refuse_overwritten(before)
                return self._take_sprinted(bundle)
            self.start_at(self._place)
        item = await self._confirmed(self._read)
        if isinstance(item, Chunk) and not self._ahead:
            if self._input.slow or self.entry.location is None:
                self._channel.lead = sys.maxsize
            elif self.frames.codec != PLAIN:
                self._channel.lead = self._options.workers  # One thread inflates each file.
            else:
                self._channel.lead = (
                    0  # Reading it early would only push the current file out of the CPU's cache.
                )
                self._refuse_overwritten(before)
                stop = min(stop or sys.maxsize, self._input.size or 0)
                self._sprint.consider(self._input, self._place.offset, stop, self._place.last_size)
        return item

    def _take_sprinted(self, bundle: Bundle) -> Chunk:
        self._reserved = self._options.buffer_size
        chunk = Chunk.of(bundle, self._file, self._place, digest=self._digest)
        self._place = chunk.end()
        if self.meter:
            self.meter.reached(self._place.offset)
        return chunk

    async def pass_over(self, *, records: int | None = None, offset: int | None = None) -> Item:
        """Go on from `start_at` by headers alone. Gives REACHED, END or damage; then see `place`."""
        item = await self._confirmed(
            lambda: self._adopt(self.frames.pass_over(records=records, offset=offset))
        )
        if isinstance(item, Signal):
            self._place = Place(*self.frames.position)
        return item

    @property
    def place(self) -> Place:
        return self._place

    async def seal(self, stored_position: int) -> int:
        """A checksum of the stored bytes that lead up to a position."""
        return _kernel.crc32c(
            await self._stored_bytes(max(0, stored_position - _SEAL_BYTES), stored_position)
        )

    async def _stored_bytes(self, start: int, stop: int) -> bytes:
        view, filled = memoryview(bytearray(stop - start)), 0
        self._input.seek(start)
        while filled < len(view):
            count = await self._flow.workers.run(self._input.readinto, view[filled:])
            if count == 0:
                break
            if count is None:
                await self._input.fill()
            filled += count or 0
        return bytes(view[:filled])

    def _read(self) -> Item:
        # A file's first read is short: it may only be a look, or come long before the file's turn.
        size = self._options.buffer_size if self._has_read else min(_FIRST_BYTES, self._options.buffer_size)
        self._has_read = True
        return self._adopt(self.frames.read(size))

    def _adopt(self, result: Bundle | Skip | Signal) -> Item:
        if isinstance(result, Signal):
            return result
        if isinstance(result, Skip):
            offset, records, numbered = self.frames.position
            head, digest = self._place.head, self._place.digest
            return Gap(result, Place(offset, records, numbered, head=head, digest=digest, gaps=True))
        return Chunk.of(result, self._file, self._place, digest=self._digest)

    async def _confirmed(self, call: Callable[[], Item]) -> Item:
        if self._ahead:
            return self._ahead.popleft()
        item = await self._advance(call)
        offset = _damaged_at(item)
        if offset is not None and offset >= self._reread_until and self.entry.replayable:
            item = await self._reread(call, offset)
        if isinstance(item, Gap):
            self._place = item.place
        return item

    async def _reread(self, call: Callable[[], Item], offset: int) -> Item:
        compressed = self.frames.codec != PLAIN
        self.release()
        if self._options.follow:
            await self._let_writer_finish(offset, compressed)
        await self._reopen()
        if not await self.catch_up(self._place):
            raise FileChanged.at(self.entry.path)
        item = self._ahead.popleft() if self._ahead else await self._advance(call)
        if _damaged_at(item) == offset:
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
        if compressed or await self._stored_bytes(max(0, size - FOOTER), size) != bytes(FOOTER):
            patience = min(patience, _SETTLE_SECONDS)
        if (left := seen[self.entry.name][1] + patience - now) > 0:
            raise Later(min(left, _SETTLE_SECONDS))

    def _refuse_overwritten(self, before: Place) -> None:
        """An open file that is rewritten in place may well have a frame wherever the old content had one."""
        footer = bytearray(FOOTER)
        is_read = before.last_size and self._input.read_cached(before.offset - FOOTER, footer) == FOOTER
        if is_read and int.from_bytes(footer, "little") != before.last_crc:
            raise FileChanged.at(self.entry.path)

    async def _advance(self, call: Callable[[], Item]) -> Item:
        """Call the frame reader on a worker until it has something to say.

        The memory reserved for the item stays so until the next call, by when it has been queued.
        """
        size = self._options.buffer_size
        self.release()
        while True:
            if self._reserved < (wanted := max(size, self.frames.pending_size)):
                self.release()
                await self._channel.reserve(wanted)
                self._reserved = wanted
            try:
                # A file is inflated by one thread at a time, so its steps must not queue behind decoding.
                urgent = self._channel.current and self.frames.codec not in (PLAIN, None)
                item = await self._flow.workers.run(call, priority=-1 if urgent else self._channel.priority)
            except (DataLossError, LimitError) as error:
                item = error
            if self.meter:
                self.meter.reached(self._input.position)
            if item is not Signal.AGAIN and item is not Signal.INPUT:
                break
            self._check_max_bytes()
            if item is Signal.INPUT:
                if self.frames.pending_size <= size:
                    self.release()  # A file that waits for storage must not keep others waiting for memory.
                await self._input.fill()
        if isinstance(item, Chunk):
            self._place = item.end()
        return item

    def _check_max_bytes(self) -> None:
        """Refuse what would pass `max_bytes` without ever becoming a record: a huge one, or endless junk."""
        most = self._options.max_bytes
        offset, records, numbered = self.frames.position
        searched = self.frames.consumed - max(offset, self._place.offset) - 2 * self._options.buffer_size
        if most is not None and max(self.frames.pending_size, searched) > most:
            raise too_many_bytes(most, self.entry.path, offset, records if numbered else None)

    def release(self) -> None:
        if self._reserved:
            self._channel.unreserve(self._reserved)
            self._reserved = 0


def _damaged_at(item: Item) -> int | None:
    error = item.skip.error if isinstance(item, Gap) else item
    return error.offset or 0 if isinstance(error, DataLossError) else None
