"""TensorFlow's element types, and what each is in numpy."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamrec._errors import DecodeError

_REF_OFFSET = 100


@dataclass(frozen=True)
class TensorType:
    """One member of the DataType enum."""

    number: int
    name: str  # As `tf.DType.name`.
    field: str  # The TensorProto field that holds its values.
    stored_as: str | None = None  # The numpy name, where that is not `name`.

    @property
    def has_values(self) -> bool:
        """False for handles to things that live inside TensorFlow."""
        return self.name not in ("resource", "variant")

    @property
    def is_string(self) -> bool:
        return self.name == "string"

    @property
    def enum_name(self) -> str:
        return "DT_" + _ENUM_SPELLINGS.get(self.name, self.name).upper()

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        name = self.stored_as or self.name
        if name not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  (It teaches numpy the names of its types.)
        return np.dtype(name)


_ENUM_SPELLINGS = {"float16": "half", "float32": "float", "float64": "double"}

TENSOR_TYPES = (
    TensorType(1, "float32", "float_val"),
    TensorType(2, "float64", "double_val"),
    TensorType(3, "int32", "int_val"),
    TensorType(4, "uint8", "int_val"),
    TensorType(5, "int16", "int_val"),
    TensorType(6, "int8", "int_val"),
    TensorType(7, "string", "string_val", "object"),
    TensorType(8, "complex64", "scomplex_val"),
    TensorType(9, "int64", "int64_val"),
    TensorType(10, "bool", "bool_val"),
    TensorType(11, "qint8", "int_val", "int8"),
    TensorType(12, "quint8", "int_val", "uint8"),
    TensorType(13, "qint32", "int_val", "int32"),
    TensorType(14, "bfloat16", "half_val"),
    TensorType(15, "qint16", "int_val", "int16"),
    TensorType(16, "quint16", "int_val", "uint16"),
    TensorType(17, "uint16", "int_val"),
    TensorType(18, "complex128", "dcomplex_val"),
    TensorType(19, "float16", "half_val"),
    TensorType(20, "resource", "resource_handle_val", "object"),
    TensorType(21, "variant", "variant_val", "object"),
    TensorType(22, "uint32", "uint32_val"),
    TensorType(23, "uint64", "uint64_val"),
    TensorType(24, "float8_e5m2", "float8_val"),
    TensorType(25, "float8_e4m3fn", "float8_val"),
    TensorType(26, "float8_e4m3fnuz", "float8_val"),
    TensorType(27, "float8_e4m3b11fnuz", "float8_val"),
    TensorType(28, "float8_e5m2fnuz", "float8_val"),
    TensorType(29, "int4", "int_val"),
    TensorType(30, "uint4", "int_val"),
    TensorType(31, "int2", "int_val"),
    TensorType(32, "uint2", "int_val"),
    TensorType(33, "float4_e2m1fn", "float8_val"),
)
_BY_NUMBER = {kind.number + offset: kind for kind in TENSOR_TYPES for offset in (0, _REF_OFFSET)}
_BY_NAME = {kind.name: kind for kind in TENSOR_TYPES}


def type_of_number(number: int) -> TensorType:
    """The type with this DataType number. A reference type counts as its base."""
    if number not in _BY_NUMBER:
        raise DecodeError(f"unknown dtype number {number}" if number else "the dtype is not set")
    return _BY_NUMBER[number]


def type_of_dtype(dtype: np.dtype[Any]) -> TensorType:
    """The type that holds a numpy dtype. Text and objects are strings."""
    if dtype.kind in "OSUT":
        return _BY_NAME["string"]
    if dtype.name not in _BY_NAME:
        raise TypeError(f"TensorFlow has no dtype for {dtype}")
    return _BY_NAME[dtype.name]
