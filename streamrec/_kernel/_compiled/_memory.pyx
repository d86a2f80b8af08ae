# cython: auto_pickle=False, cdivision=True
"""Memory for buffers and columns. Freed blocks are kept for reuse, since a page fault costs more than a decode."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock, PyThread_type_lock
)
from libc.string cimport memcpy, memset

from ._bits cimport leading_zeros

import os

import numpy as np


cdef extern from "intrinsics/pages.h" nogil:
    const bint RECYCLE_BLOCKS
    void* take_pages(size_t size)
    void return_pages(void* start, size_t size)


cdef enum:
    USUALLY_KEPT = 64 << 20
    SMALLEST = 512
    LARGE = 1 << 20
    LARGEST = 32 << 20
    SHELVES = 4 * 26  # Four sizes to each power of two.
    STAND_INS = 2
    LOCK_TRIES = 1000


# The free blocks of one size. Each holds the address of the next.
cdef struct Shelf:
    void* top
    Py_ssize_t block_size
    int64_t last_used


cdef Shelf shelves[SHELVES]
cdef Py_ssize_t kept = 0, most_kept = USUALLY_KEPT
cdef int64_t clock = 0
# Never waited for: whoever keeps finding it taken goes to the system instead, so a fork cannot leave a deadlock.
cdef PyThread_type_lock lock = PyThread_allocate_lock()
cdef object ndarray = np.ndarray
cdef object UINT8 = np.dtype(np.uint8)


cdef bint try_lock() noexcept nogil:
    """It is nearly always free again at once. Giving up then would add a block to the list for good, each time."""
    for _ in range(LOCK_TRIES):
        if PyThread_acquire_lock(lock, NOWAIT_LOCK):
            return True
    return False


cdef inline bint is_recycled(Py_ssize_t size) noexcept nogil:
    return RECYCLE_BLOCKS and SMALLEST <= size <= LARGEST


cdef inline int step_bits(Py_ssize_t size) noexcept nogil:
    return 61 - leading_zeros(size - 1)


cdef Shelf* visit_shelf(Py_ssize_t size) noexcept nogil:
    global clock
    cdef int bits = step_bits(size)
    cdef Shelf* shelf = &shelves[4 * bits + ((size - 1) >> bits & 3)]
    clock += 1
    shelf.block_size = size
    shelf.last_used = clock
    return shelf


cdef Shelf* stocked_shelf(Py_ssize_t* size) noexcept nogil:
    """The shelf of `size`. If that is empty, one of the next larger sizes may stand in, and becomes `size`."""
    cdef Shelf* shelf = visit_shelf(size[0])
    cdef int larger
    if shelf.top == NULL:
        for larger in range(1, STAND_INS + 1):
            if shelf[larger].top != NULL:
                size[0] = shelf[larger].block_size
                return visit_shelf(size[0])
    return shelf


cdef void* pop_block(Shelf* shelf) noexcept nogil:
    global kept
    cdef void* block = shelf.top
    if block != NULL:
        shelf.top = (<void**>block)[0]
        kept -= shelf.block_size
    return block


cdef Shelf* stalest_shelf() noexcept nogil:
    cdef Shelf* stalest = NULL
    cdef int i
    for i in range(SHELVES):
        if shelves[i].top != NULL and (stalest == NULL or shelves[i].last_used < stalest.last_used):
            stalest = &shelves[i]
    return stalest


cdef void shrink_to(Py_ssize_t size) noexcept nogil:
    cdef Shelf* shelf
    while kept > size:
        shelf = stalest_shelf()
        return_pages(pop_block(shelf), shelf.block_size)


cdef void drop_outgrown(Py_ssize_t size) noexcept nogil:
    """Before a large block is made, give up as many bytes in blocks of a quarter its size or more, which proved too small.

    Otherwise each size would keep its own peak. Only a larger block ever replaces one, so this comes to an end.
    """
    cdef Shelf* shelf = visit_shelf(size) - 1
    cdef Py_ssize_t left = size
    for _ in range(8):
        while shelf.top != NULL and left > size // 4:
            left -= shelf.block_size
            return_pages(pop_block(shelf), shelf.block_size)
        shelf -= 1


cdef void discard(Vector* vector) noexcept nogil:
    global kept
    cdef Shelf* shelf
    if is_recycled(vector.capacity) and try_lock():
        shrink_to(most_kept - vector.capacity)
        shelf = visit_shelf(vector.capacity)
        (<void**>vector.data)[0] = shelf.top
        shelf.top = vector.data
        kept += vector.capacity
        PyThread_release_lock(lock)
    elif vector.data != NULL:
        return_pages(vector.data, vector.capacity)
    memset(vector, 0, sizeof(Vector))


cdef int reallocate(Vector* vector, Py_ssize_t capacity) except -1 nogil:
    cdef Vector moved = Vector(NULL, vector.size, capacity)
    if is_recycled(capacity):
        moved.capacity = ((capacity - 1 >> step_bits(capacity)) + 1) << step_bits(capacity)
        if try_lock():
            moved.data = <uint8_t*>pop_block(stocked_shelf(&moved.capacity))
            if moved.data == NULL and moved.capacity >= LARGE:
                drop_outgrown(moved.capacity)
            PyThread_release_lock(lock)
    if moved.data == NULL:
        moved.data = <uint8_t*>take_pages(moved.capacity)
    if moved.data == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {capacity} bytes")
    if vector.size:
        memcpy(moved.data, vector.data, vector.size)
    discard(vector)
    vector[0] = moved
    return 0


cdef int trim(Vector* vector) except -1 nogil:
    """Give back most of the unused room, so that an array holds about the memory that it reports."""
    if vector.capacity > 2 * vector.size + SMALLEST:
        reallocate(vector, vector.size)
    return 0


@cython.final
@cython.freelist(256)
cdef class Block:
    """The owner of an array's memory."""

    cdef Vector vector

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.vector.data, self.vector.size, False, flags)

    def __dealloc__(self):
        discard(&self.vector)


cdef object to_array(Vector* vector, object shape, object dtype):
    cdef Block block = Block.__new__(Block)
    reserve(vector, 0)
    block.vector = vector[0]
    memset(vector, 0, sizeof(Vector))
    return ndarray(shape, dtype, block)


def allocate(Py_ssize_t nbytes):
    cdef Vector vector = Vector(NULL, 0, 0)
    if nbytes < 0:
        raise ValueError(f"cannot allocate {nbytes} bytes")
    cdef Py_ssize_t kept_before = kept
    extend(&vector, nbytes)
    if nbytes > LARGE and kept > kept_before - nbytes:  # It did not come from the free list.
        with nogil:  # The first write to fresh memory may clear a huge page, which takes long.
            vector.data[0] = 0
    return to_array(&vector, nbytes, UINT8)


def keep_more(Py_ssize_t nbytes):
    global most_kept
    most_kept = max(most_kept + nbytes, <Py_ssize_t>USUALLY_KEPT)
    with nogil:
        if try_lock():
            shrink_to(most_kept)
            PyThread_release_lock(lock)


def bytes_kept():
    return kept


def _mend_after_fork():
    """If another thread was busy with the shelves, they may be torn: start again without them."""
    global kept, most_kept, lock
    most_kept = USUALLY_KEPT  # The streams that asked for more stay with the parent.
    if PyThread_acquire_lock(lock, NOWAIT_LOCK):
        PyThread_release_lock(lock)
    else:
        memset(shelves, 0, sizeof(shelves))
        kept = 0
        lock = PyThread_allocate_lock()


os.register_at_fork(after_in_child=_mend_after_fork)
