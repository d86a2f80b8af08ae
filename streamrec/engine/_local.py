"""Loading ranges of files on local disks, where a worker reads for itself.

Any number of workers can load ranges of one file at once. In a plain file, a range other than the first has
to guess where its first frame starts, since a payload can hold what looks like a frame. The split's reader
uses such a range only if the one before it ends exactly there, which proves the guess. A compressed file has
ranges only where an index lists its members.

Nothing here judges damage. A load just stops at anything unusual, and the split's reader goes on from there.
Unless a load may `wait`, it raises BlockingIOError for bytes that are not cached.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from streamrec import _kernel
from streamrec._errors import CorruptError, Error
from streamrec._options import Options
from streamrec.engine._bundle import BlockFrames, LoadedBlocks
from streamrec.plan._blocks import Blocks
from streamrec.plan._place import Place
from streamrec.plan._probe import before_last_frame, frame_reader
from streamrec.plan._split import Split
from streamrec.records._codecs import PLAIN
from streamrec.records._frames import Frames, Position, Signal, Skip
from streamrec.records._header import FOOTER_SIZE, FRAME_OVERHEAD, HEADER_SIZE, payload_length
from streamrec.records._index import Index
from streamrec.records._reader import FrameReader
from streamrec.storage._cache import Copy
from streamrec.storage._cached import CachedRanges
from streamrec.storage._entry import Entry
from streamrec.storage._files import WITNESS_BYTES, Descriptor, Witness
from streamrec.storage._page_cache import agrees_with_disk

_LARGEST_SMALL_FILE = 256 << 10
_LARGEST_COMPARED = 1 << 20
_SAME_MTIME = 1e-6


class LocalFile:
    """An open file, whose ranges any worker may load."""

    def __init__(self, split: Split, options: Options) -> None:
        assert split.entry.location
        self.descriptor = Descriptor(split.entry.location, is_local=True)
        self.index: Index | None = split.index
        self.is_plain = False
        self.status = 0, 0.0  # Its size and mtime when it was last known to be the same.
        self._split = split
        self._options = options
        self._witness = Witness(split.entry, is_whole=split.index is None)

    def open(self) -> None:
        self.descriptor.open(self._witness)
        head = bytearray(WITNESS_BYTES)
        count = self.descriptor.readinto_at(0, head)
        self._witness.note(0, head, count)
        self.status = self._witness.status
        self.is_plain = (
            self._options.compression in ("auto", PLAIN) and payload_length(head[:count]) is not None
        )

    def check(self, place: Place) -> None:
        """Raise FileChanged unless the file is the same, or only grew behind `place`."""
        if self.is_plain and place.last_size:
            self._witness.note(place.offset - FOOTER_SIZE, place.last_crc.to_bytes(4, "little"), FOOTER_SIZE)
        self.descriptor.check(self._witness)
        self.status = self._witness.status

    @property
    def size(self) -> int:
        """After inflating."""
        return self.status[0] if self.is_plain or self.index is None else self.index.uncompressed_size

    def range_end(self, offset: int) -> int:
        """The first place at or after `offset` where a range can end."""
        if self.is_plain or self.index is None:
            return offset
        members = self.index.members[:, 1]
        row = members.searchsorted(offset)
        return (
            self.size if row == len(members) else self.index.offsets.item(self.index.first_from(members[row]))
        )

    def load(self, start: int, end: int, guess: bool, wait: bool) -> tuple[list[Frames], tuple[int, float]]:
        """The frames that start in a range, and the file's status after they were read."""
        if not self.is_plain:
            frames = inflate(self.descriptor, start, end, self.index, self._options, wait)
            status = self.descriptor.use(os.fstat)
            return frames or [], (status.st_size, status.st_mtime)
        size = self.status[0]
        buffers, spans, footers, ((rows, first, _, size, mtime),) = self.descriptor.use(
            lambda fd: _read_ranges([(fd, start, end, size, guess)], self._options, wait)
        )
        return [Frames(buffers, spans, footers, first)] if rows else [], (size, mtime)

    def bad_frame(self, place: Place) -> tuple[Skip, FrameReader] | None:
        """The small frame at `place`, if only its payload is damaged, and on the disk too."""
        header = bytearray(HEADER_SIZE)
        self.descriptor.readinto_at(place.offset, header)
        length = payload_length(header) if self.is_plain else None
        if length is None or length > _LARGEST_COMPARED:
            return None
        span = range(place.offset, place.offset + length + FRAME_OVERHEAD)
        frames = frame_reader(_Reading(self.descriptor, True, self.size), self._split, self._options, place)
        while (item := frames.read(len(span))) is Signal.AGAIN:
            pass
        if not (isinstance(item, Skip) and isinstance(item.error, CorruptError) and item.end == span.stop):
            return None
        is_confirmed = self.descriptor.use(lambda fd: agrees_with_disk(fd, span))
        self.check(place)
        return (item, frames) if is_confirmed else None


class CachedFile(LocalFile):
    """The cache's copy of a plain file on slow storage. Its frames' checksums show what is missing there."""

    def __init__(self, split: Split, options: Options, cached: CachedRanges, copy: Copy) -> None:
        super().__init__(split, options)
        self.descriptor = Descriptor(copy.path, is_local=True)
        self.index, self.status = None, (copy.size, 0.0)
        self._cached, self._base = cached, copy.data_start

    def open(self) -> None:
        head = bytearray(HEADER_SIZE)
        if self._cached.read_cached(0, memoryview(head)) and payload_length(head) is not None:
            self.is_plain = self._options.compression in ("auto", PLAIN)
            self.descriptor.open()

    def load(self, start: int, end: int, guess: bool, wait: bool) -> tuple[list[Frames], tuple[int, float]]:
        base = self._base
        buffers, spans, footers, ((rows, first, *_),) = self.descriptor.use(
            lambda fd: _read_ranges(
                [(fd, base + start, base + end, base + self.size, guess)], self._options, wait
            )
        )
        footers[:, 0] -= base
        return [Frames(buffers, spans, footers, first - base)] if rows else [], self.status

    def bad_frame(self, place: Place) -> None:
        """Only the storage itself can confirm damage."""


