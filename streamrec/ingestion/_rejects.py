"""The records that a job's reader rejects: watching their share, and making dead letters of them."""

from __future__ import annotations

import logging
from collections import deque
from datetime import UTC, datetime

from streamrec._errors import DataLossError, LimitError
from streamrec._options import Options
from streamrec.commit._dead_letters import DeadLetter, LetterKind
from streamrec.records._frames import Skip

_log = logging.getLogger("streamrec")

RECENT_RECORDS = 1000  # The share is taken over the latest batches that hold this many records.
FEWEST_RECORDS = 100  # Fewer are counted as this many, so that a bad first record is not a rate of 100%.
_LONGEST_REASON = 2000  # An exception's text can hold a whole record.


class ErrorRateExceeded(LimitError):
    """More of the recent records were rejected than `max_error_rate` allows."""


class Rejects:
    """The skips of one pass over a source. The reader gives each to `note`, just before its batch."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._limit = options.max_error_rate if options.skips_records else 1.0
        self._noted: list[Skip] = []
        self._recent: deque[tuple[int, int]] = deque()  # Each batch's records, and how many were rejected.
        self._records = self._rejected = 0

    def note(self, skip: Skip) -> None:
        self._noted.append(skip)

    @property
    def rate(self) -> float:
        return self._rejected / max(self._records, FEWEST_RECORDS)

    def allows(self, rejected: int, accepted: int) -> bool:
        return rejected <= self._limit * (rejected + accepted)

    def take(self, accepted: int) -> list[Skip]:
        """The skips that came with a batch of `accepted` records. Raises if they are too many."""
        skips, self._noted = self._noted, []
        if skips or accepted:
            self._count(accepted + len(skips), len(skips))
        if skips and self.rate > self._limit:
            last = skips[-1]
            reason = (
                f"{self._rejected:,} of the latest {self._records:,} records were rejected, more than"
                f" max_error_rate={self._limit:g} allows. This is the last of them: {last.reason}"
            )
            raise ErrorRateExceeded(
                reason, option="max_error_rate", path=last.path, offset=last.start, index=last.error.index
            ) from last.error
        for skip in skips:
            if self._options.on_skip:
                self._options.on_skip(skip)
            elif self._options.on_error != "dead_letter":  # Those are logged with their commit.
                _log.warning("skipped %s", skip)
        return skips

    def _count(self, records: int, rejected: int) -> None:
        self._recent.append((records, rejected))
        self._records, self._rejected = self._records + records, self._rejected + rejected
        while self._records - self._recent[0][0] >= RECENT_RECORDS:
            records, rejected = self._recent.popleft()
            self._records, self._rejected = self._records - records, self._rejected - rejected


def letter_of(skip: Skip) -> DeadLetter:
    kind: LetterKind = "misfit" if skip.error.__cause__ is None else "exception"
    if isinstance(skip.error, DataLossError | LimitError):
        kind = "damage" if isinstance(skip.error, DataLossError) else "limit"
    return DeadLetter(
        path=skip.path,
        offset=skip.start,
        end=skip.end,
        kind=kind,
        reason=skip.reason[:_LONGEST_REASON],
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        payload=skip.payload,
    )
