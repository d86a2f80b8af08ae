"""Many lines of a ledger in little memory: blocks of packed rows, and sorted indexes over them.

A table never changes. A new one shares every block that it did not have to rewrite, so keeping an old cursor
costs little, and two cursors differ only where their blocks do. No line is a Python object until it is asked
for, so the garbage collector has nothing to go through.
"""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, AnyStr

import numpy as np
import zstandard
from numpy.typing import NDArray

from streamrec import _pages
from streamrec.plan._line import ROW, STATES, Line

Rows = NDArray[Any]

_ROW_BITS = 13
_BLOCK_ROWS = 1 << _ROW_BITS
_MOST_BLOCK_BYTES = _BLOCK_ROWS * (ROW.itemsize + 4 + 8192)
_LOW = 0xFFFFFFFF

# The ways to find lines by their content. Each gives 32 bits, of whole columns or of single numbers.
KEYS: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
    "head": lambda head, digest, marks, gone: head >> 32,
    "first two records": lambda head, digest, marks, gone: head >> 32 ^ marks & 0xFFFF,
    "digest": lambda head, digest, marks, gone: digest >> 32 ^ (gone != 0),
}


def _encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")


class Block:
    """Some lines, oldest first. A few rows may be `dead`, so that one change does not copy all the others."""

    __slots__ = ("_ends", "_names", "dead", "hashes", "rows")

    def __init__(self, names: bytes, lengths: Rows, rows: Rows) -> None:
        self.rows, self.dead = rows, frozenset[int]()
        self._names, self._ends = names, np.insert(lengths, 0, 0).cumsum(dtype=np.uint32).data
        self.hashes = np.fromiter(map(zlib.crc32, self.encoded_names()), np.uint32, len(rows))

    @classmethod
    def of(cls, names: Sequence[bytes], rows: Rows) -> Block:
        return cls(b"".join(names), np.fromiter(map(len, names), np.uint32, len(names)), rows)

    def __len__(self) -> int:
        return len(self.rows) - len(self.dead)

    def is_live(self) -> NDArray[np.bool_]:
        mask = np.ones(len(self.rows), bool)
        mask[list(self.dead)] = False
        return mask

    def without(self, rows: Iterable[int]) -> Block:
        block = copy.copy(self)
        block.dead = self.dead.union(rows)
        return block if 8 * len(block.dead) < len(self.rows) else block.compacted()

    def compacted(self) -> Block:
        if not self.dead:
            return self
        is_live = self.is_live()
        return Block.of(list(itertools.compress(self.encoded_names(), is_live.tolist())), self.rows[is_live])

    def encoded_name(self, row: int) -> bytes:
        return self._names[self._ends[row] : self._ends[row + 1]]

    def encoded_names(self) -> list[bytes]:
        return _cut(self._names, self._ends.tolist())

    def name(self, row: int) -> str:
        return self.encoded_name(row).decode("utf-8", "surrogatepass")

    def names(self) -> list[str]:
        if self._names.isascii():
            return _cut(self._names.decode(), self._ends.tolist())
        return list(map(self.name, range(len(self.rows))))

    def line(self, row: int) -> Line:
        return Line.unpacked(self.rows, row)

    def packed(self) -> Iterator[tuple[str, bytes]]:
        rows = _cut(self.rows.tobytes(), range(0, self.rows.nbytes + 1, ROW.itemsize))
        return itertools.compress(zip(self.names(), rows, strict=True), self.is_live().tolist())

    def to_bytes(self) -> bytes:
        """The like bytes of all rows are stored together, where most of them compress to nothing."""
        if self.dead:
            return self.compacted().to_bytes()
        count, lengths = len(self.rows), np.diff(self._ends).astype("<u4")
        planes = (array.view(np.uint8).reshape(count, -1).T.tobytes() for array in (lengths, self.rows))
        data = b"".join((count.to_bytes(4, "little"), *planes, self._names))
        return zstandard.ZstdCompressor(1, write_checksum=True).compress(data)

    @classmethod
    def from_bytes(cls, stored: bytes | memoryview) -> Block:
        try:
            if not 0 < zstandard.frame_content_size(stored) <= _MOST_BLOCK_BYTES:
                raise ValueError("a block of lines has an impossible size")
            data = zstandard.decompress(stored)
        except zstandard.ZstdError as error:
            raise ValueError(f"a block of lines cannot be inflated: {error}") from None
        count = int.from_bytes(data[:4], "little")
        if not 0 < count <= _BLOCK_ROWS:
            raise ValueError("a block has an impossible number of lines")

        def column(dtype: np.dtype[Any], start: int) -> Rows:
            planes = np.frombuffer(data, np.uint8, count * dtype.itemsize, start).reshape(-1, count)
            return planes.T.copy().view(dtype).reshape(count)

        lengths, rows = column(np.dtype("<u4"), 4), column(ROW, 4 + 4 * count)
        text = data[4 + count * (4 + ROW.itemsize) :]
        is_sound = (
            (rows["state"] < len(STATES))
            & (rows["records"] >= 0)
            & (rows["last_size"] >= 0)
            & (rows["last_size"] <= rows["offset"])
        )
        if lengths.sum(dtype=np.int64) != len(text) or not is_sound.all():
            raise ValueError("a block has an impossible line")
        block = cls(text, lengths, rows)
        if not text.isascii():
            b"\0".join(block.encoded_names()).decode("utf-8", "surrogatepass")
        return block


