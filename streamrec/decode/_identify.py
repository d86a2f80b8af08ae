"""What a payload is, judged by its content. For looking at files; decoding never guesses."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from google.protobuf.message import DecodeError as ProtobufError

from streamrec import _proto
from streamrec._errors import Error
from streamrec._proto._parse import has_unknown_fields
from streamrec.decode._events import event_rows, parse_event
from streamrec.decode._parsed_size import MAX_SMALL_FIELDS, check_parsed_size
from streamrec.decode._tensors import TensorReader
from streamrec.decode._varint import read_varint

PayloadType: TypeAlias = Literal["example", "sequence_example", "event", "tensor", "message", "bytes"]

_MAX_SHOWN_TENSOR = 16 << 20
_MAX_DEPTH = 16
_UNMEASURED = 16 << 20  # A long SequenceExample has many small fields, and is shown up to this size.


class Field(NamedTuple):
    """A field of a message whose schema is not known. The value of a "message" is a list of fields."""

    number: int
    type: Literal["varint", "fixed32", "fixed64", "bytes", "message"]
    value: Any


def identify(payload: bytes) -> tuple[PayloadType, Any]:
    """The type of `payload`, and its content.

    That is a SequenceExample message for both kinds of example, the rows of an event, the array of a
    tensor, the fields of another message, or else the payload itself. A message that would take too
    much memory to parse raises LimitError.
    """
    if len(payload) > _UNMEASURED:
        for message_class in _proto.SequenceExample, _proto.Event, _proto.TensorProto:
            check_parsed_size(payload, message_class)
    example = _parse(_proto.SequenceExample, payload)
    if example is not None and _is_plausible(example):
        return "sequence_example" if example.HasField("feature_lists") else "example", example
    if not _is_text(payload):
        with contextlib.suppress(Error):
            if (event := parse_event(payload)).wall_time or event.summary.value:
                return "event", event_rows(event, TensorReader(_MAX_SHOWN_TENSOR))
        if (array := tensor_in(payload)) is not None:
            return "tensor", array
        if fields := _raw_fields(payload, 0, itertools.count()):
            return "message", fields
    return "bytes", payload


def tensor_in(data: bytes) -> Any:
    """The array that `data` holds if it is a TensorProto, and else None."""
    with contextlib.suppress(Error):
        if len(data) > _UNMEASURED:
            check_parsed_size(data, _proto.TensorProto)
        tensor = _parse(_proto.TensorProto, data)
        if tensor is not None and tensor.HasField("tensor_shape") and not has_unknown_fields(tensor):
            return TensorReader(_MAX_SHOWN_TENSOR).read(tensor)
    return None


def feature_values(feature: _proto.Feature) -> tuple[str | None, Any]:
    """The dtype of a Feature, or None if it has no kind, and its values."""
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None, ()
    dtype = {"bytes_list": "bytes", "float_list": "float32", "int64_list": "int64"}[kind]
    return dtype, getattr(feature, kind).value


def _parse(message_type: Any, payload: bytes) -> Any:
    try:
        return message_type.FromString(payload)
    except ProtobufError:
        return None


def _is_plausible(example: Any) -> bool:
    if has_unknown_fields(example):
        return False
    features, lists = example.context.feature, example.feature_lists.feature_list
    if any(f.WhichOneof("kind") for f in features.values()) or any(s.feature for s in lists.values()):
        return True
    # Messages that wrap Examples parse too, with whole Examples in the place of names.
    return all(name.isprintable() for name in (*features, *lists))


def _is_text(data: bytes) -> bool:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return False
    # A message starts with a tag, and that of field 1 is often a line feed.
    return text[:1].isprintable() and "".join(text.split()).isprintable()


def _raw_fields(data: bytes, depth: int, seen: Iterator[int]) -> list[Field] | None:
    """None if `data` is no message, or once `seen` has counted too many fields to show."""
    fields = []
    position = 0
    try:
        while position < len(data):
            tag, position = read_varint(data, position)
            number, wire_type = divmod(tag, 8)
            if not 0 < number < 1 << 29 or wire_type not in (0, 1, 2, 5) or next(seen) > MAX_SMALL_FIELDS:
                return None
            if wire_type == 0:
                value, position = read_varint(data, position)
                fields.append(Field(number, "varint", (value + 2**63) % 2**64 - 2**63))
            elif wire_type == 1:
                fields.append(Field(number, "fixed64", struct.unpack_from("<Q", data, position)[0]))
                position += 8
            elif wire_type == 5:
                fields.append(Field(number, "fixed32", struct.unpack_from("<I", data, position)[0]))
                position += 4
            else:
                length, start = read_varint(data, position)
                if (position := start + length) > len(data):
                    return None
                content = data[start:position]
                is_leaf = depth == _MAX_DEPTH or _is_text(content)
                inner = None if is_leaf else _raw_fields(content, depth + 1, seen)
                fields.append(Field(number, "message", inner) if inner else Field(number, "bytes", content))
    except (ValueError, struct.error):
        return None
    return fields
