"""A checkpoint as a source for `ingest`."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import numpy as np

from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.checkpoint._catalog import Catalog, Patterns, StoredTensor, as_patterns
from streamrec.checkpoint._locate import checkpoint_location
from streamrec.checkpoint._stream import LoadingStream
from streamrec.decode._batch import Batch
from streamrec.decode._tensor_proto import Array
from streamrec.ingestion._feed import BatchSource
from streamrec.pipeline._cursor import Cursor, sequence_cursor, sequence_position
from streamrec.storage._urls import Location, display

# These would change what is delivered, and mean nothing for tensors. Other options only tune record files.
_OWN_ARGUMENTS = ("include", "exclude", "storage_options")
_RECORDS_ONLY = (
    "follow",
    "shuffle",
    "offset",
    "provenance",
    "max_bytes",
    "on_error",
    "files",
    "after_commit",
    *_OWN_ARGUMENTS,
)


class Source(BatchSource):
    """A checkpoint for `streamrec.ingest`: each batch is `{tensor name: array[np.newaxis]}`, in file order.

    The arguments are those of `read_tensors`. A cursor is good only for the same tensors with the same
    values. Of the reader's options, `shard`, `skip` and `limit` count tensors, and `transform` works as ever.
    """

    def __init__(
        self,
        path: Location,
        include: Patterns = None,
        *,
        exclude: Patterns = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._path = checkpoint_location(path, storage_options)
        self._include = None if include is None else as_patterns(include)
        self._exclude = as_patterns(exclude)

    def _describe(self) -> dict[str, Any]:
        return {"decoder": "checkpoint", "features": None}

    def _feed(
        self, resume: Cursor | None, stats: Stats, options: Options
    ) -> AbstractAsyncContextManager[AsyncIterator[Batch]]:
        checked, usual = dataclasses.replace(options, resume=resume, stats=stats), Options()
        for name in _RECORDS_ONLY:
            if getattr(checked, name) != getattr(usual, name):
                hint = "; give it to checkpoint.Source" if name in _OWN_ARGUMENTS else ""
                raise ValueError(f"{name} is an option for record files, not for a checkpoint{hint}")
        return _Batches(self, checked)

    def __repr__(self) -> str:
        return f"checkpoint.Source({display(self._path)!r})"


class _Batches(LoadingStream[Batch]):
    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source._path, options)
        self._source = source
        self._digest = ""
        self._passed = 0

    def _choose(self, catalog: Catalog) -> list[StoredTensor]:
        options = self._options
        index, count = options.shard
        chosen = catalog.select(self._source._include, self._source._exclude)
        tensors = self._with_values(chosen, catalog)[index::count][options.skip :]
        content = [(each.name, each.kind.name, each.shape, catalog.checksums(each)) for each in tensors]
        self._digest = hashlib.sha256(ascii(content).encode()).hexdigest()[:32]
        self._passed = sequence_position(options.resume, self._digest)
        return tensors[self._passed : options.limit]

    def _make(self, number: int, tensor: StoredTensor, array: Array) -> Batch:
        cursor = sequence_cursor(self._digest, self._passed + number + 1)
        batch = Batch({tensor.name: array[np.newaxis]}, cursor=cursor)
        if self._options.transform is None:
            return batch
        return Batch(self._options.transform(batch), cursor=cursor)
