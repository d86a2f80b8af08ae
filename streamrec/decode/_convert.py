"""Other people's values as columns: lists, numpy, pandas, Polars and Arrow.

This is the one conversion behind `Batch`, and so behind transforms, decoding functions and `encode_examples`.
It keeps values, types and nulls, or it raises. A column is `Masked` only if it holds a null.
"""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import splits_of
from streamrec.decode._casts import check_integers_kept
from streamrec.decode._columns import (
    UNTYPED,
    Arrays,
    Bytes,
    Column,
    Masked,
    Ragged,
    Strings,
    coded,
    with_nulls,
)
from streamrec.decode._encoded_images import EncodedImages


def as_mapping(table: Any) -> Mapping[Any, Any]:
    """The columns of a mapping, a data frame or an Arrow table by name. They are not converted yet."""
    if isinstance(table, Mapping):
        return table
    if _is_a(table, "pandas", "DataFrame"):
        # An index with a name holds data, as after set_index() or groupby().
        levels = [name for name in table.index.names if name is not None and name not in table.columns]
        pairs = [*((name, table.index.get_level_values(name)) for name in levels), *table.items()]
    elif _is_a(table, "polars", "DataFrame"):
        pairs = list(table.to_dict().items())
    elif _is_arrow(table):
        from streamrec.decode._from_arrow import named_columns

        pairs = named_columns(table)
    else:
        raise TypeError(f"expected a mapping of names to columns, or a table, found {type(table).__name__}")
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the table has {count} columns named {name!r}")
    return dict(pairs)


def is_table(value: Any) -> bool:
    """Whether this is a whole table in memory, and not a stream of them."""
    return isinstance(value, Mapping) or any(_is_a(value, *table) for table in _TABLES)


def viewed_fields(name: str, value: Any) -> list[tuple[str, Any]]:
    """An Arrow array as columns that share its buffers, one for each field. Anything else stays as it is."""
    if _is_a(value, "pandas", "Series") and isinstance(value.dtype, sys.modules["pandas"].ArrowDtype):
        value = value.array.__arrow_array__()
    is_polars = _is_a(value, "polars", "Series") and not value.dtype.is_object()
    if not (is_polars or _is_a(value, "pyarrow", "Array") or _is_a(value, "pyarrow", "ChunkedArray")):
        return [(name, value)]
    from streamrec.decode._from_arrow import view_fields

    return list(view_fields(name, value))


def as_column(value: Any) -> Column:
    """Make a column of a value with one entry a row. The kind follows from types, never from lengths.

    Arrays stay arrays. A list of numbers is an array; of bytes, `Bytes`; of str, `Strings`; of lists,
    `Ragged`; of arrays, `Arrays`. A list that holds None is `Masked`.
    """
    if type(value) is np.ndarray:
        return _from_array(value)
    if isinstance(value, Bytes | Arrays | EncodedImages):
        return value
    if isinstance(value, Ragged):
        values, splits = as_column(value.values), value.row_splits
        ends_fit = splits.ndim == 1 and len(splits) and splits[0] == 0 and splits[-1] == len(values)
        if not ends_fit or (value.row_lengths() < 0).any():
            raise ValueError(f"row_splits must rise from 0 to the number of values, {len(values)}")
        return value if values is value.values else Ragged(values, splits)
    if isinstance(value, Masked):
        values = as_column(value.values)
        if value.valid.shape != (len(values),):
            raise ValueError(f"a mask of shape {value.valid.shape} does not fit {len(values)} rows")
        if isinstance(values, Masked):  # Arrow and the sinks have one mask a column.
            return Masked(values.values, values.valid & value.valid)
        return value if values is value.values else Masked(values, value.valid)
    if isinstance(value, np.ma.MaskedArray):
        return _from_masked_array(value)
    if (column := _from_library(value)) is not None:
        return column
    if hasattr(value, "__array__"):
        return _from_array(np.asarray(value))
    if isinstance(value, Sequence | Iterator) and not isinstance(value, str | bytes | bytearray | memoryview):
        return _from_list(list(value))
    raise TypeError(f"a column is an array or a list with one entry a row, not {type(value).__name__}")


