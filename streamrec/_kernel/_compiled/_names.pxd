# A hash table from feature names to numbers, which count from 0 in the order of adding. It is so sparse that a
# look-up seldom needs a second probe, so its speed does not depend on the order of a record's features.

from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from ._bits cimport Cursor, first_bytes, likely, load64, mix
from ._memory cimport Vector, discard, extend

cdef enum:
    MIN_SLOTS = 1024
    SLOTS_PER_NAME = 8


# The two words are the whole of a name of up to 16 bytes. For a longer one, `tail` is a hash of the rest.
cdef struct Name:
    uint64_t head
    uint64_t tail
    Py_ssize_t length
    Cursor data


cdef struct Names:
    Vector names
    Vector slots  # Each is a name's number, or -1.
    size_t mask
    Py_ssize_t count
    uint64_t seed


cdef inline Name make_name(const Names* table, Cursor data, Py_ssize_t length, Cursor readable_end) noexcept nogil:
    cdef uint8_t padded[16]
    cdef Cursor source = data
    cdef uint64_t digest
    cdef Py_ssize_t done = 8
    if likely(length <= 16):
        if not likely(readable_end - data >= 16):
            memset(padded, 0, 16)
            source = <Cursor>memcpy(padded, data, length)
        return Name(first_bytes(source, length), first_bytes(source + 8, length - 8), length, data)
    digest = table.seed
    while length - done > 8:
        digest = mix(digest ^ load64(data + done), table.seed)
        done += 8
    return Name(load64(data), digest ^ load64(data + length - 8), length, data)


cdef inline Name* name_at(const Names* table, Py_ssize_t number) noexcept nogil:
    return <Name*>table.names.data + number


cdef inline int32_t* slot_of(const Names* table, const Name* name) noexcept nogil:
    """The slot that holds the name's number, or else the empty one where it would go."""
    cdef int32_t* slots = <int32_t*>table.slots.data
    cdef size_t place = mix(name.head ^ table.seed, name.tail + name.length - table.seed) >> 24 & table.mask
    cdef const Name* held
    while slots[place] >= 0:
        held = name_at(table, slots[place])
        if likely(held.head == name.head and held.tail == name.tail and held.length == name.length):
            if likely(name.length <= 16) or memcmp(held.data, name.data, name.length) == 0:
                break
        place = place + 1 & table.mask
    return slots + place


cdef inline int make_slots(Names* table, size_t count) except -1 nogil:
    cdef int32_t number
    discard(&table.slots)
    memset(extend(&table.slots, 4 * count), 0xFF, 4 * count)
    table.mask = count - 1
    for number in range(table.count):
        slot_of(table, name_at(table, number))[0] = number
    return 0


cdef inline int start_names(Names* table, uint64_t seed) except -1 nogil:
    """A seed that files cannot know keeps them from making names collide."""
    table.seed = seed | 1
    return make_slots(table, MIN_SLOTS)


cdef inline Py_ssize_t add_name(Names* table, Name name) except -1 nogil:
    """Add a name that is not there yet. Its bytes must outlive the table."""
    if <size_t>table.count * SLOTS_PER_NAME > table.mask:
        make_slots(table, 2 * (table.mask + 1))
    (<Name*>extend(&table.names, sizeof(Name)))[0] = name
    slot_of(table, &name)[0] = table.count
    table.count += 1
    return table.count - 1


cdef inline void forget_names_from(Names* table, Py_ssize_t number) noexcept nogil:
    while table.count > number:  # Newest first, so that no probe sequence is cut.
        table.count -= 1
        slot_of(table, name_at(table, table.count))[0] = -1
        table.names.size -= sizeof(Name)


cdef inline void discard_names(Names* table) noexcept nogil:
    discard(&table.names)
    discard(&table.slots)
