# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Bilinear scaling of a part of an image. Two stored rows are blended, and then the pixels of that blend.

Bytes are blended in integers, by the CPU path's loops. Wider samples are blended as floats.
"""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport ceilf, floorf
from libc.stdint cimport INT32_MAX, int16_t, int32_t, uint8_t, uint16_t
from libc.string cimport memset

from ._bits cimport prefetch
from ._cpu cimport BLEND_SLACK, PIXEL_WEIGHT_BITS, ROW_WEIGHT_BITS, cpu

import numpy as np

cdef tuple DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float32")))

ctypedef fused Sample:
    uint16_t
    float

cdef enum:
    LANES = 4  # A pixel is always blended as four channels, which the compiler makes one vector operation.


cdef struct Window:
    Py_ssize_t top, left, height, width
    bint flip


cdef struct Tap:
    # Where an output position falls: between two stored ones, `weight` of the way.
    Py_ssize_t low
    Py_ssize_t high
    float weight


cdef inline Tap tap_of(Py_ssize_t position, Py_ssize_t size, Py_ssize_t new_size, Py_ssize_t step) noexcept nogil:
    cdef float half = 0.5
    cdef float place = (<float>position + half) * (<float>size / <float>new_size) - half
    cdef Py_ssize_t low = <Py_ssize_t>floorf(place), high = <Py_ssize_t>ceilf(place)
    return Tap(step * min(max(low, 0), size - 1), step * min(max(high, 0), size - 1), place - floorf(place))


cdef inline int whole_weight(Tap tap, int bits) noexcept nogil:
    return 0 if tap.low == tap.high else min(<int>(tap.weight * (1 << bits)), (1 << bits) - 1)


cdef inline void blend_rows(
    const Sample* low, const Sample* high, float weight, float* out, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = <float>low[i] + (<float>high[i] - <float>low[i]) * weight


cdef inline void blend_pixels(
    const float* row, const Tap* taps, Py_ssize_t count, Py_ssize_t channels, float* out
) noexcept nogil:
    cdef float[LANES] pixel
    cdef Py_ssize_t x, lane
    cdef Tap tap
    for x in range(count):
        tap = taps[x]
        for lane in range(LANES):
            pixel[lane] = row[tap.low + lane] + (row[tap.high + lane] - row[tap.low + lane]) * tap.weight
        for lane in range(LANES):
            out[x * channels + lane] = pixel[lane]


cdef inline void store(const float* values, Sample* out, Py_ssize_t count) noexcept nogil:
    cdef float half = 0.5
    cdef Py_ssize_t i
    for i in range(count):
        if Sample is float:
            out[i] = values[i]
        else:
            out[i] = <Sample><int32_t>(values[i] + half)


cdef inline const uint8_t* row_of(const Py_buffer* image, Window window, Py_ssize_t y) noexcept nogil:
    """Where a row of the window starts."""
    return <const uint8_t*>image.buf + (window.top + y) * image.strides[0] + window.left * image.strides[1]


cdef inline void prefetch_row(const Py_buffer* image, Window window, Py_ssize_t y) noexcept nogil:
    """The CPU does not foresee the jump from one row of the window to the next."""
    cdef Py_ssize_t line
    for line in range((window.width * image.strides[1] + 63 >> 6) + 1):
        prefetch(row_of(image, window, y) + 64 * line)


cdef int scale_bytes(const Py_buffer* image, Window window, Py_buffer* out) except -1:
    cdef Py_ssize_t new_height = out.shape[0], new_width = out.shape[1], channels = out.shape[2], x, y
    cdef Tap tap
    cdef int32_t* starts = <int32_t*>PyMem_Calloc(new_width + 1, sizeof(int32_t))
    cdef int16_t* weights = <int16_t*>PyMem_Calloc(2 * new_width + 1, sizeof(int16_t))
    cdef int16_t* wide = <int16_t*>PyMem_Calloc(window.width * channels + BLEND_SLACK, sizeof(int16_t))
    try:
        if starts == NULL or weights == NULL or wide == NULL:
            raise MemoryError
        with nogil:
            for x in range(new_width):
                tap = tap_of(new_width - 1 - x if window.flip else x, window.width, new_width, channels)
                starts[x] = tap.low
                weights[2 * x + 1] = whole_weight(tap, PIXEL_WEIGHT_BITS)
                weights[2 * x] = (1 << PIXEL_WEIGHT_BITS) - weights[2 * x + 1]
            for y in range(new_height):
                tap = tap_of(y, window.height, new_height, 1)
                cpu.blend_rows(
                    row_of(image, window, tap.low), row_of(image, window, tap.high),
                    whole_weight(tap, ROW_WEIGHT_BITS), wide, window.width * channels,
                )
                tap = tap_of(y + 2, window.height, new_height, 1)
                prefetch_row(image, window, tap.low)
                prefetch_row(image, window, tap.high)
                cpu.blend_pixels(
                    wide, starts, weights, new_width, channels, <uint8_t*>out.buf + y * new_width * channels
                )
    finally:
        PyMem_Free(starts)
        PyMem_Free(weights)
        PyMem_Free(wide)
    return 0


cdef int scale(const Py_buffer* image, Window window, Py_buffer* out, Sample* pixels) except -1:
    cdef Py_ssize_t new_height = out.shape[0], new_width = out.shape[1], channels = out.shape[2], x, y
    cdef Tap rows
    cdef Tap* taps = <Tap*>PyMem_Calloc(new_width + 1, sizeof(Tap))
    cdef float* wide = <float*>PyMem_Calloc(window.width * channels + LANES, sizeof(float))
    cdef float* narrow = <float*>PyMem_Calloc(new_width * channels + LANES, sizeof(float))
    try:
        if taps == NULL or wide == NULL or narrow == NULL:
            raise MemoryError
        with nogil:
            for x in range(new_width):
                taps[x] = tap_of(new_width - 1 - x if window.flip else x, window.width, new_width, channels)
            for y in range(new_height):
                rows = tap_of(y, window.height, new_height, 1)
                blend_rows(
                    <const Sample*>row_of(image, window, rows.low), <const Sample*>row_of(image, window, rows.high),
                    rows.weight, wide, window.width * channels,
                )
                blend_pixels(wide, taps, new_width, channels, narrow)
                store(narrow, pixels + y * new_width * channels, new_width * channels)
    finally:
        PyMem_Free(taps)
        PyMem_Free(wide)
        PyMem_Free(narrow)
    return 0


cdef int check(const Py_buffer* image, Window window, const Py_buffer* out) except -1:
    if (
        image.ndim != 3 or out.ndim != 3 or min(window.top, window.left) < 0 or min(window.height, window.width) < 1
        or window.height > image.shape[0] - window.top or window.width > image.shape[1] - window.left
        or image.shape[2] != out.shape[2] or not 0 < out.shape[2] <= LANES or window.width > INT32_MAX // LANES
    ):
        raise ValueError("the window must lie inside the image, and both arrays have the same 1 to 4 channels")
    return 0


def resize(image, Py_ssize_t top, Py_ssize_t left, Py_ssize_t height, Py_ssize_t width, bint flip, out):
    cdef Window window = Window(top, left, height, width, flip)
    cdef Py_buffer views[2]
    if image.dtype != out.dtype or out.dtype not in DTYPES:
        raise ValueError("both arrays must have the same dtype: uint8, uint16 or float32")
    memset(views, 0, sizeof(views))
    try:
        PyObject_GetBuffer(image, &views[0], PyBUF_C_CONTIGUOUS)
        PyObject_GetBuffer(out, &views[1], PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)
        check(&views[0], window, &views[1])
        if views[1].itemsize == 1:
            scale_bytes(&views[0], window, &views[1])
        elif views[1].itemsize == 2:
            scale(&views[0], window, &views[1], <uint16_t*>views[1].buf)
        else:
            scale(&views[0], window, &views[1], <float*>views[1].buf)
    finally:
        PyBuffer_Release(&views[0])
        PyBuffer_Release(&views[1])
