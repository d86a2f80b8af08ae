"""The built-in sinks as the command line and the daemon's config name them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from streamrec.ingestion._sink import Sink
from streamrec.sinks._delta import Delta
from streamrec.sinks._parquet import Parquet
from streamrec.sinks._safetensors import Safetensors
from streamrec.sinks._tfrecord import TFRecord

FORMATS: dict[str, Callable[..., Sink]] = {
    "safetensors": Safetensors,
    "parquet": Parquet,
    "tfrecord": TFRecord,
    "delta": Delta,
}
_ONLY_FOR = {
    "partition_by": ("parquet", "delta"),
    "max_open_partitions": ("parquet", "delta"),
    "writer": ("delta",),
    "compact": ("delta",),
}


def built_in_sink(part_format: str, dest: str | None, to_compression: str | None, **settings: Any) -> Sink:
    """A setting of None keeps its default."""
    options = {name: value for name, value in settings.items() if value is not None}
    for name, formats in _ONLY_FOR.items():
        if name in options and part_format not in formats:
            raise ValueError(f"{name} goes with the format {' or '.join(formats)}, not {part_format}")
    if to_compression is not None:
        if part_format == "safetensors":
            raise ValueError("safetensors parts are never compressed: give no codec, or another format")
        options["compression"] = None if to_compression == "none" else to_compression
    return FORMATS[part_format](dest, **options)
