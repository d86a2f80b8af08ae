"""Divides a listing into read tasks, and estimates what each will give."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import streamrec
from streamrec.records._detect import detect_codec
from streamrec.records._index import load_index
from streamrec.storage._blocking import open_random
from streamrec.storage._entry import Entry

_SAMPLE_BYTES = 1 << 20
_MAX_INFLATED_SAMPLE = 32 << 20
# Without an index each piece walks the file's headers to find its start, so many pieces cost too much.
_MAX_UNINDEXED_PIECES = 16


class Piece(NamedTuple):
    """What one task reads: whole files, or one shard of one file."""

    entries: list[Entry]
    shard: tuple[int, int] | None = None

    @property
    def stored_bytes(self) -> int:
        return sum(entry.size or 0 for entry in self.entries) // (self.shard[1] if self.shard else 1)


class Estimate(NamedTuple):
    """Decoded bytes for each stored byte, and for each record."""

    growth: float = 1.0
    record_bytes: float | None = None


def plan(entries: list[Entry], tasks: int, least_bytes: int) -> list[Piece]:
    """About `tasks` pieces of similar size, in reading order. None is cut smaller than `least_bytes`."""
    share = max(sum(entry.size or 0 for entry in entries) / max(tasks, 1), 1)
    pieces: list[Piece] = []
    room = 0.0
    for entry in entries:
        size = entry.size or 0
        wanted = min(round(size / share), size // least_bytes)
        count = min(wanted, _most_pieces(entry)) if wanted > 1 else 1
        if count > 1:
            pieces += [Piece([entry], (number, count)) for number in range(count)]
            room = 0.0
        elif room > size / 2:
            pieces[-1].entries.append(entry)
            room -= size
        else:
            pieces.append(Piece([entry]))
            room = share - size
    return pieces


def _most_pieces(entry: Entry) -> int:
    assert entry.location is not None
    index = load_index(entry.location)
    if index is not None and index.seekable:
        return max(len(index), 1)
    with open_random(entry.location) as file, contextlib.suppress(streamrec.Error):
        if detect_codec(file) == "none":
            return _MAX_UNINDEXED_PIECES
    return 1  # Every piece would inflate the whole file.


def estimate(entries: list[Entry], decoder: Any, compression: str) -> Estimate:
    """Decode the start of the largest file. Errors are left for the tasks, which give their real place."""
    location = max(entries, key=lambda entry: entry.size or 0).location
    assert location is not None
    with open_random(location) as file:
        sample = file.read_at(0, _SAMPLE_BYTES)
    decoded = records = 0
    options: dict[str, Any] = {"compression": compression, "max_bytes": _MAX_INFLATED_SAMPLE, "workers": 1}
    with contextlib.suppress(streamrec.Error), streamrec.read_batches(sample, decoder, **options) as batches:
        for batch in batches:
            decoded, records = decoded + batch.nbytes, batches.stats.records
    if not decoded or not records:
        return Estimate(record_bytes=_SAMPLE_BYTES if len(sample) == _SAMPLE_BYTES else None)
    return Estimate(decoded / len(sample), math.ceil(decoded / records))
