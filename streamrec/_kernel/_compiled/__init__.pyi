from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._kernel._message_types import Node, ParsedMessages
from streamrec._kernel._types import (
    Buffer,
    FileRange,
    Footers,
    Parsed,
    RangeRead,
    ScanStatus,
    Spans,
    Surveyed,
    Wanted,
    Written,
)

def cpu_paths() -> list[str]:
    """The paths that this CPU can run, best first."""

def cpu_path() -> str: ...
def use_cpu_path(name: str) -> None: ...
def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Uninitialised writable memory, which returns to a bounded free list when its last view dies."""

def keep_more(nbytes: int) -> None:
    """Raise the bound on freed memory that is kept for reuse, or with a negative number lower it again."""

def bytes_kept() -> int:
    """The size of that free list."""

def crc32c(data: Buffer, crc: int = 0) -> int: ...
def masked_crc32c(data: Buffer) -> int: ...
def scan_frames(
    buffer: Buffer,
    start: int,
    end: int,
    *,
    verify: bool,
    max_record_size: int,
    max_records: int = -1,
    base: int = 0,
) -> tuple[Spans, Footers, int, ScanStatus]:
    """Take whole frames from `start`. Gives their payloads and footers, where it stopped, and why.

    Header CRCs are always checked, and payload CRCs if `verify`. The buffer is at offset `base` of its file.
    """

def find_header(buffer: Buffer, start: int, end: int) -> int:
    """The first position whose 12 bytes are a valid header, or -1."""

def read_ranges(
    ranges: Sequence[FileRange], *, verify: bool, max_record_size: int, buffer_size: int, wait: bool
) -> tuple[tuple[NDArray[np.uint8], ...], Spans, Footers, list[RangeRead]]:
    """Read and check the frames that start in each range. A range stops early at anything unusual.

    A guess takes the first valid header of a length below 2**24. Unless `wait`, bytes that are not in the
    page cache are a BlockingIOError, on file systems that can tell.
    """

def read_cached(fd: int, view: Buffer, offset: int) -> int:
    """`preadv` with RWF_NOWAIT, which not every Python has. EOPNOTSUPP means that the system cannot do it."""

def gather(buffers: Sequence[Buffer], spans: Spans) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The values back to back, and their n + 1 offsets."""

def join_spans(parts: list[tuple[tuple[Any, ...], Spans]]) -> tuple[tuple[Any, ...], Spans]:
    """The values of all the parts, with only the buffers that they use. Neighbours may share buffers."""

def write_frames(buffers: Sequence[Buffer], spans: Spans) -> NDArray[np.uint8]:
    """Each value framed as a TFRecord."""

def first_invalid_utf8(buffers: Sequence[Buffer], spans: Spans) -> int:
    """The first value that is not UTF-8, or -1."""

def narrow(values: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Contiguous values as integers of up to 32 bits, or None if any does not fit."""

def resize(
    image: NDArray[Any], top: int, left: int, height: int, width: int, flip: bool, out: NDArray[Any]
) -> None:
    """Scale a window of `image` bilinearly to fill `out`, and mirror it if `flip`.

    Both are contiguous `(height, width, channels)` arrays of uint8, uint16 or float32. Integers are rounded.
    """

class Parser:
    """Reads Examples, or SequenceExamples. Features come before feature lists in `wanted`. Thread-safe."""

    def __init__(self, wanted: Sequence[Wanted], *, sequences: bool) -> None: ...
    def parse(self, buffers: Sequence[Buffer], spans: Spans, keep_going: bool = False) -> Parsed:
        """The columns of the records before the first misfit, or of all that fit if `keep_going`."""

class MessageParser:
    """Reads any protobuf message, given as the tree of its wanted fields. Thread-safe."""

    def __init__(self, tree: Sequence[Node]) -> None: ...
    def parse(self, buffers: Sequence[Buffer], spans: Spans, keep_going: bool = False) -> ParsedMessages:
        """The columns of the records before the first fault, or of all without one if `keep_going`."""

def survey(buffers: Sequence[Buffer], spans: Spans, *, context: bool, lists: bool | None) -> Surveyed:
    """Find the features (if `context`) and feature lists (if `lists`; None refuses records that have any).

    A name's first kind holds. A record that goes against it, or is another type of message, is left out.
    """

def encode_examples(columns: Sequence[Written], rows: int) -> tuple[NDArray[np.uint8], Spans]:
    """An Example for each row, or a SequenceExample where it has feature lists.

    Raises OverflowError(row) for one that is too large for protobuf.
    """

class Views:
    """The base of a batch: it gives each of `_columns` at the index `_rows`, or whole if that is None.

    Views by a slice are all made at the first lookup, and kept in `_views`. One by a number costs less to
    make again than to keep.
    """

    _columns: Mapping[str, Any]
    _rows: slice | int | None
    _views: Mapping[str, Any] | None

    def _own_columns(self) -> Mapping[str, Any]: ...
    def __getitem__(self, name: str) -> Any: ...
