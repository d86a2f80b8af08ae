"""What a stream or an ingest has done so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

StageName = Literal["storage", "inflate", "shuffle", "decode", "transform", "consumer"]


@dataclass(slots=True)
class StageTime:
    """Where a read's time has gone."""

    seconds: float = 0.0
    """Spent in this stage, summed over threads and over the files that were waited for at once."""
    waited: float = 0.0
    """For which this stage held the read up: the consumer waited for it, or the workers for the consumer."""


@dataclass(slots=True, kw_only=True)
class Stats:
    """Live counts. Pass one as `stats=` to watch an `ingest` while it runs."""

    records: int = 0
    """Records delivered, before any transform."""
    bytes: int = 0
    """Uncompressed size of those records, 16 bytes of framing each included.

    Where a dataset has stages, its records count as soon as they are decoded.
    """
    batches: int = 0
    """Batches delivered."""
    skips: int = 0
    """Damaged ranges, records that did not fit and quarantined files."""
    skipped_bytes: int = 0
    """Uncompressed size of the ranges that were skipped."""
    seconds: float = 0.0
    """From the start of the stream to its latest delivery or its end."""
    stages: dict[StageName, StageTime] = field(
        default_factory=lambda: {name: StageTime() for name in get_args(StageName)}, repr=False, compare=False
    )
    """The time of each stage. In `ingest`, the consumer is the sink."""

    files: int = 0
    """Files in the source."""
    files_done: int = 0
    """Files that have been read to their end."""
    files_left_out: int = 0
    """Files and folders that the default patterns kept out of the source. A folder counts as one."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The latest hundred of those, and why. A folder's path ends in a slash."""
    stored_bytes: int = 0
    """Size in storage of what there is to read, where it is known."""
    stored_bytes_read: int = 0
    """Bytes read from storage, before inflating."""
    retries: int = 0
    """Storage calls that failed and were tried again."""
    transient_faults: int = 0
    """Checksum failures that a second read cleared."""

    backlog_files: int = 0
    """Files known to hold data that has not been read yet."""
    backlog_bytes: int = 0
    """Size of the data that is known and has not been read yet."""
    lag_seconds: float = 0.0
    """How long the oldest of that data has been known."""
    unfinished: dict[str, int] = field(default_factory=dict)
    """Followed files that have ended inside a record for `tail_timeout` seconds, and that record's offset."""
    quarantined: dict[str, str] = field(default_factory=dict)
    """Files given up under `on_error="skip_file"`, and why."""
    storage_errors: dict[str, str] = field(default_factory=dict)
    """Followed paths that cannot be read or listed now, and why."""
    last_poll_time: float | None = None
    """When a followed source was last listed without failure, as `time.time()` gives it."""

    held: dict[str, str] = field(default_factory=dict)
    """Files that are not read yet, since they may still be arriving or be half of a move, and why."""
    renames: int = 0
    """Files that were recognized under a new name, and read on from where they were."""
    copies: int = 0
    """Files that were read as new, although another name held the same records."""
    rewrites: int = 0
    """Names that got other content."""
    links: int = 0
    """Hard links and unfinished downloads, whose records were read under another name."""
    files_lost: int = 0
    """Files that were removed or replaced while they had unread bytes."""
    files_changed: int = 0
    """Immutable files that changed after they were read."""
    files_cleaned: int = 0
    """Files that `after_commit` has deleted or moved."""

    error_rate: float = 0.0
    """The share of a job's recent records that were rejected, as `max_error_rate` sees it."""
    dead_letters: int = 0
    """Dead letters that have been committed."""
    dead_letter_kinds: dict[str, int] = field(default_factory=dict)
    """The number of committed dead letters of each kind."""
    uncommitted_records: int = 0
    """Read or rejected, and waiting for their commit."""
    uncommitted_bytes: int = 0
    """Size of the records that wait for their commit."""
    uncommitted_since: float | None = None
    """When the first of those was written, as `time.time()` gives it."""
    rows_written: int = 0
    """Rows that the sink has committed."""
    commits: int = 0
    """Commits that succeeded."""
    commit_seconds: float = 0.0
    """Total time that the commits took."""
    sink_retries: int = 0
    """Replays after a failure of the sink."""
    last_commit_time: float | None = None
    """When the latest commit succeeded, as `time.time()` gives it."""
