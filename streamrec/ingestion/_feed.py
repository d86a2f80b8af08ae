"""What `ingest` reads from: anything that can give batches again from a cursor."""

from __future__ import annotations

import dataclasses
import glob
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from streamrec._options import Options
from streamrec._stats import Stats
from streamrec.decode._batch import Batch
from streamrec.decode._choose import DecoderLike
from streamrec.discovery._source import Source
from streamrec.ingestion._clean_up import CleanUp, check_clean_up
from streamrec.pipeline._batches import BatchStream, decoders_of
from streamrec.pipeline._cursor import Cursor
from streamrec.pipeline._source_stream import source_of
from streamrec.plan._tracked import TrackedPlan
from streamrec.stages._records import Records
from streamrec.storage._urls import as_url

# Names such as the built-in sinks give their parts, to try a source's patterns on.
SAMPLE_PARTS = tuple(
    f"part-0000000000-00000000.{ending}"
    for ending in ("safetensors", "parquet", "tfrecord", "tfrecord.gz", "tfrecord.zz", "tfrecord.zst")
)


class BatchSource(ABC):
    _replayable: bool = True

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """The columns that it gives, as JSON."""

    @abstractmethod
    def _feed(
        self, resume: Cursor | None, stats: Stats, options: Options
    ) -> AbstractAsyncContextManager[AsyncIterator[Batch]]:
        """The batches after `resume`. One with no rows only moves the cursor; a cancelled wait loses none."""

    def _would_list(self, destination: str) -> bool:
        """Whether files written to `destination` would be read as input. Blocking."""
        return False

    def _cleaning_up(
        self, committed: Callable[[], Cursor | None]
    ) -> AbstractAsyncContextManager[CleanUp | None]:
        """Remove the files of the latest `_feed` that lie behind the last commit, if the job does that."""
        return nullcontext()

    def _keep_kinds(self, kinds: Mapping[str, str]) -> None:
        """Learn the dtypes of the destination's columns, before the next `_feed`."""
        return None

    def _whereabouts(self) -> dict[str, Any] | None:
        """What `streamrec status` and `replay` need to know of this source, as JSON without secrets."""
        return None


class RecordSource(BatchSource):
    def __init__(self, source: object, decoder: DecoderLike, options: Options) -> None:
        self._source = source_of(source, options, late_shards=True)  # A later run reads them.
        self._decoders = decoders_of(self._source, decoder)
        self._options = options
        check_clean_up(self._source, options)
        self._kinds: Mapping[str, str] = {}
        self._latest: BatchStream | None = None
        self._clean_up: CleanUp | None = None

    def reading(self, source: object, options: Options) -> RecordSource:
        """Other files, decoded in the same way."""
        if not isinstance(self._source, Source | Records):
            raise TypeError("other files cannot be read through a dataset's stages")
        other = RecordSource(source, self._decoders[0], options)
        other._kinds = self._kinds
        return other

    @property
    def _replayable(self) -> bool:  # type: ignore[override]
        return self._latest is None or self._latest._is_replayable

    def _describe(self) -> dict[str, Any]:
        if isinstance(self._source, Source | Records):
            return self._decoders[0]._describe()
        return {"decoder": "dataset", "features": None}

    def _feed(self, resume: Cursor | None, stats: Stats, options: Options) -> BatchStream:
        options = dataclasses.replace(options, resume=resume, stats=stats)
        decoder = self._decoders[0] if isinstance(self._source, Source) else None
        self._latest = BatchStream(self._source, options, decoder, sink_kinds=self._kinds)
        if options.after_commit != "keep":
            assert isinstance(self._latest._plan, TrackedPlan)
            self._clean_up = CleanUp(self._latest._plan)
        return self._latest

    def _would_list(self, destination: str) -> bool:
        return isinstance(self._source, Source) and self._source.would_list(destination, SAMPLE_PARTS)

    def _cleaning_up(
        self, committed: Callable[[], Cursor | None]
    ) -> AbstractAsyncContextManager[CleanUp | None]:
        return nullcontext() if self._clean_up is None else self._clean_up.running(committed)

    def _keep_kinds(self, kinds: Mapping[str, str]) -> None:
        if self._options.transform is None:  # What a transform gave says nothing of what it was given.
            self._kinds = kinds

    def _whereabouts(self) -> dict[str, Any] | None:
        if not isinstance(self._source, Source):
            return None
        folder = os.getcwd()
        paths = [
            part.path
            if part.remote
            else os.path.join(glob.escape(folder) if part.is_pattern else folder, part.path)
            for part in self._source.paths
        ]
        chosen = {name: getattr(self._options, name) for name in ("include", "exclude", "shard")}
        lists = {name: list(value) for name, value in chosen.items() if value is not None}
        has_options = any(part.remote and as_url(part.text).options for part in self._source.paths)
        facts = {"has_transform": self._options.transform is not None, "has_storage_options": has_options}
        return {"paths": paths, **facts, **lists}
