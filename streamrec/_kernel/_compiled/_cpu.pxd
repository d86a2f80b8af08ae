from libc.stdint cimport uint32_t, uint64_t

from ._bits cimport Cursor


cdef extern from "intrinsics/cpu.h" nogil:
    enum:
        MAX_CPU_PATHS
        VARINT_SLACK

    ctypedef struct CpuPath:
        const char* name
        uint32_t (*crc32c)(uint32_t state, Cursor p, size_t length) noexcept nogil
        uint64_t* (*varints)(Cursor p, Cursor end, Cursor readable_end, uint64_t* out) noexcept nogil

    int list_cpu_paths(CpuPath* paths)


cdef CpuPath cpu
