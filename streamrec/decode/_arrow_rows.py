"""Many batches under one Arrow schema: as a table, which takes every column, or as a stream, which cannot.

Batches may differ. With no spec, a batch has only the features that its own records have, and a transform's
list of None has no type. Rows that lack a column get empty lists if it is ragged and nulls otherwise, as they
would have had they shared a batch with the others.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from streamrec._extras import needs_extra
from streamrec.decode._arrow import list_array, to_arrow_array
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Column, Masked, Ragged, is_untyped

with needs_extra("arrow", "Converting to Arrow"):
    import pyarrow as pa

_READ_ONCE = "a stream can be read only once: make a new one, or keep its rows in a table with read_table"


class _Schema:
    """The columns that batches were seen to have, in the order in which they came."""

    def __init__(self) -> None:
        self.types: dict[str, Any] = {}
        self._ragged: set[str] = set()
        self.is_fixed = False

    def arrays(self, batch: Batch) -> dict[str, Any]:
        """A batch's columns in Arrow. Raises ValueError if the schema cannot take them."""
        arrays = {}
        for name, column in batch.items():
            if is_untyped(column):
                array = pa.array(column.tolist(), _null_type(column))
            else:
                array = to_arrow_array(column)
            if (known := self.types.get(name)) is None or known != array.type:
                self._learn(name, known, array.type)
                if known is None and isinstance(column, Ragged):
                    self._ragged.add(name)
            arrays[name] = array
        return arrays

    def _learn(self, name: str, known: Any, found: Any) -> None:
        kind = found if known is None else _common_type(known, found)
        if kind is None:
            raise ValueError(f"column {name!r} was {known} and is now {found}: a column keeps its type")
        if self.is_fixed and (known is None or kind != known):
            raise ValueError(
                f"column {name!r} has its first values after the first batch, which fixed the Arrow stream's"
                " schema. Use read_table, or a decoder that names every column, such as infer_schema(source)"
            )
        self.types[name] = kind

    def record_batch(self, arrays: dict[str, Any], rows: int) -> Any:
        if not self.types:
            return Batch({}, rows).to_arrow()
        filled = []
        for name, kind in self.types.items():
            if (array := arrays.get(name)) is None and name in self._ragged:
                array = list_array(pa.nulls(0, kind.value_type), np.zeros(rows + 1, np.int64))
            elif array is None or array.type != kind:
                array = pa.nulls(rows, kind) if array is None else pa.array(array.to_pylist(), kind)
            filled.append(array)
        return pa.RecordBatch.from_arrays(filled, names=list(self.types))


def _null_type(column: Column) -> Any:
    if isinstance(column, Masked):
        return _null_type(column.values)
    return pa.large_list(_null_type(column.values)) if isinstance(column, Ragged) else pa.null()


def _common_type(first: Any, second: Any) -> Any:
    """The type that both are, where the null type stands for any. None if there is none."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_large_list(first) and pa.types.is_large_list(second):
        values = _common_type(first.value_type, second.value_type)
        return None if values is None else pa.large_list(values)
    return None


def to_table(batches: Iterable[Batch], no_rows: Callable[[], Batch]) -> Any:
    """A `pyarrow.Table` with every column that any batch has. Without rows, it has those of `no_rows()`."""
    schema = _Schema()
    parts = [(schema.arrays(batch), batch.num_rows) for batch in batches if batch.num_rows]
    parts = parts or [(schema.arrays(no_rows()), 0)]
    return pa.Table.from_batches([schema.record_batch(*part) for part in parts])


class ArrowExport:
    """Batches for the Arrow stream protocol. The first one is read at once, and fixes the schema.

    Consumers such as DuckDB ask for several streams, and take only the schema from all but one. So the rows
    go to the first stream that asks for any, and every other stream then fails, instead of looking empty.
    """

    def __init__(self, batches: Iterator[Batch], no_rows: Callable[[], Batch]) -> None:
        schema = _Schema()
        filled = filter(lambda batch: batch.num_rows, batches)
        first = next(filled, None)
        first = no_rows() if first is None else first
        head = schema.record_batch(schema.arrays(first), first.num_rows)
        schema.is_fixed = True
        self.schema = head.schema
        self._lock = threading.Lock()
        self._rows: Iterator[Any] | None = _record_batches(head, filled, schema)

    def capsule(self, requested_schema: object) -> object:
        if self._rows is None:
            raise RuntimeError(_READ_ONCE)
        reader = pa.RecordBatchReader.from_batches(self.schema, _Consumer(self))
        return reader.__arrow_c_stream__(requested_schema)

    def take_rows(self) -> Iterator[Any]:
        """The caller holds the only reference, so dropping it closes the files."""
        with self._lock:
            rows, self._rows = self._rows, None
        if rows is None:
            raise RuntimeError(_READ_ONCE)
        return rows


def _record_batches(head: Any, rest: Iterator[Batch], schema: _Schema) -> Iterator[Any]:
    if head.num_rows:
        yield head
    del head
    for batch in rest:
        yield schema.record_batch(schema.arrays(batch), batch.num_rows)


class _Consumer:
    """One consumer's iterator. After a failure it fails again, where a generator would seem finished."""

    def __init__(self, export: ArrowExport) -> None:
        self._export = export
        self._rows: Iterator[Any] | None = None
        self._failure: str | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        try:
            self._rows = self._rows or self._export.take_rows()
            return next(self._rows)
        except StopIteration:
            raise
        except BaseException as error:
            self._failure = f"the stream has failed with {type(error).__name__}: {error}"
            raise