def as_lists(arrays: Sequence[NDArray[Any]]) -> Ragged:
    """Each array as a list along its first axis."""
    # An empty array has no say in the type, since numpy makes it float64.
    typed = [a for a in arrays if len(a)] or [a for a in arrays if a.dtype != np.float64][:1]
    values = as_column(_concatenated(typed)) if typed else np.empty(0, UNTYPED)
    return Ragged(values, splits_of([len(array) for array in arrays]))


def _concatenated(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    if len({array.dtype for array in arrays}) == 1:
        return np.concatenate(arrays)
    if any(array.dtype.kind in "OSUT" for array in arrays):  # numpy would print the numbers among text.
        return np.concatenate(arrays, dtype=object)
    joined = np.concatenate(arrays)
    for array in arrays:
        if array.dtype.kind in "iu" and joined.dtype.kind in "fc":
            check_integers_kept(array[(array > 2**53) | (array < -(2**53))].tolist(), joined.dtype)
    return joined


def _is_a(value: Any, library: str, name: str) -> bool:
    """Whether `value` is of that class. It does not import the library, which may be absent."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _is_arrow(value: Any) -> bool:
    return hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")


def _from_library(value: Any) -> Column | None:
    """The column of a value of pandas, Polars or Arrow, whose own `__array__` drops nulls and types."""
    if any(_is_a(value, *table) for table in _TABLES):
        return _side_by_side([as_column(column) for column in as_mapping(_without_index(value)).values()])
    if any(_is_a(value, *kind) for kind in _PANDAS_COLUMNS):
        return _from_pandas(sys.modules["pandas"].Series(value, dtype=value.dtype, copy=False))
    if _is_a(value, "polars", "Series") and value.dtype.is_object():  # Arrow would get their addresses.
        return _from_objects(value.to_list())
    if _is_arrow(value):
        from streamrec.decode._from_arrow import from_arrow

        return from_arrow(value)
    return None


_TABLES = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")
_PANDAS_COLUMNS = ("pandas", "Series"), ("pandas", "Index"), ("pandas.api.extensions", "ExtensionArray")


def _without_index(table: Any) -> Any:
    return table.reset_index(drop=True) if _is_a(table, "pandas", "DataFrame") else table


def _side_by_side(columns: list[Any]) -> Column:
    """A table that is given as one column is a matrix."""
    if not columns or not all(isinstance(c, np.ndarray | Bytes) and len(c.shape) == 1 for c in columns):
        raise TypeError("a table can be one column only if it holds single values and no null")
    rows = _concatenated([np.asarray(column)[np.newaxis] for column in columns])
    return _from_array(np.ascontiguousarray(rows.T))


def _from_pandas(series: Any) -> Column:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(series.array, pandas.arrays.ArrowExtensionArray):  # Text too, by default from pandas 3 on.
        return as_column(series.array.__arrow_array__())
    if isinstance(dtype, np.dtype) and dtype.kind not in "OMm":
        return _from_array(series.to_numpy(copy=True))  # NaN is a value here, as it is in numpy.
    valid = series.notna().to_numpy(copy=True)
    if isinstance(dtype, pandas.CategoricalDtype):
        return coded(as_column(dtype.categories), series.array.codes, valid)
    if isinstance(dtype, pandas.SparseDtype):
        return _from_array(series.to_numpy(copy=True))
    if isinstance(dtype, pandas.StringDtype):
        return with_nulls(Strings(series.to_numpy(object, na_value="")), valid)
    if dtype.kind in "Mm":  # A time with a zone becomes UTC.
        return with_nulls(series.to_numpy(dtype.base, copy=True), valid)
    if dtype.kind in "biuf":
        return with_nulls(series.to_numpy(dtype.numpy_dtype, copy=True, na_value=0), valid)
    return _from_objects([item if real else None for item, real in zip(series.tolist(), valid, strict=True)])


def _from_masked_array(array: np.ma.MaskedArray[Any, Any]) -> Masked:
    values, nulls = as_column(array.data), np.ma.getmaskarray(array)
    axes = tuple(range(1, nulls.ndim))
    null_rows = np.asarray(nulls.any(axis=axes))
    if (partly := null_rows & ~nulls.all(axis=axes)).any():
        raise ValueError(
            f"row {partly.argmax()} is only partly masked, and a null is a whole row; use filled() or Masked"
        )
    return Masked(values, ~null_rows)


def _from_array(array: NDArray[Any]) -> Column:
    if array.ndim == 0:
        raise TypeError("a column is an array or a list with one entry a row, not a single value")
    if array.dtype.kind not in "OSUT":
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if array.size:
        flat = _from_objects(array.ravel().tolist())
    else:
        flat = Strings() if array.dtype.kind in "UT" else Bytes()
    if array.ndim == 1:
        return flat
    if isinstance(flat, Bytes):
        return flat._view(flat._buffers, flat._spans, array.shape)
    return _from_list(array.tolist())


def _from_objects(items: list[Any]) -> Column:
    """A column of objects holds each list as a vector, as pandas does with the lists of Arrow and Parquet."""
    rows = [item for item in items if item is not None]
    if not rows or not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in rows):
        return _from_list(items)
    if not all(type(row) is np.ndarray for row in rows):
        return _from_list([item.tolist() if hasattr(item, "tolist") else item for item in items])
    lists = as_lists([np.empty(0) if item is None else item for item in items])
    return with_nulls(lists, np.array([item is not None for item in items]))


def _from_list(items: list[Any]) -> Column:
    model = next((item for item in items if item is not None), None)
    if model is None:
        return with_nulls(np.zeros(len(items), UNTYPED), np.zeros(len(items), bool))
    is_array = hasattr(model, "__array__") and not isinstance(model, np.generic | Bytes)
    if any(item is None for item in items):
        blank = np.zeros_like(_row_array(model)) if is_array else type(model)()
        filled = [blank if item is None else item for item in items]
        return Masked(_from_list(filled), [item is not None for item in items])
    if isinstance(model, str):
        return Strings(items)
    if isinstance(model, bytes | bytearray | memoryview):
        return Bytes(items)
    if all(isinstance(item, list | tuple | Bytes) for item in items):
        return Ragged(_from_list(list(itertools.chain(*items))), splits_of([len(item) for item in items]))
    if hasattr(model, "__array__") and not isinstance(model, np.generic):
        arrays = [_row_array(item) for item in items]
        dtypes = {array.dtype for array in arrays}
        return Arrays(arrays, dtypes.pop() if len(dtypes) == 1 else None)
    types = set(map(type, items))
    if all(issubclass(kind, int | float | complex | np.generic) for kind in types):
        array = np.asarray(items)
        integers = [issubclass(kind, int | np.integer) for kind in types]
        # numpy makes floats of integers that stand among floats, or that no one integer type holds.
        rounded = array.dtype.kind in "fc" and any(integers)
        if array.dtype.kind not in "OSU" and not (rounded and all(integers)):
            if rounded:
                check_integers_kept(items, array.dtype)
            return array
        if all(integers):
            raise TypeError(f"no 64-bit type holds these int values, from {min(items)} to {max(items)}")
    raise TypeError(f"cannot make a column of these {', '.join(sorted(t.__name__ for t in types))} values")


def _row_array(item: Any) -> NDArray[Any]:
    if type(item) is np.ndarray:
        return item
    column = as_column(item) if np.ma.is_masked(item) else _from_library(item)
    if isinstance(column, Masked | Ragged):
        raise TypeError("a row that is an array holds neither nulls nor lists; give the row as a list")
    return np.asarray(item if column is None else column)
