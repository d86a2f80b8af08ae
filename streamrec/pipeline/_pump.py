"""From a file's items to a channel's steps: cut to the shard, screened, and with damage dealt with."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from streamrec._errors import Error, TruncatedError
from streamrec.decode._columns import Bytes
from streamrec.pipeline._channel import Channel
from streamrec.pipeline._file_reader import FileReader
from streamrec.pipeline._open_file import Gap
from streamrec.pipeline._place import FileState, Place
from streamrec.pipeline._reading import Flow
from streamrec.pipeline._shard import Piece
from streamrec.pipeline._sprint import Offer
from streamrec.pipeline._steps import Chunk, File, Mark, stay
from streamrec.records._bundle import Signal, Skip


class Pump:
    """Queues the records of one piece of a file. `place` is behind what it has queued.

    `on_queued` hears of each new place at once, long before the consumer gets there.
    """

    def __init__(
        self,
        flow: Flow,
        channel: Channel,
        piece: Piece,
        file: File,
        place: Place,
        *,
        may_grow: bool = False,
        on_queued: Callable[[Place], object] | None = None,
    ) -> None:
        self.place = place
        self.state: FileState = "reading"
        self.quarantine: Skip | None = None
        self._flow = flow
        self._channel = channel
        self._piece = piece
        self._file = file
        self._may_grow = may_grow
        self._on_queued = on_queued

    async def run(self, reader: FileReader) -> None:
        """Read on to the end of the piece, or of what there is."""
        flow, end = self._flow, self._piece.end
        may_offer = flow.takes_offers and not flow.to_skip and self._piece.stride == 1
        while self.state == "reading":
            if end is not None and self.place.offset >= end:
                self.state = "done"
            elif may_offer and (sprint := reader.sprint) and sprint.has_more:
                reader.release()
                self._channel.put(Offer(sprint))
                await sprint.ended.wait()
                self._queued(sprint.place)
            elif isinstance(item := await reader.next(end), Chunk):
                await self._put(item)
            else:
                self.handle(item)

    def handle(self, item: Gap | Signal | Error, passed: int = 0) -> None:
        if isinstance(item, Signal):
            self.state = "unfinished" if item is Signal.UNFINISHED else "done"
        elif isinstance(item, Error):
            self._refuse(item)
        elif self._flow.options.on_error != "skip":
            self._refuse(item.skip.error)
        else:
            skip = item.skip
            report = skip if self._piece.reports(skip.start) else None
            if skip.end is None or (self._may_grow and isinstance(skip.error, TruncatedError)):
                # The place stays before a cut record, so that a later run reads it if it was completed.
                self._channel.put(Mark(stay, report, passed))
                self.state = "done"
            else:
                self.move(item.place, skip=report, passed=passed)

    def move(self, place: Place, *, skip: Skip | None = None, passed: int = 0) -> None:
        self._channel.put(Mark(partial(self._file.move, place), skip, passed))
        self._queued(place)

    async def put_whole(self, chunks: list[Chunk]) -> None:
        """Queue a file that has been read to its end."""
        for chunk in chunks:
            await self._screen(chunk)
            if self.state != "reading":
                return
        self.state = "done"

    async def _put(self, chunk: Chunk) -> None:
        piece = self._piece
        if piece.end is not None and (rows := chunk.rows_before(piece.end)) < len(chunk):
            cost = chunk.cost
            chunk = chunk.cut(0, rows)
            chunk.cost = cost
        if piece.stride == 1:
            await self._screen(chunk)
            return
        mine = chunk.cut((piece.phase - chunk.first) % piece.stride, len(chunk), piece.stride)
        if len(mine):
            await self._screen(mine)
        if self.state == "reading":
            self.move(chunk.end())

    async def _screen(self, chunk: Chunk) -> None:
        start = 0
        if decoder := self._flow.screen:
            payloads = Bytes._view(chunk.buffers, chunk.spans)
            for misfit in await self._flow.workers.run(decoder._misfits, payloads):
                self._queue(chunk.cut(start, misfit.row))
                start = misfit.row + 1
                path, offset, index = chunk.locate(misfit.row)
                error = misfit.to_error(path, offset, index)
                if self._flow.options.on_error != "skip":
                    self._refuse(error)
                    return
                place = chunk.place_after(misfit.row)
                self.move(place, skip=Skip(path, offset, place.offset, error.reason, error))
        self._queue(chunk.cut(start, len(chunk)) if start else chunk)

    def _queue(self, chunk: Chunk) -> None:
        if len(chunk):
            self._channel.put(chunk)
            self._queued(chunk.end())

    def _queued(self, place: Place) -> None:
        self.place = place
        if self._on_queued:
            self._on_queued(place)

    def _refuse(self, error: Error) -> None:
        if self._flow.options.on_error != "skip_file":
            raise error
        path = self._file.path
        start = self.place.offset if error.offset is None else error.offset
        self.quarantine = Skip(
            path, start, self._piece.end and max(start, self._piece.end), error.reason, error
        )
        self.state = "quarantined"
        self._flow.stats.quarantined[path] = str(error)
