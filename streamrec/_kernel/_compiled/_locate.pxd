# Finding the wanted values in a serialized map. Most writers repeat the order of their names, so entries are first
# held against the layout of an earlier record, which costs one comparison each. The hash table takes the rest.

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from ._bits cimport Cursor, likely, matches32
from ._memory cimport Vector, extend
from ._names cimport Name, Names, make_name, slot_of
from ._wire cimport Cell, Entry, read_entry

cdef enum:
    MAX_LAYOUT = 4096
    MAX_PATTERN_NAME = 32 - 5


# A short entry up to its value's length: FIRST, size, FIRST, length, name, SECOND. The size is masked but for its top bit.
cdef struct Pattern:
    uint8_t expected[32]
    uint8_t mask[32]
    Py_ssize_t name_length
    Py_ssize_t number  # Of its cell.


cdef inline int32_t number_of(const Names* names, const Entry* entry, Cursor readable_end) noexcept nogil:
    cdef Name name = make_name(names, entry.name, entry.name_length, readable_end)
    return slot_of(names, &name)[0]


cdef inline int learn_layout(
    Vector* layout, const Names* names, Cursor p, Cursor end, Py_ssize_t unwanted
) except -1 nogil:
    """Take the patterns of a map's first entries. Names that are not wanted get the cell `unwanted`."""
    cdef Entry entry
    cdef Pattern* pattern
    cdef Cursor start
    layout.size = 0
    while p < end and layout.size < MAX_LAYOUT * <Py_ssize_t>sizeof(Pattern):
        start = p
        p = read_entry(p, end, &entry)
        if p == NULL or not entry.is_short or entry.name_length > MAX_PATTERN_NAME:
            break
        pattern = <Pattern*>memset(extend(layout, sizeof(Pattern)), 0, sizeof(Pattern))
        memcpy(pattern.expected, start, entry.name_length + 5)
        memset(pattern.mask, 0xFF, entry.name_length + 5)
        pattern.expected[1], pattern.mask[1] = 0, 0x80
        pattern.name_length = entry.name_length
        pattern.number = number_of(names, &entry, end)
        if pattern.number < 0:
            pattern.number = unwanted
    return 0


cdef inline Cursor follow_layout(const Vector* layout, Cursor p, Cursor end, Cell* cells) noexcept nogil:
    """Note values as long as the entries are as expected, and give the rest. 33 bytes past `end` may be read."""
    cdef const Pattern* pattern = <Pattern*>layout.data
    cdef const Pattern* last = <Pattern*>(<size_t>layout.data + layout.size)
    cdef Cursor value, after
    while pattern != last and likely(matches32(p, pattern.expected, pattern.mask)):
        value = p + 6 + pattern.name_length
        after = p + 2 + p[1]
        if not likely(after <= end and after - value == value[-1]):
            break
        cells[pattern.number] = Cell(value, after - value)
        p = after
        pattern += 1
    return p


cdef inline bint locate(const Names* shared, Cursor p, Cursor end, Cursor readable_end, Cell* cells) noexcept nogil:
    """Note the wanted values of a map's entries. False if it is malformed."""
    cdef Names names = shared[0]  # A copy can stay in registers while cells are written.
    cdef Entry entry
    cdef int32_t number
    while p < end:
        p = read_entry(p, end, &entry)
        if p == NULL:
            return False
        if likely(entry.name != NULL):
            number = number_of(&names, &entry, readable_end)
            if number >= 0:
                cells[number] = entry.value
    return True
