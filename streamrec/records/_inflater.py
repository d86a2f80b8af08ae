"""The members of a compressed file, joined into one stream of inflated bytes."""

from __future__ import annotations

from collections.abc import Callable, Generator

import numpy as np

from streamrec._errors import Error, LimitError, TruncatedError
from streamrec.records._codecs import CODECS
from streamrec.records._frames import Break, Signal
from streamrec.records._members import PIPE_HISTORY, READ_SIZE, Piece, advance_to
from streamrec.records._window import Steps, Window

CUT_HINT = "Was a download or copy cut short, or a writer never closed?"

# A decoder can run past the end of a damaged member before it fails, so the search starts further back.
_LOOK_BACK = 256 << 10
_STEPS_A_CALL = 1024


class Inflater:
    """A `ByteSource` over a window of stored bytes. `on_member` gets each member's two offsets."""

    size = None
    seekable = False

    def __init__(self, raw: Window, codec: str, on_member: Callable[[int, int], None] | None = None) -> None:
        raw.history_size = PIPE_HISTORY
        self._raw = raw
        self._codec = codec
        self._on_member = on_member
        self._steps = 0
        self.seek(0)

    def seek(self, offset: int) -> None:
        """Start again: the window of stored bytes is at the member that begins at inflated `offset`."""
        self.position = offset
        self._pending = memoryview(b"")
        self._pieces = _inflate(self._raw, self._codec)

    def readinto(self, view: memoryview) -> int | Signal | Break:
        self._raw.demand = len(view)
        while not self._pending:
            self._steps += 1
            if self._steps % _STEPS_A_CALL == 0:
                return Signal.AGAIN
            piece = next(self._pieces)
            if isinstance(piece, Signal | Break):
                return 0 if piece is Signal.END else piece
            if not isinstance(piece, int):
                self._pending = memoryview(piece)
            elif self._on_member:
                self._on_member(piece, self.position)
        count = min(len(view), len(self._pending))
        # Unlike a memoryview, numpy copies without the GIL.
        np.frombuffer(view, np.uint8, count)[:] = np.frombuffer(self._pending, np.uint8, count)
        self._pending = self._pending[count:] or memoryview(b"")
        self.position += count
        return count


def _inflate(raw: Window, name: str) -> Generator[Piece | int, None, None]:
    """Yield each member's stored offset, then its pieces. Never ends: a growing file may go on."""
    codec = CODECS[name]
    looked_back = 0
    while True:
        if not raw.held:
            stall = raw.fill(1, READ_SIZE)
            if not raw.held:
                yield stall or Signal.AGAIN
                continue
        start = raw.offset
        yield start
        try:
            yield from codec.member(raw)
            continue
        except Error as error:
            damage = _describe(error, name)
        yield damage
        failed_at = raw.offset
        if codec.magic is None:
            yield from _drain(raw)
            continue
        # The allowance keeps the work linear when false members overlap.
        back = min(failed_at - start - 1, _LOOK_BACK, max(0, 4 * failed_at - looked_back))
        looked_back += back
        raw.jump(failed_at - back)
        yield from advance_to(raw, codec.magic, codec.magic_size)


def _drain(raw: Window) -> Steps[None]:
    while (yield from raw.hold(1, READ_SIZE)):
        raw.take(raw.held)
        yield Signal.AGAIN


def _describe(error: Error, codec: str) -> Break:
    if isinstance(error, TruncatedError):
        return Break(TruncatedError, f"the {codec} data ends early. {CUT_HINT}")
    state = "cannot be read" if isinstance(error, LimitError) else "is damaged"
    return Break(type(error), f"the {codec} data {state}: {error.reason}")
