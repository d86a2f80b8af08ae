"""The streaming dataset."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Never

import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from streamrec import Batch, Skip
from streamrec._adapters import checked_options, list_files, reopenable
from streamrec._errors import CursorError
from streamrec._options import TABLE, OnError, takes_options
from streamrec._threads import usable_cores
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.storage._apart import apart
from streamrec.torch._accelerate import Division, calling_division
from streamrec.torch._counts import Counts, Shared
from streamrec.torch._epoch import Position, Reading
from streamrec.torch._ranks import Agreement, group_exists
from streamrec.torch._selection import Selection
from streamrec.torch._tensors import to_tensors
from streamrec.torch._transport import TensorBatch

_REFUSED = {
    "shard": "the dataset shards itself; rank= and world_size= override the process group",
    "resume": "use load_state_dict()",
    "stats": "use the dataset's `counts`",
}
_EVERYTHING = (0, None)
_USE_STATEFUL_LOADER = "use torchdata's StatefulDataLoader, and its state_dict() and load_state_dict()"


class Dataset(IterableDataset[dict[str, Any]]):
    """Batches of tensors from TFRecord files. Use it as `DataLoader(dataset, batch_size=None)`.

    `features` and the other keywords are those of `read_batches`. Each rank, and each of its DataLoader
    workers, reads its own shard. `rank` and `world_size` default to those of the default process group.

    The files are listed once, here. `skip` and `limit` count records in file order, before any sharding or
    shuffling, so `limit=n` and `skip=n` split the data in two.

    With `steps_per_epoch`, every rank gets exactly that many batches: a shard that is too short begins
    again, and one that is too long stops. `counts` tells how often each happened.
    """

    @takes_options
    def __init__(
        self,
        source: Any,
        features: DecoderLike = None,
        batch_size: int = 1024,
        *,
        steps_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        epoch: int | None = None,
        compression: str | None = "auto",
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        allow_missing_shards: bool = False,
        offset: int = 0,
        skip: int = 0,
        limit: int | None = None,
        ordered: bool = True,
        follow: bool = False,
        poll_interval: float = 0.25,
        tail_timeout: float = 60.0,
        verify: bool = True,
        on_error: OnError = "raise",
        max_errors: int | None = None,
        on_skip: Callable[[Skip], object] | None = None,
        max_record_size: int = 1 << 30,
        max_bytes: int | None = None,
        workers: int | None = None,
        memory_limit: int = 256 << 20,
        buffer_size: int | None = None,
        max_open_files: int = 16,
        io_timeout: float | None = 60.0,
        io_retries: int | None = 8,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = 10 << 30,
        drop_remainder: bool = False,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        provenance: bool = False,
        max_latency: float = 0.25,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_bytes: int = 64 << 20,
        **refused: Never,
    ) -> None:
        """Check the options and list the files.

        Args:
            epoch: The epoch of the first pass, as `set_epoch` gives it.
            workers: The threads of each process. By default, DataLoader workers share the usable cores.
        """
        given = {name: value for name, value in locals().items() if name in TABLE and name != "epoch"}
        options = checked_options(given | refused, _REFUSED)
        decoder = make_decoder(features)
        if steps_per_epoch is not None and operator.index(steps_per_epoch) < 1:
            raise ValueError(f"steps_per_epoch must be at least 1, not {steps_per_epoch}")
        self._steps_per_epoch = None if steps_per_epoch is None else int(steps_per_epoch)
        self._given_rank: tuple[int, int] | None = None
        if rank is not None or world_size is not None:
            if (
                rank is None
                or world_size is None
                or not 0 <= operator.index(rank) < operator.index(world_size)
            ):
                raise ValueError(f"need 0 <= rank < world_size, not rank={rank} and world_size={world_size}")
            self._given_rank = int(rank), int(world_size)
        self._selected: tuple[int, int | None] = options.get("skip", 0), options.get("limit")
        self._agreement: Agreement | None = None
        if options.get("follow"):
            self._reading = Reading(reopenable(source), decoder, options, None)
        else:
            described = repr((source, options.get("include"), options.get("exclude")))
            entries = list_files(source, options)
            if world_size != 1:
                self._agreement = Agreement(described, entries)
                self._agreement.check()
            selection = None
            if self._selected != _EVERYTHING:
                selection = apart(source, lambda: Selection(entries, options))
            self._reading = Reading(entries, decoder, options, selection)
        self._parents_rank = 0, 1
        self._parents_division: Division | None = None
        self._is_prepared = False  # The latest pass was for a loader of Accelerate's.
        self._shared = Shared()
        self._position: Position | None = None
        self._loaded_in: int | None = None  # The process whose next pass goes on from `_position`.
        if epoch is not None:
            self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, which picks its shuffled order. It reaches persistent workers."""
        if not 0 <= operator.index(epoch) < 2**63:
            raise ValueError(f"epoch must be 0 or more, and below 2**63, not {epoch}")
        self._shared.epoch = int(epoch)
        calling_division()  # Accelerate calls this before each pass, which is when its loader is set right.

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        epoch = self._shared.epoch
        return epoch if epoch is not None else self._position.epoch if self._position else 0

    @property
    def counts(self) -> Counts:
        """What the latest pass has read on this rank. Workers may be a few batches ahead of the loop."""
        return self._shared.total()

    def __len__(self) -> int:
        if self._steps_per_epoch is None:
            raise TypeError("a streaming dataset has a length only with steps_per_epoch=")
        division = self._division()
        return self._steps_per_epoch * (division.items if division else 1)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that this process handed over."""
        if self._loaded_in is None and self._shared.loader_workers and get_worker_info() is None:
            raise RuntimeError(f"the DataLoader's workers hold the position: {_USE_STATEFUL_LOADER}")
        if self._loaded_in is None and self._is_prepared and not self._division():
            raise RuntimeError(
                "Accelerate reads ahead of the loop, so only its loader knows the position: give it"
                " use_stateful_dataloader=True, and use the loader's state_dict() and load_state_dict()"
            )
        return (self._position or self._start()).to_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. If it cannot, that pass raises `CursorError`."""
        self._position = Position.from_state(state)
        self._loaded_in = os.getpid()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator: StatefulDataLoader takes the state before it asks for the first batch.
        worker = get_worker_info()
        self._shared.loader_workers = worker.num_workers if worker else 0
        if self._agreement:
            self._agreement.check()
        start = self._start()
        if self._reading.options.get("follow") and self._selected != _EVERYTHING and start.shard[1] > 1:
            raise ValueError("followed files have no fixed order, so skip= and limit= need a single reader")
        loaded_in, self._loaded_in = self._loaded_in, None
        if loaded_in is None or self._position is None:
            self._position = start
        elif loaded_in != os.getpid():
            raise CursorError(
                f"a state loaded into the dataset cannot resume workers: {_USE_STATEFUL_LOADER}"
            )
        elif (self._position.shard, self._position.steps) != (start.shard, start.steps):
            raise CursorError(
                f"the state is of {_describe(self._position)}, but this is {_describe(start)}: resume with"
                " the same rank, world size, num_workers and steps_per_epoch"
            )
        elif self._position.selected not in (None, start.selected):
            raise CursorError(
                f"the state's skip and limit are {self._position.selected}, but these are {start.selected}"
            )
        self._shared.publish(worker.id if worker else 0, self._position.counts)
        division = self._division()
        self._is_prepared = division is not None
        return self._batches(self._position, start, division)

    def _batches(
        self, position: Position, start: Position, division: Division | None
    ) -> Generator[dict[str, Any], None, None]:
        worker = get_worker_info()
        options, number = self._reading.options.copy(), worker.id if worker else 0
        if worker and not options.get("workers") and not (division and division.dispatches):
            options["workers"] = max(usable_cores() // worker.num_workers, 1)
        if division:  # Processes that read for themselves must all see the same order.
            options |= {"batch_size": options["batch_size"] * division.items, "ordered": True}
        reading = dataclasses.replace(self._reading, options=options)
        if position.epoch != start.epoch:
            # A state from the very end of one epoch may start the next.
            with closing(reading.batches(position)) as rest:
                if next(rest, None) is not None:
                    raise CursorError(
                        f"the state is from the middle of epoch {position.epoch}, but the epoch is set to"
                        f" {start.epoch}: call set_epoch({position.epoch})"
                    )
            position = self._position = start
        with closing(reading.batches(position)) as batches:
            if division is None:
                for batch in batches:
                    self._shared.publish(number, position.counts)
                    yield TensorBatch(to_tensors(batch))
            else:
                before = position.copy()
                for *others, last in division.cut(batches, position):
                    self._shared.publish(number, position.counts)
                    # Accelerate reads a step ahead, and saves the state before that step's last item.
                    self._position = before
                    yield from (TensorBatch(to_tensors(item)) for item in others)
                    self._position, before = position, position.copy()
                    yield TensorBatch(to_tensors(last))
        self._shared.publish(number, position.counts)

    def _start(self) -> Position:
        rank, ranks = self._rank()
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        steps, division = self._steps_per_epoch, self._division()
        if division and (self._given_rank is None or ranks == division.processes):
            rank, ranks = 0, 1
        if division and division.dispatches:
            # Each worker would end in a short batch, and Accelerate drops rows of all but the last of those.
            steps, workers = steps if number == 0 else 0, 1
        elif steps is not None:
            share = steps // workers + (number < steps % workers)
            steps, workers = share, min(workers, steps)  # A worker with no step must not hold a shard.
        shard = rank * workers + number % workers, ranks * workers
        return Position(self.epoch, shard, steps, self._selected)

    def _division(self) -> Division | None:
        return calling_division() or self._parents_division

    def _rank(self) -> tuple[int, int]:
        if self._given_rank is not None:
            return self._given_rank
        if group_exists():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._parents_rank

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask, and no loader in its call stack.
        if self._agreement:
            self._agreement.compare()
        return {**vars(self), "_parents_rank": self._rank(), "_parents_division": self._division()}


def _describe(position: Position) -> str:
    steps = "" if position.steps is None else f" with {position.steps} steps"
    return f"shard {position.shard[0]} of {position.shard[1]}{steps}"
