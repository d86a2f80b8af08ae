"""Any protobuf message to columns: each record becomes nested dicts, which are then laid out by field.

It reads the wire format itself, since the protobuf library can neither step over fields nor say where one
is malformed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from streamrec._kernel import _message_types as limits
from streamrec._kernel import _types
from streamrec._kernel._message_types import Flaw, Holds, MessageFault, Node, ParsedMessages, Wire, costs_of
from streamrec._kernel._types import Buffer, Spans

_Message: TypeAlias = dict[int, Any]
"""The present fields, by node: a value, a `_Message`, a list of either, or a map's entries by key."""

_FIXED_SIZES: dict[int, int] = {Wire.FIXED64: 8, Wire.FIXED32: 4}
_MAX_GROUP_DEPTH = 100
_UNKNOWN_ENUM = -1  # The key that marks a `_Message` in which a closed enum had a number that it lacks.


class _Unreadable(Exception):
    """The wire format is broken. Whoever knows the field turns this into a `_Refused`."""


class _Refused(Exception):
    """Its arguments are the flaw, the node and the position."""


class MessageParser:
    def __init__(self, tree: Sequence[Node]) -> None:
        self.nodes = tuple(tree)
        self.costs = costs_of(self.nodes)
        self.children: list[dict[int, int]] = [{} for _ in self.nodes]
        for index, node in enumerate(self.nodes[1:], 1):
            self.children[node.parent][node.number] = index

    def parse(self, buffers: Sequence[Buffer], spans: Spans, keep_going: bool = False) -> ParsedMessages:
        views = [memoryview(buffer).cast("B") for buffer in buffers]  # type: ignore[arg-type]
        records: list[_Message] = []
        faults = []
        mistyped: set[int] = set()
        allowance = limits.BATCH_ALLOWANCE
        for row, (number, start, length) in enumerate(spans.tolist()):
            reader = _RecordReader(self, bytes(views[number][start : start + length]), mistyped)
            record: _Message = {}
            try:
                reader.read_message(0, record, 0, length)
                share = limits.MAX_GROWTH * (length + limits.FRAME_SIZE)
                allowance -= max(0, self.costs[0] + reader.taken - share)
                if allowance < 0:
                    raise _Refused(Flaw.CROWDED, 0, 0)
                records.append(record)
            except _Refused as refused:
                faults.append(MessageFault(row, *refused.args))
                if allowance < 0 or not keep_going:
                    break
        width = len(self.nodes)
        parsed = ParsedMessages([None] * width, [None] * width, [None] * width, faults, sorted(mistyped))
        self._lay_out(0, records, parsed)
        return parsed

    def _lay_out(self, parent: int, messages: list[_Message], parsed: ParsedMessages) -> None:
        for index in self.children[parent].values():
            node = self.nodes[index]
            if not node.wanted:
                continue
            if node.repeated:
                rows = [message.get(index, {}) for message in messages]
                parsed.splits[index] = np.cumsum([0, *map(len, rows)], dtype=np.int64)
                values = [item for row in rows for item in (row.values() if node.holds == Holds.MAP else row)]
            else:
                parsed.valid[index] = np.array([index in message for message in messages], bool)
                default = _default_of(node)
                values = [message.get(index, default) for message in messages]
            if node.holds >= Holds.MESSAGE:
                self._lay_out(index, values, parsed)
            elif node.dtype is not None:
                parsed.values[index] = np.array(values, f"u{node.value_size}").view(node.dtype)
            else:
                offsets = itertools.pairwise(itertools.accumulate(map(len, values), initial=0))
                spans = np.array([(0, start, stop - start) for start, stop in offsets], np.int64)
                parsed.values[index] = (np.frombuffer(b"".join(values), np.uint8),), spans.reshape(-1, 3)


def _default_of(node: Node) -> Any:
    if node.holds >= Holds.MESSAGE:
        return {}
    return node.default if node.dtype is None else int.from_bytes(node.default, "little")


