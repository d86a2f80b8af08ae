"""The kernel's reading of ranges against its twin. The input describes a file, and which part to read."""

import os
import struct
import tempfile

from streamrec._kernel import _plain
from tests.support.frames import frame, masked_crc
from tests.support.kernels import require_compiled

NATIVE = True

SEPARATOR = b"||"
CHOICES = struct.Struct("<BBHBB")
STEP = 128 << 10  # Of the compiled read. The input's own pieces are made to lie across one.
LEAD_INS = [b"", b"", b"\xff" * (STEP - 40), frame(bytes(STEP - 56))]
PIECES = [
    frame,
    bytes,
    lambda piece: piece[:8] + masked_crc(piece[:8]) + piece[8:],  # A valid header of any length.
    lambda piece: frame(frame(piece)),
]


def seeds():
    pieces = [
        b"\0first",
        b"\0",
        b"\3inner",
        b"\1junk",
        b"\2" + bytes([9]).ljust(30, b"\0"),
        b"\0" + bytes(70),
    ]
    for flags in range(16):
        for count, length in [(3, 50), (6, 400)]:
            yield CHOICES.pack(flags, flags % 3 * 10, length, 20, 0) + SEPARATOR.join(pieces[:count])


def loaded(kernel, ranges, **options):
    buffers, spans, footers, found = kernel.read_ranges(ranges, wait=True, **options)
    payloads = [bytes(buffers[number][start : start + size]) for number, start, size in spans.tolist()]
    return payloads, footers.tolist(), [each[:4] for each in found]


def check(data):
    flags, offset, length, spare, errors = CHOICES.unpack_from(data.ljust(CHOICES.size, b"\0"))
    pieces = filter(None, data[CHOICES.size :].split(SEPARATOR))
    lead_in = LEAD_INS[flags & 3]
    content = lead_in + b"".join(PIECES[piece[0] & 3](piece[1:]) for piece in pieces)
    options = {"verify": bool(flags & 4), "max_record_size": 2**64 if flags & 8 else 60}
    options["buffer_size"] = 1 << spare % 22
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        name, size = os.fsencode(file.name), len(content)
        start = min(offset, size)
        part = start, min(start + len(lead_in) + length, size), size
        # Two bits a range: right, listed as shorter, listed as longer, or no file.
        listings = [(name, size), (name, size // 2), (name, size + 1), (name + b"/gone", size)]
        ranges = [(file.fileno(), *part, True), (file.fileno(), *part, False)]
        for path, listed in (listings[errors >> shift & 3] for shift in (0, 2, 4, 6)):
            ranges.append((path, 0, listed, listed, False))
        assert loaded(require_compiled(), ranges, **options) == loaded(_plain, ranges, **options)
