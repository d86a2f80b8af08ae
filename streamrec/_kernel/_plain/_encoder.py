"""Columns to Examples and SequenceExamples, in Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _proto
from streamrec._kernel._plain._frames import values_of
from streamrec._kernel._plain._wire import layer
from streamrec._kernel._types import MAX_MESSAGE_SIZE, Kind, Spans, Written

_LISTS = {Kind.BYTES: "bytes_list", Kind.FLOAT: "float_list", Kind.INT64: "int64_list"}


def serialize_feature(kind: Kind, values: Sequence[Any]) -> bytes:
    return bytes(_proto.Feature(**{_LISTS[kind]: {"value": values}}).SerializeToString())


def _value(column: Written, values: list[Any], row: int) -> bytes:
    """The row's Feature or FeatureList."""

    def feature(cell: int) -> bytes:
        if column.step_valid is not None and not column.step_valid[cell]:
            return b""
        return serialize_feature(column.kind, values[column.splits[cell] : column.splits[cell + 1]])

    if column.step_splits is None:
        return feature(row)
    steps = layer()
    steps.first.extend(map(feature, range(*column.step_splits[row : row + 2])))
    return bytes(steps.SerializeToString())


def encode_examples(columns: Sequence[Written], rows: int) -> tuple[NDArray[np.uint8], Spans]:
    listed = [
        list(map(bytes, values_of(*column.values))) if column.kind == Kind.BYTES else column.values.tolist()
        for column in columns
    ]
    data = bytearray()
    spans = np.zeros((rows, 3), np.int64)
    for row in range(rows):
        # Not the real map type, which would write the names in an order of its own.
        record, features, lists = layer(), layer(), layer()
        for column, values in zip(columns, listed, strict=True):
            if column.valid is None or column.valid[row]:
                entry = layer()
                entry.first.append(column.name)
                entry.second.append(_value(column, values, row))
                (features if column.step_splits is None else lists).first.append(entry.SerializeToString())
        if sum(map(len, [*features.first, *lists.first])) > MAX_MESSAGE_SIZE:
            raise OverflowError(row)
        record.first.append(features.SerializeToString())
        if lists.first:
            record.second.append(lists.SerializeToString())
        spans[row, 1] = len(data)
        data += record.SerializeToString()
        spans[row, 2] = len(data) - spans[row, 1]
    return np.frombuffer(data, np.uint8), spans
