"""What a `FrameReader` gives back."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from streamrec._errors import Error, printable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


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
class Bundle:
    """One or more consecutive frames. `spans` locates their payloads in `buffer`.

    `base` is the uncompressed offset of `buffer[0]`, so a frame's offset is `base + start - 12`.
    """

    buffer: NDArray[np.uint8]
    spans: NDArray[np.int64]
    base: int
    start: Position
    end: Position

    def __len__(self) -> int:
        return len(self.spans)


@dataclass(frozen=True)
class Skip:
    """Bytes that a read left out: the uncompressed range [start, end) of the file `path`.

    `end` is None where the rest of the file was left unread. `error` is what `on_error="raise"` raises.
    """

    path: str
    start: int
    end: int | None
    reason: str
    error: Error = field(compare=False, repr=False)

    def __str__(self) -> str:
        end = "the end" if self.end is None else self.end
        return printable(f"{self.path}: bytes {self.start} to {end}: {self.reason}")


class Break(NamedTuple):
    """Damage in compressed data. What is inflated after it does not continue what came before."""

    error_type: type[Error]
    reason: str
