"""A worker's task: from the payloads of whole batches to their columns.

A record that does not fit is found in the same pass. Its row leaves the bundle, and a step with a `Skip`
takes its place in the progress. Whether that skip is reported, ends a file or ends the read is decided later,
in the order of the records.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import DecodeError, Error
from streamrec._options import Options
from streamrec.decode._columns import Column, Strings, has_images, nbytes_of, take_rows
from streamrec.decode._decoder import Decoder, Fitted, Misfit, UnknownKinds, rows_of
from streamrec.engine._bundle import Bundle, Step
from streamrec.engine._cut import Cut
from streamrec.engine._scheduler import Scheduler
from streamrec.records._frames import Skip
from streamrec.records._header import FRAME_OVERHEAD

_T = TypeVar("_T")


@dataclass(slots=True)
class Decoded:
    """The columns of whole batches, and the error that follows them if there is one."""

    columns: dict[str, Column] | None  # None if it could not be decoded yet, for lack of a feature's kind.
    bounds: Sequence[int]  # The number of records at the end of each batch.
    progress: list[Step]
    bundle: Bundle | None = None  # The records, where they may have to be decoded again.
    error: Error | None = None
    nbytes: int = 0

    @property
    def records(self) -> int:
        return self.bounds[-1] if self.bounds else 0


class Decoding:
    """How one read decodes. Any number of workers may call it at once."""

    def __init__(
        self, decoder: Decoder, options: Options, scheduler: Scheduler, *, keeps_images_encoded: bool = False
    ) -> None:
        self.decoder = decoder
        self.has_made_pixels = False
        self._scheduler = scheduler
        self._keeps_images_encoded = keeps_images_encoded  # For stages, after which they are decoded.
        self._options = options
        self._keeps_going = options.on_error != "raise"
        # A shuffle has no "rest of the file".
        self._quarantines = options.on_error == "skip_file" and not options.shuffle

    def __call__(self, cut: Cut) -> list[Decoded]:
        bundle, bounds = cut
        if not bounds:
            return [Decoded({}, [], bundle.progress, bundle)]
        if self.decoder._is_rowwise or len(bounds) == 1:
            return self._decode(bundle, bounds)
        results: list[Decoded] = []
        for start, stop in zip([0, *bounds], bounds, strict=False):
            results += self._decode(bundle.cut(start, stop), [stop - start])
            if results[-1].error:
                break
        return results

    def _decode(self, bundle: Bundle, bounds: Sequence[int]) -> list[Decoded]:
        try:
            columns, misfits, records = self._with_images(self._fit(bundle), bundle)
        except UnknownKinds:
            return [Decoded(None, bounds, bundle.progress, bundle)]
        except Misfit as crowded:  # It only clashes with the records before it, so it starts a new batch.
            if not (self._keeps_going and crowded.row):
                step, row = bundle.locate(crowded.row)
                raise crowded.to_error(*step.locate(row)) from None
            return self(Cut(bundle, [crowded.row, len(bundle)]))
        error = None
        if misfits and not self._keeps_going:
            step, row = bundle.locate(count := misfits[0].row)
            error = misfits[0].to_error(*step.locate(row))
            bundle, bounds = bundle.cut(0, count), [*(end for end in bounds if end < count), count]
        elif misfits:
            bounds = np.subtract(bounds, np.searchsorted(rows_of(misfits), bounds)).tolist()
            bundle = without_misfits(bundle, misfits, quarantine=self._quarantines)
        if misfits:
            bounds = sorted(set(bounds) - {0})
        if bounds:
            columns = self._with_origins(columns, bundle, records)
        nbytes = nbytes_of(columns)
        return [
            Decoded(columns, bounds, bundle.progress, bundle if self._keeps_going else None, error, nbytes)
        ]

    def columns_of(self, bundle: Bundle) -> dict[str, Column]:
        """Decode records again that are known to fit."""
        columns, _, records = self._with_images(self.decoder._decode_fitting(bundle.payloads, False), bundle)
        return self._with_origins(columns, bundle, records)

    def empty_columns(self) -> dict[str, Column]:
        """The columns of no records."""
        return self.columns_of(Bundle.of())

    def _fit(self, bundle: Bundle) -> Fitted:
        decoder, payloads = self.decoder, bundle.payloads
        try:
            return decoder._decode_fitting(payloads, self._keeps_going)
        except Exception as error:
            if not (decoder._runs_user_code and self._options.skips_records):
                raise
            failure = error

        def attempt(rows: NDArray[np.int64]) -> Fitted:
            return decoder._decode_fitting(payloads.take(rows), False)

        what = "the decoding function"
        fitted, misfits = without_bad_rows(attempt, len(payloads), failure, what, self._options)
        return Fitted({}, misfits) if fitted is None else fitted._replace(misfits=misfits)

    def _with_images(self, fitted: Fitted, bundle: Bundle) -> Fitted:
        if not has_images(fitted.columns):
            return fitted
        from streamrec.engine._images import with_noted_images, with_pixels

        fitted = with_noted_images(fitted, bundle, self._options)
        if self._keeps_images_encoded:
            return fitted
        self.has_made_pixels = True
        return with_pixels(fitted, bundle, self._options, self._scheduler)

    def _with_origins(
        self, columns: dict[str, Column], bundle: Bundle, records: NDArray[np.int64] | None
    ) -> dict[str, Column]:
        """Add the columns that say where each row came from: the decoder's own, and those of `provenance`."""
        if not (self._options.provenance or self.decoder._has_file_columns):
            return columns
        if records is None and not self.decoder._one_row_per_record:
            raise ValueError("provenance=True needs a decoder that gives one row for each payload")
        entries, numbers = bundle.entries()
        rows = slice(None) if records is None else records
        files = numbers[rows]
        of_files = self.decoder._file_columns([_as_text(entry.name) for entry in entries])
        columns = {name: take_rows(column, files) for name, column in of_files.items()} | columns
        if not self._options.provenance:
            return columns
        if clash := columns.keys() & {"_path", "_offset"}:
            raise ValueError(
                f"provenance=True adds the column {min(clash)!r}, which the records already have"
            )
        paths = Strings(_as_text(entry.path) for entry in entries)
        return {**columns, "_path": paths.take(files), "_offset": bundle.offsets()[rows]}


