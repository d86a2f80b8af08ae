"""One pipeline of the config, turned into the arguments of `ingest`."""

from __future__ import annotations

import glob
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import streamrec as sr
from streamrec._checks import parse_size, without_none
from streamrec._options import TABLE, Kind, Options
from streamrec.daemon._table import Table, import_named
from streamrec.decode._choose import make_decoder
from streamrec.decode._schema import decoder_from_json
from streamrec.discovery._select import has_magic
from streamrec.discovery._source import Source
from streamrec.ingestion._sink import is_async
from streamrec.sinks._by_name import FORMATS, built_in_sink
from streamrec.storage._cloud import check_url
from streamrec.storage._settings import StorageOptions
from streamrec.storage._urls import checked_location, is_url

_BUILT_IN_KEYS = (
    "format", "to_compression", "part_size", "lock", "lease_timeout", "spool_dir", "partition_by",
    "max_open_partitions", "writer", "compact", "to_storage_options",
)  # fmt: skip


@dataclass(frozen=True)
class Job:
    name: str
    source: list[str]
    make_sink: Callable[[], Any]  # Each restart gets a new one.
    decoder: Any
    options: dict[str, Any]
    output: str | None  # The destination or state folder.
    is_paused: bool
    definition: object  # Equal after a reload if the pipeline need not restart.

    def make_source(self) -> Source:
        return Options.among(self.options).make_source(self.source)


def read_job(name: str, table: Table, folder: str) -> Job:
    """The job is of no use if this added to the table's problems."""
    locate = partial(_location, folder)
    options = _table_options(table)
    options |= without_none(
        start_from=_take_location(table, "start_from", folder, list),
        move_to=options.get("move_to") and locate(options["move_to"]),
        state=_take_location(table, "state", folder),
        cache_dir=options.get("cache_dir") and locate(table.values["cache_dir"]),
    )
    source = table.take("source", str, list, convert=partial(_source, folder))
    if "source" not in table:
        table.complain("source", "is missing")

    table.at_most_one("to", "sink")
    if "to" not in table and "sink" not in table:
        table.complain("", 'give to = "DEST", or sink = "module:name"')
    destination = _take_location(table, "to", folder)
    built_in, own = _built_in_sink(table, destination, locate), _own_sink(table)
    needs = dict.fromkeys(_BUILT_IN_KEYS, "to") | {"state": "sink", "sink_options": "sink"}
    needs |= {"state_storage_options": "state", "start_from_storage_options": "start_from"}
    needs |= {"message": "proto", "fields": "proto"}
    for key, needed in needs.items():
        if key in table and needed not in table:
            table.complain(key, f"goes only with the key {needed}")

    with table.checking(""):
        Options.among(options)
    decoder = _decoder(table, folder)
    is_paused = bool(table.take("paused", bool))
    table.finish()
    has_folder = "to" in table or "state" in table
    if (
        options.setdefault("on_error", "dead_letter" if has_folder else "skip_file") == "dead_letter"
        and not has_folder
    ):
        table.complain("on_error", "dead letters need a folder: give state")
    return Job(
        name,
        source,
        built_in if destination else own,
        decoder,
        options,
        output=destination or options.get("state"),
        is_paused=is_paused,
        definition=(table.values, make_decoder(decoder)._describe()),  # A schema file may have changed.
    )


def _table_options(table: Table) -> dict[str, Any]:
    """The keys that are options of `ingest`. One with a wrong value is left out, and noted as a problem."""

    def checked(name: str, value: Any) -> Any:
        kind = TABLE[name].kind
        return kind.check(name, kind.parse(value) if kind.parse and isinstance(value, str) else value)

    def types(kind: Kind) -> tuple[type, ...]:
        return (*kind.types, str) if kind.parse and str not in kind.types else kind.types

    return without_none(
        **{
            name: table.take(name, *types(row.kind), convert=partial(checked, name))
            for name, row in TABLE.items()
            if row.is_config_key
        },
        transform=table.take("transform", str, convert=lambda text: checked("transform", import_named(text))),
    )


