/* Find out at run time which paths this CPU has. */
#include "cpu.h"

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
        paths[count++] = (CpuPath){"avx2", c & bit_VPCLMULQDQ ? crc32c_vpclmul : crc32c_sse42, varints_avx2};
    }
    paths[count++] = (CpuPath){"sse4.2", crc32c_sse42, varints_portable};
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
    paths[0] = (CpuPath){"armv8", crc32c_armv8, varints_portable};
    return 1;
}

#else
static int list_accelerated(CpuPath *paths) { return 0; }
#endif

int list_cpu_paths(CpuPath *paths) {
    int count = list_accelerated(paths);
    prepare_crc32c_portable();
    paths[count] = (CpuPath){"portable", crc32c_portable, varints_portable};
    return count + 1;
}
