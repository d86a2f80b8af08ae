"""Feature specs: what a feature of an Example holds, and which column it becomes.

The kernel reads plain lists of integers, floats and bytes. A spec says which of those it needs (`_sources`),
and builds its column from them (`_build`). Its repr and its entry in a schema file follow from its
constructor. So a new kind of feature is one subclass of `Spec`.
"""

from __future__ import annotations

import base64
import functools
import inspect
import json
import math
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._casts import out_of_range
from streamrec.decode._cells import BadCell, cell_of, grouped, reshaped
from streamrec.decode._columns import Column, Ragged
from streamrec.decode._decoder import Misfit
from streamrec.decode._raw import inflated, raw_arrays, stored_shapes

Kind = Literal["int64", "float", "bytes"]

MAX_RANK = 31  # One less than the oldest supported numpy allows, to leave room for the rows.
MAX_ELEMENTS = 2**31 - 1

REQUIRED = inspect.Parameter.empty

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


def checked_shape(shape: Any) -> tuple[int, ...]:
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


def _checked_open_shape(shape: Any) -> tuple[int, ...]:
    """A shape in which one size may be -1 or None."""
    sizes = list(shape) if isinstance(shape, list | tuple | np.ndarray) else shape
    sizes = [-1] if isinstance(sizes, int | np.integer) and sizes == -1 else sizes
    unknown = [n for n, size in enumerate(sizes) if size in (-1, None)] if isinstance(sizes, list) else []
    if not unknown:
        return checked_shape(shape)
    if len(unknown) > 1 or 0 in sizes:
        raise ValueError(
            f"the sizes in shape {shape!r} do not follow from the number of bytes: give one -1 and no 0,"
            " or the name of the feature that holds the shape"
        )
    known = checked_shape([1 if n in unknown else size for n, size in enumerate(sizes)])
    return tuple(-1 if n in unknown else size for n, size in enumerate(known))


