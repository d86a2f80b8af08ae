"""Message classes for protos/, by name: `_proto.Example`, `_proto.GraphDef`, `_proto.DataType`, ...

They live in a descriptor pool of our own, so they cannot clash with TensorFlow's or TensorBoard's, and no
generated code ties us to one release of protobuf. They are made on first use; mypy sees them as `Any`.
"""

from __future__ import annotations

import copyreg
from typing import Any

_PACKAGE = "streamrec"
_cache: dict[str, dict[str, Any]] = {}


def __getattr__(name: str) -> Any:
    # Only type names load anything: the import system and `inspect` probe modules for other names.
    if not name[:1].isupper() or name not in all_types():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = all_types()[name]
    return value


def all_types() -> dict[str, Any]:
    """Every message class and top-level enum, by its name within the package, such as "OpDef.ArgDef"."""
    # Threads may race to load, but `setdefault` gives them all the same pool, with no lock to fork with.
    return _cache.get("types") or _cache.setdefault("types", _load())


def _load() -> dict[str, Any]:
    from importlib import resources

    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

    data = resources.files(__name__).joinpath("messages.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    found: dict[str, Any] = {}
    pending: list[Any] = []
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        added = pool.AddSerializedFile(file.SerializeToString())
        if file.package == _PACKAGE:
            pending += added.message_types_by_name.values()
            found.update({name: EnumTypeWrapper(enum) for name, enum in added.enum_types_by_name.items()})
    while pending:
        descriptor = pending.pop()
        pending += descriptor.nested_types
        message_class = found[_short_name(descriptor)] = message_factory.GetMessageClass(descriptor)
        copyreg.pickle(message_class, _reduce)
    return found


def _short_name(descriptor: Any) -> str:
    return str(descriptor.full_name).removeprefix(f"{_PACKAGE}.")


def _reduce(message: Any) -> tuple[Any, tuple[str, bytes]]:
    return _unpickle, (_short_name(message.DESCRIPTOR), message.SerializeToString())


def _unpickle(name: str, data: bytes) -> Any:
    return all_types()[name].FromString(data)
