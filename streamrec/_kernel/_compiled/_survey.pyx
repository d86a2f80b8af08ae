# cython: auto_pickle=False, cdivision=True
"""Which features some records have, and of what kinds."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from ._bits cimport Cursor, likely
from ._column cimport FINE, FOREIGN, HAS_LISTS, MALFORMED, TOO_MANY_FEATURES, WRONG_KIND
from ._memory cimport Vector, discard, extend, push
from ._names cimport Name, Names, add_name, discard_names, forget_names_from, make_name, name_at, slot_of, start_names
from ._spans cimport Span, Values, buffer_end, is_utf8, prefetch_ahead, span_start
from ._wire cimport (
    FIRST, NO_KIND, SECOND, Cell, Entry, Field, Fields, fields_of, kind_of_tag, next_field, read_entry, read_field
)

import os

from streamrec._kernel import _types

cdef Py_ssize_t MAX_FEATURES = _types.MAX_FEATURES
cdef uint64_t SEED = int.from_bytes(os.urandom(8))


cdef struct Seen:
    int kind  # In the records that were taken.
    int new_kind
    Py_ssize_t row  # The last one that has the name,
    Cell value  # and its value there.


# The features, or the feature lists.
cdef struct Part:
    bint wanted
    Names names
    Vector seen
    Vector present  # The numbers of this record's names.
    Py_ssize_t taken  # How many names there were before this record.


cdef struct Refusal:
    Py_ssize_t row
    int problem
    bint stepped
    int found
    Py_ssize_t number


cdef inline int kind_of_feature(Cell cell) noexcept nogil:
    """-1 if it is malformed."""
    cdef Fields fields
    cdef Field field
    cdef int status, kind = NO_KIND
    if likely(2 <= cell.length < 130 and cell.data[1] == cell.length - 2 and kind_of_tag(cell.data[0])):
        return cell.data[0] >> 3
    fields = fields_of(cell)
    while True:
        status = next_field(&fields, &field)
        if status <= 0:
            return status or kind
        kind = kind_of_tag(field.tag) or kind


cdef int kind_of_steps(Cell cell) noexcept nogil:
    """That of the first step that has one."""
    cdef Fields fields = fields_of(cell)
    cdef Field field
    cdef int status, kind = NO_KIND
    while kind == NO_KIND:
        status = next_field(&fields, &field)
        if status <= 0:
            return status
        if field.tag == FIRST:
            kind = kind_of_feature(Cell(field.data, field.end - field.data))
    return kind


@cython.final
cdef class Survey:
    cdef Values records
    cdef Part parts[2]
    cdef bint refuses_lists
    cdef Vector refusals
    cdef Refusal refusal
    cdef bint looks_foreign, has_values

    def __cinit__(self, Values records, bint context, lists):
        self.records = records
        self.parts[0].wanted = context
        self.parts[1].wanted = bool(lists)
        self.refuses_lists = lists is None
        start_names(&self.parts[0].names, SEED)
        start_names(&self.parts[1].names, SEED)

    def __dealloc__(self):
        for i in range(2):
            discard_names(&self.parts[i].names)
            discard(&self.parts[i].seen)
            discard(&self.parts[i].present)
        discard(&self.refusals)

    cdef int run(self) except -1 nogil:
        cdef Py_ssize_t row
        cdef int i
        for row in range(self.records.count):
            prefetch_ahead(self.records, row)
            self.refusal = Refusal(row, FINE, False, 0, -1)
            self.refusal.problem = self.read_record(row) or self.judge(0) or self.judge(1)
            if self.refusal.problem:
                (<Refusal*>extend(&self.refusals, sizeof(Refusal)))[0] = self.refusal
            for i in range(2):
                settle(&self.parts[i], self.refusal.problem == FINE)
        return 0

    cdef int read_record(self, Py_ssize_t row) except -1 nogil:
        cdef const Span* span = &self.records.spans[row]
        cdef Cursor p = span_start(self.records.views, span), end = p + span.length
        cdef Field field
        cdef int problem
        cdef bint has_lists = False
        self.looks_foreign = self.has_values = False
        while p < end:
            p = read_field(p, end, &field)
            if p == NULL:
                return MALFORMED
            if field.tag == SECOND and self.refuses_lists:
                has_lists |= field.end > field.data
            elif field.tag == FIRST or field.tag == SECOND:
                problem = self.read_map(
                    &self.parts[field.tag == SECOND], field.data, field.end, buffer_end(self.records.views, span), row
                )
                if problem:
                    return problem
            else:
                self.looks_foreign = True
        if has_lists:
            return HAS_LISTS
        return FOREIGN if self.looks_foreign and not self.has_values else FINE

    cdef int read_map(self, Part* part, Cursor p, Cursor end, Cursor readable_end, Py_ssize_t row) except -1 nogil:
        cdef Entry entry
        cdef Name name
        cdef Py_ssize_t number, any_lengths = 0
        cdef Seen* seen
        while p < end:
            p = read_entry(p, end, &entry)
            if p == NULL:
                return MALFORMED
            if entry.looks_foreign:
                self.looks_foreign = True
            if entry.name == NULL:
                continue
            any_lengths |= entry.value.length
            if not part.wanted:
                continue
            name = make_name(&part.names, entry.name, entry.name_length, readable_end)
            number = slot_of(&part.names, &name)[0]
            if number < 0:
                if part.names.count == MAX_FEATURES:
                    return TOO_MANY_FEATURES
                number = add_name(&part.names, name)
                (<Seen*>extend(&part.seen, sizeof(Seen)))[0] = Seen(NO_KIND, NO_KIND, -1, Cell(NULL, 0))
            seen = <Seen*>part.seen.data + number
            seen.value = entry.value
            if seen.row != row:
                seen.row = row
                push(&part.present, number)
        self.has_values |= any_lengths != 0
        return FINE

    cdef int judge(self, bint stepped) noexcept nogil:
        cdef Part* part = &self.parts[stepped]
        cdef Py_ssize_t i, number
        cdef Seen* seen
        cdef const Name* name
        for number in range(part.taken, part.names.count):
            name = name_at(&part.names, number)
            if not is_utf8(name.data, name.data + name.length):
                return MALFORMED
        for i in range(part.present.size // 8):
            number = (<int64_t*>part.present.data)[i]
            seen = <Seen*>part.seen.data + number
            seen.new_kind = kind_of_steps(seen.value) if stepped else kind_of_feature(seen.value)
            if not likely(seen.new_kind == seen.kind):
                if seen.new_kind < 0:
                    return MALFORMED
                if seen.kind and seen.new_kind:
                    self.refusal = Refusal(self.refusal.row, WRONG_KIND, stepped, seen.new_kind, number)
                    return WRONG_KIND
        return FINE

    cdef bytes name_of(self, bint stepped, Py_ssize_t number):
        cdef const Name* name = name_at(&self.parts[stepped].names, number)
        return name.data[:name.length]

    cdef tuple kinds_of(self, bint stepped):
        cdef const Seen* seen = <Seen*>self.parts[stepped].seen.data
        cdef Py_ssize_t i, count = self.parts[stepped].names.count
        return tuple(sorted([(self.name_of(stepped, i), seen[i].kind) for i in range(count) if seen[i].kind]))

    cdef list faults(self):
        cdef list faults = []
        cdef Refusal refusal
        cdef Py_ssize_t i
        for i in range(self.refusals.size // <Py_ssize_t>sizeof(Refusal)):
            refusal = (<Refusal*>self.refusals.data)[i]
            name = None if refusal.number < 0 else self.name_of(refusal.stepped, refusal.number)
            faults.append(
                _types.Fault(refusal.row, _types.Problem(refusal.problem), name, refusal.stepped, refusal.found)
            )
        return faults


cdef void settle(Part* part, bint take) noexcept nogil:
    """Take in the record's names and kinds, or leave no trace of them."""
    cdef Py_ssize_t i
    cdef Seen* seen
    if take:
        for i in range(part.present.size // 8):
            seen = <Seen*>part.seen.data + (<int64_t*>part.present.data)[i]
            seen.kind |= seen.new_kind  # They are equal, or one is none.
        part.taken = part.names.count
    else:
        forget_names_from(&part.names, part.taken)
        part.seen.size = part.taken * sizeof(Seen)
    part.present.size = 0


def survey(buffers, spans, *, bint context, lists):
    cdef Survey state = Survey(Values(buffers, spans), context, lists)
    if state.records.is_large:
        with nogil:
            state.run()
    else:
        state.run()
    return _types.Surveyed(state.kinds_of(False), state.kinds_of(True), state.faults())
