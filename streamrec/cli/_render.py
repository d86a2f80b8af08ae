"""A payload of any type, as JSON or as rows of a table."""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrec.cli._output import counted, human_size
from streamrec.decode._identify import Field, PayloadType, feature_values

Row = tuple[str, str, str]  # A name, a type and the values in short.

_VALUES_WIDTH = 60
_MAX_FIELD_ROWS = 60


def payload_json(payload_type: PayloadType, content: Any) -> dict[str, Any]:
    """All of the content that `identify` gave, for `emit_json`."""
    if payload_type == "example":
        return {"features": _features_json(content)}
    if payload_type == "sequence_example":
        lists = sorted(content.feature_lists.feature_list.items())
        steps = {name: [_values_json(step) for step in found.feature] for name, found in lists}
        return {"context": _features_json(content), "feature_lists": steps}
    if payload_type == "event":
        values = [
            {name: value for name, value in list(row._asdict().items())[2:] if _is_set(value)}
            for row in content
        ]
        return {"wall_time": content[0].wall_time, "step": content[0].step, "values": values}
    if payload_type == "tensor":
        return {"dtype": _dtype_name(content), "shape": content.shape, "values": content}
    return {"fields": _fields_json(content)} if payload_type == "message" else {"data": content}


def payload_values(payload_type: PayloadType, content: Any) -> dict[str, Any]:
    """The whole values of that content, by the names that `payload_rows` gives them."""
    if payload_type == "event":
        return {row.tag: [row.tensor, row.data] for row in content}
    if payload_type in ("example", "sequence_example"):
        whole = payload_json("sequence_example", content)
        return {**whole["context"], **whole["feature_lists"]}
    return {"": content}


def _is_set(value: Any) -> bool:
    return bool(value) if isinstance(value, str) else value is not None


def _features_json(example: Any) -> dict[str, Any]:
    return {name: _values_json(feature) for name, feature in sorted(example.context.feature.items())}


def _values_json(feature: Any) -> list[Any] | None:
    dtype, values = feature_values(feature)
    return None if dtype is None else list(values)


def _fields_json(fields: list[Field]) -> list[dict[str, Any]]:
    return [
        {
            "field": field.number,
            field.type: _fields_json(field.value) if field.type == "message" else field.value,
        }
        for field in fields
    ]


def payload_rows(payload_type: PayloadType, content: Any) -> Iterator[Row]:
    """The content that `identify` gave, with long values shortened."""
    if payload_type in ("example", "sequence_example"):
        for name, feature in sorted(content.context.feature.items()):
            dtype, values = feature_values(feature)
            yield name, f"{dtype}[{len(values)}]" if dtype else "no kind", _listed(values, dtype == "float32")
        for name, found in sorted(content.feature_lists.feature_list.items()):
            steps = [feature_values(step) for step in found.feature]
            dtypes = "|".join(sorted({dtype for dtype, _ in steps if dtype})) or "no kind"
            shown = (f"[{_listed(values, dtype == 'float32')}]" for dtype, values in steps)
            yield name, f"{dtypes}[{counted(len(steps), 'step')}]", _joined(shown)
    elif payload_type == "event":
        yield "wall_time", "float64", repr(content[0].wall_time)
        yield "step", "int64", str(content[0].step)
        for row in content:
            held = next((value for value in (row.value, row.tensor) if value is not None), row.data)
            yield row.tag, row.kind, brief(held)
            if row.plugin_data is not None:
                yield row.tag, "plugin_data", brief(row.plugin_data)
    elif payload_type == "tensor":
        yield "", f"{_dtype_name(content)}{list(content.shape)}", brief(content)
    elif payload_type == "message":
        rows = _field_rows(content, "")
        yield from itertools.islice(rows, _MAX_FIELD_ROWS)
        if more := sum(1 for _ in rows):
            yield "...", "", f"{more} more fields"
    else:
        yield "", f"bytes[{len(content)}]", brief(content)


def _field_rows(fields: list[Field], prefix: str) -> Iterator[Row]:
    for number, field_type, value in fields:
        name = f"{prefix}{number}"
        if field_type == "message":
            yield name, "message", ""
            yield from _field_rows(value, f"{name}.")
        elif field_type.startswith("fixed"):
            size = 4 if field_type == "fixed32" else 8
            (as_float,) = struct.unpack("<f" if size == 4 else "<d", value.to_bytes(size, "little"))
            yield name, field_type, f"{as_float:.7g} ({value:#x})"
        else:
            yield name, field_type, brief(value)


def brief(value: Any) -> str:
    """One value, array or nested list, in about one line."""
    if isinstance(value, np.ndarray):
        return _joined(map(brief, value.flat)) or "[]"
    if isinstance(value, list):
        return f"[{_joined(map(brief, value))}]"
    if isinstance(value, bytes | str):
        return _brief_text(value)
    if isinstance(value, float):
        return repr(value) if 1e7 <= abs(value) < 1e16 else f"{value:.7g}"  # Times keep their seconds.
    return "null" if value is None else str(value)


def _brief_text(value: bytes | str) -> str:
    try:
        text = value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        shown, cut = repr(value[:16]), len(value) > 16
    else:
        shown, cut = json.dumps(text[:48], ensure_ascii=False), len(text) > 48
    size = len(value.encode() if isinstance(value, str) else value)
    return f"{shown}... ({human_size(size)})" if cut else shown


def _listed(values: Iterable[Any], is_float32: bool) -> str:
    return _joined(map(brief, map(np.float32, values) if is_float32 else values))


def _joined(texts: Iterable[str]) -> str:
    line = ""
    for text in texts:
        if line and len(line) + len(text) > _VALUES_WIDTH:
            return f"{line}, ..."
        line = f"{line}, {text}" if line else text
    return line


def _dtype_name(array: NDArray[Any]) -> str:
    return "bytes" if array.dtype == object else str(array.dtype.name)
