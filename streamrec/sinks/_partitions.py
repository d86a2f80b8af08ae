"""`partition_by`: sorting rows into Hive folders, such as `day=2026-01-31/country=NZ/`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from streamrec._errors import DecodeError, LimitError
from streamrec._options import Options
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Column, Masked, Strings, is_untyped
from streamrec.decode._convert import as_column
from streamrec.ingestion._sink import BatchRefused
from streamrec.sinks._forms import Form, form_of
from streamrec.sinks._schema import join_rows

NULL = "__HIVE_DEFAULT_PARTITION__"
MAX_PARTITIONS = 10_000  # In one chunk of rows. More is surely a column that was not meant, such as an id.
_MAX_FOLDER_NAME = 255

Partition = tuple[tuple[str, str | None], ...]  # Each name, with its value as text.


class _BadValue(BatchRefused):
    """A column could be a partition's, but for the value of some row."""


def folder_of(partition: Partition) -> str:
    return "/".join(f"{name}={NULL if value is None else quote(value, safe='')}" for name, value in partition)


class Partitioning:
    """The columns by which a sink's rows are sorted into folders. The parts leave those columns out."""

    def __init__(self, partition_by: str | Iterable[str] | None, path: str, *, takes_empty: bool) -> None:
        given = () if partition_by is None else partition_by
        self.names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        self._path = path
        self._takes_empty = takes_empty
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"partition_by must be a list of column names, not {partition_by!r}")
            if not name[:1].isalnum() or quote(name, safe="") != name:
                raise ValueError(
                    f"partition_by has {name!r}. Readers need a folder's key to start with a letter or digit,"
                    " and to hold only those and '_', '-' and '.': rename the column in a transform"
                )
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"partition_by names a column twice: {self.names}")

    def reading_folders(self, options: Options, declared: Collection[str]) -> Options:
        """Options under which the `key=value` folders in a source's paths give the columns that it lacks."""
        names = [name for name in self.names if name not in declared]
        if not names:
            return options
        transform = partial(_with_folder_columns, names, options.transform, options.provenance)
        return dataclasses.replace(options, provenance=True, transform=transform)

    def rejecting_values(self, options: Options) -> Options:
        """Options under which a record that no folder can take is a dead letter, and stops nothing."""
        if not self.names or options.on_error != "dead_letter":
            return options
        return dataclasses.replace(options, transform=partial(self._with_good_values, options.transform))

    def _with_good_values(
        self, transform: Callable[[Batch], Mapping[str, Any]] | None, batch: Batch
    ) -> Mapping[str, Any]:
        returned = transform(batch) if transform else batch
        try:
            columns = returned if isinstance(returned, Batch) else Batch(returned)
        except (TypeError, ValueError):
            return returned  # The reader says what is wrong with it.
        for name in self.names:
            try:
                if columns.num_rows and name in columns and not is_untyped(columns[name]):
                    self._key_column(name, columns[name])
            except _BadValue as error:
                raise DecodeError(error.reason, feature=name) from None
            except BatchRefused:
                break  # No one record is at fault, so `admit` stops the job.
        return columns

    def admit(self, batch: Batch, known: Mapping[str, Form]) -> Batch:
        """`batch` with one plain value a row in each partition column. Raises BatchRefused."""
        columns = dict(batch)
        for name in self.names:
            if name in columns and not is_untyped(columns[name]):
                columns[name] = self._key_column(name, columns[name])
            elif name in known:
                columns.pop(name, None)
            else:
                raise self._refusal(name, "is neither a column nor a key=value folder in the source's path")
        if not any(name not in self.names for name in (*known, *columns)):
            raise BatchRefused("partition_by takes every column, and a part needs one", path=self._path)
        return Batch(columns, batch.num_rows)

    def split(self, chunk: Batch) -> list[tuple[Partition, Batch]]:
        """The rows of each partition, in their order and without the partition columns."""
        if not self.names:
            return [((), chunk)]
        keys = [_arrow(chunk[name]).dictionary_encode(null_encoding="encode") for name in self.names]
        codes = np.stack([key.indices.to_numpy() for key in keys])
        order = np.lexsort(codes)
        groups = np.split(order, np.flatnonzero(np.diff(codes[:, order]).any(axis=0)) + 1)
        if len(groups) > MAX_PARTITIONS:
            reason = (
                f"{chunk.num_rows:,} rows fall into {len(groups):,} partitions: choose coarser partition_by"
            )
            raise LimitError(reason, limit=MAX_PARTITIONS, path=self._path)
        texts = [key.dictionary.cast("large_string").to_pylist() for key in keys]
        rest = Batch({name: chunk[name] for name in chunk if name not in self.names}, chunk.num_rows)
        pieces = []
        for rows in groups:
            values = (its_texts[code] for its_texts, code in zip(texts, codes[:, rows[0]], strict=True))
            pieces.append(
                (tuple(zip(self.names, values, strict=True)), rest.take(rows) if groups[1:] else rest)
            )
        return pieces

    def _key_column(self, name: str, column: Column) -> Column:
        import pyarrow as pa
        import pyarrow.compute as pc

        values = _arrow(column)
        if pa.types.is_large_list(values.type) or pa.types.is_fixed_size_list(values.type):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            if lengths.max() > 1:
                raise self._refusal(name, f"has {lengths.max()} values in one row", _BadValue)
            values = values.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
        if pa.types.is_large_binary(values.type):
            try:
                values = values.cast(pa.large_string())
            except pa.ArrowInvalid:
                raise self._refusal(name, "has bytes that are not UTF-8", _BadValue) from None
        if pa.types.is_large_string(values.type):
            for value in values.unique().drop_null().to_pylist():
                if value == NULL or not (value or self._takes_empty):
                    problem = f"has the value {value!r}, which would be read back as null"
                    raise self._refusal(name, problem, _BadValue)
                if len(folder_of(((name, value),))) > _MAX_FOLDER_NAME:
                    problem = f"has a value too long for a folder's name, {value[:40]!r}..."
                    raise self._refusal(name, problem, _BadValue)
        elif not any(
            is_kind(values.type) for is_kind in (pa.types.is_integer, pa.types.is_boolean, pa.types.is_date)
        ):
            raise self._refusal(name, f"is {form_of(column)}, and not an integer, boolean, date or text")
        return as_column(values)

    def _refusal(self, name: str, problem: str, kind: type[BatchRefused] = BatchRefused) -> BatchRefused:
        reason = f"partition_by: {name!r} {problem}. A transform can make a column to partition by"
        return kind(reason, path=self._path)


