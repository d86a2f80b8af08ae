/* Packed varints with AVX2.
 *
 * The input is taken in fixed steps of 8 bytes, so no step waits for the one before it. A step decodes the varints
 * that stop in its bytes, with one shuffle chosen by where they stop and by how much of the first one lies before.
 * That covers values below 2^28; a stretch with a longer one goes to the portable loop. */
#include "cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

/* By the number of bytes carried in, then by the stop bits. Each gives a varint four bytes of a vector. */
static _Alignas(32) uint8_t shuffles[4 * 256][32];

void prepare_varints_avx2(void) {
    /* Widening interleaves within each half of a vector. These places make the values come out in order. */
    static const int places[8] = {0, 1, 4, 5, 2, 3, 6, 7};
    memset(shuffles, 0x80, sizeof shuffles);
    for (int row = 0; row < 4 * 256; row++) {
        int start = 8 - row / 256, count = 0;
        for (int stop = 8; stop < 16; stop++) {
            if (!(row >> (stop - 8) & 1)) continue;
            for (int i = 0; i < 4 && start + i <= stop; i++) shuffles[row][4 * places[count] + i] = start + i;
            start = stop + 1;
            count++;
        }
    }
}

/* Bits 8 to 15 of `stops` are for the bytes at `p`, and bits 0 to 7 for those before them. */
AVX2 static inline uint64_t *decode_step(const uint8_t *p, uint64_t stops, uint64_t *out) {
    /* The rows for 3, 2, 1 and 0 bytes carried in, by the stop bits of the three bytes before. */
    static const uint16_t first_rows[8] = {768, 512, 256, 256, 0, 0, 0, 0};
    size_t own = stops >> 8 & 0xff;
    __m256i shuffle = _mm256_load_si256((const __m256i *)shuffles[first_rows[stops >> 5 & 7] + own]);
    __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(p - 8)));
    __m256i septets = _mm256_shuffle_epi8(bytes & _mm256_set1_epi8(0x7f), shuffle);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi16((short)0x8001), septets);
    __m256i values = _mm256_madd_epi16(pairs, _mm256_set1_epi32(0x40000001));
    _mm256_storeu_si256((__m256i *)out, _mm256_unpacklo_epi32(values, _mm256_setzero_si256()));
    _mm256_storeu_si256((__m256i *)(out + 4), _mm256_unpackhi_epi32(values, _mm256_setzero_si256()));
    return out + __builtin_popcountll(own);
}

AVX2 uint64_t *varints_avx2(const uint8_t *p, const uint8_t *end, const uint8_t *readable_end, uint64_t *out) {
    if (p < end && end[-1] & 0x80) return NULL;
    uint64_t before = 0xff; /* The stop bits of the 8 bytes before p. */
    while (p < end) {
        size_t length = end - p < 32 ? end - p : 32;
        int whole_block = readable_end - p >= 32;
        uint32_t goes_on = whole_block ? _mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)p)) : 0;
        uint64_t stops = (uint64_t)_bzhi_u32(~goes_on, length) << 8 | before;
        uint64_t open = _bzhi_u64(~stops, length + 8);
        open &= open >> 1;
        if (whole_block && !(open & open >> 2)) {
            out = decode_step(p, stops, out);
            out = decode_step(p + 8, stops >> 8, out);
            out = decode_step(p + 16, stops >> 16, out);
            out = decode_step(p + 24, stops >> 24, out);
            before = stops >> 32;
            p += length;
        } else {
            /* Long values seldom come alone, so hand over more than this block. */
            const uint8_t *stop = end - p < 128 ? end : p + 128;
            while (stop[-1] & 0x80) stop++;
            out = varints_portable(p - __builtin_clz((uint32_t)before << 24), stop, readable_end, out);
            if (!out) return NULL;
            before = 0xff;
            p = stop;
        }
    }
    return out;
}
#endif
