"""Files that are read at any offset, by calls that block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import TracebackType
from typing import Self

from streamrec.storage._buffered import Buffer
from streamrec.storage._retry import Policy, retrying_blocking

_READ_STEP = 1 << 20


class RandomFile(ABC):
    """An open file that many threads may read at once. `size` is the one it had when opened."""

    path: str
    size: int

    @abstractmethod
    def _read_some(self, offset: int, view: memoryview) -> int:
        """One try. Gives 0 only at the end."""

    @abstractmethod
    def close(self) -> None: ...

    def readinto_at(self, offset: int, view: Buffer) -> int:
        """Fill `view`. The count is short only at the end of the file."""
        target = memoryview(view)
        target = target.cast("B") if target.nbytes else memoryview(b"")
        done = 0

        def read_on() -> int:
            return self._read_some(offset + done, target[done:])

        while done < len(target) and (count := retrying_blocking(read_on, Policy(), self.path)):
            done += count
        return done

    def read_at(self, offset: int, size: int) -> bytes:
        """`size` bytes, or those up to the end. A size from damaged data allocates no more than exists."""
        parts = []
        while size > 0:
            buffer = bytearray(min(size, self.size - offset + 1 if offset <= self.size else _READ_STEP))
            count = self.readinto_at(offset, buffer)
            parts.append(memoryview(buffer)[:count])
            if count < len(buffer):
                break
            offset, size = offset + count, size - count
        return b"".join(parts)

    def as_input(self) -> BlockingInput:
        return BlockingInput(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


class BlockingInput:
    """A position in a `RandomFile`, read like an `Input` but never giving None."""

    seekable = True
    slow = False

    def __init__(self, file: RandomFile) -> None:
        self._file = file
        self.position = 0
        self.size: int | None = file.size

    def readinto(self, view: Buffer) -> int:
        count = self._file.readinto_at(self.position, view)
        self.position += count
        return count

    def seek(self, offset: int) -> None:
        self.position = offset
