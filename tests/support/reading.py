"""Driving a FrameReader over bytes in memory."""

from dataclasses import dataclass, field

import numpy as np

from streamrec import Error
from streamrec.records._frames import Frames, Signal, Skip
from streamrec.records._reader import FrameReader


class MemoryInput:
    """Gives at most `chunk` bytes a call. With a chunk size, every other call asks to be filled."""

    def __init__(self, data, chunk=None, *, seekable=True):
        self.data, self.chunk, self.seekable = data, chunk, seekable
        self.size = len(data) if seekable else None
        self.position = self.calls = self.bytes_read = 0

    def readinto(self, view):
        self.calls += 1
        if self.chunk and self.calls % 2:
            return None
        part = self.data[self.position : self.position + min(len(view), self.chunk or len(view))]
        view[: len(part)] = part
        self.position += len(part)
        self.bytes_read += len(part)
        return len(part)

    def seek(self, offset):
        assert self.seekable
        self.position = offset


class LendingInput(MemoryInput):
    """Holds the data in pieces of `piece` bytes, and is not always ready to lend them."""

    lends = True

    def __init__(self, data, piece):
        super().__init__(data, piece)
        self.lent = 0

    def lend(self, behind, size):
        first, start = self.position - self.position % self.chunk, self.position - behind
        if start < first or self.position >= len(self.data) or self.calls % 7 == 3:
            return None
        lent = np.frombuffer(self.data[start : min(start + size, first + self.chunk)], np.uint8)
        self.position, self.lent = start + len(lent), self.lent + len(lent) - behind
        return lent


@dataclass
class Outcome:
    payloads: list = field(default_factory=list)
    skips: list = field(default_factory=list)
    # (start, end, payload or None) of each frame and skip, in order.
    ranges: list = field(default_factory=list)
    positions: list = field(default_factory=list, compare=False)
    error: Error | None = field(default=None, compare=False)
    ending: object = None


def drain(reader, size=1 << 20):
    outcome = Outcome()
    try:
        while (found := reader.read(size)) not in (Signal.END, Signal.UNFINISHED):
            if isinstance(found, Frames):
                for (number, start, length), (end, _) in zip(
                    found.spans.tolist(), found.footers.tolist(), strict=True
                ):
                    outcome.payloads.append(found.buffers[number][start : start + length].tobytes())
                    outcome.ranges.append((end - length - 16, end, outcome.payloads[-1]))
            elif isinstance(found, Skip):
                outcome.skips.append(found)
                outcome.ranges.append((found.start, found.end, None))
            else:
                continue
            outcome.positions.append((reader.position, len(outcome.ranges)))
        outcome.ending = found
    except Error as error:
        outcome.error, outcome.ending = error, (type(error), error.offset, error.index)
    return outcome


def read_all(data, *, chunk=None, seekable=True, size=1 << 20, path="file", **options):
    return drain(FrameReader(MemoryInput(data, chunk, seekable=seekable), path, **options), size)


def pass_over(reader, **target):
    """The skips on the way, and the last signal."""
    skips = []
    while (found := reader.pass_over(**target)) not in (Signal.END, Signal.REACHED, Signal.UNFINISHED):
        if isinstance(found, Skip):
            skips.append(found)
    return skips, found


def assert_resumes(data, whole, position, done, **options):
    """A restart goes on as the first read did, but may repeat damage that lies exactly at its start."""
    rest, repeated = whole.ranges[done:], (position.offset, position.offset, None)
    resumed = read_all(data, salvage=True, start=position, **options).ranges
    assert resumed == rest or (resumed == [repeated, *rest] and whole.ranges[done - 1][2] is None)


def assert_tiles(ranges, size=None):
    """Frames and skips account for every byte, once."""
    ends = [0] + [end for _, end, _ in ranges]
    assert [start for start, _, _ in ranges] == ends[:-1]
    assert size is None or ends[-1] == size
