"""Examples written without the product or protobuf, in the usual wire form or in any other valid one.

A record is a dict of name to feature, and a feature is None (no kind) or `(dtype, values)`.
"""

import struct

import numpy as np

from streamrec import Bytes

KINDS = {"bytes": 1, "float32": 2, "int64": 3}


def varint(value, padding=0):
    value %= 2**64
    size = min(10, max(1, -(-value.bit_length() // 7)) + padding)
    return bytes((value >> 7 * i) & 0x7F | (0x80 if i < size - 1 else 0) for i in range(size))


def field(number, *parts):
    body = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(body)) + body


def packed(dtype, values):
    if dtype == "bytes":
        return b"".join(field(1, value) for value in values)
    body = struct.pack(f"<{len(values)}f", *values) if dtype == "float32" else b"".join(map(varint, values))
    return field(1, body) if body else b""


def feature(value):
    return b"" if value is None else field(KINDS[value[0]], packed(*value))


def entry(name, value):
    return field(1, field(1, name.encode()), field(2, value))


def example(record, lists=None):
    """With `lists`, a dict of name to the features of its steps, this is a SequenceExample."""
    context = field(1, *(entry(name, feature(value)) for name, value in record.items()))
    if lists is None:
        return context
    steps = {name: b"".join(field(1, feature(step)) for step in value) for name, value in lists.items()}
    return context + field(2, *(entry(name, value) for name, value in steps.items()))


def ints(*values):
    return "int64", list(values)


def floats(*values):
    return "float32", list(values)


def strings(*values):
    return "bytes", list(values)


def random_values(rng, dtype, count):
    if dtype == "bytes":
        return [rng.randbytes(rng.choice([0, 1, 7, 30, 118, 125, 126, 300])) for _ in range(count)]
    if dtype == "float32":
        return [float(np.float32(rng.gauss(0, 1e3))) for _ in range(count)]
    widest = rng.choice([7, 14, 21, 28, 29, 56, 64])
    return [(rng.getrandbits(rng.randint(0, widest)) + 2**63) % 2**64 - 2**63 for _ in range(count)]


def random_names(rng, count):
    """Of every length that is treated apart, and alike but for one character."""
    stems = [
        "",
        "k",
        "seven__",
        "fifteen________",
        "é" * 8,
        "image/object/bbox/minimum_",
        "n" * 40,
        "w" * 130,
    ]
    names = {
        "".join([stem[:at], rng.choice(["", "a", "b", "\0"]), stem[at:]])
        for stem in stems
        for at in (3, 12, 99)
    }
    return rng.sample(sorted(names), min(count, len(names)))


def payloads_of(records, apart=False):
    """`apart` gives each its own exact buffer, so that a read past its end is a read past an allocation."""
    if not apart:
        return Bytes(records)
    spans = np.array([(i, 0, len(record)) for i, record in enumerate(records)], np.int64).reshape(-1, 3)
    return Bytes._view(tuple(np.frombuffer(record, np.uint8).copy() for record in records), spans)


class Scrambler:
    """Writes records so that protobuf reads the same values, by way of everything that it allows."""

    def __init__(self, rng, odds=0.15, unknown_in_entries=True):
        self.rng = rng
        self.odds = odds
        self.unknown_in_entries = unknown_in_entries  # The protobuf library drops such entries.

    def maybe(self):
        return self.rng.random() < self.odds

    def field(self, number, body):
        return varint(number << 3 | 2, self.maybe()) + varint(len(body), self.maybe()) + body

    def unknown(self):
        if not self.maybe():
            return b""
        return self.rng.choice(
            [
                field(9, b"\x0a\xff"),
                field(2**29 - 1),
                b"\x10" + varint(-1),  # Known numbers, with other wire types.
                b"\x09" + bytes(8),
                b"\x1d" + bytes(4),
                b"\x0b" + field(1, b"x") + b"\x13\x14\x0c",
            ]
        )

    def runs(self, items):
        cuts = sorted(self.rng.randint(0, len(items)) for _ in range(2 * self.maybe()))
        return [items[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(items)], strict=True)]

    def split(self, number, fields):
        """A message in parts, which merge."""
        return [self.field(number, self.join(run)) for run in self.runs(fields)]

    def join(self, fields):
        return b"".join(self.unknown() + part for part in fields) + self.unknown()

    def list_fields(self, dtype, values):
        if dtype == "bytes":
            return [self.field(1, value) for value in values]
        fields = []
        for run in self.runs(values):
            stored = [
                struct.pack("<f", v) if dtype == "float32" else varint(v, 3 * self.maybe()) for v in run
            ]
            tag = b"\x0d" if dtype == "float32" else b"\x08"
            fields += [tag + value for value in stored] if self.maybe() else [self.field(1, b"".join(stored))]
        return fields

    def feature_fields(self, value):
        if value is None:
            return []
        replaced = []
        if self.maybe():
            other = self.rng.choice([dtype for dtype in KINDS if dtype != value[0]])
            replaced = [feature(value), feature((other, random_values(self.rng, other, 2)))]
        return replaced + self.split(KINDS[value[0]], self.list_fields(*value))

    def entry(self, name, value_fields):
        fields = [] if not value_fields and self.maybe() else self.split(2, value_fields)
        if name or not self.maybe():
            fields.insert(self.rng.randint(0, len(fields)) * self.maybe(), self.field(1, name.encode()))
            fields = [field(1, b"replaced")] * self.maybe() + fields
        return self.field(1, self.join(fields) if self.unknown_in_entries else b"".join(fields))

    def map(self, number, value_fields, replaced):
        entries = [self.entry(name, fields) for name, fields in value_fields.items()]
        return self.split(number, [entry(name, replaced) for name in value_fields if self.maybe()] + entries)

    def example(self, record, lists=None):
        old = feature(strings(b"replaced"))
        fields = self.map(1, {name: self.feature_fields(value) for name, value in record.items()}, old)
        if lists is not None:
            steps = {
                name: [self.field(1, self.join(self.feature_fields(step))) for step in value]
                for name, value in lists.items()
            }
            fields += self.map(2, steps, field(1, old))
        return self.join(fields)
