"""Refusing a small compressed file whose message would take gigabytes once it is parsed.

An empty message is stored in two bytes and parsed into hundreds, and gzip shrinks a run of them a
thousandfold. The inflated size cannot tell that from a large constant of zeros, but the number of fields can.
"""

from __future__ import annotations

from typing import Any

from streamrec._errors import LimitError
from streamrec._proto._parse import MAX_DEPTH
from streamrec.decode._varint import read_varint

_FIELDS_ALWAYS_ALLOWED = 1 << 20
_FIELDS_A_STORED_BYTE = 8
_PACKED_BYTES_A_FIELD = 16  # Packed integers grow eightfold, so this many cost as much as a message.
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.


def check_text(data: bytes, stored_size: int, path: str) -> None:
    """Raise LimitError if the text has too many fields for the size of the file that it was inflated from."""
    limit, marks = _limit(stored_size), 0
    if len(data) > limit:
        for mark in b"\n\r{<,\"'":
            marks += data.count(mark)
            if marks > 3 * limit:  # A field is a line, with up to two quotes.
                raise _too_many(limit, path)


def check_binary(data: bytes, message_class: Any, stored_size: int, path: str) -> None:
    """`check_text` for the binary form. Malformed data is left for the parser to refuse."""
    limit = _limit(stored_size)
    if len(data) > 2 * limit and _count(data, 0, len(data), message_class.DESCRIPTOR, limit, 0) > limit:
        raise _too_many(limit, path)


def _limit(stored_size: int) -> int:
    return _FIELDS_ALWAYS_ALLOWED + _FIELDS_A_STORED_BYTE * stored_size


def _too_many(limit: int, path: str) -> LimitError:
    reason = f"the content has more than {limit} fields, the limit for a gzip file of its size; decompress it"
    return LimitError(f"{reason} first if it is a real graph", limit=limit, path=path)


def _count(data: bytes, position: int, end: int, descriptor: Any, most: int, depth: int) -> int:
    """The number of fields in a range, nested ones too. Counting stops once it passes `most`."""
    fields, count = descriptor.fields_by_number, 0
    while position < end and count <= most and depth <= MAX_DEPTH:
        count += 1
        try:
            tag, value = data[position], data[position + 1]
            if tag < 0x80 and value < 0x80 and tag & 7 in (0, 2):  # The usual case, without a call.
                position += 2
            else:
                tag, position = read_varint(data, position)
                if tag & 7 not in (0, 2):
                    position += _FIXED_SIZES.get(tag & 7, 0)
                    continue
                value, position = read_varint(data, position)
        except (IndexError, ValueError):
            break
        if tag & 7 and value:
            start, position = position, position + value
            if position > end or not (field := fields.get(tag >> 3)):
                continue
            if field.message_type:
                count += _count(data, start, position, field.message_type, most - count, depth + 1)
            elif field.cpp_type not in (field.CPPTYPE_STRING, field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
                count += value // _PACKED_BYTES_A_FIELD
    return count
