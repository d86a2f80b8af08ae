"""Reading with a ledger: what is new in the files since a cursor, whichever files there are now."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from streamrec.pipeline._catch_up import seal
from streamrec.pipeline._channel import Channel, Pause
from streamrec.pipeline._cursor import Change, Cursor, LedgerCursor, checked
from streamrec.pipeline._file_reader import FileReader
from streamrec.pipeline._ledger import Journal, Ledger
from streamrec.pipeline._place import FileProgress, Place
from streamrec.pipeline._pump import Pump
from streamrec.pipeline._reading import Flow, Later, Meter, Reading
from streamrec.pipeline._recognize import Recognizer, Unchanged
from streamrec.pipeline._shard import Piece, by_name
from streamrec.pipeline._small_files import grouped, is_small, read_group
from streamrec.pipeline._steps import Chunk, File, Mark, Step
from streamrec.records._codecs import PLAIN
from streamrec.storage._entry import Entry


class LedgerReading(Reading):
    """One pass over the files that are there at the start."""

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        options = flow.options
        identity = {"shard": "{} of {}".format(*options.shard), "offset": options.offset}
        resume = checked(options.resume, LedgerCursor, identity) if options.resume else None
        self._journal = Journal(identity, resume)
        self._ledger = Ledger(resume.lines() if resume else {})
        self._recognizer = Recognizer(flow, self._ledger, self._post, self._look)
        self._is_mine = by_name(*options.shard)

    async def prepare(self) -> None:
        entries = await self._flow.list_files()
        self._listed = {entry.name: entry for entry in entries}
        self._ledger.absent |= self._ledger.lines.keys() - self._listed.keys()
        self._changed = [entry for entry in entries if self._has_news(entry)]
        self._flow.files_at_once = max(1, min(len(self._changed), self._flow.options.max_open_files))
        self._flow.stats.files += len(self._changed)
        self._flow.stats.stored_bytes += sum(map(self._unread_bytes, self._changed))

    def start(self) -> None:
        self._track = self._flow.track(ordered=self._flow.in_order or self._flow.to_skip > 0)
        self._track.run(self._launch)

    async def _launch(self) -> None:
        for group in grouped(self._flow, self._changed, self._small_size):
            await self._track.start(partial(self._visit_all, group))

    async def get(self, deadline: float | None) -> Step | Pause:
        return await self._track.get(deadline)

    def cursor(self, records: int, passed: int) -> Cursor:
        return self._journal.cursor(records, passed)

    async def _look(self, name: str) -> Entry | None:
        return self._listed.get(name)

    def _post(self, channel: Channel, changes: list[Change]) -> None:
        # These lines are from an earlier run, so none of their records is still on its way.
        for change in changes:
            self._ledger.set(*change)
        self._journal.record(*changes)

    def _note_queued(self, entry: Entry, place: Place) -> None:
        """A file's records have been queued up to `place`."""

    def _note_end(self, entry: Entry, line: FileProgress, reader: FileReader | None) -> None:
        """A file has been read as far as it goes."""
        self._flow.stats.files_done += 1

    def _has_news(self, entry: Entry) -> bool:
        line = self._ledger.lines.get(entry.name)
        is_known = line is not None and line.state == "done" and line._version == entry.version
        return self._is_mine(entry.name) and not (is_known and entry.location is not None)

    def _unread_bytes(self, entry: Entry) -> int:
        """An estimate, in stored bytes."""
        size, line = entry.size or 0, self._ledger.lines.get(entry.name)
        if line is None or size < (line.size or 0):
            return size
        return size - min(size, line.offset if line.state in ("reading", "quarantined") else line.size or 0)

    def _small_size(self, entry: Entry) -> int | None:
        return entry.size if entry.name not in self._ledger.lines and is_small(self._flow, entry) else None

    def _file(self, entry: Entry) -> File:
        return File(
            entry.path, lambda place: self._journal.record((entry.name, FileProgress(place, entry.size)))
        )

    def _pump(self, entry: Entry, channel: Channel, place: Place) -> Pump:
        on_queued = partial(self._note_queued, entry)
        return Pump(
            self._flow, channel, Piece(entry), self._file(entry), place, may_grow=True, on_queued=on_queued
        )

    async def _visit_all(self, entries: list[Entry], channel: Channel) -> None:
        if self._small_size(entries[0]) is None:
            await self._visit(entries[0], channel)
            return

        async def take(position: int, chunks: list[Chunk] | None) -> None:
            entry = entries[position]
            if chunks is None or self._may_be_renamed(entry, chunks):
                await self._visit(entry, channel)
                return
            pump = self._pump(entry, channel, self._flow.origin)
            if chunks:
                self._recognizer.begin(entry, chunks[0])
            await pump.put_whole(chunks)
            self._flow.stats.stored_bytes_read += entry.size or 0
            line = FileProgress(pump.place, entry.size, pump.state, entry.version, entry.mtime)
            self._end(entry, line, channel, pump, None)

        files = [(entry, self._file(entry)) for entry in entries]
        await read_group(self._flow, channel, files, take, digest=True)

    def _may_be_renamed(self, entry: Entry, chunks: list[Chunk]) -> bool:
        if not chunks or not self._ledger.knows_head(chunks[0].head):
            return False
        if self._ledger.may_be_half_a_copy(chunks[0].head, entry.size or 0):
            return True
        return any(self._ledger.suspects(c.digests.tolist()) for c in chunks if c.digests is not None)

    async def _visit(self, entry: Entry, channel: Channel) -> None:
        while True:
            try:
                return await self._read(entry, channel)
            except Later:  # The ledger changed while the file was being compared with it.
                continue

    async def _read(self, entry: Entry, channel: Channel) -> None:
        unread = self._unread_bytes(entry)
        meter = Meter(self._flow.stats, (entry.size or 0) - unread, None if entry.size is None else unread)
        async with FileReader(self._flow, channel, entry, self._file(entry), digest=True) as reader:
            try:
                place = await self._recognizer.find_place(reader, channel)
            except Unchanged:
                if (line := self._ledger.lines.get(entry.name)) is None:
                    raise Later from None
                self._end(entry, replace(line, _version=entry.version), channel, None, None)
                meter.complete()
                return
            pump, reader.meter = self._pump(entry, channel, place), meter
            try:
                await pump.run(reader)
            finally:
                self._note_queued(entry, pump.place)
            size, sealed = reader.stored_position, None
            if pump.state == "quarantined":
                size = entry.size or size
            elif reader.frames.codec not in (PLAIN, None) and entry.replayable:
                sealed = await seal(reader, size)
        meter.complete()
        if entry.size is not None and size > entry.size:  # It grew after it was listed.
            self._flow.stats.stored_bytes += size - entry.size
            self._flow.stats.stored_bytes_read += size - entry.size
        line = FileProgress(pump.place, size, pump.state, entry.version, entry.mtime, sealed)
        self._end(entry, line, channel, pump, reader)

    def _end(
        self, entry: Entry, line: FileProgress, channel: Channel, pump: Pump | None, reader: FileReader | None
    ) -> None:
        stats = self._flow.stats
        if line.state != "quarantined":
            stats.quarantined.pop(entry.path, None)
        self._recognizer.busy.discard(entry.name)
        channel.put(
            Mark(partial(self._journal.record, (entry.name, line)), pump.quarantine if pump else None)
        )
        self._note_end(entry, line, reader)
