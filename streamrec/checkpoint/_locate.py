"""From whatever path the user has to the checkpoint that it belongs to."""

from __future__ import annotations

import errno
import filecmp
import os
import re
from collections.abc import Mapping
from typing import Any

from streamrec import _proto
from streamrec._errors import CorruptError, Error
from streamrec._proto._parse import first_field, parse_text
from streamrec.checkpoint._bundle import Bundle
from streamrec.checkpoint._catalog import Catalog
from streamrec.checkpoint._table import Table, header_of, is_table
from streamrec.checkpoint._v1 import SliceFiles
from streamrec.discovery._source import glob
from streamrec.storage import _blocking
from streamrec.storage._urls import Location, beside, checked_location, is_http, split_query

MAX_STATE_SIZE = 16 << 20


_COMPANION = re.compile(r"\.(index|meta|data-[\d?]{5,}-of-[\d?]{5,})$")
_BARE_DATA = re.compile(r"\.data$")  # How people shorten the name of a data file.
_V1_SHARD = re.compile(r"-(?:\d{5}|\?{5})-of-(\d{5}|\?{5})$")
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_V1_HEADER_START = b"\x0a"  # Field 1 as a message. In V2 it is a number.


def checkpoint_location(path: Location, storage_options: Mapping[str, Any] | None = None) -> str:
    if not os.fsdecode(path):
        raise ValueError("the checkpoint's path is an empty string")
    return checked_location(path, storage_options)


def open_checkpoint(path: Location) -> Catalog:
    location = checkpoint_location(path)
    if not _blocking.is_url(location) and not os.path.isabs(location):
        # Data files are opened later, perhaps from another working directory.
        location = os.path.join(os.getcwd(), location)
    tables = _locate(location)
    with _blocking.open_random(tables[0]) as file:
        items = Table(file).items(file)
        header = header_of(items, file.path)
        if not header.startswith(_V1_HEADER_START):
            if len(tables) > 1:
                raise _several(location, tables)
            return Bundle(file.path, _without(_COMPANION, tables[0]), header, items)
        del items  # It holds the first block, which in V1 may have a large tensor in it.
    return SliceFiles(tables)


def _locate(location: str) -> list[str]:
    """The index of a V2 checkpoint, or the shards of a V1 checkpoint."""
    if _is_file(index := _blocking.with_suffix(location, ".index")):
        return [index]
    if _blocking.is_dir(location):
        return _in_directory(location)
    is_file = _blocking.exists(location)
    if is_file and _name(location) in _SAVED_MODEL_FILES:
        return _in_directory(_blocking.join(_blocking.parent(location), "variables"))
    if (prefix := _without(_COMPANION, location)) != location:
        if found := _of_prefix(prefix):
            return found
        if is_file and not _is_table(location):
            raise _not_found("this file's checkpoint has no index", _blocking.with_suffix(prefix, ".index"))
    bare = location if is_file else _without(_BARE_DATA, location)
    if bare != location and _is_file(index := _blocking.with_suffix(bare, ".index")):
        return [index]
    if is_file and _is_state_file(location):
        return _named_by_state(location)
    if found := _of_prefix(location) or _of_pattern(location):
        return found
    nearby = _nearby(_blocking.parent(location))
    raise _not_found(f"no checkpoint has this prefix or file{nearby}", location)


def _nearby(folder: str) -> str:
    """The end of a message, since a prefix often lacks its step, or names one that was deleted."""
    names = [name.removesuffix(".index") for name in _names_in(folder) if name.endswith(".index")]
    return f"; its directory has {_some_of(names)}" if names else ""


def _names_in(folder: str) -> list[str]:
    return _blocking.list_dir(folder) if not is_http(folder) and _blocking.is_dir(folder) else []


def _of_prefix(prefix: str) -> list[str]:
    """The tables of a prefix as TensorFlow's savers report it, if they exist."""
    if _is_file(index := _blocking.with_suffix(prefix, ".index")):
        return [index]
    stem, suffix = _without(_V1_SHARD, prefix), _V1_SHARD.search(_name(prefix))
    if suffix and suffix[1].isdigit():
        counts = {suffix[1]} if _is_file(prefix) or suffix[1] in _shard_counts(stem) else set()
    elif not suffix and _is_file(prefix):
        return [prefix]
    else:
        counts = _shard_counts(stem)
    if len(counts) > 1:
        raise _several(prefix, [f"{stem}-?????-of-{count}" for count in sorted(counts)])
    count = int(counts.pop()) if counts else 0
    return [_blocking.with_suffix(stem, f"-{shard:05d}-of-{count:05d}") for shard in range(count)]


