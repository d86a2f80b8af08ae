"""Looking up a batch's columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Views:
    __slots__ = ("_columns", "_rows", "_views")
    _columns: Mapping[str, Any]
    _rows: slice | int | None
    _views: Mapping[str, Any] | None

    def _own_columns(self) -> Mapping[str, Any]:
        if self._views is None:
            rows = self._rows
            self._views = (
                self._columns
                if rows is None
                else {name: column[rows] for name, column in self._columns.items()}
            )
        return self._views

    def __getitem__(self, name: str) -> Any:
        if type(self._rows) is int:
            return self._columns[name][self._rows]
        return self._own_columns()[name]
