"""The text index of NVIDIA DALI and the `tfrecord` package: a line `<offset> <size>` for each frame."""

from __future__ import annotations

import io
from array import array

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import CorruptError
from streamrec.records._header import FRAME_OVERHEAD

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


def format_text_index(offsets: NDArray[np.int64]) -> bytes:
    """The index of the frames between consecutive `offsets`."""
    return b"".join(
        b"%d %d\n" % row for row in zip(offsets.tolist(), np.diff(offsets).tolist(), strict=False)
    )
