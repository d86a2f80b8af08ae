"""Values as valid JSON, in memory that does not grow with the size of an array."""

from __future__ import annotations

import base64
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

_STEP = 1 << 16  # The most values and lists to spell at a time. Each is a Python object meanwhile.
_MOST_EMPTY_LISTS = 1024


class _LargeArray(Exception):
    """A value holds an array that has to be spelled in steps."""


def jsonable(value: Any, most: float = math.inf) -> Any:
    """`value` in JSON's types. An array of more than `most` values and lists raises `_LargeArray`.

    Bytes are a string if they are UTF-8, else `{"base64": ...}`. NaN and the infinities are the strings
    "NaN", "Infinity" and "-Infinity". A complex number is `[real, imaginary]`, and an array nested lists.
    An array with no values is `[]` if its shape would take many empty lists.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        return [jsonable(item, most) for item in value]
    if isinstance(value, Mapping):
        return {str(key): jsonable(item, most) for key, item in value.items()}
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    if not hasattr(value, "tolist"):
        return str(value)
    if _is_hollow(value):
        return []
    if _items(value) > most:
        raise _LargeArray
    return jsonable(value.tolist())


def _is_hollow(array: Any) -> bool:
    """Whether an array has no values and yet many rows, as one of shape (2**28, 0) has."""
    return 0 in getattr(array, "shape", ()) and _items(array) > _MOST_EMPTY_LISTS


def json_line(value: Any) -> Iterator[str]:
    """The parts of one line of JSON, with its newline."""
    try:
        yield _whole(value) + "\n"
    except _LargeArray:
        yield from _parts(value)
        yield "\n"


def _items(array: Any) -> int:
    """The number of values and lists in `array.tolist()`."""
    return sum(itertools.accumulate(getattr(array, "shape", ()), int.__mul__))


def _whole(value: Any) -> str:
    return json.dumps(jsonable(value, _STEP), allow_nan=False)


def _parts(value: Any) -> Iterator[str]:
    try:
        yield _whole(value)
        return
    except _LargeArray:
        pass
    if isinstance(value, Mapping):
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' if number else '{'}{json.dumps(str(key))}: "
            yield from _parts(item)
        yield "}"
        return
    rows = 0 if isinstance(value, list | tuple) else _STEP // (_items(value) // len(value))
    for start in range(0, len(value), rows or 1):
        yield ", " if start else "["
        if rows:
            yield _whole(value[start : start + rows])[1:-1]
        else:
            yield from _parts(value[start])
    yield "]"
