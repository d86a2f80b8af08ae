"""Writing framed records to a file: compressing them in members, and noting what an index needs."""

from __future__ import annotations

import errno
import io
import struct
import zlib
from array import array
from collections import deque
from concurrent.futures import Future
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._threads import compute_pool
from streamrec.records._codecs import PLAIN
from streamrec.records._header import FRAME_OVERHEAD, HEADER_SIZE
from streamrec.records._index import Index, Stamp

MEMBER_SIZE = 1 << 20
_LARGEST_QUEUED_MEMBER = 8 * MEMBER_SIZE  # One with a huge record is compressed alone, to bound the memory.
LEVELS = {PLAIN: range(0), "gzip": range(10), "zlib": range(10), "zstd": range(1, 23)}

# TensorFlow silently drops the rest of a gzip file when a read ends just before the end of a member, so
# that the next one inflates to nothing. Its reads are multiples of _READ_UNIT, so a comment in the
# header moves a member's end out of the first _UNSAFE_END bytes of each.
_READ_UNIT = 4096
_UNSAFE_END = 64
_GZIP_HEADER = struct.Struct("<3sBIBB")


class FrameOutput:
    """Frames on their way into `file`. Members end at record boundaries and are never empty.

    The latest byte is held back until `flush` or `finish`. So what a killed process leaves behind ends
    inside a frame or a member, and no reader takes it for whole.

    With several `workers`, that many gzip members are compressed at once. The bytes written are the same.
    """

    def __init__(
        self, file: IO[bytes], codec: str, level: int | None, *, indexed: bool, workers: int = 1
    ) -> None:
        self.file = file
        self._held_back = b""
        self._codec = codec
        self._level = level
        self._indexed = indexed
        self._most_queued = workers if codec == "gzip" and workers > 1 else 0
        self._queued: deque[tuple[int, Future[bytes]]] = deque()  # Each member's start, and its body.
        self._compressor: Any = None
        self._member: list[NDArray[np.uint8]] = []
        self._member_start = self._size = self._stored_size = self._crc = 0
        self._offsets = array("q", [0])
        self._members = array("q")
        if codec == "zlib":
            self._compressor = self._deflater(zlib.MAX_WBITS)
        elif codec == "zstd":
            import zstandard

            self._compressor = zstandard.ZstdCompressor(level or 3, write_checksum=True)

    def write(self, buffers: tuple[Any, ...], spans: NDArray[np.int64]) -> None:
        """Frame and write the payloads that `spans` locates."""
        ends = self._size + np.cumsum(spans[:, 2] + FRAME_OVERHEAD)
        if self._indexed:
            self._offsets.frombytes(ends.tobytes())
        first = 0
        while first < len(spans):
            last = int(ends.searchsorted(self._member_start + MEMBER_SIZE)) + 1
            self._member.append(_kernel.write_frames(buffers, spans[first:last]))
            self._size += len(self._member[-1])
            if self._codec == PLAIN or self._size - self._member_start >= MEMBER_SIZE:
                self._end_member(self._most_queued)
            first = last

    def flush(self) -> None:
        """Hand every record to the operating system, in a form that readers can decode."""
        self._end_member()
        if self._codec == "zlib":
            self._put(self._compressor.flush(zlib.Z_SYNC_FLUSH))
        self._release()

    def finish(self) -> None:
        self._end_member()
        if self._codec == "zlib":
            self._put(self._compressor.flush())
        elif self._codec != PLAIN and not self._stored_size:
            self._put(self._with_header(self._compress(b"")))
        self._release()

    def cut_short(self) -> None:
        """End with a header that has no payload, which TensorFlow too reports as a truncated record."""
        frame = _kernel.write_frames((b"\0",), np.array([[0, 0, 1]], np.int64))
        self._member.append(frame[:HEADER_SIZE])
        self.finish()

    def index(self, sampled_crc: int) -> Index:
        offsets, members = np.array(self._offsets, np.int64), np.array(self._members, np.int64)
        return Index(
            self._codec, offsets, members.reshape(-1, 2), Stamp(self._stored_size, sampled_crc, self._crc)
        )

    def _end_member(self, most_queued: int = 0) -> None:
        """End the member, and write all but the last `most_queued` members."""
        if self._member:
            frames = (self._member[0] if len(self._member) == 1 else np.concatenate(self._member)).data
            start, self._member, self._member_start = self._member_start, [], self._size
            if most_queued and len(frames) <= _LARGEST_QUEUED_MEMBER:
                self._queued.append((start, compute_pool.submit(self._compress, frames)))
            else:
                self._put_queued(0)
                self._put_member(start, frames if self._codec == PLAIN else self._compress(frames))
        self._put_queued(most_queued)

    def _put_queued(self, most_left: int) -> None:
        while len(self._queued) > most_left:
            start, body = self._queued.popleft()
            self._put_member(start, body.result())

    def _put_member(self, start: int, body: bytes | memoryview) -> None:
        if self._indexed and self._codec in ("gzip", "zstd"):
            self._members.extend((self._stored_size, start))
        self._put(self._with_header(body))

    def _compress(self, frames: bytes | memoryview) -> bytes:
        """For gzip, all of a member but its header, which depends on the member's place in the file."""
        if self._codec != "gzip":
            compressed: bytes = self._compressor.compress(frames)
            return compressed
        from isal import isal_zlib

        deflater = self._deflater(-zlib.MAX_WBITS)
        trailer = struct.pack("<II", isal_zlib.crc32(frames), len(frames) & 0xFFFFFFFF)
        return b"".join((deflater.compress(frames), deflater.flush(), trailer))

    def _with_header(self, body: bytes | memoryview) -> bytes | memoryview:
        if self._codec != "gzip":
            return body
        end = self._stored_size + _GZIP_HEADER.size + len(body)
        is_unsafe = (end - 1) % _READ_UNIT < _UNSAFE_END and end > _READ_UNIT
        comment = b" " * _UNSAFE_END + b"\0" if is_unsafe else b""
        header = _GZIP_HEADER.pack(b"\x1f\x8b\x08", 0x10 if comment else 0, 0, 0, 0xFF)
        return b"".join((header, comment, body))

    def _deflater(self, window_bits: int) -> Any:
        if self._level is not None:
            return zlib.compressobj(self._level, wbits=window_bits)
        from isal import isal_zlib

        return isal_zlib.compressobj(wbits=window_bits)

    def _put(self, data: bytes | memoryview) -> None:
        self._stored_size += len(data)
        if self._indexed:
            self._crc = _kernel.crc32c(data, self._crc)
        if data:
            self._write_all(self._held_back)
            self._write_all(memoryview(data)[:-1])
            self._held_back = bytes(data[-1:])

    def _release(self) -> None:
        self._write_all(self._held_back)
        self._held_back = b""
        self.file.flush()

    def _write_all(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            count = self.file.write(rest)
            if not isinstance(self.file, io.RawIOBase):  # Only unbuffered files write in part.
                return
            if not count:
                raise BlockingIOError(errno.EAGAIN, "the file takes no more bytes without blocking")
            rest = rest[count:]
