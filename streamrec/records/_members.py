"""Decoders for one member of each codec: a gzip member, a zstd frame, a snappy block, and so on.

Each is a generator that consumes a `Window` of stored bytes and yields inflated bytes in bounded steps.
What it yields before it fails does not depend on how a file's bytes were chunked.
"""

from __future__ import annotations

import contextlib
import functools
import re
import struct
import zlib
from collections.abc import Callable, Generator
from typing import Protocol, cast

from streamrec._errors import CorruptError, LimitError, TruncatedError
from streamrec.records._frames import Break, Signal
from streamrec.records._one_pass import OnePassInflater
from streamrec.records._window import Steps, Window

Piece = bytes | memoryview | Signal | Break
Pieces = Generator[Piece, None, None]

READ_SIZE = 256 << 10
MAX_DICTIONARY_SIZE = 1 << 27
MAX_SNAPPY_BLOCK_SIZE = (1 << 30) + (1 << 20)
GZIP_MAGIC = b"\x1f\x8b\x08"
PIPE_HISTORY = 2 << 20  # The stored bytes of a pipe that can be read again.
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_OUTPUT_STEP = 512 << 10
_SMALL_FEED = 16 << 10
_LARGE_FEED = 128 << 10
_JOINED_FEED = 3 * _LARGE_FEED
_JOINED_OUTPUT = 4 * _OUTPUT_STEP
_ZLIB_FEED = 4 << 10  # Inflates to 4 MiB at most.
_HAND_OVER = PIPE_HISTORY - _LARGE_FEED
_ZERO = re.compile(b"\0")
_NOT_ZERO = re.compile(b"[^\0]")


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes | memoryview, max_length: int, /) -> bytes: ...


class _CutStream(TruncatedError):
    def __init__(self, delivered: int) -> None:
        super().__init__("ends early")
        self.delivered = delivered


def _require(raw: Window, count: int) -> Steps[None]:
    if not (yield from raw.hold(count, READ_SIZE)):
        raw.take(count)
        raise TruncatedError("ends early")


def _take(raw: Window, count: int) -> Steps[memoryview]:
    yield from _require(raw, count)
    return raw.take(count)


def _discard(raw: Window, count: int) -> Steps[None]:
    while count := count - len(raw.take(count)):
        yield Signal.AGAIN
        yield from _require(raw, 1)


def _expect(raw: Window, magic: bytes) -> Steps[None]:
    for byte in magic:  # One at a time, so that a little junk is not taken for a cut header.
        if (yield from _take(raw, 1))[0] != byte:
            raise CorruptError("other bytes stand where a member should start")


def advance_to(raw: Window, pattern: re.Pattern[bytes], width: int) -> Steps[bool]:
    """Consume what precedes the next match, which is `width` bytes long. False if there is none."""
    while (yield from raw.hold(width, READ_SIZE)):
        searched = raw.peek(READ_SIZE)
        if match := pattern.search(searched):
            raw.take(match.start())
            return True
        raw.take(len(searched) - width + 1)
        yield Signal.AGAIN
    raw.take(width)
    return False


def _await_feed(raw: Window, count: int) -> Steps[bool]:
    """False if the data has ended.

    How far isal gets before damage depends on the size of its feeds. So a file, which may be read again
    to resume, is fed the same pieces however its bytes arrive. A pipe is fed what has come.
    """
    while raw.source.seekable and raw.held < count:
        stall = raw.fill(count, max(count, READ_SIZE))
        if stall is Signal.END:
            break
        if stall is Signal.INPUT and raw.held < count:
            yield stall
    return (yield from raw.hold(1, READ_SIZE))


@functools.cache
def _recycle_outputs() -> None:
    """glibc maps fresh pages for each large `bytes`, until it has seen a larger block freed."""
    bytes(2 * _JOINED_OUTPUT)


