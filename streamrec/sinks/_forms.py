"""A column's form: its kind, dtype and shape, without its rows."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamrec.decode._columns import Arrays, Bytes, Column, Masked, Ragged, Strings


class Form(NamedTuple):
    kind: str  # fixed, bytes, string, ragged, masked or arrays
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    values: Form | None = None

    @property
    def inner(self) -> Form:
        assert self.values is not None
        return self.values

    def without_masks(self) -> Form:
        """Whether a batch happens to hold a null does not change a column's type."""
        if self.values is None:
            return self
        inner = self.values.without_masks()
        return inner if self.kind == "masked" else Form(self.kind, values=inner)

    def blank(self, rows: int) -> Column:
        """A column of zeros, empty values or nulls."""
        shape = (rows, *self.shape)
        if self.kind == "fixed":
            return np.zeros(shape, self.dtype)
        if self.kind == "ragged":
            return Ragged(self.inner.blank(0), np.zeros(rows + 1, np.int64))
        if self.kind == "masked":
            return Masked(self.inner.blank(rows), np.zeros(rows, bool))
        if self.kind == "arrays":
            return Arrays([np.empty(0, self.dtype)] * rows, self.dtype)
        offsets = np.zeros(math.prod(shape) + 1, np.int64)
        return (Strings if self.kind == "string" else Bytes)._from_packed(
            np.empty(0, np.uint8), offsets, shape
        )

    def absent(self, rows: int) -> Column:
        """The column for rows that lack it: empty rows if it is ragged, and otherwise nulls."""
        return (self if self.kind in ("ragged", "masked") else Form("masked", values=self)).blank(rows)

    def typed(self, column: Any) -> Any:
        """A column of nothing but nulls and empty lists, with the type of this form."""
        form = self.without_masks()
        if isinstance(column, Masked):
            return Masked(form.typed(column.values), column.valid)
        if not isinstance(column, Ragged):
            return form.blank(len(column))
        return Ragged(form.inner.typed(column.values), column.row_splits) if form.kind == "ragged" else column

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"kind": self.kind}
        if self.dtype is not None:
            fields["dtype"] = self.dtype.name
        if self.shape:
            fields["shape"] = list(self.shape)
        if self.values is not None:
            fields["values"] = self.values.to_json()
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Form:
        """Raises KeyError, TypeError or ValueError unless `fields` is what `to_json` gives."""
        kind = fields["kind"]
        if kind in ("ragged", "masked"):
            form = cls(kind, values=cls.from_json(fields["values"]))
        elif kind in ("fixed", "bytes", "string"):
            dtype = _dtype(fields["dtype"]) if kind == "fixed" else None
            form = cls(kind, dtype, np.empty((0, *fields.get("shape", ())), dtype).shape[1:])
        else:
            form = cls("arrays", _dtype(fields["dtype"]) if "dtype" in fields else None)
        if form.to_json() != fields:
            raise ValueError(f"{fields} describes no column")
        return form

    def __str__(self) -> str:
        if self.values is not None:
            return f"{'ragged' if self.kind == 'ragged' else 'nullable'} {self.values}"
        if self.kind == "arrays":
            return f"arrays of {'any dtype' if self.dtype is None else self.dtype}"
        return f"{self.kind if self.dtype is None else self.dtype}{f' {self.shape}' if self.shape else ''}"


def form_of(column: Column) -> Form:
    if isinstance(column, np.ndarray):
        if column.dtype.hasobject:
            return Form("bytes", None, column.shape[1:])
        return Form("fixed", column.dtype, column.shape[1:])
    if isinstance(column, Bytes):
        return Form("string" if isinstance(column, Strings) else "bytes", None, column.shape[1:])
    if isinstance(column, Arrays):
        return Form("arrays", column.dtype)
    assert isinstance(column, Ragged | Masked)  # Images are pixels by the time they reach a sink.
    return Form("ragged" if isinstance(column, Ragged) else "masked", values=form_of(column.values))


def _dtype(name: str) -> np.dtype[Any]:
    if not re.fullmatch(r"\w+(\[\w+\])?", name):  # numpy evaluates anything richer.
        raise ValueError(f"{name!r} is not a dtype's name")
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (It teaches numpy its names.)
    return np.dtype(name)
