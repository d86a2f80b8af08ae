"""Reading many splits at once, and giving their bundles in order.

Up to `max_open_files` splits are read side by side, each into a `Queue`. Neighbouring small splits share a
queue, and are loaded by one task. Bundles are taken from the first queue until it closes, or from whichever
has one if order does not matter.

A queue reserves memory before it loads, so a slow consumer slows the readers. The current queue may stay a
few loads ahead of the decoders. Later ones read ahead only where that helps: local ranges start when the
split before has asked for its last, while files that must be inflated or fetched fill the rest of the limit.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable, Iterator
from functools import partial
from typing import TypeVar

import anyio

from streamrec._stats import StageName
from streamrec.engine._bundle import FLUSH, Bundle
from streamrec.engine._local import is_small, load_blocks, load_small
from streamrec.engine._scheduler import Condition, Scheduler, Task
from streamrec.engine._split_reader import SplitReader
from streamrec.plan._blocks import Blocks
from streamrec.plan._place import Place
from streamrec.plan._plan import Plan
from streamrec.plan._split import Progress, Split, miscounted
from streamrec.records._codecs import PLAIN
from streamrec.records._reader import FrameReader
from streamrec.storage._entry import Entry
from streamrec.storage._files import FileSystems
from streamrec.storage._input import FetchBudget, Input, open_input
from streamrec.storage._retry import Calls

_T = TypeVar("_T")
_Read = Callable[["Queue"], Awaitable[None]]

_MOST_GROUPED = 256
_LOADS_A_WORKER = 4  # In a shuffle's window.
_MOST_PARKED = 32
_LEAST_PARKED = 1 << 20


class Queue:
    """The bundles of one split, or of a group of small ones, that wait to be taken."""

    def __init__(self, reader: Reader, priority: int, path: str) -> None:
        self.priority = priority
        self.path = path
        self.bundles: deque[tuple[Bundle, int]] = deque()
        self.held = 0  # The bytes of those, and of the loads that are under way.
        self.is_closed = False
        self.is_all_asked = False
        self.is_cold = False  # Its bytes are not in the page cache, so its loads wait on the I/O threads.
        self.job: Task[None]
        self._reader = reader

    @property
    def is_current(self) -> bool:
        return not self._reader.in_order or self._reader.queues[0] is self

    @property
    def depth(self) -> int:
        """The bytes that the current queue may hold."""
        return self._reader.depth

    @property
    def _is_next(self) -> bool:
        for queue in self._reader.queues:
            if queue is self or not (queue.is_all_asked or queue.is_closed):
                return queue is self
        return False

    def has_room(self, nbytes: int, *, ahead: bool = False) -> bool:
        """Whether a load may start. One that may read `ahead` need not wait for its turn."""
        reader = self._reader
        if self.is_current:
            held = self.held if reader.in_order else reader.held
            return not held or held + nbytes <= reader.depth
        if ahead:
            kept_free = max(reader.depth - reader.queues[0].held, 0)  # For the current queue.
            return reader.held + nbytes <= reader.limit - kept_free - reader.budget.extra
        return reader.held + nbytes <= reader.depth and self._is_next

    async def reserve(self, nbytes: int, *, ahead: bool = False, hold: bool = True) -> None:
        reader = self._reader
        while not self.has_room(nbytes, ahead=ahead):
            await (reader.room if ahead or self.is_current or self._is_next else reader.turn)
        if hold:
            self.hold(nbytes)

    def hold(self, nbytes: int) -> None:
        self.held += nbytes
        self._reader.held += nbytes

    def release(self, nbytes: int) -> None:
        self.hold(-nbytes)
        self._reader.room.notify()

    def set_all_asked(self, is_all_asked: bool) -> None:
        if is_all_asked != self.is_all_asked:
            self.is_all_asked = is_all_asked
            self._reader.turn.notify()

    def put(self, bundle: Bundle) -> None:
        reader = self._reader
        if reader.to_skip and len(bundle):
            passed = min(reader.to_skip, len(bundle))
            reader.to_skip -= passed
            (step,) = bundle.cut(0, passed).progress
            self.put(Bundle.of(Progress(step.split, step.place, passed=passed)))
            if passed == len(bundle):
                return
            bundle = bundle.cut(passed, len(bundle))
        self.hold(cost := bundle.cost)
        self.bundles.append((bundle, cost))
        reader.arrived.notify()

    def put_ending(self, last: Progress) -> None:
        """Let the ending ride on the split's last records, if they are still here. That must not show."""
        if skip := miscounted(last):
            if self._reader.options.on_error == "raise":
                raise skip.error
            last.skip = skip
        step = self.bundles[-1][0].progress[-1] if self.bundles else None
        if isinstance(step, Progress) and step.rows and step.split is last.split and last.skip is None:
            step.ending = last.ending
        else:
            self.put(Bundle.of(last))


