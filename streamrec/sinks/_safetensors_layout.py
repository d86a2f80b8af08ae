"""How each kind of column lies in a safetensors file, in both directions. docs/sinks.md has the table."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import CorruptError, DecodeError, Error, TruncatedError
from streamrec.decode._batch import Batch
from streamrec.decode._bytes import splits_of
from streamrec.decode._columns import Arrays, Bytes, Masked, Ragged, Strings
from streamrec.decode._convert import as_column
from streamrec.sinks._forms import Form
from streamrec.storage._blocking import open_random

VERSION = 1
METADATA_KEY = "streamrec"
_CODES = {
    "bool": "BOOL", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
_INT64, _UINT8, _BOOL = np.dtype(np.int64), np.dtype(np.uint8), np.dtype(bool)


class Tensor(NamedTuple):
    name: str
    array: NDArray[Any]
    is_splits: bool = False  # It starts at 0, so a later chunk's must be shifted to follow on.

    @property
    def code(self) -> str:
        return _CODES[self.array.dtype.name]


def tensors_of(name: str, column: Any) -> Iterator[Tensor]:
    """The tensors that hold a column."""
    if isinstance(column, Ragged):
        yield from tensors_of(f"{name}.values", column.values)
        yield Tensor(f"{name}.row_splits", column.row_splits, is_splits=True)
    elif isinstance(column, Masked):
        yield from tensors_of(f"{name}.values", column.values)
        yield Tensor(f"{name}.valid", column.valid)
    elif isinstance(column, Bytes):
        data, offsets = column._packed()
        yield Tensor(f"{name}.data", data)
        yield Tensor(f"{name}.offsets", offsets, is_splits=True)
    elif isinstance(column, Arrays):
        yield from _tensors_of_arrays(name, column)
    elif column.dtype.hasobject:
        yield from tensors_of(name, as_column(column))
    elif column.dtype.name in _CODES:
        yield Tensor(name, column)
    else:
        yield Tensor(name, np.ascontiguousarray(column)[..., np.newaxis].view(np.uint8))


def _tensors_of_arrays(name: str, column: Arrays) -> Iterator[Tensor]:
    if not _holds_numbers(column.dtype):
        from streamrec.decode._tensor_proto import array_to_tensor

        yield from tensors_of(name, Bytes(array_to_tensor(array).SerializeToString() for array in column))
        return
    values = np.concatenate([np.empty(0, column.dtype), *(array.ravel() for array in column)])
    yield from tensors_of(name, Ragged(values, splits_of([array.size for array in column])))
    sizes = np.array([size for array in column for size in array.shape], np.int64)
    yield from tensors_of(f"{name}.shapes", Ragged(sizes, splits_of([array.ndim for array in column])))


def _holds_numbers(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.kind not in "OSU"


def column_map(forms: Mapping[str, Form], rows: int) -> dict[str, str]:
    """The `__metadata__` of a part."""
    columns = {name: form.to_json() for name, form in forms.items()}
    return {METADATA_KEY: json.dumps({"version": VERSION, "rows": rows, "columns": columns})}


def read_safetensors(part: str | os.PathLike[str]) -> Batch:
    """Read one part that `Safetensors` wrote, from a path or URL, as a `Batch`. It blocks."""
    with open_random(part) as file:
        size, path = file.size, file.path
        start = 8 + int.from_bytes(file.read_at(0, 8), "little")
        if start > size:
            raise CorruptError("this is not a whole safetensors file", path=path)

        def read(name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
            first, last = header[name]["data_offsets"]
            if start + last > size:
                raise TruncatedError(f"the file ends inside tensor {name!r}", path=path)
            if not 0 <= first <= last or dtype.hasobject:
                raise ValueError(f"tensor {name!r} has an impossible place or type")
            data = np.empty(last - first, np.uint8)
            if file.readinto_at(start + first, data.data) < len(data):
                raise TruncatedError(f"the file ends inside tensor {name!r}", path=path)
            shape = header[name]["shape"]
            return data.view(dtype).reshape(shape if dtype.name in _CODES else shape[:-1])

        try:
            header = json.loads(file.read_at(8, start - 8))
            if METADATA_KEY not in header.get("__metadata__", ()):
                raise DecodeError("it has no column map, so the safetensors sink did not write it", path=path)
            described = json.loads(header["__metadata__"][METADATA_KEY])
            if described["version"] > VERSION:
                raise DecodeError("its column map is from a newer streamrec; upgrade", path=path)
            forms = {name: Form.from_json(fields) for name, fields in described["columns"].items()}
            return Batch({name: _column(name, form, read) for name, form in forms.items()})
        except Error:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CorruptError(f"its header is malformed ({error!r})", path=path) from error


def _column(name: str, form: Form, read: Callable[[str, Any], NDArray[Any]]) -> Any:
    if form.kind == "fixed":
        return read(name, form.dtype)
    if form.kind == "ragged":
        return Ragged(_column(f"{name}.values", form.inner, read), read(f"{name}.row_splits", _INT64))
    if form.kind == "masked":
        return Masked(_column(f"{name}.values", form.inner, read), read(f"{name}.valid", _BOOL))
    if form.kind == "arrays":
        return Arrays(_arrays(name, form.dtype, read), form.dtype)
    packed: Any = as_column(Ragged(read(f"{name}.data", _UINT8), read(f"{name}.offsets", _INT64)))
    shape = (len(packed) // math.prod(form.shape), *form.shape)
    return (Strings if form.kind == "string" else Bytes)._from_packed(packed.values, packed.row_splits, shape)


def _arrays(name: str, dtype: np.dtype[Any] | None, read: Callable[[str, Any], NDArray[Any]]) -> list[Any]:
    if not _holds_numbers(dtype):
        from streamrec.decode._tensor_proto import tensor_to_array

        return [tensor_to_array(message) for message in _column(name, Form("bytes"), read)]
    values = _column(name, Form("ragged", values=Form("fixed", dtype)), read)
    shapes = _column(f"{name}.shapes", Form("ragged", values=Form("fixed", _INT64)), read)
    return [row.reshape(shape) for row, shape in zip(values, shapes, strict=True)]
