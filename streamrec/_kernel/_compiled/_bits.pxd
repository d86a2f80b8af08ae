from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t

ctypedef const uint8_t* Cursor


cdef extern from "intrinsics/bits.h" nogil:
    uint32_t load32(Cursor p)
    uint64_t load64(Cursor p)
    void store32(uint8_t* p, uint32_t word)
    void store64(uint8_t* p, uint64_t word)
    uint64_t first_bytes(Cursor p, Py_ssize_t count)
    uint64_t mix(uint64_t a, uint64_t b)
    uint64_t join_septets(uint64_t word)
    uint64_t spread_septets(uint64_t word)
    int leading_zeros "__builtin_clzll"(uint64_t word)
    void prefetch(const void* p)
    bint matches32(Cursor p, Cursor expected, Cursor mask)


cdef extern from "intrinsics/copy.h" nogil:
    void copy_to_column(uint8_t* out, Cursor p, size_t length, size_t column_size, uintptr_t next)
    void finish_copies()


cdef extern from * nogil:  # Cython defines these.
    bint likely(bint condition)
    bint unlikely(bint condition)
