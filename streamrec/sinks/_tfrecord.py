"""The TFRecord sink."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, Unpack, cast

from streamrec.commit._destination import Spool
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Column, Ragged
from streamrec.decode._decoder import Payloads
from streamrec.decode._encode import check_values, encode_examples
from streamrec.ingestion._sink import BatchRefused
from streamrec.records._codecs import normalize_compression
from streamrec.records._writer import RecordWriter
from streamrec.shards._names import SUFFIX_OF_CODEC
from streamrec.sinks._drafts import PartEncoder
from streamrec.sinks._forms import Form
from streamrec.sinks._parts import PartOptions, PartSink, is_checkpoint
from streamrec.sinks._schema import ColumnSet

_FORMATS = {codec: "tfrecord" + suffix for codec, suffix in SUFFIX_OF_CODEC.items()}


class TFRecord(PartSink):
    """Writes `part-*.tfrecord` files under `dest`, every record exactly once.

    Without a decoder it copies payloads verbatim. With one, it writes each row as a tf.Example.
    `compression` is None, "gzip", "zlib" or "zstd". The other options are those of `Safetensors`.
    """

    def __init__(
        self, dest: str | os.PathLike[str], *, compression: str | None = None, **options: Unpack[PartOptions]
    ) -> None:
        self._compression = "none" if compression is None else normalize_compression(compression)
        if self._compression not in _FORMATS:
            raise ValueError(f"compression must be None, 'gzip', 'zlib' or 'zstd', not {compression!r}")
        super().__init__(dest, _FORMATS[self._compression], **options)
        self._copies = False

    def _default_decoder(self) -> Payloads:
        return Payloads()

    def _admit(self, batch: Batch, columns: ColumnSet, schema: Mapping[str, Any]) -> Batch:
        self._copies = schema.get("decoder") == "payloads"
        for name, column in () if is_checkpoint(schema) else batch.items():
            try:
                check_values(column)
            except ValueError as error:
                advice = "A transform can convert it, and the other sinks keep the column as it is"
                raise BatchRefused(f"column {name!r}: {error}. {advice}", path=self.destination) from error
        return super()._admit(batch, columns, schema)

    def _check_columns(self, forms: Mapping[str, Form]) -> None:
        if self._copies and "payload" in forms:
            if forms != {"payload": Form("bytes")}:
                raise BatchRefused(
                    "a verbatim copy takes the bytes column 'payload' and nothing else;"
                    " give a decoder to write columns as tf.Examples",
                    path=self.destination,
                )
            return
        try:
            encode_examples(_flat_lists({name: form.blank(1) for name, form in forms.items()}))
        except (TypeError, ValueError) as error:
            raise BatchRefused(f"a tf.Example cannot hold this: {error}", path=self.destination) from error

    def _join(self, batches: Sequence[Batch], forms: Mapping[str, Form]) -> list[Batch]:
        if self._copies and "payload" in forms:
            return list(batches)
        return [Batch({"payload": encode_examples(_flat_lists(batch))}, batch.num_rows) for batch in batches]

    def _encoder(self, spool: Spool) -> PartEncoder:
        return _Encoder(RecordWriter(cast("IO[bytes]", spool), self._compression))


def _flat_lists(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Lists of lists become features that `Nested` reads, under the names that TensorFlow Datasets uses."""
    flat: dict[str, Column] = {}
    for name, column in columns.items():
        parts: dict[str, Column] = {}
        while isinstance(column, Ragged) and isinstance(lists := column.values, Ragged):
            parts[f"{name}/ragged_row_lengths_{len(parts)}"] = Ragged(lists.row_lengths(), column.row_splits)
            column = Ragged(lists.values, lists.row_splits[column.row_splits])
        parts[f"{name}/ragged_flat_values" if parts else name] = column
        if clash := parts.keys() & flat.keys():
            raise ValueError(f"two columns would be stored as the feature {min(clash)!r}")
        flat |= parts
    return flat


class _Encoder(PartEncoder):
    def __init__(self, writer: RecordWriter) -> None:
        self._writer = writer

    def add(self, chunk: Batch) -> None:
        self._writer.write_many(chunk["payload"])

    def finish(self) -> None:
        self._writer.close()

    def discard(self) -> None:
        self._writer.close()
