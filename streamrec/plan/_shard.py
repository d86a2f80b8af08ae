"""Dividing files among shards, which never talk to one another and must still agree."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable

from streamrec._errors import Error
from streamrec.plan._split import Split
from streamrec.records._codecs import PLAIN
from streamrec.records._detect import detect_codec
from streamrec.records._index import load_index
from streamrec.storage._blocking import open_random
from streamrec.storage._entry import Entry


def shard_splits(entries: list[Entry], index: int, count: int, compression: str) -> list[Split]:
    """One shard's part of the files, laid end to end and cut into equal lengths. Blocking.

    A cut inside a file is only a number: the reader finds the frame that follows it by walking the headers.
    """
    if any(entry.size is None or not entry.replayable for entry in entries):
        return [Split(entry, size=entry.size, stride=count, phase=index) for entry in entries]
    # Lengths are in units of 1 / (2 * count) bytes, which makes every cut and midpoint an integer.
    unit = 2 * count
    span = 2 * sum(entry.size or 0 for entry in entries)
    low, high = index * span, (index + 1) * span
    splits = []
    stop = 0
    for entry in entries:
        start, stop = stop, stop + unit * (entry.size or 0)
        if start == stop:
            if (min(start // span, count - 1) if span else 0) == index:
                splits.append(Split(entry, size=entry.size))
        elif low <= start and stop <= high:
            splits.append(Split(entry, size=entry.size))
        elif low < stop and start < high:
            if (length := _seekable_length(entry, compression)) is not None:
                first, last, whole = max(low, start) - start, min(high, stop) - start, stop - start
                end = None if high >= stop else length * last // whole
                size = round((last - first) / unit)
                splits.append(Split(entry, size=size, start=length * first // whole, end=end))
            elif index in (owners := _owners(start, stop, span)):
                splits.append(Split(entry, size=entry.size, stride=len(owners), phase=owners.index(index)))
    return splits


def _owners(start: int, stop: int, span: int) -> range:
    """For a file that cannot be cut: the shards whose middles lie in it, or else the one at its middle."""
    first, last = (-((span // 2 - edge) // span) for edge in (start, stop))
    middle = (start + stop) // 2 // span
    return range(first, last) or range(middle, middle + 1)


def _seekable_length(entry: Entry, compression: str) -> int | None:
    """The uncompressed size of a file that can be entered in the middle at little cost."""
    if entry.location is None:
        return None
    codec = compression
    if codec == "auto":
        with open_random(entry.location) as file:
            try:
                codec = detect_codec(file)
            except Error:  # Its reader will say what is wrong with it.
                return None
    if codec == PLAIN:
        return entry.size
    index = load_index(entry.location)
    return index.uncompressed_size if index is not None and index.seekable else None


def by_name(index: int, count: int) -> Callable[[str], bool]:
    """The test for a shard of a changing set of files. Stored cursors rely on it never changing."""
    return lambda name: count == 1 or zlib.crc32(os.fsencode(name)) % count == index
