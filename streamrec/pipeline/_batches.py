"""read_batches: a source's records, decoded into columns on worker threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from streamrec._options import OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec.decode._batch import Batch
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.decode._decoder import Decoder
from streamrec.discovery._source import Source
from streamrec.engine._batch import Delivery
from streamrec.engine._decode import Decoding
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._length import count_batches
from streamrec.pipeline._source_stream import SourceStream, cursor_at, source_of
from streamrec.records._frames import Skip
from streamrec.stages import _read
from streamrec.stages._deliver import StagesPlan
from streamrec.stages._map import Map
from streamrec.stages._records import Records
from streamrec.stages._rows import Stage

if TYPE_CHECKING:
    from streamrec.decode._arrow_rows import ArrowExport

_SINK_BATCHES_IN_MEMORY = 16


class BatchStream(SourceStream[Batch]):
    """What `read_batches` returns. Use it with `async with` and `async for`, or `with` and `for`."""

    _arrow_export: ArrowExport | None = None

    def __init__(
        self,
        source: Source | Stage,
        options: Options,
        decoder: DecoderLike = None,
        *,
        sink_kinds: Mapping[str, str] | None = None,
    ) -> None:
        """A stream for a sink has `sink_kinds`, the stored dtypes of the columns that the sink knows.

        It keeps a ledger, cuts batches by bytes too, and gives an empty batch when only the cursor has moved.
        """
        self._is_for_sink = sink_kinds is not None
        self._source, self._kinds = source, sink_kinds or {}
        decoders = decoders_of(source, decoder)
        has_map = isinstance(source, Stage) and bool(source.find(Map))
        runs_user_code = options.transform is not None or has_map or any(d._runs_user_code for d in decoders)
        super().__init__(source, options, is_tracked=self._is_for_sink, runs_user_code=runs_user_code)
        self._decoder = decoders[0]._for_read(self._kinds)

    def __len__(self) -> int:
        """How many batches the stream gives in all. It raises TypeError unless that is cheap to know."""
        if self._length is None:
            raise TypeError("the number of batches is not known before they are read: see docs/datasets.md")
        return self._length

    def __bool__(self) -> bool:
        return True

    @cached_property
    def _length(self) -> int | None:
        return count_batches(self._source, self._plan.options, self._plan.resume)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Give the batches to pyarrow, Polars or DuckDB. The first batch fixes the schema."""
        from streamrec.decode._arrow_rows import ArrowExport

        if self._arrow_export is None:
            if self._has_ended:
                raise RuntimeError("a stream can be read only once: make a new one")
            self._arrow_export = ArrowExport(iter(self), self._no_rows)
        return self._arrow_export.capsule(requested_schema)

    def _no_rows(self) -> Batch:
        """A batch of no rows, with the columns that are known without calling a user's function."""
        options = self._plan.options
        if (
            options.transform is not None
            or isinstance(self._plan, StagesPlan)
            or self._decoder._runs_user_code
        ):
            return Batch({}, 0)
        return Batch(Decoding(self._decoder, options, self._scheduler).empty_columns(), 0)

    @property
    def _is_replayable(self) -> bool:
        return self._plan.is_replayable

    def _read(self) -> Coroutine[Any, Any, None]:
        options = self._plan.options
        cuts_by_bytes = self._is_for_sink and not options.drop_remainder
        batch_bytes = max(1, options.memory_limit // _SINK_BATCHES_IN_MEMORY) if cuts_by_bytes else None
        if isinstance(self._plan, StagesPlan):
            return _read.read_stages(self._scheduler, self._plan, self._kinds, batch_bytes)
        return _read.read_batches(self._scheduler, self._plan, self._decoder, batch_bytes)

    def _unpack(self, result: list[Delivery]) -> Iterator[Batch]:
        stats = self._plan.stats
        self._note_time()
        result.reverse()
        while result:
            batch, trail, stop, records, nbytes, skips, _ = result.pop()
            if skips:
                self._report(skips)
            if trail is None:
                continue
            self._position = position = partial(cursor_at, trail, stop)
            stats.records += records
            stats.bytes += nbytes
            if batch is not None:
                stats.batches += 1
            elif self._is_for_sink:
                batch = Batch({}, 0)
            if batch is not None:
                batch._bookmark = position
                handed = [batch]
                del batch  # So that a batch which the consumer drops is freed.
                yield handed.pop()


def decoders_of(source: Source | Stage, decoder: DecoderLike) -> list[Decoder]:
    if isinstance(source, Source):
        return [make_decoder(decoder)]
    if decoder is not None:
        raise TypeError("a dataset has its own decoder: give this one to sr.dataset")
    return [records.decoder for records in source.find(Records)]


@takes_options
def read_batches(
    source: object,
    decoder: DecoderLike = None,
    *,
    compression: str | None = "auto",
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    allow_missing_shards: bool = False,
    offset: int = 0,
    shard: tuple[int, int] | None = None,
    skip: int = 0,
    limit: int | None = None,
    ordered: bool = True,
    resume: Cursor | None = None,
    follow: bool = False,
    poll_interval: float = 0.25,
    tail_timeout: float = 60.0,
    verify: bool = True,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    on_skip: Callable[[Skip], object] | None = None,
    max_record_size: int = 1 << 30,
    max_bytes: int | None = None,
    workers: int | None = None,
    memory_limit: int = 256 << 20,
    buffer_size: int | None = None,
    max_open_files: int = 16,
    io_timeout: float | None = 60.0,
    io_retries: int | None = 8,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int = 10 << 30,
    stats: Stats | None = None,
    batch_size: int = 1024,
    drop_remainder: bool = False,
    transform: Callable[[Batch], Mapping[str, Any]] | None = None,
    provenance: bool = False,
    max_latency: float = 0.25,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    shuffle_bytes: int = 64 << 20,
    repeat: bool | int = False,
) -> BatchStream:
    """Stream TFRecord data as batches of numpy columns, with every checksum verified.

        features = {"label": Fixed("int64"), "tokens": VarLen("int64")}
        async with read_batches("train-*.tfrecord.gz", features, batch_size=1024) as batches:
            async for batch in batches:
                batch["label"], batch["tokens"].values, batch.cursor

    `source` is as for `read_records`. `decoder` is a mapping of feature specs, None for every feature, one
    of `SequenceExample`, `Protobuf`, `Tensors`, `Events` and `Payloads`, or a function from payloads to
    columns. A `Dataset` is a source that has its own decoder.

    `batch_size`, `drop_remainder`, `transform` and `provenance` shape the batches. `shuffle` gives a random
    order that `seed` and `epoch` reproduce. The other options are those of `read_records`.
    """
    options = Options.among(locals())
    return BatchStream(source_of(source, options), options, decoder)
