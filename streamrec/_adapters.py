"""Argument checks shared by the PyTorch and Ray adapters, which read in other processes and later."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from streamrec._checks import refuse_unknown
from streamrec._options import Options, names_in
from streamrec.storage._apart import apart
from streamrec.storage._blocking import is_url
from streamrec.storage._entry import Entry
from streamrec.storage._urls import beside

_FILTERS = ("include", "exclude", "allow_missing_shards")


def checked_options(options: dict[str, Any], refused: Mapping[str, str]) -> dict[str, Any]:
    """Check keywords for `read_batches` now. `refused` gives the reason for each that cannot be used."""
    for name in options.keys() & refused.keys():
        raise TypeError(f"{name}= cannot be used here: {refused[name]}")
    refuse_unknown(options, (name for name in names_in("read", "batch") if name not in refused))
    checked = Options(**options)
    return {name: None if value is None else getattr(checked, name) for name, value in options.items()}


def reopenable(source: Any) -> Any:
    """Give back a source that every process can open for itself, any number of times."""
    if isinstance(source, list | tuple):
        return [reopenable(part) for part in source]
    if not isinstance(source, str | bytes | os.PathLike) or source == "-":
        found = "stdin" if isinstance(source, str) else f"a {type(source).__name__}"
        raise TypeError(f"the source must be a path, glob, directory or URL, or a list of them; not {found}")
    Options().make_source(source)
    return source


def list_files(source: Any, options: dict[str, Any]) -> list[Entry]:
    """List now, with locations that hold in any working directory. Takes the filters out of `options`."""
    filters = {name: options.pop(name) for name in _FILTERS if name in options}
    files = Options.among(options | filters).make_source(reopenable(source))
    entries = []
    for entry in apart(source, files.list_blocking):
        if entry.location is None:
            raise TypeError(f"the source must be files or URLs, and {entry.path} is neither")
        location = (
            entry.location
            if is_url(entry.location)
            else beside(entry.location, os.path.join(os.getcwd(), entry.location))
        )
        entries.append(entry._replace(location=location))
    return entries
