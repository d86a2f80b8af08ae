"""A bound on the memory that a serialized message takes once it is parsed.

A listed integer can take one byte in a record and eight in memory, and an empty string or message takes two
bytes and dozens. Compression hides millions in a few kilobytes, so a large message is measured first.
"""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import numpy as np

from streamrec._errors import LimitError
from streamrec.decode._varint import read_varint

MAX_LISTED_SIZE = 1 << 30
MAX_SMALL_FIELDS = 1 << 19
STRING_SIZE = 64  # What a string takes in memory apart from its bytes.
_INTEGER_SIZE = 8

_UNMEASURED = 1 << 20  # A message of this size cannot reach a limit.
_SMALL_FIELD = 64
_MAX_DEPTH = 100  # Protobuf refuses what is deeper.
_STRINGS_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 20


def check_parsed_size(
    data: bytes | memoryview, message_class: Any, limit: int = 0, option: str | None = None
) -> None:
    """Raise LimitError if `data` would take too much memory as a `message_class`.

    `limit`, the value of `option`, counts where it is above MAX_LISTED_SIZE. Malformed data is left to the
    parser, which stops at the same place.
    """
    if len(data) > _UNMEASURED:
        with contextlib.suppress(_Malformed):
            _Meter(memoryview(data), limit, option).walk(0, len(data), message_class.DESCRIPTOR, 0)


def check_listed_size(size: int, limit: int, option: str | None) -> None:
    limit = max(limit, MAX_LISTED_SIZE)
    if size > limit:
        reason = f"the record lists more integers or strings than fit the limit of {limit} bytes"
        raise LimitError(reason + (f"; {option} raises it" if option else ""), limit=limit, option=option)


class _Malformed(Exception):
    pass


class _Meter:
    def __init__(self, data: memoryview, limit: int, option: str | None) -> None:
        self._data = data
        self._limit = limit
        self._option = option
        self._listed = 0
        self._small_fields = 0

    def walk(self, position: int, end: int, descriptor: Any, depth: int) -> None:
        fields = descriptor.fields_by_number
        groups = 0
        while position < end:
            first = position
            tag, start, position = self._field_at(position, end, depth)
            if position - first < _SMALL_FIELD:
                self._count_small_field()
            groups += (tag & 7 == 3) - (tag & 7 == 4)  # What a group holds is unknown to every message here.
            field = fields.get(tag >> 3)
            if field is None or tag & 7 != 2 or groups:
                continue
            if field.type == field.TYPE_MESSAGE:
                self.walk(start, position, field.message_type, depth + 1)
            elif field.type in (field.TYPE_BYTES, field.TYPE_STRING):
                self._add(STRING_SIZE)
                if tag < 0x80 and self._small_fields % 16 == 1:
                    position = self._skip_short_strings(tag, position, end)
            elif field.default_value == [] and field.type not in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
                self._count_varints(start, position)  # The default says that the field is repeated.

    def _field_at(self, position: int, end: int, depth: int) -> tuple[int, int, int]:
        """A field's tag, and the start and end of its value."""
        try:
            tag, start = read_varint(self._data, position)
            if tag & 7 in (0, 2):
                value, stop = read_varint(self._data, start)
                start, stop = (stop, stop + value) if tag & 7 else (start, stop)
            else:
                stop = start + {1: 8, 3: 0, 4: 0, 5: 4}[tag & 7]
        except (ValueError, KeyError):
            raise _Malformed from None
        if tag < 8 or stop > end or depth > _MAX_DEPTH:
            raise _Malformed
        return tag, start, stop

    def _count_small_field(self) -> None:
        self._small_fields += 1
        if self._small_fields > MAX_SMALL_FIELDS:
            reason = f"the record has more than the limit of {MAX_SMALL_FIELDS} small fields"
            raise LimitError(reason, limit=MAX_SMALL_FIELDS)

    def _skip_short_strings(self, tag: int, position: int, end: int) -> int:
        while found := _short_strings(tag).match(self._data, position, end):
            self._add(_STRINGS_AT_ONCE * STRING_SIZE)
            position = found.end()
        return position

    def _count_varints(self, start: int, end: int) -> None:
        for first in range(start, end, _BYTES_AT_ONCE):
            piece = np.frombuffer(self._data[first : min(first + _BYTES_AT_ONCE, end)], np.uint8)
            self._add(_INTEGER_SIZE * int(np.count_nonzero(piece < 0x80)))

    def _add(self, size: int) -> None:
        self._listed += size
        check_listed_size(self._listed, self._limit, self._option)


@functools.cache
def _short_strings(tag: int) -> re.Pattern[bytes]:
    """Matches a run of fields with this tag and a length of one byte, far faster than a loop would."""
    sized = b"|".join(b"\\x%02x.{%d}" % (size, size) for size in range(0x80))
    return re.compile(b"(?:\\x%02x(?:%s)){%d}+" % (tag, sized, _STRINGS_AT_ONCE), re.DOTALL)
