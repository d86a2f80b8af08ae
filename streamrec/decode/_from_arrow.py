"""Arrow arrays as columns: the inverse of `_arrow`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec._extras import needs_extra
from streamrec.decode._bytes import splits_of
from streamrec.decode._columns import (
    UNTYPED,
    Arrays,
    Bytes,
    Column,
    Masked,
    Ragged,
    Strings,
    coded,
    concat_columns,
    with_nulls,
)
from streamrec.decode._specs import numpy_dtype

with needs_extra("arrow", "Converting from Arrow or Polars"):
    import pyarrow as pa
    import pyarrow.compute as pc

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
_OWN_STRUCTS = (["real", "imag"], ["shape", "data"], ["dtype", "shape", "data", "strings"])


def named_columns(table: Any) -> list[tuple[str, Any]]:
    """The names and arrays of anything that gives Arrow's record batches."""
    try:
        table = table if isinstance(table, pa.Table | pa.RecordBatch) else pa.table(table)
    except pa.ArrowInvalid as error:
        raise TypeError(f"expected a mapping of names to columns, or a table: {error}") from None
    return list(zip(table.schema.names, table.columns, strict=True))


def from_arrow(value: Any) -> Column:
    """The column of anything that gives an Arrow array, or a stream of them. It is a copy, and writable."""
    return _owned(_view(_chunked(value)))


def view_fields(name: str, value: Any) -> Iterator[tuple[str, Column]]:
    """Columns that share Arrow's buffers. A struct, also inside lists, gives `name/field` for each field."""
    value = _chunked(value)
    inner = value.type
    while isinstance(inner, (*_LISTS, pa.FixedSizeListType)):
        inner = inner.value_type
    if not isinstance(inner, pa.StructType) or [field.name for field in inner] in _OWN_STRUCTS:
        yield name, _view(value)
        return
    for number, field in enumerate(inner):
        yield from view_fields(f"{name}/{field.name}", _field(value.combine_chunks(), number))


def _field(array: Any, number: int) -> Any:
    """One field of the structs in `array`, in the same lists."""
    if isinstance(array.type, pa.StructType):
        return array.flatten()[number]
    splits = splits_of(array.value_lengths().fill_null(0).to_numpy())
    return pa.LargeListArray.from_arrays(splits, _field(array.flatten(), number), mask=array.is_null())


def _chunked(value: Any) -> Any:
    if hasattr(value, "__arrow_c_stream__"):
        return value if isinstance(value, pa.ChunkedArray) else pa.chunked_array(value)
    return pa.chunked_array([value if isinstance(value, pa.Array) else pa.array(value)])


def _owned(column: Column) -> Column:
    if isinstance(column, Masked):
        return Masked(_owned(column.values), column.valid)
    if isinstance(column, Ragged):
        return Ragged(_owned(column.values), column.row_splits)
    if isinstance(column, Arrays):
        return Arrays((array.copy() for array in column), column.dtype)
    if isinstance(column, Bytes):
        return column._view(tuple(buffer.copy() for buffer in column._buffers), column._spans, column.shape)
    return column.copy() if isinstance(column, np.ndarray) and not column.flags.writeable else column


def _view(value: Any) -> Column:
    chunks = value.chunks
    # One null inside a fixed-size list decides the kind of the whole column.
    if not chunks or (len(chunks) > 1 and isinstance(value.type, pa.FixedSizeListType)):
        chunks = [value.combine_chunks()]
    column: Column = concat_columns([_column(chunk) for chunk in chunks])
    return column


def _column(array: Any) -> Any:
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _fixed_shape_tensors(array)
    if isinstance(kind, pa.BaseExtensionType):
        return _column(array.storage)
    if isinstance(kind, pa.RunEndEncodedType):
        return _column(pc.run_end_decode(array))
    # A dictionary's null_count leaves out the nulls among its values, which `coded` finds.
    valid = array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else np.ones(len(array), bool)
    if isinstance(kind, pa.DictionaryType):
        if not len(array.dictionary):
            return _column(pa.nulls(len(array), kind.value_type))
        return coded(_column(array.dictionary), array.indices.fill_null(0).to_numpy(), valid)
    return with_nulls(_values(array, valid), valid)


