"""The sorted key-value table that holds a V2 index, or the whole of a V1 shard.

    file   = data blocks, metaindex block, index block, footer
    footer = metaindex handle, index handle, padding to 40 bytes, magic
    handle = varint offset, varint size; after the block come a type byte and a masked CRC of both
    block  = entries, u32 restart offsets, u32 their count
    entry  = varints shared, unshared, value size; the rest of the key; the value

The index block maps a key at or after each data block's last one to that block's handle.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from streamrec import _kernel
from streamrec._errors import CorruptError, LimitError, TruncatedError
from streamrec.checkpoint._files import read_exactly
from streamrec.decode._varint import read_varint, read_varints
from streamrec.decode._whole_file import other_format
from streamrec.storage._blocking import RandomFile

MAX_BLOCK_SIZE = 1 << 31  # A block holds whole messages, and protobuf's stop here.
MAX_KEY_GROWTH = 64  # Keys share prefixes, so a small block could spell huge ones. TensorFlow stays under 16.

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5
_RAW, _SNAPPY = 0, 1
_SNAPPY_BEST_RATIO = 22  # Three bytes can repeat 64.


class Handle(NamedTuple):
    offset: int
    size: int


def is_table(file: RandomFile) -> bool:
    return file.size >= _FOOTER_SIZE and file.read_at(file.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


class Table:
    """Where the blocks of a file are. It holds no file open: each call takes one."""

    def __init__(self, file: RandomFile) -> None:
        if not is_table(file):
            other = other_format(file.read_at(0, _FOOTER_SIZE))
            reason = f" but {other}" if other else ", or one that is cut short: no table ends here"
            raise CorruptError(f"not a checkpoint{reason}", path=file.path)
        self._separators: list[bytes] = []
        self.blocks: list[Handle] = []
        footer_start = file.size - _FOOTER_SIZE
        try:
            index = Handle(*read_varints(file.read_at(footer_start, _FOOTER_SIZE), 4)[0][2:])
            for separator, value in read_block(file, index):
                self._separators.append(separator)
                self.blocks.append(Handle(*read_varints(bytes(value), 2)[0]))
        except ValueError:
            raise CorruptError("a table handle is malformed", path=file.path, offset=footer_start) from None
        end = 0
        for block in [*self.blocks, index]:
            if block.offset < end:
                raise CorruptError("the table's blocks overlap", path=file.path, offset=block.offset)
            end = block.offset + block.size + _TRAILER_SIZE

    def items(self, file: RandomFile) -> Iterator[tuple[bytes, bytes]]:
        """Every key and value, in order."""
        previous = None
        for block in self.blocks:
            for key, value in read_block(file, block):
                if previous is not None and key <= previous:
                    raise CorruptError(
                        "the table's keys are out of order", path=file.path, offset=block.offset
                    )
                previous = key
                yield key, bytes(value)

    def block_of(self, key: bytes) -> Handle | None:
        """The only block that can hold the key."""
        position = bisect.bisect_left(self._separators, key)
        return self.blocks[position] if position < len(self.blocks) else None


def header_of(items: Iterator[tuple[bytes, bytes]], path: str) -> bytes:
    """Take the first item, which in both formats has the empty key and describes the file."""
    key, value = next(items, (None, b""))
    if key != b"":
        raise CorruptError("a table, but not a checkpoint: it has no header", path=path)
    return value


def stored_checksum(file: RandomFile, block: Handle) -> bytes:
    return file.read_at(block.offset + block.size, _TRAILER_SIZE)


def read_block(file: RandomFile, block: Handle) -> Iterator[tuple[bytes, memoryview]]:
    """The entries of a block, once its CRC is checked."""
    data, size = _contents(file, block)
    view = memoryview(data)[:size]
    end = size - 4 - 4 * int.from_bytes(view[-4:], "little")
    key, position, key_budget = b"", 0, MAX_KEY_GROWTH * size
    while position < end:
        try:
            (shared, unshared, value_size), start = read_varints(data, 3, position)
        except ValueError:
            break
        position = start + unshared + value_size
        if shared > len(key) or position > end:
            position = -1
            break
        key = key[:shared] + data[start : start + unshared]
        if (key_budget := key_budget - len(key)) < 0:
            reason = f"a table block's keys are past the limit of {MAX_KEY_GROWTH} times its size"
            raise LimitError(reason, limit=MAX_KEY_GROWTH, path=file.path, offset=block.offset)
        yield key, view[start + unshared : position]
    if position != end:
        raise CorruptError("a table block is malformed", path=file.path, offset=block.offset)


def _contents(file: RandomFile, block: Handle) -> tuple[bytes, int]:
    """Bytes that start with the block, and its size. Cutting off the trailer would copy a whole V1 tensor."""
    _check_size(block.size, file, block)
    stored_size = block.size + _TRAILER_SIZE
    if block.offset + stored_size > file.size:
        reason = f"a table block of {block.size} bytes runs past the end of the file"
        raise TruncatedError(reason, path=file.path, offset=block.offset)
    data = read_exactly(file, block.offset, stored_size)
    if _kernel.masked_crc32c(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
        raise CorruptError("a table block fails its checksum", path=file.path, offset=block.offset)
    if (kind := data[block.size]) not in (_RAW, _SNAPPY):
        raise CorruptError(
            f"a table block has unknown compression {kind}", path=file.path, offset=block.offset
        )
    if kind == _RAW:
        return data, block.size
    data = _unsnappy(memoryview(data)[: block.size], file, block)
    return data, len(data)


def _unsnappy(data: memoryview, file: RandomFile, block: Handle) -> bytes:
    import cramjam

    try:
        if (size := read_varint(data, 0)[0]) <= _SNAPPY_BEST_RATIO * len(data):
            _check_size(size, file, block)
            return bytes(cramjam.snappy.decompress_raw(data))
    except (ValueError, cramjam.DecompressionError):
        pass
    raise CorruptError("a table block is not valid Snappy data", path=file.path, offset=block.offset)


def _check_size(size: int, file: RandomFile, block: Handle) -> None:
    if size > MAX_BLOCK_SIZE and block.size <= file.size:
        reason = f"a table block of {size} bytes is past the limit of {MAX_BLOCK_SIZE}"
        raise LimitError(reason, limit=MAX_BLOCK_SIZE, path=file.path, offset=block.offset)
