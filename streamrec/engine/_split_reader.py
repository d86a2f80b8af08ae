"""Reading one split: from its bytes to bundles of checked records, and the progress that they make.

There are three ways to load the bytes, and all end in `_take`. A small local split comes loaded already (see
`take_whole`). A larger one that is plain or indexed is loaded in ranges, on all the workers at once (see
`_local`). Everything else is read in steps: a `FrameReader` takes what an input has fetched, inflates it if
need be, and cuts it into frames. The steps also take over from the other two ways at anything unusual, so
growth and errors are dealt with in one place. All damage is judged by `_meet_damage`.

Whenever the file is opened at a place behind its start, the frame before that place is read again. If that
frame differs, the file is not the one that was being read. Damage counts only if a second read confirms it.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from typing import TYPE_CHECKING

from streamrec._errors import CursorError, DataLossError, Error, LimitError, TruncatedError, printable
from streamrec._stats import StageName
from streamrec._threads import io_pool
from streamrec.engine._bundle import Bundle
from streamrec.engine._local import CachedFile, LocalFile
from streamrec.engine._scheduler import URGENT, Task
from streamrec.plan._place import Place
from streamrec.plan._probe import before_last_frame, frame_reader, read_seal
from streamrec.plan._split import Ending, Progress, Split, quarantined
from streamrec.records._codecs import PLAIN
from streamrec.records._frames import Frames, Signal, Skip
from streamrec.records._index import Index, load_index
from streamrec.records._reader import FrameReader
from streamrec.storage._cached import CachedInput
from streamrec.storage._input import ALL_BYTES, NO_BYTES, Input
from streamrec.storage._retry import FileChanged, StorageTimeout, within

if TYPE_CHECKING:
    from streamrec.engine._reader import Queue, Reader

_log = logging.getLogger("streamrec")

_LEAST_INDEXED = 1 << 20  # A smaller compressed file is not worth looking for an index.
_LOADS_A_WINDOW = 4
_LONG_RUN = 1 << 20  # The steps are quicker at damage that is denser than this.
_LARGEST_GUESSED = 1 << 24  # The kernel does not search for the headers of longer frames.
_Item = Frames | Skip | Signal | Error


def too_many_bytes(limit: int, path: str, offset: int, index: int | None = None) -> LimitError:
    reason = f"the input is larger than {limit} bytes (after inflating): raise max_bytes to read it"
    return LimitError(reason, limit=limit, option="max_bytes", path=path, offset=offset, index=index)


class SplitReader:
    """Puts a split's bundles into `queue`. `_place` is behind all that it has put."""

    def __init__(self, reader: Reader, queue: Queue, split: Split) -> None:
        self._reader = reader
        self._scheduler = reader.scheduler
        self._options = reader.options
        self._queue = queue
        self._split = split
        self._place = split.place
        self._must_overlap = bool(split.place.last_size)  # The next frame is the one before `_place`.
        self._has_ended = False
        self._counted = 0  # Stored bytes.
        self._next_ranges: float = 0  # Ranges are not tried again before this offset.
        self._suspect: int | None = None  # The offset of damage that is being read again,
        self._doubted = ALL_BYTES  # and the bytes for which no cache is trusted meanwhile.
        self._confirmed: float = -1  # Damage before this offset has been read twice.
        self._index: Index | None = None
        self._has_looked_for_index = split.index is not None or split.entry.location is None

    def take_whole(self, loaded: list[Frames]) -> bool:
        """Put a split that has been loaded already. If it is not the file that was planned, put nothing."""
        try:
            for frames in loaded:
                self._take(frames)
        except FileChanged:
            return False
        self._end(Ending("done", self._split.entry.size))
        return True

    async def run(self) -> None:
        entry, is_local = self._split.entry, self._reader.file_systems.is_local(self._split.entry)
        try:
            while not self._is_over:
                if is_local and self._place.offset >= self._next_ranges and not self._must_walk:
                    await self._load_ranges(LocalFile(self._split, self._options))
                if not self._is_over:
                    await self._read_in_steps(is_local)
        except OSError as error:
            if not self._options.follow or entry.location is None:
                raise
            self._end(Ending("reading", cause=error))

    @property
    def _is_over(self) -> bool:
        end = self._split.end
        if not self._has_ended and (
            (end is not None and self._place.offset >= end and not self._must_overlap)
            or self._split.key in self._reader.abandoned
        ):
            self._end(Ending("done"))
        return self._has_ended

    @property
    def _must_walk(self) -> bool:
        """Whether frames come next that are passed by their headers: before the split, or skipped."""
        is_skipping = self._reader.can_walk and self._reader.to_skip > 0
        return not self._must_overlap and (self._place.offset < self._split.start or is_skipping)

    def _take(self, frames: Frames) -> None:
        split, before = self._split, self._place
        if self._must_overlap:
            if frames.footers[0].tolist() != [before.offset, before.last_crc]:
                raise self._changed()
            frames, self._must_overlap = frames.without_first(), False
        if split.end is not None:
            frames = frames.before(split.end)
        if not frames:
            return
        progress = Progress.over(split, before, frames.footers)
        if split.head and progress.place.head != split.head:
            raise self._changed()
        self._place, rows = progress.place, progress.rows
        spans = frames.spans if split.stride == 1 else frames.spans[rows.start :: rows.step].copy()
        self._queue.put(Bundle(frames.buffers, spans, [progress]))

    def _changed(self) -> Exception:
        split = self._split
        if self._place == split.place and split.place.last_size and not split.is_tracked:
            reason = "the file no longer holds the records that the cursor was taken after"
            return CursorError(reason, path=split.entry.path, offset=split.place.offset)
        return FileChanged.at(split.entry.path)

    def _count_stored(self, position: int) -> None:
        split = self._split
        if split.size is not None:
            base = (split.entry.size or 0) - split.size if split.end is None else split.start
            position = min(position - base, split.size)
        if position > self._counted:
            self._reader.stats.stored_bytes_read += position - self._counted
            self._counted = position

    def _end(self, ending: Ending, last: Progress | None = None) -> None:
        split, stats = self._split, self._reader.stats
        self._has_ended = True
        if ending.state == "reading":  # The rest is counted again when it is planned again.
            stats.stored_bytes -= (split.size or 0) - self._counted
        elif split.size is not None:
            listed = split.entry.size or 0
            growth = max(0, (ending.size or 0) - listed) if split.is_tracked else 0
            stats.stored_bytes += growth
            stats.stored_bytes_read += split.size - self._counted + growth
        self._queue.put_ending(last or Progress(split, self._place, ending=ending))

    async def _find_index(self) -> None:
        """Let the file's index, if it has one, shorten the way to a place."""
        entry, timeout = self._split.entry, self._options.io_timeout

        async def load() -> Index | None:
            with contextlib.suppress(StorageTimeout):  # Checking it can mean reading a huge file whole.
                return await within(timeout, entry.path, io_pool.run(load_index, entry.location))
            return None

        if not self._has_looked_for_index:
            self._has_looked_for_index = True
            self._index = await self._scheduler.on_loop(load)

    # Loading in ranges.

    async def _load_ranges(self, file: LocalFile) -> None:
        """Go on for as long as nothing is unusual."""
        scheduler, split = self._scheduler, self._split
        scheduler.open_files.add(file.descriptor)
        try:
            await scheduler.run("storage", self._queue.priority, file.open)
            if (
                not file.is_plain
                and file.index is None
                and file.status[0] >= _LEAST_INDEXED
                and not split.is_appended
                and not isinstance(file, CachedFile)
            ):
                await self._find_index()
                file.index = self._index if self._index is not None and self._index.seekable else None
            if file.is_plain or file.index is not None:
                await self._take_ranges(file)
        except FileChanged:
            raise
        except OSError:
            pass  # The steps meet it again, and retry it.
        finally:
            scheduler.open_files.discard(file.descriptor)
            file.descriptor.close()
        self._next_ranges = self._place.offset + self._options.buffer_size if file.is_plain else math.inf

    async def _load_cached(self, source: CachedInput) -> None:
        """Take what the cache has of a large file, as if it were local."""
        split, options, copy = self._split, self._options, source.cached.copy
        is_large = (split.size or 0) > options.buffer_size
        if copy is not None and is_large and options.verify and not (self._next_ranges or self._must_walk):
            await self._load_ranges(CachedFile(split, options, source.cached, copy))

    async def _take_ranges(self, file: LocalFile) -> None:
        queue, split = self._queue, self._split
        stage: StageName = "storage" if file.is_plain else "inflate"
        loads: deque[tuple[Task[tuple[list[Frames], tuple[int, float]]], int, int]] = deque()
        asked = wanted = before_last_frame(self._place).offset if self._must_overlap else self._place.offset
        run_start = wanted
        try:
            while not self._is_over:
                stop = file.size if split.end is None else min(split.end, file.size)
                # Behind a very large frame, the next ranges of a plain file probably lie inside another.
                loads_ahead = not file.is_plain or self._place.last_size < _LARGEST_GUESSED
                while asked < stop and (
                    not loads or (loads_ahead and queue.has_room(self._scheduler.load_size))
                ):
                    if not loads:
                        await queue.reserve(self._scheduler.load_size, hold=False)
                    # The rest of the load's buffer is for the frame that runs over the range's end.
                    end = min(file.range_end(asked + self._scheduler.load_size * 15 // 16 + 1), stop)
                    queue.hold(end - asked)
                    loading = self._reader.load(queue, stage, file.load, asked, end, asked != wanted)
                    loads.append((loading, asked, end))
                    asked = end
                queue.set_all_asked(asked >= stop)
                if not loads:
                    break
                loading, start, end = loads[0]
                loaded, status = await self._reader.loaded(
                    queue, loading, file.load, start, end, start != wanted
                )
                if wanted < end and start != wanted and (not loaded or loaded[0].start != wanted):
                    # The guess was wrong.
                    loading = self._reader.load(queue, stage, file.load, wanted, end, False)
                    loaded, status = await self._reader.loaded(queue, loading, file.load, wanted, end, False)
                if status != file.status:
                    await self._scheduler.run("storage", queue.priority, file.check, self._place)
                queue.release(end - start)
                loads.popleft()
                for frames in loaded if loaded and loaded[0].start == wanted else ():
                    self._take(frames)
                    wanted = frames.stop
                del loading, loaded
                self._count_stored(wanted * file.status[0] // max(file.size, 1))
                if wanted < end:
                    if wanted - run_start < _LONG_RUN or not await self._pass_bad_frame(file):
                        return
                    run_start = wanted = self._place.offset
                    if wanted < end:
                        queue.hold(end - wanted)
                        rest = self._reader.load(queue, stage, file.load, wanted, end, False)
                        loads.appendleft((rest, wanted, end))
                asked = max(asked, wanted)
                if asked < stop:
                    await self._scheduler.give_way()  # Taking the bundle makes room for another load.
            if file.is_plain and not self._must_overlap and wanted == file.size and not self._is_over:
                self._end(Ending("done", file.size))
        finally:
            queue.set_all_asked(False)
            queue.release(sum(end - start for _, start, end in loads))

    async def _pass_bad_frame(self, file: LocalFile) -> bool:
        """Skip a damaged frame that the disk confirms at once, so that the loads behind it are not wasted."""
        if not self._options.skips_records or self._is_over:
            return False
        found = await self._scheduler.run("storage", URGENT, file.bad_frame, self._place)
        if found is None or found[1].position.offset > self._split.settled:
            return False
        self._confirmed = max(self._confirmed, self._place.offset + 1)
        return self._meet_damage(*found, was_walking=False)

    # Reading in steps.

    async def _read_in_steps(self, is_local: bool) -> None:
        """Go on to the end, to damage that must be read again, or to where ranges can take over."""
        reader, split = self._reader, self._split
        if self._must_walk or (
            self._place.offset and not split.is_appended and self._next_ranges in (0, math.inf)
        ):
            await self._find_index()
        await self._queue.reserve(0, ahead=True)  # No file is opened while there is no room for its bytes.
        fresh = NO_BYTES if self._suspect is None else self._doubted
        source = await self._scheduler.on_loop(reader.open_input, split, fresh)
        try:
            if isinstance(source, CachedInput):
                await self._load_cached(source)
            frames = self._frame_reader(source)
            while not self._is_over:
                was_walking = self._must_walk
                item = await self._step(frames, source)
                if isinstance(item, Frames):
                    self._take(item)
                elif isinstance(item, Skip | Error):
                    if not self._meet_damage(item, frames, was_walking):
                        break
                else:
                    if was_walking:
                        self._move(Place(*frames.position), was_walking)
                    if item is Signal.END or item is Signal.UNFINISHED:
                        await self._reach_end(item, frames, source)
                del item
                if self._suspect is not None and (self._place.offset > self._suspect or self._has_ended):
                    self._note_cleared()
                if (
                    is_local
                    and frames.codec == PLAIN
                    and self._place.offset >= self._next_ranges
                    and not self._must_walk
                ):
                    break
        except Exception:
            await self._scheduler.on_loop(reader.close_input, source)
            raise
        await self._scheduler.on_loop(reader.close_input, source)
        self._must_overlap = bool(self._place.last_size)

    def _frame_reader(self, source: Input) -> FrameReader:
        split, place = self._split, self._place
        self._must_overlap = bool(place.last_size)
        parked_at, frames, position = self._reader.parked.pop(split.entry.name, (None, None, 0))
        if frames is not None and split.is_appended and parked_at == place:
            source.seek(position)
            frames.input, self._must_overlap = source, False
            return frames
        indexed = split if self._index is None else split._replace(index=self._index)
        return frame_reader(source, indexed, self._options, before_last_frame(place))

    async def _step(self, frames: FrameReader, source: Input) -> _Item:
        """Call the frame reader on a worker until it has something to say."""
        reader, scheduler, queue, split = self._reader, self._scheduler, self._queue, self._split
        while True:
            # A window keeps every buffer that it has a record of, so a track's share of it comes in several.
            share = queue.depth // _LOADS_A_WINDOW + 1 if self._options.shuffle else queue.depth
            size = min(scheduler.load_size, self._options.buffer_size, share)
            reserved = max(size, frames.pending_size)
            is_compressed = frames.codec not in (PLAIN, None)
            # Before its turn, a large file whose frames are lent would only move them to its queue, and fetch
            # more in small requests. The memory is better spent on the requests of the file that is awaited.
            is_lent = frames.codec == PLAIN and source.lends and (split.size or 0) > queue.depth
            waits = is_lent and reader.shares_budget
            if queue.is_current:
                reader.budget.extra = reader.spare_memory() if waits else 0
            await queue.reserve(reserved, ahead=not waits)
            priority = URGENT if is_compressed and queue.is_current else queue.priority
            if not self._must_walk:
                call = lambda: frames.read(size)  # noqa: B023, E731
            elif frames.position.offset < split.start:
                call = lambda: frames.pass_over(offset=split.start)  # noqa: E731
            else:
                goal = self._place.records + self._reader.to_skip
                call = lambda: frames.pass_over(records=goal, offset=split.end)  # noqa: B023, E731
            item: _Item
            try:
                item = await scheduler.run("inflate" if is_compressed else "storage", priority, call)
            except (DataLossError, LimitError) as error:
                item = error
            finally:  # A file that waits for storage must not keep others waiting for memory.
                queue.release(reserved)
            self._count_stored(source.position)
            if item is not Signal.AGAIN and item is not Signal.INPUT:
                return item
            self._check_max_bytes(frames)
            if self._must_walk and self._place.offset < split.start <= frames.position.offset:
                return Signal.REACHED
            if item is Signal.INPUT:
                reader.note_fetching()
                try:
                    await scheduler.on_loop(source.fill)
                except DataLossError as error:  # An input that unpacks a container cannot go on.
                    error.offset = frames.position.offset
                    return Skip(split.entry.path, error.offset, None, error.reason, error)

    def _check_max_bytes(self, frames: FrameReader) -> None:
        """Refuse what would pass `max_bytes` without ever becoming a record: a huge one, or endless junk."""
        most = self._options.max_bytes
        offset, records, numbered = frames.position
        searched = frames.consumed - max(offset, self._place.offset) - 2 * self._options.buffer_size
        if most is not None and max(frames.pending_size, searched) > most:
            raise too_many_bytes(most, self._split.entry.path, offset, records if numbered else None)

    def _move(self, place: Place, was_walking: bool, skip: Skip | None = None) -> None:
        """Put progress that has no records."""
        before, passed = self._place, 0
        if was_walking and before.offset >= self._split.start:
            passed = min(place.records - before.records, self._reader.to_skip)
            self._reader.to_skip -= passed
        if skip or place.offset != before.offset:
            self._place = place
            self._queue.put(Bundle.of(Progress(self._split, place, passed=passed, skip=skip)))

    def _meet_damage(self, item: Skip | Error, frames: FrameReader, was_walking: bool) -> bool:
        """Deal with damage as `on_error` says. It gives False if the file must be read again first."""
        split, options = self._split, self._options
        error = item.error if isinstance(item, Skip) else item
        offset = error.offset or 0
        if self._must_overlap and isinstance(item, Skip) and item.start == item.end:
            return True  # A damaged member ends where the frame before the place starts. That was reported.
        if isinstance(error, DataLossError) and offset >= self._confirmed and split.entry.replayable:
            if offset >= split.settled:
                self._end(Ending("reading", cause=error))
            if frames.codec in (PLAIN, None):
                self._confirmed = stop = offset + options.buffer_size
                self._doubted = range(offset, max(stop, frames.consumed))
            else:  # Each second read would inflate the file from its start, so it gets only this one.
                self._confirmed, self._doubted = math.inf, ALL_BYTES
            self._suspect, self._next_ranges = offset, max(self._next_ranges, offset + 1)
            return False
        if self._suspect not in (None, offset):
            self._note_cleared()
        self._suspect = None
        if self._must_overlap:
            raise self._changed()
        is_cut = isinstance(error, TruncatedError)
        if options.on_error == "dead_letter" and is_cut and split.entry.location is not None:
            # A later run reads the record if it is completed, so it must not be a dead letter as well.
            _log.warning("%s", error)
            self._reader.stats.unfinished[split.entry.path] = offset
            self._end(Ending("unfinished", frames.input.position))
        elif options.on_error == "dead_letter" and (is_cut or not isinstance(item, Skip) or item.end is None):
            self._quarantine(error)
        elif isinstance(item, Skip) and options.skips_records:
            report = item if item.start >= split.start and split.phase == 0 else None  # By one shard only.
            if item.end is None or (split.is_tracked and is_cut):
                # The place stays before a cut record, so that a later run reads it if it was completed.
                self._move(self._place, was_walking, report)
                self._end(Ending("done", frames.input.position))
            else:
                self._move(self._place.after_gap(*frames.position), was_walking, report)
        elif options.on_error == "skip_file":
            self._quarantine(error)
        else:
            raise error
        return True

    def _quarantine(self, error: Error) -> None:
        last = quarantined(self._split, self._place, error)
        self._end(last.ending or Ending("quarantined"), last)

    def _note_cleared(self) -> None:
        if self._suspect is not None and not (self._has_ended and self._suspect >= self._split.settled):
            self._reader.stats.transient_faults += 1
            message = "%s: a second read cleared the damage at offset %d"
            _log.warning(message, printable(self._split.entry.path), self._suspect)
            self._confirmed = -1
        self._suspect = None

    async def _reach_end(self, signal: Signal, frames: FrameReader, source: Input) -> None:
        split, entry, size, seal = self._split, self._split.entry, source.position, None
        if self._must_overlap:
            raise self._changed()
        # A file that is cut at a frame or a member, before it was opened or after, would look whole.
        if (
            signal is Signal.END
            and entry.location is not None
            and size < max(entry.size or 0, source.size or 0)
        ):
            raise FileChanged.at(entry.path)
        if split.is_tracked and entry.replayable and frames.codec not in (PLAIN, None):
            seal = await self._scheduler.on_loop(read_seal, source, size)
            self._reader.park(entry.name, self._place, frames, size)
        self._end(Ending("done" if signal is Signal.END else "unfinished", size, seal))
