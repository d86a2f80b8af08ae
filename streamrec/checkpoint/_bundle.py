"""V2 checkpoints, or tensor bundles: an index table, and data files of bare bytes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator

import google_crc32c
import numpy as np

from streamrec import _kernel, _proto
from streamrec._errors import CorruptError, TruncatedError
from streamrec.checkpoint._assemble import load_by_piece, needed_pieces
from streamrec.checkpoint._catalog import (
    Catalog,
    Load,
    Piece,
    StoredTensor,
    UnknownType,
    check_version,
    naming,
    parse,
    require_array,
    stored_type,
)
from streamrec.checkpoint._files import Shards, read_exactly
from streamrec.checkpoint._numbers import Chunks, NumberLoader, check_crc
from streamrec.checkpoint._slices import Box, box_of, box_shape, check_cover, show_box, slice_key, whole
from streamrec.checkpoint._strings import ByteOrder, pass_over, read_strings
from streamrec.decode._tensor_proto import Array, read_shape
from streamrec.decode._varint import read_varint
from streamrec.storage import _blocking

_STRING_OVERHEAD = 80  # A bytes object, its length as an int, and the pointers to both.


class Bundle(Catalog):
    version = 2

    def __init__(self, path: str, prefix: str, header: bytes, items: Iterator[tuple[bytes, bytes]]) -> None:
        super().__init__(path)
        described = parse(_proto.BundleHeaderProto, header, "the header", path)
        check_version(described.version, path)
        if described.endianness not in (described.LITTLE, described.BIG):
            raise CorruptError(f"the header names unknown byte order {described.endianness}", path=path)
        self._order: ByteOrder = "big" if described.endianness == described.BIG else "little"
        self._shard_count = described.num_shards
        self._shards = Shards(functools.partial(_data_file, prefix, described.num_shards))
        self._slice_problems: dict[str, str] = {}
        self._verified: dict[Piece, Chunks] = {}
        entries = dict(items)
        slice_keys = set()
        # Slice keys start with a zero byte, so going backwards meets each tensor before its slices.
        for key in reversed(entries):
            if key not in slice_keys:
                slice_keys.update(self._add(key, entries))
        self.tensors = dict(reversed(self.tensors.items()))

    def _add(self, key: bytes, entries: dict[bytes, bytes]) -> list[bytes]:
        """List the tensor, and give the keys of its slices."""
        name = key.decode(errors="surrogateescape")
        with naming(name, self.path):
            entry = parse(_proto.BundleEntryProto, entries[key], "its entry")
            tensor = self.tensors[name] = StoredTensor(
                name, stored_type(entry.dtype), read_shape(entry.shape), []
            )
            if not entry.slices:
                tensor.pieces.append(_piece(entry, whole(tensor.shape)))
            keys = []
            for stored in entry.slices:
                box = box_of(stored, tensor.shape)
                keys.append(slice_key(key, stored))
                if keys[-1] in entries:  # Else reading finds the gap.
                    part = parse(_proto.BundleEntryProto, entries[keys[-1]], f"the entry of {show_box(box)}")
                    if part.dtype != entry.dtype or read_shape(part.shape) != box_shape(box):
                        self._slice_problems[name] = f"slice {show_box(box)} has the wrong dtype or shape"
                    tensor.pieces.append(_piece(part, box))
            return keys

    def data_size(self, tensor: StoredTensor) -> int:
        return sum(piece.size for piece in tensor.pieces)

    def memory_needed(self, tensor: StoredTensor) -> int:
        if tensor.kind.is_string:
            return self.data_size(tensor) + _STRING_OVERHEAD * math.prod(tensor.shape)
        return tensor.array_size

    def checksums(self, tensor: StoredTensor) -> object:
        return [piece.crc for piece in tensor.pieces]

    def load(self, tensor: StoredTensor, rows: range | None = None, *, check_all: bool = False) -> Load:
        with naming(tensor.name, self.path):
            require_array(tensor.kind)
        self._check(tensor, needed_pieces(tensor, rows, check_all))
        if tensor.kind.is_string:
            return load_by_piece(
                tensor, rows, check_all, functools.partial(self._read_strings, tensor.name, check_all)
            )
        return NumberLoader(self._shards, tensor, rows, self._verified).plan(
            check_all=check_all, big_endian=self._order == "big"
        )

    def verify(self, tensor: StoredTensor) -> Load:
        if tensor.kind.name == "variant":
            check = self._check_variants
        elif isinstance(tensor.kind, UnknownType):
            check = self._check_bytes
        else:
            return super().verify(tensor)
        self._check(tensor, tensor.pieces)
        steps = [functools.partial(check, tensor.name, piece) for piece in tensor.pieces]
        return Load(steps, lambda: np.empty(0, object))

    def _check(self, tensor: StoredTensor, pieces: list[Piece]) -> None:
        """Make sure that the files really hold as many bytes as the result will take."""
        with naming(tensor.name, self.path):
            if tensor.name in self._slice_problems:
                raise CorruptError(self._slice_problems[tensor.name])
            check_cover(tensor.shape, [piece.box for piece in tensor.pieces])
            for piece in pieces:
                self._check_entry(tensor, piece)
        claimed: Counter[int] = Counter()
        for piece in pieces:
            claimed[piece.shard] += piece.size
            with naming(tensor.name, self._shards.path(piece.shard), piece.offset):
                with self._shards.open(piece.shard) as file:
                    size = file.size
                if (end := piece.offset + piece.size) > size:
                    raise TruncatedError(f"its data ends at byte {end}, but the file has only {size}")
                if claimed[piece.shard] > size:
                    raise CorruptError("its slices claim more bytes than the file has")

    def _check_entry(self, tensor: StoredTensor, piece: Piece) -> None:
        if not 0 <= piece.shard < self._shard_count:
            raise CorruptError(f"it is in shard {piece.shard}, but the header counts {self._shard_count}")
        if piece.offset < 0 or piece.size < 0:
            raise CorruptError("its offset or size is negative")
        if isinstance(tensor.kind, UnknownType):
            return
        shape = box_shape(piece.box)
        if tensor.kind.dtype == object:
            fits, needed = piece.size >= math.prod(shape), f"at least {math.prod(shape)}"
        else:
            size = math.prod(shape) * tensor.kind.dtype.itemsize
            fits, needed = piece.size == size, str(size)
        if not fits:
            raise CorruptError(
                f"{tensor.kind.name} of shape {list(shape)} takes {needed} bytes, not {piece.size}"
            )

    def _read_strings(self, name: str, check_all: bool, piece: Piece, wanted: range) -> Array:
        path = self._shards.path(piece.shard)
        with naming(name, path, piece.offset), self._shards.open(piece.shard) as file:
            return read_strings(file, piece, wanted, self._order, check_all)

    def _check_bytes(self, name: str, piece: Piece) -> None:
        path = self._shards.path(piece.shard)
        with naming(name, path, piece.offset), self._shards.open(piece.shard) as file:
            check_crc(pass_over(file, piece.offset, piece.offset + piece.size, 0), piece.crc)

    def _check_variants(self, name: str, piece: Piece) -> None:
        """Each element is a varint length, a message, and the CRC so far."""
        path = self._shards.path(piece.shard)
        with naming(name, path, piece.offset), self._shards.open(piece.shard) as file:
            data, crc, position = read_exactly(file, piece.offset, piece.size), 0, 0
            for _ in range(math.prod(box_shape(piece.box))):
                try:
                    length, start = read_varint(data, position)
                except ValueError:
                    length, start = len(data), position
                if (position := start + length + 4) > len(data):
                    raise CorruptError("an element runs past the end of its data")
                crc = google_crc32c.extend(crc, length.to_bytes(8, self._order))
                crc = _kernel.crc32c(memoryview(data)[start:position], crc)
            check_crc(crc, piece.crc)


def _data_file(prefix: str, count: int, shard: int) -> str:
    return _blocking.with_suffix(prefix, f".data-{shard:05d}-of-{count:05d}")


def _piece(entry: _proto.BundleEntryProto, box: Box) -> Piece:
    return Piece(entry.shard_id, entry.offset, entry.size, box, entry.crc32c)
