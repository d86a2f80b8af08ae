"""Writing a commit log: commits, recovery and compaction.

A file is first made durable as a spool beside the log. The entry that names it is the commit point: from
then on, this writer or any later one can only finish publishing it. So a visible part is never taken back,
and a stale writer has nothing to publish but what its successor would publish too.

A versioned bucket would keep each spool for ever, so there a commit of one part is a direct upload. Its
entry only proposes the new cursor, and the commit point is the conditional creation of the part. A successor
that finds no part creates a blank one, without rows, which shuts out an upload that is merely late.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from streamrec._checks import without_none
from streamrec._errors import SinkError, printable
from streamrec.commit import _dead_letters
from streamrec.commit._commit_log_format import SPOOL_NAME, Intent, LogState, encode, is_publishable
from streamrec.commit._commit_log_reader import file_name, load, numbers, unlogged_part, visible_parts
from streamrec.commit._delta_log import DELTA_FORMAT, DeltaLog
from streamrec.commit._destination import Checksum, Destination, Spool
from streamrec.commit._destination_lock import WriterLock
from streamrec.pipeline._cursor import Cursor
from streamrec.storage._urls import is_url

_logger = logging.getLogger("streamrec")
_new_destinations = logging.getLogger("streamrec.destinations")

SNAPSHOT_EVERY = 32
_VANISHED = "this job's last commit is not in the log; is the destination still mounted?"


@dataclass
class NewFile:
    """A spool that has all its bytes, and its place in the destination. It may be finished or not.

    With a `path` it goes exactly there. Without, it becomes the next part, in `folder`. `blank` gives a part
    of the same format without rows, and `details` are what a Delta table's log says of the part.
    """

    spool: Spool
    path: str | None = None
    folder: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)
    blank: Callable[[], bytes] | None = None


class Enclosure(NamedTuple):
    """What a job adds to a sink's commit, whatever the format."""

    letters: Sequence[_dead_letters.DeadLetter] = ()
    replay: Mapping[str, Any] | None = None
    source: Mapping[str, Any] | None = None


