"""How far one file has been read, with the means to recognise what was read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

FileState = Literal["reading", "done", "unfinished", "quarantined"]


class Place(NamedTuple):
    """A boundary between frames. Cursors store the fields in this order."""

    offset: int = 0
    records: int = 0
    numbered: bool = True  # False where `records` is not the next record's true index.
    last_size: int = 0  # Of the frame that ends here; 0 if there is none, or it was not read.
    last_crc: int = 0
    # Only ledgers keep the rest.
    head: int = 0  # The digest after the first good frame; 0 before it.
    digest: int = 0  # Over the offset and checksum of each good frame so far.
    gaps: bool = False  # Whether damage was skipped on the way.


@dataclass(frozen=True, slots=True)
class FileProgress:
    """One file's line in a ledger."""

    _place: Place
    size: int | None
    """The size in storage when the file was last looked at."""
    state: FileState = "reading"
    # What the file looked like when its end was reached. While it looks the same, it is not opened again.
    _version: str = ""
    _mtime: float | None = None
    _seal: int | None = None  # Compressed files: a checksum of the stored bytes that lead up to `size`.

    @property
    def offset(self) -> int:
        """Uncompressed bytes consumed."""
        return self._place.offset

    @property
    def records(self) -> int:
        """Records consumed, skipped ones included."""
        return self._place.records
