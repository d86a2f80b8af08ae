"""Columns back to tf.Example and SequenceExample."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import LimitError
from streamrec._kernel._types import MAX_MESSAGE_SIZE, Kind, Written
from streamrec.decode._batch import Batch, naming_column
from streamrec.decode._casts import check_float32, check_int64
from streamrec.decode._columns import (
    Arrays,
    Bytes,
    Column,
    Masked,
    Ragged,
    describe_column,
    is_untyped,
    take_rows,
    with_nulls,
)
from streamrec.decode._convert import as_lists, as_mapping, viewed_fields
from streamrec.decode._encoded_images import EncodedImages


def encode_examples(columns: Any, *, sequence: Any = None) -> Bytes:
    """Serialize each row of `columns` as a tf.Example. Pass the result to `RecordWriter.write_many`.

    `columns` is a mapping of names to columns, a data frame or an Arrow table. A column is anything that a
    transform may return. Integers and booleans are stored as int64, floats as float32, and text as UTF-8.
    A row with a shape is flattened, and a null is left out. The rows of `Arrays`, or of a list of arrays that
    are not all vectors, are stored as TensorProtos, which `Serialized` reads. Each field of an Arrow struct
    is a feature named `column/field`.

    A float's fraction is rounded. A value that would change more than that raises ValueError: 1e300, a time
    in seconds, or an integer past int64. Cast the column to float32 yourself to accept the change.

    With `sequence`, each row is a tf.SequenceExample whose context is `columns`. A row of a column in
    `sequence` is a list of steps, or an array whose first axis counts them. Each step is stored as a row is.
    """
    return serialize(*stored_features(columns, {} if sequence is None else sequence))


def example_batch(columns: Any, *, has_steps: bool) -> Batch:
    """`columns` as those of an Example. Arrow's are views of its buffers, and structs become their fields."""
    found: dict[str, Any] = {}
    is_own = set()
    for name, value in as_mapping(columns).items():
        with naming_column(name):
            leaves = viewed_fields(name, value)
        for leaf, column in leaves:
            if leaf in found:
                raise ValueError(f"the table has two columns named {leaf!r}, and one is a struct's field")
            found[leaf] = column
            if isinstance(column, Arrays | Masked | Ragged):
                is_own.add(leaf)
    batch = Batch(found)
    converted = dict(batch)
    for name in converted.keys() - is_own:
        with naming_column(name):
            converted[name] = _vectors_as_lists(converted[name], has_steps)
    return Batch(converted, batch.num_rows)


def _vectors_as_lists(column: Column, has_steps: bool) -> Column:
    """A list of vectors is stored as lists of values. Only the user's own `Arrays` of them are tensors."""
    if isinstance(column, Masked):
        return Masked(_vectors_as_lists(column.values, has_steps), column.valid)
    if has_steps and isinstance(column, Ragged):
        return Ragged(_vectors_as_lists(column.values, False), column.row_splits)
    if isinstance(column, Arrays) and all(array.ndim == 1 for array in column):
        return as_lists(column)
    return column


def stored_features(columns: Any, sequence: Any) -> tuple[list[Written], int]:
    """The features and feature lists as the kernel takes them, and the number of rows."""
    context, lists = example_batch(columns, has_steps=False), example_batch(sequence, has_steps=True)
    if context and lists and context.num_rows != lists.num_rows:
        raise ValueError(f"the sequence has {lists.num_rows} rows, and the context has {context.num_rows}")
    written = []
    for batch, prepare in (context, _feature), (lists, _feature_list):
        for name, column in batch.items():
            with naming_column(name):
                written.append(prepare(name, column))
    return written, (lists or context).num_rows


def serialize(features: list[Written], rows: int) -> Bytes:
    try:
        data, spans = _kernel.encode_examples(features, rows)
    except OverflowError as error:
        reason = f"row {error} is larger than the {MAX_MESSAGE_SIZE} bytes that a protobuf message can have"
        raise LimitError(reason, limit=MAX_MESSAGE_SIZE) from None
    return Bytes._view((data,), spans)


def check_values(column: Column) -> None:
    """Raise ValueError if an Example would lose a value of `column`. What lies under a null is no value."""
    numbers: Any = column
    while isinstance(numbers, Ragged | Masked):
        numbers = numbers.values
    if not isinstance(numbers, np.ndarray) or numbers.dtype.kind not in "fu" or numbers.itemsize < 8:
        return
    if isinstance(column, Masked):
        check_values(take_rows(column.values, column.valid))
    elif isinstance(column, Ragged):
        check_values(column.values)
    elif numbers.dtype.kind == "f":
        check_float32(numbers)
    else:
        check_int64(numbers)


def _unmasked(column: Column) -> tuple[Column, NDArray[np.bool_] | None]:
    if isinstance(column, Masked):
        return column.values, np.ascontiguousarray(column.valid)
    return column, None


def _feature_list(name: str, column: Column) -> Written:
    rows, valid = _unmasked(column)
    if isinstance(rows, Arrays) and all(array.ndim for array in rows):
        rows = as_lists(rows)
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
    steps = rows.values if valid is None else with_nulls(rows.values, np.repeat(valid, rows.row_lengths()))
    cells = _feature(name, steps)
    return cells._replace(valid=valid, step_splits=np.array(rows.row_splits), step_valid=cells.valid)


def _feature(name: str, column: Column) -> Written:
    values, valid = _unmasked(column)
    splits = None
    check_values(values if valid is None else Masked(values, valid))
    if is_untyped(values):  # An empty list of the wrong kind would be an error to its reader.
        valid = np.zeros(len(values), bool)
    if isinstance(values, Ragged):
        values, splits = values.values, values.row_splits
    if isinstance(values, Masked) and values.valid.all():
        values = values.values
    if isinstance(values, Masked):
        raise TypeError("a feature of an Example is one flat list, so it cannot hold a null among its values")
    if isinstance(values, Ragged | EncodedImages):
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
    advice = ": cast it to int64, which counts in its unit" if dtype.kind in "Mm" else ""
    raise TypeError(f"an Example has no list of {dtype.name}{advice}")


def _stored(values: NDArray[Any]) -> tuple[Kind, NDArray[Any]]:
    if _kind_of(values.dtype) == Kind.FLOAT:
        with np.errstate(over="ignore", invalid="ignore"):
            return Kind.FLOAT, np.ascontiguousarray(values, np.float32).reshape(-1)
    return Kind.INT64, np.require(values, np.int64, ["C", "A"]).reshape(-1)
