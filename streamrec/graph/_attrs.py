"""Checked access to a node's attributes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamrec import _proto
from streamrec._errors import DecodeError, Error
from streamrec.decode._dtypes import type_of_number


def has_attr(node: _proto.NodeDef, name: str) -> bool:
    """Whether the node has the attribute. Unlike `node.attr[name]`, asking does not create it."""
    return name in node.attr


def get_dtype_attr(node: _proto.NodeDef, name: str) -> np.dtype[Any]:
    """The numpy dtype in a `type` attribute: `object` for strings, resources and variants.

    Raises `DecodeError` if the attribute is missing or holds something else.
    """
    number = _get(node, name, "type")
    with naming(node.name):
        return type_of_number(number).dtype


def get_tensor_attr(node: _proto.NodeDef, name: str) -> _proto.TensorProto:
    """The TensorProto in a `tensor` attribute, not a copy. `streamrec.tensor_to_array` gives its values.

    Raises `DecodeError` if the attribute is missing or holds something else.
    """
    return _get(node, name, "tensor")


def element_count(shape: _proto.TensorShapeProto | _proto.TensorProto | Sequence[int | None]) -> int:
    """The number of elements in a shape, or in a tensor. A scalar has 1.

    Raises `DecodeError` if an unknown rank or dimension leaves the number open.
    """
    if hasattr(shape, "tensor_shape"):
        sizes = [dim.size for dim in shape.tensor_shape.dim]
    elif hasattr(shape, "unknown_rank") and hasattr(shape, "dim"):
        if shape.unknown_rank:
            raise DecodeError("a shape of unknown rank has no element count")
        sizes = [dim.size for dim in shape.dim]
    else:
        sizes = [-1 if size is None else int(size) for size in shape]
    if 0 not in sizes and any(size < 0 for size in sizes):
        raise DecodeError(f"shape {sizes} has an unknown dimension, so it has no element count")
    return math.prod(sizes)


def require_graph(graph: _proto.GraphDef) -> None:
    if not hasattr(graph, "library"):
        raise TypeError(f"expected a GraphDef, not {type(graph).__name__}: use streamrec.graph.load")


@contextmanager
def naming(node_name: str) -> Iterator[None]:
    """Make the codec's errors say which node they are about."""
    try:
        yield
    except Error as error:
        error.reason = f"node {node_name!r}: {error.reason}"
        raise


def _get(node: _proto.NodeDef, name: str, kind: str) -> Any:
    if name not in node.attr:
        present = ", ".join(sorted(node.attr)) or "none"
        raise DecodeError(f"node {node.name!r} has no attribute {name!r} (it has {present})", feature=name)
    if (found := node.attr[name].WhichOneof("value")) != kind:
        held = repr(found) if found else "nothing"
        raise DecodeError(
            f"attribute {name!r} of node {node.name!r} holds {held}, not {kind!r}", feature=name
        )
    return getattr(node.attr[name], kind)
