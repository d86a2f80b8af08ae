/* Unaligned loads and stores, and the compiler builtins that Cython has no words for. */
#ifndef STREAMREC_BITS_H
#define STREAMREC_BITS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "the compiled kernel needs GCC or Clang, and a little-endian 64-bit CPU"
#endif

static inline uint32_t load32(const uint8_t *p) {
    uint32_t word;
    memcpy(&word, p, 4);
    return word;
}

static inline uint64_t load64(const uint8_t *p) {
    uint64_t word;
    memcpy(&word, p, 8);
    return word;
}

static inline void store32(uint8_t *p, uint32_t word) { memcpy(p, &word, 4); }
static inline void store64(uint8_t *p, uint64_t word) { memcpy(p, &word, 8); }

/* Load a word, and keep its first `count` bytes. The count is from -8 to 16. */
static inline uint64_t first_bytes(const uint8_t *p, ptrdiff_t count) {
    static const uint64_t ones_then_zeros[4] = {~0ull, ~0ull, 0, 0};
    return load64(p) & load64((const uint8_t *)ones_then_zeros + 16 - count);
}

/* Whether 32 bytes, ANDed with `mask`, equal `expected`. */
static inline int matches32(const uint8_t *p, const uint8_t *expected, const uint8_t *mask) {
    typedef uint64_t Pair __attribute__((vector_size(16), aligned(1), may_alias));
    const Pair *bytes = (const Pair *)p, *wanted = (const Pair *)expected, *kept = (const Pair *)mask;
    Pair differences = ((bytes[0] & kept[0]) ^ wanted[0]) | ((bytes[1] & kept[1]) ^ wanted[1]);
    return !(differences[0] | differences[1]);
}

/* The empty asm keeps GCC from dropping a loop that only prefetches. */
static inline void prefetch(const void *p) {
    __builtin_prefetch(p);
    __asm__ volatile("");
}

/* Both halves of the 128-bit product, so that every input bit reaches every output bit. */
static inline uint64_t mix(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Close the gaps between the low seven bits of each byte. */
static inline uint64_t join_septets(uint64_t word) {
    word = (word & 0x007f007f007f007full) | (word & 0x7f007f007f007f00ull) >> 1;
    word = (word & 0x00003fff00003fffull) | (word & 0x3fff00003fff0000ull) >> 2;
    return (word & 0x000000000fffffffull) | (word & 0x0fffffff00000000ull) >> 4;
}

/* The inverse of join_septets, for the low 56 bits. */
static inline uint64_t spread_septets(uint64_t word) {
    word = (word & 0x000000000fffffffull) | (word & 0x00fffffff0000000ull) << 4;
    word = (word & 0x00003fff00003fffull) | (word & 0x0fffc0000fffc000ull) << 2;
    return (word & 0x007f007f007f007full) | (word & 0x3f803f803f803f80ull) << 1;
}

#endif
