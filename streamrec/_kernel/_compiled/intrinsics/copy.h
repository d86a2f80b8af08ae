/* Copying long values into a column. */
#ifndef STREAMREC_COPY_H
#define STREAMREC_COPY_H

#include "bits.h"

#ifdef __x86_64__
#include <emmintrin.h>

#ifdef STREAMREC_SANITIZE /* The sanitizers do not see streaming stores. */
#define STREAM _mm_store_si128
#else
#define STREAM _mm_stream_si128
#endif

enum { LINE = 64, LEAST_STREAMED = 1024, LEAST_STREAMED_COLUMN = 1 << 20 };

/* A plain store first fetches the line that it overwrites. A column that is larger than the core's cache gains nothing
 * from that, so its whole lines go straight to memory. `finish_copies` must come before another thread reads them.
 * Meanwhile the `next` value is fetched. That address is only a hint, and is never read. */
static inline void copy_to_column(uint8_t *out, const uint8_t *p, size_t length, size_t column_size, uintptr_t next) {
    if (length >= LEAST_STREAMED && column_size >= LEAST_STREAMED_COLUMN) {
        size_t done = -(uintptr_t)out % LINE;
        memcpy(out, p, done);
        for (; length - done >= LINE; done += LINE) {
            prefetch((const void *)(next + done));
            for (int i = 0; i < LINE / 16; i++)
                STREAM((__m128i *)(out + done) + i, _mm_loadu_si128((const __m128i *)(p + done) + i));
        }
        out += done, p += done, length -= done;
    }
    memcpy(out, p, length);
}

static inline void finish_copies(void) { _mm_sfence(); }
#else
static inline void copy_to_column(uint8_t *out, const uint8_t *p, size_t length, size_t column_size, uintptr_t next) {
    memcpy(out, p, length);
}

static inline void finish_copies(void) {}
#endif

#endif
