# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Bilinear scaling of a part of an image. Two stored rows are blended, and then the pixels of that blend.

Bytes are blended in integers, by the CPU path's loops. Wider samples are blended as floats.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport ceilf, floorf
from libc.stdint cimport INT32_MAX, int16_t, int32_t, uint8_t, uint16_t

from ._cpu cimport BLEND_SLACK, PIXEL_WEIGHT_BITS, ROW_WEIGHT_BITS, cpu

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


cdef int scale_bytes(const uint8_t[:, :, ::1] image, Window window, uint8_t[:, :, ::1] out) except -1:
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
                    &image[window.top + tap.low, window.left, 0], &image[window.top + tap.high, window.left, 0],
                    whole_weight(tap, ROW_WEIGHT_BITS), wide, window.width * channels,
                )
                cpu.blend_pixels(wide, starts, weights, new_width, channels, &out[y, 0, 0])
    finally:
        PyMem_Free(starts)
        PyMem_Free(weights)
        PyMem_Free(wide)
    return 0


cdef int scale(const Sample[:, :, ::1] image, Window window, Sample[:, :, ::1] out) except -1:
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
                    &image[window.top + rows.low, window.left, 0], &image[window.top + rows.high, window.left, 0],
                    rows.weight, wide, window.width * channels,
                )
                blend_pixels(wide, taps, new_width, channels, narrow)
                store(narrow, &out[y, 0, 0], new_width * channels)
    finally:
        PyMem_Free(taps)
        PyMem_Free(wide)
        PyMem_Free(narrow)
    return 0


def resize(image, Py_ssize_t top, Py_ssize_t left, Py_ssize_t height, Py_ssize_t width, bint flip, out):
    cdef Window window = Window(top, left, height, width, flip)
    cdef Py_ssize_t stored_height, stored_width, channels
    stored_height, stored_width, channels = image.shape
    if (
        min(top, left) < 0 or min(height, width) < 1 or height > stored_height - top or width > stored_width - left
        or channels != out.shape[2] or not 0 < channels <= LANES or width > INT32_MAX // LANES
    ):
        raise ValueError("the window must lie inside the image, and both arrays have the same 1 to 4 channels")
    if out.itemsize == 1:
        scale_bytes(image, window, out)
    elif out.itemsize == 2:
        scale[uint16_t](image, window, out)
    else:
        scale[float](image, window, out)
