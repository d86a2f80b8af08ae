"""The values of `Const` nodes: reading them, and changing how they are stored."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from streamrec import _proto
from streamrec._checks import boolean, integer
from streamrec._errors import DecodeError
from streamrec.decode._dtypes import TensorType, type_of_number
from streamrec.decode._tensor_proto import (
    MAX_TENSOR_SIZE,
    Array,
    check_filled_size,
    filled_size,
    list_values,
    tensor_to_array,
    to_content,
)
from streamrec.graph._attrs import get_tensor_attr, naming, require_graph


def constants(
    graph: _proto.GraphDef, *, functions: bool = False, max_tensor_size: int = MAX_TENSOR_SIZE
) -> dict[str, Array]:
    """The value of each `Const` node by name, in the graph's order.

    `functions=True` adds those of the function library, as `node@function`. Resources and variants have no
    array and are left out. `max_tensor_size` bounds, for all constants together, the bytes that come from
    repeating a last value.
    """
    boolean("functions", functions)
    max_tensor_size = integer("max_tensor_size", max_tensor_size, bounded=False)
    found = [item for item in stored_constants(graph, functions=functions) if item[2].has_values]
    _check_filled_sizes(found, max_tensor_size)
    arrays = {}
    for name, tensor, _ in found:
        if name in arrays:
            raise DecodeError(f"two constants are named {name!r}", feature=name)
        with naming(name):
            arrays[name] = tensor_to_array(tensor, max_tensor_size=max_tensor_size)
    return arrays


def unpack(graph: _proto.GraphDef) -> _proto.GraphDef:
    """A copy of the graph in which every constant lists its values in the field of its dtype."""
    result = copy.deepcopy(graph)
    for name, tensor, kind in stored_constants(result, functions=True, lenient=True):
        if kind.has_values and tensor.tensor_content:
            with naming(name):
                values = tensor_to_array(tensor)
            tensor.ClearField("tensor_content")
            tensor.ClearField(kind.field)
            list_values(tensor, values, kind)
    return result


def pack(
    graph: _proto.GraphDef, *, strings: bool = False, max_tensor_size: int = MAX_TENSOR_SIZE
) -> _proto.GraphDef:
    """A copy of the graph in which every constant has its values in `tensor_content`.

    Strings are packed only with `strings=True`: TensorFlow runs such a graph, but `tf.make_ndarray` cannot
    read them. A repeated last value is written out, within `max_tensor_size` bytes for the whole graph.
    """
    boolean("strings", strings)
    max_tensor_size = integer("max_tensor_size", max_tensor_size, bounded=False)
    result = copy.deepcopy(graph)
    listed = [
        (name, tensor, kind)
        for name, tensor, kind in stored_constants(result, functions=True, lenient=True)
        if kind.has_values and not tensor.tensor_content and (strings or not kind.is_string)
    ]
    _check_filled_sizes(listed, max_tensor_size)
    for name, tensor, _ in listed:
        with naming(name):
            pack_tensor(tensor, max_tensor_size)
    return result


def pack_tensor(tensor: _proto.TensorProto, max_tensor_size: int = MAX_TENSOR_SIZE) -> None:
    kind = type_of_number(tensor.dtype)
    tensor.tensor_content = to_content(tensor_to_array(tensor, max_tensor_size=max_tensor_size), kind)
    tensor.ClearField(kind.field)


def stored_constants(
    graph: _proto.GraphDef, *, functions: bool, lenient: bool = False
) -> Iterator[tuple[str, _proto.TensorProto, TensorType]]:
    """Name, tensor and type of each constant. `lenient` passes over those with no tensor or no known type."""
    require_graph(graph)
    scopes = [("", graph.node)]
    if functions:
        scopes += [(f"@{function.signature.name}", function.node_def) for function in graph.library.function]
    for suffix, nodes in scopes:
        for node in nodes:
            if node.op != "Const":
                continue
            held = node.attr["value"].WhichOneof("value") if "value" in node.attr else None
            # A placeholder gets its value from each call of the function.
            if held == "placeholder" or (lenient and held != "tensor"):
                continue
            tensor = get_tensor_attr(node, "value")
            try:
                with naming(node.name + suffix):
                    kind = type_of_number(tensor.dtype)
            except DecodeError:
                if lenient:
                    continue
                raise
            yield node.name + suffix, tensor, kind


def _check_filled_sizes(found: list[tuple[str, _proto.TensorProto, TensorType]], limit: int) -> None:
    total = 0
    for name, tensor, _ in found:
        with naming(name):
            total += filled_size(tensor)
            check_filled_size(total, limit, "the constants up to this one")
