"""A sliding view of a byte stream. Filled bytes are never overwritten, so bundles can share its buffers."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec.records._frames import Break, Signal

_T = TypeVar("_T")
# Work that pauses by yielding what the reader should answer meanwhile.
Steps = Generator[Signal, None, _T]

_SMALLEST_GUESS = 16 << 10
_DISCARD_SIZE = 1 << 20
_READ_PAST = 1 << 10
_EMPTY = np.empty(0, np.uint8)


class ByteSource(Protocol):
    """A storage input, or an inflater. `readinto` gives a count, 0 at the end, None if it must be filled.

    An input that `lends` also has `lend`, as `storage._buffered.ReadAhead` describes.
    """

    @property
    def position(self) -> int: ...
    @property
    def size(self) -> int | None: ...
    @property
    def seekable(self) -> bool: ...
    def seek(self, offset: int, /) -> object: ...
    def readinto(self, view: memoryview, /) -> int | Signal | Break | None: ...


class Window:
    """Holds `buffer[lo:hi]`, the unconsumed bytes. `buffer[0]` is at offset `base` of the stream."""

    def __init__(self, source: ByteSource, *, growing: bool = False) -> None:
        self.source = source
        self.growing = growing
        self.buffer: NDArray[np.uint8] = _EMPTY
        self.base = self.lo = self.hi = 0
        self.barrier: Signal | Break | None = None  # What ends the data at `hi`, once known.
        self.history_size = 0  # Consumed bytes to keep where the source cannot seek.
        self.demand = 0  # If these bytes are compressed: how many inflated ones are wanted now.
        self._view = _EMPTY.data
        self._history: deque[NDArray[np.uint8]] = deque()
        self._history_held = 0
        self._received = 0

    @property
    def offset(self) -> int:
        return self.base + self.lo

    @property
    def held(self) -> int:
        return self.hi - self.lo

    @property
    def borrows(self) -> bool:
        """Whether the source's own memory serves as the buffers."""
        return getattr(self.source, "lends", False)

    def peek(self, count: int, skip: int = 0) -> memoryview:
        """Up to `count` held bytes, after the first `skip`."""
        start = self.lo + skip
        return self._view[start : min(start + count, self.hi)]

    def take(self, count: int) -> memoryview:
        """Consume up to `count` held bytes."""
        data = self.peek(count)
        self.lo += len(data)
        return data

    def fill(self, needed: int, wanted: int) -> Signal | Break | None:
        """Read until `wanted` bytes are held, or `needed` if more would take a copy. Says what stopped it."""
        while self.hi - self.lo < wanted:
            if self.barrier is not None:
                return self.barrier
            if self.hi < len(self._view):
                pass
            elif not self.borrows:
                self._move_to_new_buffer(wanted)
            elif (lent := self.source.lend(self.held, wanted)) is not None:  # type: ignore[attr-defined]
                self.base, self.lo, self.hi = self.offset, 0, len(lent)
                self._use(lent)
                continue
            elif self.held >= needed:
                break
            else:  # Only what lies across two of the source's pieces is copied.
                self._move_to_new_buffer(needed)
            count = self.source.readinto(self._view[self.hi : self.lo + wanted])
            if count is None:
                return Signal.INPUT
            if isinstance(count, Signal):
                return count
            if isinstance(count, Break):
                self.barrier = count
            elif count:
                self.hi += count
                self._received += count
                if self.hi == len(self._view) and self.lo and self.hi - self.lo >= needed:
                    break
            elif self.growing:
                return Signal.END
            else:
                self.barrier = Signal.END
        return None

    def hold(self, needed: int, wanted: int = 0) -> Steps[bool]:
        """Wait until `needed` bytes are held. False if a barrier comes first."""
        while self.held < needed:
            stall = self.fill(needed, max(needed, wanted))
            if self.held >= needed:
                break
            if self.barrier is not None:
                return False
            if isinstance(stall, Signal):
                yield Signal.UNFINISHED if stall is Signal.END else stall
        return True

    def advance(self, offset: int, *, patient: bool = True) -> Steps[bool]:
        """Consume bytes up to `offset`. False if the data stops first. Only the patient wait for growth."""
        # Landing a byte short proves that the data gets there.
        if self.source.seekable and (landing := min(offset, self.source.size or 0) - 1) > self.offset:
            self.jump(landing)
        while True:
            self.take(offset - self.offset)
            if self.offset >= offset:
                return True
            stall = self.fill(1, min(offset - self.offset + _READ_PAST, _DISCARD_SIZE))
            if self.held:
                if self.held < offset - self.offset:
                    yield Signal.AGAIN
            elif self.barrier is not None or (not patient and stall in (Signal.END, Signal.UNFINISHED)):
                return False
            elif isinstance(stall, Signal):
                yield Signal.UNFINISHED if stall is Signal.END else stall

    def can_return_to(self, offset: int) -> bool:
        return self.source.seekable or offset >= self.base - self._history_held

    def jump(self, offset: int) -> None:
        """Go to an offset that is in the buffer, in the history, or that the source can seek."""
        if self.base <= offset <= self.base + self.hi:
            self.lo = offset - self.base
        elif self.source.seekable:
            self.source.seek(offset)
            self.restart(offset)
        else:
            parts = [self.buffer[: self.hi]]
            while self.base > offset:
                parts.append(self._history.pop())
                self.base -= len(parts[-1])
                self._history_held -= len(parts[-1])
            self._use(np.concatenate(parts[::-1]))
            self.lo, self.hi = offset - self.base, len(self.buffer)

    def restart(self, offset: int) -> None:
        """Forget what is held: the source's next byte is at `offset`."""
        self._use(_EMPTY)
        self.base, self.lo, self.hi = offset, 0, 0
        self.barrier = None
        self._received = 0

    def _use(self, buffer: NDArray[np.uint8]) -> None:
        self.buffer, self._view = buffer, buffer.data

    def _move_to_new_buffer(self, wanted: int) -> None:
        # `wanted` may come from a length field, so only the size hint or real bytes justify an allocation.
        held, size = self.held, self.source.size
        if size is not None and (remaining := size - self.source.position) >= 0:
            justified = held + remaining + 1  # The spare byte lets us see the end.
        else:
            justified = max(2 * max(self._received, held), _SMALLEST_GUESS)
        if self.history_size and self.lo and not self.source.seekable:
            self._remember(self.buffer[: self.lo])
        carried = self._view[self.lo : self.hi]
        self._use(_kernel.allocate(min(wanted, justified)))
        self._view[:held] = carried
        self.base, self.lo, self.hi = self.base + self.lo, 0, held

    def _remember(self, consumed: NDArray[np.uint8]) -> None:
        self._history.append(consumed)
        self._history_held += len(consumed)
        while self._history_held - len(self._history[0]) >= self.history_size:
            self._history_held -= len(self._history.popleft())
