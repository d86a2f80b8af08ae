"""Base-128 integers, where they stand outside a protobuf message."""

from __future__ import annotations


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """Give the value at `position` and the position after it. A cut or endless one raises ValueError."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a varint does not end")


def read_varints(data: bytes | memoryview, count: int, position: int = 0) -> tuple[list[int], int]:
    """Give `count` values in a row, and the position after them."""
    run = bytes(data[position : position + count])
    if len(run) < count:
        raise ValueError(f"there is no room for {count} varints")
    if run.isascii():
        return list(run), position + count
    values = []
    for _ in range(count):
        value, position = read_varint(data, position)
        values.append(value)
    return values, position


def write_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
