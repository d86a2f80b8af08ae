# cython: auto_pickle=False
"""Values given as spans into buffers: checked once on the way in, so that loops can trust them."""

cimport cython
from cpython.buffer cimport PyBUF_FORMAT, PyBUF_SIMPLE, PyBUF_STRIDES, PyBuffer_IsContiguous
from cpython.buffer cimport PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from ._bits cimport load64, prefetch
from ._memory cimport Vector, discard, extend, to_array

import numpy as np

cdef object UINT8 = np.dtype(np.uint8), INT64 = np.dtype(np.int64)


@cython.final
cdef class Buffers:
    """Holds buffers, so that they can be read without the GIL."""

    def __cinit__(self, buffers):
        cdef tuple held = tuple(buffers)
        self.views = <Py_buffer*>PyMem_Calloc(len(held), sizeof(Py_buffer))
        if self.views == NULL:
            raise MemoryError
        for buffer in held:
            PyObject_GetBuffer(buffer, &self.views[self.count], PyBUF_SIMPLE)
            self.count += 1

    def __dealloc__(self):
        for i in range(self.count):
            PyBuffer_Release(&self.views[i])
        PyMem_Free(self.views)


@cython.final
cdef class Values:
    """Spans that are known to lie inside their buffers."""

    def __cinit__(self, buffers, spans):
        cdef Py_buffer* view = &self.spans_view
        cdef const Span* span
        cdef Py_ssize_t row, nbytes = 0
        self.buffers = Buffers(buffers)
        self.views = self.buffers.views
        PyObject_GetBuffer(spans, view, PyBUF_STRIDES | PyBUF_FORMAT)
        if not (
            view.ndim == 2 and view.shape[1] == 3 and view.itemsize == 8 and view.format[0] in b"lq"
            and PyBuffer_IsContiguous(view, b"C")
        ):
            raise ValueError("spans must be a C-contiguous int64 array of shape (n, 3)")
        self.spans = <const Span*>view.buf
        self.count = view.shape[0]
        for row in range(self.count):
            span = &self.spans[row]
            if (
                <uint64_t>span.buffer >= <uint64_t>self.buffers.count
                or (span.start | span.length) < 0
                or span.length > self.views[span.buffer].len - span.start
            ):
                raise ValueError(f"span {row} is outside its buffer")
            nbytes += span.length
        self.nbytes = nbytes
        self.is_large = nbytes + 16 * self.count >= WORTH_RELEASING

    def __dealloc__(self):
        PyBuffer_Release(&self.spans_view)


cdef void copy_values(Values values, uint8_t* data, int64_t* offsets) noexcept nogil:
    cdef Py_ssize_t row
    cdef const Span* span
    offsets[0] = 0
    for row in range(values.count):
        span = &values.spans[row]
        if row + 8 < values.count:
            prefetch(span_start(values.views, span + 8))
        memcpy(data + offsets[row], span_start(values.views, span), span.length)
        offsets[row + 1] = offsets[row] + span.length


def gather(buffers, spans):
    cdef Values values = Values(buffers, spans)
    cdef Vector data = Vector(NULL, 0, 0), offsets = Vector(NULL, 0, 0)
    try:
        extend(&data, values.nbytes)
        extend(&offsets, 8 * (values.count + 1))
        if values.is_large:
            with nogil:
                copy_values(values, data.data, <int64_t*>offsets.data)
        else:
            copy_values(values, data.data, <int64_t*>offsets.data)
        return to_array(&data, values.nbytes, UINT8), to_array(&offsets, values.count + 1, INT64)
    finally:
        discard(&data)
        discard(&offsets)


cdef bint is_utf8(Cursor p, Cursor end) noexcept nogil:
    cdef uint8_t lead, lowest, highest
    cdef int following, i
    while p < end:
        if end - p >= 8 and not load64(p) & 0x8080808080808080ULL:
            p += 8
            continue
        lead = p[0]
        p += 1
        if lead < 0x80:
            continue
        following = 1 + (lead >= 0xE0) + (lead >= 0xF0)
        if not 0xC2 <= lead <= 0xF4 or end - p < following:
            return False
        # The second byte rules out overlong forms, surrogates and what lies past U+10FFFF.
        lowest = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        highest = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        if not lowest <= p[0] <= highest:
            return False
        for i in range(1, following):
            if p[i] & 0xC0 != 0x80:
                return False
        p += following
    return True


cdef Py_ssize_t find_invalid_utf8(Values values) noexcept nogil:
    cdef Py_ssize_t row
    cdef Cursor start
    for row in range(values.count):
        start = span_start(values.views, &values.spans[row])
        if not is_utf8(start, start + values.spans[row].length):
            return row
    return -1


def first_invalid_utf8(buffers, spans):
    cdef Values values = Values(buffers, spans)
    cdef Py_ssize_t row
    if not values.is_large:
        return find_invalid_utf8(values)
    with nogil:
        row = find_invalid_utf8(values)
    return row
