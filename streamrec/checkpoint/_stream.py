"""Tensors in file order, read ahead by the workers within a memory limit."""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from streamrec._errors import printable
from streamrec._options import Options, takes_options
from streamrec._stats import Stats
from streamrec._threads import io_pool
from streamrec.checkpoint._catalog import Catalog, Patterns, StoredTensor, as_patterns
from streamrec.checkpoint._locate import checkpoint_location, open_checkpoint
from streamrec.checkpoint._outbox import Budget, Outbox, Wakeup
from streamrec.checkpoint._workers import Workers
from streamrec.decode._tensor_proto import Array
from streamrec.pipeline._stream import Stream
from streamrec.storage._retry import within
from streamrec.storage._urls import Location, display, is_url

_T = TypeVar("_T")
_logger = logging.getLogger("streamrec")

_GROUP_SIZE = 4 << 20  # Small tensors share one trip to a worker, up to so many bytes
_GROUP_COUNT = 128  # and so many tensors.
_REQUESTS = 16  # An object store is slow to answer, and answers many at once.


def tensor_options(memory_limit: Any, workers: Any, io_timeout: Any, stats: Any) -> Options:
    """Check the options that apply to reading tensors."""
    return Options(memory_limit=memory_limit, workers=workers, io_timeout=io_timeout, stats=stats)


class LoadingStream(Stream[_T]):
    """Loads the tensors that a subclass chooses, and delivers what it makes of each."""

    def __init__(self, path: Location, options: Options) -> None:
        self._location = os.fsdecode(path)
        self._is_remote = is_url(self._location)
        workers = max(options.workers, _REQUESTS) if self._is_remote else options.workers
        self._loaded = Outbox(Budget(options.memory_limit), depth=2 * workers)
        super().__init__(self._loaded)
        self._subject = display(self._location)
        self.stats = options.stats or Stats()
        self._options = options
        self._workers = Workers(workers)
        self._loads: set[asyncio.Task[list[Any]]] = set()
        self._tensors: list[StoredTensor] = []
        self._catalog: Catalog
        self._started = self._progressed = time.monotonic()
        self._demand = Wakeup()

    @abstractmethod
    def _choose(self, catalog: Catalog) -> list[StoredTensor]:
        """On a thread: the tensors to deliver, in order."""

    @abstractmethod
    def _make(self, number: int, tensor: StoredTensor, array: Array) -> _T:
        """On a worker: the item for the tensor with this number among the chosen."""

    def _open(self) -> Catalog:
        return open_checkpoint(self._location)

    def _with_values(self, tensors: list[StoredTensor], catalog: Catalog) -> list[StoredTensor]:
        for tensor in tensors:
            if not tensor.kind.has_values:
                self.stats.skips += 1
                reason = f"a tensor of type {tensor.kind.name} has no array"
                _logger.warning("%s", printable(f"{catalog.path}: left out {tensor.name!r}: {reason}"))
        return [tensor for tensor in tensors if tensor.kind.has_values]

    async def _prepare(self) -> None:
        self._started = time.monotonic()
        timeout, path = self._options.io_timeout, display(self._location)
        self._catalog = await within(timeout, path, io_pool.run(self._open))
        self._tensors = await within(timeout, path, io_pool.run(self._choose, self._catalog))
        self.stats.stored_bytes = await io_pool.run(lambda: sum(map(self._size, self._tensors)))

    async def _produce(self) -> None:
        outbox = self._loaded
        for numbers, cost in self._groups():
            await outbox.room(cost)
            # The consumer may still hold a tensor this large, so the next waits until it is asked for.
            while cost > outbox.budget.limit and not self._fetching:
                await self._demand.wait()
            load = self._load_large if cost > _GROUP_SIZE else self._load_small
            task = asyncio.create_task(load(numbers))
            self._loads.add(task)
            task.add_done_callback(self._loads.discard)
            outbox.put(task, cost)
            del task  # It holds the array, which has to go when the consumer lets go.

    async def _next_result(self) -> Any:
        self._demand.notify()
        try:
            return await super()._next_result()
        finally:
            self.stats.seconds = time.monotonic() - self._started

    def _unpack(self, result: list[Any]) -> Iterator[_T]:
        result.reverse()
        while result:
            if isinstance(result[-1], Exception):
                raise result.pop()
            size = self._size(result[-1][0])
            self.stats.records += 1
            self.stats.bytes += size
            self.stats.stored_bytes_read += size
            yield result.pop()[1]

    async def _finish(self) -> None:
        for task in self._loads:
            task.cancel()
        await asyncio.gather(*self._loads, return_exceptions=True)
        await self._workers.stop()

    def _size(self, tensor: StoredTensor) -> int:
        return self._catalog.data_size(tensor) or 0

    def _groups(self) -> Iterator[tuple[range, int]]:
        """Runs of tensors to load as one, and the memory that each run needs."""
        most = 1 if self._is_remote else _GROUP_COUNT
        size_limit = min(_GROUP_SIZE, self._options.memory_limit)
        first = cost = 0
        for number, tensor in enumerate(self._tensors):
            needed = max(0, self._catalog.memory_needed(tensor))
            if number > first and (cost + needed > size_limit or number - first == most):
                yield range(first, number), cost
                first, cost = number, 0
            cost += needed
        if self._tensors:
            yield range(first, len(self._tensors)), cost

    async def _load_small(self, numbers: range) -> list[Any]:
        def load_all() -> list[Any]:
            results: list[Any] = []
            try:
                for number in numbers:
                    tensor = self._tensors[number]
                    results.append((tensor, self._make(number, tensor, self._catalog.load(tensor).run())))
            except Exception as error:  # The tensors before it are delivered first.
                results.append(error)
            return results

        results: list[Any] = (await self._run_all(numbers[0], [load_all]))[0]
        return results

    async def _load_large(self, numbers: range) -> list[Any]:
        (number,) = numbers
        tensor = self._tensors[number]
        (load,) = await self._run_all(number, [lambda: self._catalog.load(tensor)])
        await self._run_all(number, list(load.steps))
        return await self._run_all(number, [lambda: (tensor, self._make(number, tensor, load.finish()))])

    async def _run_all(self, number: int, jobs: list[Callable[[], Any]]) -> list[Any]:
        """Run jobs side by side, those of earlier tensors first. Fail if the whole stream stands still."""
        self._progressed = time.monotonic()
        # User code may take any time.
        timeout = None if self._options.transform else self._options.io_timeout
        futures = [self._workers.run(self._noting_progress, job, priority=number) for job in jobs]
        try:
            for future in futures:
                while not future.done():
                    await asyncio.wait([future], timeout=timeout)
                    if timeout and not future.done() and time.monotonic() - self._progressed >= timeout:
                        reason = (
                            f"tensor {self._tensors[number].name!r}: storage gave no answer in {timeout:g} s"
                        )
                        raise TimeoutError(errno.ETIMEDOUT, f"{reason} (io_timeout)", self._catalog.path)
                future.result()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                if not future.cancel() and not future.cancelled():
                    future.exception()  # Only the first failure is reported.

    def _noting_progress(self, job: Callable[[], Any]) -> Any:
        try:
            return job()
        finally:
            self._progressed = time.monotonic()


