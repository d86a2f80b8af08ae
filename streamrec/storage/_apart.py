"""Reading in a process that will fork, as one that makes a dataset for a DataLoader does.

obstore and array-record do not work in the children of a process that has used them. So what such a parent
needs of them, such as a listing or a count, is fetched by a short-lived child of its own.
"""

from __future__ import annotations

import errno
import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from streamrec.storage._backend import Backend
from streamrec.storage._cloud import OBSTORE
from streamrec.storage._entry import Entry
from streamrec.storage._urls import is_http, is_url

_T = TypeVar("_T")


def apart(source: object, fetch: Callable[[], _T]) -> _T:
    """Call `fetch`, in a forked child if `source` needs such a library. Its result or error must pickle."""
    # Elsewhere workers are not forked. A daemonic process, such as a DataLoader's worker, has no children.
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    libraries = unforkable_libraries(source)
    if not (may_fork and libraries) or any(name in sys.modules for name in libraries):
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
            raise OSError(errno.ECHILD, "the process that was reading the source has died") from None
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


def unforkable_libraries(source: object) -> set[str]:
    """The modules of such libraries that it takes to read an entry, a location, or a list of them."""
    if isinstance(source, Entry):
        handle = source.handle
        return handle.unforkable() if isinstance(handle, Backend) else unforkable_libraries(source.location)
    if isinstance(source, list | tuple):
        return set().union(*map(unforkable_libraries, source))
    is_bucket = (
        isinstance(source, str) and is_url(source) and not (is_http(source) or source.startswith("file:"))
    )
    return {OBSTORE} if is_bucket else set()