def _pump(
    raw: Window,
    create: Callable[[], _Decompressor],
    failure: type[Exception],
    one_pass: Callable[[], _Decompressor] | None = None,
) -> Generator[Piece, None, tuple[_Decompressor, int]]:
    """Run a decompressor to the end of its stream. Returns it, and the inflated size.

    A failing call discards its output, good records included. So after a failure the stream is decoded
    again, and the input of that call is fed a byte at a time. A pipe cannot go back that far in a long
    stream, so there `one_pass`, which needs no second try, takes over while the start can still be reached.

    Each call costs time with the GIL, so in a file several are joined into one, as far as there is demand
    for their output. They end only where single calls would. If one fails, the stream is first decoded again
    with single calls, so that the demand does not change what comes before the damage.
    """
    _recycle_outputs()
    start = fed_at = raw.offset
    delivered = 0
    suspect: int | None = None
    may_join, joins = raw.source.seekable, False
    while True:
        decompressor, produced = create(), 0
        try:
            while not decompressor.eof:
                if one_pass and not raw.source.seekable and raw.offset - start > _HAND_OVER:
                    create, one_pass = one_pass, None
                    decompressor, produced = create(), 0
                    raw.jump(start)
                fed_at = raw.offset
                # Small feeds lose less where there is no second try, and small members leave less to copy.
                large = fed_at - start >= _SMALL_FEED and raw.can_return_to(start)
                count = _LARGE_FEED if large else _SMALL_FEED
                if suspect is not None:
                    count = max(1, min(count, suspect - fed_at))
                elif joins or (
                    may_join and fed_at - start > _JOINED_FEED and raw.demand > _JOINED_OUTPUT // 2
                ):
                    count, joins = _JOINED_FEED, True
                if raw.held < count and not (yield from _await_feed(raw, count)):
                    raise _CutStream(delivered)
                data: bytes | memoryview = raw.take(count)
                while True:
                    limit = _OUTPUT_STEP - produced % _OUTPUT_STEP
                    if joins and raw.demand > limit:
                        limit += (min(raw.demand, _JOINED_OUTPUT) - limit) // _OUTPUT_STEP * _OUTPUT_STEP
                    output = decompressor.decompress(data, limit)
                    produced += len(output)
                    if produced > delivered:
                        yield memoryview(output)[delivered - produced :]
                        delivered = produced
                    else:
                        yield Signal.AGAIN if len(data) > 1 or len(output) == limit else b""
                    if decompressor.eof or (len(output) < limit and decompressor.needs_input):
                        break
                    data = b""
        except failure as error:
            if suspect is not None or not raw.can_return_to(start):
                raise CorruptError(str(error)) from error
            if not joins:
                suspect = fed_at
            may_join = joins = False
            raw.jump(start)
        else:
            raw.jump(raw.offset - len(decompressor.unused_data))
            return decompressor, produced


def _deflate_stream(raw: Window, *, in_gzip: bool) -> Generator[Piece, None, tuple[int, int]]:
    """Returns the checksum that the wrapper calls for, and the inflated size."""
    from isal import igzip_lib

    flag = igzip_lib.DECOMP_GZIP_NO_HDR if in_gzip else igzip_lib.DECOMP_ZLIB_NO_HDR
    failure = cast("type[Exception]", igzip_lib.IsalError)
    start = raw.offset
    try:
        decompressor, size = yield from _pump(
            raw,
            lambda: igzip_lib.IgzipDecompressor(flag),
            failure,
            lambda: OnePassInflater(failure, in_gzip=in_gzip),
        )
    except _CutStream as cut:
        if raw.can_return_to(start):
            yield from _last_bytes(raw, start, cut.delivered)
        raise
    return cast("OnePassInflater", decompressor).crc, size  # Both kinds have it.


def _last_bytes(raw: Window, start: int, delivered: int) -> Pieces:
    """isal decodes up to three literals at once, so at a cut it may keep back two bytes that zlib gives."""
    end, decompressor = raw.offset, zlib.decompressobj(-zlib.MAX_WBITS)
    raw.jump(start)
    with contextlib.suppress(zlib.error):
        while raw.offset < end and (yield from raw.hold(1, READ_SIZE)):
            output = decompressor.decompress(raw.take(min(_ZLIB_FEED, end - raw.offset)))
            yield output[delivered:]
            delivered = max(0, delivered - len(output))
    yield from raw.advance(end)


def _pass_text(raw: Window, crc: int) -> Steps[int]:
    """Consume a zero-terminated text, and extend `crc` over it."""
    while True:
        yield from _require(raw, 1)
        end = _ZERO.search(raw.peek(READ_SIZE))
        crc = zlib.crc32(raw.take(end.end() if end else READ_SIZE), crc)
        if end:
            return crc
        yield Signal.AGAIN


def gzip_member(raw: Window) -> Pieces:
    yield from _expect(raw, GZIP_MAGIC)
    fixed = yield from _take(raw, 7)
    flags, header_crc = fixed[0], zlib.crc32(fixed, zlib.crc32(GZIP_MAGIC))
    if flags & 0xE0:
        raise CorruptError("a member's header has unknown flags")
    if flags & 0x04:
        length = bytes((yield from _take(raw, 2)))
        header_crc = zlib.crc32(
            length + (yield from _take(raw, int.from_bytes(length, "little"))), header_crc
        )
    for has_text in (flags & 0x08, flags & 0x10):
        if has_text:
            header_crc = yield from _pass_text(raw, header_crc)
    if flags & 0x02 and int.from_bytes((yield from _take(raw, 2)), "little") != header_crc & 0xFFFF:
        raise CorruptError("a member's header does not match its checksum")
    crc, size = yield from _deflate_stream(raw, in_gzip=True)
    if struct.unpack("<II", (yield from _take(raw, 8))) != (crc, size & 0xFFFFFFFF):
        raise CorruptError("a member's checksum or length is wrong")