def _values(array: Any, valid: NDArray[np.bool_]) -> Any:
    """Every row of `array`, with a zero or an empty value in the place of a null."""
    kind = array.type
    if pa.types.is_null(kind):
        return np.zeros(len(array), UNTYPED)
    if kind in _TEXT or kind in _BINARY or pa.types.is_fixed_size_binary(kind):
        return _byte_strings(array.cast(pa.large_binary()), Strings if kind in _TEXT else Bytes)
    if isinstance(kind, _LISTS):
        return Ragged(_column(array.flatten()), splits_of(array.value_lengths().fill_null(0).to_numpy()))
    if isinstance(kind, pa.FixedSizeListType):
        return _fixed_size_lists(array, valid)
    if isinstance(kind, pa.StructType) and (column := _from_struct(array, valid)) is not None:
        return column
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if is_number or pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        return _spread(
            (array.drop_null() if array.null_count else array).to_numpy(zero_copy_only=False), valid
        )
    raise TypeError(f"no kind of column holds Arrow's {kind}; cast it, or split it into columns")


def _spread(real: Any, valid: NDArray[np.bool_]) -> Any:
    """The rows of `real` in the places that are valid."""
    if isinstance(real, Bytes):
        spans = np.zeros((len(valid), int(np.prod(real.shape[1:])), 3), np.int64)
        spans[valid] = real._spans.reshape(len(real), spans.shape[1], 3)
        return real._view(real._buffers, spans.reshape(-1, 3), (len(valid), *real.shape[1:]))
    if len(real) == len(valid):
        return real
    values = np.zeros((len(valid), *real.shape[1:]), real.dtype)
    values[valid] = real
    return values


def _byte_strings(array: Any, kind: type[Bytes]) -> Bytes:
    if not len(array):
        return kind()
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    values = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return kind._from_packed(values, edges - edges[0])


def _fixed_size_lists(array: Any, valid: NDArray[np.bool_]) -> Any:
    size, flat = array.type.list_size, _column(array.flatten())  # It leaves out the rows that are null.
    if not isinstance(flat, np.ndarray | Bytes):  # A dense array has no room for nulls or lists in a row.
        return Ragged(flat, splits_of(valid * size))
    shape = (int(valid.sum()), size, *flat.shape[1:])
    rows = flat._view(flat._buffers, flat._spans, shape) if isinstance(flat, Bytes) else flat.reshape(shape)
    return rows if valid.all() else _spread(rows, valid)


def _fixed_shape_tensors(array: Any) -> Column:
    column = _column(array.storage)
    values = column.values if isinstance(column, Masked) else column
    if not isinstance(values, np.ndarray):
        raise TypeError(f"a row of {array.type} must hold numbers, and no null")
    values = values.reshape(len(values), *array.type.shape)
    if order := array.type.permutation:
        values = np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in order)))
    return Masked(values, column.valid) if isinstance(column, Masked) else values


def _from_struct(array: Any, valid: NDArray[np.bool_]) -> Column | None:
    """The structs that `Batch.to_arrow` makes, of complex numbers and of `Arrays`. For any other, None."""
    names = [field.name for field in array.type]
    if names not in _OWN_STRUCTS:
        return None
    fields = [_column(field) for field in array.drop_null().flatten()]
    if names[0] == "real":
        if not all(isinstance(f, np.ndarray) and f.dtype.kind == "f" and f.ndim == 1 for f in fields):
            return None
        numbers = np.empty(len(fields[0]), np.result_type(*fields, np.complex64))
        numbers.real, numbers.imag = fields
        column: Column = _spread(numbers, valid)
        return column
    if names[0] == "shape":
        if not all(isinstance(f, Ragged) and isinstance(f.values, np.ndarray | Bytes) for f in fields):
            return None
        dtype = np.asarray(fields[1].values[:0]).dtype
        rows = (np.asarray(data).reshape(shape) for shape, data in zip(*fields, strict=True))
    else:
        dtype = None
        rows = (
            (np.asarray(strings) if data is None else np.frombuffer(data, numpy_dtype(name)).copy()).reshape(
                shape
            )
            for name, shape, data, strings in zip(*fields, strict=True)
        )
    return Arrays([next(rows) if real else np.empty(0, dtype) for real in valid], dtype)
