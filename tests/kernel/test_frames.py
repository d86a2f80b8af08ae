import itertools
import random

import google_crc32c
import numpy as np
import pytest

from streamrec._kernel import ScanStatus
from tests.support.frames import flip, frame, frames, masked_crc

PAYLOADS = [b"abc", b"", bytes(range(200)), b"x"]
STARTS = [0, *itertools.accumulate(len(payload) + 16 for payload in PAYLOADS)]
FILE = frames(PAYLOADS)


def scan(kernel, data, start=0, end=None, **options):
    options = {"verify": True, "max_record_size": 1 << 30, **options}
    # An array of the exact size, so that AddressSanitizer sees any read past its end.
    buffer = np.frombuffer(data, np.uint8).copy()
    end = len(data) if end is None else end
    spans, footers, stop, status = kernel.scan_frames(buffer, start, end, base=7, **options)
    assert spans.dtype == np.int64 and not spans[:, 0].any()
    ends = (spans[:, 1] + spans[:, 2] + 4).tolist()
    assert footers.tolist() == [[7 + at, int.from_bytes(data[at - 4 : at], "little")] for at in ends]
    return [data[at : at + length] for _, at, length in spans.tolist()], stop, status


def spans_over(values):
    """Each value in a buffer of its own, after one byte of something else."""
    buffers = tuple(np.frombuffer(b"\xff" + value, np.uint8).copy() for value in values)
    return buffers, np.array([(i, 1, len(value)) for i, value in enumerate(values)], np.int64).reshape(-1, 3)


def test_crc_vectors(kernel):
    assert kernel.crc32c(b"123456789") == 0xE3069283
    assert kernel.crc32c(bytes(32)) == 0x8A9136AA
    assert kernel.masked_crc32c(b"123456789") == 0xC78AB0E5
    assert kernel.masked_crc32c(b"") == 0xA282EAD8


def test_crc_at_every_length_and_from_any_value(kernel):
    rng = random.Random(1)
    data = rng.randbytes(400_000)
    for length in [*range(2600), *range(12_200, 12_500), *range(16_800, 18_000, 7), 100_001, 399_000]:
        start, crc = rng.randrange(64), rng.getrandbits(32)
        piece = data[start : start + length]
        assert kernel.crc32c(memoryview(data)[start : start + length], crc) == google_crc32c.extend(
            crc, piece
        )


def test_crc_takes_any_contiguous_buffer(kernel):
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    for buffer in (array, bytearray(array), memoryview(array)):
        assert kernel.masked_crc32c(buffer).to_bytes(4, "little") == masked_crc(array.tobytes())


def test_every_cut_gives_the_whole_frames_before_it(kernel):
    for cut in range(len(FILE) + 1):
        whole = sum(start <= cut for start in STARTS[1:])
        expected = (PAYLOADS[:whole], STARTS[whole], ScanStatus.INCOMPLETE)
        assert scan(kernel, FILE[:cut]) == scan(kernel, FILE, end=cut) == expected


def test_every_flip_stops_at_its_frame(kernel):
    for position in range(len(FILE)):
        hit = sum(start <= position for start in STARTS[1:])
        in_header = position - STARTS[hit] < 12
        status = ScanStatus.BAD_HEADER if in_header else ScanStatus.BAD_PAYLOAD
        assert scan(kernel, flip(FILE, position)) == (PAYLOADS[:hit], STARTS[hit], status)
        assert scan(kernel, flip(FILE, position), verify=False)[1] == STARTS[hit if in_header else -1]


def test_start_and_limits(kernel):
    assert scan(kernel, FILE, STARTS[1], max_records=2) == (PAYLOADS[1:3], STARTS[3], ScanStatus.FULL)
    assert scan(kernel, FILE, max_records=0) == ([], 0, ScanStatus.FULL)
    assert scan(kernel, FILE, max_record_size=199) == (PAYLOADS[:2], STARTS[2], ScanStatus.TOO_LARGE)
    assert scan(kernel, FILE, max_record_size=200)[0] == PAYLOADS
    assert scan(kernel, FILE * 500)[0] == PAYLOADS * 500


@pytest.mark.parametrize("length", [2**63 - 1, 2**63, 2**64 - 16, 2**64 - 1])
def test_huge_lengths_do_not_wrap(kernel, length):
    header = length.to_bytes(8, "little")
    data = header + masked_crc(header) + bytes(40)
    assert scan(kernel, data) == ([], 0, ScanStatus.TOO_LARGE)
    assert scan(kernel, data, max_record_size=2**70) == ([], 0, ScanStatus.INCOMPLETE)


@pytest.mark.parametrize("junk", [0, 1, 255, 256, 4084, 4085, 4095, 70_000])
def test_find_header(kernel, junk):
    data = random.Random(junk).randbytes(junk) + frame(b"abc")
    assert kernel.find_header(data, 0, len(data)) == junk
    assert kernel.find_header(data, 0, junk + 12) == junk
    assert kernel.find_header(data, 0, junk + 11) == -1
    assert kernel.find_header(data, junk + 1, len(data)) == -1


