# Cells into one column. A function that gives a Problem gives -1 when memory runs out.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from ._bits cimport Cursor, copy_to_column, join_septets, likely, load32, load64
from ._cpu cimport VARINT_SLACK, cpu
from ._memory cimport Vector, extend, push, reserve
from ._spans cimport Span
from ._wire cimport (
    BYTES, FIRST, FIXED32, FLOAT, INT64, NO_KIND, SECOND, THIRD, VARINT, Cell, Field, Fields, Kind, fields_of,
    kind_of_tag, next_field, read_field, read_varint,
)

# These two follow the classes of the same names in _types.py.
cdef enum Absence:
    REFUSE, EMPTY, DEFAULT, NULLED, NULLED_IF_EMPTY

cdef enum Problem:
    FINE, MALFORMED, MISSING, WRONG_KIND, WRONG_COUNT, IN_LISTS, TOO_MUCH_FILL, HAS_LISTS, FOREIGN, TOO_MANY_FEATURES,
    TOO_MANY_VALUES

cdef enum:
    ANY_COUNT = -1
    STEPS_AT_ONCE = 64
    STRING_COST = 64


cdef struct Column:
    Kind kind
    Py_ssize_t count
    Py_ssize_t item_size
    Absence absence
    Cell default
    bint stepped
    bint packed
    Py_ssize_t fill_left
    Py_ssize_t* room  # What is left of MAX_RECORD_VALUES. All columns share it.

    # Until the column is finished, a byte string is a Span whose start is an address.
    Vector values
    Vector valid
    Vector cell_splits
    Vector step_splits
    Py_ssize_t cells
    Py_ssize_t items
    uintptr_t next_cell  # An address to fetch early.
    Py_ssize_t found  # The kind or count that was refused.


# The next four take a run of cells that each hold one short value in the usual form, and give its length. That form
# is: the kind's tag, size, FIRST, size, value. Every cell has at least 6 bytes of headers before it.

