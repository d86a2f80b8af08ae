/* The loops that differ by CPU, and the table through which they are called. */
#ifndef STREAMREC_CPU_H
#define STREAMREC_CPU_H

#include "bits.h"

/* Advance a CRC-32C register. The caller inverts it before and after. */
typedef uint32_t CrcLoop(uint32_t state, const uint8_t *p, size_t length);

/* Decode the packed varints of [p, end). Gives the end of the output, or NULL if they are malformed.
 * The 8 bytes before `p` and everything below `readable_end` may be read.
 * `out` has room for one value a byte, and VARINT_SLACK more. */
typedef uint64_t *VarintLoop(const uint8_t *p, const uint8_t *end, const uint8_t *readable_end, uint64_t *out);
#define VARINT_SLACK 8

typedef struct {
    const char *name;
    CrcLoop *crc32c;
    VarintLoop *varints;
} CpuPath;

/* Prepare the paths that this CPU can run, and list them, best first. Gives their number. */
#define MAX_CPU_PATHS 3
int list_cpu_paths(CpuPath *paths);

CrcLoop crc32c_portable, crc32c_sse42, crc32c_vpclmul, crc32c_armv8;
VarintLoop varints_portable, varints_avx2;
void prepare_crc32c_portable(void), prepare_crc32c_x86(void), prepare_crc32c_armv8(void);
void prepare_varints_avx2(void);

#define CRC32C_POLYNOMIAL 0x82f63b78u /* Bit-reflected, like the register. */

#endif
