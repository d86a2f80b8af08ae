"""The Parquet sink, and the union schema that it publishes."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from streamrec._checks import integer
from streamrec._errors import SinkError
from streamrec._extras import needs_extra
from streamrec.commit._commit_log_reader import load
from streamrec.commit._destination import LOG_FOLDER, Spool, open_destination
from streamrec.decode._batch import Batch
from streamrec.sinks._drafts import PartEncoder
from streamrec.sinks._forms import Form
from streamrec.sinks._partitions import Partitioning
from streamrec.sinks._parts import MAX_OPEN_PARTITIONS, PartOptions, PartSink
from streamrec.sinks._schema import stored_forms

# Its name has no ".parquet", so that a reader who globs the whole tree does not take it for data.
SCHEMA_FILE = f"{LOG_FOLDER}/_common_metadata"
_COMPRESSIONS = ("none", "snappy", "lz4", "zstd", "gzip", "brotli")


def _parquet() -> Any:
    with needs_extra("arrow", "Parquet"):
        import pyarrow.parquet
    return pyarrow.parquet


class ParquetParts(PartSink):
    """The base of the sinks whose parts are Parquet files, in partitions or not."""

    _takes_empty_partition = True

    def __init__(
        self,
        dest: str | os.PathLike[str],
        format: str,
        partition_by: str | Iterable[str] | None,
        max_open_partitions: int,
        compression: str | None,
        options: PartOptions,
    ) -> None:
        self._compression = str(compression).lower()
        if self._compression not in _COMPRESSIONS:
            raise ValueError(f"compression must be one of {', '.join(_COMPRESSIONS)}, not {compression!r}")
        super().__init__(dest, format, **options)
        self._partitioning = Partitioning(
            partition_by, self.destination, takes_empty=self._takes_empty_partition
        )
        self._max_open_partitions = integer("max_open_partitions", max_open_partitions, 1)
        _parquet()


class Parquet(ParquetParts):
    """Writes `part-*.parquet` files under `dest`, every record exactly once. Needs the `arrow` extra.

    Read the folder with `arrow_schema(dest)`, to see the columns that came late. The options that are not
    listed here are those of `Safetensors`.

    Args:
        partition_by: Columns, or keys of `key=value` folders in the source's paths, to make Hive folders of.
        max_open_partitions: The most parts that are written at a time. One more ends the least recently used.
        compression: "snappy", "zstd", "lz4", "gzip", "brotli" or None.
        delta_encoding: Store integers as bit-packed deltas, which is quicker, but some readers misread.
    """

    def __init__(
        self,
        dest: str | os.PathLike[str],
        *,
        partition_by: str | Iterable[str] | None = None,
        max_open_partitions: int = MAX_OPEN_PARTITIONS,
        compression: str | None = "snappy",
        delta_encoding: bool = False,
        **options: Unpack[PartOptions],
    ) -> None:
        if not isinstance(delta_encoding, bool):
            raise TypeError(f"delta_encoding must be True or False, not {delta_encoding!r}")
        self._delta_encoding = delta_encoding
        super().__init__(dest, "parquet", partition_by, max_open_partitions, compression, options)

    def _encoder(self, spool: Spool) -> PartEncoder:
        return ParquetEncoder(spool, self._compression, self._delta_encoding)

    def _before_publishing(self, forms: Mapping[str, Form]) -> None:
        if not forms:
            return
        content = _empty_file(schema_of(forms))
        with contextlib.suppress(FileNotFoundError):
            if self._destination.read(SCHEMA_FILE) == content.getvalue():
                return
        self._destination.delete(SCHEMA_FILE)
        self._destination.create(SCHEMA_FILE, content.getvalue())


def arrow_schema(dest: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """The `pyarrow.Schema` with every column of every part in `dest`. It blocks.

    pyarrow takes a folder's columns from its first file, so give it this one:
    `pyarrow.parquet.read_table(dest, schema=arrow_schema(dest))`.
    """
    destination = open_destination(dest, storage_options)
    state = load(destination, with_cursor=False).state
    if not state.entries:
        raise SinkError("it has no commit yet", path=destination.path)
    return schema_of(stored_forms(state, destination.path))


def schema_of(forms: Mapping[str, Form]) -> Any:
    return Batch({name: form.blank(0) for name, form in forms.items()}, 0).to_arrow().schema


def _empty_file(schema: Any) -> io.BytesIO:
    file = io.BytesIO()
    _parquet().write_metadata(schema, file)
    return file


def _delta_encodings(schema: Any) -> dict[str, Any]:
    """Bit-packed deltas for integers, which take half the time of a dictionary for about the same size."""
    leaves = _parquet().read_metadata(_empty_file(schema)).schema
    others = {leaf.path for leaf in leaves if leaf.physical_type not in ("INT32", "INT64")}
    integers = {leaf.path: "DELTA_BINARY_PACKED" for leaf in leaves if leaf.path not in others}
    return {"use_dictionary": sorted(others), "column_encoding": integers}


class ParquetEncoder(PartEncoder):
    def __init__(self, spool: Spool, compression: str, delta_encoding: bool = False) -> None:
        self._spool = spool
        self._compression = compression
        self._delta_encoding = delta_encoding
        self._writer: Any = None

    def accepts(self, chunk: Batch) -> bool:
        return bool(self._writer.schema.names == list(chunk))

    def add(self, chunk: Batch) -> None:
        rows = self._arrow_rows(chunk)
        if self._writer is None:
            encodings = _delta_encodings(rows.schema) if self._delta_encoding else {}
            self._writer = _parquet().ParquetWriter(
                self._spool, rows.schema, compression=self._compression, **encodings
            )
        self._writer.write_batch(rows, row_group_size=chunk.num_rows or None)

    def finish(self) -> None:
        self._writer.close()

    def discard(self) -> None:
        if self._writer is not None:
            try:
                self._writer.close()
            finally:
                self._writer.is_open = False  # Or it tries again when it is collected.

    def _arrow_rows(self, chunk: Batch) -> Any:
        return chunk.to_arrow()
