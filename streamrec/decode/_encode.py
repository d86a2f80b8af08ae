"""Columns back to tf.Example and SequenceExample."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import LimitError
from streamrec._kernel._types import MAX_MESSAGE_SIZE, Kind, Written
from streamrec.decode._batch import Batch, naming_column
from streamrec.decode._bytes import splits_of
from streamrec.decode._columns import Arrays, Bytes, Column, Masked, Ragged, as_column, describe_column


def encode_examples(columns: Mapping[str, Any], *, sequence: Mapping[str, Any] | None = None) -> Bytes:
    """Serialize each row of `columns` as a tf.Example. Pass the result to `RecordWriter.write_many`.

    A column is one of streamrec's, an array, or a list with one entry a row. Integers and booleans are stored
    as int64, floats as float32, and text as UTF-8. A row with a shape is flattened, and a null is left out.
    The rows of `Arrays`, or of a list of arrays that are not all vectors, are stored as TensorProtos, which
    `Serialized` reads.

    With `sequence`, each row is a tf.SequenceExample whose context is `columns`. A row of a column in
    `sequence` is a list of steps, or an array whose first axis counts them. Each step is stored as a row is.
    """
    context = Batch(columns)
    lists = Batch({} if sequence is None else sequence)
    if context and lists and context.num_rows != lists.num_rows:
        raise ValueError(f"the sequence has {lists.num_rows} rows, and the context has {context.num_rows}")
    written = []
    for given, batch, prepare in (columns, context, _feature), (sequence or {}, lists, _feature_list):
        for name, column in batch.items():
            with naming_column(name):
                written.append(prepare(name, column, isinstance(given[name], list)))
    try:
        data, spans = _kernel.encode_examples(written, (lists or context).num_rows)
    except OverflowError as error:
        reason = f"row {error} is larger than the {MAX_MESSAGE_SIZE} bytes that a protobuf message can have"
        raise LimitError(reason, limit=MAX_MESSAGE_SIZE) from None
    return Bytes._view((data,), spans)


def _joined(column: Arrays) -> Ragged:
    """Each array as a list along its first axis."""
    # An empty array has no say in the type, since numpy makes it float.
    filled = [array for array in column if len(array)] or list(column)[:1] or [np.empty(0)]
    return Ragged(as_column(np.concatenate(filled)), splits_of([len(array) for array in column]))


def _unmasked(column: Column) -> tuple[Column, NDArray[np.bool_] | None]:
    if isinstance(column, Masked):
        return column.values, np.ascontiguousarray(column.valid)
    return column, None


def _feature_list(name: str, column: Column, from_list: bool) -> Written:
    rows, valid = _unmasked(column)
    if isinstance(rows, Arrays) and all(array.ndim for array in rows):
        rows = _joined(rows)
    elif isinstance(rows, np.ndarray | Bytes) and len(rows.shape) > 1:
        count, steps, *step_shape = rows.shape
        shape = (count * steps, *step_shape)
        flat = (
            rows._view(rows._buffers, rows._spans, shape) if isinstance(rows, Bytes) else rows.reshape(shape)
        )
        rows = Ragged(flat, np.arange(count + 1) * steps)
    elif not len(rows):
        rows = Ragged([], [0])
    if not isinstance(rows, Ragged):
        raise TypeError(f"a row of a sequence is a list of steps, so it cannot be {describe_column(column)}")
    cells = _feature(name, rows.values, from_list)
    return cells._replace(valid=valid, step_splits=np.array(rows.row_splits), step_valid=cells.valid)


def _feature(name: str, column: Column, from_list: bool) -> Written:
    values, valid = _unmasked(column)
    splits = None
    if from_list and isinstance(values, Arrays) and all(array.ndim == 1 for array in values):
        values = _joined(values)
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


@functools.cache  # numpy is slow to name a dtype.
def _kind_of(dtype: np.dtype[Any]) -> Kind:
    if dtype.name.startswith(("float", "bfloat")):
        return Kind.FLOAT
    if dtype.name.startswith(("int", "uint", "bool")):
        return Kind.INT64
    raise TypeError(f"an Example has no list of {dtype.name}")


def _stored(values: NDArray[Any]) -> tuple[Kind, NDArray[Any]]:
    if _kind_of(values.dtype) == Kind.FLOAT:
        with np.errstate(over="ignore", invalid="ignore"):
            return Kind.FLOAT, np.ascontiguousarray(values, np.float32).reshape(-1)
    if values.dtype.kind == "u" and values.itemsize == 8 and values.max(initial=0) >= 2**63:
        raise ValueError(f"{values.max()} does not fit int64; to store its bits, pass values.view('int64')")
    return Kind.INT64, np.require(values, np.int64, ["C", "A"]).reshape(-1)
