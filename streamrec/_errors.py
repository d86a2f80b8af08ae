"""Error types. Each says what went wrong and, as attributes, where."""

from __future__ import annotations


def printable(text: str) -> str:
    """Escape control codes, so that names and file content stay text in terminals and logs."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Error(Exception):
    """The root of streamrec's errors. Failures of storage stay `OSError`.

    `path` is the file, `offset` the start of the frame in uncompressed bytes, and `index` the record's
    number in its file, from 0. Each is None where it is not known. `reason` is the message without them.
    """

    def __init__(
        self, reason: str, *, path: str | None = None, offset: int | None = None, index: int | None = None
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = path
        self.offset = offset
        self.index = index

    def __str__(self) -> str:
        if self.path is None and "Traceback (most recent call last):\n" in self.reason:
            # A DataLoader raises a worker's error again, with the whole traceback as its message.
            return "\n".join(map(printable, self.reason.split("\n")))
        numbers = (("record", self.index), ("offset", self.offset))
        place = " at ".join(f"{label} {value}" for label, value in numbers if value is not None)
        return printable(": ".join(part for part in (self.path, place, self.reason) if part))


class DataLossError(Error):
    """Stored bytes are missing or wrong."""


class TruncatedError(DataLossError):
    """The data ends too early."""


class CorruptError(DataLossError):
    """A checksum fails, or the bytes are not in the expected format."""


class DecodeError(Error):
    """Intact bytes do not hold what was asked for. `feature` names the part, where there is one."""

    def __init__(
        self,
        reason: str,
        *,
        feature: str | None = None,
        path: str | None = None,
        offset: int | None = None,
        index: int | None = None,
    ) -> None:
        super().__init__(reason, path=path, offset=offset, index=index)
        self.feature = feature


class LimitError(Error):
    """The input is past a stated `limit`. `option` names the argument that raises it, if one does."""

    def __init__(
        self,
        reason: str,
        *,
        limit: int | None = None,
        option: str | None = None,
        path: str | None = None,
        offset: int | None = None,
        index: int | None = None,
    ) -> None:
        super().__init__(reason, path=path, offset=offset, index=index)
        self.limit = limit
        self.option = option


class CursorError(Error, ValueError):
    """A cursor cannot be read, or belongs to another read."""


class SinkError(Error):
    """A destination refuses the job: it has another writer, another schema or a damaged log."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


class ForkedError(Error, RuntimeError):
    """A forked process cannot use a library that its parent already has."""


def forked_error(parent_has: str, path: str) -> ForkedError:
    return ForkedError(
        f"this process was forked from one that had {parent_has}, whose threads do not survive a fork: "
        "start it with 'spawn' or 'forkserver', as in DataLoader(..., multiprocessing_context='spawn')",
        path=path,
    )
