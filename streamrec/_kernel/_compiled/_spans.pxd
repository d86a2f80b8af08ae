cimport cython
from libc.stdint cimport int64_t

from ._bits cimport Cursor, prefetch

cdef enum:
    # Less work than this many bytes keeps the GIL, which can take milliseconds to get back.
    WORTH_RELEASING = 16 << 10


cdef struct Span:
    int64_t buffer
    int64_t start
    int64_t length


@cython.final
cdef class Buffers:
    cdef Py_buffer* views
    cdef Py_ssize_t count


@cython.final
cdef class Values:
    cdef Buffers buffers
    cdef Py_buffer* views
    cdef Py_buffer spans_view
    cdef const Span* spans
    cdef Py_ssize_t count
    cdef Py_ssize_t nbytes
    cdef bint is_large


cdef bint is_utf8(Cursor p, Cursor end) noexcept nogil


cdef inline Cursor span_start(const Py_buffer* views, const Span* span) noexcept nogil:
    return <Cursor>views[span.buffer].buf + span.start


cdef inline Cursor buffer_end(const Py_buffer* views, const Span* span) noexcept nogil:
    return <Cursor>views[span.buffer].buf + views[span.buffer].len


cdef inline void prefetch_ahead(Values values, Py_ssize_t row) noexcept nogil:
    """Start loading a later value: after a shuffle, the CPU cannot guess where it lies."""
    cdef Py_ssize_t line
    cdef Cursor start
    if row + 4 < values.count:
        start = span_start(values.views, &values.spans[row + 4])
        for line in range((min(values.spans[row + 4].length, 1024) + 63 >> 6) + 1):
            prefetch(start + 64 * line)
        prefetch(start + values.spans[row + 4].length - 16)  # Short features often follow a long one.