def _size(value: int | str) -> int:
    return value if isinstance(value, int) else parse_size(value)


def _location(folder: str, text: str) -> str:
    text = checked_location(text)
    if not is_url(text):
        return os.path.join(folder, os.path.expanduser(text))
    check_url(text)
    return text


def _take_location(table: Table, key: str, folder: str, *other_types: type) -> Any:
    """The location under `key`. A URL carries the options under `KEY_storage_options`."""
    options = table.take(f"{key}_storage_options", dict, convert=StorageOptions.of)

    def locate(value: Any) -> Any:
        if isinstance(value, str):
            return checked_location(_location(folder, value), options)
        if not value or not all(isinstance(item, str) for item in value):
            raise ValueError("must be a folder or URL, or a list of them")
        return list(map(locate, value))

    return table.take(key, str, *other_types, convert=locate)


def _source(folder: str, value: str | list[Any]) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not items or not all(isinstance(item, str) and item != "-" for item in items):
        raise ValueError("must be a path, folder, glob or URL, or a list of them")
    return [_location(glob.escape(folder) if has_magic(item) else folder, item) for item in items]


def _built_in_sink(table: Table, destination: str | None, locate: Callable[[str], str]) -> Callable[[], Any]:
    make = partial(
        built_in_sink,
        table.choose("format", *FORMATS),
        destination,
        table.take("to_compression", str),
        part_size=table.take("part_size", int, str, convert=_size),
        partition_by=table.take("partition_by", str, list),
        max_open_partitions=table.take("max_open_partitions", int),
        writer=table.take("writer", str),
        compact=table.take("compact", bool),
        lock=table.take("lock", str),
        lease_timeout=table.take("lease_timeout", float),
        spool_dir=table.take("spool_dir", str, convert=locate),
    )
    if destination:
        with table.checking(""):
            make()
    return make


def _own_sink(table: Table) -> Callable[[], Any]:
    named = table.take("sink", str, convert=import_named)
    options = table.take("sink_options", dict) or {}
    is_ready = isinstance(named, sr.Sink) or (
        callable(named) and any(map(is_async, (named, type(named).__call__)))
    )
    if named is None:
        return lambda: None
    if is_ready and options:
        table.complain("sink_options", "needs a sink that is a class, or a function that makes one")
    elif not is_ready and not callable(named):
        table.complain("sink", "must name a Sink, its class, a function that makes one, or an async function")
    elif inspect.isabstract(named):
        table.complain("sink", "the class has no write method")
    elif not is_ready:
        with table.checking("sink_options"):
            inspect.signature(named).bind(**options)
    kind = named if isinstance(named, type) else type(named)
    forgets = kind.open is sr.Sink.open if issubclass(kind, sr.Sink) else is_ready
    if forgets and "state" not in table:
        table.complain(
            "state", "is missing: this sink stores no cursor, so each start would repeat everything"
        )
    return lambda: named if is_ready else named(**options)


def _decoder(table: Table, folder: str) -> Any:
    def named(text: str) -> Any:
        found = import_named(text)
        decoder = found() if isinstance(found, type) else found
        make_decoder(decoder)
        return decoder

    def protobuf(path: str) -> Any:
        return sr.Protobuf.from_descriptor_set(_location(folder, path), message or "", fields)

    table.at_most_one("schema", "features", "decoder", "proto")
    message, fields = table.take("message", str), table.take("fields", list)
    choices = (
        table.take("schema", str, convert=lambda path: sr.load_schema(_location(folder, path))),
        table.take("features", dict, convert=lambda specs: decoder_from_json({"features": specs})),
        table.take("decoder", str, convert=named),
        table.take("proto", str, convert=protobuf),
    )
    return next((choice for choice in choices if choice is not None), None)
