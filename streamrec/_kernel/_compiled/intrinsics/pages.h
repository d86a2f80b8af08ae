/* Memory from the system, aligned to 64 bytes. */
#ifndef STREAMREC_PAGES_H
#define STREAMREC_PAGES_H

#include <stdlib.h>
#include <sys/mman.h>

/* Under AddressSanitizer each block is a fresh allocation of the exact size, so that no overrun hides in slack. */
#ifdef STREAMREC_SANITIZE
#define RECYCLE_BLOCKS 0
#else
#define RECYCLE_BLOCKS 1
#endif

/* Large blocks bypass malloc, whose per-thread arenas would keep them resident after they are freed. */
#define IS_MAPPED(size) (RECYCLE_BLOCKS && (size) >= 128 << 10)

static inline void *take_pages(size_t size) {
    void *start;
    if (!IS_MAPPED(size)) return posix_memalign(&start, 64, size ? size : 1) ? NULL : start;
    start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= 4 << 20) madvise(start, size, MADV_HUGEPAGE);
#endif
    return start;
}

static inline void return_pages(void *start, size_t size) {
    if (IS_MAPPED(size))
        munmap(start, size);
    else
        free(start);
}

#endif
