# The one loop that takes checked frames from bytes in memory. A frame is: length, its masked CRC, payload, its masked CRC.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from ._bits cimport Cursor, load32, load64
from ._cpu cimport cpu
from ._memory cimport Vector, extend
from ._spans cimport Span

cdef enum:
    HEADER = 12
    OVERHEAD = 16

cdef enum Status:  # In the order of ScanStatus.
    INCOMPLETE, FULL, BAD_HEADER, BAD_PAYLOAD, TOO_LARGE


cdef struct Footer:
    int64_t end
    int64_t checksum


cdef struct Scan:
    Cursor buffer
    Py_ssize_t number  # Of the buffer, for the spans.
    int64_t base  # The offset in the file of the buffer's first byte.
    Py_ssize_t position
    Py_ssize_t end
    bint verify
    uint64_t max_record_size
    Py_ssize_t max_records
    Vector spans
    Vector footers


cdef inline uint32_t mask(uint32_t crc) noexcept nogil:
    return (crc >> 15 | crc << 17) + 0xA282EAD8U


cdef inline uint32_t masked_crc(Cursor p, size_t length) noexcept nogil:
    return mask(~cpu.crc32c(0xFFFFFFFFU, p, length))


cdef inline bint is_header(Cursor p) noexcept nogil:
    return masked_crc(p, 8) == load32(p + 8)


cdef inline int take_frames(Scan* scan) except -1 nogil:
    cdef Py_ssize_t left, taken = 0
    cdef uint64_t length
    cdef uint32_t checksum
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
        checksum = load32(frame + HEADER + length)
        if scan.verify and masked_crc(frame + HEADER, length) != checksum:
            return BAD_PAYLOAD
        (<Span*>extend(&scan.spans, sizeof(Span)))[0] = Span(scan.number, scan.position + HEADER, length)
        scan.position += OVERHEAD + length
        (<Footer*>extend(&scan.footers, sizeof(Footer)))[0] = Footer(scan.base + scan.position, checksum)
        taken += 1
    return FULL
