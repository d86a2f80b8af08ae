/* A read that takes what the page cache has, and never waits for storage. */
#ifndef STREAMREC_PAGE_CACHE_H
#define STREAMREC_PAGE_CACHE_H

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static inline ssize_t read_cached(int fd, void *into, size_t size, long offset) {
#if defined(__linux__) && defined(SYS_preadv2)
    const long no_wait = 8; /* RWF_NOWAIT. Older C libraries have neither it nor the call. */
    struct iovec target = {into, size};
    return syscall(SYS_preadv2, (long)fd, &target, 1L, offset, 0L, no_wait);
#else
    return -1;
#endif
}

#endif