class TensorStream(LoadingStream[tuple[str, Array]]):
    """What `read_tensors` returns. Its `stats` counts tensors as records."""

    def __init__(self, path: Location, include: Patterns, exclude: Patterns, options: Options) -> None:
        super().__init__(path, options)
        self._include = None if include is None else as_patterns(include)
        self._exclude = as_patterns(exclude)

    def _choose(self, catalog: Catalog) -> list[StoredTensor]:
        return self._with_values(catalog.select(self._include, self._exclude), catalog)

    def _make(self, number: int, tensor: StoredTensor, array: Array) -> tuple[str, Array]:
        return tensor.name, array


@takes_options
def read_tensors(
    path: Location,
    include: Patterns = None,
    *,
    exclude: Patterns = None,
    memory_limit: int = 256 << 20,
    workers: int | None = None,
    io_timeout: float | None = 60.0,
    stats: Stats | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> TensorStream:
    """Stream a checkpoint as `(name, array)`, verified and in file order, with `async with` or `with`.

    Args:
        path: As for `CheckpointReader`.
        include: Only tensors that match one of these. A pattern is a name, a glob (`*` also matches `/`) or
            a compiled regular expression to search for. One that matches nothing is an error.
        exclude: Leave out tensors that match one of these.
        memory_limit: The most bytes to read ahead; 256 MiB. A larger tensor is read when it is asked for.
        workers: Threads that read; by default one a core.
        io_timeout: Seconds without any answer from storage before `TimeoutError`; 60.
        storage_options: The endpoint, region and credentials for `path`, when it is a URL.

    A variant, or a tensor of unknown dtype, is left out, with a warning on the logger "streamrec".
    """
    path = checkpoint_location(path, storage_options)
    return TensorStream(path, include, exclude, tensor_options(memory_limit, workers, io_timeout, stats))