class Spec:
    """The base of all specs. They are immutable, and equal when they describe the same column."""

    dtype: str
    """The column's type: "bytes", "string" or the name of a numpy type."""
    _kind: Kind
    """The list that the Example stores: "int64", "float" or "bytes"."""
    _needs_packed_bytes: ClassVar[bool] = False
    """Whether the byte strings of its first source must lie back to back in a buffer of their own."""
    item: Encoded | None = None
    """For a list of encoded values, the spec of one of them."""

    @property
    def _shares_limit(self) -> bool:
        """Whether the records of a batch share a limit, so that batches must be decoded one by one."""
        return False

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        """The features to read for the column `name`: each as `Fixed`, `Nullable` or a flat `VarLen`."""
        return [(name, self)]

    def _build(self, *stored: Any) -> Column | tuple[Column, ...]:
        """The column, from those of the sources. Raises BadCell for the first cell that does not fit."""
        return stored[0]  # type: ignore[no-any-return]

    def _column_names(self, name: str) -> list[str]:
        """The names of the columns that `_build` gives."""
        return [name]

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

    def _arguments(self) -> dict[str, Any]:
        """The arguments that make this spec, without those that have their default."""
        kind: type = type(self)
        given = {
            name: value
            for name, default in parameters(kind).items()
            if (value := getattr(self, name)) != default
        }
        return given if self.item is None else {**given, "dtype": self.item}

    def _to_json(self) -> dict[str, Any]:
        """This spec as it stands in a schema file."""
        return {"spec": type(self).__name__, **{k: _value_to_json(v) for k, v in self._arguments().items()}}

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        return self._to_json() == other._to_json() if isinstance(other, Spec) else NotImplemented

    def __hash__(self) -> int:
        return hash((type(self).__name__, self.dtype, getattr(self, "shape", None)))

    def __repr__(self) -> str:
        kind: type = type(self)
        given, shown, in_order = self._arguments(), [], True
        for number, (name, default) in enumerate(parameters(kind).items()):
            in_order = in_order and name in given and (number < 2 or default is REQUIRED)
            if name in given:
                is_name = isinstance(given[name], str) and name != "default"
                text = json.dumps(given[name]) if is_name else repr(given[name])
                shown.append(text if in_order else f"{name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"


@functools.cache
def parameters(kind: type) -> dict[str, Any]:
    """The names that a kind of spec takes, each with its default or `REQUIRED`."""
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


class _OneShape(Spec):
    """A list that has the same length in every record."""

    shape: tuple[int, ...]

    def _to_json(self) -> dict[str, Any]:
        # Commit logs compare these entries with stored ones, which state even an empty shape.
        return {"spec": type(self).__name__, "dtype": self.dtype, "shape": [], **super()._to_json()}


class Fixed(_OneShape):
    """The same number of values in every record: an array `(rows, *shape)`, or a `Bytes`.

    `default` stands in where the feature is absent: one value, or as many as `shape` holds.
    """

    default: Any

    def __init__(self, dtype: Any, shape: Any = (), default: Any = None) -> None:
        self._set_listed_dtype(dtype)
        self._set(shape=checked_shape(shape))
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


class Nullable(_OneShape):
    """Like `Fixed`, but an absent or empty feature is null: a `Masked` column of `values` and `valid`."""

    def __init__(self, dtype: Any, shape: Any = ()) -> None:
        self._set_listed_dtype(dtype)
        self._set(shape=checked_shape(shape))


class VarLen(Spec):
    """Any number of items, none if the feature is absent: a `Ragged` column.

    Each item has `shape`, as in `tf.io.FixedLenSequenceFeature`. In place of a dtype it takes a `Raw`,
    `Serialized` or `Image`, which then describes each value of a list of bytes.
    """

    shape: tuple[int, ...] = ()

    def __init__(self, dtype: Any, shape: Any = ()) -> None:
        self._set(shape=checked_shape(shape))
        if 0 in self.shape:
            raise ValueError(f"items of shape {self.shape} have no values, so they cannot be counted")
        if not isinstance(dtype, Spec):
            self._set_listed_dtype(dtype)
        elif isinstance(dtype, Encoded):
            self._set(item=dtype, dtype=dtype.dtype, _kind="bytes")
        else:
            raise TypeError(f"items have a dtype, or are Raw, Serialized or Image, not {dtype!r}")
        if self.item is not None and self.shape:
            raise ValueError(f"give the shape to {type(self.item).__name__}, which describes each item")

    @property
    def _shares_limit(self) -> bool:
        return self.item is not None and self.item._shares_limit

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        if self.item is None:
            return [(name, VarLen(self.dtype) if self.shape else self)]
        (stored_name, _), *others = self.item._sources(name)
        return [(stored_name, VarLen("bytes")), *others]

    def _build(self, *stored: Any) -> Ragged:
        lists: Ragged = stored[0]
        if self.item is not None:
            return Ragged(self.item._decode_values(*stored), lists.row_splits)
        if not self.shape:
            return lists
        splits = grouped(lists.row_splits, math.prod(self.shape), f"values for items of shape {self.shape}")
        return Ragged(reshaped(lists.values, (int(splits[-1]), *self.shape)), splits)


class Encoded(Spec):
    """The base of the specs whose value is encoded as one byte string."""

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        return [(name, Fixed("bytes"))]

    def _build(self, *stored: Any) -> Column:
        return self._decode_values(Ragged(stored[0], np.arange(len(stored[0]) + 1)), *stored[1:])

    def _decode_values(self, cells: Ragged, *others: Any) -> Column:
        """A column with a row for each byte string in `cells`. `others` are the further sources."""
        raise NotImplementedError


class Raw(Encoded):
    """An array's little-endian bytes inside a bytes feature, as `tf.io.decode_raw` reads them.

    One size in `shape` may be -1, and then follows from the number of bytes. The column is `Ragged` if that
    is the first size, and `Arrays` if it is another. `shape` may also name the int64 feature that holds each
    record's shape, which gives `Arrays`.

    `values` names the bytes feature, if the column is to have another name. With `compression="zlib"` each
    value is a zlib stream.
    """

    _needs_packed_bytes = True
    shape: tuple[int, ...] | str
    values: str | None = None
    compression: str | None = None

    def __init__(
        self, dtype: Any, shape: Any, *, values: str | None = None, compression: str | None = None
    ) -> None:
        self._set(dtype=_dtype_name(dtype), _kind="bytes", compression=compression)
        self._set(shape=shape if isinstance(shape, str) else _checked_open_shape(shape))
        self._set(values=None if values is None else checked_name(values, "values"))
        if self.dtype in _TEXT_TYPES:
            raise ValueError(
                f"Raw needs a numeric dtype; for the bytes as they are, use Fixed({self.dtype!r})"
            )
        if compression not in (None, "zlib"):
            raise ValueError(f"compression must be None or 'zlib', not {compression!r}")

    @property
    def _shares_limit(self) -> bool:
        return self.compression is not None and self._size is None

    @property
    def _size(self) -> int | None:
        """The bytes of one array, if they are the same for all."""
        if isinstance(self.shape, str) or -1 in self.shape:
            return None
        return math.prod(self.shape) * self._numpy_dtype.itemsize

    def _sources(self, name: str) -> list[tuple[str, Spec]]:
        sources = super()._sources(name if self.values is None else self.values)
        return [*sources, (self.shape, VarLen("int64"))] if isinstance(self.shape, str) else sources

    def _decode_values(self, cells: Ragged, *others: Any) -> Column:
        shape = stored_shapes(others[0], cells, self.shape) if isinstance(self.shape, str) else self.shape
        if self.compression is None:
            data, lengths = cells.values._buffers[0], cells.values._spans[:, 2]
        else:
            data, lengths = inflated(cells, self._size)
        return raw_arrays(data, lengths, cells.row_splits, self._numpy_dtype, shape)


class Serialized(Encoded):
    """A TensorProto inside a bytes feature, as `tf.io.parse_tensor` reads it.

    With a `shape` the column is an array `(rows, *shape)`. Without one it is `Arrays`.
    """

    shape: tuple[int, ...] | None

    def __init__(self, dtype: Any, shape: Any = None) -> None:
        self._set(
            dtype=_dtype_name(dtype), _kind="bytes", shape=None if shape is None else checked_shape(shape)
        )

    @property
    def _shares_limit(self) -> bool:
        return True

    def _decode_values(self, cells: Ragged, *others: Any) -> Column:
        from streamrec.decode._tensors import Tensors

        try:
            return Tensors(self.dtype, self.shape)._decode(cells.values)["tensor"]
        except Misfit as misfit:
            reason = misfit.reason
            if misfit.option:
                reason = f"its tensors repeat or list values past the limit of {misfit.limit} bytes"
            raise BadCell(cell_of(cells.row_splits, misfit.row), reason, misfit.limit) from None


def checked_name(name: Any, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be the name of a feature, not {name!r}")
    return name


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
    for name, spec in features.items():
        for column in spec._column_names(name):
            if column != name and column in features:
                raise ValueError(f"{name!r} gives the column {column!r}, which is also the name of a spec")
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
    if isinstance(value, Spec):
        return value._to_json()
    if isinstance(value, tuple):
        return [_value_to_json(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # "NaN", "Infinity" or "-Infinity", as a string.
    return value
