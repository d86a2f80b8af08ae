"""Opening the entries of a listing."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from collections.abc import Sequence

import anyio
from anyio.abc import TaskGroup

from streamrec import _kernel
from streamrec.storage._backend import Buffering
from streamrec.storage._backends import backend_for
from streamrec.storage._buffered import BytesInput, Input, Window
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Calls, FileChanged, Policy, retrying
from streamrec.storage._urls import is_url

__all__ = ["BytesInput", "FileChanged", "Input", "Window", "open_input", "read_small"]

MAX_SMALL_FILE = 64 << 20
_QUICK_SECONDS = 0.1


async def open_input(
    entry: Entry,
    policy: Policy,
    *,
    buffer_size: int,
    read_ahead: int,
    tasks: TaskGroup,
    fresh: bool = False,
    window: Window | None = None,
) -> Input:
    """Open `entry` at offset 0. The input holds at most `read_ahead` bytes, fetched by a task in `tasks`.

    `fresh` drops a local file's cached pages first. With a `window`, that is what bounds the inputs
    together, and `read_ahead` is this one's even share of it.
    """
    buffering = Buffering(buffer_size=buffer_size, read_ahead=read_ahead, tasks=tasks, window=window)
    return await backend_for(entry.location).open_input(entry, policy, buffering, fresh=fresh)


async def read_small(entries: Sequence[Entry], policy: Policy) -> list[bytes | OSError]:
    """Read whole replayable files, one at a time: in one thread hop, while storage is quick.

    A file that turns out larger than `MAX_SMALL_FILE` gives EFBIG, and needs `open_input`.
    """
    quick: list[bytes] = []
    if local := list(itertools.takewhile(_is_local, entries)):
        paths, sizes = (
            [os.fsencode(entry.location or "") for entry in local],
            [entry.size or 0 for entry in local],
        )
        with contextlib.suppress(TimeoutError):  # What it leaves, or fails on, is read with retries below.
            quick = await Calls(local[0].path, policy.timeout).run(
                _kernel.read_files, paths, sizes, _QUICK_SECONDS
            )
    results: list[bytes | OSError] = [*quick]
    for entry in entries[len(results) :]:
        try:
            results.append(await _read_whole(entry, policy))
        except OSError as error:
            results.append(error)
    return results


def _is_local(entry: Entry) -> bool:
    return entry.location is not None and not is_url(entry.location)


def _read_local(entry: Entry) -> bytes:
    assert entry.location
    fd = os.open(entry.location, os.O_RDONLY)
    try:
        parts, total = [], 0
        while part := os.read(fd, max((entry.size or 0) - total, total - (entry.size or 0)) + 4096):
            parts.append(part)
            total += len(part)
            _check_small(entry, total)
        return b"".join(parts)
    except OSError as error:
        error.filename = entry.path
        raise
    finally:
        os.close(fd)


async def _read_whole(entry: Entry, policy: Policy) -> bytes:
    if _is_local(entry):
        calls = Calls(entry.path, policy.timeout)
        return await retrying(lambda: calls.run(_read_local, entry), policy, entry.path)
    async with anyio.create_task_group() as tasks:
        try:
            return await _drain(entry, policy, tasks)
        except Exception as error:  # Raised in here, it would come out inside an ExceptionGroup.
            failure = error
    raise failure


async def _drain(entry: Entry, policy: Policy, tasks: TaskGroup) -> bytes:
    view = memoryview(bytearray(min(entry.size or 0, MAX_SMALL_FILE) + 4096))
    file = await open_input(entry, policy, buffer_size=len(view), read_ahead=2 * len(view), tasks=tasks)
    try:
        data = bytearray()
        while (count := file.readinto(view)) != 0:
            if count is None:
                await file.fill()
            else:
                data += view[:count]
                _check_small(entry, len(data))
        return bytes(data)
    finally:
        await file.aclose()


def _check_small(entry: Entry, size: int) -> None:
    if size > MAX_SMALL_FILE:
        raise OSError(errno.EFBIG, "the file is far larger than its listing says", entry.path)
