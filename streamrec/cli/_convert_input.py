"""The input of `convert`: record files or Parquet files, as columns of payloads, shuffled or not."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import streamrec
from streamrec import Bytes
from streamrec._options import Options
from streamrec.cli._output import WRONG_CALL, counted, fail
from streamrec.cli._progress import progress_bar, reading_progress
from streamrec.pipeline._payloads import PayloadStream
from streamrec.records._detect import PROBE_SIZE, UNKNOWN, sniff_whole
from streamrec.shards._shuffle import Shuffle
from streamrec.storage._blocking import is_dir, join, open_random, parent
from streamrec.storage._entry import Entry

_READER_SHARE = 4  # A shuffle leaves the reader this part of the memory limit.
_PARQUET_BATCHES_IN_MEMORY = 32
_ONLY_FOR_RECORDS = (
    "compression", "offset", "shard", "skip", "limit", "verify", "on_error", "max_errors", "max_record_size",
    "max_bytes",
)  # fmt: skip


class TableFlags(NamedTuple):
    """What to make of the columns of Parquet files."""

    columns: list[str]
    casts: list[str]
    feature_lists: list[str]


class ConvertInput:
    """The files are listed once. `seed` is None unless the records are to be shuffled."""

    def __init__(
        self, sources: list[str], options: dict[str, Any], table: TableFlags, seed: int | None
    ) -> None:
        self._seed, self._feature_lists = seed, table.feature_lists
        memory = Options.among(options).memory_limit
        self._shuffle_memory = max(1, memory - memory // _READER_SHARE)
        if seed is not None:
            options = options | {"memory_limit": max(1, memory // _READER_SHARE)}
        self._options = options
        self.entries = Options.among(options).make_source(sources).list_blocking()
        self._parquet = None
        if _is_parquet(self.entries[0]):
            self._parquet = self._parquet_files(table)
        elif any(table):
            fail("--column, --cast and --feature-list are for Parquet input", WRONG_CALL)

    def _parquet_files(self, table: TableFlags) -> Any:
        from streamrec.tables._parquet import ParquetFiles

        if given := [name for name in _ONLY_FOR_RECORDS if name in self._options]:
            fail(f"--{given[0].replace('_', '-')} is for record files, and the input is Parquet", WRONG_CALL)
        if not all(entry.location for entry in self.entries):
            fail("Parquet is read from its end, so it cannot come through a pipe", WRONG_CALL)
        if not all("=" in cast for cast in table.casts):
            fail("--cast takes NAME=TYPE, such as price=float32 or time=int64", WRONG_CALL)
        if len(self.entries) > 1:
            _refuse_delta_table(self.entries[0])
        casts = {name: kind for name, _, kind in (cast.rpartition("=") for cast in table.casts)}
        batch_bytes = Options.among(self._options).memory_limit // _PARQUET_BATCHES_IN_MEMORY
        return ParquetFiles(self.entries, table.columns, casts, batch_bytes)

    @contextlib.contextmanager
    def records(self, spool_dir: str | None, *, counts: bool) -> Iterator[tuple[Iterable[Bytes], int | None]]:
        """The records, and their number if it is known. With `counts`, it is worth reading files twice."""
        if self._seed is None:
            total = self._parquet.rows if self._parquet else self._count() if counts else None
            with self._in_order("Converting") as chunks:
                yield chunks, total
            return
        with Shuffle(self._seed, self._shuffle_memory, spool_dir) as shuffle:
            with self._in_order("Reading") as chunks:
                for chunk in chunks:
                    shuffle.add(chunk)
                    del chunk  # The last one would keep the reader's buffer alive.
            with _counting_progress("Writing", shuffle, shuffle.count) as chunks:
                yield chunks, shuffle.count

    def _count(self) -> int | None:
        if not all(entry.replayable for entry in self.entries):
            return None
        quiet: dict[str, Any] = {**self._options, "stats": None, "on_skip": lambda skip: None}
        return streamrec.count_records(self.entries, **quiet)

    @contextlib.contextmanager
    def _in_order(self, label: str) -> Iterator[Iterable[Bytes]]:
        if self._parquet:
            with _counting_progress(label, self._examples(), self._parquet.rows) as chunks:
                yield chunks
            return
        options = Options.among(self._options)
        stream = PayloadStream(options.make_source(self.entries), options)
        with reading_progress(label, self._options["stats"]), stream:
            yield (payloads for _, payloads in stream)

    def _examples(self) -> Iterator[Bytes]:
        from streamrec.tables._examples import ExampleEncoder

        assert self._parquet is not None
        try:
            yield from ExampleEncoder(self._feature_lists, self._options.get("workers")).encode(self._parquet)
        except (TypeError, ValueError) as error:
            if isinstance(error, streamrec.Error):
                raise
            advice = (
                "--cast NAME=TYPE converts a column, --feature-list stores lists of lists, --column chooses"
            )
            fail(f"{error} (on the command line: {advice})", WRONG_CALL)


@contextlib.contextmanager
def _counting_progress(label: str, chunks: Iterable[Bytes], total: int) -> Iterator[Iterable[Bytes]]:
    done = 0

    def counting() -> Iterator[Bytes]:
        nonlocal done
        for chunk in chunks:
            yield chunk
            done += len(chunk)

    with progress_bar(label, lambda: (done, total, counted(done, "record"))):
        yield counting()


def _is_parquet(entry: Entry) -> bool:
    if not (entry.location and entry.replayable):
        return False
    with open_random(entry.location) as file:
        head = file.read_at(0, PROBE_SIZE)
    return head.startswith(b"PAR1") and sniff_whole(head, entry.path) == UNKNOWN


def _refuse_delta_table(entry: Entry) -> None:
    """Its folder also holds files whose rows were deleted or rewritten, which only its log tells apart."""
    assert entry.location is not None
    folder = parent(entry.location)
    while "=" in os.path.basename(folder):
        folder = parent(folder)
    with contextlib.suppress(PermissionError):
        if is_dir(join(folder, "_delta_log")):
            advice = "read it with deltalake, and pass the rows to streamrec.write_examples"
            fail(f"{entry.path} belongs to a Delta table, whose files may repeat rows: {advice}", WRONG_CALL)