class Reader:
    """Reads `splits`, and then any more that the plan has. It has `share` of the read's memory."""

    def __init__(
        self,
        scheduler: Scheduler,
        plan: Plan,
        splits: Iterable[Split | Blocks],
        share: float = 1.0,
        abandoned: Container[tuple[int, int]] = (),
    ) -> None:
        self.scheduler = scheduler
        self.options = options = plan.options
        self.stats = plan.stats
        self.can_walk = plan.can_walk
        self.to_skip = 0 if options.shuffle else plan.to_skip
        self.in_order = plan.in_order
        self.queues: deque[Queue] = deque()
        self.held = 0
        # Memory was freed; a queue has asked for its last load, or closed; a queue has a bundle, or closed.
        self.room, self.turn, self.arrived = (Condition(scheduler) for _ in range(3))
        self.file_systems = FileSystems()
        self.abandoned = abandoned  # The keys of the splits whose rest nobody wants.
        # Where followed compressed files ended, with their inflaters, so that growth costs only the new part.
        self.parked: dict[str, tuple[Place | None, FrameReader | None, int]] = {}
        self._plan = plan
        self._splits = splits
        self._share = share
        self.limit = self._limit(2)  # The bytes that all queues may hold.
        self._most_open = max(1, round(options.max_open_files * share))
        self._open = 0
        self.budget = FetchBudget(options.read_ahead)
        self.shares_budget = self.in_order and not options.shuffle
        self._alarm_at = 0.0
        self._launcher = scheduler.spawn(self._launch())

    def _limit(self, part: int) -> int:
        options = self.options
        limit = options.memory_limit // part
        if options.shuffle:  # The window that is being delivered has its part. The queues hold the next.
            limit = min(
                options.shuffle_bytes, max(options.memory_limit // 2 - options.shuffle_bytes, limit // 4)
            )
        return max(1, int(limit * self._share))

    def note_fetching(self) -> None:
        """An input has had to fetch, so storage is using its part of the memory."""
        self.limit = self._limit(4)

    @property
    def depth(self) -> int:
        """A load for each worker, and a spare one unless results wait for the consumer.

        However many the workers are, half of the limit is left for reading ahead.
        """
        if self.options.shuffle:
            return self.limit
        size, loads = self.scheduler.load_size, self.options.workers + (not self.scheduler.results)
        return min(loads * size, max(self.limit // 2, 3 * size), self.limit)

    def spare_memory(self) -> int:
        """What the queues can do without, while the current one gets its frames lent by its input."""
        return max(self.limit - self.depth - self.held, 0) * 3 // 4

    async def bundles(self) -> AsyncIterator[Bundle]:
        """The bundles, and a FLUSH when there is none by the scheduler's `flush_at`."""
        queues, scheduler = self.queues, self.scheduler
        while queues or not self._launcher.done:
            queue = self._next_queue()
            if queue is None:
                if scheduler.flush_at is not None and self._is_due(scheduler.flush_at):
                    scheduler.flush_at = None
                    yield FLUSH
                else:
                    await self.arrived
            elif queue.bundles:
                queue.release(queue.bundles[0][1])
                yield queue.bundles.popleft()[0]
            else:
                queues.remove(queue)
                self.room.notify()
                await queue.job
        await self._launcher

    def _next_queue(self) -> Queue | None:
        queues = self.queues
        for _ in range(min(len(queues), 1) if self.in_order else len(queues)):
            queue = queues[0]
            if not self.in_order:
                queues.rotate(-1)
            if queue.bundles or queue.is_closed:
                return queue
        return None

    def _is_due(self, deadline: float) -> bool:
        """If it is not, this makes sure of a wake-up when it is."""
        now = time.monotonic()
        if now < deadline and not now < self._alarm_at <= deadline:
            self._alarm_at = deadline
            self.scheduler.spawn(self._ring(deadline))
        return now >= deadline

    async def _ring(self, deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0:
            await self.scheduler.on_loop(anyio.sleep, left, stage=None)
        self.arrived.notify()

    async def _launch(self) -> None:
        try:
            splits, numbers = self._splits, itertools.count()
            while True:
                for path, read in self._groups(splits):
                    queue = Queue(self, next(numbers), path)
                    self._open += 1
                    self.queues.append(queue)
                    queue.job = self.scheduler.spawn(self._fill(queue, read))
                    # Skipping counts across files, so they are taken one at a time until it is over.
                    while self._open >= self._most_open or (self.to_skip and self._open):
                        await (self.room if self.to_skip else self.turn)
                    while self.held > self.limit:  # Splits without records need no room to be read.
                        await self.room
                if not self._plan.has_more or not (
                    splits := await self.scheduler.on_loop(self._plan.more, stage=None)
                ):
                    return
        finally:
            self.arrived.notify()

    def _groups(self, splits: Iterable[Split | Blocks]) -> Iterator[tuple[str, _Read]]:
        """The work of each queue. Runs of small local splits make one load. Any other split comes alone."""
        group: list[Split] = []
        room = 0
        for split in splits:
            is_grouped = (
                isinstance(split, Split)
                and is_small(split, self.options)
                and self.file_systems.is_local(split.entry)
            )
            size = split.size or 0 if isinstance(split, Split) else 0
            if group and (not is_grouped or size > room or len(group) == _MOST_GROUPED):
                yield group[0].entry.path, partial(self._read_small, group)
                group = []
            if isinstance(split, Blocks):
                yield from self._groups_of_blocks(split)
            elif not is_grouped:
                yield split.entry.path, partial(self._read_split, split)
            else:
                room = (room if group else min(self.scheduler.load_size, self.depth // 2)) - size
                group.append(split)
        if group:
            yield group[0].entry.path, partial(self._read_small, group)

    def _groups_of_blocks(self, blocks: Blocks) -> Iterator[tuple[str, _Read]]:
        """Each fills a buffer, or two where that leaves enough loads. The next window reuses the buffers."""
        size = min(self.options.buffer_size, self.depth // 2)
        if 2 * size * _LOADS_A_WORKER * self.scheduler.fed_workers <= self.depth:
            size += size * 31 // 32  # The frame that does not fit into the first buffer goes into the second.
        for part in blocks.parts(size, _MOST_GROUPED):
            ranges = part.plain_ranges() if self.options.compression in ("auto", PLAIN) else None
            if ranges and all(self.file_systems.is_local(entry) for entry, _, _ in ranges):
                yield ranges[0][0].path, partial(self._read_blocks, part, ranges)
            else:
                yield from self._groups(part)

    async def _fill(self, queue: Queue, read: _Read) -> None:
        try:
            await read(queue)
        finally:
            self._open -= 1
            queue.is_closed = True
            self.room.notify()
            self.turn.notify()
            self.arrived.notify()

    async def _read_split(self, split: Split, queue: Queue) -> None:
        await SplitReader(self, queue, split).run()

    async def _read_small(self, splits: list[Split], queue: Queue) -> None:
        size = sum(split.size or 0 for split in splits)
        loaded = await self._load_whole(queue, size, load_small, splits) or [None] * len(splits)
        for number, split in enumerate(splits):
            frames, loaded[number] = loaded[number], None
            if frames is None or not SplitReader(self, queue, split).take_whole(frames):
                await self._read_split(split, queue)

    async def _read_blocks(self, blocks: Blocks, ranges: list[tuple[Entry, int, int]], queue: Queue) -> None:
        size = sum([end - start for _, start, end in ranges])
        if loaded := await self._load_whole(queue, size, load_blocks, blocks, ranges):
            self.stats.stored_bytes_read += size
            queue.put(loaded)
        else:
            await self._read_small(list(blocks), queue)

    async def _load_whole(self, queue: Queue, size: int, load: Callable[..., _T], *args: object) -> _T | None:
        """Make the one load of a queue. If it fails, each split will meet that again, and retry it."""
        await queue.reserve(size)
        queue.set_all_asked(True)
        args += (self.options,)
        try:
            return await self.loaded(queue, self.load(queue, "storage", load, *args), load, *args)
        except OSError:
            return None
        finally:
            queue.release(size)

    def load(self, queue: Queue, stage: StageName, function: Callable[..., _T], *args: object) -> Task[_T]:
        """Start a load from a local disk. The function's last argument is whether it may wait."""
        if queue.is_cold:
            return self.scheduler.on_loop(
                Calls(queue.path, self.options.io_timeout).run, function, *args, True
            )
        return self.scheduler.run(stage, queue.priority, function, *args, False)

    async def loaded(self, queue: Queue, loading: Task[_T], function: Callable[..., _T], *args: object) -> _T:
        """The result of a load. One that found the page cache empty is made again, on the I/O threads."""
        try:
            return await loading
        except BlockingIOError:
            queue.is_cold = True
        return await self.load(queue, "storage", function, *args)

    async def open_input(self, split: Split, fresh: range) -> Input:
        """On the event loop."""
        options = self.options
        at_once = max(1, min(self._open, self._most_open))
        read_ahead = max(int(options.read_ahead * self._share) // at_once, 2)
        buffer_size = min(options.buffer_size, read_ahead)
        if split.index is not None:  # A block, behind which nothing is wanted.
            buffer_size = read_ahead = min(read_ahead, 2 * (split.size or 0) + 2)
        source = await open_input(
            split.entry,
            self._plan.policy,
            buffer_size=buffer_size,
            read_ahead=read_ahead,
            tasks=self.scheduler.tasks,
            fresh=fresh,
            budget=self.budget if self.shares_budget else None,
        )
        self.scheduler.open_files.add(source)
        return source

    async def close_input(self, source: Input) -> None:
        """On the event loop."""
        await source.aclose()
        self.scheduler.open_files.discard(source)

    def park(self, name: str, place: Place, frames: FrameReader, position: int) -> None:
        if self.options.follow and place.offset > _LEAST_PARKED:
            self.parked[name] = place, frames, position
            if len(self.parked) > _MOST_PARKED:
                del self.parked[next(iter(self.parked))]
