"""What the kernel is asked for each spec, and how its lists of int64, float and bytes become the column."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import LimitError
from streamrec._kernel._types import Absence, Kind, Parsed, Wanted
from streamrec.decode._casts import out_of_range
from streamrec.decode._columns import Bytes, Column, Masked, Ragged, Strings
from streamrec.decode._decoder import Misfit
from streamrec.decode._specs import Fixed, Nullable, Raw, Serialized, Spec

STORED_DTYPES = {Kind.BYTES: "bytes", Kind.FLOAT: "float32", Kind.INT64: "int64"}


def label(name: str, stepped: bool, step: int = -1) -> str:
    """How messages name a feature."""
    if not stepped:
        return f"feature {name!r}"
    return f"feature list {name!r}" + (f", step {step}" if step >= 0 else "")


class _BadValue(Exception):
    def __init__(self, position: int, reason: str, limit: int | None = None) -> None:
        self.position = position  # Among the column's values, flattened.
        self.reason = reason
        self.limit = limit


class FeatureReader:
    """Makes one column."""

    def __init__(self, name: str, spec: Spec, stepped: bool) -> None:
        self.name = name
        self.spec = spec
        self._dtype = spec._numpy_dtype
        kind = Kind[spec._kind.upper()]
        self._holds_strings = kind == Kind.BYTES
        holds_array = isinstance(spec, Raw | Serialized)
        self.checks_values = holds_array or spec.dtype != STORED_DTYPES[kind]
        self._late_default: NDArray[Any] | None = None
        shape = spec.shape if isinstance(spec, Fixed | Nullable) else () if holds_array else None
        absence = Absence.EMPTY if shape is None else Absence.REFUSE
        default = b""
        if isinstance(spec, Nullable):
            absence = Absence.NULL_IF_EMPTY
        elif isinstance(spec, Fixed) and (values := spec._default_values()) is not None:
            if spec.dtype in ("float64", "uint64"):  # The stored type may not hold the default exactly.
                absence, self._late_default = Absence.NULL, values.reshape(spec.shape)
            else:
                from streamrec._kernel._plain import serialize_feature

                stored = values if kind == Kind.BYTES else values.astype(STORED_DTYPES[kind])
                absence, default = Absence.DEFAULT, serialize_feature(kind, stored.tolist())
        self.wanted = Wanted(name.encode(), kind, shape, absence, default, stepped, isinstance(spec, Raw))
        self.is_plain = isinstance(spec, Fixed) and kind != Kind.BYTES and not (self.checks_values or stepped)
        """Whether the kernel's array is the column as it is."""

    def column(self, parsed: Parsed, number: int) -> Column:
        """Raises Misfit for the first value that the spec does not allow."""
        values, valid = parsed.values[number], parsed.valid[number]
        cell_splits, step_splits = parsed.cell_splits[number], parsed.step_splits[number]
        try:
            if self._holds_strings:
                values = self._from_strings(values[0], values[1], parsed.cells[number])
            elif self.checks_values:
                values = self._cast(values)
        except _BadValue as bad:
            raise self._misfit(bad, cell_splits, step_splits) from None
        if self._late_default is not None:
            values[~valid] = self._late_default
        elif valid is not None:
            values = Masked(values, valid)
        elif cell_splits is not None:
            values = Ragged(values, cell_splits)
        column: Column = values if step_splits is None else Ragged(values, step_splits)
        return column

    def _misfit(self, bad: _BadValue, cell_splits: Any, step_splits: Any) -> Misfit:
        if self.wanted.shape is None:
            cell = int(np.searchsorted(cell_splits, bad.position, "right")) - 1
        else:
            cell = bad.position // math.prod(self.wanted.shape)
        row, step = cell, -1
        if step_splits is not None:
            row = int(np.searchsorted(step_splits, cell, "right")) - 1
            step = cell - int(step_splits[row])
        reason = f"{label(self.name, self.wanted.stepped, step)}: {bad.reason}"
        if bad.limit is None:
            return Misfit(row, self.name, reason)
        return Misfit(row, self.name, reason, LimitError, bad.limit)

    def _cast(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self.wanted.kind == Kind.FLOAT:
            with np.errstate(over="ignore", invalid="ignore"):
                cast = stored.astype(self._dtype)
            changed = out_of_range(stored, self._dtype)
        else:
            cast = stored.astype(self._dtype)
            changed = stored < 0 if self.spec.dtype == "uint64" else cast.astype(np.int64) != stored
        if changed.any():
            position = int(changed.argmax())
            raise _BadValue(
                position, f"expected values that fit {self.spec.dtype}, found {stored.flat[position]}"
            )
        return cast

    def _from_strings(self, buffers: tuple[Any, ...], spans: NDArray[np.int64], cells: int) -> Column:
        if isinstance(self.spec, Raw):
            return self._from_raw(buffers[0], spans[:, 2], self.spec.shape)
        if isinstance(self.spec, Serialized):
            return self._from_tensors(Bytes._view(buffers, spans), self.spec.shape)
        shape = (cells, *self.wanted.shape) if self.wanted.shape else None
        if not self.checks_values:
            return Bytes._view(buffers, spans, shape)
        if (position := _kernel.first_invalid_utf8(buffers, spans)) >= 0:
            raise _BadValue(position, "expected UTF-8 text, found other bytes; use dtype 'bytes'")
        return Strings._view(buffers, spans, shape)

    def _from_raw(
        self, data: NDArray[np.uint8], lengths: NDArray[np.int64], shape: tuple[int, ...]
    ) -> Column:
        size = math.prod(shape) * self._dtype.itemsize
        if (wrong := lengths != size).any():
            cell = int(wrong.argmax())
            raise _BadValue(
                cell, f"expected {size} bytes for {self.spec.dtype} of shape {shape}, found {lengths[cell]}"
            )
        if self.spec.dtype == "bool":
            np.minimum(data, 1, out=data)  # numpy misbehaves on other bytes.
        return np.ndarray((len(lengths), *shape), self._dtype, data)

    def _from_tensors(self, protos: Bytes, shape: tuple[int, ...] | None) -> Column:
        from streamrec.decode._tensors import Tensors

        try:
            return Tensors(self.spec.dtype, shape)._decode(protos)["tensor"]
        except Misfit as misfit:
            if misfit.option:
                reason = f"its tensors repeat or list values past the limit of {misfit.limit} bytes"
                raise _BadValue(misfit.row, reason, misfit.limit) from None
            raise _BadValue(misfit.row, misfit.reason, misfit.limit) from None
