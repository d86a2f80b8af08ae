"""Inflating a deflate stream that cannot be read twice, without losing what precedes a cut or damage."""

from __future__ import annotations

import contextlib
import zlib


class OnePassInflater:
    """A stand-in for isal's decompressor, on zlib. It is slower, but its state can be copied.

    zlib gives every byte that precedes a cut. At damage, the failing call is repeated on a copy, a byte at
    a time. Its output is returned, and the next call raises `failure`.
    """

    def __init__(self, failure: type[Exception], *, in_gzip: bool) -> None:
        from isal import isal_zlib

        self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self._checksum = isal_zlib.crc32 if in_gzip else isal_zlib.adler32
        self._failure = failure
        self._damage: str | None = None
        self.crc = self._checksum(b"")

    @property
    def eof(self) -> bool:
        return self._stream.eof

    @property
    def needs_input(self) -> bool:
        return self._damage is None and not self._stream.unconsumed_tail

    @property
    def unused_data(self) -> bytes:
        return self._stream.unused_data

    def decompress(self, data: bytes | memoryview, max_length: int, /) -> bytes:
        if self._damage is not None:
            raise self._failure(self._damage)
        data, before = self._stream.unconsumed_tail + data, self._stream.copy()
        try:
            output = self._stream.decompress(data, max_length)
        except zlib.error as error:
            self._damage, parts = str(error), []
            with contextlib.suppress(zlib.error):
                for place in range(len(data)):
                    parts.append(before.decompress(data[place : place + 1]))
            output = b"".join(parts)
        self.crc = self._checksum(output, self.crc)
        return output
