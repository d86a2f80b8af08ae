"""Small files of numbered records, for tests of what is delivered and in which order."""

import gzip
import random
import zlib

import zstandard

import streamrec as sr
from tests.support.frames import frames

CODECS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress, "zstd": zstandard.compress}
ID = {"id": sr.Fixed("int64")}
# Many bundles and little memory, so that small files meet every boundary.
TIGHT = {"buffer_size": 512, "memory_limit": 8192}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def example(**features):
    """A tf.Example of single values: int or bytes."""
    entries = b""
    for name, value in features.items():
        kind = field(1, field(1, value)) if isinstance(value, bytes) else field(3, field(1, varint(value)))
        entries += field(1, field(1, name.encode()) + field(2, kind))
    return field(1, entries)


def numbered(ids, padding=40):
    return [example(id=i, pad=random.Random(i).randbytes(i * 7 % (padding + 1))) for i in ids]


def write_ids(path, ids, codec="plain", padding=40):
    path.write_bytes(CODECS[codec](frames(numbered(ids, padding))))
    return path


def append_ids(path, ids):
    with path.open("ab") as file:
        file.write(frames(numbered(ids)))


def write_shards(folder, counts, codec="plain", padding=40):
    """Files with these numbers of records, whose ids run on from 0. Returns the ids."""
    folder.mkdir(exist_ok=True)
    start = 0
    for number, count in enumerate(counts):
        its_codec = list(CODECS)[number % len(CODECS)] if codec == "mixed" else codec
        write_ids(folder / f"part-{number:04}", range(start, start + count), its_codec, padding)
        start += count
    return list(range(start))


def read_all(source, decoder=ID, **options):
    with sr.read_batches(source, decoder, **options) as batches:
        return list(batches)


def ids_of(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def read_ids(source, **options):
    return ids_of(read_all(source, **options))


def stored(cursor):
    return sr.Cursor.from_json(cursor.to_json())
