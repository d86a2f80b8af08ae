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

/* An 8-bit image is scaled in integers, so every CPU gives the same pixels. These are the bits behind the point. */
enum { BLEND_BITS = 7, ROW_WEIGHT_BITS = 15, PIXEL_WEIGHT_BITS = 14, SUM_BITS = BLEND_BITS + PIXEL_WEIGHT_BITS };

/* Blend `count` samples of two rows, `weight` of the way from `low` to `high`. The weight is below one. */
typedef void BlendRowsLoop(const uint8_t *low, const uint8_t *high, int weight, int16_t *out, size_t count);

/* Make `count` pixels of 1 to 4 channels from a blended row. Each comes from the pixel at its start and the next one,
 * which have a weight each. BLEND_SLACK samples may be read from each start. */
typedef void BlendPixelsLoop(
    const int16_t *row, const int32_t *starts, const int16_t *weights, size_t count, size_t channels, uint8_t *out
);
#define BLEND_SLACK 8

typedef struct {
    const char *name;
    CrcLoop *crc32c;
    VarintLoop *varints;
    BlendRowsLoop *blend_rows;
    BlendPixelsLoop *blend_pixels;
} CpuPath;

/* Prepare the paths that this CPU can run, and list them, best first. Gives their number. */
#define MAX_CPU_PATHS 3
int list_cpu_paths(CpuPath *paths);

CrcLoop crc32c_portable, crc32c_sse42, crc32c_vpclmul, crc32c_armv8;
VarintLoop varints_portable, varints_avx2;
BlendRowsLoop blend_rows_portable, blend_rows_avx2;
BlendPixelsLoop blend_pixels_portable, blend_pixels_avx2;
void prepare_crc32c_portable(void), prepare_crc32c_x86(void), prepare_crc32c_armv8(void);
void prepare_varints_avx2(void);

#define CRC32C_POLYNOMIAL 0x82f63b78u /* Bit-reflected, like the register. */

#endif
