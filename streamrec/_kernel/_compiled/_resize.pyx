# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Bilinear scaling of a part of an image. Two stored rows are blended, and then the pixels of that blend."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport ceilf, floorf
from libc.stdint cimport int32_t, uint8_t, uint16_t

ctypedef fused Sample:
    uint8_t
    uint16_t
    float

cdef enum:
    LANES = 4  # A pixel is always blended as four channels, which the compiler makes one vector operation.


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


cdef int scale(
    const Sample[:, :, ::1] image, Py_ssize_t top, Py_ssize_t left, Py_ssize_t height, Py_ssize_t width,
    bint flip, Sample[:, :, ::1] out,
) except -1:
    cdef Py_ssize_t new_height = out.shape[0], new_width = out.shape[1], channels = out.shape[2], x, y
    if (
        min(top, left) < 0 or min(height, width) < 1
        or height > image.shape[0] - top or width > image.shape[1] - left
        or channels != image.shape[2] or not 0 < channels <= LANES
    ):
        raise ValueError("the window must lie inside the image, and both arrays have the same 1 to 4 channels")
    cdef Tap rows
    cdef Tap* taps = <Tap*>PyMem_Calloc(new_width + 1, sizeof(Tap))
    cdef float* wide = <float*>PyMem_Calloc(width * channels + LANES, sizeof(float))
    cdef float* narrow = <float*>PyMem_Calloc(new_width * channels + LANES, sizeof(float))
    try:
        if taps == NULL or wide == NULL or narrow == NULL:
            raise MemoryError
        with nogil:
            for x in range(new_width):
                taps[new_width - 1 - x if flip else x] = tap_of(x, width, new_width, channels)
            for y in range(new_height):
                rows = tap_of(y, height, new_height, 1)
                blend_rows(
                    &image[top + rows.low, left, 0], &image[top + rows.high, left, 0], rows.weight,
                    wide, width * channels,
                )
                blend_pixels(wide, taps, new_width, channels, narrow)
                store(narrow, &out[y, 0, 0], new_width * channels)
    finally:
        PyMem_Free(taps)
        PyMem_Free(wide)
        PyMem_Free(narrow)
    return 0


def resize(image, top, left, height, width, flip, out):
    if out.itemsize == 1:
        scale[uint8_t](image, top, left, height, width, flip, out)
    elif out.itemsize == 2:
        scale[uint16_t](image, top, left, height, width, flip, out)
    else:
        scale[float](image, top, left, height, width, flip, out)
