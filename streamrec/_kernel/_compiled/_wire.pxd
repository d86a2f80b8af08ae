# Protobuf's wire format, and the map entries of Example. A function that gives a Cursor gives NULL on malformed input.

from libc.stdint cimport UINT32_MAX, uint32_t, uint64_t

from ._bits cimport Cursor, likely, load32

cdef enum:
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    START_GROUP = 3
    END_GROUP = 4
    FIXED32 = 5

    # The tags of delimited fields 1 to 3.
    FIRST = 0x0A
    SECOND = 0x12
    THIRD = 0x1A

    MAX_GROUP_DEPTH = 100  # As in protobuf.

cdef enum Kind:
    NO_KIND, BYTES, FLOAT, INT64


cdef struct Field:
    uint32_t tag
    Cursor data
    Cursor end


# A serialized value. Data is NULL if it is absent. A negative length is that of a whole map entry that has the value
# in several parts, which are to be merged.
cdef struct Cell:
    Cursor data
    Py_ssize_t length


cdef struct Entry:
    Cursor name
    Py_ssize_t name_length
    Cell value
    bint looks_foreign
    bint is_short  # In the form that every writer gives an entry of under 128 bytes.


cdef inline Cursor read_varint(Cursor p, Cursor end, uint64_t* value) noexcept nogil:
    cdef int shift = 0
    value[0] = 0
    while p < end and shift < 70:
        value[0] |= <uint64_t>(p[0] & 0x7F) << shift
        p += 1
        if p[-1] < 0x80:
            return p
        shift += 7
    return NULL


cdef inline Cursor read_tag_and_value(Cursor p, Cursor end, Field* field) noexcept nogil:
    cdef uint64_t tag, length = 0
    cdef Cursor start = p
    p = read_varint(p, end, &tag)
    if p == NULL or p - start > 5 or tag > UINT32_MAX or tag & 7 > FIXED32:
        return NULL
    field.tag = <uint32_t>tag
    field.data = p
    if tag & 7 == VARINT:
        field.end = read_varint(p, end, &length)
        return field.end
    if tag & 7 == DELIMITED:
        p = field.data = read_varint(p, end, &length)
    elif tag & 7 == FIXED64:
        length = 8
    elif tag & 7 == FIXED32:
        length = 4
    if p == NULL or length > <uint64_t>(end - p):
        return NULL
    field.end = p + length
    return field.end


cdef inline Cursor read_unusual_field(Cursor p, Cursor end, Field* field) noexcept nogil:
    cdef uint32_t open_groups[MAX_GROUP_DEPTH]
    cdef int depth = 1
    cdef Field inner
    p = read_tag_and_value(p, end, field)
    if p == NULL or field.tag < 8 or field.tag & 7 == END_GROUP:
        return NULL
    if field.tag & 7 != START_GROUP:
        return p
    open_groups[0] = field.tag
    while depth:
        p = read_tag_and_value(p, end, &inner)
        if p == NULL:
            return NULL
        if inner.tag & 7 == START_GROUP:
            if depth == MAX_GROUP_DEPTH:
                return NULL
            open_groups[depth] = inner.tag
            depth += 1
        elif inner.tag & 7 == END_GROUP:
            depth -= 1
            if inner.tag != open_groups[depth] + 1:
                return NULL
    return p


cdef inline Cursor read_field(Cursor p, Cursor end, Field* field) noexcept nogil:
    """Read the field at `p`, which is below `end`, and give the start of the next."""
    cdef Py_ssize_t length
    cdef Field unusual
    if likely(end - p >= 3 and p[0] & 0x87 == DELIMITED and p[0] > 7 and p[1] & p[2] < 0x80):
        field.tag = p[0]
        if p[1] < 0x80:
            length = p[1]
            field.data = p + 2
        else:
            length = p[1] & 0x7F | p[2] << 7
            field.data = p + 3
        if length > end - field.data:
            return NULL
        field.end = field.data + length
        return field.end
    p = read_unusual_field(p, end, &unusual)
    field[0] = unusual
    return p


cdef inline Cursor read_any_entry(Cursor p, Cursor end, Entry* entry) noexcept nogil:
    cdef Field outer, field
    cdef int parts = 0
    cdef Cursor after = read_field(p, end, &outer)
    entry[0] = Entry(NULL, 0, Cell(NULL, 0), True, False)
    if after == NULL or outer.tag != FIRST:
        return after
    entry[0] = Entry(outer.data, 0, Cell(outer.data, 0), False, False)
    p = outer.data
    while p < outer.end:
        p = read_field(p, outer.end, &field)
        if p == NULL:
            return NULL
        if field.tag == FIRST:
            entry.name = field.data
            entry.name_length = field.end - field.data
        elif field.tag != SECOND:
            entry.looks_foreign = True
        else:
            parts += 1
            if field.end > field.data and entry.value.length:
                entry.value = Cell(outer.data, outer.data - outer.end)
            elif field.end > field.data:
                entry.value = Cell(field.data, field.end - field.data)
    # In a message that wraps Examples, what stands in the place of a name is a message itself.
    if parts == 0 and entry.name_length > 0 and entry.name[0] == FIRST:
        entry.looks_foreign = True
    return after


cdef inline Cursor read_entry(Cursor p, Cursor end, Entry* entry) noexcept nogil:
    """Read a field of Features or FeatureLists. If it is no map entry, the name is NULL."""
    cdef Py_ssize_t size, name_length, value_length
    cdef Entry other
    # The short form: FIRST, size, FIRST, length, name, SECOND, length, value.
    if likely(end - p >= 6 and load32(p) & 0x80FF80FFU == FIRST << 16 | FIRST):
        size = p[1]
        name_length = p[3]
        value_length = size - name_length - 4
        if likely(
            value_length >= 0 and size + 2 <= end - p
            and p[4 + name_length] == SECOND and p[5 + name_length] == value_length
        ):
            entry[0] = Entry(p + 4, name_length, Cell(p + 6 + name_length, value_length), False, True)
            return p + 2 + size
    p = read_any_entry(p, end, &other)
    entry[0] = other
    return p


# Walks the fields of a Cell's value, through all its parts.
cdef struct Fields:
    Cursor p
    Cursor end
    Cursor next_part
    Cursor entry_end


cdef inline Fields fields_of(Cell cell) noexcept nogil:
    if cell.length > 0:
        return Fields(cell.data, cell.data + cell.length, NULL, NULL)
    if cell.length < 0:
        return Fields(NULL, NULL, cell.data, cell.data - cell.length)
    return Fields(NULL, NULL, NULL, NULL)


cdef inline int next_field(Fields* fields, Field* field) noexcept nogil:
    """1 for a field, 0 at the end, -1 for malformed input."""
    while fields.p == fields.end:
        if fields.next_part == fields.entry_end:
            return 0
        fields.next_part = read_field(fields.next_part, fields.entry_end, field)
        if fields.next_part == NULL:
            return -1
        if field.tag == SECOND:
            fields.p = field.data
            fields.end = field.end
    fields.p = read_field(fields.p, fields.end, field)
    return 1 if fields.p != NULL else -1


cdef inline Kind kind_of_tag(uint32_t tag) noexcept nogil:
    return <Kind>(tag >> 3) if tag & 7 == DELIMITED and tag <= THIRD else NO_KIND