class CommitLog:
    """One job's hold on a destination. Methods block; after any failure, `open` must come next."""

    def __init__(
        self, destination: Destination, format: str, lock: WriterLock, *, create: bool = True
    ) -> None:
        self.destination = destination
        self.state = LogState(id=secrets.token_hex(4), format=format)
        self.table = DeltaLog(destination) if format == DELTA_FORMAT else None
        self.enclosure = Enclosure()  # For the next commit.
        self._lock = lock
        self._may_create = create
        self._was_open = False
        self._has_warned_of_versions = False
        self._snapshot = 0
        self._direct: Spool | None = None

    def open(self, give_up: threading.Event) -> None:
        """Take the lock, load the log, and finish or clear away what the last writer left."""
        destination, self.enclosure = self.destination, Enclosure()
        self._drop_direct()
        self._lock.release()  # First, since on some mounts a folder goes with its last file.
        if not (self._may_create or self._was_open or numbers(destination.names(destination.log_folder))):
            reason = "it has no commit log, and create is off. Is this the right place, and is it mounted?"
            raise SinkError(reason, path=destination.path)
        destination.prepare(create=not self.state.entries)
        self._lock.acquire(give_up)
        state, self._snapshot, torn, names = load(destination)
        self._adopt(state)
        self._was_open = True
        if torn:
            name = file_name(destination, state.entries + 1, "commit")
            self._warn(name, "is an unfinished commit, and is dropped")
            self._lock.check()
            destination.delete(name)
        spools = set(filter(SPOOL_NAME.fullmatch, names))
        if state.intents:
            self._recover(spools)
        elif spools and not self._lock.is_certain:
            self._append()  # Their writer may only be slow. With this number taken, it cannot commit them.
        for spool in spools:
            destination.delete(destination.in_log(spool))

    def close(self) -> None:
        self._drop_direct()
        self._lock.release()

    def is_outage(self, error: Exception) -> bool:
        """Whether `error` means that files of an open log went missing, as when a mount is lost."""
        return self._was_open and isinstance(error, FileNotFoundError)

    def new_spool(self, scratch_folder: str | None = None) -> Spool:
        return self.destination.spool(
            self.destination.in_log(f"{secrets.token_hex(8)}.spool"), scratch_folder
        )

    def commit(self, cursor: Cursor, files: Sequence[NewFile] = (), **changes: Any) -> None:
        """Store `cursor`, `files`, the enclosure, and any new `schema`, `columns` and `layout`.

        `publish` must follow.
        """
        (letters, replay, source), self.enclosure = self.enclosure, Enclosure()
        changes |= without_none(replay=replay, source=source)
        if letters:
            files = [*files, self._letter_file(letters)]
            changes["letter_files"] = self.state.letter_files + 1
        intents, parts = [], self.state.parts
        for file in files:
            path = file.path
            if path is None:
                path, parts = f"{file.folder}/{self.state.part_name(parts)}".lstrip("/"), parts + 1
            if not is_publishable(path):
                raise ValueError(f"{path!r} is not a path that a commit may write")
            if self.destination.exists(path):
                self._lock.check()
                raise unlogged_part(self.destination, path)
            intents.append(
                Intent(path, file.spool.name.rpartition("/")[2], *file.spool.checksum, file.details)
            )
        if len({intent.path for intent in intents}) < len(intents):
            raise ValueError("two files of one commit have the same path")
        if (
            self.destination.keeps_deleted
            and len(files) == 1
            and replay is None  # It would stand even if the upload were called off.
            and files[0].blank
            and not files[0].spool.closed
        ):
            self._direct = files[0].spool
            direct = intents[0]._replace(spool="", blank=files[0].blank())
            self._append(proposed=cursor, intents=(direct,), parts=parts, **changes)
        else:
            self._store_spools([file.spool for file in files])
            self._append(cursor=cursor, intents=tuple(intents), parts=parts, **changes)

    def publish(self) -> None:
        """Make the files of the last commit visible."""
        if not self.state.intents:
            return
        if self._direct is None:
            for intent in self.state.intents:
                self._move(intent)
        else:
            try:
                self._direct.finish_as(self.state.intents[0].path, self._check_latest)
            except FileExistsError as error:
                raise self._stale("another writer has called off this commit") from error
            self._drop_direct()
        self._confirm()

    def _letter_file(self, letters: Sequence[_dead_letters.DeadLetter]) -> NewFile:
        with self.new_spool() as spool:
            spool.write(_dead_letters.encode(letters))
            spool.finish()
        return NewFile(spool, _dead_letters.file_path(self.state, self.state.letter_files))

    def _store_spools(self, spools: list[Spool]) -> None:
        if spools and self.destination.keeps_deleted and not self._has_warned_of_versions:
            self._has_warned_of_versions = True
            self._warn(
                self.destination.log_folder,
                "will keep a deleted copy of the files of each commit that has several, since the bucket"
                " keeps versions. Give this prefix a lifecycle rule that expires noncurrent versions",
            )
        try:
            for spool in spools:
                if not spool.closed:
                    spool.finish()
        except OSError:
            for spool in spools:
                with contextlib.suppress(OSError):
                    spool.close()
            with contextlib.suppress(OSError):  # What stays goes when the log is next opened.
                for spool in spools:
                    self.destination.delete(spool.name)
            raise
        for spool in spools:  # Once it is committed, a missing spool passes for a part that was consumed.
            if not self.destination.exists(spool.name):
                raise self._stale(f"{spool.name} was deleted before its commit")

    def _drop_direct(self) -> None:
        direct, self._direct = self._direct, None
        if direct is not None:
            direct.close()

    def _adopt(self, state: LogState) -> None:
        destination, known = self.destination, self.state
        if state.entries < known.entries:
            # A mount may only be showing an old view. A bucket has really gone back, as to a backup.
            if not is_url(destination.location) or state.cursor is None or state.id != known.id:
                raise self._stale(_VANISHED)
            self._warn(
                destination.log_folder, "has lost commits that the store confirmed; writing them again"
            )
        if known.entries and state.id != known.id:
            raise SinkError("its commit log was replaced while this job ran", path=destination.path)
        if state.entries and state.format != known.format:
            reason = f"it holds the format {state.format!r}, not {known.format!r}; use another destination"
            raise SinkError(reason, path=destination.path)
        if self.table is not None:
            self.table.check(state)
        elif state.entries and not state.layout:
            if destination.exists(state.part_name(state.parts)):
                raise unlogged_part(destination, state.part_name(state.parts))
        elif not self._was_open or state.entries < known.entries:
            for path, part in visible_parts(destination):
                if not state.entries or (part["id"] == state.id and int(part["number"]) >= state.parts):
                    raise unlogged_part(destination, path)
            if not state.entries and "_delta_log" in destination.names():
                raise SinkError("it is a Delta table; write to it with the Delta sink", path=destination.path)
        if state.entries:
            self.state = state
        elif not self._was_open:
            path = printable(destination.path_of(destination.log_folder))
            _new_destinations.info("%s has no commit: this is a new destination", path)

    def _recover(self, spools: set[str]) -> None:
        """Finish the last commit, or call it off if it was a direct upload that did not arrive."""
        state = self.state
        if self.table is None or not self.table.holds(
            state
        ):  # Once in a table, a part may be compacted away.
            for intent in state.intents:
                if intent.spool:
                    self._recover_spooled(intent, spooled=intent.spool in spools)
                elif not self._has_arrived(intent):
                    self._append(intents=(), proposed=None, blanks=(*state.blanks, state.parts - 1))
                    return
        self._confirm()

    def _has_arrived(self, direct: Intent) -> bool:
        """Settle a direct upload for good: either its part is there, or a blank one takes the name."""
        self._check_latest()
        with contextlib.suppress(FileExistsError):
            self.destination.create(direct.path, direct.blank)
        found = self.destination.checksum(direct.path)
        if found == direct.checksum:
            return True
        if found != Checksum.of(direct.blank):
            raise self._mismatch(direct.path)
        self._warn(direct.path, "did not arrive. It stays without rows, and they go into the next part")
        return False

    def _recover_spooled(self, intent: Intent, *, spooled: bool) -> None:
        spool = self.destination.in_log(intent.spool)
        found = self.destination.checksum(intent.path)
        if found == intent.checksum:
            return
        if not spooled and found is None:
            if self.table is not None and intent.details:
                self._check_latest()
                reason = "this file is committed, and was deleted before the table took it in"
                raise SinkError(reason, path=self.destination.path_of(intent.path))
            self._warn(intent.path, "is committed and gone; it is taken as removed by a consumer")
            return
        kept = self.destination.checksum(spool) if spooled else found
        if kept is None:
            raise self._stale("another writer is publishing the last commit")
        if kept != intent.checksum:
            raise self._mismatch(spool if spooled else intent.path)
        if found is not None:
            self._warn(intent.path, "was left torn, and is written again")
            self._lock.check()
            self.destination.delete(intent.path)
        self._move(intent)

    def _move(self, intent: Intent) -> None:
        spool = self.destination.in_log(intent.spool)
        self._lock.check()
        self.destination.move(spool, intent.path)
        # A successor may have found the copy half made and deleted it. Then it needs the spool.
        self._lock.check()
        self.destination.delete(spool)

    def _confirm(self) -> None:
        state = self.state
        if self.table is not None:
            self.table.add(state, self._check_latest)
        # With an entry after it, damage to the commit can never pass for a torn write.
        self._append(
            intents=(), proposed=None, cursor=state.cursor if state.proposed is None else state.proposed
        )

    def _append(self, **changes: Any) -> None:
        destination, state = self.destination, replace(self.state, entries=self.state.entries + 1, **changes)
        self._lock.check()
        latest = (file_name(destination, self.state.entries, kind) for kind in ("commit", "snapshot"))
        if self.state.entries and not any(map(destination.exists, latest)):
            raise self._stale(_VANISHED)
        try:
            destination.create(file_name(destination, state.entries, "commit"), encode(state, self.state))
        except FileExistsError as error:
            raise self._stale("another writer has committed") from error
        # Compaction frees old numbers, so a create alone does not show that this writer is the latest.
        names = destination.names(destination.log_folder)
        listed = numbers(names)
        if max(listed, default=0) > state.entries or state.entries in numbers(names, "snapshot"):
            raise self._stale("another writer has committed")
        if self.state.entries and self.state.entries not in listed:
            raise self._stale(_VANISHED)
        self.state = state
        if not state.intents and state.entries - self._snapshot >= SNAPSHOT_EVERY:
            self._compact(names)

    def _check_latest(self) -> None:
        self._lock.check()
        if max(numbers(self.destination.names(self.destination.log_folder)), default=0) != self.state.entries:
            raise self._stale("another writer has committed")

    def _compact(self, names: list[str]) -> None:
        """Write a snapshot. The one before it stays, with the entries after that, as the fallback."""
        destination, fallback = self.destination, self._snapshot
        with contextlib.suppress(FileExistsError):
            name = file_name(destination, self.state.entries, "snapshot")
            destination.create(name, encode(self.state, LogState()))
        self._snapshot = self.state.entries
        for kind, keep_from in (("commit", fallback + 1), ("snapshot", fallback)):
            for number in numbers(names, kind):
                if number < keep_from:
                    destination.delete(file_name(destination, number, kind))

    def _stale(self, reason: str) -> OSError:
        return OSError(errno.ESTALE, reason, self.destination.path)

    def _mismatch(self, name: str) -> SinkError:
        reason = "this file does not match the size and checksum in its commit"
        return SinkError(reason, path=self.destination.path_of(name))

    def _warn(self, name: str, what: str) -> None:
        _logger.warning("%s %s", printable(self.destination.path_of(name)), what)
