from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamrec._kernel._types import Buffer, Fault, Parsed, ScanStatus, Spans, Surveyed, Wanted, Written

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
    buffer: Buffer, start: int, end: int, *, verify: bool, max_record_size: int, max_records: int = -1
) -> tuple[Spans, int, ScanStatus]:
    """Take whole frames from `start`. Gives their payloads, the start of the first frame not taken, and why.

    Header CRCs are always checked, and payload CRCs if `verify`.
    """

def find_header(buffer: Buffer, start: int, end: int) -> int:
    """The first position whose 12 bytes are a valid header, or -1."""

def scan_cached(
    fd: int, offset: int, length: int, buffer: NDArray[np.uint8], *, verify: bool, max_record_size: int
) -> tuple[Spans, int, int]:
    """Read from the page cache the frames that seem to start within `length` bytes of `offset`.

    The first is a guess: the first valid header of a length below 2**24. It stops before anything unusual,
    and never waits for storage. Gives the spans, and where in `buffer` the frames start and stop, or -1.
    """

def read_files(paths: Sequence[bytes], sizes: Sequence[int], seconds: float) -> list[bytes]:
    """The contents of the files, up to one that fails or has another size, or until `seconds` have passed."""

def gather(buffers: Sequence[Buffer], spans: Spans) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The values back to back, and their n + 1 offsets."""

def write_frames(buffers: Sequence[Buffer], spans: Spans) -> NDArray[np.uint8]:
    """Each value framed as a TFRecord."""

def first_invalid_utf8(buffers: Sequence[Buffer], spans: Spans) -> int:
    """The first value that is not UTF-8, or -1."""

class Parser:
    """Reads Examples, or SequenceExamples. Features come before feature lists in `wanted`. Thread-safe."""

    def __init__(self, wanted: Sequence[Wanted], *, sequences: bool) -> None: ...
    def parse(self, buffers: Sequence[Buffer], spans: Spans) -> Parsed | Fault:
        """The columns of the records, or the first one that does not fit."""

def survey(buffers: Sequence[Buffer], spans: Spans, *, context: bool, lists: bool | None) -> Surveyed:
    """Find the features (if `context`) and feature lists (if `lists`; None refuses records that have any).

    A name's first kind holds. A record that goes against it, or is another type of message, is left out.
    """

def encode_examples(columns: Sequence[Written], rows: int) -> tuple[NDArray[np.uint8], Spans]:
    """An Example for each row, or a SequenceExample where it has feature lists.

    Raises OverflowError(row) for one that is too large for protobuf.
    """
