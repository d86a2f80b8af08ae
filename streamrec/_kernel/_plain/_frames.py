"""Checksums, frames and spans, in Python."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from streamrec._kernel._types import Buffer, Footers, ScanStatus, Spans

_HEADER = struct.Struct("<QI")
_CRC = struct.Struct("<I")


def _view(buffer: Buffer) -> memoryview:
    return np.frombuffer(buffer, np.uint8).data


def _window(buffer: Buffer, start: int, end: int) -> memoryview:
    view = _view(buffer)
    if not 0 <= start <= end <= len(view):
        raise ValueError(f"range {start}..{end} is outside a buffer of {len(view)} bytes")
    return view


def values_of(buffers: Sequence[Buffer], spans: Spans) -> Iterator[memoryview]:
    """Give the bytes that each span points at."""
    if spans.dtype != np.int64 or spans.shape[1:] != (3,) or not spans.flags.c_contiguous:
        raise ValueError("spans must be a C-contiguous int64 array of shape (n, 3)")
    views = [_view(buffer) for buffer in buffers]
    for row, (number, start, length) in enumerate(spans.tolist()):
        if not (0 <= number < len(views) and 0 <= start <= start + length <= len(views[number])):
            raise ValueError(f"span {row} is outside its buffer")
        yield views[number][start : start + length]


def allocate(nbytes: int) -> NDArray[np.uint8]:
    return np.empty(nbytes, np.uint8)


def keep_more(nbytes: int) -> None:
    """The twin leaves freed memory to numpy."""


def crc32c(data: Buffer, crc: int = 0) -> int:
    return int(google_crc32c.extend(crc, np.frombuffer(data, np.uint8)))


def masked_crc32c(data: Buffer) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def scan_frames(
    buffer: Buffer,
    start: int,
    end: int,
    *,
    verify: bool,
    max_record_size: int,
    max_records: int = -1,
    base: int = 0,
) -> tuple[Spans, Footers, int, ScanStatus]:
    view = _window(buffer, start, end)
    found: list[tuple[int, int, int]] = []
    footers: list[tuple[int, int]] = []

    def take_frames() -> ScanStatus:
        nonlocal start
        while len(found) != max_records:
            if end - start < 12:
                return ScanStatus.INCOMPLETE
            length, header_crc = _HEADER.unpack_from(view, start)
            if masked_crc32c(view[start : start + 8]) != header_crc:
                return ScanStatus.BAD_HEADER
            if length > max_record_size:
                return ScanStatus.TOO_LARGE
            trailer = start + 12 + length
            if trailer + 4 > end:
                return ScanStatus.INCOMPLETE
            (checksum,) = _CRC.unpack_from(view, trailer)
            if verify and masked_crc32c(view[start + 12 : trailer]) != checksum:
                return ScanStatus.BAD_PAYLOAD
            found.append((0, start + 12, length))
            start = trailer + 4
            footers.append((base + start, checksum))
        return ScanStatus.FULL

    status = take_frames()
    return np.array(found, np.int64).reshape(-1, 3), np.array(footers, np.int64).reshape(-1, 2), start, status


@functools.cache
def _crc_table() -> NDArray[np.uint32]:
    return np.array([crc32c(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.uint32)


def find_header(buffer: Buffer, start: int, end: int) -> int:
    data = np.frombuffer(_window(buffer, start, end), np.uint8)
    table = _crc_table()
    step = 256  # Grows, so that the cost follows the distance searched.
    while (count := min(step, end - start - 11)) > 0:
        crc = np.full(count, 0xFFFFFFFF, np.uint32)
        for byte in range(start, start + 8):
            crc = table[crc.astype(np.uint8) ^ data[byte : byte + count]] ^ crc >> 8
        crc = ~crc
        stored = np.ndarray(count, "<u4", data, start + 8, (1,))
        matches = np.flatnonzero((crc >> 15 | crc << 17) + np.uint32(0xA282EAD8) == stored)
        if len(matches):
            return start + int(matches[0])
        start += count
        step = min(step * 4, 1 << 16)
    return -1


def gather(buffers: Sequence[Buffer], spans: Spans) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    data = bytearray().join(values_of(buffers, spans))
    offsets = np.zeros(len(spans) + 1, np.int64)
    np.cumsum(spans[:, 2], out=offsets[1:])
    return np.frombuffer(data, np.uint8), offsets


def join_spans(parts: list[tuple[tuple[Any, ...], Spans]]) -> tuple[tuple[Any, ...], Spans]:
    given: list[Any] = []
    shifted, latest, first = [np.empty((0, 3), np.int64)], None, 0
    for buffers, spans in parts:
        if buffers is not latest:
            first, latest = len(given), buffers
            given += buffers
        if (outside := (spans[:, 0] < 0) | (spans[:, 0] >= len(buffers))).any():
            raise ValueError(f"span {outside.argmax()} is outside its buffer")
        shifted.append(spans + np.array([first, 0, 0]))
    joined = np.concatenate(shifted)
    used, firsts, places = np.unique(joined[:, 0], return_index=True, return_inverse=True)
    order = firsts.argsort()
    joined[:, 0] = order.argsort()[places]
    return tuple(given[number] for number in used[order]), joined


def write_frames(buffers: Sequence[Buffer], spans: Spans) -> NDArray[np.uint8]:
    frames = bytearray()
    for value in values_of(buffers, spans):
        frames += _HEADER.pack(len(value), masked_crc32c(len(value).to_bytes(8, "little")))
        frames += value
        frames += _CRC.pack(masked_crc32c(value))
    return np.frombuffer(frames, np.uint8)


def first_invalid_utf8(buffers: Sequence[Buffer], spans: Spans) -> int:
    for row, value in enumerate(values_of(buffers, spans)):
        try:
            str(value, "utf-8")
        except UnicodeDecodeError:
            return row
    return -1
