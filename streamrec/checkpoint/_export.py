"""A checkpoint as safetensors files. The index gives the whole header, so tensors stream straight through."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamrec._checks import boolean, integer, plain_function
from streamrec._errors import DecodeError
from streamrec._options import Options, takes_options
from streamrec._stats import Stats
from streamrec.checkpoint._catalog import Catalog, Patterns, StoredTensor
from streamrec.checkpoint._locate import checkpoint_location, open_checkpoint
from streamrec.checkpoint._stream import LoadingStream, tensor_options
from streamrec.checkpoint._variables import read_variables
from streamrec.commit._destination import Destination, open_destination
from streamrec.decode._tensor_proto import Array, from_stored
from streamrec.storage import _blocking
from streamrec.storage._replace import draft_beside, replace_files
from streamrec.storage._urls import Location, checked_location

MAX_SHARD_SIZE = 5_000_000_000
_MAX_SHARD_TENSORS = 50_000  # Keeps the header under the 100 MB that the safetensors library opens.
_SUFFIX = ".safetensors"
_KIND_CODES = {"f": "F", "i": "I", "u": "U"}
_NAMED_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}


@dataclass(frozen=True)
class ExportReport:
    """What `export_safetensors` did."""

    files: list[str]
    """The files written. If there are several, the index is last."""
    tensors: dict[str, str]
    """Each exported tensor's name in the checkpoint, and its name in the files."""
    skipped: dict[str, str]
    """The tensors that safetensors cannot hold, and why."""
    nbytes: int


