from libc.stdint cimport int64_t, uint8_t

from ._bits cimport likely


# Bytes that grow at the end. All zeros is an empty one.
cdef struct Vector:
    uint8_t* data
    Py_ssize_t size
    Py_ssize_t capacity


cdef int reallocate(Vector* vector, Py_ssize_t capacity) except -1 nogil
cdef void discard(Vector* vector) noexcept nogil
cdef int trim(Vector* vector) except -1 nogil

# Move the vector's bytes into a new ndarray, and leave it empty.
cdef object to_array(Vector* vector, object shape, object dtype)


cdef inline uint8_t* reserve(Vector* vector, Py_ssize_t more) except NULL nogil:
    """Make room for `more` bytes, and give the place where they go."""
    if not likely(vector.size + more <= vector.capacity and vector.data != NULL):
        reallocate(vector, max(vector.size + more, 2 * vector.capacity))
    return vector.data + vector.size


cdef inline uint8_t* extend(Vector* vector, Py_ssize_t more) except NULL nogil:
    cdef uint8_t* place = reserve(vector, more)
    vector.size += more
    return place


cdef inline int push(Vector* vector, int64_t value) except -1 nogil:
    (<int64_t*>extend(vector, 8))[0] = value
    return 0
