"""Batch: named columns with the same number of rows."""

from __future__ import annotations

import contextlib
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from streamrec import _kernel
from streamrec.decode._bytes import row_numbers
from streamrec.decode._columns import Column, Rows, describe_column, nbytes_of, take_rows
from streamrec.decode._convert import as_column, as_mapping

_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))  # These need no conversion.


class Batch(_kernel.Views, Mapping[str, Any]):
    """A mapping of name to column. It stays valid after later batches are read.

    `num_rows` is the number of rows (`len()` counts columns). `cursor` resumes a read after this batch.
    `seed` is a reproducible number for a transform's random choices.

    Without `num_rows`, `columns` may be anything that a transform may return, such as a data frame.
    """

    __slots__ = ("_bookmark", "_cursor", "num_rows", "seed")

    def __init__(
        self,
        columns: Any,
        num_rows: int | None = None,
        *,
        cursor: Any = None,
        seed: int | None = None,
    ) -> None:
        if num_rows is None:
            columns, num_rows = _checked(columns)
        self._columns, self._rows, self._views = columns, None, columns
        self.num_rows: int = num_rows
        self.seed = seed
        self._cursor = cursor
        self._bookmark: Any = None  # A function that makes the cursor, until someone asks for it.

    @staticmethod
    def _of_rows(columns: Mapping[str, Any], rows: slice | int | None, num_rows: int, seed: int) -> Batch:
        """A part of larger columns. Small batches are cheap, as their views are made on demand."""
        batch = Batch.__new__(Batch)
        batch._columns, batch._rows, batch.num_rows, batch.seed = columns, rows, num_rows, seed
        batch._cursor = batch._bookmark = batch._views = None
        return batch

    @property
    def cursor(self) -> Any:
        """The position just after this batch. Pass it as `resume=` to go on with the next one."""
        if self._bookmark is not None:
            self._cursor, self._bookmark = self._bookmark(), None
        return self._cursor

    @cursor.setter
    def cursor(self, cursor: Any) -> None:
        self._cursor, self._bookmark = cursor, None

    def values(self) -> ValuesView[Any]:
        return self._own_columns().values()

    def items(self) -> ItemsView[str, Any]:
        return self._own_columns().items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def nbytes(self) -> int:
        """The size of all columns."""
        return nbytes_of(self._own_columns())

    def take(self, rows: Rows) -> Batch:
        """A batch of the rows that a mask, indices or a slice choose, with the same cursor."""
        if isinstance(rows, slice):
            count = len(range(self.num_rows)[rows])
        else:
            rows = row_numbers(rows, self.num_rows)
            count = len(rows)
        columns = {name: take_rows(column, rows) for name, column in self.items()}
        return Batch(columns, count, cursor=self.cursor, seed=self.seed)

    def to_arrow(self) -> Any:
        """A `pyarrow.RecordBatch` that shares memory with the numeric columns. Needs the `arrow` extra."""
        from streamrec.decode._arrow import to_record_batch

        return to_record_batch(self._own_columns(), self.num_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (dict(self.items()), self.num_rows), (None, {"cursor": self.cursor, "seed": self.seed})

    def __repr__(self) -> str:
        columns = ", ".join(f"{name!r}: {describe_column(column)}" for name, column in self.items())
        return f"<Batch of {self.num_rows} rows: {{{columns}}}>"


@contextlib.contextmanager
def naming_column(name: str) -> Iterator[None]:
    """Say which column a TypeError or ValueError is about."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"column {name!r}: {error}") from None
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from None


def _checked(values: Any) -> tuple[dict[str, Any], int]:
    columns: dict[str, Column] = {}
    for name, value in as_mapping(values).items():
        if not isinstance(name, str):
            raise TypeError(f"column names must be str, found {name!r}")
        if type(value) is np.ndarray and value.ndim and value.dtype in _PLAIN_DTYPES:
            columns[name] = value
            continue
        with naming_column(name):
            columns[name] = as_column(value)
    name_by_length = {len(column): name for name, column in reversed(columns.items())}
    if len(name_by_length) > 1:
        found = ", ".join(f"{name!r} has {rows}" for rows, name in sorted(name_by_length.items()))
        raise ValueError(f"columns differ in their number of rows: {found}")
    if name_by_length:
        return columns, next(iter(name_by_length))
    return columns, values.num_rows if isinstance(values, Batch) else 0
