"""The images in a task's columns: noting which records they came from, and decoding them on all workers."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from streamrec._options import Options
from streamrec.decode._columns import Bytes, take_rows
from streamrec.decode._decoder import Fitted, Misfit, rows_of
from streamrec.decode._pixels import Origins, decode_images, with_origins
from streamrec.engine._bundle import Bundle
from streamrec.engine._scheduler import Scheduler
from streamrec.plan._seeds import derived_seed
from streamrec.records._header import FRAME_OVERHEAD


def with_noted_images(fitted: Fitted, bundle: Bundle, options: Options) -> Fitted:
    """Give each image the place of its record, and a seed that follows from that."""
    records = _records_of_rows(fitted, bundle)
    entries, numbers = bundle.entries()
    paths, numbers, starts = [entry.path for entry in entries], numbers[records], bundle.offsets()[records]
    # Only the file's name counts, so that a copy of the data in another folder gets the same crops.
    names = np.array([zlib.crc32(os.fsencode(os.path.basename(path))) << 32 for path in paths], np.uint64)
    steps = [step for step in bundle.progress if step.rows]
    seeds = {n: derived_seed(options, "crop", 0, epochs_later=n) for n in {step.epoch for step in steps}}
    of_rows = np.array([seeds[step.epoch] for step in steps], np.uint64).repeat([len(s.rows) for s in steps])
    origins = Origins(
        names[numbers] + starts.astype(np.uint64) + of_rows[records],
        Bytes(map(os.fsencode, paths)).take(numbers),
        starts,
        starts + bundle.spans[records, 2] + FRAME_OVERHEAD,
        bundle.payloads.take(records) if options.skips_records else None,
    )
    return fitted._replace(columns=with_origins(fitted.columns, origins))


def with_pixels(fitted: Fitted, bundle: Bundle, options: Options, scheduler: Scheduler) -> Fitted:
    """Decode the images. A record with a broken one joins the misfits, as in `Decoder._decode_fitting`."""
    records = _records_of_rows(fitted, bundle)
    on_workers = partial(share, scheduler, options.workers)
    columns, broken = decode_images(fitted.columns, on_workers, options.memory_limit)
    if not broken:
        return fitted._replace(columns=columns)
    misfits: list[Misfit] = [report.misfit for report in broken]
    rows = rows_of(misfits)
    for misfit in misfits:
        misfit.row = int(records[misfit.row])
    misfits = sorted([*fitted.misfits, *misfits], key=lambda misfit: misfit.row)
    if options.on_error == "raise":
        misfits, kept = misfits[:1], np.arange(rows[0])
    else:
        kept = np.delete(np.arange(len(records)), rows)
    return Fitted({name: take_rows(column, kept) for name, column in columns.items()}, misfits)


def _records_of_rows(fitted: Fitted, bundle: Bundle) -> NDArray[np.int64]:
    rows = len(next(iter(fitted.columns.values())))
    records = np.arange(len(bundle))
    return (np.delete(records, rows_of(fitted.misfits)) if fitted.misfits else records)[:rows]


def share(
    scheduler: Scheduler, workers: int, function: Callable[[int], None], scratch: Sequence[int]
) -> None:
    """From inside a task, do what `Share` describes. Workers that are free join in.

    The caller takes numbers too, and waits only for calls that have begun. So it never waits for a worker.
    """
    numbers = iter(range(len(scratch)))

    def take_numbers() -> None:
        for number in numbers:
            scheduler.take_scratch(scratch[number])
            try:
                if scheduler.is_stopped:
                    raise CancelledError
                function(number)
            finally:
                scheduler.free_scratch(scratch[number])

    def join_in(helper: Future[None]) -> None:
        if helper.set_running_or_notify_cancel():
            try:
                take_numbers()
            except BaseException as error:
                helper.set_exception(error)
            else:
                helper.set_result(None)

    helpers: list[Future[None]] = [Future() for _ in range(min(len(scratch), workers) - 1)]
    for helper in helpers:
        scheduler.offer("decode", join_in, helper)
    try:
        take_numbers()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        scheduler.withdraw(join_in)
