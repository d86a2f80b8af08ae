"""Checks the arguments of an adapter at once, though it reads later and in other processes."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streamrec._checks import refuse_unknown
from streamrec._options import Options, names_in
from streamrec.decode._choose import DecoderLike
from streamrec.pipeline._batches import read_batches
from streamrec.pipeline._dataset import Dataset, dataset
from streamrec.plan._parts import Part
from streamrec.stages._records import Records
from streamrec.stages._rows import Stage
from streamrec.storage._entry import Entry
from streamrec.storage._urls import Url
from streamrec.tfds._array_record import stored_file, with_stored_file

_LISTING_OPTIONS = ("include", "exclude", "allow_missing_shards", "storage_options")


def checked_options(options: dict[str, Any], refused: Mapping[str, str]) -> dict[str, Any]:
    """Check keywords for `read_batches` now. `refused` gives the reason for each that cannot be used."""
    for name in options.keys() & refused.keys():
        raise TypeError(f"{name}= cannot be used here: {refused[name]}")
    refuse_unknown(options, (name for name in names_in("read", "batch", "repeat") if name not in refused))
    checked = Options(**options)
    return {name: None if value is None else getattr(checked, name) for name, value in options.items()}


def reopenable(source: Any) -> Any:
    """Give back a source that every process can open for itself, any number of times."""
    if isinstance(source, list | tuple):
        return [reopenable(part) for part in source]
    if isinstance(source, Dataset):
        raise TypeError("a list of sources cannot hold datasets: combine them with sr.mix")
    if not isinstance(source, str | os.PathLike) or source == "-":
        found = "stdin" if isinstance(source, str) else f"a {type(source).__name__}"
        raise TypeError(
            f"the source must be a dataset, a path, glob, directory or URL, or a list of paths; not {found}"
        )
    Options().make_source(source)
    return source


def as_dataset(source: Any, features: DecoderLike, options: dict[str, Any]) -> Dataset:
    """The dataset that an adapter's arguments describe. It takes the options for listing out of `options`."""
    listing = {name: options.pop(name) for name in _LISTING_OPTIONS if name in options}
    if isinstance(source, Dataset):
        # Making a stream does no I/O, and refuses what cannot go with a dataset.
        unfit = {name: options[name] for name in ("follow", "offset") if name in options}
        read_batches(source, features, **listing, **unfit)
        data = source
    else:
        data = dataset(reopenable(source), features, **listing)
    for entry in data._entries:
        if stored_file(entry).location is None:
            raise TypeError(f"the source must be files or URLs, and {entry.path} is neither")
    if options.get("cache_dir") is None:
        return data
    # What the adapter itself reads, to slice the files or to sample them, goes through the cache too.
    cached = Options.among(options).make_source([]).cached
    return with_parts(data, lambda parts: [part._replace(entry=cached(part.entry)) for part in parts])


def with_parts(data: Dataset, change: Callable[[Sequence[Part]], Sequence[Part]]) -> Dataset:
    """The same stages over other parts of files."""

    def changed(stage: Stage) -> Stage:
        if isinstance(stage, Records):
            return dataclasses.replace(stage, parts=tuple(change(stage.parts)))
        inputs = tuple(map(changed, stage.inputs))
        field = {"sources": inputs} if hasattr(stage, "sources") else {"source": inputs[0]}
        return dataclasses.replace(stage, **field)  # type: ignore[type-var]

    return Dataset(changed(data._stage), type(data._counts)())


def portable(data: Dataset) -> Dataset:
    """A copy that keeps its `storage_options` in any pickle, for a library that sends it to its workers."""
    return with_parts(data, lambda parts: [part._replace(entry=_portable(part.entry)) for part in parts])


def _portable(entry: Entry) -> Entry:
    stored = stored_file(entry)
    if not isinstance(url := stored.location, Url):
        return entry
    return with_stored_file(entry, stored._replace(location=Url(url, url.options.portable(), url.cache)))
