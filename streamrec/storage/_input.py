"""Opening the entries of a listing."""

from __future__ import annotations

from anyio.abc import TaskGroup

from streamrec.storage._backend import Backend, Buffering
from streamrec.storage._backends import backend_for
from streamrec.storage._buffered import BytesInput, FetchBudget, Input
from streamrec.storage._entry import Entry
from streamrec.storage._retry import FileChanged, Policy

__all__ = ["ALL_BYTES", "NO_BYTES", "BytesInput", "FetchBudget", "FileChanged", "Input", "open_input"]

NO_BYTES, ALL_BYTES = range(0), range(1 << 62)


async def open_input(
    entry: Entry,
    policy: Policy,
    *,
    buffer_size: int,
    read_ahead: int,
    tasks: TaskGroup,
    fresh: range = NO_BYTES,
    budget: FetchBudget | None = None,
) -> Input:
    """Open `entry` at offset 0. The input holds at most `read_ahead` bytes, fetched by a task in `tasks`.

    What caches hold of the bytes in `fresh` is dropped first. With a `budget`, that is what bounds the
    inputs together, and `read_ahead` is this one's even share of it.
    """
    buffering = Buffering(buffer_size=buffer_size, read_ahead=read_ahead, tasks=tasks, budget=budget)
    backend = entry.handle if isinstance(entry.handle, Backend) else backend_for(entry.location)
    return await backend.open_input(entry, policy, buffering, fresh=fresh)
