"""Image files for tests."""

import struct
import zlib

import numpy as np
import pytest

import streamrec as sr

simplejpeg = pytest.importorskip("simplejpeg", reason="needs the images extra")


def picture(seed, height=37, width=53, channels=3, dtype=np.uint8):
    """Smooth waves under some noise."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = np.stack([np.sin(x * a + y * b) for a, b in rng.random((channels, 2)) / 3], axis=-1)
    return ((0.45 + 0.4 * waves + 0.1 * rng.random(waves.shape)) * np.iinfo(dtype).max).astype(dtype)


def jpeg(pixels, subsampling="420"):
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, colorspace="GRAY", colorsubsampling="Gray")
    return simplejpeg.encode_jpeg(pixels, colorsubsampling=subsampling)


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def png(pixels, *extra, bits=None, palette=False, interlaced=False):
    """`extra` are chunks to put before the pixels."""
    height, width, channels = pixels.shape
    bits = bits or 8 * pixels.itemsize
    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    data = b""
    for top, left, down, across in passes if interlaced else [(0, 0, 1, 1)]:
        for row in pixels[top::down, left::across]:
            if bits < 8:
                row = np.packbits(np.unpackbits(row, axis=1)[:, -bits:])
            data += b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes()
    colour = 3 if palette else {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, interlaced))
    end = chunk(b"IDAT", zlib.compress(data)) + chunk(b"IEND", b"")
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *extra, end])


def write_images(path, files):
    """Records with an `id` and an `image`, which is one file or a list of them. Gives the records."""
    records = list(sr.encode_examples({"id": np.arange(len(files)), "image": files}))
    with sr.RecordWriter(path) as writer:
        writer.write_many(records)
    return records
