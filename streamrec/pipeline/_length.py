"""How many batches a read will give, where indexes or a dataset's counts tell."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from streamrec._errors import Error
from streamrec._options import Options
from streamrec.discovery._source import Source
from streamrec.plan._deal import Dealer
from streamrec.plan._parts import Part
from streamrec.plan._plan import Bookmark
from streamrec.plan._positions import DatasetState
from streamrec.plan._split import Split
from streamrec.records._index import Index, load_index
from streamrec.stages._mix import Mix
from streamrec.stages._records import Records
from streamrec.stages._rows import Stage
from streamrec.storage._urls import is_url


def count_batches(source: Source | Stage, options: Options, resume: Bookmark | None) -> int | None:
    """Blocking, but it reads only listings and indexes on this machine. None if they do not tell."""
    if (
        options.follow
        or options.on_error != "raise"
        or options.offset
        or (resume is not None and isinstance(resume.state, DatasetState) and resume.state.past)
    ):
        return None
    rows = None
    with contextlib.suppress(OSError, Error):  # The read itself will say what is wrong.
        rows = _rows(source, options)
    if options.repeat is True and options.limit is None:
        return None
    if rows is None and options.repeat is True:
        rows = 1  # Any number above 0 will reach the limit.
    if rows is None:
        return None
    records, passed = (resume.records, resume.passed) if resume else (0, 0)
    passed += max(0, options.skip - passed - records)
    if options.repeat is True:
        rows = rows and passed + (options.limit or 0)
    else:
        rows *= options.repeat or 1
    rows = max(0, min(rows - passed, rows if options.limit is None else options.limit) - records)
    return rows // options.batch_size if options.drop_remainder else -(-rows // options.batch_size)


def _rows(source: Source | Stage, options: Options) -> int | None:
    """This shard's rows in one epoch."""
    if isinstance(source, Mix):
        if options.shuffle and options.shard[1] > 1:
            return None
        counts = [_rows(s, options) if _gives_records(s) else None for s in source.sources]
        return None if None in counts else sum(filter(None, counts))
    if isinstance(source, Records):
        return _records(source.parts, options)
    if isinstance(source, Source) and source.followable and not any(path.remote for path in source.paths):
        return _records([Part(entry) for entry in source.list_blocking()], options)
    return None


def _gives_records(stage: Stage) -> bool:
    return not isinstance(stage, Records) or stage.decoder._one_row_per_record


def _records(parts: Sequence[Part], options: Options) -> int | None:
    is_sharded = options.shard[1] > 1
    if is_sharded and options.shuffle and options.repeat not in (False, 1):  # Each epoch has another number.
        return None
    indexes: dict[str | None, Index] = {}
    total = 0
    for part in parts:
        if is_sharded or part.records is None:
            location = part.entry.location
            if location is None or is_url(location) or (index := load_index(location)) is None:
                return None
            indexes[location] = index
        total += len(indexes[part.entry.location]) if part.records is None else part.records
    if not is_sharded:
        return total
    dealer = Dealer([part.as_split() for part in parts], options)
    hand = dealer.hand(dealer.pool(options.epoch, options.shard[1]), *options.shard)
    return sum(_in_split(split, indexes[split.entry.location]) for track in hand.tracks for split in track)


def _in_split(split: Split, index: Index) -> int:
    first, stop = (
        index.first_from(split.start),
        len(index) if split.end is None else index.first_from(split.end),
    )
    return len(range(first + (split.phase - first) % split.stride, stop, split.stride))
