"""Records that wait on disk, in a temporary file with no name, which even a killed process leaves nowhere."""

from __future__ import annotations

import errno
import struct
import tempfile
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec.decode._bytes import Bytes

_HEADER = struct.Struct("<qqqqI")  # The link, the numbers of keys, records and bytes, and a CRC.
_NO_KEYS: NDArray[np.uint64] = np.empty(0, np.uint64)


class Piece(NamedTuple):
    """Some records, with what a shuffle stores beside them."""

    records: Bytes
    keys: NDArray[np.uint64] = _NO_KEYS
    link: int = -1  # The offset of an earlier piece.


class Spool:
    """Pieces are appended, and then read by their offsets or all in order."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._explained(error) from None
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._file.raw.close()  # What a full disk left in the buffer is dropped.

    def append(self, piece: Piece) -> int:
        """Give the piece's offset."""
        data, edges = piece.records._packed()
        parts = [piece.keys.view(np.uint8), edges.view(np.uint8), data]
        crc = 0
        for part in parts:
            crc = _kernel.crc32c(part, crc)
        try:
            self._file.write(_HEADER.pack(piece.link, len(piece.keys), len(edges) - 1, len(data), crc))
            self._file.writelines(part.data for part in parts)
            self._file.flush()
        except OSError as error:
            raise self._explained(error) from None
        offset, self._size = self._size, self._file.tell()
        return offset

    def read(self, offset: int) -> Piece:
        self._file.seek(offset)
        link, keys, records, size, crc = _HEADER.unpack(self._file.read(_HEADER.size))
        words = 8 * (keys + records + 1)
        body = np.frombuffer(self._file.read(max(0, min(words + size, self._size - offset))), np.uint8)
        # The records get new checksums in the output, which would hide damage that happened here.
        if len(body) != words + size or _kernel.crc32c(body) != crc:
            raise self._explained(OSError(errno.EIO, "what was read differs from what was written"))
        edges = body[8 * keys : words].view(np.int64)
        return Piece(Bytes._from_packed(body[words:], edges), body[: 8 * keys].view(np.uint64), link)

    def __iter__(self) -> Iterator[Bytes]:
        offset = 0
        while offset < self._size:
            records = self.read(offset).records
            offset = self._file.tell()
            yield records

    def _explained(self, error: OSError) -> OSError:
        return OSError(error.errno, f"a temporary file in this folder failed: {error.strerror}", self._folder)
