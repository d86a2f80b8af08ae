"""Many small files at a time: one thread hop reads them all, and one more checks them all."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from streamrec._errors import Error
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._open_file import frame_reader
from streamrec.pipeline._reading import Flow
from streamrec.pipeline._steps import Chunk, File
from streamrec.records._bundle import Bundle, Signal
from streamrec.records._codecs import PLAIN
from streamrec.records._whole import whole_plain_file
from streamrec.storage._entry import Entry
from streamrec.storage._input import BytesInput, read_small

_T = TypeVar("_T")

_LARGEST = 256 << 10
_MOST_FILES = 64


def is_small(flow: Flow, entry: Entry) -> bool:
    largest = min(_LARGEST, flow.options.buffer_size)
    return entry.location is not None and 0 < (entry.size or 0) <= largest and not flow.options.offset


def group_size(flow: Flow, files: int) -> int:
    """Groups are read one file at a time, so slow storage needs enough of them to fill the lanes."""
    return max(1, min(_MOST_FILES, files // flow.options.max_open_files))


def grouped(flow: Flow, items: Sequence[_T], small_size: Callable[[_T], int | None]) -> Iterator[list[_T]]:
    """Runs of small files; any other, for which `small_size` gives None, comes alone."""
    most = group_size(flow, len(items))
    group: list[_T] = []
    room = 0
    for item in items:
        size = small_size(item)
        if group and (size is None or size > room or len(group) == most):
            yield group
            group = []
        if size is None:
            yield [item]
            continue
        room = (room if group else flow.options.buffer_size) - size
        group.append(item)
    if group:
        yield group


async def read_group(
    flow: Flow,
    channel: Channel,
    files: list[tuple[Entry, File]],
    take: Callable[[int, list[Chunk] | None], Awaitable[None]],
    *,
    digest: bool = False,
) -> None:
    """Give `take` the chunks of each file in turn, or None where the file needs a reader of its own.

    That is any file that fails, is damaged or unfinished, or inflates to much: so errors have one path only.
    """
    await channel.reserve(0)
    contents = await read_small([entry for entry, _ in files], flow.policy)
    room = flow.options.buffer_size

    def cut_some(start: int) -> list[list[Chunk] | None]:
        results: list[list[Chunk] | None] = []
        used = 0
        for (_, file), content in zip(files[start:], contents[start:], strict=True):
            chunks = None if isinstance(content, OSError) else _cut(flow, file, content, digest)
            results.append(chunks)
            used += sum(chunk.cost for chunk in chunks or ())
            if used >= room:
                break
        return results

    done = 0
    while done < len(files):
        await channel.reserve(room)
        try:
            results = await flow.workers.run(cut_some, done, priority=channel.priority)
        finally:
            channel.unreserve(room)
        for chunks in results:
            await take(done, chunks)
            done += 1


def _cut(flow: Flow, file: File, content: bytes, digest: bool) -> list[Chunk] | None:
    options, size = flow.options, flow.options.buffer_size
    if options.compression in ("auto", PLAIN) and (
        whole := whole_plain_file(content, options.verify, options.max_record_size)
    ):
        return [Chunk.of(whole, file, flow.origin, digest=digest)]
    frames = frame_reader(BytesInput(content), file.path, flow.options, flow.origin)
    chunks: list[Chunk] = []
    try:
        while max(frames.consumed, frames.pending_size) <= size:
            result = frames.read(size)
            if isinstance(result, Bundle):
                chunks.append(
                    Chunk.of(result, file, chunks[-1].end() if chunks else flow.origin, digest=digest)
                )
            elif result is not Signal.AGAIN:
                return chunks if result is Signal.END else None
    except Error:
        pass
    return None
