"""Reading numbers from a bundle's data files: in chunks, straight into the result, checked on the way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from streamrec import _kernel
from streamrec._errors import CorruptError
from streamrec.checkpoint import _crc
from streamrec.checkpoint._assemble import needed_pieces, place_in, result_shape, wanted_rows
from streamrec.checkpoint._catalog import Load, Piece, StoredTensor, naming
from streamrec.checkpoint._files import Shards, read_into
from streamrec.checkpoint._slices import box_shape
from streamrec.decode._tensor_proto import Array, from_stored
from streamrec.storage import _blocking

CHUNK_SIZE = 8 << 20  # The share of one thread, and of one request to an object store.
_CACHE_STEP = 512 << 10  # Read so much at a time that the CRC still finds it in the core's cache.

Chunks = dict[int, tuple[int, int]]  # By its start in a piece, a chunk's size and CRC.


class NumberLoader:
    """One tensor's chunks, and the CRC of each once it is read.

    One CRC covers a whole piece, so checking some of its rows takes reading all of it. The CRCs of its
    chunks are then kept in `verified`, and later rows cost only the chunks that hold them.
    """

    def __init__(
        self, shards: Shards, tensor: StoredTensor, rows: range | None, verified: dict[Piece, Chunks]
    ) -> None:
        self._verified = verified
        self._shards = shards
        self._tensor = tensor
        self._rows = rows
        self._shape = result_shape(tensor, rows)
        item = np.dtype((np.void, tensor.kind.dtype.itemsize))
        self._data = _kernel.allocate(item.itemsize * int(np.prod(self._shape, dtype=np.int64)))
        self._items = self._data.view(item).reshape(self._shape)
        self._sums: dict[Piece, Chunks] = {}
        self._read_in_part: set[Piece] = set()

    def plan(self, *, check_all: bool, big_endian: bool) -> Load:
        pieces = needed_pieces(self._tensor, self._rows, check_all)
        steps = [step for piece in pieces for step in self._steps(piece, check_all)]
        return Load(steps, functools.partial(self._finish, big_endian))

    def _steps(self, piece: Piece, check_all: bool) -> Iterator[Callable[[], None]]:
        if not piece.size:
            return
        row_size = piece.size // (box_shape(piece.box) or (1,))[0]
        wanted = wanted_rows(piece, self._rows)
        begin, end = wanted.start * row_size, wanted.stop * row_size
        target = place_in(self._items, piece, self._rows)
        if end - begin == piece.size:
            self._sums[piece] = {}
        elif check_all:
            self._sums[piece] = {}
            self._read_in_part.add(piece)
            low, high = (begin, end) if wanted and piece in self._verified else (0, piece.size)
            for start in range(low - low % CHUNK_SIZE, high, CHUNK_SIZE):
                yield functools.partial(self._read_around, piece, start, begin, target)
            return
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

    def _read_aside(self, piece: Piece, start: int, size: int, scatter_to: Array) -> None:
        scratch = _kernel.allocate(size)
        self._read(piece, start, scratch)
        scatter_to[...] = scratch.view(scatter_to.dtype).reshape(scatter_to.shape)

    def _read_around(self, piece: Piece, start: int, begin: int, target: Array) -> None:
        """Read a whole chunk, and keep what it has of `target`, which starts at byte `begin` of the piece."""
        scratch = _kernel.allocate(min(CHUNK_SIZE, piece.size - start))
        self._read(piece, start, scratch)
        items = scratch[max(0, begin - start) : max(0, begin + target.nbytes - start)].view(target.dtype)
        first = max(0, start - begin) // target.itemsize
        flat = target.reshape(-1) if target.flags.c_contiguous else target.flat
        flat[first : first + len(items)] = items

    def _finish(self, big_endian: bool) -> Array:
        for piece, chunks in self._sums.items():
            if piece in self._read_in_part and (known := self._verified.get(piece)):
                if chunks.items() <= known.items():
                    continue
                chunks = known | chunks
            crc = 0
            for _, (size, chunk_crc) in sorted(chunks.items()):
                crc = _crc.combine(crc, chunk_crc, size)
            with naming(self._tensor.name, self._shards.path(piece.shard), piece.offset):
                check_crc(crc, piece.crc)
            if piece in self._read_in_part:
                self._verified[piece] = chunks
        return from_stored(self._data, self._tensor.kind, big_endian=big_endian).reshape(self._shape)


def check_crc(crc: int, stored: int) -> None:
    if _crc.mask(crc) != stored:
        raise CorruptError(f"the checksum does not match: stored {stored:08x}, computed {_crc.mask(crc):08x}")
