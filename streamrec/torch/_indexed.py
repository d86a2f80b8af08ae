"""The map-style dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamrec import Batch
from streamrec._adapters._arguments import as_dataset
from streamrec._adapters._random_access import RandomAccess, one_row_each
from streamrec.decode._choose import DecoderLike
from streamrec.torch._collate import Sample
from streamrec.torch._tensors import to_tensors
from streamrec.torch._transport import for_loader


class IndexedDataset(torch.utils.data.Dataset[Any]):
    """Records by number, across files: `len(dataset)`, `dataset[i]`, and `dataset[indices]` for a batch.

    It suits samplers, `random_split` and `DataLoader(dataset, batch_size=N, shuffle=True)`, which decodes
    each batch in one call. A file without an index (see `streamrec index`) is scanned once, here. The source
    may be an `sr.Dataset` that is sliced or mapped.

    `transform` takes a `Batch` and returns columns with the same number of rows. `options` are `include`
    and `exclude`, and those of `RecordFile`.
    """

    def __init__(
        self,
        source: Any,
        features: DecoderLike = None,
        *,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._rows = RandomAccess(as_dataset(source, features, options), options)
        self._transform = transform

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(len(self))[index]
        elif not np.ndim(index):
            return Sample(self._read([index]), 0)
        return for_loader(to_tensors(self._read(index)))

    def __getitems__(self, indices: Iterable[int]) -> list[Sample]:
        batch = self._read(indices)
        return [Sample(batch, row) for row in range(batch.num_rows)]

    def _read(self, indices: Iterable[int]) -> Batch:
        batch = self._rows.read(self._rows.numbers(indices), _draw_seeds)
        if self._transform is None:
            return batch
        batch.seed = int(torch.randint(2**32, ()))
        return one_row_each(self._transform(batch), batch.num_rows)


def _draw_seeds(count: int) -> NDArray[np.uint64]:
    """They follow torch.manual_seed, and each worker's seed."""
    return torch.randint(2**62, (count,)).numpy().view(np.uint64)
