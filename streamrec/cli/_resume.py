"""`--resume FILE`: the position of `head` or `cat`, kept from one run to the next."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import streamrec
from streamrec.cli._output import end_cut_line, flush, store_stdout
from streamrec.cli._writing import unwinding_on_sigterm, write_output
from streamrec.storage._urls import checked_location

if TYPE_CHECKING:
    from streamrec import BatchStream, RecordStream

_SAVE_SECONDS = 1.0


class Bookmark:
    """A cursor in a file. It is never ahead of what stdout has taken."""

    def __init__(self, path: str) -> None:
        self._path = path = checked_location(path)
        text = Path(path).read_text("utf-8-sig", "replace") if Path(path).exists() else ""
        try:
            self._cursor = streamrec.Cursor.from_json(text) if text else None
        except streamrec.CursorError as error:
            error.path = path
            raise
        self._saved_at = time.monotonic()

    def options(self, limit: int | None) -> dict[str, Any]:
        """The reader's options that give the next `limit` records."""
        earlier = 0 if self._cursor is None else self._cursor.records
        return {"resume": self._cursor, "limit": None if limit is None else earlier + limit}

    @contextlib.contextmanager
    def kept(self, stream: RecordStream | BatchStream) -> Iterator[Iterator[Any]]:
        """The items of an entered stream. One counts as printed when the next is asked for."""
        end_cut_line()
        with unwinding_on_sigterm():
            try:
                yield self._items(stream)
            finally:
                self._save()

    def _items(self, stream: RecordStream | BatchStream) -> Iterator[Any]:
        for item in stream:
            yield item
            flush()
            self._cursor = stream.cursor
            if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                self._save()
        self._cursor = stream.cursor  # Past what was skipped after the last item.

    def _save(self) -> None:
        if self._cursor is not None:
            store_stdout()
            write_output(self._path, [self._cursor.to_json().encode()])
        self._saved_at = time.monotonic()
