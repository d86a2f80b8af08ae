/* CRC-32C on x86-64.
 *
 * The crc32 instruction takes three cycles, but one can start every cycle, so three stripes of the data are summed
 * side by side. Carry-less multiplication runs on other ports, so with VPCLMULQDQ a fourth stripe is folded at the
 * same time. A CRC is linear: each stripe's sum is moved past the stripes that follow it, and the sums are XORed. */
#include "cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SSE42 __attribute__((target("sse4.2,pclmul")))
#define VPCLMUL __attribute__((target("sse4.2,pclmul,avx2,bmi2,vpclmulqdq")))

enum {
    MAX_SHIFT = 1024,  /* In 8-byte words. */
    MIN_STRIPED = 192, /* Below this many bytes, joining the stripes costs more than they save. */
    ROUND_WORDS = 5,   /* Of each crc32 stripe, in the time that 128 bytes are folded. */
    ROUND_BYTES = 128 + 3 * 8 * ROUND_WORDS,
    MIN_ROUNDS = 4,
    MAX_ROUNDS = MAX_SHIFT / (3 * ROUND_WORDS),
};

/* powers[n] is x^(64 n - 33): a carry-less product and its reduction by crc32 supply the other x^33. */
static uint32_t powers[MAX_SHIFT + 1];

SSE42 void prepare_crc32c_x86(void) {
    powers[1] = 1;
    for (int n = 1; n < MAX_SHIFT; n++) powers[n + 1] = (uint32_t)_mm_crc32_u64(powers[n], 0);
}

/* A register moved past `words` zero words, not yet reduced. */
SSE42 static inline uint64_t moved(uint64_t state, size_t words) {
    __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(state), _mm_cvtsi32_si128(powers[words]), 0);
    return _mm_cvtsi128_si64(product);
}

SSE42 uint32_t crc32c_sse42(uint32_t initial, const uint8_t *p, size_t length) {
    uint64_t state = initial;
    if (length < 8) {
        while (length--) state = _mm_crc32_u8(state, *p++);
        return state;
    }
    /* The odd bytes go first and without a branch: zeros in front of them leave a zero register as it is. */
    size_t odd = length % 8, words = length / 8;
    state = _mm_crc32_u64(0, (load64(p) ^ state) << 1 << (63 - 8 * odd)) ^ state >> 8 * odd;
    p += odd;
    while (words >= MIN_STRIPED / 8) {
        size_t stripe = words / 3 < MAX_SHIFT / 2 ? words / 3 : MAX_SHIFT / 2;
        uint64_t second = 0, third = 0;
        for (const uint8_t *stop = p + 8 * stripe; p < stop; p += 8) {
            state = _mm_crc32_u64(state, load64(p));
            second = _mm_crc32_u64(second, load64(p + 8 * stripe));
            third = _mm_crc32_u64(third, load64(p + 16 * stripe));
        }
        state = _mm_crc32_u64(0, moved(state, 2 * stripe) ^ moved(second, stripe)) ^ third;
        p += 16 * stripe;
        words -= 3 * stripe;
    }
    for (; words; words--, p += 8) state = _mm_crc32_u64(state, load64(p));
    return state;
}

/* Move both 128-bit lanes forward by `words` words. */
VPCLMUL static inline __m256i folded(__m256i lanes, size_t words) {
    __m256i factors = _mm256_broadcastsi128_si256(_mm_set_epi64x(powers[words], powers[words + 1]));
    return _mm256_clmulepi64_epi128(lanes, factors, 0x00) ^ _mm256_clmulepi64_epi128(lanes, factors, 0x11);
}

VPCLMUL static inline __m256i load256(const uint8_t *p) { return _mm256_loadu_si256((const __m256i *)p); }

/* Sum `rounds` times ROUND_BYTES bytes: the folded stripe comes first, then the three for crc32. */
VPCLMUL __attribute__((noinline)) static uint32_t sum_four_stripes(uint32_t state, const uint8_t *p, size_t rounds) {
    size_t stripe = ROUND_WORDS * rounds;
    const uint8_t *q = p + 128 * rounds;
    uint64_t first = 0, second = 0, third = 0;
    __m256i a = load256(p) ^ _mm256_set_epi64x(0, 0, 0, state);
    __m256i b = load256(p + 32), c = load256(p + 64), d = load256(p + 96);
    for (;;) {
#pragma GCC unroll 8
        for (int i = 0; i < ROUND_WORDS; i++, q += 8) {
            first = _mm_crc32_u64(first, load64(q));
            second = _mm_crc32_u64(second, load64(q + 8 * stripe));
            third = _mm_crc32_u64(third, load64(q + 16 * stripe));
        }
        if (--rounds == 0) break;
        p += 128;
        a = folded(a, 16) ^ load256(p);
        b = folded(b, 16) ^ load256(p + 32);
        c = folded(c, 16) ^ load256(p + 64);
        d = folded(d, 16) ^ load256(p + 96);
    }
    d ^= folded(a, 12) ^ folded(b, 8) ^ folded(c, 4);
    __m128i rest = _mm256_castsi256_si128(folded(d, 2)) ^ _mm256_extracti128_si256(d, 1);
    uint64_t front = _mm_crc32_u64(_mm_crc32_u64(0, _mm_cvtsi128_si64(rest)), _mm_extract_epi64(rest, 1));
    return _mm_crc32_u64(0, moved(front, 3 * stripe) ^ moved(first, 2 * stripe) ^ moved(second, stripe)) ^ third;
}

VPCLMUL uint32_t crc32c_vpclmul(uint32_t state, const uint8_t *p, size_t length) {
    while (length >= MIN_ROUNDS * ROUND_BYTES) {
        size_t rounds = length / ROUND_BYTES < MAX_ROUNDS ? length / ROUND_BYTES : MAX_ROUNDS;
        state = sum_four_stripes(state, p, rounds);
        p += rounds * ROUND_BYTES;
        length -= rounds * ROUND_BYTES;
    }
    return crc32c_sse42(state, p, length);
}
#endif