class _RecordReader:
    """Reads one record. A number is held as the unsigned integer that has its bits."""

    def __init__(self, parser: MessageParser, data: bytes, mistyped: set[int]) -> None:
        self._parser = parser
        self._nodes = parser.nodes
        self._data = data
        self._mistyped = mistyped
        self._limit = min(_types.MAX_RECORD_VALUES, limits.RECORD_ALLOWANCE + limits.MAX_GROWTH * len(data))
        self.taken = 0

    def read_message(self, parent: int, message: _Message, position: int, end: int) -> tuple[int, int]:
        """Merge fields into `message`. Gives where they end, and where a group's closing tag does."""
        is_group = self._nodes[parent].wire == Wire.START_GROUP
        while position < end:
            start, at_fault = position, parent
            try:
                number, wire, position = self._tag(position, end)
                if is_group and wire == Wire.END_GROUP and number == self._nodes[parent].number:
                    return start, position
                index = self._parser.children[parent].get(number, 0)
                node = self._nodes[index]
                is_packed = wire == Wire.DELIMITED and node.repeated and node.dtype is not None
                if index and (wire == node.wire or is_packed):
                    at_fault = index
                    read = self._read_packed if is_packed else self._read_value
                    position = read(index, message, start, position, end)
                elif number:
                    position = self._step_over(number, wire, position, end, 0)
                    self._mistyped.update([index] if index else [])
                else:
                    raise _Unreadable
            except _Unreadable:
                raise _Refused(Flaw.MALFORMED, at_fault, start) from None
        if is_group:
            raise _Refused(Flaw.MALFORMED, parent, end)
        return end, end

    def _read_value(self, index: int, message: _Message, start: int, position: int, end: int) -> int:
        node = self._nodes[index]
        if node.dtype is not None:
            number, position = self._number(node, position, end)
            if number is None:
                message[_UNKNOWN_ENUM] = True
            else:
                self._begin(index, message, start)
                self._store(index, message, number)
            return position
        if node.wire == Wire.DELIMITED:
            position, end = self._delimited(position, end)
        self._begin(index, message, start)
        if node.holds >= Holds.MESSAGE:
            inner = {} if node.repeated else message.get(index, {})
            _, after = self.read_message(index, inner, position, end)
            self._store(index, message, inner)
            return after
        stop, after = (
            self.read_message(index, {}, position, end) if node.wire != Wire.DELIMITED else (end, end)
        )
        value = self._data[position:stop]
        if node.holds == Holds.STRING:
            try:
                value.decode()
            except UnicodeDecodeError:
                raise _Refused(Flaw.NOT_UTF8, index, start) from None
        if node.holds == Holds.SERIALIZED and not node.repeated:
            message.setdefault(index, bytearray()).extend(value)
        else:
            self._store(index, message, value)
        return after

    def _read_packed(self, index: int, message: _Message, start: int, position: int, end: int) -> int:
        node = self._nodes[index]
        position, end = self._delimited(position, end)
        if node.wire == Wire.VARINT:
            count = sum(byte < 0x80 for byte in self._data[position:end])
        else:
            count, spare = divmod(end - position, node.value_size)
            if spare:
                raise _Unreadable
        self._take(count * node.value_size, index, start)
        while position < end:
            number, position = self._number(node, position, end)
            if number is not None:
                self._store(index, message, number)
        return end

    def _begin(self, index: int, message: _Message, start: int) -> None:
        """Count the memory of a new item, or clear the member of a oneof that this field replaces."""
        node = self._nodes[index]
        if node.repeated:
            self._take(self._parser.costs[index], index, start)
        elif node.oneof:
            for other in [other for other in message if other not in (index, _UNKNOWN_ENUM)]:
                if self._nodes[other].oneof == node.oneof:
                    del message[other]
                    self._take(self._parser.costs[other], index, start)

    def _take(self, size: int, index: int, start: int) -> None:
        self.taken += size
        if self.taken > self._limit:
            raise _Refused(Flaw.TOO_LARGE, index, start)

    def _store(self, index: int, message: _Message, value: Any) -> None:
        node = self._nodes[index]
        if not node.repeated:
            message[index] = value
        elif node.holds != Holds.MAP:
            message.setdefault(index, []).append(value)
        elif _UNKNOWN_ENUM not in value:
            entries = message.setdefault(index, {})
            key = value.get(index + 1, _default_of(self._nodes[index + 1]))
            entries.pop(key, None)
            entries[key] = value

    def _number(self, node: Node, position: int, end: int) -> tuple[int | None, int]:
        """A number, or None for one that a closed enum lacks, and the position after it."""
        if node.wire != Wire.VARINT:
            stop = _within(position + node.value_size, end)
            return int.from_bytes(self._data[position:stop], "little"), stop
        value, position = self._varint(position, end)
        if node.holds == Holds.BOOL:
            return int(value != 0), position
        modulus = 1 << 8 * node.value_size
        value %= modulus
        if node.holds == Holds.ZIGZAG:
            value = (value >> 1 ^ -(value & 1)) % modulus
        if node.allowed is not None and value - (value >> 31 << 32) not in node.allowed:
            return None, position
        return value, position

    def _step_over(self, number: int, wire: int, position: int, end: int, depth: int) -> int:
        if wire == Wire.VARINT:
            return self._varint(position, end)[1]
        if wire == Wire.DELIMITED:
            return self._delimited(position, end)[1]
        if wire in _FIXED_SIZES:
            return _within(position + _FIXED_SIZES[wire], end)
        if wire != Wire.START_GROUP or depth == _MAX_GROUP_DEPTH:
            raise _Unreadable
        while True:
            inner, wire, position = self._tag(position, end)
            if (inner, wire) == (number, Wire.END_GROUP):
                return position
            position = self._step_over(inner, wire, position, end, depth + 1)

    def _tag(self, position: int, end: int) -> tuple[int, int, int]:
        tag, position = self._varint(position, min(end, position + 5))
        if tag >> 32:
            raise _Unreadable
        return tag >> 3, tag & 7, position

    def _delimited(self, position: int, end: int) -> tuple[int, int]:
        length, position = self._varint(position, end)
        return position, _within(position + length, end)

    def _varint(self, position: int, end: int) -> tuple[int, int]:
        value = 0
        for count, byte in enumerate(self._data[position : min(end, position + 10)]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value % (1 << 64), position + count + 1
        raise _Unreadable


def _within(position: int, end: int) -> int:
    if position > end:
        raise _Unreadable
    return position
