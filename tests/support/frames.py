"""TFRecord bytes made without the product, and the corpus's digests."""

import hashlib
import struct

import google_crc32c
import numpy as np


def masked_crc(data):
    crc = google_crc32c.value(bytes(data))
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def frames(payloads):
    return b"".join(map(frame, payloads))


def flip(data, position, bits=1):
    return data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :]


def digest(values):
    """Digest a numeric array, or an iterable of byte strings."""
    if isinstance(values, np.ndarray | np.generic) and values.dtype != object:
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]
    items = values.flat if isinstance(values, np.ndarray) else values
    return hashlib.sha256(b"".join(struct.pack("<Q", len(item)) + item for item in items)).hexdigest()[:16]
