"""A line of the ledger: what was consumed of one file, and the forms in which that is stored."""

from __future__ import annotations

import math
import struct
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from streamrec.discovery._versions import version_of
from streamrec.plan._place import Place, stored, stored_count
from streamrec.plan._split import FileState, Progress
from streamrec.storage._entry import Entry, changed_at

STATES: tuple[FileState, ...] = get_args(FileState)

# A line's flags.
CUT = 1  # The file ended in bytes that could not be read.
SHARED = 2  # Another name holds the same stream of records, and may be further on in it.
LOST = 4  # The file went away before its end was read, and that has been reported.
CHANGED = 8  # An immutable file changed after it was read.
LEAVING = 16  # Clean-up may remove the file, once a commit holds this flag.
_ALL_FLAGS = 31
_NUMBERED, _GAPS, _SEALED = 32, 64, 128  # Only in rows.

# The digest is sampled after these numbers of records. A shorter file that disagrees with a sample is not
# the start of this one.
_MARKED_RECORDS = (2, 8, 64, 512)
_MARK = 0xFFFF

_COLUMNS = {
    "offset": "q", "records": "q", "last_size": "q", "last_crc": "I", "head": "Q", "digest": "Q", "size": "q",
    "state": "B", "version": "Q", "mtime": "d", "seal": "I", "marks": "Q", "changed": "I", "gone": "I",
    "device": "I", "flags": "B",
}  # fmt: skip
ROW = np.dtype([(name, "<" + code) for name, code in _COLUMNS.items()])
_ROW = struct.Struct("<" + "".join(_COLUMNS.values()))


class Line(NamedTuple):
    """Cursors store the fields in this order."""

    place: Place
    size: int | None
    state: FileState = "reading"
    # What the file looked like when its end was reached. While it looks the same, it is not opened again.
    version: int = 0
    mtime: float | None = None
    seal: int | None = None  # Compressed files: a checksum of the stored bytes that lead up to `size`.
    marks: int = 0  # Samples of the digest, 16 bits each. One that is not known is 0.
    changed: int = 0  # When the file was last written or renamed, in seconds since 1970.
    gone: int = 0  # When the name was seen to hold this content no longer, or 0.
    device: int = 0
    flags: int = 0

    @property
    def is_whole(self) -> bool:
        """Whether every byte of the file was consumed, and none was skipped as damage."""
        return self.state == "done" and not (self.flags & (CUT | CHANGED) or self.place.gaps)

    @property
    def has_unread(self) -> bool:
        """Whether the file is known to have had more than was consumed."""
        return self.state != "done" and (self.state != "reading" or self.place.offset != self.size)

    def matches(self, entry: Entry) -> bool:
        return self.version == version_of(entry.version)

    def seen_as(self, entry: Entry) -> Line:
        """The line of a file that still holds this content, and now looks like `entry`."""
        return self._replace(
            version=version_of(entry.version),
            mtime=entry.mtime,
            changed=whole_seconds(math.ceil(changed_at(entry))),
            gone=0,
            device=device_of(entry.device),
            flags=self.flags & ~(LOST | LEAVING),
        )

    def packed(self) -> bytes:
        """The line as one `ROW`."""
        offset, records, numbered, last_size, last_crc, head, digest, gaps = self.place
        flags = self.flags | numbered * _NUMBERED | gaps * _GAPS | (self.seal is not None) * _SEALED
        return _ROW.pack(
            *(offset, records, last_size, last_crc, head, digest, -1 if self.size is None else self.size),
            *(STATES.index(self.state), self.version, math.inf if self.mtime is None else self.mtime),
            *(self.seal or 0, self.marks, self.changed, self.gone, self.device, flags),
        )

    @classmethod
    def unpacked(cls, rows: Any, row: int = 0) -> Line:
        offset, records, last_size, crc, head, digest, size, state, version, mtime, seal, *rest, flags = (
            _ROW.unpack_from(rows, row * _ROW.size)
        )
        numbered, gaps = bool(flags & _NUMBERED), bool(flags & _GAPS)
        marks, changed, gone, device = rest
        return cls(
            Place(offset, records, numbered, last_size, crc, head, digest, gaps),
            None if size < 0 else size,
            STATES[state],
            version,
            None if mtime == math.inf else mtime,
            seal if flags & _SEALED else None,
            marks,
            changed,
            gone,
            device,
            flags & _ALL_FLAGS,
        )

    @classmethod
    def from_json(cls, fields: Any) -> Line:
        place, size, state, version, mtime, seal, *rest = fields
        if state not in STATES:
            raise ValueError("a file's state is unknown")
        if mtime is not None and not math.isfinite(stored(mtime, float)):
            raise ValueError("a file's time is not a number")
        place = Place.from_json(place)
        if not rest:  # Version 1 kept a file's version as text, and did not say whether it had a cut end.
            version = version_of(stored(version, str))
            is_cut = state == "done" and seal is None and place.offset != size
            rest = [0, whole_seconds(mtime or 0), 0, 0, CUT * is_cut]
        return cls(
            place,
            None if size is None else stored_count(size),
            state,
            stored_count(version, 64),
            mtime,
            None if seal is None else stored_count(seal, 32),
            *(stored_count(value, bits) for value, bits in zip(rest, (64, 32, 32, 32, 5), strict=True)),
        )


class FileProgress:
    """One file's line in a ledger."""

    __slots__ = ("_line",)

    def __init__(self, line: Line) -> None:
        self._line = line

    @property
    def offset(self) -> int:
        """Uncompressed bytes consumed."""
        return self._line.place.offset

    @property
    def records(self) -> int:
        """Records consumed, skipped ones included."""
        return self._line.place.records

    @property
    def size(self) -> int | None:
        """The size in storage when the file was last read."""
        return self._line.size

    @property
    def state(self) -> FileState | Literal["lost", "changed"]:
        flags = self._line.flags
        return "lost" if flags & LOST else "changed" if flags & CHANGED else self._line.state

    def __eq__(self, other: object) -> bool:
        return self._line == other._line if isinstance(other, FileProgress) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._line)

    def __repr__(self) -> str:
        return f"<FileProgress: {self.state}, {self.records} records, offset {self.offset}, size {self.size}>"


def are_whole(rows: NDArray[Any]) -> Any:
    """`Line.is_whole`, of many rows."""
    return (rows["state"] == STATES.index("done")) & (rows["flags"] & (CUT | CHANGED | _GAPS) == 0)


def device_of(device: int | None) -> int:
    return 0 if device is None else device % 0xFFFFFFFF + 1


def whole_seconds(time: float) -> int:
    return min(max(int(time), 0), 0xFFFFFFFF)


def with_marks(marks: int, progress: Progress) -> int:
    """A file's marks after one more step."""
    before, digests = progress.before, progress.digests
    if digests is not None and not before.gaps and before.records < _MARKED_RECORDS[-1]:
        for number, records in enumerate(_MARKED_RECORDS):
            if before.records < records <= progress.place.records:
                marks |= (digests.item(records - before.records - 1) % _MARK + 1) << 16 * number
    return marks


def agreeing_marks(one: int, other: int) -> int | None:
    """How many marks two files are known to share. It is None if any differ."""
    pairs = [(one >> shift & _MARK, other >> shift & _MARK) for shift in range(0, 64, 16)]
    known = [ours == theirs for ours, theirs in pairs if ours and theirs]
    return len(known) if all(known) else None
