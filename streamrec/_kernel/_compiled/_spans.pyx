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

cdef enum:
    QUICK_JOIN = 32 << 10  # Fewer spans are copied in less time than it takes to get the GIL back.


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


cdef Py_ssize_t hold_spans(spans, Py_buffer* view) except -1:
    """Gives their number. The caller releases `view`, also after an error."""
    PyObject_GetBuffer(spans, view, PyBUF_STRIDES | PyBUF_FORMAT)
    if not (
        view.ndim == 2 and view.shape[1] == 3 and view.itemsize == 8 and view.format[0] in b"lq"
        and PyBuffer_IsContiguous(view, b"C")
    ):
        raise ValueError("spans must be a C-contiguous int64 array of shape (n, 3)")
    return view.shape[0]


@cython.final
cdef class Values:
    """Spans that are known to lie inside their buffers."""

    def __cinit__(self, buffers, spans):
        cdef const Span* span
        cdef Py_ssize_t row, nbytes = 0
        self.buffers = Buffers(buffers)
        self.views = self.buffers.views
        self.count = hold_spans(spans, &self.spans_view)
        self.spans = <const Span*>self.spans_view.buf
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


cdef struct Part:
    Py_buffer spans
    Py_ssize_t first, buffers  # Where its buffers start among those of all the parts, and how many it has.


cdef int renumber(const Part* parts, Py_ssize_t count, int64_t* numbers, Span* out) except -1 nogil:
    """Copy the spans. A buffer gets its new number, counted from 1 in `numbers`, when it is first used."""
    cdef Py_ssize_t i, row, used = 0
    cdef const Span* spans
    cdef int64_t* number
    cdef int64_t old, new = 0
    for i in range(count):
        spans = <const Span*>parts[i].spans.buf
        for row in range(parts[i].spans.shape[0]):
            if not row or spans[row].buffer != old:
                old = spans[row].buffer
                if <uint64_t>old >= <uint64_t>parts[i].buffers:
                    with gil:
                        raise ValueError(f"span {row} is outside its buffer")
                number = numbers + parts[i].first + old
                if not number[0]:
                    used += 1
                    number[0] = used
                new = number[0] - 1
            out[0] = Span(new, spans[row].start, spans[row].length)
            out += 1
    return used


def join_spans(list parts):
    cdef Py_ssize_t i, used, count = len(parts), rows = 0, first = 0
    cdef Part* held = <Part*>PyMem_Calloc(count + 1, sizeof(Part))
    cdef int64_t* numbers = NULL
    cdef Vector joined = Vector(NULL, 0, 0)
    cdef list given = [], kept
    cdef object latest = None
    if held == NULL:
        raise MemoryError
    try:
        for i in range(count):
            buffers, spans = parts[i]
            if buffers is not latest:
                first, latest = len(given), buffers
                given += buffers
            held[i].first, held[i].buffers = first, len(given) - first
            rows += hold_spans(spans, &held[i].spans)
        numbers = <int64_t*>PyMem_Calloc(len(given) + 1, sizeof(int64_t))
        if numbers == NULL:
            raise MemoryError
        extend(&joined, rows * sizeof(Span))
        if rows < QUICK_JOIN:
            used = renumber(held, count, numbers, <Span*>joined.data)
        else:
            with nogil:
                used = renumber(held, count, numbers, <Span*>joined.data)
        kept = [None] * used
        for i in range(len(given)):
            if numbers[i]:
                kept[numbers[i] - 1] = given[i]
        return tuple(kept), to_array(&joined, (rows, 3), INT64)
    finally:
        for i in range(count):
            PyBuffer_Release(&held[i].spans)
        PyMem_Free(held)
        PyMem_Free(numbers)
        discard(&joined)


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
