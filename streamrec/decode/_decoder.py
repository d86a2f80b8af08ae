"""What every decoder does, and the two that need no format: `Payloads` and a user's function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec._errors import DecodeError, Error, LimitError
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Bytes, Column


class Misfit(Exception):
    """Payload number `row` cannot be decoded. Whoever knows where it came from calls `to_error`."""

    def __init__(
        self,
        row: int,
        feature: str | None,
        reason: str,
        error_type: type[Error] = DecodeError,
        limit: int | None = None,
        option: str | None = None,
        cause: Exception | None = None,
    ) -> None:
        super().__init__(row, feature, reason)
        self.cause = cause
        self.row = row
        self.feature = feature
        self.reason = reason
        self.error_type = error_type
        self.limit = limit
        self.option = option

    @classmethod
    def from_error(cls, row: int, feature: str | None, error: Error) -> Misfit:
        """Carry a DecodeError or LimitError that knows nothing of rows."""
        reason = error.reason if feature is None else f"feature {feature!r}: {error.reason}"
        if isinstance(error, LimitError):
            return cls(row, feature, reason, LimitError, error.limit, error.option)
        return cls(row, feature, reason)

    def to_error(self, path: str | None, offset: int | None, index: int | None) -> Error:
        """The error for the user, with the record's place."""
        error = self.error_type(self.reason, path=path, offset=offset, index=index)
        error.__cause__ = self.cause
        if isinstance(error, DecodeError):
            error.feature = self.feature
        elif isinstance(error, LimitError):
            error.limit, error.option = self.limit, self.option
        return error

    def __str__(self) -> str:
        return f"row {self.row}: {self.reason}"


class Fitted(NamedTuple):
    """The columns of the payloads that fit a decoder, and the payloads that were left out."""

    columns: dict[str, Column]
    misfits: list[Misfit]
    # For each row, the number of its payload among those that fit. Not every decoder needs or knows it.
    records: NDArray[np.int64] | None = None


class UnknownKinds(Exception):
    """The payloads have features whose kinds this read has not chosen yet. `_learn` chooses them."""


class Decoder(ABC):
    """Turns payloads into columns. It is reused, called from many threads at once, and pickles."""

    _runs_user_code: bool = False
    _one_row_per_record: bool = True
    # True if each row comes from its record alone, whatever else is in the batch. Several batches can then
    # be decoded in one call. It is not so where the records of a batch share a limit or choose the columns.
    _is_rowwise: bool = False
    _learns_kinds: bool = False
    _has_file_columns: bool = False

    @abstractmethod
    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        """The columns of `payloads`, which may be none. Raises `Misfit` for the first bad one."""

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """What this decoder reads and gives, as JSON."""

    def _decode_rows(self, payloads: Bytes) -> tuple[dict[str, Column], NDArray[np.int64] | None]:
        """The columns, and for each row the number of its payload (rising), or None if that is unknown."""
        return self._decode(payloads), np.arange(len(payloads), dtype=np.int64)

    def _decode_fitting(self, payloads: Bytes, keep_going: bool) -> Fitted:
        """Decode the payloads before the first bad one, or with `keep_going` all that are not bad.

        Raises `Misfit` for a payload that is good alone, but takes those before it past a shared limit.
        """
        try:
            columns, records = self._decode_rows(payloads)
            return Fitted(columns, [], records)
        except Misfit as first:
            misfits = self._misfits(payloads) if keep_going else [first.with_traceback(None)]
        kept = np.delete(np.arange(len(payloads) if keep_going else misfits[0].row + 1), rows_of(misfits))
        try:
            columns, records = self._decode_rows(payloads.take(kept))
        except Misfit as crowded:
            crowded.row = int(kept[crowded.row])
            raise
        return Fitted(columns, misfits, records)

    def _file_columns(self, names: list[str]) -> dict[str, Column]:
        """Columns that follow from a record's file, with a row for each name. Names start at the source."""
        return {}

    def _for_read(self, kinds: Mapping[str, str]) -> Decoder:
        """The decoder for one read. `kinds` has the stored dtypes of columns that its destination knows."""
        return self

    def _learn(self, payloads: Bytes) -> None:
        """Choose the kinds of the features that these payloads are the first to show."""
        return None

    def _doubts(self, payloads: Bytes) -> list[str]:
        """Warnings about the specs, judged by the first records of a read."""
        return []

    def _misfits(self, payloads: Bytes) -> list[Misfit]:
        """Every bad payload, in order."""
        found = []
        start, window = 0, 16
        while start < len(payloads):
            # The window grows only over good rows, which keeps the work linear however many are bad.
            try:
                self._decode(payloads[start : start + window])
            except Misfit as misfit:
                misfit.row += start
                found.append(misfit.with_traceback(None))
                start, window = misfit.row + 1, 1
            else:
                start, window = start + window, window * 2
        return found


def rows_of(misfits: list[Misfit]) -> list[int]:
    return [misfit.row for misfit in misfits]


class Payloads(Decoder):
    """Decode nothing: the records' bytes are the column `payload`."""

    _is_rowwise = True

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        return {"payload": payloads}

    def _describe(self) -> dict[str, Any]:
        return {"decoder": "payloads", "features": None}

    def __repr__(self) -> str:
        return "Payloads()"


class FunctionDecoder(Decoder):
    """A user's function from payloads to columns. Its own exceptions pass through."""

    _runs_user_code = True
    _one_row_per_record = False

    def __init__(self, function: Callable[[Bytes], Any]) -> None:
        self._function = function

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        return dict(Batch(self._function(payloads)))

    def _decode_rows(self, payloads: Bytes) -> tuple[dict[str, Column], NDArray[np.int64] | None]:
        columns = self._decode(payloads)
        row_for_row = bool(columns) and len(next(iter(columns.values()))) == len(payloads)
        return columns, np.arange(len(payloads), dtype=np.int64) if row_for_row else None

    def _misfits(self, payloads: Bytes) -> list[Misfit]:
        return []

    def _describe(self) -> dict[str, Any]:
        return {"decoder": "function", "features": None}
