"""Many small files in one release of the GIL. Winning it back after each system call costs more than the call."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, read

from ._memory cimport Vector, discard, extend


cdef struct Wanted:
    const char* path
    char* content
    Py_ssize_t size


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef bint read_whole(Wanted* file) noexcept nogil:
    cdef char beyond
    cdef int fd = open(file.path, O_RDONLY | O_CLOEXEC)
    if fd < 0:
        return False
    cdef bint is_whole = read(fd, file.content, file.size) == file.size and read(fd, &beyond, 1) == 0
    close(fd)
    return is_whole


def read_files(paths, sizes, double seconds):
    cdef Vector wanted = Vector(NULL, 0, 0)
    cdef tuple names = tuple(paths)
    cdef list contents = []
    cdef Py_ssize_t done = 0, count = len(names)
    cdef double deadline = now() + seconds
    cdef bytes name, content
    try:
        for name, size in zip(names, sizes, strict=True):
            if size < 0 or b"\0" in name:
                raise ValueError(f"cannot read {size} bytes of {name!r}")
            content = PyBytes_FromStringAndSize(NULL, size)
            contents.append(content)
            (<Wanted*>extend(&wanted, sizeof(Wanted)))[0] = Wanted(name, PyBytes_AS_STRING(content), size)
        with nogil:
            while done < count and now() < deadline and read_whole(<Wanted*>wanted.data + done):
                done += 1
        return contents[:done]
    finally:
        discard(&wanted)
