"""TFRecord frames: `length, its masked CRC, payload, its masked CRC`."""

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from ._bits cimport Cursor, store32, store64
from ._cpu cimport cpu
from ._memory cimport Vector, discard, extend, to_array
from ._scan cimport HEADER, OVERHEAD, Scan, is_header, mask, masked_crc, take_frames
from ._spans cimport Buffers, Span, Values, span_start

import numpy as np

from streamrec._kernel._types import ScanStatus

cdef object UINT8 = np.dtype(np.uint8), INT64 = np.dtype(np.int64)
cdef tuple STATUSES = tuple(ScanStatus)

cdef enum:
    QUICK_CRC = 256 << 10  # Summed in about ten microseconds, so not worth releasing the GIL for.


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


def scan_frames(
    buffer, Py_ssize_t start, Py_ssize_t end, *, bint verify, max_record_size, Py_ssize_t max_records=-1, int64_t base=0
):
    cdef Buffers held = hold_range(buffer, start, end)
    cdef Scan scan
    cdef int status
    cdef Py_ssize_t rows
    memset(&scan, 0, sizeof(Scan))
    scan.buffer, scan.base, scan.position, scan.end = <Cursor>held.views.buf, base, start, end
    scan.verify, scan.max_record_size, scan.max_records = verify, min(max_record_size, 2**64 - 1), max_records
    try:
        if end - start < QUICK_CRC:
            status = take_frames(&scan)
        else:
            with nogil:
                status = take_frames(&scan)
        rows = scan.spans.size // sizeof(Span)
        spans, footers = to_array(&scan.spans, (rows, 3), INT64), to_array(&scan.footers, (rows, 2), INT64)
        return spans, footers, scan.position, STATUSES[status]
    finally:
        discard(&scan.spans)
        discard(&scan.footers)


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
