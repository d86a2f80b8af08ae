# The numbers of any message into their columns: one at a time, or a whole run of small messages at once.
#
# A list of points or states is mostly items of one layout, with the same tags at the same places. Such a run is
# found by comparing masked blocks of bytes, and is then copied column by column, with no tag to decode.

from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ._bits cimport Cursor, join_septets, likely, load32, load64, matches32, store32, store64
from ._tree cimport BOOL, ZIGZAG, Node, child_numbered, make_ready, splits_of
from ._wire cimport FIXED32, FIXED64, VARINT, read_varint


cdef extern from * nogil:
    int trailing_zeros "__builtin_ctzll"(uint64_t word)


cdef enum:
    BLOCK = 32  # What `matches32` compares. It may look this far past an item.
    MAX_STRIDE = 8 * BLOCK
    MAX_FIELDS = 128  # A field takes two bytes or more.
    MAX_RUN = 256  # A run is read once for each column, so it has to stay in the cache.


# An item of a repeated message that holds only plain numbers, from its own tag on.
cdef struct Layout:
    Py_ssize_t stride, count
    uint8_t mask[MAX_STRIDE]  # The bits that say where the values lie.
    uint8_t model[MAX_STRIDE]  # What those bits are.
    Node* fields[MAX_FIELDS]
    uint8_t offsets[MAX_FIELDS]


cdef inline Cursor take_varint(Cursor p, Cursor end, uint64_t* value) noexcept nogil:
    cdef uint64_t word, stops
    if likely(p < end and p[0] < 0x80):
        value[0] = p[0]
        return p + 1
    if end - p >= 8:
        word = load64(p)
        stops = ~word & 0x8080808080808080ULL
        if stops:
            value[0] = join_septets(word & (stops ^ (stops - 1)))
            return p + (trailing_zeros(stops) >> 3) + 1
    return read_varint(p, end, value)


cdef inline Cursor take_number(uint32_t wire, Cursor p, Cursor end, uint64_t* value) noexcept nogil:
    if wire == VARINT:
        return take_varint(p, end, value)
    if end - p < (8 if wire == FIXED64 else 4):
        return NULL
    value[0] = load64(p) if wire == FIXED64 else load32(p)
    return p + (8 if wire == FIXED64 else 4)


cdef inline void store_number(Node* node, Py_ssize_t index, uint64_t value) noexcept nogil:
    if node.holds == BOOL:
        node.values.data[index] = value != 0
    elif node.size == 4:
        if node.holds == ZIGZAG:
            value = (<uint32_t>value >> 1) ^ (0 - (value & 1))
        store32(node.values.data + 4 * index, <uint32_t>value)
    else:
        if node.holds == ZIGZAG:
            value = (value >> 1) ^ (0 - (value & 1))
        store64(node.values.data + 8 * index, value)


cdef inline bint learn_layout(Layout* layout, Node* nodes, Node* node, Cursor item, Cursor p, Cursor end) noexcept nogil:
    """Describe an item that has been read, so it is well formed. Its fields start at `p`. Gives False if it cannot."""
    cdef uint64_t tag, value
    cdef Cursor start
    cdef Node* field
    cdef Py_ssize_t _word, at = 0, padded = (end - item + BLOCK - 1) & -BLOCK
    layout.stride, layout.count = end - item, 0
    memset(layout.mask + padded - BLOCK, 0, BLOCK)
    memset(layout.mask, 0xFF, layout.stride)
    while p < end:
        start = take_varint(p, end, &tag)
        field = child_numbered(nodes, node, tag >> 3)
        if tag == field.plain_tag:
            layout.fields[layout.count], layout.offsets[layout.count] = field, start - item
            layout.count += 1
        elif field != nodes or tag & 7 not in (VARINT, FIXED32, FIXED64):  # Unwanted numbers are no obstacle.
            return False
        p = take_number(tag & 7, start, end, &value)
        memset(layout.mask + (start - item), 0x80 if tag & 7 == VARINT else 0, p - start)
    for _word in range(padded >> 3):
        store64(layout.model + at, load64(item + at) & load64(layout.mask + at))
        at += 8
    return True


cdef inline Py_ssize_t count_alike(const Layout* layout, Cursor p, Py_ssize_t most) noexcept nogil:
    cdef Py_ssize_t count, at, stride = layout.stride
    for count in range(most):
        at = 0
        while at < stride:
            if not matches32(p + at, layout.model + at, layout.mask + at):
                return count
            at += BLOCK
        p += stride
    return most


cdef inline void copy_column(uint8_t* out, Cursor p, Py_ssize_t stride, Py_ssize_t count, size_t size) noexcept nogil:
    """Four values a turn, since the loop would cost more than the copy. `size` is a constant where this is inlined."""
    cdef Py_ssize_t _turn, i
    for _turn in range(count >> 2):
        for i in range(4):
            memcpy(out + i * size, p + i * stride, size)
        out, p = out + 4 * size, p + 4 * stride
    for i in range(count & 3):
        memcpy(out + i * size, p + i * stride, size)


cdef inline void copy_numbers(Node* node, Py_ssize_t row, Cursor p, Py_ssize_t stride, Py_ssize_t count) noexcept nogil:
    cdef uint8_t* out = node.values.data + row * node.size
    cdef Py_ssize_t i
    cdef uint64_t value = 0
    if node.wire == FIXED64:
        copy_column(out, p, stride, count, 8)
    elif node.wire == FIXED32:
        copy_column(out, p, stride, count, 4)
    elif node.holds == BOOL and p[0] < 0x80:
        for i in range(count):
            out[i] = p[i * stride] != 0
    else:
        for i in range(count):
            read_varint(p + i * stride, p + i * stride + 10, &value)  # The layout has shown that it ends in time.
            store_number(node, row + i, value)
    memset(node.valid.data + row, True, count)


cdef inline Py_ssize_t read_run(
    Node* nodes, Node* node, Cursor item, Cursor fields, Cursor p, Py_ssize_t most, double scale
) except -1 nogil:
    """Read up to `most` items from `p` on that have the layout of `item`, which ends there. Gives their number.

    A BLOCK of the record must follow the last of them.
    """
    cdef Layout layout
    cdef Py_ssize_t i, count
    cdef int32_t inner = node.first_list
    if not learn_layout(&layout, nodes, node, item, fields, p):
        return 0
    count = count_alike(&layout, p, min(most, <Py_ssize_t>MAX_RUN))
    if not count:
        return 0
    if node.count + count > node.ready:
        make_ready(nodes, node, count, scale)
    for i in range(layout.count):
        copy_numbers(layout.fields[i], node.count, p + layout.offsets[i], layout.stride, count)
    while inner:
        for i in range(count):
            splits_of(nodes + inner)[node.count + i] = nodes[inner].count
        inner = nodes[inner].next_list
    node.count += count
    return count
