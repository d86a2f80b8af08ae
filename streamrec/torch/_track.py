"""Keeps the positions of a DataLoader's workers in the process of the training loop.

Workers read ahead, so their own positions are past what the loop has received. Each therefore sends its
position along with each batch, and that position counts once the loop gets the batch.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, get_worker_info

from streamrec.torch._state import Position, state_of

if TYPE_CHECKING:
    from streamrec.torch._dataset import Dataset


class Received:
    """The position of each worker, after the last of its batches that the loop has received."""

    def __init__(self, positions: list[Position]) -> None:
        self._readers = [json.dumps(position.to_plain()) for position in positions]
        self._next_worker = 0
        self._has_ended = False

    def unwrapped(self, items: Iterator[tuple[Any, int, str]]) -> Iterator[Any]:
        for batch, worker, position in items:
            self._readers[worker], self._next_worker = position, worker + 1
            yield batch
        self._has_ended = True

    def to_state(self) -> dict[str, Any]:
        in_turn = self._readers[self._next_worker :] + self._readers[: self._next_worker]
        return state_of(json.loads(reader) | {"has_ended": self._has_ended} for reader in in_turn)


class _WithPosition:
    """A `collate_fn` that adds the worker's number and position. As text, it passes `pin_memory` at once."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, item: Any) -> tuple[Any, int, str]:
        worker: Any = get_worker_info()
        return self._collate(item), worker.id, json.dumps(worker.dataset._position.to_plain())


class TrackedLoader:
    """What `Dataset.track` returns. It gives the batches of a DataLoader, in any number of passes."""

    def __init__(self, dataset: Dataset, loader: DataLoader[Any]) -> None:
        if not isinstance(loader, DataLoader) or loader.dataset is not dataset:
            raise TypeError("track() takes a DataLoader that was made directly of this dataset")
        if hasattr(loader, "state_dict"):
            raise TypeError(f"a {type(loader).__name__} keeps the position itself: use its state_dict()")
        self._dataset = dataset
        self._loader = loader
        if loader.num_workers:
            self._loader = copy.copy(loader)
            self._loader.collate_fn = _WithPosition(loader.collate_fn)
            self._loader._iterator = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        if not loader.num_workers:
            return iter(loader)
        if self._dataset._loaded:  # Persistent workers could not be given the state, so new ones take over.
            loader._iterator = None
        with self._dataset._starting_tracked(loader.num_workers) as received:
            return received.unwrapped(iter(loader))