@takes_options
def export_safetensors(
    path: Location,
    dest: Location,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    variable_names: bool = False,
    optimizer_state: bool = True,
    rename: Callable[[str], str] | None = None,
    max_shard_size: int = MAX_SHARD_SIZE,
    memory_limit: int = 256 << 20,
    workers: int | None = None,
    io_timeout: float | None = 60.0,
    stats: Stats | None = None,
    storage_options: Mapping[str, Any] | None = None,
    dest_storage_options: Mapping[str, Any] | None = None,
) -> ExportReport:
    """Write a checkpoint's tensors to `dest`, a file or URL. It blocks; other options are `read_tensors`'.

    Past `max_shard_size` bytes, `model.safetensors` becomes `model-00001-of-0000N.safetensors`, ... and
    `model.safetensors.index.json`. No file gets its name until every tensor has been verified and written.

    Args:
        include: Only tensors that match one of these, as in `read_tensors`.
        exclude: Leave out tensors that match one of these.
        variable_names: Name each tensor as `TensorInfo.variable_name` does. Patterns still match `name`.
        optimizer_state: False leaves out the optimizers' own variables, and keeps every weight.
        rename: A function from a tensor's name, or its variable's name, to its name in the files.
        storage_options: The endpoint, region and credentials for `path`, when it is a URL.
        dest_storage_options: Those for `dest`. The ones for `path` are never used for it.
    """
    checked = tensor_options(memory_limit, workers, io_timeout, stats)
    max_shard_size = integer("max_shard_size", max_shard_size, 1)
    if rename is not None:
        plain_function("rename", rename)
    variable_names = boolean("variable_names", variable_names)
    optimizer_state = boolean("optimizer_state", optimizer_state)
    path = checkpoint_location(path, storage_options)
    dest = os.fsdecode(dest) and checked_location(dest, dest_storage_options)
    catalog = open_checkpoint(path)
    chosen = catalog.select(include, exclude)
    variables = read_variables(catalog) if variable_names or not optimizer_state else {}
    if not optimizer_state:
        chosen = [each for each in chosen if not variables[each.name].is_optimizer_state]
    if catalog.tensors and not chosen:
        raise ValueError("the patterns leave no tensor to export")
    tensors = [tensor for tensor in chosen if _code(tensor)]
    skipped = {each.name: f"safetensors has no {each.kind.name} type" for each in chosen if not _code(each)}
    known_as = {each.name: variables[each.name].name if variable_names else each.name for each in tensors}
    names = _new_names(known_as, rename)
    shards = _split(tensors, max_shard_size)
    folder, files = _targets(dest, len(shards))
    nbytes = sum(tensor.array_size for tensor in tensors)
    with _staged(folder, files) as drafts, _Arrays(path, checked, catalog, shards) as arrays:
        for shard, draft in zip(shards, drafts, strict=False):
            with folder.spool(draft, None) as spool:
                spool.write(_header(shard, names))
                for _ in shard:
                    spool.write(next(arrays).data)
                spool.finish()
        if len(shards) > 1:
            homes = {
                names[each.name]: file for shard, file in zip(shards, files, strict=False) for each in shard
            }
            index = {"metadata": {"total_size": nbytes}, "weight_map": homes}
            folder.create(drafts[-1], json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")
    return ExportReport([folder.path_of(file) for file in files], names, skipped, nbytes)


class _Arrays(LoadingStream[Array]):
    """The bytes of the tensors, in the order of the output."""

    def __init__(
        self, path: Location, options: Options, catalog: Catalog, shards: list[list[StoredTensor]]
    ) -> None:
        super().__init__(path, options)
        self._catalog = catalog
        self._tensors = list(itertools.chain(*shards))

    def _open(self) -> Catalog:
        return self._catalog

    def _choose(self, catalog: Catalog) -> list[StoredTensor]:
        return self._tensors

    def _make(self, number: int, tensor: StoredTensor, array: Array) -> Array:
        data = array.reshape(-1).view(np.uint8)
        from_stored(data, tensor.kind)  # On a big-endian machine, this swaps back to little-endian.
        return data


def _code(tensor: StoredTensor) -> str | None:
    dtype = tensor.kind.dtype
    if dtype.name in _NAMED_CODES:
        return _NAMED_CODES[dtype.name]
    is_plain = dtype.kind in _KIND_CODES and dtype.type.__module__ == "numpy"
    return f"{_KIND_CODES[dtype.kind]}{8 * dtype.itemsize}" if is_plain else None


def _new_names(known_as: dict[str, str], rename: Callable[[str], str] | None) -> dict[str, str]:
    owners = {"__metadata__": "the file's metadata"}
    names = {}
    for key, known in known_as.items():
        name = names[key] = rename(known) if rename else known
        if not isinstance(name, str) or not name:
            raise ValueError(f"tensor {key!r} would be renamed to {name!r}")
        if name in owners:
            raise ValueError(f"tensor {key!r} and {owners[name]} would both be named {name!r}")
        if name.encode(errors="replace").decode() != name:
            raise DecodeError(f"tensor {key!r}: its name is not UTF-8; rename or exclude it")
        owners[name] = f"tensor {key!r}"
    return names


def _split(tensors: list[StoredTensor], max_size: int) -> list[list[StoredTensor]]:
    """Fill shards in file order. Within one, wider types go first, which leaves every tensor aligned."""
    shards: list[list[StoredTensor]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and (size + tensor.array_size > max_size or len(shards[-1]) == _MAX_SHARD_TENSORS):
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.array_size
    return [sorted(shard, key=lambda tensor: -tensor.kind.dtype.itemsize) for shard in shards]


def _header(shard: list[StoredTensor], names: dict[str, str]) -> bytes:
    spans = itertools.pairwise(itertools.accumulate((tensor.array_size for tensor in shard), initial=0))
    entries = {
        names[tensor.name]: {"dtype": _code(tensor), "shape": tensor.shape, "data_offsets": span}
        for tensor, span in zip(shard, spans, strict=True)
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    padded = text.ljust(-(-len(text) // 8) * 8)
    return len(padded).to_bytes(8, "little") + padded


def _targets(dest: str, count: int) -> tuple[Destination, list[str]]:
    """The folder and the names to write, if that harms nothing that is there."""
    if dest in ("", "-"):
        raise ValueError(f"the destination has to be a file, a directory or a URL, not {dest!r}")
    if dest.endswith("/") or _blocking.is_dir(dest):
        dest = _blocking.join(dest, f"model{_SUFFIX}")
    parent, name = _blocking.parent(dest) or ".", os.path.basename(dest)
    if not _blocking.is_url(parent):
        os.makedirs(parent, exist_ok=True)
    folder, stem = open_destination(parent), name.removesuffix(_SUFFIX)
    shards = [f"{stem}-{number:05d}-of-{count:05d}{_SUFFIX}" for number in range(1, count + 1)]
    files = [name] if count == 1 else [*shards, f"{name}.index.json"]
    related = re.compile(rf"{re.escape(name)}(\.index\.json)?|{re.escape(stem)}-\d{{5}}-of-\d{{5}}\{_SUFFIX}")
    for found in filter(related.fullmatch, folder.names()):
        if found == name and stem == name:
            raise FileExistsError(
                errno.EEXIST, f"only a {_SUFFIX} file is ever replaced", folder.path_of(found)
            )
        if found not in files:
            reason = "a loader could mix this file of an earlier export with the new one; remove it first"
            raise FileExistsError(errno.EEXIST, reason, folder.path_of(found))
    return folder, files


@contextlib.contextmanager
def _staged(folder: Destination, files: list[str]) -> Iterator[list[str]]:
    """Hidden names to write under. If the block ends well, they are moved to `files`."""
    drafts = [draft_beside(file) for file in files]
    try:
        yield drafts
        if _blocking.is_url(folder.path):
            replace_files(dict(zip(drafts, files, strict=True)), folder)
        else:
            replace_files(dict(zip(map(folder.path_of, drafts), map(folder.path_of, files), strict=True)))
    finally:
        with contextlib.suppress(OSError):
            for draft in drafts:
                folder.delete(draft)
