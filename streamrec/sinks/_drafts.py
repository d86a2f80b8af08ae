"""The files of a sink's coming commit, while they are being written."""

from __future__ import annotations

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from streamrec.commit._commit_log import CommitLog, NewFile
from streamrec.commit._destination import Spool
from streamrec.decode._batch import Batch
from streamrec.sinks._forms import form_of
from streamrec.sinks._partitions import Partition, folder_of


class PartEncoder(ABC):
    """Writes one part into a spool, on a thread."""

    def accepts(self, chunk: Batch) -> bool:
        """Whether `chunk` can go into the same part as the earlier ones."""
        return True

    @abstractmethod
    def add(self, chunk: Batch) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Write the rest. The spool stays open."""

    @abstractmethod
    def discard(self) -> None:
        """Free what this encoder holds."""

    def details(self, partition: Partition) -> Mapping[str, Any]:
        """What a table's own log is to say of the finished part."""
        return {}


class Drafts:
    """At most one part is open in each partition, and `max_open` in all. Only the log's thread calls it."""

    def __init__(
        self,
        log: CommitLog,
        new_encoder: Callable[[Spool], PartEncoder],
        spool_dir: str | None,
        max_open: int,
    ) -> None:
        self.files: list[NewFile] = []
        self._log = log
        self._new_encoder = new_encoder
        self._spool_dir = spool_dir
        self._max_open = max_open
        self._open: dict[Partition, tuple[NewFile, PartEncoder]] = {}  # The least recently used comes first.

    def add(self, pieces: list[tuple[Partition, Batch]]) -> None:
        # Open parts get their rows first, before any of them has to make room.
        for partition, rows in sorted(pieces, key=lambda piece: piece[0] not in self._open):
            if partition in self._open and not self._open[partition][1].accepts(rows):
                self._end(partition).finish()
            if partition in self._open:
                self._open[partition] = self._open.pop(partition)
            else:
                if len(self._open) == self._max_open:
                    self._end(next(iter(self._open))).finish()
                self._begin(partition, rows)
            self._open[partition][1].add(rows)

    def take(self) -> list[NewFile]:
        """End every part, and hand over the files. The log may name them, so only it may remove them."""
        for partition in list(self._open):
            self._end(partition)
        files, self.files = self.files, []
        return files

    def discard(self) -> None:
        parts, files, self._open, self.files = self._open, self.files, {}, []
        # Storage may be failing. What cannot be removed now goes when the log is next opened.
        for _, encoder in parts.values():
            with contextlib.suppress(OSError, ValueError):
                encoder.discard()
        for file in files:
            with contextlib.suppress(OSError):
                file.spool.close()
        with contextlib.suppress(OSError):
            for file in files:
                self._log.destination.delete(file.spool.name)

    def _begin(self, partition: Partition, rows: Batch) -> None:
        no_rows = Batch({name: form_of(column).blank(0) for name, column in rows.items()}, 0)
        spool = self._log.new_spool(self._spool_dir)
        self.files.append(NewFile(spool, folder=folder_of(partition), blank=partial(self._encoded, no_rows)))
        self._open[partition] = self.files[-1], self._new_encoder(spool)

    def _end(self, partition: Partition) -> Spool:
        file, encoder = self._open[partition]
        encoder.finish()
        del self._open[partition]
        file.details = encoder.details(partition)
        return file.spool

    def _encoded(self, rows: Batch) -> bytes:
        content = io.BytesIO()
        with Spool("", content) as spool:
            encoder = self._new_encoder(spool)
            encoder.add(rows)
            encoder.finish()
            return content.getvalue()
