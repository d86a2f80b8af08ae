"""The rows of a dataset by their number."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import DataLossError
from streamrec.decode._batch import Batch
from streamrec.decode._bytes import row_numbers
from streamrec.decode._columns import Bytes, has_images
from streamrec.decode._decoder import Misfit
from streamrec.decode._pixels import Origins, decode_images, with_origins
from streamrec.pipeline._dataset import Dataset
from streamrec.plan._parts import Part
from streamrec.plan._seeds import batch_seed
from streamrec.records._record_file import RecordFile
from streamrec.stages._map import Map
from streamrec.stages._records import Records
from streamrec.storage._apart import apart


class RandomAccess:
    """Reads and decodes any records of a dataset that has no stages but `map`. Threads may share it.

    `options` are those of `RecordFile`. A file without an index is scanned once, here.
    """

    def __init__(self, data: Dataset, options: dict[str, Any]) -> None:
        stage, functions = data._stage, []
        while isinstance(stage, Map):
            functions.append(stage.function)
            stage = stage.source
        if not isinstance(stage, Records):
            raise TypeError(
                "random access needs one row a record, so the dataset may be sliced and mapped, but not"
                " flattened, mixed or packed: stream it instead"
            )
        parts = stage.parts
        if options.get("index") is not None and len(parts) > 1:
            raise ValueError(f"index= describes one file, and the source has {len(parts)}")
        self.decoder = stage.decoder
        self.functions = functions[::-1]
        files = apart([part.entry for part in parts], lambda: [_opened(p, options) for p in parts])
        self._files = [file for file, _ in files]
        self._firsts = np.array([part.first for part in parts], np.int64)
        self._starts = np.cumsum([0, *(count for _, count in files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def numbers(self, indices: Iterable[int]) -> NDArray[np.int64]:
        """Checked indices, none of them negative."""
        return row_numbers([operator.index(index) for index in indices], len(self))

    def read(self, numbers: NDArray[np.int64], draw_seeds: Callable[[int], NDArray[np.uint64]]) -> Batch:
        """Those rows. `draw_seeds(count)` gives the seeds of random crops and of the functions' batches."""
        homes = np.searchsorted(self._starts, numbers, side="right") - 1
        numbers = numbers - self._starts[homes] + self._firsts[homes]
        payloads = np.empty(len(numbers), object)
        for home in np.unique(homes):
            rows = np.flatnonzero(homes == home)
            with copy.copy(self._files[home]) as file:
                payloads[rows] = np.fromiter(file.take(numbers[rows].tolist()), object, len(rows))
        try:
            batch = one_row_each(self.decoder._decode(Bytes(payloads)), len(numbers))
            for function in self.functions:
                batch.seed = int(draw_seeds(1)[0]) % 2**32
                batch = one_row_each(function(batch), len(numbers))
            if has_images(batch):
                columns, broken = decode_images(with_origins(batch, Origins(draw_seeds(len(numbers)))))
                if broken:
                    raise broken[0].misfit
                batch = Batch(columns, len(numbers))
        except Misfit as misfit:
            file, number = self._files[homes[misfit.row]], int(numbers[misfit.row])
            raise misfit.to_error(file.path, file._frame(number)[0], number) from None
        return batch


def one_row_each(columns: Mapping[str, Any], records: int) -> Batch:
    batch = Batch(columns)
    if len(batch) and batch.num_rows != records:
        raise ValueError(
            f"random access needs one row a record, but {records} records gave {batch.num_rows} rows"
        )
    batch.num_rows = records
    return batch


def _opened(part: Part, options: dict[str, Any]) -> tuple[RecordFile, int]:
    """A file that holds its index but no handle, so that forks and threads can share it, and its rows."""
    location = part.entry.location
    if location is None:
        raise TypeError("shards in ArrayRecord format are only read forward: stream the dataset instead")
    with RecordFile(location, **options) as file:
        if part.entry.records not in (None, len(file)):
            reason = f"the file has {len(file)} records, and the dataset expects {part.entry.records}"
            raise DataLossError(reason, path=file.path)
        return copy.copy(file), (len(file) if part.stop is None else part.stop) - part.first


def seeds_of_row(number: int, count: int) -> NDArray[np.uint64]:
    """Seeds that depend on a row's number alone."""
    return np.full(count, batch_seed(0, number), np.uint64)
