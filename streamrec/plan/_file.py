"""The one state of a file that a plan is dealing with. A file that has no `File` has only its line.

    news -> QUEUED -> EXAMINING -> READING -> (nothing), UNFINISHED or QUARANTINED
               ^          |           |
               +------ WAITING <------+        for a verdict of `Wait`, or after a failure

News moves a file from WAITING, UNFINISHED, QUARANTINED and MISSING to QUEUED. In the other phases it is
only noted, and looked at when the phase ends. A file that goes away with unread bytes is MISSING, until it
turns up under another name or is reported as lost. One that clean-up is removing is LEAVING.
"""

from __future__ import annotations

import enum
import time
from dataclasses import dataclass

import anyio

from streamrec.storage._entry import Entry


class Clock:
    """The time that every wait of a plan goes by. It is compared with the times of files."""

    def now(self) -> float:
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)


clock = Clock()


class Phase(enum.Enum):
    QUEUED = enum.auto()
    EXAMINING = enum.auto()
    WAITING = enum.auto()
    READING = enum.auto()
    UNFINISHED = enum.auto()
    QUARANTINED = enum.auto()
    MISSING = enum.auto()
    LEAVING = enum.auto()


@dataclass(slots=True)
class File:
    entry: Entry  # As it was last seen.
    phase: Phase
    since: float  # When the news came.
    still_since: float
    unread: int = 0  # An estimate, in stored bytes.
    is_gone: bool = False  # It has vanished in a phase that must end first.

    # While it waits, or is missing.
    due: float = 0
    not_before: float = 0  # News does not end the wait before this time.
    failures: int = 0
    damage: tuple[int, float] | None = None  # The file's size when damage was seen, and when.
    tail: tuple[int, float] | None = None  # The offset of an unfinished record, and since when.
    original: str = ""  # The key of the line that it may be a copy of.
    copy_since: float | None = None
    proven: tuple[str, str] | None = None  # A version of it, and the file that began with all of that.

    # What is known of its content.
    head: int = 0
    digest: int = 0  # Of a part that it has.
    marks: int = 0
    flags: int = 0
