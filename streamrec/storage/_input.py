"""Opening the entries of a listing."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import AsyncIterable, Sequence

import anyio
from anyio.abc import TaskGroup

from streamrec.storage._buffered import BytesInput, Input
from streamrec.storage._entry import Entry
from streamrec.storage._local import LocalInput
from streamrec.storage._retry import Calls, FileChanged, Policy, retrying
from streamrec.storage._streams import (
    FileObject,
    Pipe,
    SeekableInput,
    StreamInput,
    object_chunks,
    pipe_chunks,
)
from streamrec.storage._urls import is_url

__all__ = ["BytesInput", "FileChanged", "Input", "open_input", "read_small"]

MAX_SMALL_FILE = 64 << 20
_SLOW_FILE_SECONDS = 0.002
_SMALL_READS_AT_ONCE = 16


async def open_input(
    entry: Entry, policy: Policy, *, buffer_size: int, read_ahead: int, tasks: TaskGroup
) -> Input:
    """Open `entry` at offset 0. The input holds at most `read_ahead` bytes, fetched by a task in `tasks`."""
    if entry.location is None:
        return _open_handle(entry, policy, max(1, min(buffer_size, read_ahead // 2)), tasks)
    if is_url(entry.location):
        from streamrec.storage._remote import RemoteInput

        return RemoteInput(entry, policy, buffer_size=buffer_size, read_ahead=read_ahead, tasks=tasks)
    file = LocalInput(entry.location, policy, buffer_size=buffer_size, read_ahead=read_ahead, tasks=tasks)
    await file.open()
    return file


def _open_handle(entry: Entry, policy: Policy, buffer_size: int, tasks: TaskGroup) -> Input:
    handle = entry.handle
    if isinstance(handle, FileObject):
        if entry.replayable:
            return SeekableInput(handle, entry.path, policy, buffer_size=buffer_size, tasks=tasks)
        handle = object_chunks(handle.file)
    elif isinstance(handle, Pipe):
        handle = pipe_chunks(handle)
    if isinstance(handle, AsyncIterable):
        return StreamInput(handle, read_ahead=2 * buffer_size, tasks=tasks)
    return BytesInput(handle)


async def read_small(entries: Sequence[Entry], policy: Policy) -> list[bytes | OSError]:
    """Read whole replayable files: in one thread hop while storage is quick, and else many at once.

    A file that turns out larger than `MAX_SMALL_FILE` gives EFBIG, and needs `open_input`.
    """
    quick: list[bytes] = []
    if entries and _is_local(entries[0]):
        try:
            await Calls(entries[0].path, policy.timeout).run(_read_while_quick, entries, quick)
        except OSError as error:  # The file that failed is tried again below.
            if policy.on_retry and not isinstance(error, FileNotFoundError | PermissionError):
                policy.on_retry(entries[min(len(quick), len(entries) - 1)].path, error)
    results: dict[int, bytes | OSError] = dict(enumerate(quick[:]))
    waiting = iter(range(len(results), len(entries)))

    async def work(tasks: TaskGroup) -> None:
        for index in waiting:
            try:
                results[index] = await _read_whole(entries[index], policy, tasks)
            except OSError as error:
                results[index] = error

    if len(results) < len(entries):
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(_SMALL_READS_AT_ONCE, len(entries) - len(results))):
                    tasks.start_soon(work, tasks)
        except ExceptionGroup as group:  # A file object's own exception.
            raise group.exceptions[0] from None
    return [results[index] for index in range(len(entries))]


def _is_local(entry: Entry) -> bool:
    return entry.location is not None and not is_url(entry.location)


def _read_while_quick(entries: Sequence[Entry], results: list[bytes]) -> None:
    started = time.monotonic()
    for entry in entries:
        # The allowance of a few files covers a wait for the GIL.
        if not _is_local(entry) or time.monotonic() - started > _SLOW_FILE_SECONDS * (len(results) + 8):
            return
        results.append(_read_local(entry))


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


async def _read_whole(entry: Entry, policy: Policy, tasks: TaskGroup) -> bytes:
    if _is_local(entry):
        calls = Calls(entry.path, policy.timeout)
        return await retrying(lambda: calls.run(_read_local, entry), policy, entry.path)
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