def _as_text(path: str) -> str:
    """A name that is not UTF-8 would not fit a column of strings."""
    return os.fsencode(path).decode(errors="backslashreplace")


def skip_of(bundle: Bundle, misfit: Misfit) -> Skip:
    """The report of a record that was rejected."""
    step, row = bundle.locate(misfit.row)
    path, offset, index = step.locate(row)
    payload = bundle.payloads[misfit.row]
    error = misfit.to_error(path, offset, index)
    return Skip(path, offset, offset + len(payload) + FRAME_OVERHEAD, error.reason, error, payload)


def without_misfits(bundle: Bundle, misfits: list[Misfit], *, quarantine: bool) -> Bundle:
    """The records that fit. In the progress, a step with a skip stands for each of the others."""
    progress: list[Step] = []
    waiting, first = misfits[::-1], 0
    for step in bundle.progress:
        count, start = len(step.rows), 0
        while waiting and (row := waiting[-1].row - first) < count:
            progress += [step.cut(start, row)] if start < row else []
            progress.append(step.rejected(row, skip_of(bundle, waiting.pop()), quarantine))
            start = row + 1
        if start < count or not count:
            progress.append(step.cut(start, count) if start else step)
        first += count
    return Bundle(bundle.buffers, np.delete(bundle.spans, rows_of(misfits), axis=0), progress)


def without_bad_rows(
    call: Callable[[NDArray[np.int64]], _T], count: int, error: Exception, what: str, options: Options
) -> tuple[_T | None, list[Misfit]]:
    """A user's function has raised `error` on `count` records. Give its result on the good ones, if there are
    any, and the records at fault.

    Usually there is one, which a binary search finds. If the rest fails too, all are found by halving. A
    failure that no single record causes is the function's own, and is raised. So is one that every record of
    a batch causes, except with dead letters, which keep the records and leave it to `max_error_rate`.
    """

    def failure_of(start: int, stop: int) -> Exception | None:
        try:
            call(np.arange(start, stop))
        except Exception as failure:
            return failure
        return None

    def misfit(row: int, failure: Exception) -> Misfit:
        if type(failure) is DecodeError:  # The function says itself that the record does not fit.
            return Misfit(row, failure.feature, failure.reason)
        return Misfit(row, None, f"{what} raised {failure!r}", DecodeError, cause=failure)

    start, stop = 0, count
    failure: Exception | None = error
    while stop - start > 1:
        middle = (start + stop) // 2
        failure = failure_of(start, middle)
        start, stop = (middle, stop) if failure is None else (start, middle)
    if failure is None:
        failure = failure_of(start, stop)
    if failure is not None and count > 1:
        with contextlib.suppress(Exception):
            return call(np.delete(np.arange(count), start)), [misfit(start, failure)]

    misfits: list[Misfit] = []
    suspects = [(0, count)]
    while suspects:
        start, stop = suspects.pop()
        failure = error if stop - start == count else failure_of(start, stop)
        if failure is not None and stop - start > 1:
            suspects += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        elif failure is not None:
            misfits.append(misfit(start, failure))
    if not misfits or (len(misfits) == count > 1 and options.on_error != "dead_letter"):
        raise error
    good = np.delete(np.arange(count), rows_of(misfits))
    return call(good) if len(good) else None, misfits