def _arrow(column: Column) -> Any:
    from streamrec.decode._arrow import to_arrow_array

    return to_arrow_array(column)


def _with_folder_columns(
    names: Sequence[str],
    transform: Callable[[Batch], Mapping[str, Any]] | None,
    keeps_provenance: bool,
    batch: Batch,
) -> Mapping[str, Any]:
    """Add the folders' values, and run the user's transform.

    That may drop, repeat or reorder rows, so it gets the rows of one folder at a time.
    """
    paths = _arrow(batch["_path"]).dictionary_encode()
    found = [_folder_values(path, names) for path in paths.dictionary.to_pylist()]
    codes = np.array([found.index(values) for values in found], np.int64)[paths.indices.to_numpy()]
    if not keeps_provenance:
        columns = {name: column for name, column in batch.items() if name not in ("_path", "_offset")}
        batch = Batch(columns, batch.num_rows, seed=batch.seed)
    edges = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), batch.num_rows]
    pieces = []
    for start, stop in itertools.pairwise(edges):
        values = found[codes[start]] if found else {}
        piece = _filled(batch.take(slice(start, stop)), values)
        returned = transform(piece) if transform else piece
        if not isinstance(returned, Mapping):
            return returned  # The reader says what is wrong with it.
        pieces.append(_filled(Batch(returned), values))
    if len(pieces) == 1:
        return pieces[0]
    columns_by_type = sorted(
        (item for piece in pieces for item in piece.items()), key=lambda item: not is_untyped(item[1])
    )
    forms = {name: form_of(column) for name, column in columns_by_type}
    return join_rows(pieces, {name: forms[name] for piece in pieces for name in piece})


def _folder_values(path: str, names: Sequence[str]) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        key: None if value == NULL else unquote(value) for key, mark, value in pairs if mark and key in names
    }


def _filled(batch: Batch, values: Mapping[str, str | None]) -> Batch:
    """`batch` with a constant column for each of `values` that it has no column for."""
    columns = dict(batch)
    for name in values.keys() - columns.keys():
        text = Strings([values[name] or ""]).take(np.zeros(batch.num_rows, np.int64))
        columns[name] = Masked(text, np.zeros(batch.num_rows, bool)) if values[name] is None else text
    return Batch(columns, batch.num_rows, seed=batch.seed)
