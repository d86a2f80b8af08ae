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


def shard_splits(splits: list[Split], index: int, count: int, compression: str) -> list[Split]:
    """One shard's part of the splits, laid end to end and cut into equal lengths. Blocking.

    A cut inside a file is only a number: the reader finds the frame that follows it by walking the headers.
    """
    if any(split.size is None or not split.entry.replayable for split in splits):
        return [_strided(split, index, count) for split in splits]
    # Lengths are in units of 1 / (2 * count) bytes, which makes every cut and midpoint an integer.
    unit = 2 * count
    sizes = [(split.size or 0) // split.stride for split in splits]
    span = 2 * sum(sizes)
    low, high = index * span, (index + 1) * span
    mine = []
    stop = 0
    for split, size in zip(splits, sizes, strict=True):
        start, stop = stop, stop + unit * size
        if start == stop:
            if (min(start // span, count - 1) if span else 0) == index:
                mine.append(split)
        elif low <= start and stop <= high:
            mine.append(split)
        elif low < stop and start < high:
            if (length := _seekable_length(split.entry, compression)) is not None:
                first, last, whole = max(low, start) - start, min(high, stop) - start, stop - start
                length = max(0, (length if split.end is None else split.end) - split.start)
                mine.append(
                    split._replace(
                        size=round((last - first) / unit) * split.stride,
                        # A reader that walks on from the place does not check the frame before it.
                        place=split.place._replace(last_size=0) if first else split.place,
                        start=split.start + length * first // whole,
                        end=split.end if high >= stop else split.start + length * last // whole,
                    )
                )
            elif index in (owners := _owners(start, stop, span)):
                mine.append(_strided(split, owners.index(index), len(owners)))
    return mine


def _strided(split: Split, index: int, count: int) -> Split:
    return split._replace(stride=split.stride * count, phase=split.phase + split.stride * index)


def remainder(split: Split, compression: str | None) -> Split:
    """A split that may have been begun, as one that can be divided again. Blocking.

    With a `compression`, its size becomes that of its unread part, where the file can tell.
    """
    start, size = max(split.start, split.place.offset), split.size
    if compression and size and start > split.start:
        end = _seekable_length(split.entry, compression) if split.end is None else split.end
        size = size if end is None else size * max(0, end - start) // max(1, end - split.start)
    return split._replace(start=start, size=size, index=None)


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
