"""The streaming dataset."""

from __future__ import annotations

import dataclasses
import multiprocessing
import operator
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Never

import torch.distributed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import streamrec
from streamrec import Batch, CursorError, Skip
from streamrec._adapters._arguments import as_dataset, checked_options, reopenable
from streamrec._options import TABLE, OnError, takes_options
from streamrec._threads import usable_cores
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.torch._accelerate import Division, calling_division
from streamrec.torch._counts import Counts, Shared
from streamrec.torch._epoch import Reading
from streamrec.torch._loaded import Loaded
from streamrec.torch._ranks import Agreement, group_exists
from streamrec.torch._state import EVERYTHING, Position, positions_in, resumed, share, state_of
from streamrec.torch._tensors import to_tensors
from streamrec.torch._track import Received, TrackedLoader
from streamrec.torch._transport import TensorBatch

_REFUSED = {
    "shard": "the dataset shards itself; rank= and world_size= override the process group",
    "resume": "use load_state_dict()",
    "stats": "use the dataset's `counts`",
}


class Dataset(IterableDataset[dict[str, Any]]):
    """Batches of tensors from TFRecord files. Use it as `DataLoader(dataset, batch_size=None)`.

    The source is files or an `sr.Dataset`. `features` and the other keywords are those of `read_batches`.
    Each rank, and each of its DataLoader workers, reads its own shard. `rank` and `world_size` default to
    those of the default process group.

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
        repeat: bool | int = False,
        **refused: Never,
    ) -> None:
        """Check the options and list the files.

        Args:
            epoch: The epoch of the first pass, as `set_epoch` gives it.
            workers: The threads of each process. By default, DataLoader workers share the usable cores.
        """
        given = {name: value for name, value in locals().items() if name in TABLE and name != "epoch"}
        options = checked_options(given | refused, _REFUSED)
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
        self._reading = _reading_of(source, features, options)
        self._agreement: Agreement | None = None
        if world_size != 1 and isinstance(self._reading.source, streamrec.Dataset):
            self._agreement = Agreement(self._reading.source)
            self._agreement.check()
        self._parents_rank = 0, 1
        self._parents_division: Division | None = None
        self._is_prepared = False  # The latest pass was for a loader of Accelerate's.
        self._shared = Shared()
        self._position: Position | None = None  # Of this process's own latest pass.
        self._received: Received | None = None  # Of the workers of the latest pass, if it is tracked.
        self._is_tracked = False  # True in the copies that such workers get.
        self._loaded: Loaded | None = None
        self._loaded_epoch = 0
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
        return self._loaded_epoch if epoch is None else epoch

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

    def track(self, loader: DataLoader[Any]) -> TrackedLoader:
        """Wrap a DataLoader of this dataset, so that `state_dict()` works though the loader has workers."""
        return TrackedLoader(self, loader)

    def state_dict(self) -> dict[str, Any]:
        """This rank's position, after the last batch that the loop has received."""
        if self._loaded and self._loaded.is_waiting():
            return state_of(position.to_plain() for position in self._loaded.positions)
        if get_worker_info() is None and self._shared.is_untracked:
            raise RuntimeError(
                "the DataLoader's workers hold the position: loop over dataset.track(loader), and not over"
                " the loader itself"
            )
        if self._is_prepared and not self._division():
            raise RuntimeError(
                "Accelerate reads ahead of the loop, so only its loader knows the position: give it"
                " use_stateful_dataloader=True, and use the loader's state_dict() and load_state_dict()"
            )
        if self._received and get_worker_info() is None:
            return self._received.to_state()
        number, workers = _worker()
        return state_of([(self._position or self._starts(workers)[number]).to_plain()])

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from `state`. If it cannot, that pass raises `CursorError`.

        From a list with the state of every rank, any number of ranks and workers can go on.
        """
        self._loaded = Loaded(positions_in(state))
        self._loaded_epoch = self._loaded.positions[0].epoch
        if get_worker_info() is None:
            self._shared.waiting_load = os.getpid(), self._loaded.number

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator: StatefulDataLoader takes the state before it asks for the first batch.
        in_worker, (number, workers) = get_worker_info() is not None, _worker()
        self._shared.loader_workers = workers if in_worker else 0
        self._shared.is_untracked = in_worker and not self._is_tracked
        self._received = None
        if self._agreement:
            self._agreement.check()
        starts = self._starts(workers)
        if self._selected != EVERYTHING and not self._reading.selection and starts[0].shard[1] > 1:
            raise ValueError("with follow= or offset=, skip= and limit= need a single reader")
        try:
            self._position = position = self._resumed(starts, number)
        except CursorError as error:  # Raised here, it would end a persistent worker without its message.
            return _raising(error)
        self._shared.publish(number, position.counts)
        division = self._division()
        self._is_prepared = division is not None
        return self._batches(position, starts[number], division)

    def _resumed(self, starts: list[Position], number: int) -> Position:
        """Where the worker of that number begins this pass. A loaded state serves one pass."""
        loaded, parent = self._loaded, multiprocessing.parent_process()
        process, load = self._shared.waiting_load
        if get_worker_info() and parent and parent.pid == process and load != (loaded and loaded.number):
            raise CursorError(
                "the state was loaded after the persistent workers had started, so it cannot reach them:"
                " make a new DataLoader, or loop over dataset.track(loader)"
            )
        if not (loaded and loaded.take(number, len(starts))):
            return starts[number]
        if load == loaded.number:
            self._shared.waiting_load = 0, 0
        saved, start = loaded.positions, starts[number]
        if loaded.is_in_worker and len(saved) == 1:  # A StatefulDataLoader gives each worker its own.
            if saved[0].epoch == start.epoch:
                start = next((each for each in starts if each.work == saved[0].work), start)
            return resumed(saved, [start])[0]
        return resumed(saved, starts)[number]

    @contextmanager
    def _starting_tracked(self, workers: int) -> Iterator[Received]:
        """The workers of a tracked loader begin their pass within this block."""
        positions = starts = self._starts(workers)
        if self._loaded and self._loaded.is_waiting():
            positions = resumed(self._loaded.positions, starts)
        self._received, self._is_tracked = None, True
        try:
            received = Received(positions if positions[0].epoch == starts[0].epoch else starts)
            yield received
        finally:
            self._is_tracked = False
        self._received, self._loaded = received, None
        self._shared.is_untracked, self._is_prepared = False, False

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

    def _starts(self, workers: int) -> list[Position]:
        """Where each of this rank's readers begins a fresh pass."""
        rank, ranks = self._rank()
        steps, division = self._steps_per_epoch, self._division()
        if division and (self._given_rank is None or ranks == division.processes):
            rank, ranks = 0, 1
        shares: list[int | None]
        if division and division.dispatches:
            # Each worker would end in a short batch, and Accelerate drops rows of all but the last of those.
            shares = [steps, *[0] * (workers - 1)]
        else:
            shares = [steps and share(steps, number, workers) for number in range(workers)]
        busy = workers - shares.count(0)  # A worker with no step must not hold a shard.
        return [
            Position(self.epoch, (rank * busy + number % busy, ranks * busy), ranks, own, self._selected)
            for number, own in enumerate(shares)
        ]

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


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _worker() -> tuple[int, int]:
    """This reader's number, and how many its rank has."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def _reading_of(source: Any, features: DecoderLike, options: dict[str, Any]) -> Reading:
    """List the files, and find the records that `skip` and `limit` choose."""
    if options["follow"] and not isinstance(source, streamrec.Dataset):
        return Reading(reopenable(source), make_decoder(features), options)
    data, skip, limit = as_dataset(source, features, options), options["skip"], options["limit"]
    if options["offset"]:  # A dataset is whole records, so this is a read of the listed file.
        return Reading(data._entries, data._decoder, options)
    if (skip, limit) == EVERYTHING:
        return Reading(data, None, options)
    if data._methods:
        raise TypeError(
            "skip= and limit= cannot go with a dataset that has stages: choose records with its slice(), or"
            " end the epoch with steps_per_epoch="
        )
    return Reading(
        data, None, options, data.slice(skip, None if limit is None else min(skip + limit, 2**63 - 1))
    )
