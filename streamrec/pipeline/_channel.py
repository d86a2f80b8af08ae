"""Queues of steps from readers, and the tracks that run the readers."""

from __future__ import annotations

import enum
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal

from anyio.abc import TaskGroup

from streamrec.pipeline._budget import Outbox, Wakeup
from streamrec.pipeline._steps import Step

# Shares of the budget that reading may fill: for a file that is waited for, one that is being consumed, and
# one that is read ahead. Decoding gets the rest, so that no stage can crowd out a later one.
_WANTED_SHARE = 0.9
_CURRENT_SHARE = 0.75
_AHEAD_SHARE = 0.6


class Pause(enum.Enum):
    """Why there is no step to give."""

    IDLE = enum.auto()
    END = enum.auto()


IDLE: Literal[Pause.IDLE] = Pause.IDLE
END: Literal[Pause.END] = Pause.END


class Channel:
    """Steps in order. Readers reserve memory before they read, and so wait for a slow consumer."""

    def __init__(self, outbox: Outbox, news: Wakeup, depth: int, priority: int) -> None:
        self.priority = priority
        self.current = False  # Its steps are next in line.
        self.wanted = False  # And the next stage is waiting for them.
        self.lead = sys.maxsize  # Before its turn, it reads only while `jobs_before` is below this.
        self.jobs_before = 0  # Earlier jobs that still run.
        self.closed = False
        self.follower: Channel | None = None
        self._is_next = False  # The one before it has nothing more to start.
        self._outbox = outbox
        self._budget = outbox.budget
        self._news = news
        self._depth = depth
        self._steps: deque[Step | Exception] = deque()
        self._held = 0

    async def reserve(self, nbytes: int) -> None:
        await self._budget.until(lambda: self.try_reserve(nbytes))

    def try_reserve(self, nbytes: int) -> bool:
        budget = self._budget
        if self.current or (self._is_next and not self.lead):
            # If nothing else can move, waiting would be a deadlock: this read goes over the limit, alone.
            stuck = self.wanted and not self._held and not self._outbox
            shallow = not self._held or self._held + nbytes <= self._depth
            share = _WANTED_SHARE if self.wanted else _CURRENT_SHARE
            allowed = stuck or (shallow and budget.used + nbytes <= budget.limit * share)
        else:
            allowed = self.jobs_before < self.lead and budget.used + nbytes <= budget.limit * _AHEAD_SHARE
        if allowed:
            self._held += nbytes
            budget.used += nbytes
        return allowed

    def wind_down(self) -> None:
        """This channel's last reads have begun: the next may start, so that the workers do not run dry."""
        if self.follower is not None:
            self.follower._is_next = True
            self._budget.release()

    def unreserve(self, nbytes: int) -> None:
        self._held -= nbytes
        self._budget.release(nbytes)

    def put(self, step: Step) -> None:
        """Queue a step. Its cost stays in the budget until it is delivered."""
        self._held += step.cost
        self._budget.used += step.cost
        self._steps.append(step)
        if self.current:
            self._news.notify()

    def close(self, error: Exception | None = None) -> None:
        if error is not None:
            self._steps.append(error)
        self.closed = True
        self._news.notify()

    def take(self) -> Step | None:
        if not self._steps:
            return None
        step = self._steps.popleft()
        if isinstance(step, Exception):
            raise step
        self._held -= step.cost
        self._budget.release()
        return step


Job = Callable[[Channel], Awaitable[None]]


class Track:
    """Runs up to `lanes` reading jobs at once, and gives their steps job by job, or else as they come."""

    def __init__(
        self, outbox: Outbox, tasks: TaskGroup, *, lanes: int, depth: int, ordered: bool, urgent: bool
    ) -> None:
        """Reads wait for decoding, unless they are `urgent`."""
        self._urgent = urgent
        self._outbox = outbox
        self._tasks = tasks
        self._lanes = lanes
        self._depth = depth
        self._news = Wakeup()
        self._lane_freed = Wakeup()
        self._channels: deque[Channel] = deque()
        self._running = 0
        self._started = 0
        self._ended = False
        self._shared = None if ordered else self._add_channel()

    def _add_channel(self) -> Channel:
        self._started += 1
        channel = Channel(
            self._outbox, self._news, self._depth, priority=-1 if self._urgent else self._started
        )
        channel.current = not self._channels
        if self._channels:
            self._channels[-1].follower = channel
        self._channels.append(channel)
        self._news.notify()
        return channel

    def run(self, launch: Callable[[], Awaitable[None]]) -> None:
        """Run `launch`, which starts the jobs. The track ends when it and they have."""
        self._tasks.start_soon(self._launch, launch)

    async def _launch(self, launch: Callable[[], Awaitable[None]]) -> None:
        try:
            await launch()
        except Exception as error:
            (self._shared or self._add_channel()).close(error)
        while self._running:
            await self._lane_freed.wait()
        self._ended = True
        self._news.notify()

    async def free_lane(self) -> None:
        while self._running >= self._lanes:
            await self._lane_freed.wait()

    async def start(self, job: Job) -> None:
        await self.free_lane()
        channel = self._shared or self._add_channel()
        channel.jobs_before = self._running
        self._running += 1
        self._tasks.start_soon(self._work, job, channel)

    async def _work(self, job: Job, channel: Channel) -> None:
        try:
            await job(channel)
        except Exception as error:
            channel.close(error)
        else:
            if channel is not self._shared:
                channel.close()
        finally:
            self._running -= 1
            self._lane_freed.notify()
            later = channel.follower
            while later is not None:
                later.jobs_before, later = later.jobs_before - 1, later.follower
            self._outbox.budget.release()

    async def get(self, deadline: float | None) -> Step | Pause:
        """The next step, or IDLE if there is none by `deadline` on the monotonic clock."""
        while True:
            channel = self._channels[0] if self._channels else None
            if channel is not None:
                if (step := channel.take()) is not None:
                    return step
                if channel.closed:
                    self._channels.popleft()
                    if self._channels:
                        self._channels[0].current = True
                        self._outbox.budget.release()
                    continue
            if self._ended:
                return END
            timeout = None if deadline is None else deadline - time.monotonic()
            if timeout is not None and timeout <= 0:
                return IDLE
            await self._wait(channel, timeout)

    async def _wait(self, channel: Channel | None, timeout: float | None) -> None:
        if channel is not None:
            channel.wanted = True
            self._outbox.budget.release()
        await self._news.wait(timeout)
        if channel is not None:
            channel.wanted = False
