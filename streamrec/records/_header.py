"""The frame: u64 length, masked CRC of the length, payload, masked CRC of the payload."""

from __future__ import annotations

import functools
import struct

from streamrec import _kernel

HEADER_SIZE = 12
FOOTER_SIZE = 4
FRAME_OVERHEAD = HEADER_SIZE + FOOTER_SIZE

_HEADER = struct.Struct("<QI")
_MASK_DELTA = 0xA282EAD8
_ABSURD_LENGTH = 1 << 40


def payload_length(header: bytes | bytearray | memoryview) -> int | None:
    """The length in the header that `header` begins with, or None if there is no valid one."""
    if len(header) < HEADER_SIZE:
        return None
    length, crc = _HEADER.unpack_from(header)
    return int(length) if _kernel.masked_crc32c(header[:8]) == crc else None


def claimed_length(header: bytes | memoryview) -> int:
    """The length in a header that has been checked already."""
    return int(_HEADER.unpack_from(header)[0])


def payload_is_intact(frame: bytes | memoryview) -> bool:
    """Whether a whole frame's payload matches its CRC."""
    return _kernel.masked_crc32c(frame[HEADER_SIZE:-4]) == int.from_bytes(frame[-4:], "little")


def repaired_length(header: bytes | memoryview) -> int | None:
    """The length in a header that has at most one wrong byte, else None."""
    if len(header) < HEADER_SIZE:
        return None
    length, stored = _HEADER.unpack_from(header)
    difference = _kernel.masked_crc32c(header[:8]) ^ stored
    if difference.to_bytes(4, "little").count(0) < 3:
        rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
        unmasked = (rotated << 15 | rotated >> 17) & 0xFFFFFFFF
        wrong_bits = _one_byte_faults().get(unmasked ^ _kernel.crc32c(header[:8]))
        if wrong_bits is None:
            return None
        length ^= wrong_bits
    return int(length) if length < _ABSURD_LENGTH else None


@functools.cache
def _one_byte_faults() -> dict[int, int]:
    # A CRC is linear: how it changes depends on the flipped bits alone, whatever the length was.
    clean = _kernel.crc32c(bytes(8))
    faults = (bits << shift for shift in range(0, 64, 8) for bits in range(1, 256))
    return {_kernel.crc32c(fault.to_bytes(8, "little")) ^ clean: fault for fault in faults}
