"""Columns back to tf.Example."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import LimitError
from streamrec._kernel._types import MAX_MESSAGE_SIZE, Kind, Written
from streamrec.decode._bytes import splits_of
from streamrec.decode._columns import Arrays, Bytes, Column, Masked, Ragged, as_column, describe_column


def encode_examples(columns: Mapping[str, Any]) -> Bytes:
    """Serialize each row of `columns` as a tf.Example. Pass the result to `RecordWriter.write_many`.

    A column is one of streamrec's, an array, or a list with one entry a row. Integers and booleans are stored
    as int64, floats as float32, and text as UTF-8. A row with a shape is flattened, and a null is left out.
    The rows of `Arrays`, or of a list of arrays that are not all vectors, are stored as TensorProtos, which
    `Serialized` reads.
    """
    if not isinstance(columns, Mapping):
        raise TypeError(f"columns must be a mapping of names to columns, not {type(columns).__name__}")
    written = []
    rows = getattr(columns, "num_rows", None)
    for name, given in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"feature names must be str, not {name!r}")
        try:
            column = as_column(given)
            written.append(_written(name, _vectors_as_lists(column) if isinstance(given, list) else column))
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"column {name!r}: {error}"
            ) from None
        if rows is not None and len(column) != rows:
            raise ValueError(f"column {name!r} has {len(column)} rows, and the others have {rows}")
        rows = len(column)
    try:
        data, spans = _kernel.encode_examples(written, rows or 0)
    except OverflowError as error:
        reason = f"row {error} is larger than the {MAX_MESSAGE_SIZE} bytes that a protobuf message can have"
        raise LimitError(reason, limit=MAX_MESSAGE_SIZE) from None
    return Bytes._view((data,), spans)


def _vectors_as_lists(column: Column) -> Column:
    if isinstance(column, Masked):
        return Masked(_vectors_as_lists(column.values), column.valid)
    if not isinstance(column, Arrays) or any(array.ndim != 1 for array in column):
        return column
    # An empty array has no say in the type, since numpy makes it float.
    filled = [array for array in column if len(array)] or [column[0]]
    return Ragged(as_column(np.concatenate(filled)), splits_of([len(array) for array in column]))


def _written(name: str, column: Column) -> Written:
    valid = splits = None
    values = column
    if isinstance(values, Masked):
        values, valid = values.values, np.ascontiguousarray(values.valid)
    if isinstance(values, Ragged):
        values, splits = values.values, values.row_splits
    if isinstance(values, Ragged | Masked):
        raise TypeError(
            f"a feature of an Example is one flat list, so it cannot hold {describe_column(column)}"
        )
    if isinstance(values, Arrays):
        from streamrec.decode._tensor_proto import array_to_tensor

        values = Bytes(array_to_tensor(array).SerializeToString() for array in values)
    if splits is None:
        splits = np.arange(len(values) + 1, dtype=np.int64)
    splits = splits * math.prod(values.shape[1:])
    if isinstance(values, Bytes):
        return Written(name.encode(), Kind.BYTES, (values._buffers, values._spans), splits, valid)
    return Written(name.encode(), *_stored(values), splits, valid)


def _stored(values: NDArray[Any]) -> tuple[Kind, NDArray[Any]]:
    name = values.dtype.name
    if name.startswith(("float", "bfloat")):
        with np.errstate(over="ignore", invalid="ignore"):
            return Kind.FLOAT, np.ascontiguousarray(values, np.float32).reshape(-1)
    if not name.startswith(("int", "uint", "bool")):
        raise TypeError(f"an Example has no list of {name}")
    if name == "uint64" and values.max(initial=0) >= 2**63:
        raise ValueError(f"{values.max()} does not fit int64; to store its bits, pass values.view('int64')")
    return Kind.INT64, np.require(values, np.int64, ["C", "A"]).reshape(-1)
