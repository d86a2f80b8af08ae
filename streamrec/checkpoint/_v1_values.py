"""The values in a V1 entry, a part at a time. Parsed whole, bytes would take ten times their size."""

from __future__ import annotations

from collections.abc import Iterator

from streamrec import _proto
from streamrec.checkpoint._catalog import parse
from streamrec.decode._dtypes import TensorType
from streamrec.decode._tensor_proto import Array, listed_values
from streamrec.decode._varint import read_varint, write_varint

PART_SIZE = 1 << 20  # A multiple of every element's size.

_WITH_LENGTH = 2  # The wire type of messages, strings and packed numbers.
_FIXED_WIDTH = ("float_val", "double_val", "scomplex_val", "dcomplex_val", "float8_val")


def value_parts(entry: memoryview, kind: TensorType) -> Iterator[Array]:
    """The values of a serialized SavedTensorSlices, in order."""
    saved = _inner(entry, _proto.SavedTensorSlices) if len(entry) > PART_SIZE else None
    tensor = saved and _inner(saved, _proto.SavedSlice)
    if not tensor:  # It is small, or not laid out as TensorFlow does it.
        yield listed_values(parse(_proto.SavedTensorSlices, bytes(entry), "its data").data.data, kind)
        return
    for part in _cut(tensor, kind):
        yield listed_values(parse(_proto.TensorProto, part, "its data"), kind)


def _fields(message: memoryview) -> Iterator[tuple[int, int, int]]:
    """Tag, start and end of each field's content, up to the first field that is broken or has no length."""
    end = 0
    while end < len(message):
        try:
            tag, start = read_varint(message, end)
            size, start = read_varint(message, start)
        except ValueError:
            return
        if tag & 7 != _WITH_LENGTH or (end := start + size) > len(message):
            return
        yield tag, start, end


def _tag(message_class: type[_proto.TensorProto], name: str) -> int:
    return int(message_class.DESCRIPTOR.fields_by_name[name].number) << 3 | _WITH_LENGTH


def _inner(message: memoryview, message_class: type[_proto.SavedSlice]) -> memoryview | None:
    """The content of the field `data`, if it comes once, and last."""
    wanted = _tag(message_class, "data")
    for tag, start, end in _fields(message):
        if tag == wanted:
            return message[start:end] if end == len(message) else None
    return None


def _cut(tensor: memoryview, kind: TensorType) -> Iterator[bytes]:
    """Small TensorProtos that together list the same values."""
    packed = None if kind.is_string else _tag(_proto.TensorProto, kind.field)
    taken = previous_end = 0
    for tag, start, end in _fields(tensor):
        if tag == packed:
            yield bytes(tensor[taken:previous_end])
            while start < end:
                stop = min(start + PART_SIZE, end)
                while kind.field not in _FIXED_WIDTH and stop < end and tensor[stop - 1] & 0x80:
                    stop += 1  # To the end of a varint.
                yield write_varint(tag) + write_varint(stop - start) + tensor[start:stop]
                start = stop
            taken = end
        elif end - taken >= PART_SIZE:
            yield bytes(tensor[taken:end])
            taken = end
        previous_end = end
    yield bytes(tensor[taken:])
