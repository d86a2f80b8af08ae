"""A uniform shuffle of more records than memory holds.

Each record gets a random 64-bit key from the seed and its number, and the records are sorted by key. So the
order depends on the seed and the number of records, and not on the memory or on how the input was cut.

The sort is a radix sort. When memory is full, its records go to a temporary file, in piles by the first bits
of their keys. Each pile is then sorted in the same way by the bits that follow, nearly always in memory.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import Bytes
from streamrec.shards._spool import Piece, Spool

_MOST_BITS = 8
_COST_OF_A_RECORD = 128  # Its key, its span and its place in the order, with their copies while sorting.
_COST_OF_A_PIECE = 1024
_STEPS_IN_MEMORY = 16  # Sorted records leave in steps of this share of the memory, since each step is a copy.


class Shuffle:
    """`add` all records, and then iterate once. It holds about `memory` bytes, or one larger record."""

    def __init__(self, seed: int, memory: int, folder: str | None) -> None:
        self._random = np.random.PCG64(seed)  # numpy promises that its raw output never changes.
        self._sort = _Sort(memory, folder, 0, _MOST_BITS)
        self.count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._sort.close()

    def add(self, records: Bytes) -> None:
        # A copy, since the records may be a small part of the buffers that they keep alive.
        self._sort.add(Piece(records._compact(), self._random.random_raw(len(records))))
        self.count += len(records)

    def __iter__(self) -> Iterator[Bytes]:
        return self._sort.sorted()


class _Sort:
    """Sorts records whose keys agree in their first `known_bits`, in piles by the `bits` after those."""

    def __init__(self, memory: int, folder: str | None, known_bits: int, bits: int) -> None:
        self._memory, self._folder = memory, folder
        self._step = max(1, memory // _STEPS_IN_MEMORY)
        self._known_bits, self._bits = known_bits, bits
        self._held: list[Piece] = []
        self._held_bytes = self._count = 0
        self._files = contextlib.ExitStack()
        self._spool: Spool | None = None
        # Each piece on disk links to the one before it in its pile, so memory does not grow with the input.
        self._last_piece = [-1] * (1 << bits)
        self._pile_bytes = [0] * (1 << bits)

    def close(self) -> None:
        self._files.close()

    def add(self, piece: Piece) -> None:
        self._held.append(piece)
        self._held_bytes += _cost(piece.records) + _COST_OF_A_PIECE
        self._count += len(piece.records)
        if self._held_bytes > self._memory - 2 * self._step and self._count > 1:
            self._spill()

    def sorted(self) -> Iterator[Bytes]:
        if self._spool is None:
            records = self._take_held()[0]
            for step in _steps(records, self._step):
                yield records.take(step)._compact()
            return
        self._spill()
        for offset, size in zip(self._last_piece, self._pile_bytes, strict=True):
            known_bits = self._known_bits + self._bits
            bits = min((2 * size // self._memory).bit_length(), _MOST_BITS, 64 - known_bits)
            with self._files.enter_context(contextlib.ExitStack()) as pile_files:
                pile = _Sort(self._memory, self._folder, known_bits, max(bits, 1))
                pile_files.callback(pile.close)
                while offset >= 0:
                    pile.add(piece := self._spool.read(offset))
                    offset = piece.link
                yield from pile.sorted()

    def _take_held(self) -> tuple[Bytes, NDArray[np.uint64]]:
        """The records in memory, in the order of their keys."""
        held, self._held, self._held_bytes = self._held, [], 0
        if not held:
            return Bytes(), np.empty(0, np.uint64)
        records = Bytes._concat([piece.records for piece in held])
        keys = np.concatenate([piece.keys for piece in held])
        del held
        order = np.argsort(keys)
        return Bytes._view(records._buffers, records._spans[order]), keys[order]

    def _spill(self) -> None:
        self._spool = self._spool or self._files.enter_context(Spool(self._folder))
        records, keys = self._take_held()
        piles = keys << np.uint64(self._known_bits) >> np.uint64(64 - self._bits)
        edges = piles.searchsorted(np.arange((1 << self._bits) + 1, dtype=np.uint64)).tolist()
        for pile, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start == stop:
                continue
            its_records, its_keys = (
                Bytes._view(records._buffers, records._spans[start:stop]),
                keys[start:stop],
            )
            self._pile_bytes[pile] += _cost(its_records)
            for step in _steps(its_records, self._step):
                piece = Piece(its_records.take(step), its_keys[step], self._last_piece[pile])
                self._last_piece[pile] = self._spool.append(piece)


def _cost(records: Bytes) -> int:
    return int(records._spans[:, 2].sum()) + _COST_OF_A_RECORD * len(records)


def _steps(records: Bytes, size: int) -> Iterator[slice]:
    """Runs of records that cost about `size` bytes each."""
    ends = np.cumsum(records._spans[:, 2] + _COST_OF_A_RECORD)
    start = 0
    while start < len(records):
        stop = max(start + 1, int(ends.searchsorted(size + (ends[start - 1] if start else 0), "right")))
        yield slice(start, stop)
        start = stop
