"""The spec that reads each connector, and the choice among them that `features=` makes.

TFDS stores a leaf under its path. In one sequence, the values of all its items follow each other. In several,
it is stored as `PATH/ragged_flat_values`, with a `PATH/ragged_row_lengths_N` for each inner level.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from streamrec.decode._image import Image
from streamrec.decode._nested import Nested
from streamrec.decode._specs import Fixed, Raw, Spec, VarLen, checked_features
from streamrec.decode._views import Reshaped, Unsigned
from streamrec.tfds._connectors import Leaf, Shape

Features: TypeAlias = Mapping[str, Spec] | Iterable[str | Mapping[str, Spec]] | None


def spec_of(leaf: Leaf) -> Spec | None:
    """None where the metadata does not say how to put the stored features together."""
    if leaf.kind == "custom":
        return None
    if leaf.kind == "image":
        return _in_sequences(leaf, Image(leaf.shape, leaf.dtype))
    if leaf.encoding != "none":
        return _raw_spec(leaf)
    if leaf.dtype == "uint64":
        signed = _listed_spec(leaf, "int64")
        return signed and Unsigned(signed)
    is_binary = leaf.kind == "tensor" and leaf.dtype in ("string", "object")
    return _listed_spec(leaf, "bytes" if is_binary else leaf.dtype)


def _raw_spec(leaf: Leaf) -> Spec | None:
    if leaf.encoding not in ("bytes", "zlib"):
        return None
    compression = "zlib" if leaf.encoding == "zlib" else None
    if leaf.shape.count(None) < 2:
        return _in_sequences(leaf, Raw(leaf.dtype, leaf.shape, compression=compression))
    item = Raw(leaf.dtype, f"{leaf.name}/shape", values=f"{leaf.name}/value", compression=compression)
    return _in_sequences(leaf, item) if len(leaf.lengths) < 2 else None


def _listed_spec(leaf: Leaf, dtype: str) -> Spec | None:
    whole = (*leaf.lengths, *leaf.shape)
    if not leaf.lengths and None not in leaf.shape:
        return Fixed(dtype, leaf.shape, _least(leaf.dtype) if leaf.is_optional else None)
    if 0 in whole:  # Items with no values cannot be counted.
        return None
    if None not in leaf.shape:
        return _in_sequences(leaf, dtype, leaf.shape)
    if whole.count(None) > 1 or len(leaf.lengths) > 1:
        return None
    return VarLen(dtype, whole[1:]) if whole[0] is None else Reshaped(dtype, whole)


def _in_sequences(leaf: Leaf, item: Any, shape: Shape = ()) -> Spec:
    """The spec of a leaf whose items are of this dtype and shape, or this spec."""
    if len(leaf.lengths) > 1:
        lengths = [f"{leaf.name}/ragged_row_lengths_{level}" for level in range(len(leaf.lengths) - 1)]
        return Nested(item, f"{leaf.name}/ragged_flat_values", lengths, shape)
    return VarLen(item, shape) if leaf.lengths else item


def _least(dtype: str) -> Any:
    """What TFDS gives for an optional feature that is absent."""
    if dtype in ("string", "object"):
        return ""
    if "float" not in dtype:
        return False if dtype == "bool" else int(np.iinfo(dtype).min)
    import ml_dtypes

    # It passes through float32, in which the least float64 is minus infinity.
    return -np.inf if dtype == "float64" else float(ml_dtypes.finfo(dtype).min)  # type: ignore[no-untyped-call]


def chosen(specs: Mapping[str, Spec], leaves: Iterable[Leaf], features: Features) -> dict[str, Spec]:
    """The specs that `features` keeps or replaces."""
    if isinstance(features, str | Spec) or not isinstance(features, Iterable | None):
        raise TypeError(f"features must be a list of names, or a mapping of names to specs, not {features!r}")
    if features is None or isinstance(features, Mapping):
        features = [*specs, features or {}]
    leaf_named = {leaf.name: leaf for leaf in leaves}
    kept: dict[str, Spec] = {}
    replaced: dict[str, Spec] = {}
    for item in features:
        if isinstance(item, str):
            kept |= {name: specs[name] for name in _names_under(item, specs)}
            continue
        for name, spec in checked_features(item, "an item of features that is not a name").items():
            if name not in specs:
                raise _unknown(name, specs)
            is_item = isinstance(spec, Image) and name in leaf_named
            kept[name] = replaced[name] = _in_sequences(leaf_named[name], spec) if is_item else spec
    return kept | replaced


def is_under(name: str, prefix: str) -> bool:
    return not prefix or name == prefix or name.startswith(prefix + "/")


def _names_under(prefix: str, specs: Mapping[str, Spec]) -> list[str]:
    names = [prefix] if prefix in specs else [name for name in specs if is_under(name, prefix.rstrip("/"))]
    if not names:
        raise _unknown(prefix, specs)
    return names


def _unknown(name: str, specs: Mapping[str, Spec]) -> ValueError:
    nearest = difflib.get_close_matches(name, specs, 3, cutoff=0)
    return ValueError(f"there is no feature {name!r}; the nearest are {', '.join(map(repr, nearest))}")
