"""What a `FrameReader` gives back."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamrec import _kernel
from streamrec._errors import Error, printable

if TYPE_CHECKING:
    from streamrec._kernel import Footers, Spans


class Signal(enum.Enum):
    """An answer that carries no data."""

    INPUT = "await the input's fill(), then call again"
    AGAIN = "a bounded amount of work was done: call again"
    REACHED = "pass_over has arrived"
    END = "the data ends cleanly here"
    UNFINISHED = "a growing file ends inside a frame, member or trailer"


class Position(NamedTuple):
    """A frame's uncompressed offset, and how many frames precede it, damaged ones included.

    `numbered` is False once `records` is not the frame's true index in its file.
    """

    offset: int = 0
    records: int = 0
    numbered: bool = True


@dataclass(slots=True, eq=False)
class Frames:
    """Consecutive frames that have been checked, from the uncompressed offset `start` on.

    `spans` locates their payloads in `buffers`, and `footers` has where each frame ends, with its CRC.
    """

    buffers: tuple[Any, ...]
    spans: Spans
    footers: Footers
    start: int

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def stop(self) -> int:
        return self.footers.item(-1, 0) if len(self.spans) else self.start

    def joined(self, following: Frames) -> Frames:
        """These frames, and those that start where they stop."""
        buffers, spans = _kernel.join_spans(
            [(self.buffers, self.spans), (following.buffers, following.spans)]
        )
        footers = np.concatenate([self.footers, following.footers])
        return Frames(buffers, spans, footers, self.start)

    def without_first(self) -> Frames:
        return Frames(self.buffers, self.spans[1:], self.footers[1:], self.footers.item(0, 0))

    def before(self, offset: int) -> Frames:
        """The frames that start before `offset`."""
        if self.stop <= offset:
            return self
        count = int(self.footers[:, 0].searchsorted(offset)) + 1 if self.start < offset else 0
        return Frames(self.buffers, self.spans[:count], self.footers[:count], self.start)


@dataclass(frozen=True)
class Skip:
    """Bytes that a read left out: the uncompressed range [start, end) of the file `path`.

    `end` is None where the rest of the file was left unread. `error` is what `on_error="raise"` raises.
    `payload` has the bytes of a record that was intact, and did not fit.
    """

    path: str
    start: int
    end: int | None
    reason: str
    error: Error = field(compare=False, repr=False)
    payload: bytes | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        end = "the end" if self.end is None else self.end
        return printable(f"{self.path}: bytes {self.start} to {end}: {self.reason}")


class Break(NamedTuple):
    """Damage in compressed data. What is inflated after it does not continue what came before."""

    error_type: type[Error]
    reason: str
