/* Memory from the system, aligned to 64 bytes. */
#ifndef STREAMREC_PAGES_H
#define STREAMREC_PAGES_H

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Under AddressSanitizer each block is a fresh allocation of the exact size, so that no overrun hides in slack. */
#ifdef STREAMREC_SANITIZE
#define RECYCLE_BLOCKS 0
#else
#define RECYCLE_BLOCKS 1
#endif

/* Large blocks bypass malloc, whose per-thread arenas would keep them resident after they are freed. */
#define IS_MAPPED(size) (RECYCLE_BLOCKS && (size) >= 128 << 10)

#define HUGE_PAGE ((size_t)2 << 20)

static inline void *map_pages(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static inline void *take_pages(size_t size) {
    void *start;
    if (!IS_MAPPED(size)) return posix_memalign(&start, 64, size ? size : 1) ? NULL : start;
#ifdef MADV_HUGEPAGE
    /* Copies run faster on huge pages, which only aligned memory gets: map more, and cut off both ends. */
    if (size >= HUGE_PAGE) {
        size_t page = (size_t)sysconf(_SC_PAGESIZE), whole = (size + page - 1) / page * page;
        char *mapped = (char *)map_pages(whole + HUGE_PAGE);
        if (!mapped) return NULL;
        size_t before = -(size_t)mapped % HUGE_PAGE;
        if (before) munmap(mapped, before);
        munmap(mapped + before + whole, HUGE_PAGE - before);
        madvise(mapped + before, whole, MADV_HUGEPAGE);
        return mapped + before;
    }
#endif
    return map_pages(size);
}

static inline void return_pages(void *start, size_t size) {
    if (IS_MAPPED(size))
        munmap(start, size);
    else
        free(start);
}

#endif
