"""CRC-32C arithmetic, so that the parts of one tensor can be checked on different threads."""

from __future__ import annotations

import functools

_POLYNOMIAL = 0x82F63B78  # Bits are reflected: the top one stands for x^0.
_ONE = 1 << 31


def mask(crc: int) -> int:
    """The form in which files hold a CRC."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def combine(first: int, second: int, second_size: int) -> int:
    """The CRC of two byte strings joined, from the CRC of each."""
    return _multiply(first, _shift(second_size)) ^ second if first else second


@functools.lru_cache(maxsize=256)
def _shift(size: int) -> int:
    """x^(8 * size) modulo the polynomial: the factor by which `size` more bytes move a CRC."""
    if size <= 1:
        return _ONE >> 8 * size
    half = _shift(size // 2)
    return _multiply(_multiply(half, half), _shift(size % 2))


def _multiply(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = left << 1 & 0xFFFFFFFF
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product
