"""A Delta table's own log, as the last step of publishing a commit.

The commit log stays the record of what is committed, and it alone holds the cursor. Each entry with parts
becomes one Delta transaction, which carries the writer's name and the entry's number. Whoever publishes
looks that number up first and commits through the same snapshot of the table, so of two writers that
publish one entry, the second either sees it or conflicts.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from streamrec._errors import Error, SinkError, printable
from streamrec._extras import needs_extra
from streamrec.commit._commit_log_format import LogState
from streamrec.commit._delta_storage import delta_storage_options
from streamrec.commit._destination import Destination
from streamrec.commit._destination_folder import sync_path
from streamrec.storage._upload import retried
from streamrec.storage._urls import as_url, display, is_url

_T = TypeVar("_T")
_logger = logging.getLogger("streamrec")

DELTA_FORMAT = "delta.parquet"
TARGET_SIZE = 128 << 20  # Compaction makes no file larger than this.
_SMALL_FILES = 16  # A partition is compacted once this many of its files are worth merging.
_COMPACT_EVERY = 8  # Commits.
_COMPACT_SECONDS = 10.0  # Partitions that do not get their turn in this time wait for the next round.
_REFUSED = re.compile(r"40[13] (Unauthorized|Forbidden)|Permission denied|necessary privileges")
_OS_ERROR = re.compile(r"os error ([0-9]+)")


def import_deltalake() -> Any:
    with needs_extra("delta", "Delta Lake"):
        import deltalake
    return deltalake


class DeltaLog:
    """One writer's view of a table. Every method blocks."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._is_local = not is_url(destination.location)
        self._app_id = destination.log_folder.removeprefix("_")
        self._table: Any = None
        self._options: dict[str, str] | None = None
        self._durable_version: int | None = None
        self._commits = 0

    def live_files(self) -> list[str]:
        return self._use(lambda table: sorted(table.file_uris()) if table else [])

    def check(self, state: LogState) -> None:
        """Raise SinkError if the table and this writer's commit log do not belong together."""
        exists, version = self._use(lambda table: (table is not None, self._version_in(table)))
        if version > state.entries:
            reason = (
                "the table has rows that this writer's commit log does not know, so going on could repeat"
                f" records. Restore {self._destination.log_folder}/, or use another destination"
            )
            raise SinkError(reason, path=self._destination.path)
        if state.parts and not exists:
            raise self._log_is_gone()

    def fit(self, schema: Any, partition_by: Sequence[str]) -> None:
        """Create the table, or add to it what it lacks of an Arrow schema. Raises SinkError if it differs."""
        deltalake = import_deltalake()
        wanted = deltalake.Schema.from_arrow(schema)

        def attempt(table: Any) -> None:
            if table is None:
                create = deltalake.DeltaTable.create
                create(self._uri(), wanted, "ignore", list(partition_by), storage_options=self._options)
            elif missing := self._missing_fields(table, wanted, partition_by):
                table.alter.add_columns(missing)
            else:
                return
            # Another writer may have got there first, with other columns.
            attempt(self._latest())

        self._use(attempt)
        self._make_durable()

    def holds(self, state: LogState) -> bool:
        """Whether the table has taken in the commit that `state` ends with."""
        return self._use(self._version_in) >= state.entries

    def add(self, state: LogState, check_latest: Callable[[], None]) -> None:
        """Take in the parts of the last commit, unless that has been done. `check_latest` may raise."""
        deltalake, now = import_deltalake(), int(time.time() * 1000)
        actions = [
            deltalake.transaction.AddAction(path, size, details["partition"], now, True, details["stats"])
            for path, size, details in ((file.path, file.size, file.details) for file in state.intents)
            if details
        ]
        mark = deltalake.CommitProperties(
            app_transactions=[deltalake.Transaction(self._app_id, state.entries)]
        )

        def attempt(table: Any) -> None:
            if table is None:
                raise self._log_is_gone()
            if self._version_in(table) < state.entries:
                check_latest()  # A table can be set to forget the marks of writers that have long been idle.
                partition_by = table.metadata().partition_columns
                table.create_write_transaction(
                    actions, "append", table.schema(), partition_by, commit_properties=mark
                )
                # A clean-up frees old versions. A writer that was frozen can take one, which nobody reads.
                if not self._shows(state):
                    raise OSError(
                        errno.EBUSY, "its log was cleaned up during a commit", self._destination.path
                    )

        if actions:
            self._use(attempt)
            self._commits += 1
            self._make_durable()

    def compact(self) -> None:
        """Merge small files, now and then. A failure only leaves them for the next time."""
        if self._commits % _COMPACT_EVERY != 1:
            return
        deadline = time.monotonic() + _COMPACT_SECONDS
        try:
            for partition, size in self._use(_merges):
                if time.monotonic() > deadline:
                    break
                with self._errors():
                    self._merge(self._latest(), partition, size)
        except (OSError, SinkError) as error:
            is_race = isinstance(error, OSError) and error.errno == errno.EBUSY
            _logger.log(
                logging.DEBUG if is_race else logging.WARNING, "not compacted: %s", printable(str(error))
            )

    def _merge(self, table: Any, partition: Mapping[str, Any], size: int) -> None:
        before = set(table.file_uris())
        filters = [(name, "=", _partition_text(value)) for name, value in partition.items()]
        table.optimize.compact(filters or None, target_size=size, max_concurrent_tasks=1)
        if self._is_local:
            for path in set(table.file_uris()) - before:
                sync_path(path)
                sync_path(os.path.dirname(path))
            self._make_durable()

    def _shows(self, state: LogState) -> bool:
        """Whether readers see the last commit: by its mark, or by its parts if the table keeps no marks."""
        table = self._latest()
        if table is None:
            raise self._log_is_gone()
        names = tuple(os.path.basename(file.path) for file in state.intents if file.details)
        return self._version_in(table) >= state.entries or any(
            uri.endswith(names) for uri in table.file_uris()
        )

    def _version_in(self, table: Any) -> int:
        return int((table and table.transaction_version(self._app_id)) or 0)

    def _missing_fields(self, table: Any, wanted: Any, partition_by: Sequence[str]) -> list[Any]:
        metadata, present = table.metadata(), {field.name.lower(): field for field in table.schema().fields}
        problems = []
        if metadata.partition_columns != list(partition_by):
            problems.append(f"it is partitioned by {metadata.partition_columns}, not {list(partition_by)}")
        for name, value in metadata.configuration.items():
            if name.startswith("delta.constraints.") or (
                name == "delta.columnMapping.mode" and value != "none"
            ):
                problems.append(f"it has the property {name}, which this sink does not heed")
        for field in present.values():
            if not field.nullable or any(key.startswith("delta.") for key in field.metadata):
                problems.append(f"its column {field.name!r} has a rule that this sink does not heed")
        for field in wanted.fields:
            found = present.get(field.name.lower(), field)
            if found.name != field.name or _type_of(found) != _type_of(field):
                types = (
                    f"{found.name!r} is {_type_of(found)}, and the job's {field.name!r} is {_type_of(field)}"
                )
                problems.append(f"its column {types}")
        if problems:
            raise SinkError(f"the table does not fit: {'; '.join(problems)}", path=self._destination.path)
        return [field for field in wanted.fields if field.name.lower() not in present]

    def _make_durable(self) -> None:
        """deltalake syncs nothing on a disk, and the commit log must not get ahead of the table's."""
        if not self._is_local:
            return
        latest, folder = self._use(lambda table: table.version()), self._destination.path_of("_delta_log")
        first = max(latest - 100, 0) if self._durable_version is None else self._durable_version + 1
        names = [
            f"{n:020}.{kind}" for n in range(first, latest + 1) for kind in ("json", "checkpoint.parquet")
        ]
        for name in (*names, "_last_checkpoint", ".", ".."):
            with contextlib.suppress(FileNotFoundError):
                sync_path(os.path.join(folder, name))
        self._durable_version = latest

    def _use(self, call: Callable[[Any], _T]) -> _T:
        """Call with the latest snapshot, or None if there is no table. Conflicts are tried again."""

        def attempt() -> _T:
            with self._errors():
                return call(self._latest())

        return retried(attempt)

    def _latest(self) -> Any:
        deltalake = import_deltalake()
        options = None if self._is_local else delta_storage_options(self._destination.location)
        if self._table is not None and options == self._options:  # They change when credentials are renewed.
            self._table.update_incremental()
            return self._table
        self._table, self._options = None, options
        if self._destination.names("_delta_log") if self._is_local else True:
            with contextlib.suppress(deltalake.exceptions.TableNotFoundError):
                self._table = deltalake.DeltaTable(self._uri(), storage_options=options)
        return self._table

    def _uri(self) -> str:
        return Path(self._destination.path).as_uri() if self._is_local else self._destination.path

    def _log_is_gone(self) -> SinkError:
        reason = "its _delta_log is gone, and its commit log says that it had rows. Restore it, or start anew"
        return SinkError(reason, path=self._destination.path)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Raise deltalake's errors as OSError or SinkError, without secrets."""
        exceptions, path = import_deltalake().exceptions, self._destination.path
        try:
            yield
            return
        except (exceptions.DeltaError, OSError) as error:
            self._table = None
            if isinstance(error, Error) or getattr(error, "filename", None):
                raise
            text = re.sub(r"\x1b\[[0-9;]*m", "", " ".join(str(error).split()))
            is_conflict = isinstance(error, exceptions.CommitFailedError)
            is_lasting = isinstance(error, exceptions.DeltaProtocolError | exceptions.SchemaMismatchError)
        if not self._is_local:
            # A server's reply can quote keys that came from anywhere.
            text = as_url(self._destination.location).options.hidden_in(text.partition("<?xml")[0])
            text = re.sub(r"\w+://[^\s\"]+", lambda url: display(url[0]), text.partition("<Error")[0])
        system_error = _OS_ERROR.search(text) if self._is_local else None
        number = int(system_error[1]) if system_error else errno.EBUSY if is_conflict else errno.EIO
        if number in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
            text += ". Delta needs hard links, which mounts of buckets lack: give the bucket's URL"
        elif not is_lasting:
            raise OSError(errno.EACCES if _REFUSED.search(text) else number, f"deltalake: {text}", path)
        raise SinkError(f"deltalake: {text}", path=path)


