"""Feature specs: what a feature of an Example holds, and which column it becomes."""

from __future__ import annotations

import base64
import json
import math
import operator
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._casts import out_of_range

Kind = Literal["int64", "float", "bytes"]

MAX_RANK = 31  # One less than the oldest supported numpy allows, to leave room for the rows.
MAX_ELEMENTS = 2**31 - 1

_TEXT_TYPES = ("bytes", "string")


def numpy_dtype(name: Any) -> np.dtype[Any]:
    """`np.dtype(name)`, which also knows the names of ml_dtypes."""
    try:
        return np.dtype(name)  # type: ignore[no-any-return]
    except TypeError:
        import ml_dtypes  # noqa: F401  (registers its names with numpy)

        return np.dtype(name)  # type: ignore[no-any-return]


def _dtype_name(dtype: Any) -> str:
    if dtype is bytes or dtype is str:
        return "bytes" if dtype is bytes else "string"
    if isinstance(dtype, str) and dtype in _TEXT_TYPES:
        return dtype
    try:
        found = None if dtype is None else numpy_dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or not found.name.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        raise ValueError(
            f"dtype must be 'int64', 'float32', 'bytes', 'string' or a numeric numpy type, not {dtype!r}"
        )
    if found.byteorder == ">":
        raise ValueError(f"dtype {dtype!r} is big-endian: read {found.name}, then call byteswap()")
    return found.name


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes: list[Any] = [shape] if isinstance(shape, int | np.integer | str) else list(shape)
        checked = tuple(
            -1 if size is None or isinstance(size, bool) else operator.index(size) for size in sizes
        )
    except TypeError:
        raise TypeError(f"shape must be a tuple of integers, not {shape!r}") from None
    if any(size < 0 for size in checked):
        raise ValueError(
            f"every size in shape {shape!r} must be an integer, 0 or more. Where sizes vary, use VarLen, or"
            " Serialized without a shape"
        )
    if len(checked) > MAX_RANK or math.prod(size or 1 for size in checked) > MAX_ELEMENTS:
        raise ValueError(f"shape {shape!r} is past the limits: {MAX_RANK} sizes, {MAX_ELEMENTS} elements")
    return checked


class Spec:
    """The base of all specs. They are immutable, and equal when they describe the same column."""

    dtype: str
    """The column's type: "bytes", "string" or the name of a numpy type."""
    _kind: Kind
    """The list that the Example stores: "int64", "float" or "bytes"."""

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def _set_listed_dtype(self, dtype: Any) -> None:
        name = _dtype_name(dtype)
        if name.startswith("complex"):
            raise ValueError(f"an Example has no list of {name}: use Raw or Serialized")
        self._set(
            dtype=name, _kind="bytes" if name in _TEXT_TYPES else "float" if "float" in name else "int64"
        )

    @property
    def _numpy_dtype(self) -> np.dtype[Any]:
        """The numpy type of the values; `object` for bytes and strings."""
        return np.dtype(object) if self.dtype in _TEXT_TYPES else numpy_dtype(self.dtype)

    def _to_json(self) -> dict[str, Any]:
        """This spec as it stands in a schema file."""
        described: dict[str, Any] = {"spec": type(self).__name__, "dtype": self.dtype}
        if (shape := getattr(self, "shape", None)) is not None:
            described["shape"] = list(shape)
        if (default := getattr(self, "default", None)) is not None:
            described["default"] = _value_to_json(default)
        return described

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        return self._to_json() == other._to_json() if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return hash((type(self).__name__, self.dtype, getattr(self, "shape", None)))

    def __repr__(self) -> str:
        arguments = [json.dumps(self.dtype)]
        shape = getattr(self, "shape", None)
        if shape or (shape is not None and isinstance(self, Raw | Serialized)):
            arguments.append(repr(shape))
        if (default := getattr(self, "default", None)) is not None:
            arguments.append(f"default={default!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"


class Fixed(Spec):
    """The same number of values in every record: an array `(rows, *shape)`, or a `Bytes`.

    `default` stands in where the feature is absent: one value, or as many as `shape` holds.
    """

    shape: tuple[int, ...]
    default: Any

    def __init__(self, dtype: Any, shape: Any = (), default: Any = None) -> None:
        self._set_listed_dtype(dtype)
        self._set(shape=_checked_shape(shape))
        self._set(default=None if default is None else self._checked_default(default))

    def _checked_default(self, default: Any) -> Any:
        given = np.asarray(default, object)
        if given.size != math.prod(self.shape) and given.ndim:
            raise ValueError(f"the default has {given.size} values, which does not fit shape {self.shape}")
        values = [_checked_value(value, self) for value in given.ravel().tolist()]
        if not given.ndim or not self.shape:
            return values[0]
        return _frozen(np.array(values, object).reshape(self.shape).tolist())

    def _default_values(self) -> NDArray[Any] | None:
        """The default as a flat array of one row's values; byte strings are `bytes` objects."""
        if self.default is None:
            return None
        values = np.asarray(self.default, object).ravel().tolist()
        values = [value.encode() if isinstance(value, str) else value for value in values]
        return np.broadcast_to(np.array(values, self._numpy_dtype), math.prod(self.shape)).copy()


class Nullable(Spec):
    """Like `Fixed`, but an absent or empty feature is null: a `Masked` column of `values` and `valid`."""

    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Any = ()) -> None:
        self._set_listed_dtype(dtype)
        self._set(shape=_checked_shape(shape))


