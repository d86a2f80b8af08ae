"""The text index of NVIDIA DALI and the `tfrecord` package: a line `<offset> <size>` for each frame."""

from __future__ import annotations

import io
from array import array

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import CorruptError
from streamrec.records._header import FRAME_OVERHEAD, HEADER_SIZE, payload_length
from streamrec.storage._blocking import RandomFile

_LARGEST = 1 << 62


def parse_text_index(data: bytes, path: str) -> NDArray[np.int64]:
    """Rows of (offset, size), in the order listed. They may be any subset of a file's frames."""
    numbers = array("q")
    for line_number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace"), 1):
        if line.isspace():
            continue
        try:
            offset, size = map(int, line.split())
        except ValueError:
            offset = size = -1
        if not (0 <= offset < _LARGEST and 0 < size < _LARGEST):
            reason = f"line {line_number} of the index is not '<offset> <size>': {line[:40].rstrip()!r}"
            raise CorruptError(reason, path=path)
        # The tools list a cut last record with the size that it has. Reading it will say so.
        numbers.extend((offset, max(size, FRAME_OVERHEAD)))
    return np.array(numbers, np.int64).reshape(-1, 2)


def check_text_index(rows: NDArray[np.int64], path: str, file: RandomFile) -> None:
    """Raise CorruptError if the index at `path` is not of `file`, or stops before the file does."""
    for offset, size in rows[:1].tolist() + rows[-1:].tolist():
        length = payload_length(file.read_at(offset, HEADER_SIZE))
        is_cut_tail = offset < file.size <= offset + size
        if length != size - FRAME_OVERHEAD and not is_cut_tail:
            raise CorruptError(f"the index is stale, or belongs to another file than {file.path}", path=path)
    # A chosen subset has gaps or another order. An index that was cut, or whose file grew, has neither.
    bounds = np.concatenate([[0], rows.sum(axis=1)])
    is_prefix = np.array_equal(rows[:, 0], bounds[:-1])
    if is_prefix and payload_length(file.read_at(int(bounds[-1]), HEADER_SIZE)) is not None:
        reason = (
            f"the index ends after {len(rows)} records, and {file.path} has more: it was cut short, or the"
            " file has grown. `streamrec index --format dali` writes a new one"
        )
        raise CorruptError(reason, path=path)


def format_text_index(offsets: NDArray[np.int64]) -> bytes:
    """The index of the frames between consecutive `offsets`."""
    return b"".join(
        b"%d %d\n" % row for row in zip(offsets.tolist(), np.diff(offsets).tolist(), strict=False)
    )
