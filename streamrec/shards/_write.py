"""Cutting a run of records into the files of an output."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from streamrec._threads import usable_cores
from streamrec.decode._bytes import Bytes
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.shards._names import MAX_SHARDS
from streamrec.shards._spool import Piece, Spool
from streamrec.shards._staging import Staging

_MOST_WORKERS = 8  # One thread frames and writes, and more than these would only wait for it.


def write_drafts(
    chunks: Iterable[Bytes], staging: Staging, total: int | None, workers: int | None = None
) -> dict[str, int]:
    """Write records in order, and give the number in each draft. `total` is their number, if it is known.

    Even shards need that number. Without it, the records first go through a temporary file.
    """
    workers = min(workers or usable_cores(), _MOST_WORKERS)
    shards, records_per_file, file_size = staging.target.cuts
    quotas: Iterator[int | None] = itertools.repeat(records_per_file)
    with contextlib.ExitStack() as stack:
        if shards and shards > 1:
            if total is None:
                spool, total = stack.enter_context(Spool(staging.spool_dir)), 0
                for chunk in chunks:
                    spool.append(Piece(chunk))
                    total += len(chunk)
                chunks = spool
            # The last shard takes whatever is left, in case the input has grown since it was counted.
            quotas = iter([*(total // shards + (n < total % shards) for n in range(shards - 1)), None])
        return _cut(filter(len, chunks), staging, quotas, file_size, workers)


def _cut(
    chunks: Iterator[Bytes],
    staging: Staging,
    quotas: Iterator[int | None],
    file_size: int | None,
    workers: int,
) -> dict[str, int]:
    counts: dict[str, int] = {}
    chunk = next(chunks, None)
    while chunk is not None or len(counts) < (staging.target.cuts.shards or 1):
        if len(counts) == MAX_SHARDS:
            raise ValueError(f"the output would be more than {MAX_SHARDS} files: make them larger")
        draft, count, size, quota = str(len(counts)), 0, 0, next(quotas)
        with staging.writer(draft, workers) as writer:
            while chunk is not None:
                fitting = len(chunk) if quota is None else min(len(chunk), quota - count)
                if file_size is not None:
                    ends = size + np.cumsum(chunk._spans[:, 2] + FRAME_OVERHEAD)
                    fitting = max(int(ends.searchsorted(file_size, "right")), int(count == 0))
                    size = int(ends[-1])
                writer.write_many(chunk[:fitting])
                count += fitting
                if fitting < len(chunk):
                    chunk = chunk[fitting:]
                    break
                chunk = next(chunks, None)
        counts[draft] = count
    return counts
