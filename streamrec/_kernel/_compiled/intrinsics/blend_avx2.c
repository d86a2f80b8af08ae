/* Blending the rows and pixels of 8-bit images with AVX2. A row's last step overlaps the one before it. */
#include "cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

AVX2 static inline __m256i widened(const uint8_t *p) {
    return _mm256_slli_epi16(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)p)), BLEND_BITS);
}

AVX2 void blend_rows_avx2(const uint8_t *low, const uint8_t *high, int weight, int16_t *out, size_t count) {
    if (count < 16) {
        blend_rows_portable(low, high, weight, out, count);
        return;
    }
    __m256i weights = _mm256_set1_epi16(weight);
    for (size_t next = 0; next < count; next += 16) {
        size_t i = next < count - 16 ? next : count - 16;
        __m256i start = widened(low + i), rise = _mm256_sub_epi16(widened(high + i), start);
        _mm256_storeu_si256((__m256i *)(out + i), _mm256_add_epi16(start, _mm256_mulhrs_epi16(rise, weights)));
    }
}

/* The channels of two output pixels that lie four apart, each in one half of the vector. */
AVX2 static inline __m256i two_pixels(const int16_t *row, const int32_t *starts, __m256i weights, __m256i paired) {
    __m256i stored = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(row + starts[0])));
    stored = _mm256_inserti128_si256(stored, _mm_loadu_si128((const __m128i *)(row + starts[4])), 1);
    __m256i sums = _mm256_madd_epi16(_mm256_shuffle_epi8(stored, paired), weights);
    return _mm256_srli_epi32(_mm256_add_epi32(sums, _mm256_set1_epi32(1 << (SUM_BITS - 1))), SUM_BITS);
}

AVX2 void blend_pixels_avx2(
    const int16_t *row, const int32_t *starts, const int16_t *weights, size_t count, size_t channels, uint8_t *out
) {
    /* Every pixel is blended as four channels. One shuffle pairs the neighbours, and one drops the spare channels. */
    static const uint8_t packings[4][16] = {
        {0, 4, 8, 12},
        {0, 1, 4, 5, 8, 9, 12, 13},
        {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14},
        {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
    };
    if (count < 8) {
        blend_pixels_portable(row, starts, weights, count, channels, out);
        return;
    }
    __m128i twice = _mm_setr_epi8(0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7, 6, 7);
    __m256i paired = _mm256_broadcastsi128_si256(_mm_add_epi8(twice, _mm_set1_epi32(0x02020000 * channels)));
    __m256i packed = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)packings[channels - 1]));
    uint8_t last[32]; /* The stores run over the eight pixels, so those near the row's end go here first. */
    for (size_t next = 0; next < count; next += 8) {
        size_t x = next < count - 8 ? next : count - 8;
        __m256i eight = _mm256_loadu_si256((const __m256i *)(weights + 2 * x));
        __m256i a = two_pixels(row, starts + x, _mm256_shuffle_epi32(eight, 0x00), paired);
        __m256i b = two_pixels(row, starts + x + 1, _mm256_shuffle_epi32(eight, 0x55), paired);
        __m256i c = two_pixels(row, starts + x + 2, _mm256_shuffle_epi32(eight, 0xaa), paired);
        __m256i d = two_pixels(row, starts + x + 3, _mm256_shuffle_epi32(eight, 0xff), paired);
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
        bytes = _mm256_shuffle_epi8(bytes, packed);
        uint8_t *target = (x + 4) * channels + 16 <= count * channels ? out + x * channels : last;
        _mm_storeu_si128((__m128i *)target, _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(target + 4 * channels), _mm256_extracti128_si256(bytes, 1));
        if (target == last) memcpy(out + x * channels, last, 8 * channels);
    }
}
#endif
