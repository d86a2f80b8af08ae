"""Running a listing, which is a generator of blocking steps, under a policy of deadlines and retries.

Between its results a listing yields None, to show that it makes progress, and a `Setback` when one request
has failed. The runner then pauses or gives up, and the listing repeats only that request. Starting again
from the top would never get through a large bucket that fails now and then.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

from streamrec.storage._retry import Calls, Policy, is_retryable

_T = TypeVar("_T")

_SLICE_SECONDS = 0.05


class Setback(NamedTuple):
    error: OSError
    attempt: int  # The failures of the same request before this one.


Steps = Iterator[_T | Setback | None]


def patiently(request: Callable[[], _T]) -> Generator[Setback, None, _T]:
    """Make a request until it works, as in `result = yield from patiently(request)`."""
    attempts = itertools.count()
    while True:
        try:
            return request()
        except OSError as error:
            if not is_retryable(error):
                raise
            yield Setback(error, next(attempts))


def _advance(steps: Steps[_T], results: list[_T]) -> Setback | bool:
    """Run for a slice of time, so that the deadline is for making progress. False means the end."""
    deadline = time.monotonic() + _SLICE_SECONDS
    for step in steps:
        if isinstance(step, Setback):
            return step
        if step is not None:
            results.append(step)
        if time.monotonic() > deadline:
            return True
    return False


async def collect(start: Callable[[], Steps[_T]], policy: Policy, path: str, *, restart: bool) -> list[_T]:
    """The results of a listing, which runs on I/O threads. With `restart`, one that fails begins again."""
    calls, restarts = Calls(path, policy.timeout), itertools.count()
    steps, results = start(), list[_T]()
    while True:
        try:
            outcome = await calls.run(_advance, steps, results)
        except OSError as error:
            if not restart:
                raise
            outcome, steps, results = Setback(error, next(restarts)), start(), []
        if outcome is False:
            return results
        if outcome is not True:
            await asyncio.sleep(policy.pause_after(*outcome, path))


def collect_blocking(start: Callable[[], Steps[_T]], policy: Policy, path: str) -> list[_T]:
    """`collect` with restarts, on this thread and with no deadline."""
    restarts = itertools.count()
    steps, results = start(), list[_T]()
    while True:
        try:
            outcome = _advance(steps, results)
        except OSError as error:
            outcome, steps, results = Setback(error, next(restarts)), start(), []
        if outcome is False:
            return results
        if outcome is not True:
            time.sleep(policy.pause_after(*outcome, path))
