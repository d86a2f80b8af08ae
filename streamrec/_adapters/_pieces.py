"""Divides a dataset's files into tasks for other machines, and estimates what each will give."""

from __future__ import annotations

import contextlib
import errno
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from streamrec._errors import Error
from streamrec.discovery._source import Source
from streamrec.pipeline._batches import read_batches
from streamrec.plan._parts import Part
from streamrec.records._detect import detect_codec
from streamrec.records._index import load_index
from streamrec.storage._blocking import is_url, open_random
from streamrec.tfds._array_record import stored_file, with_stored_file

_SAMPLE_BYTES = 1 << 20
_MAX_INFLATED_SAMPLE = 32 << 20
# Without an index each piece walks the file's headers to find its start, so many pieces cost too much.
_MAX_UNINDEXED_PIECES = 16


class Piece(NamedTuple):
    """What one task reads: parts of files, or one shard of one part."""

    parts: list[Part]
    shard: tuple[int, int] | None = None

    @property
    def stored_bytes(self) -> int:
        return sum(map(_size, self.parts)) // (self.shard[1] if self.shard else 1)


class Estimate(NamedTuple):
    """Decoded bytes for each stored byte, and for each record."""

    growth: float = 1.0
    record_bytes: float | None = None


def plan(parts: Sequence[Part], tasks: int, least_bytes: int) -> list[Piece]:
    """About `tasks` pieces of similar size, in reading order. None is cut smaller than `least_bytes`."""
    share = max(sum(map(_size, parts)) / max(tasks, 1), 1)
    pieces: list[Piece] = []
    room = 0.0
    for part in parts:
        size = _size(part)
        wanted = min(round(size / share), size // least_bytes)
        count = min(wanted, _most_pieces(part)) if wanted > 1 else 1
        if count > 1:
            pieces += [Piece([part], (number, count)) for number in range(count)]
            room = 0.0
        elif room > size / 2:
            pieces[-1].parts.append(part)
            room -= size
        else:
            pieces.append(Piece([part]))
            room = share - size
    return pieces or [Piece([])]  # Ray needs a task, even for a slice that has no records.


def _size(part: Part) -> int:
    return part.as_split().size or 0


def _most_pieces(part: Part) -> int:
    location = part.entry.location
    if location is None:  # An ArrayRecord shard, which is read from its start.
        return 1
    index = load_index(location)
    if index is not None and index.seekable:
        return max(part.records or len(index), 1)
    with open_random(location) as file, contextlib.suppress(Error):
        if detect_codec(file) == "none":
            return _MAX_UNINDEXED_PIECES
    return 1  # Every piece would inflate the whole file.


def estimate(parts: Sequence[Part], decoder: Any, compression: str) -> Estimate:
    """Decode the start of the largest file. Errors are left for the tasks, which give their real place."""
    if not parts:
        return Estimate()
    largest = max(parts, key=_size).entry
    if largest.location is None:  # The first bytes of an ArrayRecord shard cannot be read by themselves.
        return Estimate(record_bytes=math.ceil((largest.size or 0) / (largest.records or 1)))
    with open_random(largest.location) as file:
        sample = file.read_at(0, _SAMPLE_BYTES)
    decoded = records = 0
    options: dict[str, Any] = {"compression": compression, "max_bytes": _MAX_INFLATED_SAMPLE, "workers": 1}
    with contextlib.suppress(Error), read_batches(sample, decoder, **options) as batches:
        for batch in batches:
            decoded, records = decoded + batch.nbytes, batches.stats.records
    if not decoded or not records:
        return Estimate(record_bytes=_SAMPLE_BYTES if len(sample) == _SAMPLE_BYTES else None)
    return Estimate(decoded / len(sample), math.ceil(decoded / records))


def listed_again(parts: Sequence[Part]) -> list[Part]:
    """The files as this node sees them, under the driver's names. They must not have changed.

    Retries, and the other shards of a file, are right only if they all read the same bytes.
    """
    locations = [stored_file(part.entry).location for part in parts]
    found = Source(locations, allow_missing_shards=True).list_blocking() if parts else []
    again = []
    for part, now in zip(parts, found, strict=True):
        listed = stored_file(part.entry)
        # Not a local file's whole version: its inode may differ between nodes.
        same_time = abs((listed.mtime or 0) - (now.mtime or 0)) < 1e-3
        same = listed.version == now.version if is_url(str(listed.location)) else same_time
        if listed.size != now.size or not same:
            raise OSError(errno.ESTALE, "the file has changed since the Dataset listed it", listed.path)
        entry = now._replace(name=listed.name, records=listed.records)
        again.append(part._replace(entry=with_stored_file(part.entry, entry)))
    return again
