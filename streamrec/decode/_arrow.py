"""Columns as Arrow arrays. A column's Arrow type follows from its kind and dtype, never from its values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._extras import needs_extra
from streamrec.decode._bytes import splits_of
from streamrec.decode._columns import Arrays, Bytes, Column, Masked, Ragged, Strings, widened
from streamrec.decode._encoded_images import EncodedImages

with needs_extra("arrow", "Converting to Arrow"):
    import pyarrow as pa


def to_record_batch(columns: Mapping[str, Column], num_rows: int) -> Any:
    """A `pyarrow.RecordBatch` of `columns`."""
    if not columns:
        return pa.RecordBatch.from_struct_array(pa.Array.from_buffers(pa.struct([]), num_rows, [None]))
    return pa.RecordBatch.from_arrays([to_arrow_array(c) for c in columns.values()], names=list(columns))


def to_arrow_array(column: Column, nulls: Any = None) -> Any:
    """One column as a `pyarrow.Array`. `nulls` is Arrow's validity bitmap for its rows."""
    if isinstance(column, Masked):
        bitmap = None if column.valid.all() else pa.py_buffer(np.packbits(column.valid, bitorder="little"))
        return to_arrow_array(column.values, bitmap)
    if isinstance(column, Ragged):
        return list_array(to_arrow_array(column.values), column.row_splits, nulls)
    if isinstance(column, Arrays):
        return _tensors(column, nulls)
    if isinstance(column, EncodedImages):
        return to_arrow_array(column._decoded(), nulls)
    flat_nulls = nulls if len(column.shape) == 1 else None
    if isinstance(column, Bytes):
        data, offsets = column._packed()
        kind = pa.large_string() if isinstance(column, Strings) else pa.large_binary()
        buffers = [flat_nulls, pa.py_buffer(offsets), pa.py_buffer(data)]
        flat = pa.Array.from_buffers(kind, len(offsets) - 1, buffers)
    else:
        flat = _numbers(np.ascontiguousarray(column).reshape(-1), flat_nulls)
    return _shaped(flat, column.shape, nulls)


def _numbers(values: NDArray[Any], nulls: Any) -> Any:
    if values.dtype.kind == "c":
        parts = [_numbers(np.ascontiguousarray(part), None) for part in (values.real, values.imag)]
        return _struct({"real": parts[0], "imag": parts[1]}, len(values), nulls)
    values = widened(values)
    if values.dtype.kind in "biuf":  # Not through pa.array, which would import pandas.
        data = np.packbits(values, bitorder="little") if values.dtype.kind == "b" else values
        kind = pa.from_numpy_dtype(values.dtype)
        return pa.Array.from_buffers(kind, len(values), [nulls, pa.py_buffer(data)])
    array = pa.array(values)
    if nulls is None:
        return array
    return pa.Array.from_buffers(array.type, len(array), [nulls, array.buffers()[1]])


def _shaped(array: Any, shape: tuple[int, ...], nulls: Any) -> Any:
    for axis in range(len(shape) - 1, 0, -1):
        rows, bitmap = math.prod(shape[:axis]), nulls if axis == 1 else None
        if shape[axis]:
            array = pa.Array.from_buffers(pa.list_(array.type, shape[axis]), rows, [bitmap], children=[array])
        else:  # Parquet cannot store a fixed size of zero.
            array = list_array(array, np.zeros(rows + 1, np.int64), bitmap)
    return array


def list_array(values: Any, splits: NDArray[np.int64], nulls: Any = None) -> Any:
    buffers = [nulls, pa.py_buffer(np.ascontiguousarray(splits))]
    return pa.Array.from_buffers(pa.large_list(values.type), len(splits) - 1, buffers, children=[values])


def _struct(fields: dict[str, Any], rows: int, nulls: Any) -> Any:
    kind = pa.struct([(name, array.type) for name, array in fields.items()])
    return pa.Array.from_buffers(kind, rows, [nulls], children=list(fields.values()))


def _tensors(column: Arrays, nulls: Any) -> Any:
    sizes = np.array([size for array in column for size in array.shape], np.int64)
    shapes = list_array(pa.array(sizes), splits_of([array.ndim for array in column]))
    if column.dtype is not None:
        flat = np.concatenate([np.empty(0, column.dtype), *(array.ravel() for array in column)])
        values: Column = flat
        if (
            flat.dtype.kind in "OSU"
        ):  # Bytes for text too, since rows with no values do not say which they hold.
            values = Bytes(item.encode() if isinstance(item, str) else item for item in flat.tolist())
        data = list_array(to_arrow_array(values), splits_of([array.size for array in column]))
        return _struct({"shape": shapes, "data": data}, len(column), nulls)
    # Rows may differ in dtype, so each names its own, and holds its values as bytes.
    is_text = [array.dtype.kind in "OSU" for array in column]
    rows = list(zip(column, is_text, strict=True))
    fields = {
        "dtype": pa.array(["bytes" if text else a.dtype.name for a, text in rows], pa.large_string()),
        "shape": shapes,
        "data": pa.array([None if text else a.tobytes() for a, text in rows], pa.large_binary()),
        "strings": pa.array(
            [a.ravel().tolist() if text else None for a, text in rows], pa.large_list(pa.large_binary())
        ),
    }
    return _struct(fields, len(column), nulls)
