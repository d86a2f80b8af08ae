"""Reading a fixed list of files."""

from __future__ import annotations

import hashlib
import os
from functools import partial

import anyio

from streamrec._errors import CursorError
from streamrec._threads import io_pool
from streamrec.pipeline._catch_up import catch_up
from streamrec.pipeline._channel import Channel, Pause, Track
from streamrec.pipeline._cursor import Cursor, ListingCursor, TrackState, WindowState, checked
from streamrec.pipeline._file_reader import FileReader
from streamrec.pipeline._place import Place
from streamrec.pipeline._pump import Pump
from streamrec.pipeline._reading import Flow, Meter, Reading
from streamrec.pipeline._shard import Piece, shard_pieces
from streamrec.pipeline._small_files import grouped, is_small, read_group
from streamrec.pipeline._steps import Chunk, File, Mark, Step
from streamrec.records._bundle import Signal


class Route:
    """A sequence of pieces, the progress along it, and the jobs that read the rest of it."""

    def __init__(self, flow: Flow, pieces: list[Piece], state: TrackState | None) -> None:
        self._flow = flow
        self._pieces = pieces
        self._next, self._open = (state.next, dict(state.open)) if state else (0, {})
        if self._next > len(pieces) or any(number >= self._next for number in self._open):
            raise CursorError("the cursor is damaged: it names files beyond the listing")
        self._resume_at = dict(self._open)
        self._remaining = [*sorted(self._open), *range(self._next, len(pieces))]
        self._to_skip = 0
        flow.stats.files += len(self._remaining)
        flow.stats.stored_bytes += sum(pieces[number].size or 0 for number in self._remaining)

    def state(self) -> TrackState:
        return TrackState(self._next, self._open.copy())

    @property
    def is_done(self) -> bool:
        return self._next == len(self._pieces) and not self._open

    def _move(self, number: int, place: Place | None) -> None:
        if number >= self._next:
            self._open.update(dict.fromkeys(range(self._next, number)))
            self._next = number + 1
        self._open[number] = place

    def _finish(self, number: int) -> None:
        self._move(number, None)
        del self._open[number]
        self._flow.stats.files_done += 1

    def _move_or_finish(self, number: int, end: int, place: Place) -> None:
        if place.offset == end:
            self._finish(number)
        else:
            self._move(number, place)

    def start(self, track: Track, to_skip: int = 0) -> None:
        self._to_skip = to_skip
        track.run(partial(self._launch, track))

    async def _launch(self, track: Track) -> None:
        # Skipping counts across files, so they are taken one at a time until it is over.
        for group in grouped(self._flow, self._remaining, self._small_size):
            skipped = anyio.Event() if self._to_skip else None
            if self._small_size(group[0]) is None:
                await track.start(partial(self._read, group[0], skipped=skipped))
            else:
                await track.start(partial(self._read_small, group, skipped))
            if skipped is not None:
                await skipped.wait()

    def _small_size(self, number: int) -> int | None:
        piece = self._pieces[number]
        fresh = piece.is_whole and self._resume_at.get(number) is None
        return piece.entry.size if fresh and is_small(self._flow, piece.entry) else None

    def _file(self, number: int) -> File:
        return File(self._pieces[number].entry.path, partial(self._move, number))

    async def _read_small(self, numbers: list[int], skipped: anyio.Event | None, channel: Channel) -> None:
        flow = self._flow
        files = [(self._pieces[number].entry, self._file(number)) for number in numbers]

        async def take(position: int, chunks: list[Chunk] | None) -> None:
            number, (entry, file) = numbers[position], files[position]
            if chunks is None:
                await self._read(number, channel)
                return
            # Reaching its last record finishes the file, which halves the steps. Not in a shuffle, whose
            # order depends on when files finish, and so must not depend on how they were read.
            needs_mark = not chunks or flow.options.shuffle
            if not needs_mark:
                file.move = partial(self._move_or_finish, number, chunks[-1].end().offset)
            pump = Pump(flow, channel, self._pieces[number], file, flow.origin)
            while self._to_skip and chunks:
                chunk = chunks.pop(0)
                passed = min(len(chunk), self._to_skip)
                self._to_skip -= passed
                pump.move(chunk.place_after(passed - 1), passed=passed)
                chunks[:0] = [chunk.cut(passed, len(chunk))] if passed < len(chunk) else []
            await pump.put_whole(chunks)
            flow.stats.stored_bytes_read += entry.size or 0
            if needs_mark or pump.quarantine:
                channel.put(Mark(partial(self._finish, number), pump.quarantine))

        await read_group(flow, channel, files, take)
        if skipped is not None:
            skipped.set()

    async def _read(self, number: int, channel: Channel, skipped: anyio.Event | None = None) -> None:
        flow, piece, file = self._flow, self._pieces[number], self._file(number)
        resumed = self._resume_at.get(number)
        pump = Pump(flow, channel, piece, file, resumed or flow.origin)
        async with FileReader(flow, channel, piece.entry, file) as reader:
            must_walk = self._to_skip > 0 or pump.place.offset < piece.start
            if must_walk or pump.place.offset:
                await reader.use_index()
            if resumed and not await catch_up(reader, resumed):
                reason = "the file no longer holds the records that the cursor was taken after"
                raise CursorError(reason, path=piece.entry.path, offset=resumed.offset)
            if must_walk or not resumed:
                reader.start_at(pump.place._replace(last_size=0))
            if must_walk:
                await self._walk(reader, pump, piece)
            if skipped is not None:
                skipped.set()
            reader.meter = meter = Meter(flow.stats, reader.stored_position if piece.start else 0, piece.size)
            await pump.run(reader)
        meter.complete()
        channel.put(Mark(partial(self._finish, number), pump.quarantine))

    async def _walk(self, reader: FileReader, pump: Pump, piece: Piece) -> None:
        """Pass the frames that come before the piece, and then those that `skip` leaves out."""
        while pump.state == "reading":
            before = pump.place
            inside = before.offset >= piece.start
            if not inside:
                item = await reader.pass_over(offset=piece.start)
            elif self._to_skip and (piece.end is None or before.offset < piece.end):
                item = await reader.pass_over(records=before.records + self._to_skip, offset=piece.end)
            else:
                return
            assert not isinstance(item, Chunk)
            passed = min(reader.place.records - before.records, self._to_skip) if inside else 0
            self._to_skip -= passed
            if isinstance(item, Signal):
                pump.move(reader.place, passed=passed)
            if item is not Signal.REACHED:
                pump.handle(item, passed)


