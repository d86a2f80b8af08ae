from libc.stdint cimport int16_t, int32_t, uint8_t, uint32_t, uint64_t

from ._bits cimport Cursor


cdef extern from "intrinsics/cpu.h" nogil:
    enum:
        BLEND_SLACK
        MAX_CPU_PATHS
        PIXEL_WEIGHT_BITS
        ROW_WEIGHT_BITS
        VARINT_SLACK

    ctypedef struct CpuPath:
        const char* name
        uint32_t (*crc32c)(uint32_t state, Cursor p, size_t length) noexcept nogil
        uint64_t* (*varints)(Cursor p, Cursor end, Cursor readable_end, uint64_t* out) noexcept nogil
        void (*blend_rows)(Cursor low, Cursor high, int weight, int16_t* out, size_t count) noexcept nogil
        void (*blend_pixels)(
            const int16_t* row, const int32_t* starts, const int16_t* weights, size_t count, size_t channels,
            uint8_t* out,
        ) noexcept nogil

    int list_cpu_paths(CpuPath* paths)


cdef CpuPath cpu
