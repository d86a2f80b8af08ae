"""Example's outer layers, parsed one at a time, so that a feature that nobody wants stays unread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from streamrec import _proto


class Malformed(Exception):
    """The bytes are not a protobuf message."""


class Map(NamedTuple):
    """Each name's serialized value, in the parts that protobuf would merge."""

    entries: dict[bytes, list[bytes]]
    looks_foreign: bool
    has_values: bool  # Those that a later entry replaces count too.


@functools.cache
def _layer_type() -> Any:
    """Any message that uses fields 1 and 2. The real map type would drop an entry with an unknown field."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="layer.proto", syntax="proto3")
    layer = file.message_type.add(name="Layer")
    for number, name in enumerate(("first", "second"), 1):
        layer.field.add(name=name, number=number, type="TYPE_BYTES", label="LABEL_REPEATED")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Layer"))


def _merged(message: Any, parts: Iterable[bytes | memoryview]) -> Any:
    from google.protobuf.message import DecodeError

    try:
        for part in parts:
            message.MergeFromString(part)
    except DecodeError:
        raise Malformed from None
    return message


def layer(*parts: bytes | memoryview) -> Any:
    """A message whose `first` and `second` list the serialized fields 1 and 2."""
    return _merged(_layer_type()(), parts)


def has_unknown_fields(message: Any) -> bool:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return bool(message.ByteSize() != size)


def read_map(parts: Iterable[bytes]) -> Map:
    """Read serialized Features or FeatureLists."""
    outer = layer(*parts)
    entries = {}
    has_values = False
    looks_foreign = bool(outer.second) or has_unknown_fields(outer)
    for entry in map(layer, outer.first):
        name = entry.first[-1] if entry.first else b""
        entries[name] = list(entry.second)
        has_values |= any(entry.second)
        # In a message that wraps Examples, what stands in the place of a name is a message itself.
        looks_foreign |= has_unknown_fields(entry) or (name.startswith(b"\n") and not entry.second)
    return Map(entries, looks_foreign, has_values)


def read_feature(parts: Iterable[bytes]) -> tuple[int, Any]:
    """The kind of a serialized Feature, or 0, and its values."""
    fields = _merged(_proto.Feature(), parts).ListFields()
    return (fields[0][0].number, fields[0][1].value) if fields else (0, ())


def stored_names(payload: bytes) -> tuple[list[bytes], list[bytes]]:
    """The names of a record's features and of its feature lists, as far as they can be read."""
    names: tuple[list[bytes], list[bytes]] = ([], [])
    with contextlib.suppress(Malformed):
        record = layer(payload)
        names[0].extend(read_map(record.first).entries)
        names[1].extend(read_map(record.second).entries)
    return names
