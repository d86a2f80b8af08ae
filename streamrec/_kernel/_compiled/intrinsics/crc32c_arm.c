/* CRC-32C on ARMv8: three stripes side by side, which hides the latency of the instruction. */
#include "cpu.h"

#ifdef __aarch64__

#ifdef __clang__
#define ARMV8 __attribute__((target("crc")))
#define crc_word __builtin_arm_crc32cd
#define crc_byte __builtin_arm_crc32cb
#else
#define ARMV8 __attribute__((target("+crc")))
#define crc_word __builtin_aarch64_crc32cx
#define crc_byte __builtin_aarch64_crc32cb
#endif

enum { STRIPE = 512 };

/* past_stripe[n][b] is a register that holds b in its byte n, after STRIPE zero bytes. */
static uint32_t past_stripe[4][256];

ARMV8 void prepare_crc32c_armv8(void) {
    for (int n = 0; n < 4; n++) {
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t state = byte << 8 * n;
            for (int i = 0; i < STRIPE; i += 8) state = crc_word(state, 0);
            past_stripe[n][byte] = state;
        }
    }
}

static inline uint32_t moved(uint32_t state) {
    return past_stripe[0][state & 0xff] ^ past_stripe[1][state >> 8 & 0xff] ^ past_stripe[2][state >> 16 & 0xff] ^
           past_stripe[3][state >> 24];
}

ARMV8 uint32_t crc32c_armv8(uint32_t state, const uint8_t *p, size_t length) {
    for (; length >= 3 * STRIPE; p += 3 * STRIPE, length -= 3 * STRIPE) {
        uint32_t second = 0, third = 0;
        for (int i = 0; i < STRIPE; i += 8) {
            state = crc_word(state, load64(p + i));
            second = crc_word(second, load64(p + STRIPE + i));
            third = crc_word(third, load64(p + 2 * STRIPE + i));
        }
        state = moved(moved(state) ^ second) ^ third;
    }
    for (; length >= 8; p += 8, length -= 8) state = crc_word(state, load64(p));
    for (; length; p++, length--) state = crc_byte(state, *p);
    return state;
}
#endif
