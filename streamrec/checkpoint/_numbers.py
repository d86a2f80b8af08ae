"""Reading numbers from a bundle's data files: in chunks, straight into the result, checked on the way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from streamrec import _kernel
from streamrec._errors import CorruptError
from streamrec.checkpoint import _crc
from streamrec.checkpoint._assemble import place_in, result_shape, wanted_rows
from streamrec.checkpoint._catalog import Load, Piece, StoredTensor, naming
from streamrec.checkpoint._files import Shards, read_into
from streamrec.checkpoint._slices import box_shape
from streamrec.decode._tensor_proto import Array, from_stored
from streamrec.storage import _blocking

CHUNK_SIZE = 8 << 20  # The share of one thread, and of one request to an object store.
_CACHE_STEP = 512 << 10  # Read so much at a time that the CRC still finds it in the core's cache.


class NumberLoader:
    """One tensor's chunks, and the CRC of each once it is read."""

    def __init__(self, shards: Shards, tensor: StoredTensor, rows: range | None) -> None:
        self._shards = shards
        self._tensor = tensor
        self._rows = rows
        self._shape = result_shape(tensor, rows)
        item = np.dtype((np.void, tensor.kind.dtype.itemsize))
        self._data = _kernel.allocate(item.itemsize * int(np.prod(self._shape, dtype=np.int64)))
        self._items = self._data.view(item).reshape(self._shape)
        self._sums: dict[Piece, dict[int, tuple[int, int]]] = {}  # Start of a chunk: its size and CRC.

    def plan(self, *, check_all: bool, big_endian: bool) -> Load:
        steps = [step for piece in self._tensor.pieces for step in self._steps(piece, check_all)]
        return Load(steps, functools.partial(self._finish, big_endian))

    def _steps(self, piece: Piece, check_all: bool) -> Iterator[Callable[[], None]]:
        if not piece.size:
            return
        row_size = piece.size // (box_shape(piece.box) or (1,))[0]
        wanted = wanted_rows(piece, self._rows)
        begin, end = wanted.start * row_size, wanted.stop * row_size
        target = place_in(self._items, piece, self._rows)
        if check_all or end - begin == piece.size:  # Else there is nothing to hold against its one CRC.
            self._sums[piece] = {}
            for low, high in (0, begin), (end, piece.size):
                for start in range(low, high, CHUNK_SIZE):
                    yield functools.partial(
                        self._read_aside, piece, start, min(CHUNK_SIZE, high - start), None
                    )
        if target.flags.c_contiguous:
            flat = target.reshape(-1).view(np.uint8)
            for start in range(0, end - begin, CHUNK_SIZE):
                yield functools.partial(self._read, piece, begin + start, flat[start : start + CHUNK_SIZE])
        else:
            count = max(1, CHUNK_SIZE // row_size)
            for row in range(0, len(wanted), count):
                part = target[row : row + count]
                yield functools.partial(self._read_aside, piece, begin + row * row_size, part.nbytes, part)

    def _read(self, piece: Piece, start: int, into: Array) -> None:
        path, crc = self._shards.path(piece.shard), 0
        step = len(into) if _blocking.is_url(path) else _CACHE_STEP
        with naming(self._tensor.name, path, piece.offset), self._shards.open(piece.shard) as file:
            for done in range(0, len(into), step):
                part = into[done : done + step]
                read_into(file, piece.offset + start + done, part.data)
                crc = _kernel.crc32c(part, crc)
        if piece in self._sums:
            self._sums[piece][start] = len(into), crc

    def _read_aside(self, piece: Piece, start: int, size: int, scatter_to: Array | None) -> None:
        scratch = _kernel.allocate(size)
        self._read(piece, start, scratch)
        if scatter_to is not None:
            scatter_to[...] = scratch.view(scatter_to.dtype).reshape(scatter_to.shape)

    def _finish(self, big_endian: bool) -> Array:
        for piece, chunks in self._sums.items():
            crc = 0
            for _, (size, chunk_crc) in sorted(chunks.items()):
                crc = _crc.combine(crc, chunk_crc, size)
            with naming(self._tensor.name, self._shards.path(piece.shard), piece.offset):
                check_crc(crc, piece.crc)
        return from_stored(self._data, self._tensor.kind, big_endian=big_endian).reshape(self._shape)


def check_crc(crc: int, stored: int) -> None:
    if _crc.mask(crc) != stored:
        raise CorruptError(f"the checksum does not match: stored {stored:08x}, computed {_crc.mask(crc):08x}")
