"""Writing a commit log: commits, recovery and compaction.

A part is first made durable as a spool file beside the log. The entry that names it is the commit point:
from then on, this writer or any later one can only finish publishing it. So a visible part is never taken
back, and a stale writer has nothing to publish but what its successor would publish too.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamrec._errors import SinkError, printable
from streamrec.commit._commit_log_format import PART_NAME, SPOOL_NAME, Intent, LogState, encode
from streamrec.commit._commit_log_reader import file_name, load, numbers, unlogged_part
from streamrec.commit._destination import LOG_FOLDER, Checksum, Destination, Spool
from streamrec.commit._destination_lock import WriterLock
from streamrec.pipeline._cursor import Cursor

_logger = logging.getLogger("streamrec")

SNAPSHOT_EVERY = 32
_VANISHED = "this job's last commit is not in the log; is the destination still mounted?"


class CommitLog:
    """One job's hold on a destination. Methods block; after any failure, `open` must come next."""

    def __init__(self, destination: Destination, format: str, lock: WriterLock) -> None:
        self.destination = destination
        self.state = LogState(id=secrets.token_hex(4), format=format)
        self._lock = lock
        self._was_open = False
        self._snapshot = 0

    def open(self, give_up: threading.Event) -> None:
        """Take the lock, load the log, and finish or clear away what the last writer left."""
        self.destination.prepare(create=not self._was_open)
        self._lock.acquire(give_up)
        state, self._snapshot, torn, names = load(self.destination)
        self._adopt(state)
        self._was_open = True
        if torn:
            name = file_name(state.entries + 1, "commit")
            self._warn(name, "is an unfinished commit, and is dropped")
            self._lock.check()
            self.destination.delete(name)
        spools = set(filter(SPOOL_NAME.fullmatch, names))
        if state.intents:
            for name, intent in state.intended_parts().items():
                self._recover(name, intent, spooled=intent.spool in spools)
            self._append(intents=())
        elif spools and not self._lock.is_certain:
            self._append()  # Their writer may only be slow. With this number taken, it cannot commit them.
        for spool in spools:
            self.destination.delete(f"{LOG_FOLDER}/{spool}")

    def close(self) -> None:
        self._lock.release()

    def is_outage(self, error: Exception) -> bool:
        """Whether `error` means that files of an open log went missing, as when a mount is lost."""
        return self._was_open and isinstance(error, FileNotFoundError)

    def new_spool(self, scratch_folder: str | None) -> tuple[str, Spool]:
        name = f"{secrets.token_hex(8)}.spool"
        return name, self.destination.spool(f"{LOG_FOLDER}/{name}", scratch_folder)

    def commit(self, cursor: Cursor, intents: Sequence[Intent] = (), **changes: Mapping[str, Any]) -> None:
        """Store `cursor`, and any new `schema` and `columns`. Then `publish` must follow."""
        parts = self.state.parts + len(intents)
        for name in map(self.state.part_name, range(self.state.parts, parts)):
            if self.destination.exists(name):
                self._lock.check()
                raise unlogged_part(self.destination, name)
        for intent in intents:  # Once it is committed, a missing spool passes for a part that was consumed.
            if not self.destination.exists(f"{LOG_FOLDER}/{intent.spool}"):
                raise self._stale(f"{intent.spool} was deleted before its commit")
        self._append(cursor=cursor, intents=tuple(intents), parts=parts, **changes)

    def publish(self) -> None:
        """Make the parts of the last commit visible."""
        if self.state.intents:
            for name, intent in self.state.intended_parts().items():
                self._move(f"{LOG_FOLDER}/{intent.spool}", name)
            # With an entry after it, damage to the commit can never pass for a torn write.
            self._append(intents=())

    def _adopt(self, state: LogState) -> None:
        destination, known = self.destination, self.state
        if state.entries < known.entries:
            raise self._stale(_VANISHED)
        if known.entries and state.id != known.id:
            raise SinkError("its commit log was replaced while this job ran", path=destination.path)
        if not state.entries:
            for name in filter(PART_NAME.fullmatch, destination.names()):
                raise unlogged_part(destination, name)
            return
        if state.format != known.format:
            reason = f"it holds the format {state.format!r}, not {known.format!r}; use another destination"
            raise SinkError(reason, path=destination.path)
        if destination.exists(state.part_name(state.parts)):
            raise unlogged_part(destination, state.part_name(state.parts))
        self.state = state

    def _recover(self, name: str, intent: Intent, *, spooled: bool) -> None:
        spool = f"{LOG_FOLDER}/{intent.spool}"
        intended = Checksum(intent.size, intent.crc32c)
        found = self.destination.checksum(name)
        if found == intended:
            return
        if not spooled and found is None:
            self._warn(name, "is committed and gone; it is taken as removed by a consumer")
            return
        kept = self.destination.checksum(spool) if spooled else found
        if kept is None:
            raise self._stale("another writer is publishing the last commit")
        if kept != intended:
            path = self.destination.path_of(spool if spooled else name)
            raise SinkError("this file does not match the size and checksum in its commit", path=path)
        if found is not None:
            self._warn(name, "was left torn, and is written again")
            self._lock.check()
            self.destination.delete(name)
        self._move(spool, name)

    def _move(self, spool: str, name: str) -> None:
        self._lock.check()
        self.destination.move(spool, name)
        # A successor may have found the copy half made and deleted it. Then it needs the spool.
        self._lock.check()
        self.destination.delete(spool)

    def _append(self, **changes: Any) -> None:
        state = replace(self.state, entries=self.state.entries + 1, **changes)
        self._lock.check()
        latest = (file_name(self.state.entries, kind) for kind in ("commit", "snapshot"))
        if self.state.entries and not any(map(self.destination.exists, latest)):
            raise self._stale(_VANISHED)
        try:
            self.destination.create(file_name(state.entries, "commit"), encode(state, self.state))
        except FileExistsError as error:
            raise self._stale("another writer has committed") from error
        # Compaction frees old numbers, so a create alone does not show that this writer is the latest.
        names = self.destination.names(LOG_FOLDER)
        listed = numbers(names)
        if max(listed, default=0) > state.entries or state.entries in numbers(names, "snapshot"):
            raise self._stale("another writer has committed")
        if self.state.entries and self.state.entries not in listed:
            raise self._stale(_VANISHED)
        self.state = state
        if not state.intents and state.entries - self._snapshot >= SNAPSHOT_EVERY:
            self._compact(names)

    def _compact(self, names: list[str]) -> None:
        """Write a snapshot. The one before it stays, with the entries after that, as the fallback."""
        fallback = self._snapshot
        with contextlib.suppress(FileExistsError):
            self.destination.create(file_name(self.state.entries, "snapshot"), encode(self.state, LogState()))
        self._snapshot = self.state.entries
        for kind, keep_from in (("commit", fallback + 1), ("snapshot", fallback)):
            for number in numbers(names, kind):
                if number < keep_from:
                    self.destination.delete(file_name(number, kind))

    def _stale(self, reason: str) -> OSError:
        return OSError(errno.ESTALE, reason, self.destination.path)

    def _warn(self, name: str, what: str) -> None:
        _logger.warning("%s %s", printable(self.destination.path_of(name)), what)
