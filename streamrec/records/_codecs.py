"""The codecs and their names."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import NamedTuple

from streamrec.records import _members
from streamrec.records._window import Window

PLAIN = "none"


class Codec(NamedTuple):
    """How to inflate one member, and the first `magic_size` bytes by which to find one after damage."""

    member: Callable[[Window], Generator[_members.Piece, None, object]]
    magic: re.Pattern[bytes] | None = None
    magic_size: int = 0


CODECS = {
    "gzip": Codec(_members.gzip_member, re.compile(re.escape(_members.GZIP_MAGIC)), 3),
    "zlib": Codec(_members.zlib_stream, re.compile(rb"\x78[\x01\x5e\x9c\xda]"), 2),
    "zstd": Codec(_members.zstd_frame, re.compile(re.escape(_members.ZSTD_MAGIC)), 4),
    "bz2": Codec(_members.bz2_stream, re.compile(b"BZh[1-9]"), 4),
    "xz": Codec(_members.xz_stream, re.compile(b"\xfd7zXZ\0"), 6),
    "snappy": Codec(_members.snappy_block),
    "hadoop-snappy": Codec(_members.hadoop_snappy_block),
}

_ALIASES = {"": PLAIN, "gz": "gzip", "deflate": "zlib", "zst": "zstd", "bzip2": "bz2", "lzma": "xz"}


def normalize_compression(name: str | None) -> str:
    """The canonical name of a codec, "none" or "auto". TensorFlow's names work too."""
    if name is None:
        return PLAIN
    if not isinstance(name, str):
        raise TypeError(f"compression must be a string or None, not {type(name).__name__}")
    lowered = name.lower().replace("_", "-")
    canonical = _ALIASES.get(lowered, lowered)
    known = ("auto", PLAIN, *CODECS)
    if canonical not in known:
        raise ValueError(f"unknown compression {name!r}: choose from {', '.join(known)}")
    return canonical
