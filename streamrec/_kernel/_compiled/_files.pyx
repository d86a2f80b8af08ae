# cython: auto_pickle=False, cdivision=True
"""Reading and checking ranges of local files, any number of them in one release of the GIL."""

cimport cython
from libc.errno cimport EAGAIN, EOPNOTSUPP, errno
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, O_RDONLY, open
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, pread

from ._bits cimport Cursor, load64
from ._memory cimport Vector, discard, extend, reserve, to_array
from ._scan cimport HEADER, INCOMPLETE, OVERHEAD, Footer, Scan, is_header, take_frames
from ._spans cimport Span

import os

import numpy as np

cdef object UINT8 = np.dtype(np.uint8), INT64 = np.dtype(np.int64)

cdef extern from "intrinsics/page_cache.h" nogil:
    Py_ssize_t pread_cached(int fd, void* into, size_t size, long offset)
    double modified_at(const struct_stat* status)

cdef enum:
    CACHE_STEP = 128 << 10  # Each step is checked while it is still in the core's own cache.
    SEARCH_BLOCK = 32
    MOST_SLACK = 256 << 10  # Room for the frame that runs over the end of the last range.


cdef struct Range:
    const char* path
    int fd
    int64_t start, end, size
    bint guess
    # What was found.
    Py_ssize_t rows
    int64_t first, stop
    double mtime


cdef inline bint may_start_short_header(Cursor block) noexcept nogil:
    """Five zeros in a row cover one of the pairs of bytes that lie four apart."""
    cdef uint64_t borrows = 0
    cdef int i
    for i in range(6, SEARCH_BLOCK + 6, 8):
        borrows |= (load64(block + i) & 0x0000FFFF0000FFFFULL) - 0x0000000100000001ULL
    return borrows & 0x8000000080000000ULL != 0


