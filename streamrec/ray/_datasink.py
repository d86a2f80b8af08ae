"""The Ray Data sink.

Every attempt of a write task stages a file under a name of its own, and returns that name. Ray keeps the
result of one attempt for each task. The driver publishes just those files, so a task that was retried, or
that is still running on a node that was given up, cannot repeat a row.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ray.data
from ray.data import Datasink
from ray.data.block import BlockAccessor

from streamrec._checks import boolean, without_none
from streamrec.records._codecs import normalize_compression
from streamrec.shards._names import MAX_SHARDS, SUFFIX_OF_CODEC, Target
from streamrec.shards._staging import staging_for
from streamrec.storage._settings import StorageOptions
from streamrec.storage._urls import checked_location, display, is_url, join
from streamrec.tables._examples import ExampleEncoder, Kinds, merge_kinds


class _Staged(NamedTuple):
    task: int
    draft: str
    rows: int
    kinds: Kinds


class TFRecordDatasink(Datasink):  # type: ignore[misc]
    """A folder of TFRecord shards for `Dataset.write_datasink`. See `write_tfrecords`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        compression: str | None = None,
        level: int | None = None,
        feature_lists: Iterable[str] = (),
        overwrite: bool = False,
        min_rows_per_file: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        location = checked_location(folder, StorageOptions.of(storage_options).portable())
        codec = normalize_compression(compression)
        suffix = ".tfrecord" + SUFFIX_OF_CODEC.get(codec, "")
        self._target = Target(location if is_url(location) else os.path.abspath(location), "part", suffix)
        self._staging = staging_for(self._target, codec, level)
        self._feature_lists = [feature_lists] if isinstance(feature_lists, str) else list(feature_lists)
        self._overwrite = boolean("overwrite", overwrite)
        self._min_rows = min_rows_per_file
        self._earlier_shards()
        self.paths: list[str] = []

    def get_name(self) -> str:
        return "TFRecord"

    @property
    def min_rows_per_write(self) -> int | None:
        return self._min_rows

    def on_write_start(self, schema: Any = None) -> None:
        self._staging.create()

    def write(self, blocks: Iterable[Any], ctx: Any) -> _Staged:
        if not self._staging.is_there():
            reason = "this node does not see the driver's folder: write to shared storage or to a bucket"
            raise FileNotFoundError(errno.ENOENT, reason, self._target.folder)
        draft, rows = f"{ctx.task_idx}-{os.urandom(8).hex()}", 0
        encoder = ExampleEncoder(self._feature_lists, workers=1)
        accessors = map(BlockAccessor.for_block, blocks)
        with self._staging.writer(draft) as writer:
            for records in encoder.encode(_table(accessor) for accessor in accessors if accessor.num_rows()):
                writer.write_many(records)
                rows += len(records)
        return _Staged(ctx.task_idx, draft, rows, encoder.kinds)

    def on_write_complete(self, write_result: Any) -> None:
        staged = sorted((_Staged(*result) for result in write_result.write_returns), key=lambda s: s.task)
        kinds: Kinds = {}
        for result in staged:
            merge_kinds(kinds, result.kinds)
        if (rows := sum(result.rows for result in staged)) != write_result.num_rows:
            raise RuntimeError(f"the write tasks stored {rows} rows, and Ray counted {write_result.num_rows}")
        drafts = [result.draft for result in staged if result.rows]
        if len(drafts) > MAX_SHARDS:
            raise ValueError(f"the output would be more than {MAX_SHARDS} files: raise min_rows_per_file")
        with self._staging as staging:
            if not drafts:  # An empty shard tells an empty Dataset from a job that has not finished.
                with staging.writer("empty"):
                    drafts = ["empty"]
            earlier = self._earlier_shards().difference(self._target.names(len(drafts)))
            staging.publish(drafts)
            for name in earlier:
                staging.remove(name)
        self.paths = self._target.locations(len(drafts))

    def on_write_failed(self, error: Exception) -> None:
        self._staging.discard()

    def _earlier_shards(self) -> set[str]:
        """The shards of an earlier write, in any compression. Only `overwrite` lets there be any."""
        targets = [self._target._replace(suffix=".tfrecord" + suffix) for suffix in SUFFIX_OF_CODEC.values()]
        found = {name for name in self._staging.names() if any(target.is_shard(name) for target in targets)}
        if found and not self._overwrite:
            path = display(join(self._target.folder, min(found)))
            raise FileExistsError(errno.EEXIST, "the folder has shards, which overwrite=True replaces", path)
        return found


def _table(accessor: Any) -> Any:
    table = accessor.to_arrow()
    for field in table.schema:
        if "pickled" in getattr(field.type, "extension_name", ""):
            raise TypeError(f"column {field.name!r} holds Python objects, which an Example cannot store")
    return table


def write_tfrecords(
    dataset: ray.data.Dataset,
    folder: str | os.PathLike[str],
    *,
    compression: str | None = None,
    level: int | None = None,
    feature_lists: Iterable[str] = (),
    overwrite: bool = False,
    min_rows_per_file: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    concurrency: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
) -> list[str]:
    """Write each row of a Ray Dataset as a tf.Example, and return the paths of the shards.

    Each write task makes one shard, `part-00000-of-00008.tfrecord`. The shards appear only once all of them
    are whole, and hold each row once however often tasks were retried. `compression`, `level`,
    `feature_lists` and `storage_options` are those of `write_examples`. `concurrency` and `ray_remote_args`
    are those of `Dataset.write_datasink`.

    Args:
        folder: A folder that every node shares, or a bucket's URL.
        overwrite: Replace the shards of an earlier write. By default they are a FileExistsError.
        min_rows_per_file: Give each write task at least about this many rows.
    """
    sink = TFRecordDatasink(
        folder,
        compression=compression,
        level=level,
        feature_lists=feature_lists,
        overwrite=overwrite,
        min_rows_per_file=min_rows_per_file,
        storage_options=storage_options,
    )
    try:
        dataset.write_datasink(sink, **without_none(concurrency=concurrency, ray_remote_args=ray_remote_args))
    finally:
        sink._staging.discard()  # Ray does not tell the sink of a KeyboardInterrupt.
    return sink.paths