def _cut(data: AnyStr, ends: Iterable[int]) -> list[AnyStr]:
    return [data[start:end] for start, end in itertools.pairwise(ends)]


class Table:
    """Lines by their names and by `KEYS`. An index is a sorted array of key, block and row in 64 bits."""

    def __init__(self, blocks: Sequence[Block] = ()) -> None:
        self.blocks = tuple(blocks)
        self._count = sum(map(len, blocks))
        self._by_name = self._index(lambda block: block.hashes)

    @functools.cached_property
    def _by_content(self) -> dict[str, memoryview]:
        return {
            kind: self._index(
                lambda block: key(*(block.rows[name] for name in ("head", "digest", "marks", "gone")))  # noqa: B023
            )
            for kind, key in KEYS.items()
        }

    def index_content(self) -> None:
        """Blocking. Do now what the first search by content would."""
        self._by_content  # noqa: B018

    def forget_content(self) -> None:
        """Old cursors keep a table alive, and need only its names."""
        self.__dict__.pop("_by_content", None)

    def _index(self, keys: Callable[[Block], Rows]) -> memoryview:
        index, start = _pages.zeros(self._count, np.uint64), 0
        for number, block in enumerate(self.blocks):
            places = np.arange(len(block.rows), dtype=np.uint64) + np.uint64(number << _ROW_BITS)
            entries = keys(block).astype(np.uint64) << np.uint64(32) | places
            index[start : start + len(block)] = entries[block.is_live()] if block.dead else entries
            start += len(block)
        index.sort()
        return index.data

    def __len__(self) -> int:
        return self._count

    def _under(self, index: memoryview, key: int) -> Iterator[tuple[Block, int]]:
        """The newest first."""
        position = bisect.bisect_right(index, key << 32 | _LOW)
        while position and (found := index[position - 1]) >> 32 == key:
            yield self.blocks[(found & _LOW) >> _ROW_BITS], found & (_BLOCK_ROWS - 1)
            position -= 1

    def _find(self, name: str) -> tuple[Block, int] | None:
        encoded = _encoded(name)
        for block, row in self._under(self._by_name, zlib.crc32(encoded)):
            if block.encoded_name(row) == encoded:
                return block, row
        return None

    def get(self, name: str) -> Line | None:
        found = self._find(name) if self._count else None
        return found and found[0].line(found[1])

    def with_key(self, kind: str, key: int) -> Iterator[tuple[str, Line]]:
        return ((block.name(row), block.line(row)) for block, row in self._under(self._by_content[kind], key))

    def has_digests(self, digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Which of these some line may have."""
        index = np.asarray(self._by_content["digest"])
        if not self._count:
            return np.zeros(len(digests), bool)
        starts = digests >> np.uint64(33) << np.uint64(33)
        found = index[index.searchsorted(starts).clip(max=self._count - 1)]
        matches: NDArray[np.bool_] = found >> np.uint64(33) == digests >> np.uint64(33)
        return matches

    def where(self, choose: Callable[[Block], Any]) -> Iterator[tuple[Block, int]]:
        """The rows for which `choose` gives true, the newest first."""
        for block in reversed(self.blocks):
            chosen = np.flatnonzero(choose(block))[::-1].tolist()
            yield from ((block, row) for row in chosen if row not in block.dead)

    def changed(self, changes: Mapping[str, Line | None]) -> Table:
        """A new table, in which the changed lines are the newest. None removes a line."""
        stale: dict[Block, set[int]] = {}
        for block, row in filter(None, map(self._find, changes)):
            stale.setdefault(block, set()).add(row)
        blocks: list[Block] = []

        def add(block: Block) -> None:
            if blocks and len(blocks[-1].rows) + len(block.rows) <= _BLOCK_ROWS:
                last, block = blocks.pop().compacted(), block.compacted()
                block = Block.of(
                    last.encoded_names() + block.encoded_names(), np.concatenate((last.rows, block.rows))
                )
            blocks.append(block)

        for block in self.blocks:
            if block not in stale:
                add(block)
            elif len(stale[block]) < len(block):
                add(block.without(stale[block]))
        for block in blocks_of((name, line.packed()) for name, line in changes.items() if line is not None):
            add(block)
        return Table(blocks)


def blocks_of(packed: Iterable[tuple[str, bytes]]) -> Iterator[Block]:
    lines = iter(packed)
    while some := list(itertools.islice(lines, _BLOCK_ROWS)):
        names, rows = zip(*some, strict=True)
        yield Block.of(list(map(_encoded, names)), np.frombuffer(b"".join(rows), ROW))
