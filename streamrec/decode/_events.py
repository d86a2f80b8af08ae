"""TensorBoard's event files as rows."""

from __future__ import annotations

import posixpath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec import _proto
from streamrec._errors import DecodeError, LimitError
from streamrec.decode._columns import Arrays, Bytes, Column, Masked, Strings
from streamrec.decode._parsed_size import check_parsed_size
from streamrec.decode._tensor_proto import MAX_TENSOR_SIZE
from streamrec.decode._tensors import MessageDecoder, TensorReader

MAX_EVENT_VALUES = 100_000
_SMALLEST_VALUE = 8  # In bytes: a real value has a tag and some content.
_FEW_VALUES = 16

_NO_TENSOR = np.empty(0, np.float32)


class EventRow(NamedTuple):
    wall_time: float
    step: int
    kind: str
    tag: str = ""
    plugin: str = ""
    value: float | None = None
    tensor: NDArray[Any] | None = None
    data: bytes | None = None
    plugin_data: bytes | None = None


class Events(MessageDecoder[list[EventRow]]):
    """Each record is a TensorBoard event. It gives a row for each summary value, and at least one.

    The columns are `run` (the file's folder within the source), `wall_time`, `step`, `kind`, `tag` and
    `plugin`, and the nullable `value` (a scalar, however it was written), `tensor`, `data` (the bytes of
    anything else, such as an image or a graph) and `plugin_data` (what the writer stored for the plugin,
    such as hyperparameters).
    """

    _one_row_per_record = False
    _has_file_columns = True

    def __init__(self, *, max_tensor_size: int = MAX_TENSOR_SIZE) -> None:
        super().__init__(max_tensor_size)

    def _parse(self, payload: memoryview, tensors: TensorReader) -> list[EventRow]:
        return event_rows(parse_event(payload, self.max_tensor_size), tensors)

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        return self._decode_rows(payloads)[0]

    def _decode_rows(self, payloads: Bytes) -> tuple[dict[str, Column], NDArray[np.int64]]:
        events = self._parse_all(payloads)
        rows = [row for event in events for row in event]
        columns: dict[str, Column] = {
            "wall_time": np.array([row.wall_time for row in rows], np.float64),
            "step": np.array([row.step for row in rows], np.int64),
            "kind": Strings(row.kind for row in rows),
            "tag": Strings(row.tag for row in rows),
            "plugin": Strings(row.plugin for row in rows),
            "value": Masked(
                np.array([np.nan if row.value is None else row.value for row in rows], np.float64),
                [row.value is not None for row in rows],
            ),
            "tensor": Masked(
                Arrays(_NO_TENSOR if row.tensor is None else row.tensor for row in rows),
                [row.tensor is not None for row in rows],
            ),
            "data": _nullable_bytes([row.data for row in rows]),
            "plugin_data": _nullable_bytes([row.plugin_data for row in rows]),
        }
        counts = np.array([len(event) for event in events], np.int64)
        return columns, np.repeat(np.arange(len(events), dtype=np.int64), counts)

    def _file_columns(self, names: list[str]) -> dict[str, Column]:
        # A file that is listed twice has "//2" after its name.
        return {"run": Strings(posixpath.dirname(name.partition("//")[0]) or "." for name in names)}

    def _describe(self) -> dict[str, Any]:
        return {"decoder": "events", "features": None}

    def __repr__(self) -> str:
        return "Events()"


def _nullable_bytes(values: list[bytes | None]) -> Masked:
    return Masked(Bytes(value or b"" for value in values), [value is not None for value in values])


def parse_event(payload: bytes | memoryview, max_tensor_size: int = MAX_TENSOR_SIZE) -> _proto.Event:
    """Raises DecodeError for other messages, which protobuf alone would accept as unknown fields."""
    from google.protobuf.message import DecodeError as ProtobufError
    from google.protobuf.unknown_fields import UnknownFieldSet

    check_parsed_size(payload, _proto.Event, max_tensor_size, "max_tensor_size")
    try:
        event = _proto.Event.FromString(bytes(payload))
    except ProtobufError:
        pass
    else:
        _check_value_count(len(event.summary.value), len(payload))
        fields: Any = UnknownFieldSet(event)
        unknown = [field.field_number for field in fields]
        # A newer writer adds field numbers. It does not use ours for other types.
        reused = any(number in event.DESCRIPTOR.fields_by_number for number in unknown)
        if not unknown or (event.wall_time and not reused):
            return event
    raise DecodeError("the record is not a TensorBoard event. `streamrec head` shows what it holds")


def _check_value_count(count: int, size: int) -> None:
    """An empty summary value takes two bytes in a record, and hundreds as a row."""
    limit = min(MAX_EVENT_VALUES, max(_FEW_VALUES, size // _SMALLEST_VALUE))
    if count > limit:
        reason = f"an event of {size} bytes has {count} summary values, past the limit of {limit}"
        raise LimitError(reason, limit=limit)


def event_rows(event: _proto.Event, tensors: TensorReader) -> list[EventRow]:
    """The rows of one event."""
    what = event.WhichOneof("what")
    if what == "summary" and event.summary.value:
        return [_value_row(event, value, tensors) for value in event.summary.value]
    if what is None:
        return [EventRow(event.wall_time, event.step, "unknown", data=event.SerializeToString())]
    content = getattr(event, what)
    if what == "tagged_run_metadata":
        return [EventRow(event.wall_time, event.step, what, content.tag, data=content.run_metadata)]
    if not isinstance(content, bytes):
        content = content.encode() if isinstance(content, str) else content.SerializeToString()
    return [EventRow(event.wall_time, event.step, what, data=content)]


def _value_row(event: _proto.Event, value: Any, tensors: TensorReader) -> EventRow:
    def row(kind: str, **content: Any) -> EventRow:
        plugin, tag = value.metadata.plugin_data, value.tag or value.node_name
        content["plugin_data"] = plugin.content or None
        return EventRow(event.wall_time, event.step, kind, tag, plugin.plugin_name, **content)

    match value.WhichOneof("value"):
        case "simple_value":
            return row("scalar", value=value.simple_value)
        case "tensor":
            array = tensors.read(value.tensor)
            one_number = array.size == 1 and array.dtype.kind not in "Oc"
            if one_number and (not array.ndim or value.metadata.plugin_data.plugin_name == "scalars"):
                return row("scalar", value=float(array.item()), tensor=array)
            return row("tensor", tensor=array)
        case "histo":
            return row("histogram", tensor=_buckets(value.histo), data=value.histo.SerializeToString())
        case "image":
            return row("image", data=value.image.encoded_image_string)
        case "audio":
            return row("audio", data=value.audio.encoded_audio_string)
        case _:
            return row("unknown", data=value.SerializeToString())


def _buckets(histogram: Any) -> NDArray[np.float64] | None:
    """Rows of left edge, right edge and count, the form in which TensorFlow 2 writes histograms."""
    if len(histogram.bucket) != len(histogram.bucket_limit):
        return None
    edges = np.array([histogram.min, *histogram.bucket_limit], np.float64)
    edges = np.clip(edges, histogram.min, histogram.max)  # The outer limits are as large as a double.
    return np.stack([edges[:-1], edges[1:], np.array(histogram.bucket, np.float64)], axis=1)
