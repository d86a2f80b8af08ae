# cython: auto_pickle=False, cdivision=True
"""Examples to columns.

Records are taken a tile at a time. The first pass notes where each wanted feature lies, so the last copy of a name
wins. The second goes column by column while the tile is still in cache, so each loop sees one kind of value.
A record that does not fit is taken out of the columns again, and the next tile starts behind it.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ._bits cimport Cursor, copy_to_column, finish_copies
from ._column cimport (
    ANY_COUNT, FINE, IN_LISTS, MALFORMED, MISSING, NULLED, REFUSE, WRONG_COUNT, WRONG_KIND, Column, take_cells,
    take_steps, truncate,
)
from ._cpu cimport VARINT_SLACK
from ._locate cimport follow_layout, learn_layout, locate
from ._memory cimport Vector, discard, extend, push, reallocate, reserve, to_array, trim
from ._names cimport Names, add_name, discard_names, make_name, start_names
from ._spans cimport WORTH_RELEASING, Buffers, Span, Values, buffer_end, prefetch_ahead, span_start
from ._wire cimport BYTES, FIRST, FLOAT, INT64, SECOND, Cell, Field, read_field

import math
import os

import numpy as np

from streamrec._kernel import _types

cdef object UINT8 = np.dtype(np.uint8), BOOL = np.dtype(bool)
cdef object INT64_TYPE = np.dtype(np.int64), FLOAT32 = np.dtype(np.float32)
cdef Py_ssize_t MIN_SHARED_SIZE = _types.MIN_SHARED_SIZE, MAX_RECORD_VALUES = _types.MAX_RECORD_VALUES

cdef enum:
    LAYOUTS = 8
    TILE_ROWS = 32
    TILE_BYTES = 64 << 10
    TILE_CELLS = 16 << 10
    HEADROOM = 16  # Bytes before a default, since cells are also read backwards.


@cython.final
cdef class Parser:
    cdef tuple wanted
    cdef list defaults
    cdef bint sequences
    cdef Py_ssize_t width, stride, tile_rows
    # Columns are numbered features first, then feature lists, and each of the two has its own names.
    cdef Names names[2]
    cdef Vector blank_columns, blank_cells

    def __cinit__(self, wanted, *, bint sequences):
        cdef Column* column
        cdef bytes name, default
        cdef Names* names
        cdef Py_ssize_t number, row
        self.wanted = tuple(wanted)
        self.sequences = sequences
        self.width = len(self.wanted)
        # A row has a spare cell for unwanted values. An odd stride spreads a column's cells over the cache's sets.
        self.stride = self.width + 1 | 1
        self.tile_rows = max(1, min(<Py_ssize_t>TILE_ROWS, TILE_CELLS // self.stride))
        cdef Cell* cells = <Cell*>extend(&self.blank_cells, self.tile_rows * self.stride * sizeof(Cell))
        memset(cells, 0, self.blank_cells.size)
        self.defaults = []
        for i in range(2):
            start_names(&self.names[i], int.from_bytes(os.urandom(8)))
        for number, feature in enumerate(self.wanted):
            name, default = feature.name, bytes(HEADROOM) + feature.default
            self.defaults.append(default)
            column = <Column*>memset(extend(&self.blank_columns, sizeof(Column)), 0, sizeof(Column))
            column.kind = feature.kind
            column.count = ANY_COUNT if feature.shape is None else math.prod(feature.shape)
            column.item_size = sizeof(Span) if column.kind == BYTES else 4 if column.kind == FLOAT else 8
            column.absence = feature.absence
            column.default = Cell(<Cursor>default + HEADROOM, len(feature.default))
            column.stepped = feature.stepped
            column.packed = feature.packed
            column.fill_left = _types.MAX_STEP_FILL
            # An absent feature's cell starts as its default, so that it costs no more than a present one.
            for row in range(0 if column.stepped else self.tile_rows):
                cells[row * self.stride + number] = column.default
            if self.names[1].count and not column.stepped:
                raise ValueError("features must come before feature lists")
            names = &self.names[column.stepped]
            add_name(names, make_name(names, name, len(name), <Cursor>name + len(name)))
        reserve(&self.blank_columns, 0)

    def __dealloc__(self):
        discard_names(&self.names[0])
        discard_names(&self.names[1])
        discard(&self.blank_columns)
        discard(&self.blank_cells)

    def parse(self, buffers, spans, bint keep_going=False):
        cdef Job job = Job.__new__(Job, self, Values(buffers, spans))
        if job.records.is_large:
            with nogil:
                job.run(keep_going)
        else:
            job.run(keep_going)
        return job.parsed(tuple(buffers))


cdef int share_strings(Column* column, Values records) noexcept nogil:
    """Turn addresses into spans of the records' buffers. A default goes to one more buffer after those."""
    cdef Span* span = <Span*>column.values.data
    cdef Py_ssize_t _item, _tried, start, number = 0, count = records.buffers.count
    for _item in range(column.items):
        for _tried in range(count):
            start = span.start - <int64_t>records.views[number].buf
            if 0 <= start <= records.views[number].len - span.length:
                span[0] = Span(number, start, span.length)
                break
            number = number + 1 if number + 1 < count else 0
        else:
            span[0] = Span(count, span.start - <int64_t>column.default.data + HEADROOM if span.length else 0, span.length)
        span += 1
    return 0


