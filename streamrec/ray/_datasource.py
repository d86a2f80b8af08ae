"""The Ray Data source."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

import streamrec
from streamrec import Batch, Skip
from streamrec._adapters._arguments import as_dataset, checked_options, portable, with_parts
from streamrec._adapters._pieces import Piece, estimate, listed_again, plan
from streamrec._options import TABLE, OnError, takes_options
from streamrec.decode._choose import DecoderLike

_BLOCK_BYTES = 16 << 20
_MAX_BLOCK_ROWS = 1 << 18
_STEPS_A_BLOCK = 256  # Of a flattened dataset, whose rows the estimate has not seen. Ray joins small blocks.
_SPLIT_BYTES = 64 << 20
_REFUSED = {
    **dict.fromkeys(
        ("shard", "resume", "stats", "drop_remainder"), "Ray divides, retries and counts the work"
    ),
    **dict.fromkeys(("offset", "skip", "limit"), "use the Dataset's limit() or split_at_indices()"),
    **dict.fromkeys(("shuffle", "epoch", "shuffle_bytes"), "use the Dataset's random_shuffle()"),
    "ordered": "a task that is retried must give the same blocks again",
    **dict.fromkeys(("follow", "repeat"), "a Dataset has each row once"),
}


class TFRecordDatasource(Datasource):  # type: ignore[misc]
    """TFRecord files for `ray.data.read_datasource`. See `read_tfrecords`.

    A file is split between tasks only into parts of at least `split_bytes`.
    """

    def __init__(
        self, source: Any, features: DecoderLike = None, *, split_bytes: int = _SPLIT_BYTES, **options: Any
    ) -> None:
        super().__init__()
        if type(split_bytes) is not int or split_bytes < 1:
            raise ValueError(f"split_bytes must be a positive integer, not {split_bytes!r}")
        options = checked_options(options, _REFUSED)
        self._data = portable(as_dataset(source, features, options))
        methods = self._data._methods
        if methods - {"map", "flatten"}:
            raise TypeError(
                "Ray reads datasets that are sliced, mapped and flattened. The rows of mix() and pack() would"
                " depend on its tasks: read each dataset by itself, and join them with the Dataset's union()"
            )
        (records,) = self._data._sources
        self._parts = records.parts
        # Only a task that reads a whole file can leave out all that follows the damage.
        self._split_bytes = sys.maxsize if options.get("on_error") == "skip_file" else split_bytes
        self._estimate = estimate(self._parts, records.decoder, options.get("compression", "auto"))
        self._runs_function = bool(options.get("transform")) or "map" in methods
        rows = _BLOCK_BYTES // (self._estimate.record_bytes or 1)
        # A function may turn a small record into a large image, which the estimate has not seen.
        rows = min(rows, 1024 if self._runs_function else _MAX_BLOCK_ROWS)
        if "flatten" in methods:
            rows = _STEPS_A_BLOCK
        self._options = {"batch_size": max(int(rows), 1), "workers": 1, **options}

    def get_name(self) -> str:
        return "TFRecord"

    def estimate_inmemory_data_size(self) -> int:
        return int(Piece(list(self._parts)).stored_bytes * self._estimate.growth)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        limit = {} if per_task_row_limit is None else {"per_task_row_limit": per_task_row_limit}
        return [
            ReadTask(
                self._reader_of(piece, number),
                BlockMetadata(
                    num_rows=None,
                    size_bytes=int(piece.stored_bytes * self._estimate.growth),
                    input_files=[part.entry.path for part in piece.parts],
                    exec_stats=None,
                ),
                **limit,
            )
            for number, piece in enumerate(plan(self._parts, parallelism, self._split_bytes))
        ]

    def _reader_of(self, piece: Piece, number: int) -> Callable[[], Iterator[pa.Table]]:
        options: dict[str, Any] = self._options | {"shard": piece.shard}
        if self._runs_function:  # Otherwise every task would give its batches the same seeds.
            options["seed"] = options.get("seed", 0) + (number << 64)
        return functools.partial(_read, with_parts(self._data, lambda _: piece.parts), options)


@takes_options
def read_tfrecords(
    source: Any,
    features: DecoderLike = None,
    *,
    override_num_blocks: int | None = None,
    concurrency: int | None = None,
    ray_remote_args: dict[str, Any] | None = None,
    compression: str | None = "auto",
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_missing_shards: bool = False,
    verify: bool = True,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    on_skip: Callable[[Skip], object] | None = None,
    max_record_size: int = 1 << 30,
    max_bytes: int | None = None,
    workers: int | None = 1,
    memory_limit: int = 256 << 20,
    buffer_size: int | None = None,
    max_open_files: int = 16,
    io_timeout: float | None = 60.0,
    io_retries: int | None = 8,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = 10 << 30,
    batch_size: int | None = None,
    transform: Callable[[Batch], Mapping[str, Any]] | None = None,
    provenance: bool = False,
    seed: int = 0,
    **options: Any,
) -> ray.data.Dataset:
    """A Ray Dataset of Arrow blocks, with every CRC checked and no TensorFlow.

    `source` is files, which are listed now, or an `sr.Dataset` that may be sliced, mapped and flattened.
    Every node must be able to open the files. `features` and the options for reading are those of
    `read_batches`, and `options` may also hold the `split_bytes` of `TFRecordDatasource`. The other arguments
    are those of `ray.data.read_datasource`.

    Args:
        batch_size: The rows in one block. By default it is estimated from the size of the first ones.
        workers: The threads of one read task.
    """
    options |= {name: value for name, value in locals().items() if name in TABLE}
    if batch_size is None:
        del options["batch_size"]
    if override_num_blocks is not None:
        options.setdefault("split_bytes", 1)
    return ray.data.read_datasource(
        TFRecordDatasource(source, features, **options),
        override_num_blocks=override_num_blocks,
        concurrency=concurrency,
        ray_remote_args=ray_remote_args,
    )


def _read(data: streamrec.Dataset, options: dict[str, Any]) -> Iterator[pa.Table]:
    with streamrec.read_batches(with_parts(data, listed_again), **options) as batches:
        for batch in batches:
            if batch.num_rows:
                yield pa.Table.from_batches([batch.to_arrow()])
    with_parts(data, listed_again)
