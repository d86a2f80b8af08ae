"""Several workers on one plain file that is in the page cache, where reading is itself the work.

Where a segment's first frame starts is a guess, since a payload can hold what looks like a frame. A segment
is used only if the one before it ends exactly there, which proves the guess.
"""

from __future__ import annotations

import asyncio
from collections import deque
from functools import partial

from streamrec import _kernel
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._place import Place
from streamrec.pipeline._reading import Flow
from streamrec.records._bundle import Bundle, Position
from streamrec.storage._input import Input


class Sprint:
    """Reads segments of a file in parallel, and gives them in order for as long as they join up."""

    def __init__(self, flow: Flow, channel: Channel) -> None:
        self.is_on = False
        self._flow = flow
        self._channel = channel
        self._size = flow.options.buffer_size
        self._spare = self._size // 8  # Of each buffer, for the frame that runs over its segment's end.
        self._running: deque[asyncio.Future[Bundle | None]] = deque()
        self._not_before = 0
        self._rest = self._size

    def consider(self, file: Input, start: int, stop: int, frame_size: int) -> None:
        """Start on [start, stop) if that promises to pay, given the size of the latest frame."""
        if start >= self._not_before and stop - start >= 2 * self._size and frame_size <= self._spare:
            self.is_on, self._file, self._next, self._stop = True, file, start, stop

    async def next(self, place: Place) -> Bundle | None:
        """The frames that follow `place`, with `buffer_size` bytes reserved for them; or None at the end."""
        channel, running = self._channel, self._running
        if not running and self._next < self._stop:
            await channel.reserve(self._size)
            self._launch()
        while len(running) <= self._flow.options.workers and self._next < self._stop:
            if not channel.try_reserve(self._size):
                break
            self._launch()
        bundle = await running[0] if running else None
        if bundle is None or bundle.start.offset != place.offset:
            # Where sprints keep failing, they are tried ever more rarely.
            self._not_before, self._rest = place.offset + self._rest, 2 * self._rest
            self.stop()
            return None
        running.popleft()
        bundle.start = Position(place.offset, place.records, place.numbered)
        return bundle

    def _launch(self) -> None:
        read = partial(self._read_segment, self._next)
        self._running.append(
            self._flow.workers.run(self._file.use_descriptor, read, priority=self._channel.priority)
        )
        self._next += self._size - self._spare
        if self._next >= self._stop:
            self._channel.wind_down()

    def _read_segment(self, offset: int, fd: int) -> Bundle | None:
        options, buffer = self._flow.options, _kernel.allocate(self._size)
        spans, first, stop = _kernel.scan_cached(
            fd,
            offset,
            self._size - self._spare,
            buffer,
            verify=options.verify,
            max_record_size=options.max_record_size,
        )
        return (
            Bundle(buffer, spans, offset, Position(offset + first), Position(offset + stop))
            if len(spans)
            else None
        )

    def stop(self) -> None:
        self.is_on = False
        while self._running:
            job = self._running.pop()
            if not job.cancel() and not job.cancelled():
                job.exception()
            self._channel.unreserve(self._size)
