"""When a file's reader sprints, and how it takes a sprint's chunks one by one."""

from __future__ import annotations

import asyncio
import sys
from collections import deque

from streamrec.pipeline._channel import Channel
from streamrec.pipeline._reading import Flow, Meter
from streamrec.pipeline._sprint import Sprint, largest_frame
from streamrec.pipeline._steps import Chunk
from streamrec.storage._input import Input


class Sprinter:
    def __init__(self, flow: Flow, channel: Channel) -> None:
        self.sprint: Sprint | None = None
        self._flow = flow
        self._channel = channel
        self._size = flow.options.buffer_size
        self._running: deque[asyncio.Future[list[Chunk]]] = deque()
        self._chunks: deque[Chunk] = deque()
        self._reserved = 0
        self._not_before = 0
        self._rest = self._size

    def consider(self, source: Input, chunk: Chunk, stop: int | None, meter: Meter | None) -> None:
        """Prepare to sprint from the end of `chunk`, if that promises to pay."""
        options, place = self._flow.options, chunk.end()
        stop = min(stop or sys.maxsize, source.size or 0)
        is_due = self._not_before <= place.offset <= stop - 2 * self._size
        if is_due and place.last_size <= largest_frame(options):
            self.sprint = Sprint(options, source, chunk, stop, meter)

    async def next(self, sprint: Sprint) -> Chunk | None:
        """The next chunk, whose memory stays reserved until the next call; or None at the sprint's end."""
        if chunk := await self._next_chunk(sprint):
            return chunk
        # Where sprints keep ending early, they are tried ever more rarely.
        self._not_before, self._rest = sprint.place.offset + self._rest, 2 * self._rest
        self.stop()
        return None

    async def _next_chunk(self, sprint: Sprint) -> Chunk | None:
        channel, running = self._channel, self._running
        while not self._chunks:
            self._keep_reserved(len(running))
            if not running and sprint.has_more:
                await channel.reserve(self._size)
                self._launch(sprint)
            while len(running) <= self._flow.options.workers and sprint.has_more:
                if not channel.try_reserve(self._size):
                    break
                self._launch(sprint)
            if not running:
                return None
            self._chunks += await running[0]
            running.popleft()
        return self._chunks.popleft()

    def _launch(self, sprint: Sprint) -> None:
        self._reserved += 1
        job, _ = sprint.claim(self._size, lambda chunk: [chunk])
        self._running.append(self._flow.workers.run(job, priority=self._channel.priority))
        if not sprint.has_more:
            self._channel.wind_down()

    def _keep_reserved(self, buffers: int) -> None:
        if self._reserved > buffers:
            self._channel.unreserve((self._reserved - buffers) * self._size)
            self._reserved = buffers

    def stop(self) -> None:
        if self.sprint is not None:
            self.sprint.abandon()
        self.sprint = None
        self._chunks.clear()
        while self._running:
            job = self._running.pop()
            if not job.cancel() and not job.cancelled():
                job.exception()
        self._keep_reserved(0)
