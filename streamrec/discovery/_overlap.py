"""Overlapping the small calls of a listing, where each waits for a server."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from streamrec._threads import ThreadPool

_T = TypeVar("_T")
_R = TypeVar("_R")

_SLOW_SECONDS = 0.001
_PROOF_SECONDS = 0.02  # Of slow calls in a row. One wait for the GIL is less.
_CALLS_A_ROUND = 256

# Not the I/O pool, whose threads wait for these.
_pool = ThreadPool("streamrec-list", 16)


def overlapped(call: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
    """`map`, which makes many calls at once while they prove slow. Blocking."""
    items, waited = iter(items), 0.0
    for item in items:
        started = time.monotonic()
        result = call(item)
        took = time.monotonic() - started
        yield result
        waited = waited + took if took > _SLOW_SECONDS else 0.0
        if waited > _PROOF_SECONDS:
            yield from _at_once(call, list(islice(items, _CALLS_A_ROUND)))


def _at_once(call: Callable[[_T], _R], items: list[_T]) -> Iterator[_R]:
    futures = [_pool.submit(call, item) for item in items]
    try:
        for item, future in zip(items, futures, strict=True):
            # One that has not started runs here, so that calls hung on another mount cannot hold it up.
            yield call(item) if future.cancel() else future.result()
    finally:
        for future in futures:
            future.cancel()