class VarLen(Spec):
    """Any number of values, none if the feature is absent: a `Ragged` column."""

    def __init__(self, dtype: Any) -> None:
        self._set_listed_dtype(dtype)


class Raw(Spec):
    """An array's little-endian bytes inside a bytes feature, as `tf.io.decode_raw` reads them."""

    shape: tuple[int, ...]

    def __init__(self, dtype: Any, shape: Any) -> None:
        self._set(dtype=_dtype_name(dtype), _kind="bytes", shape=_checked_shape(shape))
        if self.dtype in _TEXT_TYPES:
            raise ValueError(
                f"Raw needs a numeric dtype; for the bytes as they are, use Fixed({self.dtype!r})"
            )


class Serialized(Spec):
    """A TensorProto inside a bytes feature, as `tf.io.parse_tensor` reads it.

    With a `shape` the column is an array `(rows, *shape)`. Without one it is `Arrays`.
    """

    shape: tuple[int, ...] | None

    def __init__(self, dtype: Any, shape: Any = None) -> None:
        self._set(
            dtype=_dtype_name(dtype), _kind="bytes", shape=None if shape is None else _checked_shape(shape)
        )


def checked_features(features: Any, what: str = "features") -> dict[str, Spec]:
    """A copy of a mapping of names to specs. Raises TypeError for anything else."""
    if not isinstance(features, Mapping):
        raise TypeError(f"{what} must be a mapping of names to specs, not {type(features).__name__}")
    for name, spec in features.items():
        if not isinstance(name, str):
            raise TypeError(f"feature names must be str, not {name!r}")
        if not isinstance(spec, Spec):
            raise TypeError(
                f"feature {name!r} needs a spec such as Fixed('int64') or VarLen('float32'), not {spec!r}"
            )
    return dict(features)


def _checked_value(value: Any, spec: Spec) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    try:
        if spec._kind == "bytes" and isinstance(value, str | bytes):
            stored = value.encode() if isinstance(value, str) else value
            return stored if spec.dtype == "bytes" else stored.decode()
        if spec._kind == "float" and isinstance(value, int | float):
            number = np.array([value], np.float64)
            if not out_of_range(number, spec._numpy_dtype).any():
                return float(value)
        if spec._kind == "int64" and isinstance(value, int | float):
            kept = np.array(int(value)).astype(spec._numpy_dtype).item()
            if kept == value:
                return kept
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"the default {value!r} does not fit dtype {spec.dtype}")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _value_to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_value_to_json(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # "NaN", "Infinity" or "-Infinity", as a string.
    return value
