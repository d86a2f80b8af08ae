"""TensorProto to numpy and back: the one codec behind records, events, graphs and checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamrec import _proto
from streamrec._checks import integer
from streamrec._errors import DecodeError, LimitError
from streamrec.decode._casts import check_integers_kept
from streamrec.decode._dtypes import TensorType, type_of_dtype, type_of_number
from streamrec.decode._parsed_size import STRING_SIZE, check_listed_size, check_parsed_size
from streamrec.decode._varint import read_varint, read_varints, write_varint

Array: TypeAlias = NDArray[Any]

MAX_TENSOR_SIZE = 1 << 30
MAX_RANK = 64 if int(np.__version__.partition(".")[0]) >= 2 else 32  # numpy's own bound

_DTYPE_TAG, _SHAPE_TAG, _VERSION_TAG, _CONTENT_TAG = b"\x08\x12\x18\x22"

# What protobuf holds in each numeric value field.
_FIELD_DTYPES = {
    "float_val": "float32",
    "double_val": "float64",
    "int_val": "int32",
    "scomplex_val": "float32",
    "int64_val": "int64",
    "bool_val": "bool",
    "dcomplex_val": "float64",
    "half_val": "int32",
    "uint32_val": "uint32",
    "uint64_val": "uint64",
}


def tensor_to_array(
    tensor: _proto.TensorProto | bytes | bytearray | memoryview, *, max_tensor_size: int = MAX_TENSOR_SIZE
) -> Array:
    """Give the values of a TensorProto as a new, writable array.

    `tensor` is a message (TensorFlow's and TensorBoard's classes work too) or its serialized bytes. Strings
    become an object array of `bytes`, quantized types plain integers, and a scalar an array of rank 0.

    A tensor that lists fewer values than its shape holds repeats the last one, so a few bytes can describe a
    huge array. Filling one past `max_tensor_size` bytes raises `LimitError`; a repeated string counts at its
    full length each time. A message that is no valid tensor raises `DecodeError`.
    """
    max_tensor_size = integer("max_tensor_size", max_tensor_size, bounded=False)
    if isinstance(tensor, bytes | bytearray | memoryview):
        message, content = parse_tensor(tensor, max_tensor_size)
    elif hasattr(tensor, "tensor_shape"):
        message, content = tensor, tensor.tensor_content
    else:
        raise TypeError(f"expected a TensorProto or its bytes, not {type(tensor).__name__}")
    return writable(view_tensor(message, content, max_tensor_size))


def writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def view_tensor(message: _proto.TensorProto, content: bytes | memoryview, max_tensor_size: int) -> Array:
    """The values of `message`, whose tensor_content is `content`. A read-only array shares its memory."""
    kind = type_of_number(message.dtype)
    require_values(kind)
    shape = read_shape(message.tensor_shape)
    if content:
        if kind.is_string and math.prod(shape) <= len(
            content
        ):  # Each has a length there, of one byte or more.
            check_listed_size(math.prod(shape) * STRING_SIZE, max_tensor_size, "max_tensor_size")
        return _from_content(content, kind, shape).reshape(shape)
    values, count = listed_values(message, kind), math.prod(shape)
    if len(values) < count:
        check_filled_size(filled_size(message), max_tensor_size, f"{kind.name} of shape {list(shape)}")
        values = _fill(values, kind, count)
    return values[:count].reshape(shape)


def array_to_tensor(array: ArrayLike) -> _proto.TensorProto:
    """Make a TensorProto as `tf.io.serialize_tensor` does: numbers in `tensor_content`, strings listed.

    `str` is stored as UTF-8. A dtype that TensorFlow lacks raises `TypeError`.
    """
    values = np.asarray(array)
    if values.dtype.kind in "SU" and not isinstance(array, np.ndarray):
        values = np.asarray(array, dtype=object)  # Fixed-width strings would lose their trailing NULs.
    elif values.dtype.kind in "fc" and isinstance(array, list | tuple):
        check_integers_kept(np.asarray(array, dtype=object).flat, values.dtype)
    kind = type_of_dtype(values.dtype)
    message = _proto.TensorProto(dtype=kind.number)
    message.tensor_shape.SetInParent()
    for size in values.shape:
        message.tensor_shape.dim.add(size=size)
    if kind.is_string:
        message.string_val.extend(map(_as_bytes, values.flat))
    else:
        message.tensor_content = to_content(values, kind)
    return message


def parse_tensor(
    data: bytes | bytearray | memoryview, max_tensor_size: int
) -> tuple[_proto.TensorProto, bytes | memoryview]:
    """A message and its tensor_content. Protobuf copies all it sees, so the message may lack that field."""
    from google.protobuf.message import DecodeError as ProtobufError

    head, content = split_content(memoryview(data).cast("B").toreadonly())
    check_parsed_size(head, _proto.TensorProto, max_tensor_size, "max_tensor_size")
    try:
        message = _proto.TensorProto.FromString(bytes(head))
    except ProtobufError:
        raise DecodeError("not a serialized TensorProto") from None
    return message, message.tensor_content if content is None else content


def split_content(data: memoryview) -> tuple[memoryview, memoryview | None]:
    """Cut off tensor_content where writers put it: last, and after the fields with lower numbers."""
    end = 0
    with contextlib.suppress(IndexError, ValueError):
        for tag in (_DTYPE_TAG, _SHAPE_TAG, _VERSION_TAG):
            if data[end] == tag:
                value, end = read_varint(data, end + 1)
                end += value if tag == _SHAPE_TAG else 0
        if data[end] == _CONTENT_TAG:
            length, start = read_varint(data, end + 1)
            # Versions of protobuf differ on lengths of over five bytes.
            if start + length == len(data) and start - end <= 6:
                return data[:end], data[start:]
    return data, None


def require_values(kind: TensorType) -> None:
    if not kind.has_values:
        raise DecodeError(f"a {kind.name} tensor holds an object of TensorFlow's runtime, so it has no array")


def read_shape(shape: _proto.TensorShapeProto) -> tuple[int, ...]:
    """The sizes of a shape that an array can have. An unknown rank reads as a scalar."""
    sizes = tuple([dim.size for dim in shape.dim])
    if len(sizes) > MAX_RANK:
        raise LimitError(f"rank {len(sizes)} is past the limit of {MAX_RANK} dimensions", limit=MAX_RANK)
    if sizes and min(sizes) < 0:
        raise DecodeError(f"shape {list(sizes)} has an unknown or negative dimension")
    # numpy refuses a shape whose bytes cannot be counted, even when another dimension is zero.
    if math.prod(filter(None, sizes)) >= 1 << 59:
        raise DecodeError(f"shape {list(sizes)} is too large for an array")
    return sizes


def filled_size(message: _proto.TensorProto) -> int:
    """The bytes of a tensor that lists too few values, once they are repeated. For any other, 0."""
    kind = type_of_number(message.dtype)
    field: Any = getattr(message, kind.field, b"")
    count = math.prod(read_shape(message.tensor_shape))
    missing = count - len(field) // (2 if kind.dtype.kind == "c" else 1)
    if missing <= 0 or message.tensor_content:
        return 0
    return count * kind.dtype.itemsize + (missing * len(field[-1]) if kind.is_string and field else 0)


def check_filled_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise LimitError(
            f"repeating values to fill {what} would take {size} bytes, past the limit of {limit};"
            " max_tensor_size raises it",
            limit=limit,
            option="max_tensor_size",
        )


def from_stored(data: Array, kind: TensorType, *, big_endian: bool = False) -> Array:
    """Reinterpret writable uint8 data as a flat array of numbers, in place."""
    if kind.name == "bool":
        np.minimum(data, 1, out=data)  # numpy misbehaves on other bytes.
    elif big_endian == np.little_endian and kind.dtype.itemsize > 1:
        data.view(f"u{_word_size(kind)}").byteswap(inplace=True)
    return data.view(kind.dtype)


def listed_values(message: _proto.TensorProto, kind: TensorType) -> Array:
    """What the value field of `kind` holds, as a flat array. Integers that are too wide wrap, as in C."""
    field: Any = getattr(message, kind.field, b"")  # TensorBoard's class may lack the newest field.
    if kind.is_string:
        return string_array(field, len(field))
    if kind.field == "float8_val":
        return np.frombuffer(field, kind.dtype).copy()
    values = np.array(field, _FIELD_DTYPES[kind.field])
    if kind.field == "half_val":
        return values.astype(np.uint16).view(kind.dtype)
    if kind.dtype.kind == "c":
        if len(values) % 2:
            raise DecodeError(f"{kind.field} holds {len(values)} numbers, which is not a list of pairs")
        return values.view(kind.dtype)
    return values.astype(kind.dtype, copy=False)


def list_values(message: _proto.TensorProto, values: Array, kind: TensorType) -> None:
    """Append to the value field of `kind`: the inverse of `listed_values`."""
    values = values.ravel()
    if kind.field == "float8_val":
        message.float8_val += values.tobytes()
        return
    if kind.field == "half_val":
        values = values.view(np.uint16)
    elif kind.dtype.kind == "c":
        values = values.view(_FIELD_DTYPES[kind.field])
    if kind.field in ("float_val", "scomplex_val"):
        # Through the wire format, because a Python float does not keep every bit of a float32 NaN.
        packed = values.astype("<f4").tobytes()
        tag = message.DESCRIPTOR.fields_by_name[kind.field].number << 3 | 2
        message.MergeFromString(write_varint(tag) + write_varint(len(packed)) + packed)
    else:
        getattr(message, kind.field).extend(values.astype(_FIELD_DTYPES.get(kind.field, object)).tolist())


def to_content(values: Array, kind: TensorType) -> bytes:
    """The bytes that `tensor_content` holds for these values."""
    if kind.is_string:
        return b"".join([*(write_varint(len(item)) for item in values.flat), *values.flat])
    values = values.astype(kind.dtype, copy=False)
    if np.little_endian:
        return values.tobytes()
    return values.ravel().view(f"u{_word_size(kind)}").byteswap().tobytes()


def string_array(items: Iterable[bytes], count: int) -> Array:
    return np.fromiter(items, object, count)


def split_strings(data: bytes | memoryview, start: int, lengths: list[int]) -> Array:
    """Cut strings that lie back to back from `start`."""
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=start))
    return string_array((bytes(data[begin:end]) for begin, end in edges), len(lengths))


def _word_size(kind: TensorType) -> int:
    return kind.dtype.itemsize // (2 if kind.dtype.kind == "c" else 1)


def _from_content(content: bytes | memoryview, kind: TensorType, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    if kind.is_string:
        try:
            lengths, start = read_varints(content, count)
        except ValueError:
            raise DecodeError(f"tensor_content lacks the lengths of {count} strings") from None
        if (needed := start + sum(lengths)) == len(content):
            return split_strings(content, start, lengths)
    elif (needed := count * kind.dtype.itemsize) == len(content):
        data = np.frombuffer(content, np.uint8)
        is_ready = data.max() <= 1 if kind.name == "bool" else np.little_endian
        return data.view(kind.dtype) if is_ready else from_stored(data.copy(), kind)
    raise DecodeError(
        f"tensor_content has {len(content)} bytes, but {kind.name} of shape {list(shape)} needs {needed}"
    )


def _fill(values: Array, kind: TensorType, count: int) -> Array:
    filled = np.zeros(count, kind.dtype)
    if given := len(values):
        filled[:given] = values
        filled[given:] = values[-1:]
    elif kind.is_string:
        filled.fill(b"")
    return filled


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise TypeError(f"a string tensor holds bytes or str, not {type(item).__name__}")