def is_zlib_header(data: bytes | memoryview) -> bool:
    return (
        len(data) >= 2 and data[0] & 0x8F == 8 and not data[1] & 0x20 and (data[0] << 8 | data[1]) % 31 == 0
    )


def zlib_stream(raw: Window) -> Pieces:
    if not is_zlib_header((yield from _take(raw, 2))):
        raise CorruptError("other bytes stand where a stream should start")
    checksum, _ = yield from _deflate_stream(raw, in_gzip=False)
    if int.from_bytes((yield from _take(raw, 4)), "big") != checksum:
        raise CorruptError("a stream's checksum is wrong")


def bz2_stream(raw: Window) -> Pieces:
    import bz2

    yield from _pump(raw, bz2.BZ2Decompressor, OSError)


def xz_stream(raw: Window) -> Pieces:
    import lzma

    if raw.peek(1)[0] == 0:  # The format allows padding between streams.
        padding = raw.peek(READ_SIZE)
        end = _NOT_ZERO.search(padding)
        raw.take(end.start() if end else len(padding))
        return
    try:
        yield from _pump(
            raw, lambda: lzma.LZMADecompressor(memlimit=MAX_DICTIONARY_SIZE + (1 << 20)), lzma.LZMAError
        )
    except CorruptError as error:
        if "limit" in error.reason:
            raise LimitError(f"its dictionary is over the limit of {MAX_DICTIONARY_SIZE} bytes") from error
        raise


def is_skippable_zstd_frame(data: bytes | memoryview) -> bool:
    return data[1:4] == b"\x2a\x4d\x18" and data[0] >> 4 == 5


def zstd_frame(raw: Window) -> Pieces:
    """Feeds one block a call. That bounds the output, and a bad block takes no good one with it."""
    import zstandard

    yield from raw.hold(4, READ_SIZE)
    if is_skippable_zstd_frame(raw.peek(4)):
        yield from _discard(raw, int.from_bytes((yield from _take(raw, 8))[4:], "little"))
        return
    yield from _expect(raw, ZSTD_MAGIC)
    try:
        header = ZSTD_MAGIC + (yield from _take(raw, 1))
        header += yield from _take(raw, zstandard.frame_header_size(header) - len(header))
        parameters = zstandard.get_frame_parameters(header)
        if parameters.window_size > MAX_DICTIONARY_SIZE:
            raise LimitError(f"its window is over the limit of {MAX_DICTIONARY_SIZE} bytes")
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        decompressor.decompress(header)
        last = False
        while not last:
            yield from _require(raw, 3)
            fields = int.from_bytes(raw.peek(3), "little")
            last, repeats_one_byte, size = bool(fields & 1), fields >> 1 & 3 == 1, fields >> 3
            if size > zstandard.BLOCKSIZE_MAX:
                raise CorruptError("a block's size is impossible")
            yield decompressor.decompress((yield from _take(raw, 3 + (1 if repeats_one_byte else size))))
        if parameters.has_checksum:
            decompressor.decompress((yield from _take(raw, 4)))
    except zstandard.ZstdError as error:
        raise CorruptError(str(error)) from error
    if not decompressor.eof:
        raise CorruptError("a frame does not end after its last block")


def snappy_sizes(data: bytes | memoryview) -> tuple[int, int, int] | None:
    """Read `u32 stored size | varint inflated size`: both sizes and where they end, if they can be true."""
    stored, inflated = int.from_bytes(data[:4], "big"), 0
    for place, byte in enumerate(data[4:9]):
        inflated |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            possible = place < stored <= 32 + inflated + inflated // 6 and inflated <= 22 * stored
            return (stored, inflated, 5 + place) if possible else None
    return None


def snappy_block(raw: Window) -> Generator[Piece, None, int]:
    """TensorFlow's SNAPPY. Returns the block's inflated size."""
    import cramjam

    yield from _require(raw, 5)
    yield from _require(raw, 4 + min(5, int.from_bytes(raw.peek(4), "big")))
    sizes = snappy_sizes(raw.peek(9))
    if sizes is None:
        raise CorruptError("a block's size is impossible")
    stored, inflated, _ = sizes
    if inflated > MAX_SNAPPY_BLOCK_SIZE:
        raise LimitError(f"a block of {inflated} bytes is over the limit of {MAX_SNAPPY_BLOCK_SIZE}")
    block = (yield from _take(raw, 4 + stored))[4:]
    try:
        yield memoryview(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        yield Break(CorruptError, f"the snappy data is damaged: {error}")
    return inflated


def hadoop_snappy_block(raw: Window) -> Pieces:
    """A total inflated size, then blocks like TensorFlow's that add up to it."""
    remaining = int.from_bytes((yield from _take(raw, 4)), "big")
    while remaining > 0:
        remaining -= yield from snappy_block(raw)
    if remaining:
        raise CorruptError("a block is longer than its header says")
