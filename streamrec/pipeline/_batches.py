"""read_batches: a source's records, decoded into columns on worker threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from streamrec._options import OnError, Options, takes_options
from streamrec._stats import Stats
from streamrec.decode._batch import Batch
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.decode._decoder import Decoder
from streamrec.discovery._source import Source
from streamrec.pipeline._assemble import Assembler
from streamrec.pipeline._batcher import Batcher
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._dispatch import Dispatcher
from streamrec.pipeline._source_stream import Intake, SourceStream
from streamrec.records._bundle import Skip


class BatchStream(SourceStream[Batch]):
    """What `read_batches` returns. Use it with `async with` and `async for`, or `with` and `for`."""

    def __init__(self, source: Source, options: Options, decoder: Decoder, *, for_sink: bool = False) -> None:
        """A stream `for_sink` keeps a ledger, and gives an empty batch when only the cursor has moved."""
        super().__init__(source, options, decoder, ledger=for_sink)
        self._for_sink = for_sink
        self._assembler = Assembler(decoder, options)
        # An offer passes by all that looks at records between their reader and the batcher.
        flow = self._flow
        is_picky = flow.screen or options.limit is not None or options.max_bytes is not None
        flow.takes_offers = not (is_picky or options.follow or options.shuffle or self._runs_user_code)

    @property
    def _is_replayable(self) -> bool:
        return self._flow.replayable

    async def _forward(self, intake: Intake, outbox: Outbox) -> None:
        dispatcher = Dispatcher(self._flow, self._assembler, runs_user_code=self._runs_user_code)
        await Batcher(self._options, dispatcher).run(intake)

    def _unpack(self, result: list[Any]) -> Iterator[Batch]:
        result.reverse()
        while result:
            steps, batch, *_, error = result.pop()  # So that a batch which the consumer drops is freed.
            self._report(steps)
            self._deliver(steps)
            if batch is not None:
                self._flow.stats.batches += 1
            elif self._for_sink and steps:
                batch = Batch({}, 0)
            if batch is not None:
                batch.cursor = self.cursor
                yield batch
            if error is not None:
                raise error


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
) -> BatchStream:
    """Stream TFRecord data as batches of numpy columns, with every checksum verified.

        features = {"label": Fixed("int64"), "tokens": VarLen("int64")}
        async with read_batches("train-*.tfrecord.gz", features, batch_size=1024) as batches:
            async for batch in batches:
                batch["label"], batch["tokens"].values, batch.cursor

    `source` is as for `read_records`. `decoder` is a mapping of feature specs, None for every feature, one
    of `SequenceExample`, `Tensors`, `Events` and `Payloads`, or a function from payloads to columns.

    `batch_size`, `drop_remainder`, `transform` and `provenance` shape the batches. `shuffle` gives a random
    order that `seed` and `epoch` reproduce. The other options are those of `read_records`.
    """
    options = Options.among(locals())
    return BatchStream(options.make_source(source), options, make_decoder(decoder))
