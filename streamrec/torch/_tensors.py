"""Columns as tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from streamrec.decode import _columns


class Ragged(NamedTuple):
    """Rows of varying length: row `i` is `values[row_splits[i]:row_splits[i + 1]]`."""

    values: Any
    row_splits: torch.Tensor

    def row_lengths(self) -> torch.Tensor:
        """The number of values in each row."""
        return self.row_splits.diff()

    def to_padded(self, fill: float = 0, length: int | None = None) -> torch.Tensor:
        """A tensor `(rows, length, ...)`. `length` defaults to the longest row's; longer rows are cut."""
        values = self.values.to_padded(fill) if isinstance(self.values, Ragged) else self.values
        lengths = self.row_lengths()
        if length is None:
            length = int(lengths.max()) if len(lengths) else 0
        steps = torch.arange(length, device=lengths.device)
        filled = steps < lengths[:, None]
        padded: torch.Tensor = values.new_full((len(lengths), length, *values.shape[1:]), fill)
        padded[filled] = values[(self.row_splits[:-1, None] + steps)[filled]]
        return padded

    def to(self, device: Any, non_blocking: bool = False) -> Ragged:
        """A copy on `device`."""
        return Ragged(*(part.to(device, non_blocking=non_blocking) for part in self))


class Masked(NamedTuple):
    """Rows that may be null: `values` has every row, and the boolean `valid` says which are real."""

    values: Any
    valid: torch.Tensor

    def to(self, device: Any, non_blocking: bool = False) -> Masked:
        """A copy on `device`."""
        return Masked(*(part.to(device, non_blocking=non_blocking) for part in self))


def to_tensors(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of a batch as tensors that share their memory. Bytes and strings become lists."""
    return {name: column_to_tensors(column) for name, column in batch.items()}


def column_to_tensors(column: _columns.Column) -> Any:
    if isinstance(column, np.ndarray):
        return array_to_torch(column)
    if isinstance(column, _columns.Arrays):
        return [array_to_torch(array) for array in column]
    leaf = column
    while isinstance(leaf, _columns.Ragged | _columns.Masked):
        leaf = leaf.values
    if isinstance(column, _columns.Ragged) and not isinstance(leaf, _columns.Bytes):
        return Ragged(column_to_tensors(column.values), array_to_torch(column.row_splits))
    if isinstance(column, _columns.Masked) and not isinstance(leaf, _columns.Bytes):
        return Masked(column_to_tensors(column.values), array_to_torch(column.valid))
    return column.tolist()


def array_to_torch(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "O":
        return array.tolist()
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    name = array.dtype.name
    if name.startswith(("bfloat", "float8")) and hasattr(torch, name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(_columns.widened(array))
