"""One open file: the loop around its input and its frame reader, with backpressure."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

from streamrec._errors import DataLossError, Error, LimitError
from streamrec._options import Options
from streamrec._threads import io_pool
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._place import Place
from streamrec.pipeline._reading import Flow, Meter
from streamrec.pipeline._steps import Chunk, File
from streamrec.records._bundle import Bundle, Position, Signal, Skip
from streamrec.records._codecs import PLAIN
from streamrec.records._index import Index, load_index
from streamrec.records._reader import FrameReader
from streamrec.storage._entry import Entry
from streamrec.storage._input import Input, open_input
from streamrec.storage._retry import StorageTimeout, within

_FIRST_BYTES = 256 << 10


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


def damaged_at(item: Item) -> int | None:
    error = item.skip.error if isinstance(item, Gap) else item
    return error.offset or 0 if isinstance(error, DataLossError) else None


class OpenFile:
    """Reads each item once, and judges none."""

    frames: FrameReader
    _input: Input

    def __init__(self, flow: Flow, channel: Channel, entry: Entry, file: File, digest: bool) -> None:
        self.entry = entry
        self.meter: Meter | None = None
        self.origin = flow.origin
        self.ahead: deque[Item] = deque()  # Read, and not yet taken.
        self.place = flow.origin  # Behind the items in `ahead`.
        self._flow = flow
        self._options = flow.options
        self._channel = channel
        self._file = file
        self._digest = digest
        self._index: Index | None = None
        self._reserved = 0
        self._has_read = False

    async def __aenter__(self) -> Self:
        await self._channel.reserve(0)  # No file is opened while there is no room for what it holds.
        self._input = await self._open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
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

    async def reopen(self) -> None:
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
        self.place = place
        self.ahead.clear()

    def go_on_with(self, frames: FrameReader, place: Place, stored_position: int) -> None:
        """Take over a frame reader that had reached the end of this file before it grew."""
        self._input.seek(stored_position)
        frames.input = self._input
        self.frames, self.place = frames, place
        self.ahead.clear()

    @property
    def stored_position(self) -> int:
        return self._input.position

    async def stored_bytes(self, start: int, stop: int) -> bytes:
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

    def read(self) -> Item:
        # A file's first read is short: it may only be a look, or come long before the file's turn.
        size = self._options.buffer_size if self._has_read else min(_FIRST_BYTES, self._options.buffer_size)
        self._has_read = True
        return self._adopt(self.frames.read(size))

    def _adopt(self, result: Bundle | Skip | Signal) -> Item:
        if isinstance(result, Signal):
            return result
        if isinstance(result, Skip):
            offset, records, numbered = self.frames.position
            head, digest = self.place.head, self.place.digest
            return Gap(result, Place(offset, records, numbered, head=head, digest=digest, gaps=True))
        return Chunk.of(result, self._file, self.place, digest=self._digest)

    async def advance(self, call: Callable[[], Item]) -> Item:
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
            self.place = item.end()
        return item

    def _check_max_bytes(self) -> None:
        """Refuse what would pass `max_bytes` without ever becoming a record: a huge one, or endless junk."""
        most = self._options.max_bytes
        offset, records, numbered = self.frames.position
        searched = self.frames.consumed - max(offset, self.place.offset) - 2 * self._options.buffer_size
        if most is not None and max(self.frames.pending_size, searched) > most:
            raise too_many_bytes(most, self.entry.path, offset, records if numbered else None)

    def release(self) -> None:
        if self._reserved:
            self._channel.unreserve(self._reserved)
            self._reserved = 0
