"""The map-style dataset."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from streamrec._adapters import list_files
from streamrec.decode._batch import Batch
from streamrec.decode._bytes import row_numbers
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.decode._columns import Bytes, Column, has_images
from streamrec.decode._decoder import Misfit
from streamrec.decode._pixels import Origins, decode_images, with_origins
from streamrec.records._record_file import RecordFile
from streamrec.storage._apart import apart
from streamrec.torch._collate import Sample
from streamrec.torch._tensors import to_tensors
from streamrec.torch._transport import for_loader


class IndexedDataset(torch.utils.data.Dataset[Any]):
    """Records by number, across files: `len(dataset)`, `dataset[i]`, and `dataset[indices]` for a batch.

    It suits samplers, `random_split` and `DataLoader(dataset, batch_size=N, shuffle=True)`, which decodes
    each batch in one call. A file without an index (see `streamrec index`) is scanned once, here.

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
        self._decoder = make_decoder(features)
        self._transform = transform
        entries = list_files(source, options)
        if options.get("index") is not None and len(entries) > 1:
            raise ValueError(f"index= describes one file, and the source has {len(entries)}")

        def indexed(location: str | None) -> tuple[int, RecordFile]:
            # A copy holds the index but no handle, so any number of files, forks and threads can share it.
            with RecordFile(str(location), **options) as file:
                return len(file), copy.copy(file)

        files = apart(source, lambda: [indexed(entry.location) for entry in entries])
        self._files = [file for _, file in files]
        self._starts = np.cumsum([0, *(length for length, _ in files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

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
        numbers = row_numbers([operator.index(index) for index in indices], len(self))
        homes = np.searchsorted(self._starts, numbers, side="right") - 1
        numbers = numbers - self._starts[homes]
        payloads = np.empty(len(numbers), object)
        for home in np.unique(homes):
            rows = np.flatnonzero(homes == home)
            with copy.copy(self._files[home]) as file:
                payloads[rows] = np.fromiter(file.take(numbers[rows].tolist()), object, len(rows))
        try:
            batch = Batch(_with_pixels(self._decoder._decode(Bytes(payloads))))
        except Misfit as misfit:
            file, number = self._files[homes[misfit.row]], int(numbers[misfit.row])
            raise misfit.to_error(file.path, file._frame(number)[0], number) from None
        if self._transform is not None:
            batch.seed = int(torch.randint(2**32, ()))  # Follows torch.manual_seed, and each worker's seed.
            batch = Batch(self._transform(batch))
        if len(batch) and batch.num_rows != len(numbers):
            raise ValueError(
                f"random access needs one row a record, but {len(numbers)} records gave {batch.num_rows} rows"
            )
        batch.num_rows = len(numbers)
        return batch


def _with_pixels(columns: dict[str, Column]) -> dict[str, Column]:
    if not has_images(columns):
        return columns
    rows = len(next(iter(columns.values())))
    seeds = torch.randint(2**62, (rows,)).numpy().view(np.uint64)  # As for the batch's seed.
    columns, broken = decode_images(with_origins(columns, Origins(seeds)))
    if broken:
        raise broken[0].misfit
    return columns
