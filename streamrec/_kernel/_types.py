"""What the compiled kernel and its plain twin both take and give."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Buffer: TypeAlias = "bytes | bytearray | memoryview | NDArray[Any]"
Spans: TypeAlias = NDArray[np.int64]
"""C-contiguous, of shape (n, 3): buffer number, start and length, into a tuple of buffers."""


class ScanStatus(IntEnum):
    """Why `scan_frames` stopped."""

    INCOMPLETE = 0
    FULL = 1
    BAD_HEADER = 2
    BAD_PAYLOAD = 3
    TOO_LARGE = 4
