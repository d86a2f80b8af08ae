"""The map-style dataset."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from streamrec._adapters import list_files
from streamrec.decode._batch import Batch
from streamrec.decode._bytes import row_numbers
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.decode._columns import Arrays, Bytes, Masked, Ragged, concat_columns, take_rows
from streamrec.decode._decoder import Misfit
from streamrec.records._record_file import RecordFile
from streamrec.torch._tensors import array_to_torch, column_to_tensors
from streamrec.torch._transport import for_loader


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


def _collate(samples: Sequence[Sample], *, collate_fn_map: Any = None) -> dict[str, Any]:
    batch, rows = samples[0]._batch, [sample._row for sample in samples]
    if any(sample._batch is not batch for sample in samples):
        parts = [sample._batch.take([sample._row]) for sample in samples]
        names = dict.fromkeys(name for part in parts for name in part)
        return for_loader({name: _joined(parts, name) for name in names})
    return for_loader(batch if rows == list(range(batch.num_rows)) else batch.take(rows))


def _joined(rows: list[Batch], name: str) -> Any:
    """Without specs, a record has no column for a feature that it lacks. That is an empty row."""
    found = [row[name] for row in rows if name in row]
    if len(found) == len(rows):
        return concat_columns(found)
    if not isinstance(found[0], Ragged):
        raise ValueError(f"cannot collate the samples: only some have the column {name!r}")
    empty = Ragged(take_rows(found[0].values, slice(0)), [0, 0])
    return concat_columns([row.get(name, empty) for row in rows])


default_collate_fn_map[Sample] = _collate  # PyTorch's documented way to extend default_collate.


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
        # Copies hold the index but no handle, so any number of files, forks and threads can share them.
        self._files: list[RecordFile] = []
        lengths = [0]
        for entry in entries:
            with RecordFile(str(entry.location), **options) as file:
                lengths.append(len(file))
                self._files.append(copy.copy(file))
        self._starts = np.cumsum(lengths)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return for_loader(self._read(range(len(self))[index]))
        return for_loader(self._read(index)) if np.ndim(index) else Sample(self._read([index]), 0)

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
            batch = Batch(self._decoder.decode(Bytes(payloads)))
        except Misfit as misfit:
            file, number = self._files[homes[misfit.row]], int(numbers[misfit.row])
            raise misfit.to_error(file.path, file._frame(number)[0], number) from None
        if self._transform is not None:
            batch.seed = int(torch.randint(2**62, ()))  # Follows torch.manual_seed, and each worker's seed.
            batch = Batch(self._transform(batch))
        if len(batch) and batch.num_rows != len(numbers):
            raise ValueError(
                f"random access needs one row a record, but {len(numbers)} records gave {batch.num_rows} rows"
            )
        batch.num_rows = len(numbers)
        return batch
