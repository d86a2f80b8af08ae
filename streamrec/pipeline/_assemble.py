"""A worker's job: from the plans of batches to their columns."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import Error
from streamrec._options import Options
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Bytes, Column, Strings
from streamrec.decode._decoder import Decoder, Misfit
from streamrec.pipeline._plan import Plan
from streamrec.pipeline._seeds import batch_seed, derived_seed
from streamrec.pipeline._steps import Rows, Step


class Outcome(NamedTuple):
    """Steps, the batch of their rows if they have any, and the error that follows them if there is one."""

    steps: Sequence[Step]
    batch: Batch | None
    nbytes: int = 0
    records: int = 0
    record_bytes: int = 0
    error: Error | None = None


class Assembler:
    def __init__(self, decoder: Decoder, options: Options) -> None:
        self._decoder = decoder
        self._options = options
        self._seed = derived_seed(options, "batch", 0)

    def run(self, plans: list[Plan]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        waiting = plans[::-1]
        while waiting:
            plan = waiting.pop()
            try:
                outcomes.append(self._assemble(plan))
            except Misfit as misfit:
                good, rest = plan.split(misfit.row)
                outcomes += self.run([good])
                if outcomes[-1].error:
                    break
                if self._options.on_error == "raise" or not good.rows:
                    bad = next(step for step in rest.steps if isinstance(step, Rows))
                    outcomes.append(Outcome([], None, error=misfit.to_error(*bad.locate(0))))
                    break
                # It has passed screening, so it only clashes with the rows before it: it starts a new batch.
                waiting.append(rest)
        return outcomes

    def _assemble(self, plan: Plan) -> Outcome:
        if not plan.rows:
            return Outcome(plan.steps, None)
        options, decoder = self._options, self._decoder
        runs = [step for step in plan.steps if isinstance(step, Rows)]
        if options.provenance:
            columns, records = decoder._decode_rows(_payloads(runs))
            columns = _with_provenance(columns, runs, records)
        else:
            columns = decoder._decode(_payloads(runs))
        rows = plan.rows if decoder._one_row_per_record else len(next(iter(columns.values()), ()))
        seed = batch_seed(self._seed, plan.start)
        batch = Batch(columns, rows, seed=seed)
        if options.transform:
            returned = options.transform(batch)
            if not isinstance(returned, Mapping):
                raise TypeError(
                    f"a transform returns a mapping of names to columns, not {type(returned).__name__}"
                )
            batch = Batch(returned, seed=seed)
        marks = [step.spent() if isinstance(step, Rows) else step for step in plan.steps]
        return Outcome(marks, batch, batch.nbytes, plan.rows, sum(mark.nbytes for mark in marks))


def _payloads(runs: list[Rows]) -> Bytes:
    if len(runs) == 1:
        return Bytes._view(*runs[0].compact())
    parts = [run.compact() for run in runs]
    spans = np.concatenate([its_spans for _, its_spans in parts])
    buffers: list[Any] = []
    start = 0
    for its_buffers, its_spans in parts:
        stop = start + len(its_spans)
        spans[start:stop, 0] += len(buffers)
        buffers += its_buffers
        start = stop
    return Bytes._view(tuple(buffers), spans)


def _with_provenance(
    columns: dict[str, Column], runs: list[Rows], records: NDArray[np.int64] | None
) -> dict[str, Column]:
    if records is None:
        raise ValueError("provenance=True needs a decoder that gives one row for each payload")
    if clash := columns.keys() & {"_path", "_offset"}:
        raise ValueError(f"provenance=True adds the column {min(clash)!r}, which the records already have")
    paths: list[str] = []
    numbers = []
    for run in runs:
        its_paths, which = run.paths()
        numbers.append(which + len(paths))
        paths += its_paths
    # A name that is not UTF-8 would not fit a column of strings.
    names = Strings(os.fsencode(path).decode(errors="backslashreplace") for path in paths)
    offsets = np.concatenate([run.offsets() for run in runs])
    return {**columns, "_path": names.take(np.concatenate(numbers)[records]), "_offset": offsets[records]}
