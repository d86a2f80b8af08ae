"""The few numbers that a dataset shares with its DataLoader workers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

MAX_WORKERS = 1024


@dataclass(slots=True)
class Counts:
    """What this rank's latest pass over a `Dataset` has read so far, summed over its workers."""

    batches: int = 0
    rows: int = 0
    skips: int = 0
    """Damaged ranges and misfit records left out under `on_error`."""
    wraps: int = 0
    """Times that a shard ran out before `steps_per_epoch`, and began again."""
    repeated_rows: int = 0
    """The rows among `rows` that were read after a wrap, or repeated to fill a step of Accelerate."""
    stopped: int = 0
    """Shards that had records left when `steps_per_epoch` was reached."""


_FIELDS = [field.name for field in dataclasses.fields(Counts)]


class Shared:
    """Unnamed shared memory: a row of facts about the passes, and a row of counts for each worker."""

    def __init__(self) -> None:
        table = torch.zeros((1 + MAX_WORKERS, len(_FIELDS)), dtype=torch.int64, device="cpu")
        self.__setstate__({"table": table})
        self._rows[0, 0] = -1

    def __getstate__(self) -> dict[str, Any]:
        return {"table": self._table}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A spawned worker gets the same memory. A plain copy gets its own, to share with its own workers.
        self._table = state["table"].share_memory_()
        self._rows = self._table.numpy()

    @property
    def epoch(self) -> int | None:
        """None until one is set."""
        epoch = int(self._rows[0, 0])
        return None if epoch < 0 else epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._rows[0, 0] = epoch

    @property
    def loader_workers(self) -> int:
        """How many workers made the latest pass. 0 is the dataset's own process."""
        return int(self._rows[0, 1])

    @loader_workers.setter
    def loader_workers(self, count: int) -> None:
        if count > MAX_WORKERS:
            raise ValueError(f"a DataLoader may have {MAX_WORKERS} workers at most, not {count}")
        self._rows[0, 1] = count

    @property
    def is_untracked(self) -> bool:
        """Whether the latest pass was made by workers that do not send their positions."""
        return bool(self._rows[0, 2])

    @is_untracked.setter
    def is_untracked(self, value: bool) -> None:
        self._rows[0, 2] = value

    @property
    def waiting_load(self) -> tuple[int, int]:
        """The process that loaded a state which no pass has taken yet, and the `Loaded.number`; or zeros."""
        return int(self._rows[0, 3]), int(self._rows[0, 4])

    @waiting_load.setter
    def waiting_load(self, value: tuple[int, int]) -> None:
        self._rows[0, 3:5] = value

    def publish(self, worker: int, counts: Counts) -> None:
        self._rows[1 + worker] = [getattr(counts, name) for name in _FIELDS]

    def total(self) -> Counts:
        return Counts(*self._rows[1 : 1 + max(self.loader_workers, 1)].sum(axis=0).tolist())
