"""TFRecord frames: `length, its masked CRC, payload, its masked CRC`."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ._bits cimport Cursor, load32, load64, prefetch, store32, store64
from ._cpu cimport cpu
from ._memory cimport Vector, discard, extend, to_array
from ._spans cimport WORTH_RELEASING, Buffers, Span, Values, span_start

import numpy as np

from streamrec._kernel._types import ScanStatus

cdef object UINT8 = np.dtype(np.uint8), INT64 = np.dtype(np.int64)
cdef tuple STATUSES = tuple(ScanStatus)

cdef extern from "intrinsics/page_cache.h" nogil:
    Py_ssize_t read_cached(int fd, void* into, size_t size, long offset)

cdef enum:
    CACHE_STEP = 128 << 10
    HEADER = 12
    OVERHEAD = 16
    SEARCH_BLOCK = 32
    QUICK_CRC = 256 << 10  # Summed in about ten microseconds, so not worth releasing the GIL for.

cdef enum Status:  # In the order of ScanStatus.
    INCOMPLETE, FULL, BAD_HEADER, BAD_PAYLOAD, TOO_LARGE


cdef struct Scan:
    Cursor buffer
    Py_ssize_t position
    Py_ssize_t end
    bint verify
    uint64_t max_record_size
    Py_ssize_t max_records
    Vector spans


cdef inline uint32_t mask(uint32_t crc) noexcept nogil:
    return (crc >> 15 | crc << 17) + 0xA282EAD8U


cdef inline uint32_t masked_crc(Cursor p, size_t length) noexcept nogil:
    return mask(~cpu.crc32c(0xFFFFFFFFU, p, length))


cdef inline bint is_header(Cursor p) noexcept nogil:
    return masked_crc(p, 8) == load32(p + 8)


cpdef uint32_t crc32c(data, uint32_t crc=0) except? 0:
    cdef Buffers held = Buffers((data,))
    if held.views.len < QUICK_CRC:
        return ~cpu.crc32c(~crc, <Cursor>held.views.buf, held.views.len)
    with nogil:
        crc = ~cpu.crc32c(~crc, <Cursor>held.views.buf, held.views.len)
    return crc


def masked_crc32c(data):
    return mask(crc32c(data))


cdef Buffers hold_range(buffer, Py_ssize_t start, Py_ssize_t end):
    cdef Buffers held = Buffers((buffer,))
    if not 0 <= start <= end <= held.views.len:
        raise ValueError(f"range {start}..{end} is outside a buffer of {held.views.len} bytes")
    return held


cdef int take_frames(Scan* scan) except -1 nogil:
    cdef Py_ssize_t left, taken = 0
    cdef uint64_t length
    cdef Cursor frame
    while taken != scan.max_records:
        frame = scan.buffer + scan.position
        left = scan.end - scan.position
        if left < HEADER:
            return INCOMPLETE
        if not is_header(frame):
            return BAD_HEADER
        length = load64(frame)
        if length > scan.max_record_size:
            return TOO_LARGE
        if left < OVERHEAD or length > <uint64_t>(left - OVERHEAD):
            return INCOMPLETE
        prefetch(frame + HEADER + length)
        if scan.verify and masked_crc(frame + HEADER, length) != load32(frame + HEADER + length):
            return BAD_PAYLOAD
        (<Span*>extend(&scan.spans, sizeof(Span)))[0] = Span(0, scan.position + HEADER, length)
        scan.position += OVERHEAD + length
        taken += 1
    return FULL


def scan_frames(
    buffer, Py_ssize_t start, Py_ssize_t end, *, bint verify, max_record_size, Py_ssize_t max_records=-1
):
    cdef Buffers held = hold_range(buffer, start, end)
    cdef Scan scan = Scan(
        <Cursor>held.views.buf, start, end, verify, min(max_record_size, 2**64 - 1), max_records, Vector(NULL, 0, 0)
    )
    cdef int status
    try:
        if end - start < WORTH_RELEASING:
            status = take_frames(&scan)
        else:
            with nogil:
                status = take_frames(&scan)
        return to_array(&scan.spans, (scan.spans.size // sizeof(Span), 3), INT64), scan.position, STATUSES[status]
    finally:
        discard(&scan.spans)


cdef Py_ssize_t search(Cursor buffer, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t position
    for position in range(start, end - HEADER + 1):
        if is_header(buffer + position):
            return position
    return -1


def find_header(buffer, Py_ssize_t start, Py_ssize_t end):
    cdef Buffers held = hold_range(buffer, start, end)
    cdef Py_ssize_t near_end = min(end, start + 4096)
    cdef Py_ssize_t position = search(<Cursor>held.views.buf, start, near_end)
    if position < 0 and near_end < end:
        with nogil:
            position = search(<Cursor>held.views.buf, near_end - HEADER + 1, end)
    return position


cdef inline bint may_start_short_header(Cursor block) noexcept nogil:
    """Five zeros in a row cover one of the pairs of bytes that lie four apart."""
    cdef uint64_t borrows = 0
    cdef int i
    for i in range(6, SEARCH_BLOCK + 6, 8):
        borrows |= (load64(block + i) & 0x0000FFFF0000FFFFULL) - 0x0000000100000001ULL
    return borrows & 0x8000000080000000ULL != 0


cdef Py_ssize_t search_short(Cursor buffer, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t position, stop = end - HEADER + 1
    while start < stop:
        if stop - start < SEARCH_BLOCK or may_start_short_header(buffer + start):
            for position in range(start, min(start + SEARCH_BLOCK, stop)):
                if load64(buffer + position) >> 24 == 0 and is_header(buffer + position):
                    return position
        start += SEARCH_BLOCK
    return -1


cdef Py_ssize_t take_cached(Scan* scan, int fd, long offset, Py_ssize_t length, Py_ssize_t capacity) except -2 nogil:
    """Returns where the first frame starts, or -1."""
    cdef Py_ssize_t count, first = -1, wanted = length + HEADER
    while scan.end < wanted:
        # Each step is checked while it is still in the core's own cache.
        count = read_cached(fd, <void*>(scan.buffer + scan.end), min(wanted - scan.end, CACHE_STEP), offset + scan.end)
        if count <= 0:
            break
        if first < 0:
            first = search_short(scan.buffer, max(0, scan.end - HEADER + 1), scan.end + count)
            scan.position = first
        scan.end += count
        if first < 0:
            continue
        if take_frames(scan) != INCOMPLETE:
            break
        if scan.position < length and scan.position + HEADER <= scan.end:  # A checked header: finish its frame.
            count = min(load64(scan.buffer + scan.position), <uint64_t>capacity)
            wanted = max(wanted, min(scan.position + OVERHEAD + count, capacity))
    return first


def scan_cached(int fd, long offset, Py_ssize_t length, buffer, *, bint verify, max_record_size):
    cdef uint8_t[::1] target = buffer
    if offset < 0 or not 0 < length <= target.shape[0] - HEADER:
        raise ValueError(f"cannot read {length} bytes at {offset} into a buffer of {target.shape[0]}")
    cdef Scan scan = Scan(&target[0], -1, 0, verify, min(max_record_size, 2**64 - 1), -1, Vector(NULL, 0, 0))
    cdef Py_ssize_t first
    try:
        with nogil:
            first = take_cached(&scan, fd, offset, length, target.shape[0])
        return to_array(&scan.spans, (scan.spans.size // sizeof(Span), 3), INT64), first, scan.position
    finally:
        discard(&scan.spans)


cdef void put_frames(Values values, uint8_t* out) noexcept nogil:
    cdef Py_ssize_t row, length
    cdef Cursor payload
    for row in range(values.count):
        payload = span_start(values.views, &values.spans[row])
        length = values.spans[row].length
        store64(out, length)
        store32(out + 8, masked_crc(out, 8))
        memcpy(out + HEADER, payload, length)
        store32(out + HEADER + length, masked_crc(payload, length))
        out += OVERHEAD + length


def write_frames(buffers, spans):
    cdef Values values = Values(buffers, spans)
    cdef Vector frames = Vector(NULL, 0, 0)
    extend(&frames, values.nbytes + OVERHEAD * values.count)
    if values.is_large:
        with nogil:
            put_frames(values, frames.data)
    else:
        put_frames(values, frames.data)
    return to_array(&frames, frames.size, UINT8)