cdef inline Py_ssize_t take_small_ints(const Cell* cell, Py_ssize_t stride, Py_ssize_t n, uint64_t* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint32_t word, spare_bits
    for i in range(n):
        if not likely(<size_t>(8 - cell.length) < 4):
            return i
        spare_bits = 8 * (8 - cell.length)
        word = (load32(cell.data + cell.length - 4) ^ 0x00808080U) >> spare_bits
        if not likely(
            load32(cell.data) == (THIRD | 6 << 8 | FIRST << 16 | 4 << 24) - spare_bits * 0x00200020U
            and not word & 0x80808080U
        ):
            return i
        word -= (word & 0x7F007F00U) >> 1
        out[i] = word - 3 * (word >> 16 << 14)
        cell += stride
    return n


cdef inline Py_ssize_t take_ints(const Cell* cell, Py_ssize_t stride, Py_ssize_t n, uint64_t* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint64_t size, word, last
    for i in range(n):
        size = cell.length - 4
        if not likely(size - 1 < 10 and load32(cell.data) == (THIRD | 2 << 8 | FIRST << 16) + size * 0x01000100):
            return i
        if likely(size <= 8):
            # Reading back from the value's end never leaves the record.
            word = load64(cell.data + size - 4) >> (64 - 8 * size)
            if not likely(word & 0x8080808080808080ULL == 0x0080808080808080ULL >> (64 - 8 * size)):
                return i
            out[i] = join_septets(word)
        else:
            word = load64(cell.data + 4)
            last = cell.data[size + 3]
            if ~word & 0x8080808080808080ULL or last >= 0x80 or cell.data[12] >> 7 != size - 9:
                return i
            out[i] = join_septets(word) | <uint64_t>(cell.data[12] & 0x7F) << 56 | (last & size - 9) << 63
        cell += stride
    return n


cdef inline Py_ssize_t take_floats(const Cell* cell, Py_ssize_t stride, Py_ssize_t n, uint32_t* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        if not likely(cell.length == 8 and load32(cell.data) == SECOND | 6 << 8 | FIRST << 16 | 4 << 24):
            return i
        out[i] = load32(cell.data + 4)
        cell += stride
    return n


cdef inline Py_ssize_t take_strings(const Cell* cell, Py_ssize_t stride, Py_ssize_t n, Span* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint64_t size
    for i in range(n):
        size = cell.length - 4
        if not likely(size < 126 and load32(cell.data) == (FIRST | 2 << 8 | FIRST << 16) + size * 0x01000100):
            return i
        out[i] = Span(0, <int64_t>(cell.data + 4), size)
        cell += stride
    return n


cdef inline Py_ssize_t take_singles(Column* column, const Cell* cell, Py_ssize_t stride, Py_ssize_t n) except -1 nogil:
    cdef uint8_t* out = reserve(&column.values, n * column.item_size)
    cdef int64_t* splits
    cdef Py_ssize_t i, first = column.items
    if column.kind == INT64:
        i = take_small_ints(cell, stride, n, <uint64_t*>out)
        n = i + take_ints(cell + i * stride, stride, n - i, <uint64_t*>out + i)
    elif column.kind == FLOAT:
        n = take_floats(cell, stride, n, <uint32_t*>out)
    else:
        n = take_strings(cell, stride, n, <Span*>out)
    column.values.size += n * column.item_size
    column.cells += n
    column.items += n
    if column.count == ANY_COUNT:
        splits = <int64_t*>extend(&column.cell_splits, 8 * n)
        for i in range(n):
            splits[i] = first + i + 1
    elif column.absence >= NULLED:
        memset(extend(&column.valid, n), 1, n)
    return n


cdef inline Py_ssize_t count_varints(Cursor p, Cursor end) noexcept nogil:
    cdef Py_ssize_t count = 0
    while p < end:
        count += p[0] < 0x80
        p += 1
    return count


cdef inline int append_list(Column* column, Cursor p, Cursor end, Cursor readable_end) except -1 nogil:
    cdef Vector* values = &column.values
    cdef Field field
    cdef Py_ssize_t length
    cdef uint64_t* out
    cdef uint64_t* stop
    while p < end:
        p = read_field(p, end, &field)
        if p == NULL:
            return MALFORMED
        if column.room[0] < 0:
            return TOO_MANY_VALUES
        length = field.end - field.data
        if column.kind == BYTES:
            if field.tag == FIRST:
                (<Span*>extend(values, sizeof(Span)))[0] = Span(0, <int64_t>field.data, length)
                column.items += 1
                column.room[0] -= STRING_COST
        elif column.kind == FLOAT:
            if field.tag == FIRST or field.tag == 8 | FIXED32:
                if length & 3:
                    return MALFORMED
                copy_to_column(extend(values, length), field.data, length, values.capacity, column.next_cell)
                column.items += length >> 2
        elif field.tag == FIRST:
            if 8 * length > column.room[0] and 8 * count_varints(field.data, field.end) > column.room[0]:
                return TOO_MANY_VALUES
            out = <uint64_t*>reserve(values, 8 * (length + VARINT_SLACK))
            stop = cpu.varints(field.data, field.end, readable_end, out)
            if stop == NULL:
                return MALFORMED
            values.size += 8 * (stop - out)
            column.items += stop - out
            column.room[0] -= 8 * (stop - out)
        elif field.tag == 8 | VARINT:
            read_varint(field.data, field.end, <uint64_t*>extend(values, 8))
            column.items += 1
            column.room[0] -= 8
    return FINE


cdef inline int append_feature(Column* column, Cell cell, Cursor readable_end, Kind* kind) except -1 nogil:
    """Lists of one kind join, and a list of another kind replaces them."""
    cdef Py_ssize_t first = column.items
    cdef Fields fields = fields_of(cell)
    cdef Field field
    cdef int status
    kind[0] = NO_KIND
    while True:
        status = next_field(&fields, &field)
        if status <= 0:
            return MALFORMED if status else FINE
        if kind_of_tag(field.tag) == NO_KIND:
            continue
        kind[0] = kind_of_tag(field.tag)
        if kind[0] != column.kind:
            column.items = first
            column.values.size = first * column.item_size
        else:
            status = append_list(column, field.data, field.end, readable_end)
            if status:
                return status


cdef inline int append_stand_in(Column* column) except -1 nogil:
    cdef Py_ssize_t size = column.count * column.item_size
    cdef Kind kind
    if column.absence == REFUSE:
        return MISSING
    if column.stepped:
        column.fill_left -= size + column.default.length
        if column.fill_left < 0:
            return TOO_MUCH_FILL
    if column.absence == DEFAULT:
        return append_feature(column, column.default, column.default.data + column.default.length, &kind)
    memset(extend(&column.values, size), 0, size)
    column.items += column.count
    return FINE


cdef inline int take_any_cell(Column* column, Cell cell, Cursor readable_end) except -1 nogil:
    cdef Py_ssize_t first = column.items
    cdef Kind kind = NO_KIND
    cdef int problem
    cdef bint absent
    if cell.data != column.default.data:
        problem = append_feature(column, cell, readable_end, &kind)
        if problem:
            return problem
    if kind != NO_KIND and kind != column.kind:
        column.found = kind
        return WRONG_KIND
    if column.count == ANY_COUNT:
        push(&column.cell_splits, column.items)
    else:
        absent = kind == NO_KIND or column.items == first and column.absence == NULLED_IF_EMPTY
        problem = append_stand_in(column) if absent else FINE
        if problem:
            return problem
        if column.items - first != column.count:
            column.found = column.items - first
            return WRONG_COUNT
        if column.absence >= NULLED:
            extend(&column.valid, 1)[0] = not absent
    column.cells += 1
    return FINE


cdef inline int take_cells(
    Column* column, const Cell* cells, Py_ssize_t stride, Py_ssize_t n, const Cursor* readable_ends, bint same_end
) except -1 nogil:
    """On a problem, `column.cells` has counted the cells before it."""
    cdef Py_ssize_t done = 0
    cdef int problem
    while done < n:
        if <size_t>(cells[done * stride].length - 4) < 126 and (column.count == 1 or column.count == ANY_COUNT):
            done += take_singles(column, cells + done * stride, stride, n - done)
            if done == n:
                break
        column.next_cell = <uintptr_t>cells[min(done + 1, n - 1) * stride].data
        problem = take_any_cell(column, cells[done * stride], readable_ends[0 if same_end else done])
        if problem:
            return problem
        done += 1
    return FINE


cdef inline int take_steps(Column* column, Cell feature_list, Cursor readable_end) except -1 nogil:
    cdef Cell steps[STEPS_AT_ONCE]
    cdef Fields fields = fields_of(feature_list)
    cdef Field field
    cdef int problem, status = 1, n
    while status:
        n = 0
        while n < STEPS_AT_ONCE:
            status = next_field(&fields, &field)
            if status < 0:
                return MALFORMED
            if status == 0:
                break
            if field.tag == FIRST:
                steps[n] = Cell(field.data, field.end - field.data)
                n += 1
        problem = take_cells(column, steps, 1, n, &readable_end, True)
        if problem:
            return problem
    push(&column.step_splits, column.cells)
    return FINE


cdef inline void truncate(Column* column, Py_ssize_t rows) noexcept nogil:
    """Keep the cells of the first `rows` records, all of which the column has taken."""
    column.cells = rows
    if column.stepped:
        column.cells = (<int64_t*>column.step_splits.data)[rows]
        column.step_splits.size = 8 * (rows + 1)
    if column.count == ANY_COUNT:
        column.items = (<int64_t*>column.cell_splits.data)[column.cells]
        column.cell_splits.size = 8 * (column.cells + 1)
    else:
        column.items = column.cells * column.count
    if column.absence >= NULLED:
        column.valid.size = column.cells
    column.values.size = column.items * column.item_size
