"""Finding the folder of one version of a data set, and reading its JSON files.

TFDS lays a data set out as `NAME/[CONFIG/]VERSION/`. The last of these folders holds `dataset_info.json`.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from streamrec._errors import CorruptError
from streamrec.storage._blocking import display, exists, is_dir, is_url, join, list_dir, read_bytes

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
MAX_METADATA_BYTES = 256 << 20

_CONFIG_FILE = ".config/metadata.json"
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


def find_folder(path: str, config: str | None = None, version: str | None = None) -> str:
    """The folder of one version. `path` is that folder, or the folder of its config or of its data set."""
    if config is None and version is None and exists(join(path, INFO_FILE)):
        return path
    if not is_dir(path):
        raise _not_found(f"there is no folder here that holds {INFO_FILE}", path)
    config = config or _default_config(path) or _only_config(path)
    if config is not None:
        if not is_dir(join(path, config)):
            raise _not_found(f"there is no config {config!r}; {_choices('configs', _configs(path))}", path)
        path = join(path, config)
    versions = _versions(path)
    matching = [name for name in versions if version is None or fnmatch.fnmatchcase(name, version)]
    if versions and not matching:
        raise _not_found(f"there is no version {version!r}; {_choices('versions', versions)}", path)
    if not matching:
        raise _not_found("this is not a TFDS folder that has versions, such as 1.0.0, in it", path)
    # An older version never stands in for one that is only half copied.
    folder = join(path, matching[-1])
    if not exists(join(folder, INFO_FILE)):
        raise _not_found(f"this version has no {INFO_FILE}", folder)
    return folder


def is_tfds_folder(path: str) -> bool:
    """Whether `path` is plainly the folder of a data set, a config or a version, and no other folder.

    To spare all other URLs the requests, a URL must end in a version.
    """
    if is_url(path):
        name = display(path).rstrip("/").rpartition("/")[2]
        return bool(_VERSION.fullmatch(name)) and _is_tfds_info(path)
    if not is_dir(path):
        return False
    if _is_tfds_info(path) or exists(join(path, _CONFIG_FILE)):
        return True
    names = [name for name in list_dir(path) if not name.startswith(".")]
    return all(map(_VERSION.fullmatch, names)) and any(_is_tfds_info(join(path, name)) for name in names)


def _is_tfds_info(folder: str) -> bool:
    """Other programs, such as Hugging Face's datasets, write a file of the same name."""
    if not exists(location := join(folder, INFO_FILE)):
        return False
    try:
        splits = read_json(location).get("splits")
    except CorruptError:
        return exists(join(folder, FEATURES_FILE))  # Reading it will say what is wrong with it.
    return isinstance(splits, list) and any(
        isinstance(split, dict) and "shardLengths" in camel_cased(split) for split in splits
    )


def read_json(location: str) -> dict[str, Any]:
    """The object in a JSON file."""
    data = read_bytes(location, MAX_METADATA_BYTES)
    with understanding(location):
        return {**json.loads(data)}


def camel_cased(message: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a protobuf in JSON, where `shardLengths` may also be spelled `shard_lengths`."""
    return {re.sub(r"_(\w)", lambda match: match[1].upper(), key): value for key, value in message.items()}


@contextlib.contextmanager
def understanding(location: str) -> Iterator[None]:
    """Blame the file for content that is not what the block expects of it."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CorruptError(f"this is not TFDS metadata: {problem}", path=display(location)) from None


def inside(name: str) -> str:
    """A name from the metadata, which may only lead to a file under the metadata's own folder."""
    if "\0" in name or {"", ".."} & set(name.split("/")):
        raise ValueError(f"the name {name!r} leads out of the folder")
    return name


def _default_config(path: str) -> str | None:
    location = join(path, _CONFIG_FILE)
    if not exists(location):
        return None
    name = read_json(location).get("default_config_name")
    with understanding(location):
        return inside(name) if name else None


def _only_config(path: str) -> str | None:
    """None where the versions lie directly in `path`."""
    if any(exists(join(path, name, INFO_FILE)) for name in reversed(_versions(path))):
        return None
    configs = _configs(path)
    if len(configs) > 1:
        reason = f"there is no default config, so name one in the path; {_choices('configs', configs)}"
        raise ValueError(f"{display(path)}: {reason}")
    return configs[0] if configs else None


def _configs(path: str) -> list[str]:
    return [name for name in list_dir(path) if is_dir(join(path, name)) and _versions(join(path, name))]


def _versions(path: str) -> list[str]:
    """The oldest comes first."""
    names = filter(_VERSION.fullmatch, list_dir(path))
    return sorted(names, key=lambda name: [int(number) for number in name.split(".")])


def _choices(kind: str, names: list[str]) -> str:
    return f"the {kind} are {', '.join(names)}" if names else f"it has no {kind}"


def _not_found(reason: str, path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, reason, display(path))