cdef int settle_strings(Column* column, Values records, Vector* copies) except -1 nogil:
    cdef Span* spans = <Span*>column.values.data
    cdef Py_ssize_t i, total = 0
    cdef uint8_t* out
    for i in range(column.items):
        total += spans[i].length
    if not column.packed and total > MIN_SHARED_SIZE * column.items and total >= records.nbytes // 8:
        return share_strings(column, records)
    out = extend(copies, total)
    total = 0
    for i in range(column.items):
        if spans[i].length:  # A null has no address.
            copy_to_column(
                out + total, <Cursor>spans[i].start, spans[i].length, copies.size, spans[min(i + 1, column.items - 1)].start
            )
        spans[i].start = total
        total += spans[i].length
    return 0


cdef struct Refusal:
    int problem
    Py_ssize_t row, column, step, found


@cython.final
cdef class Job:
    """One call of `Parser.parse`."""

    cdef Parser parser
    cdef Values records
    cdef Py_ssize_t width
    cdef Column* columns
    cdef Vector* copies  # Of each column's byte strings.
    cdef Vector state, cells
    # A shuffle mixes the records of several writers, each with its own order of names.
    cdef Vector layouts[LAYOUTS]
    cdef Py_ssize_t learnt, latest
    cdef Py_ssize_t misses, patience  # Records in a row that left the layout early, and how many may.
    cdef Py_ssize_t stride, room
    cdef Cursor readable_ends[TILE_ROWS]

    cdef Refusal refusal  # The earliest of the current tile.
    cdef Vector refusals

    def __cinit__(self, Parser parser, Values records):
        cdef Py_ssize_t size = parser.blank_columns.size
        self.parser = parser
        self.records = records
        self.columns = <Column*>extend(&self.state, size + parser.width * sizeof(Vector))
        self.copies = <Vector*>(self.state.data + size)
        memcpy(self.columns, parser.blank_columns.data, size)
        memset(self.copies, 0, parser.width * sizeof(Vector))
        self.width = parser.width
        self.stride = parser.stride

    def __dealloc__(self):
        for i in range(self.width):
            discard(&self.columns[i].values)
            discard(&self.columns[i].valid)
            discard(&self.columns[i].cell_splits)
            discard(&self.columns[i].step_splits)
            discard(&self.copies[i])
        discard(&self.state)
        discard(&self.cells)
        discard(&self.refusals)
        for i in range(LAYOUTS):
            discard(&self.layouts[i])

    cdef void refuse(self, int problem, Py_ssize_t row, Py_ssize_t column, Py_ssize_t step) noexcept nogil:
        self.refusal = Refusal(problem, row, column, step, 0 if column < 0 else self.columns[column].found)

    cdef int run(self, bint keep_going) except -1 nogil:
        cdef Py_ssize_t i, first, row = 0, done = 0, tile_start, refused = 0
        cdef Py_ssize_t tile_rows = min(self.parser.tile_rows, self.records.count), used_rows = tile_rows
        cdef Cell* cells = <Cell*>extend(&self.cells, (tile_rows + 1) * self.stride * sizeof(Cell))
        for i in range(self.width):
            self.start_column(&self.columns[i])
        while row < self.records.count:
            first, tile_start = row, done
            self.room = MAX_RECORD_VALUES  # Only a tile's last record can be large.
            memcpy(cells, self.parser.blank_cells.data, used_rows * self.stride * sizeof(Cell))
            while row < min(self.records.count, first + tile_rows) and done - tile_start < TILE_BYTES:
                prefetch_ahead(self.records, row)
                self.readable_ends[row - first] = buffer_end(self.records.views, &self.records.spans[row])
                self.locate_record(row, cells + (row - first) * self.stride)
                if self.refusal.problem:
                    break
                done += self.records.spans[row].length
                row += 1
            used_rows = min(row + (self.refusal.problem != FINE) - first, tile_rows)
            for i in range(self.width):
                # After a problem, only an earlier row can take its place.
                self.fill_column(i, cells + i, first, (self.refusal.row if self.refusal.problem else row) - first)
                if self.columns[i].count == ANY_COUNT or self.columns[i].stepped:
                    self.plan_ahead(&self.columns[i].values, done)
            if self.refusal.problem:
                (<Refusal*>extend(&self.refusals, sizeof(Refusal)))[0] = self.refusal
                for i in range(self.width):
                    truncate(&self.columns[i], self.refusal.row - refused)
                for i in range(self.refusal.row + 1, row):
                    done -= self.records.spans[i].length
                row = self.refusal.row + 1 if keep_going else self.records.count
                refused += 1
                self.refusal.problem = FINE
        for i in range(self.width):
            trim(&self.columns[i].values)
            if self.columns[i].kind == BYTES:
                settle_strings(&self.columns[i], self.records, &self.copies[i])
        finish_copies()
        return 0

    cdef int start_column(self, Column* column) except -1 nogil:
        cdef Py_ssize_t rows = self.records.count, nbytes = self.records.nbytes
        # No more than the records could hold, however large the shape.
        cdef Py_ssize_t items = rows if column.count == ANY_COUNT else min(rows * column.count, rows + nbytes)
        if column.kind == INT64 and column.count > 1:
            items += min(10 * column.count, nbytes) + VARINT_SLACK
        column.room = &self.room
        reserve(&column.values, items * column.item_size)
        if column.count == ANY_COUNT:
            reserve(&column.cell_splits, 8 * (rows + 1))
            push(&column.cell_splits, 0)
        if column.absence >= NULLED:
            reserve(&column.valid, rows)
        if column.stepped:
            reserve(&column.step_splits, 8 * (rows + 1))
            push(&column.step_splits, 0)
        return 0

    cdef int plan_ahead(self, Vector* values, Py_ssize_t done) except -1 nogil:
        """Grow once, early, to the size that the records so far point to."""
        cdef double expected = min(<double>values.size / (done + 1), 12.0) * self.records.nbytes
        if expected > values.capacity and not self.refusal.problem:
            reallocate(values, <Py_ssize_t>(1.125 * expected))
        return 0

    cdef inline int locate_record(self, Py_ssize_t row, Cell* cells) except -1 nogil:
        cdef const Span* span = &self.records.spans[row]
        cdef Cursor p = span_start(self.records.views, span), end = p + span.length
        cdef Cursor readable_end = buffer_end(self.records.views, span)
        cdef const Names* names = self.parser.names
        cdef Field field
        cdef bint fine = True, has_lists = False
        while p < end and fine:
            p = read_field(p, end, &field)
            if p == NULL:
                fine = False
                break
            if field.tag == FIRST:
                fine = self.locate_features(field.data, field.end, readable_end, cells)
            elif field.tag == SECOND and self.parser.sequences:
                fine = locate(&names[1], field.data, field.end, readable_end, cells + names[0].count)
            elif field.tag == SECOND:
                has_lists = True
        if not fine:
            self.refuse(MALFORMED, row, -1, -1)
        elif has_lists:
            self.look_in_lists(row, cells, span_start(self.records.views, span), end)
        return 0

    cdef inline bint locate_features(self, Cursor p, Cursor end, Cursor readable_end, Cell* cells) except -1 nogil:
        cdef Cursor rest = p
        cdef Py_ssize_t number
        if readable_end - end > 32:
            rest = follow_layout(&self.layouts[self.latest], p, end, cells)
            if rest == p and self.misses <= LAYOUTS:
                for number in range(min(self.learnt, <Py_ssize_t>LAYOUTS)):
                    rest = follow_layout(&self.layouts[number], p, end, cells)
                    if rest != p:
                        self.latest = number
                        break
        if rest == end:
            self.misses, self.patience = 0, 0 if self.learnt < LAYOUTS else 2
            return True
        self.misses += 1
        if self.misses > self.patience:
            self.patience = 4 * self.patience + 4  # Ever less often while it does not help.
            self.latest = self.learnt % LAYOUTS
            self.learnt += 1
            learn_layout(&self.layouts[self.latest], self.parser.names, p, end, self.width)
        return locate(self.parser.names, rest, end, readable_end, cells)

    cdef void look_in_lists(self, Py_ssize_t row, const Cell* cells, Cursor p, Cursor end) noexcept nogil:
        """Refuse to call a feature absent when it is a feature list. To an Example, field 2 may hold anything."""
        cdef Cell* lists = <Cell*>(self.cells.data + self.cells.size) - self.stride
        cdef Field field
        cdef Py_ssize_t i
        memset(lists, 0, self.width * sizeof(Cell))
        while p < end:
            p = read_field(p, end, &field)
            if p == NULL or field.tag == SECOND and not locate(self.parser.names, field.data, field.end, end, lists):
                return
        for i in range(self.width):
            if lists[i].data != NULL and cells[i].data == self.columns[i].default.data:
                self.refuse(IN_LISTS, row, i, -1)
                return

    cdef int fill_column(self, Py_ssize_t number, const Cell* cells, Py_ssize_t first, Py_ssize_t rows) except -1 nogil:
        cdef Column* column = &self.columns[number]
        cdef Py_ssize_t i, steps_before
        cdef int problem
        if not column.stepped:
            i = column.cells
            problem = take_cells(column, cells, self.stride, rows, self.readable_ends, False)
            if problem:
                self.refuse(problem, first + column.cells - i, number, -1)
            return 0
        for i in range(rows):
            if cells[i * self.stride].data == NULL and column.absence == REFUSE:
                self.refuse(MISSING, first + i, number, -1)
                break
            steps_before = column.cells
            problem = take_steps(column, cells[i * self.stride], self.readable_ends[i])
            if problem:
                self.refuse(problem, first + i, number, -1 if problem == MALFORMED else column.cells - steps_before)
                break
        return 0

    cdef object fault(self, Refusal refusal):
        problem = _types.Problem(refusal.problem)
        if refusal.column < 0:
            return _types.Fault(refusal.row, problem)
        wanted = self.parser.wanted[refusal.column]
        found = refusal.found if refusal.problem in (WRONG_KIND, WRONG_COUNT) else 0
        return _types.Fault(refusal.row, problem, wanted.name, wanted.stepped, found, refusal.step)

    cdef object values_of(self, Py_ssize_t number, tuple buffers):
        cdef Column* column = &self.columns[number]
        cdef Vector* copies = &self.copies[number]
        if column.kind == BYTES:
            if copies.data == NULL:
                buffers += (np.frombuffer(self.parser.defaults[number], UINT8),)
            else:
                buffers = (to_array(copies, copies.size, UINT8),)
            return buffers, to_array(&column.values, (column.items, 3), INT64_TYPE)
        shape = column.items if column.count == ANY_COUNT else (column.cells,) + self.parser.wanted[number][2]
        return to_array(&column.values, shape, FLOAT32 if column.kind == FLOAT else INT64_TYPE)

    cdef object parsed(self, tuple buffers):
        cdef list values = [], cells = [], valid = [], cell_splits = [], step_splits = [], faults = []
        cdef Column* column
        cdef Py_ssize_t i
        for i in range(self.width):
            column = &self.columns[i]
            values.append(self.values_of(i, buffers))
            cells.append(column.cells)
            valid.append(to_array(&column.valid, column.cells, BOOL) if column.absence >= NULLED else None)
            cell_splits.append(splits_array(&column.cell_splits))
            step_splits.append(splits_array(&column.step_splits))
        for i in range(self.refusals.size // <Py_ssize_t>sizeof(Refusal)):
            faults.append(self.fault((<Refusal*>self.refusals.data)[i]))
        return _types.Parsed(values, cells, valid, cell_splits, step_splits, faults)


cdef object splits_array(Vector* splits):
    return to_array(splits, splits.size // 8, INT64_TYPE) if splits.size else None


ctypedef fused Narrow:
    uint8_t
    uint16_t
    uint32_t


cdef uint64_t copy_low_bytes(const uint64_t* values, Py_ssize_t count, uint64_t least, Narrow* out) noexcept nogil:
    """Gives every bit that is set in any value's distance from `least`."""
    cdef uint64_t bits = 0
    cdef Py_ssize_t i
    for i in range(count):
        bits |= values[i] - least
        out[i] = <Narrow>values[i]
    return bits


cdef uint64_t copy_narrowed(
    const uint64_t* values, Py_ssize_t count, uint64_t least, Py_ssize_t size, uint8_t* out
) noexcept nogil:
    if size == 4:
        return copy_low_bytes(values, count, least, <uint32_t*>out)
    if size == 2:
        return copy_low_bytes(values, count, least, <uint16_t*>out)
    return copy_low_bytes(values, count, least, out)


def narrow(values, dtype):
    if values.dtype != INT64_TYPE or dtype.kind not in "iu" or dtype.itemsize > 4:
        raise ValueError(f"cannot narrow {values.dtype} to {dtype}")
    cdef Buffers held = Buffers((values,))
    cdef const uint64_t* wide = <const uint64_t*>held.views.buf
    cdef Py_ssize_t count = held.views.len // 8, size = dtype.itemsize
    cdef uint64_t bits, least = -(1ULL << 8 * size - 1) if dtype.kind == "i" else 0
    cdef Vector out = Vector(NULL, 0, 0)
    extend(&out, count * size)
    if held.views.len < WORTH_RELEASING:
        bits = copy_narrowed(wide, count, least, size, out.data)
    else:
        with nogil:
            bits = copy_narrowed(wide, count, least, size, out.data)
    narrowed = to_array(&out, values.shape, dtype)
    return None if bits >> 8 * size else narrowed
