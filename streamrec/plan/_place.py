"""A place in one file, with the means to recognise what was read up to it."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamrec._kernel import Footers

_T = TypeVar("_T")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Place(NamedTuple):
    """A boundary between frames. Cursors store the fields in this order."""

    offset: int = 0
    records: int = 0
    numbered: bool = True  # False where `records` is not the next record's true index.
    last_size: int = 0  # Of the frame that ends here; 0 if there is none, or it was not read.
    last_crc: int = 0
    # Only ledgers keep the rest.
    head: int = 0  # The digest after the first good frame; 0 before it.
    digest: int = 0  # Over the offset and checksum of each good frame so far.
    gaps: bool = False  # Whether damage was skipped on the way.

    def after_gap(self, offset: int, records: int, numbered: bool) -> Place:
        """The place behind damage that starts here."""
        return Place(offset, records, numbered, head=self.head, digest=self.digest, gaps=True)

    @classmethod
    def from_json(cls, fields: Any) -> Place:
        offset, records, numbered, last_size, last_crc, head, digest, gaps = fields
        if stored_count(last_size) > stored_count(offset):
            raise ValueError("a frame starts before its file")
        checks = stored_count(last_crc, 32), stored_count(head, 64), stored_count(digest, 64)
        return cls(
            offset, stored_count(records), stored(numbered, bool), last_size, *checks, stored(gaps, bool)
        )


def origin(offset: int) -> Place:
    """Where a read with this `offset` option starts in a file."""
    return Place(offset, numbered=offset == 0)


def digest_terms(footers: Footers) -> NDArray[np.uint64]:
    """What each frame adds to its file's digest. Ledgers store the sums, so this must never change."""
    ends, checksums = footers.view(np.uint64).T
    mixed = (ends * _ODD + checksums) * _ODD
    terms: NDArray[np.uint64] = (mixed ^ (mixed >> np.uint64(32))) * _ODD
    return terms


def stored(value: object, kind: type[_T]) -> _T:
    """A value from a cursor's JSON, which may have been damaged."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def stored_count(value: object, bits: int = 62) -> int:
    number = stored(value, int)
    if not 0 <= number < 1 << bits:
        raise ValueError("a number is out of range")
    return number
