"""The random-access source."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from streamrec import Bytes, EncodedImages
from streamrec._adapters._arguments import as_dataset, portable
from streamrec._adapters._random_access import RandomAccess, seeds_of_row
from streamrec.decode._choose import DecoderLike
from streamrec.decode._columns import leaf_of
from streamrec.decode._decoder import Decoder


class RandomAccessSource:
    """Decoded records by number, for `grain.MapDataset.source` and `grain.DataLoader`.

    `source[i]` is a dict with one record's value of each column. The source is files, or an `sr.Dataset` that
    may be sliced and mapped. A file without an index (see `streamrec index`) is scanned once, here.
    `options` are `include` and `exclude`, and those of `RecordFile`.
    """

    def __init__(self, source: Any, features: DecoderLike = None, **options: Any) -> None:
        data = portable(as_dataset(source, features, options))
        self._rows = RandomAccess(data, options)
        self._description = data._stage.describe()
        if _crops_at_random(self._rows.decoder):
            raise ValueError(
                "Grain needs the same record for the same index, so crop='random' would give one crop in all"
                " epochs: crop in Grain's random_map, or use streamrec.grain.IterDataset"
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._getitems([index])[0]

    def _getitems(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Grain calls this for a whole batch."""
        numbers = self._rows.numbers(indices)
        # A function gets one record at a time, so that neither its seed nor its result depends on the others.
        size = 1 if self._rows.functions else max(len(numbers), 1)
        records = []
        for first in range(0, len(numbers), size):
            batch = self._rows.read(numbers[first : first + size], partial(seeds_of_row, numbers.item(first)))
            records += [{name: _value(batch[name][row]) for name in batch} for row in range(batch.num_rows)]
        return records

    def __repr__(self) -> str:
        # Grain's DataLoader stores this in its state, and refuses a state that has another.
        return f"RandomAccessSource({self._description})"


def _value(value: Any) -> Any:
    """Grain's batching stacks arrays, and would take a list of byte strings apart."""
    return np.array(value.tolist(), object) if isinstance(value, Bytes) else value


def _crops_at_random(decoder: Decoder) -> bool:
    if decoder._runs_user_code:
        return False
    leaves = map(leaf_of, decoder._decode(Bytes([])).values())
    return any(s.crop == "random" for leaf in leaves if isinstance(leaf, EncodedImages) for s in leaf._specs)
