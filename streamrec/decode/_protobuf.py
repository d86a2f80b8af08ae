"""The decoder of any protobuf message."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.descriptor import Descriptor

from streamrec import _kernel
from streamrec._errors import LimitError
from streamrec._kernel import _message_types as limits
from streamrec._kernel._message_types import Flaw, Holds, MessageFault, ParsedMessages, costs_of
from streamrec._kernel._types import MAX_RECORD_VALUES
from streamrec.decode._columns import Bytes, Column, Masked, Ragged, Strings, describe_column
from streamrec.decode._decoder import Decoder, Fitted, Misfit
from streamrec.decode._descriptor_set import MAX_DESCRIPTOR_SET_SIZE, descriptor_set_of, find_message
from streamrec.decode._protobuf_tree import Tree
from streamrec.storage._urls import checked_location

_SMALLEST_ITEM = 2  # The stored size of an empty message or string.
_FIELDS_DOUBTED = 5
_BYTES_DOUBTED = 256 << 10  # The read waits for this check.


class Protobuf(Decoder):
    """Decode records that hold any protobuf message. Each leaf field is a column, named by its path.

    `message` is a generated class or a descriptor. `fields` lists the paths to keep, such as
    "tracks/states/x" or all of "tracks", and the rest of each record is stepped over.

    Each repeated field on a path adds one level of `Ragged`, and a map is a repeated `key` and `value`. A
    leaf is `Masked` if it can be absent, or if a message between it and the nearest repeated field can. An
    enum is its number. A message stays serialized where it recurs, unless `fields` names a path inside it.
    """

    def __init__(self, message: Any, fields: Iterable[str] | None = None) -> None:
        descriptor = getattr(message, "DESCRIPTOR", message)
        if not isinstance(descriptor, Descriptor):
            raise TypeError(
                f"message must be a generated message class or its descriptor, not {message!r}."
                " Protobuf.from_descriptor_set(path, name) takes a file that protoc wrote"
            )
        self._descriptor = descriptor
        self._fields = None if fields is None else _checked_paths(fields)
        self._tree = tree = Tree(descriptor, self._fields)
        if not tree.leaves:
            raise ValueError(f"{descriptor.full_name} has no fields")
        self._parser = _kernel.MessageParser(tree.nodes)
        # The records of a batch share a limit, unless no record of this type can draw on it.
        own, *costs = costs_of(tree.nodes)
        lists = [
            cost for cost, node in zip(costs, tree.nodes[1:], strict=True) if node.repeated or node.oneof
        ]
        self._is_rowwise = (
            own <= limits.MAX_GROWTH * limits.FRAME_SIZE
            and max(lists, default=0) <= limits.MAX_GROWTH * _SMALLEST_ITEM
        )

    @classmethod
    def from_descriptor_set(
        cls, path: str | os.PathLike[str], name: str, fields: Iterable[str] | None = None
    ) -> Self:
        """The decoder of the message `name` in a file from `protoc --include_imports --descriptor_set_out`.

        Raises ValueError, which names the file, if that is no descriptor set or has no such message.
        """
        with Path(checked_location(path)).open("rb") as file:
            data = file.read(MAX_DESCRIPTOR_SET_SIZE + 1)
        try:
            descriptor = find_message(data, name)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        return cls(descriptor, fields)

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        columns, misfits, _ = self._decode_fitting(payloads, False)
        if misfits:
            raise misfits.pop()
        return columns

    def _decode_fitting(self, payloads: Bytes, keep_going: bool) -> Fitted:
        parsed = self._parser.parse(payloads._buffers, payloads._spans, keep_going)
        if parsed.faults and (last := parsed.faults[-1]).flaw == Flaw.CROWDED:
            del parsed  # The error's traceback would keep the columns alive.
            raise self._explain(last, payloads)
        columns = {self._tree.paths[leaf]: self._column(leaf, parsed) for leaf in self._tree.leaves}
        return Fitted(columns, [self._explain(fault, payloads) for fault in parsed.faults])

    def _column(self, leaf: int, parsed: ParsedMessages) -> Column:
        tree = self._tree
        column: Column = parsed.values[leaf]
        if tree.nodes[leaf].dtype is None:
            column = (Strings if tree.nodes[leaf].holds == Holds.STRING else Bytes)._view(
                *parsed.values[leaf]
            )
        if mask := tree.masks[leaf]:
            column = Masked(column, parsed.valid[mask])
        for repeated in tree.lists[leaf]:
            column = Ragged(column, parsed.splits[repeated])
        return column

    def _explain(self, fault: MessageFault, payloads: Bytes) -> Misfit:
        path = self._tree.paths[fault.node] or None
        name, place = self._descriptor.full_name, f"at byte {fault.position} of the payload"
        if fault.flaw == Flaw.MALFORMED:
            part = f"the field {path!r}" if path else "it"
            return Misfit(fault.row, path, f"not a valid {name}: {part} is malformed or cut short {place}")
        if fault.flaw == Flaw.NOT_UTF8:
            return Misfit(fault.row, path, f"the string field {path!r} of {name} is not UTF-8 {place}")
        if fault.flaw == Flaw.CROWDED:
            reason = (
                f"the columns of {name}, nearly all absent, take this batch past the limit of"
                f" {limits.BATCH_ALLOWANCE} bytes; name the parts that you want in `fields`,"
                " or lower batch_size"
            )
            return Misfit(fault.row, None, reason, LimitError, limits.BATCH_ALLOWANCE, "batch_size")
        size = int(payloads._spans[fault.row, 2])
        limit = min(MAX_RECORD_VALUES, limits.RECORD_ALLOWANCE + limits.MAX_GROWTH * size)
        reason = (
            f"the field {path!r} of {name} takes the columns of a record of {size} bytes past its limit of"
            f" {limit} bytes; name the parts that you want in `fields`"
        )
        return Misfit(fault.row, path, reason, LimitError, limit, "fields")

    def _doubts(self, payloads: Bytes) -> list[str]:
        count = int(np.cumsum(payloads._spans[:, 2]).searchsorted(_BYTES_DOUBTED)) + 1
        mistyped = self._parser.parse(payloads._buffers, payloads._spans[:count], True).mistyped
        if not mistyped:
            return []
        paths = ", ".join(repr(self._tree.paths[index]) for index in mistyped[:_FIELDS_DOUBTED])
        return [
            f"the records may not be {self._descriptor.full_name} messages: they store {paths} as another"
            " type than the descriptor says, and such values are stepped over"
        ]

    def _describe(self) -> dict[str, Any]:
        # A destination compares this between runs. It has no descriptor, so that the message may gain fields.
        columns = {path: describe_column(column) for path, column in self._decode(Bytes()).items()}
        return {"decoder": "protobuf", "message": self._descriptor.full_name, "features": columns}

    def _to_json(self) -> dict[str, Any]:
        """What a schema file needs to make this decoder again."""
        return {
            "decoder": "protobuf",
            "message": self._descriptor.full_name,
            "fields": None if self._fields is None else list(self._fields),
            "descriptor_set": base64.b64encode(descriptor_set_of(self._descriptor)).decode(),
        }

    @classmethod
    def _from_json(cls, entry: dict[str, Any]) -> Self:
        for key in ("message", "descriptor_set"):
            if not isinstance(entry.get(key), str):
                raise ValueError(f'"{key}" must be a string')
        if not isinstance(entry.get("fields"), list | None):
            raise ValueError('"fields" must be a list of paths')
        try:
            data = base64.b64decode(entry["descriptor_set"], validate=True)
        except ValueError:
            raise ValueError('"descriptor_set" is not base64; `streamrec schema --proto` writes it') from None
        try:
            return cls(find_message(data, entry["message"]), entry.get("fields"))
        except TypeError as error:
            raise ValueError(str(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        # Descriptors do not pickle, and the other process may not be able to import the generated module.
        return self._from_json, (self._to_json(),)

    def __repr__(self) -> str:
        fields = "" if self._fields is None else f", fields={list(self._fields)!r}"
        return f"Protobuf({self._descriptor.full_name}{fields})"


def _checked_paths(fields: Iterable[str]) -> tuple[str, ...]:
    paths = tuple(fields)
    if isinstance(fields, str) or not all(isinstance(path, str) for path in paths):
        raise TypeError(f"fields must be a list of paths, such as ['tracks/states/x'], not {fields!r}")
    if not paths:
        raise ValueError("fields must name at least one path, or be None for all")
    return paths
