"""A state that has been loaded into a dataset, and waits for the next pass."""

from __future__ import annotations

import secrets
from typing import Any

import torch
from torch.utils.data import get_worker_info

from streamrec.torch._counts import MAX_WORKERS
from streamrec.torch._state import Position


class Loaded:
    """The workers of every later pass get a copy of it too, so shared memory says who has used it."""

    def __init__(self, positions: list[Position]) -> None:
        self.positions = positions
        self.number = secrets.randbits(62) + 1  # Tells it from any other load.
        self.is_in_worker = get_worker_info() is not None
        is_taken: Any = torch.zeros(MAX_WORKERS, dtype=torch.bool, device="cpu")
        self._is_taken = is_taken.share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._is_taken.share_memory_()  # A plain copy gets its own, to share with its own workers.

    def is_waiting(self) -> bool:
        return not self._is_taken.any()

    def take(self, worker: int, workers: int) -> bool:
        """Whether this is the first pass in which that worker asks."""
        is_first = not self._is_taken[worker]
        self._is_taken[worker] = True
        self._is_taken[workers:] = True  # For a later loader that has more workers.
        return is_first