def _type_of(field: Any) -> str:
    return json.dumps(json.loads(field.type.to_json()), sort_keys=True)


def _partition_text(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _merges(table: Any) -> list[tuple[dict[str, Any], int]]:
    """Each partition that is worth compacting, the fullest first, and the size of the file to make.

    A file is merged only with files that together are at least as large. So each rewrite doubles the file
    that a row is in, and a trickle of commits never rewrites the same large file again and again.
    """
    import pyarrow as pa

    files = pa.table(table.get_add_actions())
    names = table.metadata().partition_columns
    partitions = files["partition"].to_pylist() if names and len(files) else [{}] * len(files)
    sizes = defaultdict(list)
    for partition, size in zip(partitions, files["size_bytes"].to_pylist(), strict=True):
        if size < TARGET_SIZE // 2:
            sizes[tuple(partition.items())].append(size)
    merges = []
    for key, its_sizes in sizes.items():
        its_sizes.sort()
        count, total = _SMALL_FILES, sum(its_sizes[:_SMALL_FILES])
        while count < len(its_sizes) and its_sizes[count] <= total:
            count, total = count + 1, total + its_sizes[count]
        if count <= len(its_sizes):
            merges.append((count, dict(key), min(total, TARGET_SIZE)))
    return [(partition, size) for _, partition, size in sorted(merges, key=lambda merge: -merge[0])]
