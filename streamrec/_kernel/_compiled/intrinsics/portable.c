/* The path that any CPU runs: a word at a time, with no special instructions. */
#include "cpu.h"

/* crc_table[n][b] is the register after the byte b and n zero bytes. */
static uint32_t crc_table[8][256];

void prepare_crc32c_portable(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int zeros = 0; zeros < 8; zeros++) {
            for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? CRC32C_POLYNOMIAL : 0);
            crc_table[zeros][byte] = state;
        }
    }
}

uint32_t crc32c_portable(uint32_t state, const uint8_t *p, size_t length) {
    for (; length >= 8; p += 8, length -= 8) {
        uint64_t word = load64(p) ^ state;
        state = 0;
        for (int i = 0; i < 8; i++) state ^= crc_table[7 - i][word >> 8 * i & 0xff];
    }
    for (; length; p++, length--) state = state >> 8 ^ crc_table[0][(state ^ *p) & 0xff];
    return state;
}

uint64_t *varints_portable(const uint8_t *p, const uint8_t *end, const uint8_t *readable_end, uint64_t *out) {
    if (p < end && end[-1] & 0x80) return NULL; /* From here on, every varint is known to stop by `end`. */
    while (p < end && readable_end - p >= 10) {
        uint64_t word = load64(p), stops = ~word & 0x8080808080808080ull;
        if (stops) {
            *out++ = join_septets(word & (stops ^ (stops - 1)));
            p += __builtin_ctzll(stops) / 8 + 1;
        } else {
            uint64_t ninth = p[8], has_tenth = ninth >> 7;
            if (ninth & p[9] & 0x80) return NULL;
            *out++ = join_septets(word) | (ninth & 0x7f) << 56 | (has_tenth & p[9]) << 63;
            p += 9 + has_tenth;
        }
    }
    while (p < end) { /* At most nine bytes are left, so no shift overflows. */
        uint64_t value = 0;
        int shift = 0;
        for (; *p & 0x80; shift += 7) value |= (uint64_t)(*p++ & 0x7f) << shift;
        *out++ = value | (uint64_t)*p++ << shift;
    }
    return out;
}

void blend_rows_portable(const uint8_t *low, const uint8_t *high, int weight, int16_t *out, size_t count) {
    int16_t narrow = weight; /* In 16 bits, compilers make vector operations of the loop. */
    for (size_t i = 0; i < count; i++) {
        int16_t rise = (high[i] - low[i]) * (1 << BLEND_BITS);
        out[i] = (low[i] << BLEND_BITS) + (((rise * narrow >> (ROW_WEIGHT_BITS - 1)) + 1) >> 1);
    }
}

void blend_pixels_portable(
    const int16_t *row, const int32_t *starts, const int16_t *weights, size_t count, size_t channels, uint8_t *out
) {
    enum { STEP = 64, LANES = 4 }; /* Neighbours are gathered first, so that the sums are one flat loop. */
    int16_t left[STEP * LANES], right[STEP * LANES], of_right[STEP * LANES];
    for (size_t first = 0; first < count; first += STEP) {
        size_t pixels = count - first < STEP ? count - first : STEP;
        for (size_t x = 0; x < pixels; x++) {
            const int16_t *stored = row + starts[first + x];
            uint64_t repeated = weights[2 * (first + x) + 1] * 0x0001000100010001ull;
            memcpy(left + x * channels, stored, sizeof repeated);
            memcpy(right + x * channels, stored + channels, sizeof repeated);
            memcpy(of_right + x * channels, &repeated, sizeof repeated);
        }
        for (size_t i = 0; i < pixels * channels; i++) {
            int16_t of_left = (1 << PIXEL_WEIGHT_BITS) - of_right[i];
            *out++ = (left[i] * of_left + right[i] * of_right[i] + (1 << (SUM_BITS - 1))) >> SUM_BITS;
        }
    }
}
