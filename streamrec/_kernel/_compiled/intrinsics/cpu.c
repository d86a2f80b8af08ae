/* Find out at run time which paths this CPU has. */
#include "cpu.h"

#define WITH_CRC(name, crc32c) (CpuPath){name, crc32c, varints_portable, blend_rows_portable, blend_pixels_portable}

#if defined(__x86_64__)
#include <cpuid.h>

static int list_accelerated(CpuPath *paths) {
    int count = 0;
    if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("pclmul")) return 0;
    prepare_crc32c_x86();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
        unsigned a, b, c, d;
        __cpuid_count(7, 0, a, b, c, d);
        prepare_varints_avx2();
        CrcLoop *crc32c = c & bit_VPCLMULQDQ ? crc32c_vpclmul : crc32c_sse42;
        paths[count++] = (CpuPath){"avx2", crc32c, varints_avx2, blend_rows_avx2, blend_pixels_avx2};
    }
    paths[count++] = WITH_CRC("sse4.2", crc32c_sse42);
    return count;
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __linux__
#include <sys/auxv.h>
#endif

static int list_accelerated(CpuPath *paths) {
#ifdef __linux__ /* Every Apple CPU has the instructions. */
    if (!(getauxval(AT_HWCAP) & HWCAP_CRC32)) return 0;
#endif
    prepare_crc32c_armv8();
    paths[0] = WITH_CRC("armv8", crc32c_armv8);
    return 1;
}

#else
static int list_accelerated(CpuPath *paths) { return 0; }
#endif

int list_cpu_paths(CpuPath *paths) {
    int count = list_accelerated(paths);
    prepare_crc32c_portable();
    paths[count] = WITH_CRC("portable", crc32c_portable);
    return count + 1;
}