def is_small(split: Split, options: Options) -> bool:
    """Whether a local split can be loaded whole, along with others."""
    if split.index is not None:
        return split.place.offset == split.start and not split.place.last_size
    is_whole = not split.place.offset and not split.start and split.end is None
    return is_whole and (split.entry.size or 0) <= min(_LARGEST_SMALL_FILE, options.buffer_size)


def load_small(splits: Sequence[Split], options: Options, wait: bool) -> list[list[Frames] | None]:
    """All the frames of each split, or None where there is anything unusual about it.

    The plain ones take one call of the kernel between them, however many files they lie in.
    """
    may_be_plain = options.compression in ("auto", PLAIN)
    ranges = []
    for split in splits:
        size = split.entry.size or 0
        is_plain = may_be_plain and (split.index is None or split.index.codec == PLAIN)
        start, end = (split.start, size if split.end is None else split.end) if is_plain else (0, 0)
        ranges.append((os.fsencode(split.entry.location or ""), start, end, size, False))
    buffers, spans, footers, found = _read_ranges(ranges, options, wait)
    results: list[list[Frames] | None] = []
    row, room = 0, 2 * options.buffer_size
    for split, (_, _, end, _, _), (rows, first, stop, size, mtime) in zip(splits, ranges, found, strict=True):
        frames: list[Frames] | None = None
        if not _is_as_listed(split.entry, size, mtime):
            pass
        elif not size:
            frames = []
        elif rows:
            frames = (
                [Frames(buffers, spans[row : row + rows], footers[row : row + rows], first)]
                if stop == end
                else None
            )
        elif room > 0 or split.index is not None:
            frames = _inflate_small(split, options, wait)
            room -= frames[-1].stop - split.start if frames else 0
        results.append(frames)
        row += rows
    return results


def load_blocks(
    blocks: Blocks, ranges: list[tuple[Entry, int, int]], options: Options, wait: bool
) -> LoadedBlocks | None:
    """What `load_small` gives for these blocks, as one bundle. None if anything is unusual about any."""
    buffers, spans, footers, found = _read_ranges(
        [(os.fsencode(entry.location or ""), start, end, entry.size, False) for entry, start, end in ranges],
        options,
        wait,
    )
    bounds, nbytes = [0], 0
    for (entry, start, end), (rows, _, stop, size, mtime) in zip(ranges, found, strict=True):
        if not rows or stop != end or not _is_as_listed(entry, size, mtime):
            return None
        bounds.append(bounds[-1] + rows)
        nbytes += end - start
    return LoadedBlocks(buffers, spans, [], BlockFrames(blocks, footers, bounds), nbytes)


def _is_as_listed(entry: Entry, size: int, mtime: float) -> bool:
    return size == (entry.size or 0) and abs(mtime - (entry.mtime or 0)) <= _SAME_MTIME


def _read_ranges(ranges: Sequence[Any], options: Options, wait: bool) -> Any:
    # A record that is larger than `max_bytes` is left to the split's reader, which refuses it unread.
    most = (
        options.max_record_size
        if options.max_bytes is None
        else min(options.max_record_size, options.max_bytes)
    )
    return _kernel.read_ranges(
        ranges, verify=options.verify, max_record_size=most, buffer_size=options.buffer_size, wait=wait
    )


def _inflate_small(split: Split, options: Options, wait: bool) -> list[Frames] | None:
    descriptor = Descriptor(split.entry.location or "", is_local=True)
    try:
        descriptor.open(Witness(split.entry, is_whole=False))
        start = before_last_frame(split.place).offset
        return inflate(descriptor, start, split.end, split.index, options, wait)
    except BlockingIOError:
        raise
    except OSError:
        return None
    finally:
        descriptor.close()


def inflate(
    descriptor: Descriptor, start: int, end: int | None, index: Index | None, options: Options, wait: bool
) -> list[Frames] | None:
    """The frames of a range of a compressed file. With no `end`, those of a file that inflates to little."""
    reader = FrameReader(
        _Reading(descriptor, wait),
        descriptor.path,
        compression=options.compression,
        verify=options.verify,
        max_record_size=options.max_record_size,
        start=Position(start),
        index=index,
    )
    most = options.buffer_size if end is None else end - start
    if options.max_bytes is not None:
        most = min(most, options.max_bytes)
    found: list[Frames] = []
    try:
        # It reads a little past the end, so that the checksum of the last member is checked too.
        while end is None or not found or found[-1].stop < end or reader.consumed <= end:
            if (
                end is None or reader.position.offset < end
            ) and reader.position.offset + reader.pending_size > start + most:
                return None
            item = reader.read(min(options.buffer_size, max(start + most - reader.position.offset, 0) + 16))
            if item is Signal.END:
                break
            if isinstance(item, Frames):
                found.append(item)
    except Error:
        return None
    return found if end is None else [part for frames in found if (part := frames.before(end))]


class _Reading:
    """A position in a local file, for a frame reader."""

    seekable = True

    def __init__(self, descriptor: Descriptor, wait: bool, size: int | None = None) -> None:
        self.size = size
        self._read = descriptor.readinto_at if wait else descriptor.read_cached
        self.position = 0

    def readinto(self, view: memoryview) -> int:
        count = self._read(self.position, view)
        self.position += count
        return count

    def seek(self, offset: int) -> None:
        self.position = offset
