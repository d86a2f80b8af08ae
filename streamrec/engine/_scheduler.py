"""The scheduler, which decides what one stream's workers do next.

The engine's steps are coroutines, and the scheduler is what runs them. They do only bookkeeping. For anything
that takes time they await a `Task`: a call on a worker thread, or a wait for storage on the event loop. A
worker that finishes a task resumes the coroutines that can go on, and then takes the most urgent task in the
queue. So the stream moves without a thread switch, and the event loop wakes only for I/O and for results.

Three rules follow for code that runs under the scheduler:

- Only one coroutine runs at a time, though on changing threads, so their shared data needs no lock.
- They can await a `Task`, a `Condition`, or each other, and nothing from asyncio.
- When the stream stops they are dropped where they stand. What must be closed is listed in `open_files`.

The scheduler also bounds memory. Results that are being made, or that wait for the consumer, may hold a
quarter of `memory_limit`. A result that is larger than that passes alone. What tasks need only while they
run, such as an image before it is resized, may take half of `memory_limit`.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import sys
import threading
import types
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from time import perf_counter
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from streamrec._options import USUAL_BUFFER_SIZE, Options
from streamrec._stats import StageName, Stats
from streamrec._threads import compute_pool, user_code_pool
from streamrec.storage._files import Descriptor
from streamrec.storage._input import Input

_T = TypeVar("_T")
_Coroutine = Coroutine[Any, Any, Any]
_Entry = tuple[int, int, "Task[Any]", Callable[..., Any], tuple[object, ...]]

# Tasks with lower numbers go first. Later stages do, because they free memory and find their input in the
# CPU's cache. Loads have their split's number in the queue. Only one thread can inflate a file, so the next
# step of the file that is waited for goes before everything.
URGENT, TRANSFORMING, DECODING = -3, -2, -1
# Workers that all help with one task would all be left waiting while the next is loaded and prepared.
_OFFERED = sys.maxsize

_GRACE_SECONDS = 0.5
_FIRST_LOAD = 2 << 20
# Larger results would push what the next task needs out of the CPU's cache.
_USUAL_RESULT_BYTES = 6 << 20
# The GIL cannot feed more workers than this with quick tasks, and smaller ones would need it more often.
_MOST_FED_WORKERS = 8


class Condition:
    """Lets coroutines wait for a change. All of them wake, and each checks again what it waits for."""

    __slots__ = ("_ready", "_waiters")

    def __init__(self, scheduler: Scheduler) -> None:
        self._ready = scheduler._ready
        self._waiters: list[tuple[_Coroutine, Task[Any]]] = []

    def __await__(self) -> Generator[Any, None, None]:
        yield self._waiters

    def notify(self) -> None:
        if self._waiters:
            self._ready += self._waiters
            self._waiters.clear()


class Task(Generic[_T]):
    """Work that has been started. Awaiting it gives its result, or raises its error."""

    __slots__ = ("_waiters", "done", "error", "result", "seconds", "stage")
    result: _T

    def __init__(self, stage: StageName | None) -> None:
        self.stage = stage
        self.done = False
        self.error: BaseException | None = None
        self.seconds = 0.0
        self._waiters: list[tuple[_Coroutine, Task[Any]]] = []

    def __await__(self) -> Generator[Any, None, _T]:
        if not self.done:
            yield self._waiters
        if self.error is not None:
            raise self.error
        return self.result


class Scheduler:
    """Runs one stream. It is also the stream's outbox: `put` is for the engine and `get` for the consumer."""

    def __init__(self, options: Options, stats: Stats, *, runs_user_code: bool) -> None:
        self.open_files: set[Input | Descriptor] = set()
        self.load_size = min(options.buffer_size, _FIRST_LOAD)  # Bytes for each load. Decoding adjusts it.
        self.flush_at: float | None = None  # When a stage wants to hear that no more records have come.
        self.unflushed = 0  # Records that the last FLUSH left waiting, since only full batches are wanted.
        self.result_limit = options.memory_limit // 4
        # A larger `buffer_size` asks for larger tasks of every kind, which need the GIL less often.
        self.task_scale = max(1.0, options.buffer_size / USUAL_BUFFER_SIZE)
        self.result_size = int(_USUAL_RESULT_BYTES * self.task_scale)
        self.fed_workers = min(options.workers, _MOST_FED_WORKERS)  # Tasks are sized for so many.
        # Users' functions take uneven times, so a longer queue keeps the workers busy.
        self._most_results = 2 * options.workers + 1 if runs_user_code else options.workers + 2
        self.consumer_has_waited = False
        self._stages = stats.stages
        self._limit = options.workers
        self._enough = (self._most_results - 2) * self.result_size
        self._pool = user_code_pool if runs_user_code else compute_pool
        self._lock = threading.Lock()
        self._ready: deque[tuple[_Coroutine, Task[Any]]] = deque()
        self._coroutines: set[_Coroutine] = set()
        self._queue: list[_Entry] = []
        self._for_loop: deque[tuple[Any, ...]] = deque()  # Functions to call there, with their arguments.
        self._arrivals = itertools.count()
        self._workers = self._busy = self._held = 0
        self._is_stopped = self._has_ended = False
        self.results: deque[tuple[deque[Any], int]] = deque()
        self._failure: BaseException | None = None
        self._consumer: asyncio.Future[None] | None = None
        self._taken_at: float | None = None
        self._clock = perf_counter()  # Of the latest event that the stages' times account for.
        self._room = Condition(self)
        # A part of that memory is set aside for each worker, which takes so much without counting it.
        self._small_scratch = options.memory_limit // 16 // options.workers
        self._scratch_limit, self._scratch = options.memory_limit * 7 // 16, 0
        self._scratch_room = threading.Condition()

    # For the engine's coroutines.

    def run(self, stage: StageName, priority: int, function: Callable[..., _T], *args: object) -> Task[_T]:
        """Call `function` on a worker."""
        task: Task[_T] = Task(stage)
        heapq.heappush(self._queue, (priority, next(self._arrivals), task, function, args))
        return task

    def on_loop(
        self, function: Callable[..., Awaitable[_T]], *args: object, stage: StageName | None = "storage"
    ) -> Task[_T]:
        """Await `function` on the event loop."""
        task: Task[_T] = Task(stage)
        self._for_loop.append((self._start_on_loop, task, function, args))
        return task

    def spawn(self, coroutine: Coroutine[Any, Any, _T]) -> Task[_T]:
        """Run a coroutine beside the caller."""
        task: Task[_T] = Task(None)
        self._coroutines.add(coroutine)
        self._ready.append((coroutine, task))
        return task

    @types.coroutine
    def give_way(self) -> Generator[Any, None, None]:
        """Go on after the coroutines that are ready now."""
        yield self._ready

    async def in_order(
        self,
        stage: StageName,
        priority: int,
        calls: AsyncIterator[tuple[Callable[[], _T], int]],
        *,
        is_first: bool = False,
        is_quick: Callable[[], bool] | None = None,
    ) -> AsyncIterator[Task[_T]]:
        """Run calls on several workers, and give their finished tasks in order.

        Each call comes with the bytes that its result is expected to hold. A step `is_first` if its input
        comes straight from a reader. It leaves that unread until there is room for a like result. Any other
        step must not wait for that, since taking its input is what frees the room of the step before.
        While a step `is_quick`, it has one result at a time, since a lead would only hold memory.
        """
        pending: deque[tuple[Task[_T], int]] = deque()
        arrived = Condition(self)

        async def feed() -> None:
            try:
                async for call, nbytes in calls:
                    while not self._has_room(len(pending), nbytes, is_quick):
                        await self._room
                    self._held += nbytes
                    pending.append((self.run(stage, priority, call), nbytes))
                    del call  # Its input is freed as soon as it has run.
                    arrived.notify()
                    while not self._has_room(len(pending), nbytes if is_first else 0, is_quick):
                        await self._room
            finally:
                arrived.notify()

        feeder = self.spawn(feed())
        while pending or not feeder.done:
            if not pending:
                await arrived
                continue
            await pending[0][0]
            self._held -= pending[0][1]
            self._room.notify()
            yield pending.popleft()[0]
        await feeder

    def _has_room(self, pending: int, nbytes: int, is_quick: Callable[[], bool] | None) -> bool:
        """Whether a stage that has `pending` tasks may start one more, whose result will hold `nbytes`."""
        waiting = len(self.results)
        if not pending + waiting:
            return True
        # While the consumer has a result to take, a result for each worker is lead enough.
        is_ahead = waiting and pending + waiting >= self._limit and self._held >= self._enough
        return (
            not (is_ahead or (is_quick and is_quick()))
            and pending + waiting < self._most_results
            and self._held + nbytes <= self.result_limit
        )

    async def put(self, results: list[Any], nbytes: int) -> None:
        """Queue results that hold `nbytes` between them. The event loop has a turn before each is taken."""
        if results:
            self.results.append((deque(results), nbytes))
            self._held += nbytes
            results.clear()
            if len(self.results) == 1 and self._consumer is not None:
                self._for_loop.append((_resolve, self._consumer))
        while len(self.results) >= self._most_results or (self.results and self._held > self.result_limit):
            await self._room

    # For a task, while it runs on a worker.

    @property
    def is_stopped(self) -> bool:
        return self._is_stopped

    def offer(self, stage: StageName, function: Callable[..., None], *args: object) -> None:
        """Queue a call that nobody awaits, for a worker that has nothing else to do."""
        with self._lock:
            if not self._is_stopped:
                self.run(stage, _OFFERED, function, *args)
                self._add_worker()

    def withdraw(self, function: Callable[..., None]) -> None:
        """Drop the offers of `function` that no worker has taken. Busy workers would never get to them."""
        with self._lock:
            self._queue = sorted(entry for entry in self._queue if entry[3] is not function)

    def take_scratch(self, nbytes: int) -> None:
        """Wait for room for memory that the task frees again. Meanwhile it must not wait for other tasks."""
        if nbytes > self._small_scratch:
            with self._scratch_room:
                while self._scratch and self._scratch + nbytes > self._scratch_limit:
                    self._scratch_room.wait()
                self._scratch += nbytes

    def free_scratch(self, nbytes: int) -> None:
        if nbytes > self._small_scratch:
            with self._scratch_room:
                self._scratch -= nbytes
                self._scratch_room.notify_all()

    # For the event loop.

    async def serve(self, main: Coroutine[Any, Any, None], start: Callable[[TaskGroup], None]) -> None:
        """Run `main` to its end, or until this call is cancelled. `start` may add tasks of the event loop."""
        self._loop, finished = asyncio.get_running_loop(), asyncio.Event()
        self._pool.allow(self._limit)

        async def run_main() -> None:
            try:
                await main
            except GeneratorExit:
                raise
            except BaseException as error:
                self._failure = error
            self._is_stopped = True
            self._for_loop.append((finished.set,))

        async with anyio.create_task_group() as self.tasks:
            try:
                start(self.tasks)
                with self._lock:
                    self.spawn(run_main())
                    self._add_worker()
                await finished.wait()
            finally:
                with anyio.CancelScope(shield=True):
                    await self._stop()
                main.close()
                self.tasks.cancel_scope.cancel()

    async def get(self) -> Any:
        """The next result, or None at the end. Cancelling the call loses nothing."""
        if self._taken_at is not None:
            self._stages["consumer"].seconds += perf_counter() - self._taken_at
            self._taken_at = None
        if self.results:
            await asyncio.sleep(0)  # Other tasks must have their turn, however far ahead the workers are.
        while not self.results:
            if self._has_ended:
                if self._failure is not None:
                    raise self._failure
                return None
            self.consumer_has_waited, self._clock = True, perf_counter()
            self._consumer = asyncio.get_running_loop().create_future()
            try:
                if not self.results:  # A worker may have added one before it could see the future.
                    await self._consumer
            finally:
                self._consumer = None
        results, nbytes = self.results[0]
        result = results.popleft()
        self._taken_at = now = perf_counter()
        if not results:
            with self._lock:
                self.results.popleft()
                self._held -= nbytes
                self._room.notify()
                if not self._workers and self._ready:  # They were all idle, waiting for this.
                    self._stages["consumer"].waited += now - self._clock
                    self._clock = now
                if self._ready:
                    self._add_worker()
        return result

    def end(self, error: BaseException | None = None) -> None:
        """Nothing follows the results that are queued but the error, if there is one."""
        self._has_ended, self._failure = True, self._failure or error
        _resolve(self._consumer)

    def discard(self) -> None:
        """Drop what was not delivered, and start no more work."""
        with self._lock:
            self._is_stopped = True
            self.results.clear()
        self.end()

    async def _stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._queue.clear()
            for coroutine in self._coroutines:
                coroutine.close()
            self._coroutines.clear()
            self._ready.clear()
        with anyio.move_on_after(_GRACE_SECONDS):  # Running tasks get a moment to end.
            while self._busy:
                await anyio.sleep(0.0005)
        for file in list(self.open_files):
            await file.aclose() if isinstance(file, Input) else file.close()
        self.open_files.clear()

    def _start_on_loop(
        self, task: Task[_T], function: Callable[..., Awaitable[_T]], args: tuple[object, ...]
    ) -> None:
        async def call() -> None:
            started = perf_counter()
            try:
                task.result = await function(*args)
            except Exception as error:
                task.error = error
            task.seconds = perf_counter() - started
            with self._lock:
                self._finish(task)
                self._add_worker()

        if not self._is_stopped:
            self.tasks.start_soon(call)

    # For the workers. All but `_work` hold the lock.

    def _add_worker(self) -> None:
        if self._workers < self._limit and not self._is_stopped:
            self._workers += 1
            self._pool.start(self._work)

    def _work(self) -> None:
        task: Task[Any] | None = None
        while True:
            with self._lock:
                has_worked = task is not None
                if task is not None:
                    self._busy -= 1
                    self._finish(task)
                    task = None
                self._resume_ready()
                entry = self._take_task(has_worked)
            # Waking the loop gives up the GIL. Under the lock, that would put the other workers to sleep.
            while self._for_loop:
                try:
                    self._loop.call_soon_threadsafe(*self._for_loop.popleft())
                except (IndexError, RuntimeError):  # Another worker has it, or the loop has closed.
                    continue
            if entry is None:
                return
            _, _, task, function, args = entry
            started = perf_counter()
            try:
                task.result = function(*args)
            except BaseException as error:
                task.error = error
            task.seconds = perf_counter() - started
            del entry, function, args

    def _take_task(self, has_worked: bool) -> _Entry | None:
        """The most urgent task. Without one, the worker leaves."""
        if self._is_stopped or not self._queue:
            self._workers -= 1
            return None
        if has_worked and self._pool.crowded:  # Other streams wait for a thread: go to the back.
            self._pool.start(self._work)
            return None
        entry = heapq.heappop(self._queue)
        self._busy += 1
        if len(self._queue) > self._workers - self._busy:
            self._add_worker()
        return entry

    def _finish(self, task: Task[Any]) -> None:
        task.done = True
        self._ready += task._waiters
        task._waiters.clear()
        if task.stage is not None:
            times, now = self._stages[task.stage], perf_counter()
            times.seconds += task.seconds
            if self._consumer is not None:
                times.waited += now - self._clock
            self._clock = now

    def _resume_ready(self) -> None:
        ready = self._ready
        while ready and not self._is_stopped:
            coroutine, task = waiter = ready.popleft()
            try:
                coroutine.send(None).append(waiter)
                continue
            except StopIteration as returned:
                task.result = returned.value
            except BaseException as error:
                task.error = error
            self._coroutines.discard(coroutine)
            self._finish(task)


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
