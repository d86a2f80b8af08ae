"""From a message's descriptor to the tree of fields that the kernel reads."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from streamrec._kernel._message_types import Holds, Node, Wire

MAX_COLUMNS = 10_000
"""A few types that use each other can make billions. Each message on the way to a column counts too."""
MAX_DEPTH = 100

_Selection: TypeAlias = "dict[str, _Selection] | None"
"""The fields of a message that are wanted, each with what is wanted of it. None stands for everything."""

_LEAVES: dict[int, tuple[Wire, Holds, str | None]] = {
    Field.TYPE_DOUBLE: (Wire.FIXED64, Holds.NUMBER, "float64"),
    Field.TYPE_FLOAT: (Wire.FIXED32, Holds.NUMBER, "float32"),
    Field.TYPE_INT32: (Wire.VARINT, Holds.NUMBER, "int32"),
    Field.TYPE_INT64: (Wire.VARINT, Holds.NUMBER, "int64"),
    Field.TYPE_UINT32: (Wire.VARINT, Holds.NUMBER, "uint32"),
    Field.TYPE_UINT64: (Wire.VARINT, Holds.NUMBER, "uint64"),
    Field.TYPE_SINT32: (Wire.VARINT, Holds.ZIGZAG, "int32"),
    Field.TYPE_SINT64: (Wire.VARINT, Holds.ZIGZAG, "int64"),
    Field.TYPE_FIXED32: (Wire.FIXED32, Holds.NUMBER, "uint32"),
    Field.TYPE_FIXED64: (Wire.FIXED64, Holds.NUMBER, "uint64"),
    Field.TYPE_SFIXED32: (Wire.FIXED32, Holds.NUMBER, "int32"),
    Field.TYPE_SFIXED64: (Wire.FIXED64, Holds.NUMBER, "int64"),
    Field.TYPE_ENUM: (Wire.VARINT, Holds.NUMBER, "int32"),
    Field.TYPE_BOOL: (Wire.VARINT, Holds.BOOL, "bool"),
    Field.TYPE_STRING: (Wire.DELIMITED, Holds.STRING, None),
    Field.TYPE_BYTES: (Wire.DELIMITED, Holds.BYTES, None),
    Field.TYPE_MESSAGE: (Wire.DELIMITED, Holds.SERIALIZED, None),
    Field.TYPE_GROUP: (Wire.START_GROUP, Holds.SERIALIZED, None),
}


class Tree:
    """The kernel's nodes for the wanted `fields` of a message, and how its columns are made of them.

    Each list has an item for each node.
    """

    def __init__(self, descriptor: Any, fields: Sequence[str] | None) -> None:
        self._name = descriptor.full_name
        self.nodes = [Node(-1, 0, Wire.DELIMITED, Holds.MESSAGE, repeated=True)]
        self.paths = [""]
        self.masks = [0]  # The node whose presence makes this one's rows valid, or 0 if they always are.
        self.lists: list[tuple[int, ...]] = [()]  # The repeated nodes on its path, innermost first.
        self._add_fields(0, descriptor, None if fields is None else _selection(fields), (self._name,))
        self.leaves = [i for i, node in enumerate(self.nodes) if node.wanted and node.holds < Holds.MESSAGE]
        if fields is not None:
            ranks = {path: rank for rank, path in enumerate(dict.fromkeys(fields))}
            self.leaves.sort(key=lambda leaf: self._rank(leaf, ranks))

    def _rank(self, index: int, ranks: dict[str, int]) -> int:
        """The place in `fields` of the first path that asks for a node."""
        above = self._rank(self.nodes[index].parent, ranks) if index else len(ranks)
        return min(above, ranks.get(self.paths[index], above))

    def _add_fields(self, parent: int, message: Any, wanted: _Selection, enclosing: tuple[str, ...]) -> None:
        for name in wanted or ():
            if name not in message.fields_by_name:
                raise ValueError(self._no_such_field(parent, name, list(message.fields_by_name)))
        is_entry = self.nodes[parent].holds == Holds.MAP
        chosen = [field for field in message.fields if wanted is None or field.name in wanted]
        oneofs = {name: 0 for field in chosen if (name := _oneof_of(field))}  # Each one's first node.
        for field in message.fields:
            oneof = _oneof_of(field)
            is_wanted = wanted is None or field.name in wanted
            # Some fields matter even if they are not wanted: a key or a closed enum decides which entries a
            # map has, and any member of a oneof clears the others.
            if not (is_wanted or oneof in oneofs or (is_entry and (field.number == 1 or field.enum_type))):
                continue
            if oneof:
                oneofs[oneof] = oneofs[oneof] or len(self.nodes)
            node = _leaf(field)._replace(parent=parent, oneof=oneofs.get(oneof, 0), wanted=is_wanted)
            inner, below = field.message_type, wanted and wanted.get(field.name)
            if not is_wanted:
                self._add(node if node.dtype else node._replace(holds=Holds.BYTES), field, is_entry)
            elif inner and (below or _is_map(field) or (inner.fields and inner.full_name not in enclosing)):
                holds = Holds.MAP if _is_map(field) else Holds.MESSAGE
                index = self._add(node._replace(holds=holds), field, is_entry)
                if len(enclosing) > MAX_DEPTH:
                    raise ValueError(self._past_limit(f"nests messages deeper than the limit of {MAX_DEPTH}"))
                self._add_fields(index, inner, below, (*enclosing, inner.full_name))
            else:
                index = self._add(node, field, is_entry)
                if below:
                    raise ValueError(self._no_such_field(index, next(iter(below)), []))

    def _add(self, node: Node, field: Any, is_in_entry: bool) -> int:
        index = len(self.nodes)
        if index > MAX_COLUMNS:
            raise ValueError(self._past_limit(f"has more than the limit of {MAX_COLUMNS} columns"))
        self.nodes.append(node)
        self.paths.append(self._path(node.parent, field.name))
        self.lists.append(((index,) if node.repeated else ()) + self.lists[node.parent])
        if node.repeated or is_in_entry:
            self.masks.append(0)
        else:
            self.masks.append(index if field.has_presence else self.masks[node.parent])
        return index

    def _path(self, parent: int, name: str) -> str:
        return f"{self.paths[parent]}/{name}" if parent else name

    def _past_limit(self, reason: str) -> str:
        return f"{self._name} {reason}; name the parts that you want in `fields`"

    def _no_such_field(self, parent: int, name: str, names: list[str]) -> str:
        if "." in name:
            hint = "the names of a path are joined by '/'"
        elif not names:
            hint = f"{self.paths[parent]!r} has no fields"
        elif nearest := difflib.get_close_matches(name, names, 1):
            hint = f"the nearest is {self._path(parent, nearest[0])!r}"
        else:
            hint = f"the fields there are {', '.join(names[:30])}{', ...' if names[30:] else ''}"
        return f"{self._name} has no field {self._path(parent, name)!r}; {hint}"


def _selection(paths: Sequence[str]) -> _Selection:
    root: dict[str, Any] = {}
    # Longer paths come first, so that a path which takes a whole message replaces those inside it.
    for *above, last in sorted((path.split("/") for path in paths), key=len, reverse=True):
        level = root
        for name in above:
            level = level.setdefault(name, {})
        level[last] = None
    return root


def _oneof_of(field: Any) -> str:
    """The name of a field's oneof, if that has other members. proto3 gives each optional field its own."""
    oneof = field.containing_oneof
    return str(oneof.name) if oneof and len(oneof.fields) > 1 else ""


def _is_map(field: Any) -> bool:
    return bool(field.message_type.has_options and field.message_type.GetOptions().map_entry)


def _leaf(field: Any) -> Node:
    """A field's node, if it is not split into further fields."""
    wire, holds, dtype = _LEAVES[field.type]
    default = field.default_value
    repeated = isinstance(default, list)  # No attribute says so in every release of protobuf.
    if repeated or default is None:
        default = b""
    elif dtype is not None:
        stored = np.array(default, dtype).tobytes()
        default = stored if any(stored) else b""
    elif isinstance(default, str):
        default = default.encode()
    enum = field.enum_type
    allowed = tuple(enum.values_by_number) if enum and enum.is_closed else None
    return Node(0, field.number, wire, holds, dtype, repeated, default=default, allowed=allowed)
