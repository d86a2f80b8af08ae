"""What a DataLoader's default collation does with the items of our datasets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

# The documentation of `default_collate` offers this map for new types. It has no other import path.
from torch.utils.data._utils.collate import default_collate_fn_map

from streamrec import Arrays, Batch, Bytes, Masked, Ragged
from streamrec.decode._columns import concat_columns, take_rows
from streamrec.torch._tensors import array_to_torch, column_to_tensors, to_tensors
from streamrec.torch._transport import TensorBatch, for_loader


class Sample(Mapping[str, Any]):
    """One row of a batch. A DataLoader's default collation gives the batch back without taking it apart."""

    def __init__(self, batch: Batch, row: int) -> None:
        self._batch = batch
        self._row = row

    def __getitem__(self, name: str) -> Any:
        value = self._batch[name][self._row]
        if isinstance(value, np.ndarray | np.generic):
            return array_to_torch(np.asarray(value))
        return column_to_tensors(value) if isinstance(value, Bytes | Ragged | Masked | Arrays) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch)

    def __len__(self) -> int:
        return len(self._batch)

    def __repr__(self) -> str:
        return repr(dict(self))


def _collate_samples(samples: Sequence[Sample], *, collate_fn_map: Any = None) -> dict[str, Any]:
    batch, rows = samples[0]._batch, [sample._row for sample in samples]
    if any(sample._batch is not batch for sample in samples):
        return for_loader(to_tensors(join_batches([sample._batch.take([sample._row]) for sample in samples])))
    return for_loader(to_tensors(batch if rows == list(range(batch.num_rows)) else batch.take(rows)))


def join_batches(parts: list[Batch], seed: int | None = None) -> Batch:
    """One batch of the rows of all `parts`."""
    names = dict.fromkeys(name for part in parts for name in part)
    columns = {name: _joined(parts, name) for name in names}
    return Batch(columns, sum(part.num_rows for part in parts), seed=seed)


def _joined(parts: list[Batch], name: str) -> Any:
    """Without specs, records have no column for a feature that they lack. Those are empty rows."""
    found = [part[name] for part in parts if name in part]
    if len(found) == len(parts):
        return concat_columns(found)
    if not isinstance(found[0], Ragged):
        raise ValueError(f"cannot join the rows into a batch: only some have the column {name!r}")
    nothing = take_rows(found[0].values, slice(0))
    return concat_columns(
        [part[name] if name in part else Ragged(nothing, [0] * (part.num_rows + 1)) for part in parts]
    )


def _collate_batches(batches: Sequence[TensorBatch], *, collate_fn_map: Any = None) -> dict[str, Any]:
    """A DataLoader batches by one unless told otherwise, which must not add a dimension."""
    if len(batches) > 1:
        raise ValueError(
            "the dataset makes whole batches, so the DataLoader cannot batch them again: give batch_size to"
            " the dataset, and use DataLoader(dataset, batch_size=None)"
        )
    return for_loader(batches[0])


default_collate_fn_map[Sample] = _collate_samples
default_collate_fn_map[TensorBatch] = _collate_batches
