"""What the compiled kernel and its plain twin both take and give."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Buffer: TypeAlias = "bytes | bytearray | memoryview | NDArray[Any]"
Spans: TypeAlias = NDArray[np.int64]
"""C-contiguous, of shape (n, 3): buffer number, start and length, into a tuple of buffers."""
Footers: TypeAlias = NDArray[np.int64]
"""Of shape (n, 2): the offset in its file at which each frame ends, and its payload's masked CRC."""
FileRange: TypeAlias = tuple[int | bytes, int, int, int, bool]
"""A descriptor or a path; a start and an end; the file's size; and whether to guess the first frame."""
RangeRead: TypeAlias = tuple[int, int, int, int, float]
"""How many frames a range gave; where they start and stop; and the file's size and mtime after the read.

The start and stop are -1 if a guess found no header. The size is -1 if the file could not be opened.
"""


class ScanStatus(IntEnum):
    """Why `scan_frames` stopped."""

    INCOMPLETE = 0
    FULL = 1
    BAD_HEADER = 2
    BAD_PAYLOAD = 3
    TOO_LARGE = 4


MAX_FEATURES = 100_000
"""Distinct names that one survey takes."""
MAX_STEP_FILL = 256 << 20
"""Bytes of defaults and nulls for one column's steps. Two stored bytes can stand for a step of any size."""
MAX_RECORD_VALUES = 1 << 30
"""Bytes of integers and strings from one record, where an integer counts 8 and any string 64."""
MAX_MESSAGE_SIZE = 2**31 - 1
"""Protobuf's own bound."""
MIN_SHARED_SIZE = 1024
"""A column's byte strings stay in their buffers if they average this much and are 1/8 of the payloads."""


class Kind(IntEnum):
    """The list that a Feature holds, by its field number."""

    BYTES = 1
    FLOAT = 2
    INT64 = 3


class Absence(IntEnum):
    """What becomes of a feature that is absent or has no kind."""

    REFUSE = 0
    EMPTY = 1
    DEFAULT = 2
    NULL = 3  # Zeros, marked as not valid.
    NULL_IF_EMPTY = 4  # The same, and for an empty list too.


class Wanted(NamedTuple):
    """A feature to parse into a column."""

    name: bytes
    kind: Kind
    shape: tuple[int, ...] | None  # None for any number of values.
    absence: Absence
    default: bytes = b""  # A serialized Feature.
    stepped: bool = False  # A feature list: all the above holds for each of its steps.
    packed: bool = False  # Byte strings are always copied out, back to back.


class Problem(IntEnum):
    """Why a record is refused."""

    MALFORMED = 1
    MISSING = 2
    WRONG_KIND = 3
    WRONG_COUNT = 4
    IN_LISTS = 5  # Wanted from an Example, but stored among a SequenceExample's feature lists.
    TOO_MUCH_FILL = 6
    HAS_LISTS = 7
    FOREIGN = 8
    TOO_MANY_FEATURES = 9
    TOO_MANY_VALUES = 10


class Fault(NamedTuple):
    """A refused record. `found` is the kind or count, where that is the problem."""

    row: int
    problem: Problem
    name: bytes | None = None
    stepped: bool = False
    found: int = 0
    step: int = -1


class Parsed(NamedTuple):
    """The parts of the columns. Each list has an item for each `Wanted`, which is None where it has no use.

    A cell is a record's feature, or a step of its feature list.
    """

    values: list[Any]  # An array, or `(buffers, spans)`.
    cells: list[int]
    valid: list[Any]  # A boolean a cell.
    cell_splits: list[Any]  # Where each cell's values start.
    step_splits: list[Any]  # Where each record's steps start.
    faults: list[Fault]  # The records that were left out, in order.


class Surveyed(NamedTuple):
    """The names that have a kind, sorted, and the records that were left out."""

    features: tuple[tuple[bytes, int], ...]
    lists: tuple[tuple[bytes, int], ...]
    faults: list[Fault]


class Written(NamedTuple):
    """A column to encode. A cell is a row's feature, or a step of its feature list."""

    name: bytes
    kind: Kind
    values: Any  # A flat C-contiguous array of int64 or float32, or `(buffers, spans)`.
    splits: NDArray[np.int64]  # Where each cell's values start, and where the last one's end.
    valid: NDArray[np.bool_] | None  # The name is left out of the rows where this is false.
    step_splits: NDArray[np.int64] | None = None  # Of a feature list: where each row's steps start.
    step_valid: NDArray[np.bool_] | None = None  # A step has no kind where this is false.
