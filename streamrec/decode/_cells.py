"""What specs use to build their columns from cells.

A cell is what one record stores for a feature, or one step of a feature list.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import Bytes


class BadCell(Exception):
    """Cell number `cell` does not fit its spec, or goes past `limit`."""

    def __init__(self, cell: int, reason: str, limit: int | None = None) -> None:
        super().__init__(cell, reason)
        self.cell = cell
        self.reason = reason
        self.limit = limit


def cell_of(splits: NDArray[np.int64], position: int) -> int:
    """The cell that holds the value at `position`."""
    return int(np.searchsorted(splits, position, "right")) - 1


def grouped(splits: NDArray[np.int64], size: int, what: str) -> NDArray[np.int64]:
    """The splits of the same cells, counted in groups of `size` values."""
    groups, spare = np.divmod(splits, size)
    if spare.any():
        cell = int(spare.nonzero()[0][0]) - 1
        raise BadCell(cell, f"expected a multiple of {size} {what}, found {splits[cell + 1] - splits[cell]}")
    return groups


def reshaped(values: Any, shape: tuple[int, ...]) -> Any:
    """An array, a `Bytes` or `EncodedImages` in another shape."""
    if isinstance(values, Bytes):
        return values._view(values._buffers, values._spans, shape)
    return values.reshape(shape)
