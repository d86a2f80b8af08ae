"""What the kernel's parser of any protobuf message takes and gives. Its twin takes and gives the same."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

# An empty message is stored in two bytes, and takes a place in every column below it.
# These limits bound that growth.
MAX_GROWTH = 256
"""Bytes of columns that a stored byte may become before it draws on the two allowances below."""
RECORD_ALLOWANCE = 1 << 20
"""What the repeated fields of one record may take beyond MAX_GROWTH times its size."""
BATCH_ALLOWANCE = 256 << 20
"""What all records of one call may take beyond MAX_GROWTH times their sizes."""
FRAME_SIZE = 16
"""What a record's size is raised by in a batch's sum, so that an empty record has a share too."""

_SPAN_SIZE = 24
_SPLIT_SIZE = 8


class Wire(IntEnum):
    """Protobuf's wire types."""

    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    START_GROUP = 3
    END_GROUP = 4
    FIXED32 = 5


class Holds(IntEnum):
    """What a field's stored value stands for."""

    NUMBER = 0  # Its low bytes are the value.
    ZIGZAG = 1
    BOOL = 2
    BYTES = 3
    STRING = 4
    SERIALIZED = 5  # A message that is kept as bytes. Merging two of them is joining their bytes.
    MESSAGE = 6
    MAP = 7  # A repeated message whose first child is its key.


class Node(NamedTuple):
    """A field at one place in a message's tree.

    A tree is a list in which each node is followed by its descendants. Node 0 is the record itself, which is
    a repeated message without a number. A node has one row for each item of its nearest repeated ancestor.
    """

    parent: int
    number: int
    wire: Wire
    holds: Holds
    dtype: str | None = None  # Of a number.
    repeated: bool = False
    oneof: int = 0  # The first node of its oneof, or 0 if it is in none.
    default: bytes = b""  # A string, or a number in little-endian order. Empty stands for zero.
    allowed: tuple[int, ...] | None = None  # A closed enum's numbers. Any other is like an unknown field.
    wanted: bool = True  # False if it is read only for its effect on others, as a map's key or in a oneof.

    @property
    def value_size(self) -> int:
        """What a value takes in its column, apart from the bytes of a string."""
        if self.holds >= Holds.MESSAGE:
            return 0
        return _SPAN_SIZE if self.dtype is None else np.dtype(self.dtype).itemsize


def costs_of(nodes: Sequence[Node]) -> list[int]:
    """For each node, the bytes of columns that one value or item takes if its repeated fields are empty."""
    costs = [node.value_size + (not node.repeated) for node in nodes]
    for index in range(len(nodes) - 1, 0, -1):
        costs[nodes[index].parent] += _SPLIT_SIZE if nodes[index].repeated else costs[index]
    return costs


class Flaw(IntEnum):
    """Why a record is refused."""

    MALFORMED = 1
    NOT_UTF8 = 2
    TOO_LARGE = 3
    CROWDED = 4  # It fits alone, but takes the call past BATCH_ALLOWANCE. No later record is read.


class MessageFault(NamedTuple):
    """A refused record, with the innermost node at fault and the place of that field's tag in the payload."""

    row: int
    flaw: Flaw
    node: int
    position: int


class ParsedMessages(NamedTuple):
    """The parts of the columns. The first three lists have an item for each node, which may be None."""

    values: list[Any]  # Of a wanted leaf: an array, or `(buffers, spans)`.
    valid: list[Any]  # Of a wanted singular field: whether each row has it.
    splits: list[Any]  # Of a repeated field: where each row's items start, and where the last one's end.
    faults: list[MessageFault]  # The records that were left out, in order.
    mistyped: list[int]  # The nodes whose number was met with another wire type, and stepped over.
