"""From the kernel's lists of int64, float and bytes to the column of a spec.

A `FeatureReader` reads one stored feature. A `ColumnReader` gives a spec the features that it asks for.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import DecodeError, LimitError
from streamrec._kernel._types import Absence, Kind, Parsed, Wanted
from streamrec.decode._casts import out_of_range
from streamrec.decode._cells import BadCell, cell_of
from streamrec.decode._columns import Bytes, Column, Masked, Ragged, Strings
from streamrec.decode._decoder import Misfit
from streamrec.decode._specs import Fixed, Nullable, Spec

STORED_DTYPES = {Kind.BYTES: "bytes", Kind.FLOAT: "float32", Kind.INT64: "int64"}
_NARROW_DTYPES = {"int8", "int16", "int32", "uint8", "uint16", "uint32"}


def label(name: str, stepped: bool, step: int = -1) -> str:
    """How messages name a feature."""
    if not stepped:
        return f"feature {name!r}"
    return f"feature list {name!r}" + (f", step {step}" if step >= 0 else "")


class FeatureReader:
    """Reads one feature as the plain spec `stored`, on behalf of the user's `spec`."""

    def __init__(self, name: str, stored: Spec, stepped: bool, spec: Spec, *, packed: bool) -> None:
        self.name = name
        self.spec = spec
        self._dtype_name, self._dtype = stored.dtype, stored._numpy_dtype
        kind = Kind[stored._kind.upper()]
        self._checks_values = stored.dtype != STORED_DTYPES[kind]
        self._is_narrow = stored.dtype in _NARROW_DTYPES
        self._late_default: NDArray[Any] | None = None
        shape = stored.shape if isinstance(stored, Fixed | Nullable) else None
        absence = Absence.EMPTY if shape is None else Absence.REFUSE
        default = b""
        if isinstance(stored, Nullable):
            absence = Absence.NULL_IF_EMPTY
        elif isinstance(stored, Fixed) and (values := stored._default_values()) is not None:
            if stored.dtype in ("float64", "uint64"):  # The stored type may not hold the default exactly.
                absence, self._late_default = Absence.NULL, values.reshape(stored.shape)
            else:
                from streamrec._kernel._plain import serialize_feature

                listed = values if kind == Kind.BYTES else values.astype(STORED_DTYPES[kind])
                absence, default = Absence.DEFAULT, serialize_feature(kind, listed.tolist())
        self.wanted = Wanted(name.encode(), kind, shape, absence, default, stepped, packed)
        self.is_plain = (
            isinstance(spec, Fixed) and kind != Kind.BYTES and not (self._checks_values or stepped)
        )
        """Whether the kernel's array is the column as it is."""

    def cells(self, parsed: Parsed, number: int) -> Column:
        """A column with a row for each cell. Raises BadCell for the first value that its dtype lacks."""
        values, valid, splits = parsed.values[number], parsed.valid[number], parsed.cell_splits[number]
        if self.wanted.kind == Kind.BYTES:
            values = self._strings(values[0], values[1], parsed.cells[number], splits)
        elif self._checks_values:
            values = self._cast(values, splits)
        if self._late_default is not None:
            values[~valid] = self._late_default
        elif valid is not None:
            return Masked(values, valid)
        column: Column = values if splits is None else Ragged(values, splits)
        return column

    def _bad_value(self, position: int, splits: Any, reason: str) -> BadCell:
        shape = self.wanted.shape
        return BadCell(cell_of(splits, position) if shape is None else position // math.prod(shape), reason)

    def _cast(self, stored: NDArray[Any], splits: Any) -> NDArray[Any]:
        if self.wanted.kind == Kind.FLOAT:
            with np.errstate(over="ignore", invalid="ignore"):
                cast = stored.astype(self._dtype)
            changed = out_of_range(stored, self._dtype)
        elif self._is_narrow and (narrowed := _kernel.narrow(stored, self._dtype)) is not None:
            return narrowed
        else:
            cast = stored.astype(self._dtype)
            changed = stored < 0 if self._dtype_name == "uint64" else cast.astype(np.int64) != stored
        if changed.any():
            position = int(changed.argmax())
            reason = f"expected values that fit {self._dtype_name}, found {stored.flat[position]}"
            raise self._bad_value(position, splits, reason)
        return cast

    def _strings(self, buffers: tuple[Any, ...], spans: NDArray[np.int64], cells: int, splits: Any) -> Bytes:
        shape = (cells, *self.wanted.shape) if self.wanted.shape else None
        if not self._checks_values:
            return Bytes._view(buffers, spans, shape)
        if (position := _kernel.first_invalid_utf8(buffers, spans)) >= 0:
            raise self._bad_value(
                position, splits, "expected UTF-8 text, found other bytes; use dtype 'bytes'"
            )
        return Strings._view(buffers, spans, shape)


class ColumnReader:
    """Makes the column of one spec. In what the kernel gives, its features start at number `first`."""

    def __init__(self, name: str, spec: Spec, stepped: bool, first: int) -> None:
        self.name = name
        self.spec = spec
        self.first = first
        self.column_names = spec._column_names(name)
        self._stepped = stepped
        packs = (spec.item or spec)._needs_packed_bytes
        self.features = [
            FeatureReader(source, stored, stepped, spec, packed=packs and not number)
            for number, (source, stored) in enumerate(spec._sources(name))
        ]

    def read(self, parsed: Parsed, columns: dict[str, Column]) -> None:
        """Put its columns into `columns`. Raises Misfit for a row that the spec does not allow.

        Where the spec makes several checks, an earlier row may fail a later one.
        """
        steps, stored = parsed.step_splits[self.first], []
        try:
            for number, feature in enumerate(self.features, self.first):
                if steps is not None and number > self.first:
                    self._check_steps(steps, parsed.step_splits[number], feature.name)
                stored.append(feature.cells(parsed, number))
            built: Any = self.spec._build(*stored)
        except BadCell as bad:
            row = bad.cell if steps is None else cell_of(steps, bad.cell)
            where = label(self.name, self._stepped, -1 if steps is None else bad.cell - int(steps[row]))
            error_type = DecodeError if bad.limit is None else LimitError
            raise Misfit(row, self.name, f"{where}: {bad.reason}", error_type, bad.limit) from None
        for name, column in zip(self.column_names, built if type(built) is tuple else (built,), strict=True):
            columns[name] = column if steps is None else Ragged(column, steps)

    def _check_steps(self, steps: NDArray[np.int64], other: NDArray[np.int64], name: str) -> None:
        if (differs := steps != other).any():
            row = int(differs.argmax()) - 1
            reason = (
                f"{label(self.name, True)}: {self.features[0].name!r} has {steps[row + 1] - steps[row]}"
                f" steps, but {name!r} has {other[row + 1] - other[row]}"
            )
            raise Misfit(row, self.name, reason)
