"""The Delta Lake sink."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from streamrec._errors import SinkError
from streamrec._options import Options
from streamrec.commit._commit_log import CommitLog
from streamrec.commit._commit_log_format import LogState
from streamrec.commit._commit_log_reader import load, writers
from streamrec.commit._delta_log import DELTA_FORMAT, import_deltalake
from streamrec.commit._destination import Spool
from streamrec.decode._batch import Batch
from streamrec.ingestion._sink import BatchRefused
from streamrec.sinks._drafts import PartEncoder
from streamrec.sinks._forms import Form
from streamrec.sinks._parquet import ParquetEncoder, ParquetParts, schema_of
from streamrec.sinks._partitions import Partition
from streamrec.sinks._parts import MAX_OPEN_PARTITIONS, PartOptions


class Delta(ParquetParts):
    """Appends to the Delta Lake table at `dest`, every record exactly once. Needs the `delta` extra.

    It creates the table, adds new columns to it, and merges its small files. The shards of a job may all
    write to one table, and so may other jobs if each has its own `writer` name. `compact=False` leaves
    merging to others. The other options are those of `Parquet`.
    """

    _takes_empty_partition = False

    def __init__(
        self,
        dest: str | os.PathLike[str],
        *,
        partition_by: str | Iterable[str] | None = None,
        max_open_partitions: int = MAX_OPEN_PARTITIONS,
        compression: str | None = "snappy",
        writer: str | None = None,
        compact: bool = True,
        **options: Unpack[PartOptions],
    ) -> None:
        if writer is not None and not (
            isinstance(writer, str) and re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", writer)
        ):
            raise ValueError(f"writer must be a short name in small letters, digits, _ and -, not {writer!r}")
        if not isinstance(compact, bool):
            raise TypeError(f"compact must be True or False, not {compact!r}")
        import_deltalake()
        super().__init__(dest, DELTA_FORMAT, partition_by, max_open_partitions, compression, options)
        if re.search("%[0-9A-Fa-f]{2}", self.destination):
            raise ValueError(f"deltalake cannot open a table whose path has a %-escape: {self.destination}")
        self._name = writer
        self._compacts = compact
        self._shard: tuple[int, int] | None = None
        self._has_origin = self._is_replay = False
        self._take_writer()

    def _begin_job(self, options: Options, schema: Mapping[str, Any] | None, *, has_origin: bool) -> Options:
        self._shard = options.shard if options.shard and options.shard[1] > 1 else None
        self._has_origin, self._is_replay = has_origin, False
        self._take_writer()
        return super()._begin_job(options, schema, has_origin=has_origin)

    def _begin_replay(self) -> None:
        self._is_replay = True

    def _take_writer(self) -> None:
        shard = "{}-of-{}".format(*self._shard) if self._shard else None
        name = ".".join(filter(None, (self._name, shard)))
        self._writer = name and f"writer-{name}"
        self._destination = self._destination.for_writer(self._writer)

    def _layout(self, log: CommitLog) -> dict[str, Any]:
        """Refuse a change in the number of shards that would write the same records again."""
        layout = super()._layout(log)
        others: dict[str, LogState] = {}
        for writer in ("", *writers(self._destination)):
            if _job_of(writer) != _job_of(self._writer) and _job_of(writer)[0] == (self._name or ""):
                state = load(self._destination.for_writer(writer), with_cursor=False).state
                others |= {writer: state} if state.entries else {}
        count, advice = _job_of(self._writer)[1], "start_from set to the logs of the old shards"
        replaced = {number for state in others.values() for number in state.layout.get("replaces", ())}
        if count in replaced and not self._is_replay:
            reason = f"its {count} shards were replaced. To go back, give a new writer name and {advice}"
            raise SinkError(reason, path=self.destination)
        if log.state.entries:
            return {**log.state.layout, **layout}
        if others and not self._has_origin:
            logs = ", ".join(self._destination.for_writer(writer).log_folder for writer in others)
            raise SinkError(
                f"it was written by another number of shards ({logs}), and a new start would repeat their"
                f" records. Go on with {advice}, or give a writer name if this job reads other records",
                path=self.destination,
            )
        return {**layout, "replaces": sorted({_job_of(writer)[1] for writer in others})}

    def _check_columns(self, forms: Mapping[str, Form]) -> None:
        names: dict[str, str] = {}
        for field in schema_of(forms):
            if names.setdefault(field.name.lower(), field.name) != field.name:
                reason = (
                    f"Delta cannot tell the columns {names[field.name.lower()]!r} and {field.name!r} apart"
                )
                raise BatchRefused(f"{reason}; rename one in a transform", path=self.destination)
            try:
                _delta_type(field.type)
            except TypeError as error:
                reason = f"column {field.name!r}: {error}; convert it in a transform"
                raise BatchRefused(reason, path=self.destination) from None

    def _encoder(self, spool: Spool) -> PartEncoder:
        return _Encoder(spool, self._compression)

    def _before_committing(self, log: CommitLog, forms: Mapping[str, Form]) -> None:
        assert log.table is not None
        log.table.fit(_delta_schema(schema_of(forms)), self._partitioning.names)

    def _after_publishing(self, log: CommitLog) -> None:
        if self._compacts and log.table is not None:
            log.table.compact()


def _job_of(writer: str) -> tuple[str, int]:
    """The writer name that the user gave, and the number of shards, from the folder of a writer's log."""
    match = re.fullmatch(r"([a-z][\w-]*)?\.?(?:[0-9]+-of-([0-9]+))?", writer.removeprefix("writer-"))
    return (match[1] or "", int(match[2] or 1)) if match else (writer, 1)


