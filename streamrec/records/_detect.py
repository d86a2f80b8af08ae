"""Telling from a file's first bytes how it is compressed, or what else it is."""

from __future__ import annotations

import contextlib
import re
import zlib
from typing import TYPE_CHECKING

from streamrec.records import _members
from streamrec.records._codecs import CODECS, PLAIN
from streamrec.records._header import HEADER_SIZE, payload_length, repaired_length

if TYPE_CHECKING:
    from streamrec.storage._blocking import RandomFile

PROBE_SIZE = 1024
UNKNOWN = "unknown"

_EMPTY_STREAM = re.compile(rb"\x78.\x03\0\0\0\0\x01|\x28\xb5\x2f\xfd[\x00\x20].\x01\0\0", re.DOTALL)
_DAMAGED_ZLIB = re.compile(rb"\x78[\x01\x9c\xda]...(?!\0\0\0)", re.DOTALL)
_LZMA_ALONE = re.compile(rb"\x5d\0\0..(\xff{7}|.{5}\0\0)", re.DOTALL)
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"Obj\x01": "an Avro file",
    rb"PK\x03\x04": "a zip archive",
    rb".{257}ustar": "a tar archive",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"%PDF": "a PDF document",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a NumPy array",
    rb"SQLite format 3": "an SQLite database",
    rb"SEQ[\x01-\x06]": "a Hadoop sequence file",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "a Riegeli or ArrayRecord file",
    rb"\x04\x22\x4d\x18": "lz4 data, which is not supported",
    rb"\xff\x06\0\0sNaPpY": "framed snappy data, which is not supported",
    rb"\x1f\x8b\x08": "gzip data",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"\x89?SRINDEX": "a streamrec index",
    rb"\0{12}": "zeros",
    rb"(\d+ \d+\r?\n){2}": "a text index of record offsets",
    rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]": "HTML or XML",
    rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[\[{"\d])': "JSON",
    rb"[^\0-\x08\x0e-\x1f]{4,}\Z": "text",
}


def sniff(head: bytes, *, final: bool) -> str | None:
    """A codec's name, "none" or UNKNOWN. None if more bytes are needed, which `final` rules out.

    A plain file starts with a length, which can equal any magic number. So the header's CRC comes first.
    """
    if payload_length(head) is not None:
        return PLAIN
    final = final or len(head) >= PROBE_SIZE
    if len(head) < HEADER_SIZE and not final:
        return None
    looks_plain = repaired_length(head) is not None
    is_gzip = head.startswith(_members.GZIP_MAGIC)
    if is_gzip and not looks_plain:
        return "gzip"
    if is_gzip or _members.is_zlib_header(head):
        with contextlib.suppress(zlib.error):
            start = _inflated_start(head)
            if start is None and not final:
                return None
            if not looks_plain or payload_length(start or b"") is not None:
                return "gzip" if is_gzip else "zlib"
    if looks_plain:
        return PLAIN
    if _DAMAGED_ZLIB.match(head):
        return "zlib"
    for name in ("zstd", "bz2", "xz"):
        if (magic := CODECS[name].magic) and magic.match(head):
            return name
    if _members.is_skippable_zstd_frame(head):
        return "zstd"
    if _LZMA_ALONE.match(head[:HEADER_SIZE]) and head[3:5] != b"\0\0":
        return "xz"
    return _sniff_snappy(head, final)


def _inflated_start(head: bytes) -> bytes | None:
    """The first bytes inside gzip or zlib data. None if more input is needed."""
    decompressor, start = zlib.decompressobj(32 + zlib.MAX_WBITS), b""
    for place in range(len(head)):  # Bytewise, so that later damage has no say.
        start += decompressor.decompress(head[place : place + 1])
        if len(start) >= HEADER_SIZE or decompressor.eof:
            return start
    return None


def _sniff_snappy(head: bytes, final: bool) -> str | None:
    if len(head) < 13 and not final:
        return None
    for name, block in (("snappy", head), ("hadoop-snappy", head[4:])):
        sizes = _members.snappy_sizes(block)
        if sizes is None or not sizes[1] or (block is not head and int.from_bytes(head[:4]) < sizes[1]):
            continue
        start = _unsnap_header(block[sizes[2] :], min(sizes[1], HEADER_SIZE))
        if start is None:
            return name if final else None
        if repaired_length(start) is not None or len(start) == sizes[1] < HEADER_SIZE:
            return name
    return UNKNOWN


def _unsnap_header(elements: bytes, size: int) -> bytes | None:
    """Decode the first bytes of a snappy block, which libraries only take whole. None if it needs more."""
    start, at = b"", 0
    while len(start) < size:
        if at >= len(elements):
            return None
        kind, count = elements[at] & 3, (elements[at] >> 2) + 1
        width = (max(0, count - 60), 1, 2, 4)[kind]
        operand = int.from_bytes(elements[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if at > len(elements):
            return None
        if kind == 0:
            count = operand + 1 if width else count
            start += elements[at : at + count]
            at += count
            continue
        if kind == 1:
            operand, count = operand | (count - 1) >> 3 << 8, (count - 1 & 7) + 4
        if not 0 < operand <= len(start):
            return b""
        start += (start[-operand:] * count)[:count]
    return start[:size]


def is_empty_stream(head: bytes) -> bool:
    """Whether these bytes, fewer than a header, are a whole compressed file with no records."""
    return _EMPTY_STREAM.fullmatch(head) is not None


def sniff_whole(head: bytes, path: str) -> str:
    """`sniff`, when no more bytes will come."""
    # Hadoop's empty file is also how a plain file with an empty first record starts. Only its name can tell.
    if head == bytes(4) and path.endswith(".snappy"):
        return "hadoop-snappy"
    return sniff(head, final=True) or UNKNOWN


def detect_codec(file: RandomFile) -> str:
    """The codec of an open file. What is not recognised counts as plain."""
    codec = sniff_whole(file.read_at(0, PROBE_SIZE), file.path)
    return PLAIN if codec == UNKNOWN else codec


def foreign_format(head: bytes) -> str | None:
    """What data that holds no frames appears to be."""
    return next((name for pattern, name in _FOREIGN.items() if re.match(pattern, head, re.DOTALL)), None)
