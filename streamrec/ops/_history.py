"""Op lists and op histories, from their files."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Mapping
from typing import Any

from streamrec import _proto
from streamrec._checks import integer
from streamrec._errors import CorruptError
from streamrec._proto._parse import parse_binary, parse_text, text_class
from streamrec.decode._whole_file import read_whole
from streamrec.storage import _blocking
from streamrec.storage._urls import Location, checked_location

MAX_FILE_SIZE = 32 << 20
_SUFFIX = ".pbtxt"


def read_history(
    directory: Location | None,
    file: Location | None = None,
    *,
    max_file_size: int = MAX_FILE_SIZE,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, list[_proto.OpDef]]:
    """Each op's versions, oldest first, by the op's name.

    `directory` holds one `<op name>.pbtxt` for each op. If it has none, or is missing, the history is the
    single `file`, in which an op's versions follow one another. A file given as `directory` works too.
    """
    max_file_size = integer("max_file_size", max_file_size, bounded=False)
    directory = directory and checked_location(directory, storage_options)
    file = file and checked_location(file, storage_options)
    is_dir = directory is not None and _blocking.is_dir(directory)
    if directory is not None and is_dir:
        names = [name for name in _blocking.list_dir(directory) if name.endswith(_SUFFIX) and name[0] != "."]
        if names:
            return {
                name.removesuffix(_SUFFIX): _read_one_op(directory, name, max_file_size) for name in names
            }
    if file is not None and (directory is None or is_dir or not _blocking.exists(directory)):
        return _read_single_file(file, max_file_size)
    if directory is None:
        raise ValueError("name a history directory, a history file, or both")
    if is_dir:
        raise FileNotFoundError(
            errno.ENOENT, "the directory has no .pbtxt files", _blocking.display(directory)
        )
    return _read_single_file(directory, max_file_size)


def read_ops(
    path: Location, *, max_file_size: int = MAX_FILE_SIZE, storage_options: Mapping[str, Any] | None = None
) -> list[_proto.OpDef]:
    """The ops of an OpList file, text or binary, such as TensorFlow's `ops.pbtxt`."""
    max_file_size = integer("max_file_size", max_file_size, bounded=False)
    path = checked_location(path, storage_options)
    data, shown = read_whole(path, max_file_size), _blocking.display(path)
    if text_class(data, [_proto.OpList]):
        ops = parse_text(data, _proto.OpList, shown).op
    elif (parsed := parse_binary(data, _proto.OpList, shown)) is not None:
        ops = parsed.op
    else:
        raise CorruptError("not an OpList in binary or UTF-8 text", path=shown)
    if not ops:
        raise CorruptError("the file holds no ops", path=shown)
    for number, op in enumerate(ops, 1):
        if not op.name:
            raise CorruptError(f"op number {number} has no name", path=shown)
    return list(ops)


def _read_one_op(directory: Location, name: str, max_file_size: int) -> list[_proto.OpDef]:
    location = _blocking.join(directory, name)
    versions = read_ops(location, max_file_size=max_file_size)
    for op in versions:
        if op.name + _SUFFIX != name:
            raise CorruptError(
                f"the file holds op {op.name}, which belongs in {op.name}{_SUFFIX};"
                " to read a history of many ops, name the file and not its directory",
                path=_blocking.display(location),
            )
    return versions


def _read_single_file(location: Location, max_file_size: int) -> dict[str, list[_proto.OpDef]]:
    history = {}
    for name, versions in itertools.groupby(
        read_ops(location, max_file_size=max_file_size), lambda op: op.name
    ):
        if name in history:
            reason = f"the versions of op {name} are not next to each other, so their order is not known"
            raise CorruptError(reason, path=_blocking.display(location))
        history[name] = list(versions)
    return history