def _delta_schema(schema: Any) -> Any:
    import pyarrow as pa

    return pa.schema([(field.name, _delta_type(field.type)) for field in schema])


def _delta_type(kind: Any) -> Any:
    """The Arrow type that Delta has, and that holds every value of `kind`."""
    import pyarrow as pa

    if pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_delta_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct(_delta_schema(kind))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC")
    if pa.types.is_duration(kind):
        raise TypeError("Delta has no type for durations")
    wider = {
        pa.uint8(): pa.int16(),
        pa.uint16(): pa.int32(),
        pa.uint32(): pa.int64(),
        pa.uint64(): pa.decimal128(20, 0),
        pa.float16(): pa.float32(),
    }
    return wider.get(kind, kind)


class _Encoder(ParquetEncoder):
    """Also gathers the statistics by which readers skip files."""

    def __init__(self, spool: Spool, compression: str) -> None:
        super().__init__(spool, compression)
        self._stats: dict[str, Any] = {"numRecords": 0, "minValues": {}, "maxValues": {}, "nullCount": {}}

    def details(self, partition: Partition) -> Mapping[str, Any]:
        return {"partition": dict(partition), "stats": json.dumps(self._stats)}

    def _arrow_rows(self, chunk: Batch) -> Any:
        import pyarrow as pa

        rows, columns = chunk.to_arrow(), []
        schema = _delta_schema(rows.schema)
        for field, column in zip(schema, rows.columns, strict=True):
            try:
                columns.append(column.cast(field.type))
            except pa.ArrowInvalid as error:  # Delta's timestamps end at microseconds.
                raise SinkError(f"column {field.name!r}: {error}; round it in a transform") from None
        self._stats["numRecords"] += chunk.num_rows
        for field, column in list(zip(schema, columns, strict=True))[:32]:  # As many as Delta indexes.
            if pa.types.is_integer(field.type):
                self._count(field.name, column)
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _count(self, name: str, column: Any) -> None:
        import pyarrow.compute as pc

        stats, extremes = self._stats, pc.min_max(column).as_py()
        stats["nullCount"][name] = stats["nullCount"].get(name, 0) + column.null_count
        if extremes["min"] is not None:
            stats["minValues"][name] = min(extremes["min"], stats["minValues"].get(name, extremes["min"]))
            stats["maxValues"][name] = max(extremes["max"], stats["maxValues"].get(name, extremes["max"]))
