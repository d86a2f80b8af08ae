"""The streaming dataset, and its state."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Never

import grain

import streamrec
from streamrec import Batch, BatchStream, Cursor, CursorError, Skip
from streamrec._adapters._arguments import as_dataset, checked_options, portable
from streamrec._adapters._resume import merge_readers
from streamrec._options import TABLE, OnError, takes_options
from streamrec.decode._choose import DecoderLike

_KEY = "streamrec_cursor"  # A state's only key. The cursor in it has the version of its format.
_REFUSED = {
    "resume": "use the iterator's set_state()",
    "stats": "each of Grain's iterators is a read of its own",
    **dict.fromkeys(("skip", "limit", "offset"), "choose records with sr.dataset(...).slice()"),
    "ordered": "Grain's datasets are deterministic",
    "follow": "the files are listed once",
}


class IterDataset(grain.IterDataset):  # type: ignore[misc]
    """Batches as a `grain.IterDataset`. Each element is a dict of columns.

    The source is files, which are listed now, or an `sr.Dataset`. `features` and the other keywords are those
    of `read_batches`. An iterator's state is a cursor, so restoring it reads no earlier record again.
    """

    @takes_options
    def __init__(
        self,
        source: Any,
        features: DecoderLike = None,
        batch_size: int = 1024,
        *,
        compression: str | None = "auto",
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        allow_missing_shards: bool = False,
        shard: tuple[int, int] | None = None,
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
        drop_remainder: bool = False,
        transform: Callable[[Batch], Mapping[str, Any]] | None = None,
        provenance: bool = False,
        shuffle: bool = False,
        seed: int = 0,
        epoch: int = 0,
        shuffle_bytes: int = 64 << 20,
        repeat: bool | int = False,
        **refused: Never,
    ) -> None:
        """Check the options and list the files."""
        given = {name: value for name, value in locals().items() if name in TABLE}
        super().__init__()
        self._options = checked_options(given | refused, _REFUSED)
        self._data = portable(as_dataset(source, features, self._options))

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain calls this in each process of `mp_prefetch`, which then reads its own part of the shard."""
        part, parts = sl.start or 0, sl.step or 1
        if sl.stop is not None or not 0 <= part < parts:
            raise ValueError(f"the dataset can only be divided as by slice(index, None, count), not by {sl}")
        index, count = self._options["shard"] or (0, 1)
        self._options = self._options | {"shard": (index * parts + part, count * parts)}

    def __iter__(self) -> _Iterator:
        return _Iterator(self._data, self._options)

    def __str__(self) -> str:
        return f"streamrec.grain.IterDataset({self._data._stage.describe()})"


class _Iterator(grain.DatasetIterator):  # type: ignore[misc]
    """It reads nothing until it must, since Grain also makes iterators just to ask for their first state."""

    def __init__(self, data: streamrec.Dataset, options: dict[str, Any]) -> None:
        super().__init__()
        self._data = data
        self._options = options
        self._cursor: Cursor | None = None
        self._stream: BatchStream | None = None

    def __next__(self) -> dict[str, Any]:
        self._assert_not_closed()
        stream = self._opened()
        try:
            while True:
                batch = next(stream)
                self._cursor = batch.cursor
                if batch.num_rows:
                    return dict(batch)
        except BaseException as error:
            if isinstance(error, StopIteration):
                self._cursor = stream.cursor
            self._stop()
            raise

    def start_prefetch(self) -> None:
        if not self._closed:
            self._opened()

    def get_state(self) -> dict[str, Any]:
        return _state_of(self._cursor)

    def set_state(self, state: dict[str, Any]) -> None:
        cursor = _cursor_in(state)
        self._stop()
        self._cursor = cursor

    def close(self) -> None:
        self._stop()
        super().close()

    def _opened(self) -> BatchStream:
        if self._stream is None:
            self._stream = streamrec.read_batches(
                self._data, resume=self._cursor, **self._options
            ).__enter__()
        return self._stream

    def _stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def __str__(self) -> str:
        return "streamrec.grain.IterDataset"


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The state of a whole job, from that of each shard's iterator. Any number of shards can restore it."""
    cursors = list(map(_cursor_in, states))
    if not cursors:
        raise CursorError("there are no states to merge")
    return _state_of(merge_readers(cursors))


def _state_of(cursor: Cursor | None) -> dict[str, Any]:
    """Always of one shape and type, as Grain asks."""
    return {_KEY: "" if cursor is None else cursor.to_json()}


def _cursor_in(state: Mapping[str, Any]) -> Cursor | None:
    if not isinstance(state, Mapping) or not isinstance(text := state.get(_KEY), str):
        raise CursorError(
            "this is not the state of a streamrec.grain.IterDataset. Some of Grain's transformations, such as"
            " mp_prefetch and mix, have states of their own, which cannot be merged"
        )
    return Cursor.from_json(text) if text else None
