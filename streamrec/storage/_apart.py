"""Reaching buckets from a process that will fork, as one that makes a dataset for a DataLoader does.

obstore does not work in the children of a process that has loaded it. So what such a parent needs from a
bucket, a listing or an index, is fetched by a short-lived child of its own.
"""

from __future__ import annotations

import errno
import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from streamrec.storage._cloud import is_loaded
from streamrec.storage._urls import is_http, is_url

_T = TypeVar("_T")


def apart(source: object, fetch: Callable[[], _T]) -> _T:
    """Call `fetch`, in a forked child if `source` has a bucket's URL. What it gives or raises must pickle."""
    # Elsewhere workers are not forked. A daemonic process, such as a DataLoader's worker, has no children.
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if is_loaded() or not (may_fork and _has_bucket(source)):
        return fetch()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(fetch, sender), daemon=True)
    with receiver:
        with sender:
            child.start()
        try:
            outcome: tuple[_T, None] | tuple[None, Exception] = receiver.recv()
        except EOFError:
            raise OSError(errno.ECHILD, "the process that was reading the bucket has died") from None
        except BaseException:
            child.kill()
            raise
        finally:
            child.join()
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def _answer(fetch: Callable[[], object], sender: Connection) -> None:
    try:
        sender.send((fetch(), None))
    except Exception as error:
        sender.send((None, error))


def _has_bucket(source: object) -> bool:
    if isinstance(source, list | tuple):
        return any(map(_has_bucket, source))
    return isinstance(source, str) and is_url(source) and not (is_http(source) or source.startswith("file:"))
