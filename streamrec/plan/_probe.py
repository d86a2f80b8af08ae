"""Looking into a file to learn what it holds, without delivering any of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Self

import numpy as np
from anyio.abc import TaskGroup

from streamrec import _kernel
from streamrec._errors import DataLossError, LimitError, TruncatedError
from streamrec._options import Options
from streamrec._threads import compute_pool
from streamrec.plan._place import Place, digest_terms, origin
from streamrec.plan._split import Progress, Split
from streamrec.records._frames import Frames, Position, Signal, Skip
from streamrec.records._reader import FrameReader
from streamrec.records._window import ByteSource
from streamrec.storage._entry import Entry
from streamrec.storage._input import ALL_BYTES, NO_BYTES, Input, open_input
from streamrec.storage._retry import Policy

SEAL_BYTES = 4096
_FIRST_READ = 64 << 10
_MOST_GAPS_BEFORE_A_HEAD = 16


def frame_reader(source: ByteSource, split: Split, options: Options, start: Place) -> FrameReader:
    """A reader of the split's file, from `start`, under the read's options."""
    return FrameReader(
        source,
        split.entry.path,
        compression=options.compression,
        verify=options.verify,
        salvage=options.skips_records or start.gaps,
        max_record_size=options.max_record_size,
        growing=options.follow,
        start=Position(*start[:3]),
        index=split.index,
    )


def before_last_frame(place: Place) -> Place:
    """The place from which the frame before `place` is read again. It is `place` if no frame is known."""
    if not place.last_size:
        return place
    return place._replace(offset=place.offset - place.last_size, records=max(place.records - 1, 0))


async def read_seal(source: Input, stop: int, size: int = SEAL_BYTES) -> int:
    """A checksum of the `size` stored bytes that lead up to `stop`."""
    source.seek(start := max(0, stop - size))
    view, filled = memoryview(bytearray(stop - start)), 0
    while filled < len(view) and (count := await compute_pool.run(source.readinto, view[filled:])) != 0:
        if count is None:
            await source.fill()
        filled += count or 0
    return _kernel.crc32c(view[:filled])


def local_heads(entries: Sequence[Entry]) -> list[int]:
    """Blocking. The heads of plain local files, all in one call. It gives 0 for any that needs a `Probe`."""
    ranges = [(os.fsencode(e.location or ""), 0, min(e.size or 0, 1), e.size or 0, False) for e in entries]
    options = {"verify": True, "max_record_size": _FIRST_READ, "buffer_size": _FIRST_READ, "wait": True}
    _, _, footers, found = _kernel.read_ranges(ranges, **options)  # type: ignore[arg-type]
    heads = iter(digest_terms(footers).tolist())
    return [next(heads) if rows else 0 for rows, *_ in found]


class Probe:
    """An open file, and the questions that a plan may ask about it."""

    def __init__(self, entry: Entry, options: Options, policy: Policy, tasks: TaskGroup) -> None:
        self._split = Split(entry, is_tracked=True)
        self._options = options
        self._policy = policy
        self._tasks = tasks
        self._origin = origin(options.offset)
        self.stopped_by: Signal | Exception | None = None  # What ended the latest look, if anything did.
        self.met_damage = False

    async def __aenter__(self) -> Self:
        self._input = await self._open(fresh=NO_BYTES)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._input.aclose()

    async def _open(self, *, fresh: range) -> Input:
        size = self._options.buffer_size
        sizes = {"buffer_size": min(size, _FIRST_READ), "read_ahead": size}
        return await open_input(self._split.entry, self._policy, tasks=self._tasks, fresh=fresh, **sizes)  # type: ignore[arg-type]

    async def _steps(self, place: Place) -> AsyncGenerator[Progress]:
        self._input.seek(0)
        frames, size = frame_reader(self._input, self._split, self._options, place), _FIRST_READ
        self.stopped_by = None
        while self.stopped_by is None:
            try:
                item = await compute_pool.run(frames.read, min(size, self._options.buffer_size))
            except (DataLossError, LimitError) as error:
                self.stopped_by = error
                return
            if item is Signal.INPUT:
                await self._input.fill()
            elif isinstance(item, Frames):
                step, size = Progress.over(self._split, place, item.footers), self._options.buffer_size
                place = step.place
                yield step
            elif isinstance(item, Skip) and isinstance(item.error, TruncatedError):
                self.stopped_by = item.error
            elif isinstance(item, Skip):
                place, self.met_damage = place.after_gap(*frames.position), True
                yield Progress(self._split, place, skip=item)
            elif item is not Signal.AGAIN:
                self.stopped_by = item

    def steps(self, start: Place | None = None) -> contextlib.aclosing[AsyncGenerator[Progress]]:
        """The file's progress from `start`, as far as it can be read."""
        return contextlib.aclosing(self._steps(start or self._origin))

    async def head(self) -> int:
        """The digest after the first good frame, or 0 if none is found."""
        gaps = 0
        async with self.steps() as steps:
            async for step in steps:
                gaps += step.skip is not None
                if step.place.head or gaps == _MOST_GAPS_BEFORE_A_HEAD:
                    return step.place.head
        return 0

    async def seal(self, stop: int, size: int = SEAL_BYTES) -> int:
        return await read_seal(self._input, stop, size)

    async def holds(self, place: Place, *, thorough: bool) -> bool:
        """Whether the file still has what was read up to `place`.

        That is judged by the frame before the place, or if `thorough` by all frames up to it.
        """
        if await self._replay(place, thorough):
            return True
        await self._input.aclose()
        self._input = await self._open(fresh=ALL_BYTES)
        verdict = await self._replay(place, thorough)
        if verdict is None and thorough and place.last_size:
            verdict = await self._replay(place, False)  # Records that rotted after use prove nothing.
        return bool(verdict)

    async def mended(self, place: Place) -> Place | None:
        """Where to go on, if the file is what was read up to `place`, with skipped damage put right.

        That is judged by the first and the last good record. Damage behind the last may have been cut off.
        """
        has_head = has_gaps = False
        async with self.steps(self._origin._replace(gaps=True)) as steps:
            async for step in steps:
                if step.digests is None:
                    has_gaps = True
                    continue
                has_head = has_head or bool((digest_terms(step.footers) == place.head).any())
                if not place.last_size:
                    if len(rows := np.flatnonzero(step.digests == place.digest)):
                        return step.place_after(rows.item(0))._replace(gaps=has_gaps)
                elif len(rows := np.flatnonzero(step.footers[:, 0] == place.offset)):
                    found = step.place_after(rows.item(0))  # It keeps `gaps`: some records were never read.
                    return found if has_head and found.last_crc == place.last_crc else None
                if step.place.offset >= place.offset:
                    break
        return None

    async def _replay(self, place: Place, thorough: bool) -> bool | None:
        """None where new damage is in the way."""
        start = self._origin._replace(gaps=place.gaps) if thorough else before_last_frame(place)
        async with self.steps(start) as steps:
            reached = await _reach(steps, place) if start.offset < place.offset else start
        if reached is None:
            return None if not isinstance(self.stopped_by, Signal) else False
        is_same_frame = not place.last_size or reached.last_crc == place.last_crc
        return (
            is_same_frame
            and reached.offset == place.offset
            and (not thorough or reached.digest == place.digest)
        )


async def _reach(steps: AsyncIterator[Progress], goal: Place) -> Place | None:
    """The first place at or after `goal`. None if damage or the end comes first."""
    async for step in steps:
        if step.skip and not goal.gaps:
            return None
        if step.place.offset >= goal.offset:
            return (
                step.place_after(int(step.footers[:, 0].searchsorted(goal.offset)))
                if step.rows
                else step.place
            )
    return None