async def list_pieces(flow: Flow) -> tuple[list[Piece], dict[str, object]]:
    """This shard's pieces, and what a cursor must agree on to be used with them."""
    options = flow.options
    entries = await flow.list_files()
    index, count = options.shard
    if count == 1:
        pieces = [Piece(entry) for entry in entries]
    else:
        pieces = await io_pool.run(shard_pieces, entries, index, count, options.compression)
    names = b"".join(b"%s\0%d\0" % (os.fsencode(entry.name), entry.size or 0) for entry in entries)
    identity: dict[str, object] = {
        "files": f"{len(entries)} (names and sizes {_digest(names)})",
        "shard": f"{index} of {count}",
        "offset": options.offset,
        "shuffle": options.shuffle,
    }
    if count > 1:  # An index that appears or goes changes how a compressed file is divided.
        cuts = [piece[1:5] for piece in pieces if not piece.is_whole]
        identity["division"] = _digest(repr((len(pieces), cuts)).encode())
    flow.files_at_once = max(1, min(len(pieces), options.max_open_files))
    return pieces, identity


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def resume_point(flow: Flow, identity: dict[str, object], tracks: int) -> ListingCursor | None:
    if flow.options.resume is None:
        return None
    cursor = checked(flow.options.resume, ListingCursor, identity)
    if len(cursor.tracks) != tracks:
        raise CursorError("the cursor is damaged: it has the wrong number of tracks")
    return cursor


class ListingReading(Reading):
    """The files in their order, or as they come."""

    async def prepare(self) -> None:
        flow = self._flow
        pieces, self._identity = await list_pieces(flow)
        cursor = resume_point(flow, self._identity, 1)
        self._route = Route(flow, pieces, cursor.tracks[0] if cursor else None)
        self._can_walk = all(piece.stride == 1 for piece in pieces)

    def start(self) -> None:
        flow, to_skip = self._flow, 0
        if self._can_walk:
            to_skip, flow.to_skip = flow.to_skip, 0
        self._track = flow.track(ordered=flow.in_order or flow.to_skip > 0)
        self._route.start(self._track, to_skip)

    async def get(self, deadline: float | None) -> Step | Pause:
        return await self._track.get(deadline)

    def cursor(self, records: int, passed: int) -> Cursor:
        return ListingCursor(self._identity, records, passed, [self._route.state()], WindowState())
