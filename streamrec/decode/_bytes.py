"""Columns of byte strings, held as spans of shared buffers rather than as one object a value."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel

Rows: TypeAlias = "slice | Sequence[int] | Sequence[bool] | NDArray[Any]"

_VALUES_PER_STEP = 4096


def row_numbers(rows: Rows, count: int) -> NDArray[np.int64]:
    """Turn a slice, a mask or indices into non-negative indices below `count`."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(count), dtype=np.int64)
    chosen = np.asarray(rows)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise TypeError(
            "rows are chosen by a slice, or by one dimension of booleans or integers,"
            f" not by {chosen.dtype} of shape {chosen.shape}"
        )
    if chosen.dtype.kind == "b":
        if len(chosen) != count:
            raise IndexError(f"the mask has {len(chosen)} entries for {count} rows")
        return np.flatnonzero(chosen).astype(np.int64, copy=False)
    if not chosen.size:
        return np.empty(0, np.int64)
    low, high = int(chosen.min()), int(chosen.max())
    if low < -count or high >= count:
        raise IndexError(f"row {high if high >= count else low} is out of range for {count} rows")
    chosen = chosen.astype(np.int64, copy=False)
    return np.where(chosen < 0, chosen + count, chosen) if low < 0 else chosen


def splits_of(lengths: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    """The running total of `lengths`, from 0."""
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=splits[1:])
    return splits


def spans_of(offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    """The spans of values that lie back to back in one buffer."""
    spans = np.zeros((len(offsets) - 1, 3), np.int64)
    spans[:, 1] = offsets[:-1]
    np.subtract(offsets[1:], offsets[:-1], out=spans[:, 2])
    return spans


class Bytes(Sequence[Any]):
    """A sequence of `bytes` that makes no object for a value until it is asked for.

    `shape` is `(rows, *shape)`. Where a row has a shape, an item is a nested list.
    """

    __slots__ = ("_buffers", "_spans", "shape")

    _buffers: tuple[Any, ...]
    _spans: NDArray[np.int64]
    shape: tuple[int, ...]

    def __init__(self, values: Iterable[Any] = ()) -> None:
        if isinstance(values, bytes | bytearray | str):
            raise TypeError(f"{type(self).__name__} takes a sequence of values, not a single one")
        stored = [self._store(value) for value in values]
        self._buffers = (np.frombuffer(b"".join(stored), np.uint8),)
        self._spans = spans_of(splits_of([len(value) for value in stored]))
        self.shape = (len(stored),)

    @staticmethod
    def _store(value: Any) -> bytes:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise TypeError(f"expected bytes, found {type(value).__name__}")
        return bytes(value)

    @staticmethod
    def _load(view: memoryview) -> Any:
        return view.tobytes()

    @classmethod
    def _view(
        cls, buffers: tuple[Any, ...], spans: NDArray[np.int64], shape: tuple[int, ...] | None = None
    ) -> Self:
        """Wrap spans without checks. `shape` is the whole column's, rows included."""
        column = cls.__new__(cls)
        column._buffers = buffers
        column._spans = spans
        column.shape = (len(spans),) if shape is None else shape
        return column

    @classmethod
    def _from_packed(
        cls, data: Any, offsets: NDArray[np.int64], shape: tuple[int, ...] | None = None
    ) -> Self:
        return cls._view((data,), spans_of(offsets), shape)

    @classmethod
    def _concat(cls, parts: Sequence[Bytes]) -> Self:
        """It keeps only the buffers in use, or a remainder that is joined again and again would pin all."""
        buffers, spans = _kernel.join_spans([(part._buffers, part._spans) for part in parts])
        return cls._view(
            buffers or (np.empty(0, np.uint8),), spans, (sum(map(len, parts)), *parts[0].shape[1:])
        )

    def _packed(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """The values back to back, and their offsets."""
        return _kernel.gather(self._buffers, self._spans)

    def _compact(self) -> Self:
        """A copy that shares no buffer with this column."""
        return self._from_packed(*self._packed(), self.shape)

    def _values(self) -> Iterator[Any]:
        return map(self._load, self._memoryviews())

    def _memoryviews(self) -> Iterator[memoryview]:
        views = [memoryview(buffer) for buffer in self._buffers]
        for first in range(0, len(self._spans), _VALUES_PER_STEP):
            for number, start, length in self._spans[first : first + _VALUES_PER_STEP].tolist():
                yield views[number][start : start + length]

    @property
    def nbytes(self) -> int:
        """The size of the values and of their bookkeeping."""
        return int(self._spans[:, 2].sum()) + self._spans.nbytes

    def take(self, rows: Rows) -> Self:
        """The rows that a slice, a mask or indices choose. The values are not copied."""
        chosen = rows if isinstance(rows, slice) else row_numbers(rows, len(self))
        spans = self._spans.reshape(len(self), math.prod(self.shape[1:]), 3)[chosen]
        flat = np.ascontiguousarray(spans).reshape(-1, 3)
        taken = self._view(self._buffers, flat, (len(spans), *self.shape[1:]))
        return taken if len(self._buffers) < 2 else self._concat([taken])

    def tolist(self) -> list[Any]:
        """The rows as Python objects."""
        return list(self._values()) if len(self.shape) == 1 else list(self.__array__().tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        # An array of objects, since numpy's own string types drop trailing NULs.
        array = np.fromiter(self._values(), object, len(self._spans)).reshape(self.shape)
        return array if dtype is None else array.astype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return self._values() if len(self.shape) == 1 else iter(self.tolist())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: Rows) -> Self: ...
    def __getitem__(self, index: int | Rows) -> Any:
        if not isinstance(index, int | np.integer):
            return self.take(index)
        if len(self.shape) > 1:
            return self.take([int(index)]).tolist()[0]
        if not -len(self) <= index < len(self):
            raise IndexError(f"row {index} is out of range for {len(self)} rows")
        number, start, length = self._spans[int(index)].tolist()
        return self._load(memoryview(self._buffers[number])[start : start + length])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Bytes | list | tuple):
            return NotImplemented
        return len(self) == len(other) and self.tolist() == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_packed, (*self._packed(), self.shape)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.shape}, {int(self._spans[:, 2].sum())} bytes>"


class Strings(Bytes):
    """A `Bytes` column of valid UTF-8, whose items are `str`."""

    __slots__ = ()

    @staticmethod
    def _store(value: Any) -> bytes:
        if not isinstance(value, str):
            raise TypeError(f"expected str, found {type(value).__name__}")
        return value.encode()

    @staticmethod
    def _load(view: memoryview) -> Any:
        return str(view, "utf-8")
