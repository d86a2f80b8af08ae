"""Reading and making descriptor sets, which are protoc's compiled form of .proto files."""

from __future__ import annotations

import difflib
import graphlib
import importlib
import importlib.util
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message import DecodeError

MAX_DESCRIPTOR_SET_SIZE = 32 << 20

_HOW = "`protoc --include_imports --descriptor_set_out=FILE.binpb FILE.proto` writes one"
_NAMES_LISTED = 20


def find_message(data: bytes, name: str) -> Any:
    """The descriptor of a message in a serialized set. The package may be left out where that is clear."""
    if len(data) > MAX_DESCRIPTOR_SET_SIZE:
        raise ValueError(f"a descriptor set is at most {MAX_DESCRIPTOR_SET_SIZE} bytes")
    try:
        files = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(data).file}
    except DecodeError:
        files = {}
    if not files or not all(isinstance(file_name, str) and file_name for file_name in files):
        raise ValueError(f"not a descriptor set; {_HOW}")
    homes = {full: file.name for file in files.values() for full in _names(file.package, file.message_type)}
    full_name = _full_name(name.removeprefix("."), list(homes))
    # A pool of its own cannot clash with the generated code that the program has imported.
    pool = descriptor_pool.DescriptorPool()
    try:
        for file in _with_imports(homes[full_name], files):
            pool.AddSerializedFile(file.SerializeToString())
        return pool.FindMessageTypeByName(full_name)
    except (TypeError, KeyError, graphlib.CycleError) as error:
        raise ValueError(f"the descriptor set is not valid: {error}") from None


def descriptor_set_of(descriptor: Any) -> bytes:
    """The serialized set of the file that defines a message, and of all that it imports."""
    files: dict[str, Any] = {}
    pending = [descriptor.file]
    while pending:
        if (file := pending.pop()).name not in files:
            files[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
            pending += file.dependencies
    ordered = _with_imports(descriptor.file.name, files)
    return descriptor_pb2.FileDescriptorSet(file=ordered).SerializeToString(deterministic=True)


def _names(scope: str, messages: Any) -> Iterator[str]:
    for message in messages:
        if not message.options.map_entry:
            yield (name := f"{scope}.{message.name}" if scope else str(message.name))
            yield from _names(name, message.nested_type)


def _full_name(name: str, names: list[str]) -> str:
    found = [name] if name in names else [full for full in names if full.endswith(f".{name}")]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"several messages are named {name!r}: {', '.join(found[:_NAMES_LISTED])}")
    # protoc lists a file after those that it imports, so the likely ones are the last.
    shown = names[-_NAMES_LISTED:]
    if len(names) > _NAMES_LISTED:
        shown = difflib.get_close_matches(name, names, 5) or shown
    others = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
    problem = f"there is no message {name!r}" if name else "no message is named"
    raise ValueError(f"{problem}; the set has {', '.join(shown) or 'none'}{others}")


def _with_imports(name: str, files: dict[str, Any]) -> list[Any]:
    """A file and all that it needs, each after its imports."""
    needed, pending = {name: files[name]}, [files[name]]
    while pending:
        for imported in (file := pending.pop()).dependency:
            if imported not in needed:
                needed[imported] = files[imported] if imported in files else _well_known(imported, file.name)
                pending.append(needed[imported])
    order = graphlib.TopologicalSorter({name: file.dependency for name, file in needed.items()})
    return [needed[name] for name in order.static_order()]


def _well_known(name: str, importer: str) -> Any:
    """Files such as timestamp.proto come with the protobuf library, so a set need not hold them."""
    match = re.fullmatch(r"google/protobuf/([a-z_]+)\.proto", str(name))
    if not match or not importlib.util.find_spec(module := f"google.protobuf.{match[1]}_pb2"):
        raise ValueError(f"the set lacks {name!r}, which {importer!r} imports; {_HOW} that is whole")
    return descriptor_pb2.FileDescriptorProto.FromString(
        importlib.import_module(module).DESCRIPTOR.serialized_pb
    )
