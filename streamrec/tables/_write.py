"""write_examples: a table as shards of tf.Examples."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Mapping
from typing import Any

from streamrec._checks import boolean, integer
from streamrec._extras import needs_extra
from streamrec.decode._convert import as_mapping, is_table
from streamrec.shards._names import Cuts, Target
from streamrec.shards._staging import Staging, staging_for
from streamrec.shards._write import write_drafts
from streamrec.storage._replace import is_stream
from streamrec.storage._urls import checked_location, display, is_url, join
from streamrec.tables._examples import ExampleEncoder


def write_examples(
    data: Any,
    to: str | os.PathLike[str],
    *,
    compression: str | None = "auto",
    level: int | None = None,
    records_per_file: int | None = None,
    file_size: int | None = None,
    feature_lists: Iterable[str] = (),
    remove_other_shards: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write each row of a table as a tf.Example, and return the paths of the files.

        write_examples(frame, "train@8.gz")  # train-00000-of-00008.gz, and seven more

    The rows keep their order, and values are stored as by `encode_examples`. The files get their names only
    once all of them are whole, and replace any files of those names. After an error nothing has changed.

    Args:
        data: An Arrow table, a pandas or Polars data frame, a mapping of names to columns, an Arrow stream
            such as a DuckDB query, or an iterable of tables.
        to: A path or a bucket's URL. `name@N` gives N shards with even numbers of rows.
        compression: None, "gzip", "zlib" or "zstd". By default the suffix of `to` decides.
        level: The codec's compression level.
        records_per_file: Cut the output into files of this many rows.
        file_size: Cut the output into files of at most this many bytes, before compression.
        feature_lists: Columns whose rows are lists of steps. With any, each row is a tf.SequenceExample.
        remove_other_shards: Remove an earlier set of this name that has another number of shards. By default
            such a set is a FileExistsError, since a pattern for the new shards would read it too.
        storage_options: The endpoint, region and credentials of a bucket.
    """
    remove_other_shards = boolean("remove_other_shards", remove_other_shards)
    cuts = Cuts(
        records_per_file=None
        if records_per_file is None
        else integer("records_per_file", records_per_file, 1),
        file_size=None if file_size is None else integer("file_size", file_size, 1),
    )
    target = Target.parse(checked_location(to, storage_options), cuts)
    staging = staging_for(target, target.codec if compression == "auto" else compression, level)
    tables, total = _tables(data)
    if target.cuts.shards or not target.is_numbered:
        _check(staging, target.cuts.shards or 1, remove_other_shards)
    with staging:
        drafts = list(write_drafts(ExampleEncoder(feature_lists).encode(tables), staging, total))
        others = _check(staging, len(drafts), remove_other_shards)
        staging.publish(drafts)
        for name in others:
            staging.remove(name)
    return target.locations(len(drafts))


def _tables(data: Any) -> tuple[Iterable[Any], int | None]:
    """The tables that `data` consists of, and their number of rows if that is known before they are read."""
    if is_table(data):
        first = next(iter(as_mapping(data).values()), ())
        return [data], len(first) if hasattr(first, "__len__") else None
    # Our own streams are read as they are, which needs no Arrow and lets a late feature through.
    if hasattr(data, "__arrow_c_stream__") and not type(data).__module__.startswith("streamrec"):
        with needs_extra("arrow", "Writing an Arrow stream"):
            import pyarrow as pa
        is_reader = isinstance(data, pa.RecordBatchReader)
        return (data if is_reader else pa.RecordBatchReader.from_stream(data)), None
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return data, None
    raise TypeError(
        "data must be a table, a data frame, a mapping of names to columns, an Arrow stream or an iterable"
        f" of tables, not {type(data).__name__}"
    )


def _check(staging: Staging, count: int, remove_other_shards: bool) -> list[str]:
    """Refuse what stands in the way of `count` files. Give the names of the shards to remove."""
    for path in () if is_url(staging.target.folder) else staging.target.locations(count):
        if is_stream(path):  # A folder too.
            raise FileExistsError(errno.EEXIST, "the output needs the name of a file, and this is none", path)
    others = staging.other_shards(count)
    if others and not remove_other_shards:
        reason = "a pattern for the new shards would read an earlier set too (remove_other_shards removes it)"
        raise FileExistsError(errno.EEXIST, reason, display(join(staging.target.folder, others[0])))
    return others
