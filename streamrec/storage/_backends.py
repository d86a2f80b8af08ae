"""Choosing the backend for a location."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterable

from streamrec.storage._backend import Backend, Buffering
from streamrec.storage._buffered import BytesInput, Input
from streamrec.storage._disk import Disk
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Policy
from streamrec.storage._streams import (
    FileObject,
    Pipe,
    SeekableInput,
    StreamInput,
    object_chunks,
    pipe_chunks,
)
from streamrec.storage._urls import is_http, is_url


class Streams(Backend):
    """What has no location, and is read through its entry's `handle`: bytes, file objects and pipes."""

    async def open_input(self, entry: Entry, policy: Policy, buffering: Buffering, *, fresh: range) -> Input:
        handle, tasks = entry.handle, buffering["tasks"]
        buffer_size = max(1, min(buffering["buffer_size"], buffering["read_ahead"] // 2))
        if isinstance(handle, FileObject):
            if entry.replayable:
                return SeekableInput(handle, entry.path, policy, buffer_size=buffer_size, tasks=tasks)
            handle = object_chunks(handle.file)
        elif isinstance(handle, Pipe):
            handle = pipe_chunks(handle)
        if isinstance(handle, AsyncIterable):
            return StreamInput(handle, read_ahead=2 * buffer_size, tasks=tasks)
        return BytesInput(handle)


_STREAMS, _DISK = Streams(), Disk()


def backend_for(location: str | None) -> Backend:
    if location is None:
        return _STREAMS
    return _remote(is_http(location)) if is_url(location) else _DISK


@functools.cache
def _remote(is_web: bool) -> Backend:
    """A program that reads only local files never loads these."""
    from streamrec.storage._bucket import Bucket
    from streamrec.storage._web import Web

    return Web() if is_web else Bucket()
