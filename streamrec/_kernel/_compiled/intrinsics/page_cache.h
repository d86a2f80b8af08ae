/* A read that takes what the page cache has, and never waits for storage. */
#ifndef STREAMREC_PAGE_CACHE_H
#define STREAMREC_PAGE_CACHE_H

#include <errno.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* It fails with EAGAIN if the bytes are not cached, and with EOPNOTSUPP if the file system cannot tell. */
static inline ssize_t pread_cached(int fd, void *into, size_t size, long offset) {
#if defined(__linux__) && defined(SYS_preadv2)
    const long no_wait = 8; /* RWF_NOWAIT. Older C libraries, and Pythons built on them, have neither it nor the call. */
    struct iovec target = {into, size};
    ssize_t count = syscall(SYS_preadv2, (long)fd, &target, 1L, offset, 0L, no_wait);
    if (count < 0 && (errno == ENOSYS || errno == EINVAL || errno == EPERM)) errno = EOPNOTSUPP;
    return count;
#else
    errno = EOPNOTSUPP;
    return -1;
#endif
}

static inline double modified_at(const struct stat *status) {
#ifdef __APPLE__
    return status->st_mtimespec.tv_sec + 1e-9 * status->st_mtimespec.tv_nsec;
#else
    return status->st_mtim.tv_sec + 1e-9 * status->st_mtim.tv_nsec;
#endif
}

#endif