cdef Py_ssize_t search_short(Cursor buffer, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    """The first valid header of a length below 2**24, or -1."""
    cdef Py_ssize_t position, stop = end - HEADER + 1
    while start < stop:
        if stop - start < SEARCH_BLOCK or may_start_short_header(buffer + start):
            for position in range(start, min(start + SEARCH_BLOCK, stop)):
                if load64(buffer + position) >> 24 == 0 and is_header(buffer + position):
                    return position
        start += SEARCH_BLOCK
    return -1


@cython.final
cdef class Load:
    """One call of `read_ranges`. The scan's `position` and `end` bound the bytes that are read and not yet taken."""

    cdef Scan scan
    cdef Vector ranges, buffers
    cdef Py_ssize_t buffer_size, capacity
    cdef int64_t unread  # In the ranges after the current one.
    cdef bint wait, would_wait

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.buffers.size // <Py_ssize_t>sizeof(Vector)):
            discard(<Vector*>self.buffers.data + i)
        discard(&self.buffers)
        discard(&self.ranges)
        discard(&self.scan.spans)
        discard(&self.scan.footers)

    cdef int run(self) except -1 nogil:
        cdef Range* part = <Range*>self.ranges.data
        cdef struct_stat status
        cdef Py_ssize_t _number, before
        for _number in range(self.ranges.size // <Py_ssize_t>sizeof(Range)):
            self.unread -= part.end - part.start
            before = self.scan.spans.size
            if part.path != NULL:
                part.fd = open(part.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)  # A pipe may have taken the name.
            try:
                if part.fd >= 0:
                    self.read_range(part)
                part.rows = (self.scan.spans.size - before) // <Py_ssize_t>sizeof(Span)
                part.size = -1
                if part.fd >= 0 and fstat(part.fd, &status) == 0:
                    part.size, part.mtime = status.st_size, modified_at(&status)
            finally:
                if part.path != NULL and part.fd >= 0:
                    close(part.fd)
            if self.would_wait:
                break
            part += 1
        return 0

    cdef int read_range(self, Range* part) except -1 nogil:
        cdef Scan* scan = &self.scan
        cdef Py_ssize_t needed, count, found
        cdef int64_t offset = part.start  # Of the byte at `position`.
        cdef uint64_t length
        cdef bint searching = part.guess
        scan.end = scan.position
        while offset < part.end:
            needed = HEADER
            if not searching and scan.end - scan.position >= HEADER:  # The scan has checked this header.
                length = load64(scan.buffer + scan.position)
                if length > <uint64_t>part.size:
                    break
                needed = OVERHEAD + length
            if needed > part.size - offset:
                break
            if needed > self.capacity - scan.position:
                self.add_buffer(needed, part.end - offset)
            scan.base = offset - scan.position
            count = max(needed, min(scan.end - scan.position + CACHE_STEP, part.end - offset))
            count = self.read(part, min(scan.position + count, self.capacity) - scan.end)
            if count <= 0:
                break
            scan.end += count
            if searching:
                found = search_short(scan.buffer, scan.position, scan.end)
                scan.position = found if found >= 0 else max(scan.position, scan.end - HEADER + 1)
                offset = scan.base + scan.position
                if found < 0:
                    continue
                searching, part.first = False, offset
            found = take_frames(scan)
            offset = part.stop = scan.base + scan.position
            if found != INCOMPLETE:
                break
        if self.buffers.size:
            (<Vector*>self.buffers.data)[scan.number].size = scan.position
        return 0

    cdef int add_buffer(self, Py_ssize_t needed, int64_t unread) except -1 nogil:
        """Go on in a new buffer. The start of an unfinished frame is read again, into that one."""
        cdef Scan* scan = &self.scan
        unread += self.unread
        if self.buffers.size:
            (<Vector*>self.buffers.data)[scan.number].size = scan.position
        scan.number = self.buffers.size // <Py_ssize_t>sizeof(Vector)
        self.capacity = max(needed, min(self.buffer_size, unread + min(unread // 8, <int64_t>MOST_SLACK)))
        scan.buffer = reserve(<Vector*>memset(extend(&self.buffers, sizeof(Vector)), 0, sizeof(Vector)), self.capacity)
        scan.position = scan.end = 0
        return 0

    cdef Py_ssize_t read(self, const Range* part, Py_ssize_t size) noexcept nogil:
        cdef void* into = <void*>(self.scan.buffer + self.scan.end)
        cdef int64_t offset = self.scan.base + self.scan.end
        cdef Py_ssize_t count
        if not self.wait:
            count = pread_cached(part.fd, into, size, offset)
            if count >= 0 or errno != EOPNOTSUPP:
                self.would_wait = count < 0 and errno == EAGAIN
                return count
        return pread(part.fd, into, size, offset)


def read_ranges(ranges, *, bint verify, max_record_size, Py_ssize_t buffer_size, bint wait):
    cdef Load load = Load.__new__(Load)
    cdef tuple given = tuple(ranges)
    cdef Range* part
    cdef Vector* buffer
    cdef Py_ssize_t i, rows
    cdef list paths = [], buffers = [], found = []
    load.scan.verify, load.scan.max_record_size, load.scan.max_records = verify, min(max_record_size, 2**64 - 1), -1
    load.buffer_size, load.wait = buffer_size, wait
    for file, start, end, size, guess in given:
        part = <Range*>memset(extend(&load.ranges, sizeof(Range)), 0, sizeof(Range))
        part.start, part.end, part.size, part.guess = start, end, size, guess
        if not 0 <= part.start <= part.end <= part.size < 1LL << 50 or isinstance(file, bytes) and b"\0" in file:
            raise ValueError(f"cannot read bytes {start} to {end} of the {size} in {file!r}")
        if isinstance(file, bytes):
            paths.append(file)
            part.path = file
        else:
            part.fd = file
        part.first = part.stop = -1 if part.guess else part.start
        load.unread += part.end - part.start
    with nogil:
        load.run()
    if load.would_wait:
        raise BlockingIOError(EAGAIN, "the bytes are not in the page cache")
    for i in range(load.buffers.size // <Py_ssize_t>sizeof(Vector)):
        buffer = <Vector*>load.buffers.data + i
        buffers.append(to_array(buffer, buffer.size, UINT8))
    for i in range(len(given)):
        part = <Range*>load.ranges.data + i
        found.append((part.rows, part.first, part.stop, part.size, part.mtime))
    rows = load.scan.spans.size // <Py_ssize_t>sizeof(Span)
    spans, footers = to_array(&load.scan.spans, (rows, 3), INT64), to_array(&load.scan.footers, (rows, 2), INT64)
    return tuple(buffers), spans, footers, found


def read_cached(int fd, uint8_t[::1] view, long offset):
    cdef Py_ssize_t count = 0
    cdef int number = 0
    if view.shape[0]:
        with nogil:
            count = pread_cached(fd, &view[0], view.shape[0], offset)
            number = errno
    if count < 0:
        raise OSError(number, os.strerror(number))
    return count
