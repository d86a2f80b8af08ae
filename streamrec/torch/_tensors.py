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
        """A tensor `(rows, length, ...)`, with `fill` after short rows and in place of nulls.

        `length` defaults to the longest row's; longer rows are cut.
        """
        items, valid = self.values if isinstance(self.values, Masked) else (self.values, None)
        if not isinstance(items, Ragged | torch.Tensor):
            raise TypeError(f"cannot pad rows of {type(items).__name__}")
        if length is not None and length < 0:
            raise ValueError(f"length must be 0 or more, not {length}")
        values = items.to_padded(fill) if isinstance(items, Ragged) else items
        lengths = self.row_lengths()
        if length is None:
            length = int(lengths.max()) if len(lengths) else 0
        steps = torch.arange(length, device=lengths.device)
        filled, places = steps < lengths[:, None], self.row_splits[:-1, None] + steps
        if valid is not None:
            filled[filled.clone()] = valid[places[filled]]
        padded: torch.Tensor = values.new_full((len(lengths), length, *values.shape[1:]), fill)
        _indexable(padded)[filled] = _indexable(values)[places[filled]]
        return padded

    def to(self, device: Any, non_blocking: bool = False) -> Ragged:
        """A copy on `device`."""
        return Ragged(*_moved(list(self), device, non_blocking))


class Masked(NamedTuple):
    """Rows that may be null: `values` has every row, and the boolean `valid` says which are real."""

    values: Any
    valid: torch.Tensor

    def to(self, device: Any, non_blocking: bool = False) -> Masked:
        """A copy on `device`."""
        return Masked(*_moved(list(self), device, non_blocking))


def _indexable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot assign by index in its wide unsigned types, so they are viewed as signed."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return tensor.view(signed[tensor.dtype]) if tensor.dtype in signed else tensor


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(value, list):
        return [_moved(item, device, non_blocking) for item in value]
    return value.to(device, non_blocking=non_blocking) if hasattr(value, "to") else value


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
