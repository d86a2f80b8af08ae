"""A graph as text or JSON.

protobuf's text printer quietly drops unknown fields and the sign and payload of a NaN. This one gives the
same layout, and keeps each of them or refuses.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from streamrec import _proto
from streamrec._checks import boolean
from streamrec._errors import DecodeError
from streamrec._proto._parse import has_unknown_fields
from streamrec.decode._tensor_proto import Array
from streamrec.graph._attrs import require_graph
from streamrec.graph._constants import pack_tensor

_WAY_OUT = "lossy=True (--lossy) writes it without"
_STEP = 1 << 14  # Values or bytes to spell at a time. Each is a Python object meanwhile.
_FLOAT_FIELDS = ("float_val", "double_val", "scomplex_val", "dcomplex_val")


def to_text(graph: _proto.GraphDef, *, lossy: bool = False) -> str:
    """The graph in protobuf's text format, in ASCII, with attributes sorted by name.

    Text cannot spell a NaN's payload, so a tensor that lists such a NaN is written packed. What text cannot
    hold in any way, such as a field from a newer TensorFlow, raises `DecodeError` unless `lossy` is set.
    """
    return "".join(text_parts(graph, lossy))


def text_parts(graph: _proto.GraphDef, lossy: bool) -> Iterator[str]:
    """`to_text` in small parts, since the text is many times the size of the graph."""
    _require_known_fields(graph, lossy)
    return _lines(graph, "", lossy)


def to_json(graph: _proto.GraphDef, *, lossy: bool = False) -> str:
    """The graph in protobuf's JSON mapping. Unknown fields raise `DecodeError` unless `lossy` is set."""
    from google.protobuf import json_format

    _require_known_fields(graph, lossy)
    return json_format.MessageToJson(graph, sort_keys=True)


def _require_known_fields(graph: _proto.GraphDef, lossy: bool) -> None:
    boolean("lossy", lossy)
    require_graph(graph)
    if not lossy and has_unknown_fields(graph):
        node = next((f"node {node.name!r}" for node in graph.node if has_unknown_fields(node)), "the graph")
        raise DecodeError(f"{node} has fields that this streamrec has no name for; {_WAY_OUT} them")


def _lines(message: Any, indent: str, lossy: bool) -> Iterator[str]:
    if message.DESCRIPTOR.name == "TensorProto" and _lists_nan_payload(message):
        message = copy.deepcopy(message)
        pack_tensor(message)
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            key_field, value_field = field.message_type.fields
            for key in sorted(value):
                yield f"{indent}{field.name} {{\n"
                yield from _field_lines(key_field, [key], indent + "  ", lossy)
                yield from _field_lines(value_field, [value[key]], indent + "  ", lossy)
                yield f"{indent}}}\n"
        else:
            yield from _field_lines(field, value if hasattr(value, "extend") else [value], indent, lossy)


def _field_lines(field: Any, values: Any, indent: str, lossy: bool) -> Iterator[str]:
    if field.message_type:
        for value in values:
            yield f"{indent}{field.name} {{\n"
            yield from _lines(value, indent + "  ", lossy)
            yield f"{indent}}}\n"
    elif field.cpp_type == field.CPPTYPE_STRING:
        for value in values:
            yield f'{indent}{field.name}: "'
            yield from _escaped(value.encode() if isinstance(value, str) else value)
            yield '"\n'
    else:
        start = f"{indent}{field.name}: "
        for first in range(0, len(values), _STEP):
            yield start + f"\n{start}".join(_spell(field, values[first : first + _STEP], lossy)) + "\n"


def _escaped(data: bytes) -> Iterator[str]:
    from google.protobuf.text_encoding import CEscape

    return (CEscape(data[first : first + _STEP], False) for first in range(0, len(data), _STEP))


def _spell(field: Any, values: Any, lossy: bool) -> Iterable[str]:
    if field.cpp_type == field.CPPTYPE_ENUM:
        known = field.enum_type.values_by_number
        return (known[number].name if number in known else str(number) for number in values)
    if field.cpp_type == field.CPPTYPE_BOOL:
        return ("true" if value else "false" for value in values)
    if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
        numbers = _numbers(field, values)
        if not lossy and _has_nan_payload(numbers):
            raise DecodeError(f"field {field.name!r} holds a NaN with a payload; {_WAY_OUT} the payload")
        return _spell_floats(numbers)
    return map(str, values)


def _spell_floats(numbers: Array) -> list[str]:
    shortest = np.array([float(str(number)) for number in numbers])
    # Parsers round twice, through float64, which turns a few of the shortest spellings into a neighbour.
    with np.errstate(invalid="ignore"):
        exact = np.where(shortest.astype(numbers.dtype) == numbers, shortest, numbers)
    words = list(map(repr, exact.tolist()))
    for position in np.flatnonzero(np.isnan(numbers) & np.signbit(numbers)):
        words[position] = "-nan"
    return words


def _numbers(field: Any, values: Any) -> Array:
    return np.array(values, np.float32 if field.cpp_type == field.CPPTYPE_FLOAT else np.float64)


def _lists_nan_payload(tensor: _proto.TensorProto) -> bool:
    fields = tensor.DESCRIPTOR.fields_by_name
    listed = ((fields[name], getattr(tensor, name)) for name in _FLOAT_FIELDS)
    return any(values and _has_nan_payload(_numbers(field, values)) for field, values in listed)


def _has_nan_payload(numbers: Array) -> bool:
    nans = np.abs(numbers[np.isnan(numbers)])
    return nans.tobytes() != np.full_like(nans, np.nan).tobytes()
