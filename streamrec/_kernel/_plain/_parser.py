"""Examples to columns, in Python."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._kernel._plain._frames import values_of
from streamrec._kernel._plain._wire import Malformed, layer, read_feature, read_map
from streamrec._kernel._types import (
    MAX_RECORD_VALUES,
    MAX_STEP_FILL,
    Absence,
    Buffer,
    Fault,
    Kind,
    Parsed,
    Problem,
    Spans,
    Wanted,
)

_ITEM_SIZES = {Kind.BYTES: 24, Kind.FLOAT: 4, Kind.INT64: 8}
_VALUE_COSTS = {Kind.BYTES: 64, Kind.FLOAT: 0, Kind.INT64: 8}
_DTYPES = {Kind.FLOAT: np.float32, Kind.INT64: np.int64}


class _Refusal(Exception):
    def __init__(self, problem: Problem, found: int = 0) -> None:
        self.problem = problem
        self.found = found


class _Column:
    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self.count = None if wanted.shape is None else math.prod(wanted.shape)
        self.cells: list[Any] = []
        self.valid: list[bool] = []
        self.step_splits = [0]
        self.step = -1
        self.filled = 0

    def add_record(self, parts: list[bytes] | None) -> None:
        if not self.wanted.stepped:
            return self._add_cell(parts or ())
        self.step = -1
        if parts is None and self.wanted.absence == Absence.REFUSE:
            raise _Refusal(Problem.MISSING)
        for step in layer(*parts or ()).first:
            self.step += 1
            self._add_cell([step])
        self.step_splits.append(len(self.cells))

    def truncate(self, rows: int) -> None:
        """Keep the cells of the first `rows` records."""
        cells = self.step_splits[rows] if self.wanted.stepped else rows
        del self.cells[cells:], self.valid[cells:], self.step_splits[rows + 1 :]

    def _add_cell(self, parts: Sequence[bytes]) -> None:
        wanted = self.wanted
        kind, values = read_feature(parts)
        if kind and kind != wanted.kind:
            raise _Refusal(Problem.WRONG_KIND, kind)
        absent = not kind or (not values and wanted.absence == Absence.NULL_IF_EMPTY)
        if absent and self.count is not None:
            values = self._stand_in(self.count)
        if self.count not in (None, len(values)):
            raise _Refusal(Problem.WRONG_COUNT, len(values))
        self.cells.append(
            list(values) if wanted.kind == Kind.BYTES else np.array(values, _DTYPES[wanted.kind])
        )
        self.valid.append(not absent)

    def _stand_in(self, count: int) -> Any:
        wanted = self.wanted
        if wanted.absence == Absence.REFUSE:
            raise _Refusal(Problem.MISSING)
        self.filled += count * _ITEM_SIZES[wanted.kind] + len(wanted.default)
        if wanted.stepped and self.filled > MAX_STEP_FILL:
            raise _Refusal(Problem.TOO_MUCH_FILL)
        if wanted.absence == Absence.DEFAULT:
            return read_feature([wanted.default])[1]
        return [b""] * count if wanted.kind == Kind.BYTES else np.zeros(count, _DTYPES[wanted.kind])

    def _values(self) -> Any:
        if self.wanted.kind != Kind.BYTES:
            values = np.concatenate([np.empty(0, _DTYPES[self.wanted.kind]), *self.cells])
            return (
                values if self.wanted.shape is None else values.reshape(len(self.cells), *self.wanted.shape)
            )
        strings = [value for cell in self.cells for value in cell]
        spans = np.zeros((len(strings), 3), np.int64)
        spans[:, 2] = [len(value) for value in strings]
        spans[1:, 1] = np.cumsum(spans[:-1, 2])
        return (np.frombuffer(bytearray().join(strings), np.uint8),), spans

    def add_to(self, parsed: Parsed) -> None:
        parsed.values.append(self._values())
        parsed.cells.append(len(self.cells))
        parsed.valid.append(np.array(self.valid, bool) if self.wanted.absence >= Absence.NULL else None)
        lengths = [0, *map(len, self.cells)]
        parsed.cell_splits.append(np.cumsum(lengths, dtype=np.int64) if self.count is None else None)
        parsed.step_splits.append(np.array(self.step_splits, np.int64) if self.wanted.stepped else None)


class Parser:
    def __init__(self, wanted: Sequence[Wanted], *, sequences: bool) -> None:
        self._wanted = tuple(wanted)
        self._sequences = sequences

    def parse(self, buffers: Sequence[Buffer], spans: Spans, keep_going: bool = False) -> Parsed:
        columns = [_Column(wanted) for wanted in self._wanted]
        parsed = Parsed([], [], [], [], [], [])
        for row, payload in enumerate(list(values_of(buffers, spans))):
            if fault := self._add_record(row, payload, columns):
                for column in columns:
                    column.truncate(row - len(parsed.faults))
                parsed.faults.append(fault)
                if not keep_going:
                    break
        for column in columns:
            column.add_to(parsed)
        return parsed

    def _add_record(self, row: int, payload: memoryview, columns: list[_Column]) -> Fault | None:
        try:
            record = layer(payload)
            features = read_map(record.first).entries
            lists = read_map(record.second).entries if self._sequences else _lists_if_any(record.second)
        except Malformed:
            return Fault(row, Problem.MALFORMED)
        if lists and not self._sequences:
            for wanted in self._wanted:
                if wanted.name in lists and wanted.name not in features:
                    return Fault(row, Problem.IN_LISTS, wanted.name)
        room = MAX_RECORD_VALUES
        for column in columns:
            name, stepped = column.wanted.name, column.wanted.stepped
            cells = len(column.cells)
            try:
                column.add_record((lists if stepped else features).get(name))
                room -= _VALUE_COSTS[column.wanted.kind] * sum(map(len, column.cells[cells:]))
                if room < 0:
                    raise _Refusal(Problem.TOO_MANY_VALUES)
            except Malformed:
                return Fault(row, Problem.MALFORMED, name, stepped)
            except _Refusal as refusal:
                return Fault(row, refusal.problem, name, stepped, refusal.found, column.step)
        return None


def _lists_if_any(parts: Sequence[bytes]) -> dict[bytes, list[bytes]]:
    """To an Example, field 2 is unknown and may hold anything."""
    try:
        return read_map(parts).entries if parts else {}
    except Malformed:
        return {}


def narrow(values: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    narrowed = values.astype(dtype)
    return narrowed if np.array_equal(narrowed, values) else None
