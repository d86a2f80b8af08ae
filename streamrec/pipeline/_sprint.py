"""Several workers on one plain file that is in the page cache, where reading is itself the work.

Where a segment's first frame starts is a guess, since a payload can hold what looks like a frame. A segment
is used only if the one before it ends exactly there, which proves the guess. A sprint knows no errors: at
anything unusual it ends, and the file's reader goes on from there.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from streamrec import _kernel
from streamrec._options import Options
from streamrec.pipeline._place import Place
from streamrec.pipeline._reading import Meter
from streamrec.pipeline._steps import Chunk, Mark, stay
from streamrec.records._bundle import Bundle, Position
from streamrec.records._header import FOOTER_SIZE, HEADER_SIZE
from streamrec.storage._input import Input

_T = TypeVar("_T")


def largest_frame(options: Options) -> int:
    """The part of a buffer that is kept for the frame which runs over its segment's end."""
    return options.buffer_size // 8


def is_overwritten(source: Input, place: Place) -> bool:
    """An open file that is rewritten in place may well have a frame wherever the old content had one."""
    footer = bytearray(FOOTER_SIZE)
    is_read = place.last_size and source.read_cached(place.offset - FOOTER_SIZE, footer) == FOOTER_SIZE
    return bool(is_read) and int.from_bytes(footer, "little") != place.last_crc


class Sprint:
    """The frames that follow a chunk, up to `stop`. `place` is behind the segments that have joined up."""

    def __init__(self, options: Options, source: Input, chunk: Chunk, stop: int, meter: Meter | None) -> None:
        self.place = chunk.end()
        self.frame_size = chunk.frame_bytes() / len(chunk)  # The mean, lately.
        self.ended = asyncio.Event()  # No more segments will join.
        self._options = options
        self._source = source
        self._file = chunk.file
        self._digest = chunk.digests is not None
        self._meter = meter
        self._loop = asyncio.get_running_loop()
        self._stop = stop
        self._unclaimed = self._unjoined = self.place.offset
        self._waiting: dict[int, tuple[int, Bundle | None]] = {}  # By start: the end, and the frames.
        self._lock = threading.Lock()

    @property
    def has_more(self) -> bool:
        return self._unclaimed < self._stop

    def abandon(self) -> None:
        self._stop = 0

    def claim(self, rows: int, take: Callable[[Chunk], Iterable[_T]]) -> tuple[Callable[[], list[_T]], int]:
        """A worker's job that reads the next segment, of about `rows` records, and the segment's size.

        The job gives `take` each segment that can join by then, one thread at a time and in the file's order,
        and returns what that yields. So the jobs' results are in order too, though some are empty.
        """
        if self._meter:
            self._meter.reached(self.place.offset)
        largest, start = largest_frame(self._options), self._unclaimed
        size = max(1, min(int(rows * self.frame_size), self._options.buffer_size - largest))
        capacity = size + max(HEADER_SIZE, min(largest, max(size // 4, int(4 * self.frame_size))))
        self._unclaimed = end = max(start, min(start + size, self._stop))
        # Far more records than were planned for might decode to more than there is room for.
        read = partial(self._read, start, end, capacity, 4 * rows)
        return partial(self._run, start, end, read, take), end - start

    def _run(
        self,
        start: int,
        end: int,
        read: Callable[[int], Bundle | None],
        take: Callable[[Chunk], Iterable[_T]],
    ) -> list[_T]:
        bundle = None
        if start < self._stop:
            with contextlib.suppress(OSError):
                bundle = self._source.use_descriptor(read)
        taken: list[_T] = []
        with self._lock:
            self._waiting[start] = end, bundle
            while self._unjoined < self._stop and self._unjoined in self._waiting:
                self._unjoined, bundle = self._waiting.pop(self._unjoined)
                if chunk := self._join(bundle):
                    taken += take(chunk)
            if self._unjoined >= self._stop:
                self._waiting.clear()
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self.ended.set)
        return taken

    def _read(self, start: int, end: int, capacity: int, most_rows: int, fd: int) -> Bundle | None:
        options, buffer = self._options, _kernel.allocate(capacity)
        spans, first, stop = _kernel.scan_cached(
            fd, start, end - start, buffer, verify=options.verify, max_record_size=options.max_record_size
        )
        if not 0 < len(spans) <= most_rows or is_overwritten(self._source, self.place):
            return None
        return Bundle(buffer, spans, start, Position(start + first), Position(start + stop))

    def _join(self, bundle: Bundle | None) -> Chunk | None:
        place = self.place
        if place.offset >= self._unjoined:  # The segment lies inside a frame.
            return None
        if bundle is None or bundle.start.offset != place.offset:
            self.abandon()
            return None
        bundle.start = Position(place.offset, place.records, place.numbered)
        chunk = Chunk.of(bundle, self._file, place, digest=self._digest)
        self.place = chunk.end()
        self.frame_size = (self.place.offset - place.offset) / len(chunk)
        return chunk


class Offer(Mark):
    """Stands for a sprint's records, so that the jobs which decode them read them too. The reader waits."""

    def __init__(self, sprint: Sprint) -> None:
        super().__init__(stay, cost=0)
        self.sprint = sprint
