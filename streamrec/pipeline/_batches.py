"""read_batches: a source's records, decoded into columns on worker threads."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any, Unpack

from streamrec.decode._batch import Batch
from streamrec.decode._choose import DecoderLike, make_decoder
from streamrec.decode._decoder import Decoder
from streamrec.pipeline._assemble import Assembler, Outcome
from streamrec.pipeline._batcher import Batcher, Plan
from streamrec.pipeline._budget import Outbox
from streamrec.pipeline._options import BatchOptions, Options
from streamrec.pipeline._source_stream import Intake, SourceStream
from streamrec.storage._source import Source


class BatchStream(SourceStream[Batch]):
    """What `read_batches` returns. Use it with `async with` and `async for`, or `with` and `for`."""

    def __init__(self, source: Source, options: Options, decoder: Decoder, *, for_sink: bool = False) -> None:
        """A stream `for_sink` keeps a ledger, and gives an empty batch when only the cursor has moved."""
        super().__init__(source, options, decoder, ledger=for_sink)
        self._for_sink = for_sink
        self._assembler = Assembler(decoder, options)
        self._row_bytes: float | None = None  # Decoded, in the latest job.
        self._record_bytes = 0.0

    @property
    def _is_replayable(self) -> bool:
        return self._flow.replayable

    async def _forward(self, intake: Intake, outbox: Outbox) -> None:
        await Batcher(self._options, self._dispatch, self._rows_a_job).run(intake)

    def _rows_a_job(self) -> int:
        if self._runs_user_code or self._row_bytes is None:
            return 1
        return int(self._options.buffer_size / (self._row_bytes + self._record_bytes + 1))

    async def _dispatch(self, plans: list[Plan]) -> None:
        outbox, rows = self._outbox, sum(plan.rows for plan in plans)
        charged = sum(step.cost for plan in plans for step in plan.steps)
        if not rows:
            await outbox.room(0)
            outbox.put_ready(self._assembler.run(plans), charged=charged)
            return
        # A few records may decode to a great deal, so little starts until one job has shown how much.
        await outbox.budget.until(lambda: self._row_bytes is not None or len(outbox) < self._options.workers)
        estimate = int(rows * (self._row_bytes or 0))
        await outbox.room(estimate)
        result = self._flow.workers.run(self._assembler.run, plans)
        outbox.put(result, estimate, charged=charged)
        result.add_done_callback(partial(self._learn_size, rows, estimate))

    def _learn_size(self, rows: int, estimate: int, result: asyncio.Future[list[Outcome]]) -> None:
        if not result.cancelled() and not result.exception():
            nbytes = sum(outcome.nbytes for outcome in result.result())
            self._row_bytes = nbytes / rows
            stats = self._flow.stats
            self._record_bytes = stats.bytes / (stats.records or 1)
            self._outbox.correct(result, nbytes - estimate)

    def _unpack(self, result: list[Any]) -> Iterator[Batch]:
        result.reverse()
        while result:
            steps, batch, _, error = result.pop()  # So that a batch which the consumer drops is freed.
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


def read_batches(source: object, decoder: DecoderLike = None, **options: Unpack[BatchOptions]) -> BatchStream:
    """Stream TFRecord data as batches of numpy columns, with every checksum verified.

        features = {"label": Fixed("int64"), "tokens": VarLen("int64")}
        async with read_batches("train-*.tfrecord.gz", features, batch_size=1024) as batches:
            async for batch in batches:
                batch["label"], batch["tokens"].values, batch.cursor

    `source` is as for `read_records`. `decoder` is a mapping of feature specs, None for every feature, one
    of `SequenceExample`, `Tensors`, `Events` and `Payloads`, or a function from payloads to columns.
    docs/reading.md lists the options.
    """
    checked = Options.of(options, BatchOptions)
    files = Source(source, include=checked.include, exclude=checked.exclude)
    return BatchStream(files, checked, make_decoder(decoder))