def _shard_counts(stem: str) -> set[str]:
    """The counts in the names of the V1 shards that start with `stem`."""
    names = _names_in(_blocking.parent(stem))
    found = (_V1_SHARD.search(name) for name in names if _V1_SHARD.sub("", name) == _name(stem))
    return {suffix[1] for suffix in found if suffix and suffix[1].isdigit()}


def _of_pattern(pattern: str) -> list[str]:
    if is_http(pattern) or not re.search(r"[*?[]", pattern):
        return []
    files = glob(pattern) or glob(_blocking.with_suffix(pattern, ".index"))
    return _only_checkpoint(pattern, files)


def _in_directory(directory: str) -> list[str]:
    if not _blocking.is_dir(directory):
        raise _not_found("the SavedModel has no variables", directory)
    names = _blocking.list_dir(directory)
    if "variables" in names and any(name in names for name in _SAVED_MODEL_FILES):
        return _in_directory(_blocking.join(directory, "variables"))
    state = _blocking.join(directory, "checkpoint")
    if "checkpoint" in names and _is_file(state) and not _is_table(state):
        return _named_by_state(state)
    if found := _only_checkpoint(directory, [_blocking.join(directory, name) for name in names]):
        return found
    is_model = any(name in names for name in _SAVED_MODEL_FILES)
    raise _not_found(
        "the SavedModel has no variables" if is_model else "the directory holds no checkpoint", directory
    )


def _only_checkpoint(asked: str, files: list[str]) -> list[str]:
    """The one checkpoint that these files belong to, if there is any."""
    prefixes = set()
    for file in files:
        if _name(file).startswith("."):
            continue
        if file.endswith(".index"):
            prefixes.add(beside(file, file.removesuffix(".index")))
        elif not _COMPANION.search(file) and _is_file(file) and _is_table(file):
            prefixes.add(beside(file, _V1_SHARD.sub(r"-?????-of-\1", file)))
    if len(prefixes) > 1:
        raise _several(asked, sorted(prefixes))
    return _of_prefix(prefixes.pop()) if prefixes else []


def _named_by_state(location: str) -> list[str]:
    path, folder = _blocking.display(location), _blocking.parent(location)
    state = parse_text(_blocking.read_bytes(location, MAX_STATE_SIZE), _proto.CheckpointState, path)
    if not (named := state.model_checkpoint_path) or "\0" in named:
        raise CorruptError("the state file has no usable model_checkpoint_path", path=path)
    # A directory that was moved or copied still names its old place, so look beside the state file too.
    # The file alone never sends us to another kind of storage.
    nearby = _blocking.join(folder, re.split(r"[/\\]", named)[-1])
    stays = not _blocking.is_url(named) and not (_blocking.is_url(folder) and named.startswith(("/", "..")))
    if stays and (found := _of_prefix(_blocking.join(folder, named))):
        if _blocking.is_url(folder) or not (copy := _copy_in(folder, found[0])):
            return found
        if not filecmp.cmp(found[0], copy, shallow=False):  # A table holds the checksums of all the values.
            reason = f"it names {named}, and a different checkpoint of that name is beside it"
            raise Error(f"{reason}: give the prefix of the one to read, such as {nearby}", path=path)
    if found := _of_prefix(nearby):
        return found
    reason = f"it names the checkpoint {_blocking.display(named)!r}, which is not there{_nearby(folder)}"
    raise _not_found(reason, location)


def _copy_in(folder: str, table: str) -> str | None:
    copy = os.path.join(folder, os.path.basename(table))
    is_copy = os.path.isfile(copy) and os.path.isfile(table) and not os.path.samefile(table, copy)
    return copy if is_copy else None


def _is_state_file(location: str) -> bool:
    with _blocking.open_random(location) as file:
        if is_table(file):
            return False
        fields = _proto.CheckpointState.DESCRIPTOR.fields_by_name
        return _name(location) == "checkpoint" or first_field(file.read_at(0, 4096)) in fields


def _is_table(location: str) -> bool:
    with _blocking.open_random(location) as file:
        return is_table(file)


def _is_file(location: str) -> bool:
    return _blocking.exists(location) and not _blocking.is_dir(location)


def _name(location: str) -> str:
    return os.path.basename(split_query(location)[0])


def _without(suffix: re.Pattern[str], location: str) -> str:
    base, query = split_query(location)
    return beside(location, suffix.sub("", base) + query)


def _not_found(reason: str, location: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, reason, _blocking.display(location))


def _several(location: str, prefixes: list[str]) -> ValueError:
    names = _some_of(list(map(_name, prefixes)))
    return ValueError(
        f"{_blocking.display(location)} stands for {len(prefixes)} checkpoints; name one of {names}"
    )


def _some_of(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