@pytest.mark.parametrize("values", [[], PAYLOADS, PAYLOADS * 200])
def test_gather_and_write_frames(kernel, values):
    data, offsets = kernel.gather(*spans_over(values))
    assert data.tobytes() == b"".join(values) and data.flags.writeable
    assert offsets.tolist() == [0, *itertools.accumulate(map(len, values))]
    assert kernel.write_frames(*spans_over(values)).tobytes() == frames(values)


@pytest.mark.parametrize("rows", [0, 3, 40_000])
def test_joined_spans_keep_their_values_and_only_the_buffers_in_use(kernel, rows):
    random = np.random.default_rng(rows)
    shared, other = (b"unused", b"abcdef", b"ghijkl"), (b"mnopqr", b"unused")

    def part(buffers, numbers):
        columns = random.choice(numbers, rows), random.integers(3, size=rows), random.integers(4, size=rows)
        return buffers, np.stack(columns, axis=1)

    def values(buffers, spans):
        return [buffers[number][start : start + length] for number, start, length in spans.tolist()]

    parts = [part(shared, [2]), part(shared, [1]), part(shared, [1, 2]), part(other, [0])]
    buffers, spans = kernel.join_spans(parts)
    assert values(buffers, spans) == [value for each in parts for value in values(*each)]
    assert buffers == ((b"ghijkl", b"abcdef", b"mnopqr") if rows else ())
    assert spans.dtype == np.int64 and spans.flags.c_contiguous


@pytest.mark.parametrize("number", [-1, 1])
def test_a_joined_span_cannot_reach_the_buffers_of_another_part(kernel, number):
    good = (b"ab",), np.array([[0, 0, 1]])
    with pytest.raises(ValueError, match="span 1 is outside"):
        kernel.join_spans([good, ((b"cd",), np.array([[0, 0, 1], [number, 0, 1]])), good])


@pytest.mark.parametrize("name", ["int8", "int16", "int32", "uint8", "uint16", "uint32"])
@pytest.mark.parametrize("count", [2, 10_001])
def test_narrowing_keeps_every_value_or_gives_nothing(kernel, name, count):
    dtype = np.dtype(name)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.linspace(least, most, 3 * count).astype(np.int64).reshape(count, 3)
    narrowed = kernel.narrow(values, dtype)
    assert narrowed.dtype == dtype and narrowed.tolist() == values.tolist()
    assert kernel.narrow(values[:0], dtype).shape == (0, 3)
    for place, misfit in itertools.product([0, -1], [least - 1, most + 1, 2**32, -(2**63), 2**63 - 1]):
        spoilt = values.copy()
        spoilt.flat[place] = misfit
        assert kernel.narrow(spoilt, dtype) is None


def test_utf8_check_agrees_with_python(kernel):
    edges = [0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC1, 0xC2, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    tails = [b"", b"\x80", b"\x80\xbf", b"\xbf\x7f", b"\xc0\x80", b"\x80\x80\x80"]
    for first, second, tail, prefix in itertools.product(edges, edges, tails, [b"", b"7 bytes"]):
        value = prefix + bytes([first, second]) + tail
        valid = value.decode(errors="ignore").encode() == value
        assert kernel.first_invalid_utf8(*spans_over(["é".encode(), value])) == (-1 if valid else 1)
    assert kernel.first_invalid_utf8(*spans_over([b"a" * 50_000, b"a" * 99 + b"\xff"])) == 1


@pytest.mark.parametrize(
    "span", [(1, 0, 0), (-1, 0, 1), (0, -1, 1), (0, 0, -1), (0, 2, 2), (0, 2**62, 2**62)]
)
def test_spans_outside_their_buffers_are_refused(kernel, span):
    for function in (kernel.gather, kernel.write_frames, kernel.first_invalid_utf8):
        with pytest.raises(ValueError, match="span 1 is outside"):
            function((b"abc",), np.array([(0, 0, 3), span], np.int64))


@pytest.mark.parametrize(
    "spans",
    [np.zeros((2, 3), np.int32), np.zeros((2, 3)), np.zeros(3, np.int64), np.zeros((3, 2), np.int64).T],
)
def test_spans_of_another_layout_are_refused(kernel, spans):
    with pytest.raises(ValueError, match="C-contiguous int64"):
        kernel.gather((b"abc",), spans)


@pytest.mark.parametrize(("start", "end"), [(-1, 3), (2, 1), (0, 4)])
def test_ranges_outside_the_buffer_are_refused(kernel, start, end):
    with pytest.raises(ValueError, match="outside a buffer"):
        scan(kernel, b"abc", start, end)
    with pytest.raises(ValueError, match="outside a buffer"):
        kernel.find_header(b"abc", start, end)
