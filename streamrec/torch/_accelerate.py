"""Gives batches in the form in which Hugging Face Accelerate divides them among its processes.

A loader that went through `accelerator.prepare()` takes one item for each process at every step. By default
the first process reads them all, joins them and sends out equal slices. With `dispatch_batches=False`, every
process reads them all and keeps its own. Either way the dataset must not shard by rank as well.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streamrec import Arrays, Batch, Bytes, Masked, Ragged
from streamrec.torch._state import Position

_REMEDY = "Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))"


class Division(NamedTuple):
    """How a prepared loader divides what it reads."""

    processes: int
    items: int  # What it takes from the dataset at each step.
    dispatches: bool

    def cut(self, batches: Iterator[Batch], position: Position) -> Iterator[list[Batch]]:
        """The items of each step, from batches that hold a whole step each."""
        return self._dispatched(batches, position) if self.dispatches else self._kept(batches, position)

    def _dispatched(self, batches: Iterator[Batch], position: Position) -> Iterator[list[Batch]]:
        # Accelerate pads the last step if its rows do not divide evenly, but drops rows from any other.
        rows = 0
        for batch in batches:
            if rows % self.processes:
                raise ValueError(
                    f"Accelerate would drop rows to divide a step of {rows} among {self.processes} processes."
                    f" With a transform that changes the number of rows, use {_REMEDY}"
                )
            for name, column in batch.items():
                if not self._survives_dispatch(column):
                    raise TypeError(
                        f"Accelerate dispatches only tensors with one entry for each row, and the column"
                        f" {name!r} is not one. Make it one in a transform, or use {_REMEDY}"
                    )
            if position.steps is not None:  # A shard that begins again has a short batch in mid-epoch.
                batch = _repeated(batch, batch.num_rows + -batch.num_rows % self.processes, position)
            rows = batch.num_rows
            yield _split(batch, self.items)

    def _survives_dispatch(self, column: Any) -> bool:
        leaf = column
        while isinstance(leaf, Ragged | Masked):
            leaf = leaf.values
        if isinstance(leaf, Bytes):  # It arrives as a list, which can be passed on but not sent.
            return self.processes == 1
        return not isinstance(column.values if isinstance(column, Masked) else column, Ragged | Arrays)

    def _kept(self, batches: Iterator[Batch], position: Position) -> Iterator[list[Batch]]:
        # A step with fewer rows than processes takes the missing ones from the step before it.
        count, held = self.items, None
        for batch in batches:
            missing = count - batch.num_rows
            if held is not None and missing > 0 and held.num_rows >= count + missing:
                yield _split(held.take(slice(-missing)), count)
                yield _split(held.take(slice(-missing, None)), missing) + _split(batch, batch.num_rows)
                held = None
                continue
            if held is not None:
                yield _split(held, count)
            held = _repeated(batch, count, position)
        if held is not None:
            yield _split(held, count)


def _split(batch: Batch, count: int) -> list[Batch]:
    rows = batch.num_rows
    return [batch.take(slice(rows * part // count, rows * (part + 1) // count)) for part in range(count)]


def _repeated(batch: Batch, rows: int, position: Position) -> Batch:
    """The batch, with its first rows repeated if it has fewer than `rows`."""
    if batch.num_rows >= rows:
        return batch
    position.counts.rows += rows - batch.num_rows
    position.counts.repeated_rows += rows - batch.num_rows
    return batch.take(np.arange(rows) % batch.num_rows)


def calling_division() -> Division | None:
    """That of the prepared loader which is calling the dataset, if one is.

    Accelerate tells a dataset nothing, and one job may have both prepared and plain loaders, so only the call
    stack shows which this is. A forked worker has its parent's stack.
    """
    module = sys.modules.get("accelerate.data_loader")
    if module is None:
        return None
    division, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not vars(module):
            continue
        caller: Any = frame.f_locals.get("self")
        if type(caller) is module.DataLoaderShard:
            caller = caller.dataset
        if type(caller) is module.IterableDatasetShard:
            caller.batch_size = caller.batch_size or 1  # It fails on None, which means one item at a time.
            division = Division(caller.num_processes, caller.num_processes, dispatches=False)
        elif type(caller) is module.DataLoaderDispatcher:
            # A stateful loader starts reading in its constructor, before it has stored its arguments.
            splits = vars(caller).get("split_batches", frame.f_locals.get("split_batches"))
            processes = module.PartialState().num_processes
            division = Division(processes, 1 if splits else processes, dispatches=True)
    return division
