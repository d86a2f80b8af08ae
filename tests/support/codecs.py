"""Compressed record files as other producers write them, made without the product."""

import bz2
import gzip
import lzma
import struct
import zlib

import cramjam
import zstandard


def in_pieces(compress, data, size):
    """One member for every `size` bytes, whatever the record boundaries are."""
    return b"".join(compress(data[start : start + size]) for start in range(0, len(data), size))


def snappy_block(data):
    block = bytes(cramjam.snappy.compress_raw(data))
    return struct.pack(">I", len(block)) + block


def hadoop_block(data):
    return struct.pack(">I", len(data)) + in_pieces(snappy_block, data, 1 << 18)


def bgzf_block(data):
    deflater = zlib.compressobj(wbits=-15)
    body = deflater.compress(data) + deflater.flush()
    header = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(body) + 25)
    return header + body + struct.pack("<II", zlib.crc32(data), len(data))


COMPRESS = {
    "none": bytes,
    "gzip": lambda data: gzip.compress(data, 6, mtime=0),
    "zlib": zlib.compress,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "snappy": snappy_block,
    "hadoop-snappy": hadoop_block,
}
COMPRESSED = [codec for codec in COMPRESS if codec != "none"]
