"""V1 checkpoints: a table for each shard, with the values inside it as messages."""

from __future__ import annotations

import functools
import math

import numpy as np

from streamrec import _proto
from streamrec._errors import CorruptError
from streamrec.checkpoint._assemble import load_by_piece
from streamrec.checkpoint._catalog import (
    Catalog,
    Load,
    Piece,
    StoredTensor,
    check_version,
    naming,
    parse,
    require_array,
    stored_type,
)
from streamrec.checkpoint._files import Shards
from streamrec.checkpoint._slices import box_of, box_shape, check_cover, show_box, slice_key
from streamrec.checkpoint._table import Handle, Table, header_of, read_block, stored_checksum
from streamrec.checkpoint._v1_values import value_parts
from streamrec.decode._tensor_proto import Array, read_shape
from streamrec.storage import _blocking

_KEPT_VALUE_SIZE = 1 << 18  # Smaller tensors share a block, so those of the latest block are kept.


class SliceFiles(Catalog):
    version = 1

    def __init__(self, locations: list[str]) -> None:
        super().__init__(_blocking.display(locations[0]))
        self._shards = Shards(locations.__getitem__)
        self._latest: tuple[tuple[int, int], dict[bytes, bytes]] = ((-1, 0), {})
        for shard in range(len(locations)):
            with self._shards.open(shard) as file:
                table = Table(file)
                meta = parse(
                    _proto.SavedTensorSlices, header_of(table.items(file), file.path), "the header", file.path
                ).meta
            check_version(meta.versions, file.path)
            for described in meta.tensor:
                with naming(described.name, file.path):
                    self._add(described, shard, table)
        self.tensors = dict(sorted(self.tensors.items()))

    def _add(self, described: _proto.SavedSliceMeta, shard: int, table: Table) -> None:
        name, kind, shape = described.name, stored_type(described.type), read_shape(described.shape)
        tensor = self.tensors.setdefault(name, StoredTensor(name, kind, shape, []))
        if (tensor.kind, tensor.shape) != (kind, shape):
            raise CorruptError(
                f"it is {kind.name} {list(shape)} here, but {tensor.kind.name} {list(tensor.shape)} elsewhere"
            )
        for stored in described.slice:
            box, key = box_of(stored, shape), slice_key(name.encode(), stored)
            if block := table.block_of(key):  # Else reading finds the gap.
                tensor.pieces.append(Piece(shard, block.offset, block.size, box, key=key))

    def data_size(self, tensor: StoredTensor) -> int | None:
        return None if tensor.kind.dtype == object else tensor.array_size

    def memory_needed(self, tensor: StoredTensor) -> int:
        stored, copies = sum(piece.size for piece in tensor.pieces), min(2, len(tensor.pieces))
        return tensor.array_size * copies + stored * (2 if tensor.kind.is_string else 1)

    def checksums(self, tensor: StoredTensor) -> object:
        found = []
        for piece in tensor.pieces:
            with self._shards.open(piece.shard) as file:
                found.append(stored_checksum(file, Handle(piece.offset, piece.size)))
        return found

    def load(self, tensor: StoredTensor, rows: range | None = None, *, check_all: bool = False) -> Load:
        with naming(tensor.name, self.path):
            require_array(tensor.kind)
            check_cover(tensor.shape, [piece.box for piece in tensor.pieces])
        return load_by_piece(tensor, rows, check_all, functools.partial(self._read, tensor))

    def verify(self, tensor: StoredTensor) -> Load:
        if tensor.kind.has_values:
            return super().verify(tensor)
        with naming(tensor.name, self.path):
            check_cover(tensor.shape, [piece.box for piece in tensor.pieces])
        steps = [functools.partial(self._check_block, tensor.name, piece) for piece in tensor.pieces]
        return Load(steps, lambda: np.empty(0, object))

    def _check_block(self, name: str, piece: Piece) -> None:
        with naming(name, self._shards.path(piece.shard), piece.offset):
            self._stored(piece)

    def _read(self, tensor: StoredTensor, piece: Piece, wanted: range) -> Array:
        with naming(tensor.name, self._shards.path(piece.shard), piece.offset):
            entry, shape, found = self._stored(piece), box_shape(piece.box), 0
            if math.prod(shape) > len(entry):  # A value takes a byte or more, so they are only counted.
                wanted = range(0)
            values = np.empty(len(wanted), tensor.kind.dtype)
            for part in value_parts(entry, tensor.kind):
                kept = part[max(0, wanted.start - found) : max(0, wanted.stop - found)]
                start = max(0, found - wanted.start)
                values[start : start + len(kept)] = kept
                found += len(part)
            if found != math.prod(shape):
                raise CorruptError(
                    f"shape {list(shape)} has {math.prod(shape)} elements, but {found} are stored"
                )
            return values

    def _stored(self, piece: Piece) -> memoryview:
        place, kept = self._latest
        if place == (piece.shard, piece.offset) and piece.key in kept:
            return memoryview(kept[piece.key])
        with self._shards.open(piece.shard) as file:
            entries = dict(read_block(file, Handle(piece.offset, piece.size)))
        kept = {key: bytes(value) for key, value in entries.items() if len(value) <= _KEPT_VALUE_SIZE}
        self._latest = (piece.shard, piece.offset), kept
        if piece.key not in entries:
            raise CorruptError(f"no slice holds {show_box(piece.box)}")
        return entries[piece.key]
