"""`load` and `info`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from streamrec.decode._specs import Spec
from streamrec.pipeline._dataset import Dataset, dataset
from streamrec.storage._urls import checked_location, display, is_url
from streamrec.tfds._folder import find_folder
from streamrec.tfds._metadata import Metadata
from streamrec.tfds._specs import Features, chosen
from streamrec.tfds._splits import choose, records_in


@dataclass(frozen=True)
class Info:
    """What a TFDS folder says about itself.

    `splits` has the number of records in each split, `features` the spec of each column, and `labels` the
    names of the classes, for each feature that has them. `path` is the folder of the version.
    """

    name: str
    config: str | None
    version: str
    path: str
    file_format: str
    splits: dict[str, int]
    features: dict[str, Spec]
    labels: dict[str, list[str]] = field(repr=False)
    description: str = field(repr=False)


def load(
    path: str | os.PathLike[str],
    split: str,
    features: Features = None,
    *,
    config: str | None = None,
    version: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The records of a split, such as "train" or "train[:10%]+test", in file order. Blocking.

    `path` is the folder or URL of a data set, of one of its configs or of one version. Unless they are named,
    it takes the default config and the newest version. `version` may have wildcards, as in "1.*.*".

    Columns are named by their path, joined with "/", and each enclosing sequence adds one level of `Ragged`.
    `features` is a list of the names or prefixes to keep, or a mapping that replaces some specs and keeps the
    others. Such a mapping may also stand in the list. An `Image` in it describes each image of a sequence.
    """
    metadata = _metadata(path, config, version, storage_options)
    parts = choose(split, metadata.splits)
    shards = [part.shard for part in parts]
    entries = metadata.entries(shards)
    specs = chosen(metadata.specs(shards), metadata.leaves, features)
    pieces = [dataset([entry]).slice(p.start, p.stop) for entry, p in zip(entries, parts, strict=True)]
    return Dataset._concat(pieces)._with_decoder(specs)


def info(
    path: str | os.PathLike[str],
    *,
    config: str | None = None,
    version: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Info:
    """The splits, specs and label names of the data set that `load` would read. Blocking.

    It reads no shard, unless a custom connector leaves no other way to know the features.
    """
    metadata = _metadata(path, config, version, storage_options)
    return Info(
        name=metadata.name,
        config=metadata.fields.get("configName") or None,
        version=metadata.fields.get("version", ""),
        path=display(metadata.folder),
        file_format=metadata.file_format,
        splits={name: records_in(shards) for name, shards in metadata.splits.items()},
        features=metadata.specs(itertools.chain(*metadata.splits.values())),
        labels=metadata.labels(),
        description=metadata.fields.get("description", ""),
    )


def stated_count(path: str, split: str) -> int | None:
    """The metadata's number of records, or None unless the sizes of the shards bear it out. Blocking."""
    metadata = _metadata(path, None, None, None)
    parts = choose(split, metadata.splits)
    used = {part.shard for part in parts}
    names = [name for name, shards in metadata.splits.items() if not used.isdisjoint(shards)]
    return sum(part.stop - part.start for part in parts) if all(map(metadata.looks_whole, names)) else None


def _metadata(
    path: str | os.PathLike[str], config: str | None, version: str | None, options: Mapping[str, Any] | None
) -> Metadata:
    for name, value in ("config", config), ("version", version):
        if not isinstance(value, str | None):
            raise TypeError(f"{name} must be a string, not {value!r}")
    folder = find_folder(checked_location(path, options), config, version)
    return Metadata(folder if is_url(folder) else os.path.join(os.getcwd(), folder))
