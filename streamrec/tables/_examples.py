"""Tables as serialized Examples, a few megabytes at a time, encoded on the worker threads."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from streamrec._kernel._types import Kind
from streamrec._threads import compute_pool, usable_cores
from streamrec.decode._bytes import Bytes
from streamrec.decode._convert import as_mapping
from streamrec.decode._encode import example_batch, serialize, stored_features

_CHUNK_BYTES = 2 << 20
_MOST_WORKERS = 4  # One thread writes, and more than these would only wait for it.
_COST_OF_A_FEATURE = 16  # Its name and headers, which every record repeats.

Kinds = dict[str, Kind]


class ExampleEncoder:
    """Encodes one table after another, and refuses a column whose kind changes between them."""

    def __init__(self, feature_lists: Iterable[str] = (), workers: int | None = None) -> None:
        self._feature_lists = [feature_lists] if isinstance(feature_lists, str) else list(feature_lists)
        self._workers = workers or min(usable_cores(), _MOST_WORKERS)
        self.kinds: Kinds = {}

    def encode(self, tables: Iterable[Any]) -> Iterator[Bytes]:
        """The rows of all `tables`, in order."""
        pending: collections.deque[Future[tuple[Bytes, Kinds]]] = collections.deque()
        try:
            for table in tables:
                for chunk in self._chunks(table):
                    pending.append(compute_pool.submit(_encode, *chunk))
                    if len(pending) > self._workers:
                        yield self._result(pending.popleft())
                # Whoever makes the tables may fill the same arrays again for the next one.
                while pending and not _is_arrow_table(table):
                    yield self._result(pending.popleft())
            while pending:
                yield self._result(pending.popleft())
        finally:
            for future in pending:
                future.cancel()

    def _result(self, future: Future[tuple[Bytes, Kinds]]) -> Bytes:
        records, kinds = future.result()
        merge_kinds(self.kinds, kinds)
        return records

    def _chunks(self, table: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Slices of the columns: those of the context, and those of the feature lists."""
        columns = dict(as_mapping(table))
        if missing := [name for name in self._feature_lists if name not in columns]:
            raise ValueError(f"the table has no column {missing[0]!r} to store as a feature list")
        groups = [columns, {name: columns.pop(name) for name in dict.fromkeys(self._feature_lists)}]
        if _is_arrow_table(table):
            rows, size = table.num_rows, table.nbytes
        else:
            # Python's values get their types from the whole column, so they are converted before it is cut.
            batches = [example_batch(group, has_steps=group is not columns) for group in groups]
            rows, size = max(batch.num_rows for batch in batches), sum(batch.nbytes for batch in batches)
            if any(batch and batch.num_rows != rows for batch in batches):
                raise ValueError("the feature lists and the other columns differ in their number of rows")
            groups = [dict(batch) for batch in batches]
        size += rows * _COST_OF_A_FEATURE * sum(map(len, groups))
        if rows and not any(groups):
            raise ValueError("the table has rows, but no columns")
        step = max(1, rows * _CHUNK_BYTES // max(size, 1))
        for start in range(0, rows, step):
            context, lists = ({n: c[start : start + step] for n, c in group.items()} for group in groups)
            yield context, lists


def _encode(context: Mapping[str, Any], lists: Mapping[str, Any]) -> tuple[Bytes, Kinds]:
    features, rows = stored_features(context, lists)
    kinds = {
        feature.name.decode(): feature.kind
        for feature in features
        if all(valid is None or valid.any() for valid in (feature.valid, feature.step_valid))
    }
    return serialize(features, rows), kinds


def merge_kinds(known: Kinds, found: Kinds) -> None:
    """Add to `known`. No reader could take a feature that is stored in two kinds, so that is a TypeError."""
    for name, kind in found.items():
        if known.setdefault(name, kind) != kind:
            first, second = known[name].name.lower(), kind.name.lower()
            raise TypeError(
                f"column {name!r} holds {first} in some rows and {second} in others: cast it to one"
            )


def _is_arrow_table(table: Any) -> bool:
    return type(table).__module__.startswith("pyarrow")
