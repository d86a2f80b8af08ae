# cython: auto_pickle=False, cdivision=True
"""Columns to Examples and SequenceExamples, in the one form that every parser reads alike: name, value, one packed run."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ._bits cimport Cursor, leading_zeros, likely, spread_septets, store32, store64
from ._memory cimport Vector, discard, extend, reserve, to_array, trim
from ._spans cimport WORTH_RELEASING, Buffers, Span, Values, span_start
from ._wire cimport BYTES, DELIMITED, FIRST, FLOAT, INT64, SECOND, Kind

import numpy as np

from streamrec._kernel import _types

cdef Py_ssize_t MAX_MESSAGE_SIZE = _types.MAX_MESSAGE_SIZE

cdef enum:
    MAX_HEADER = 6  # A tag, and a length below 2^35.
    SLACK = 8  # A varint is stored as a whole word.


cdef struct Source:
    Cursor name
    Py_ssize_t name_length
    Kind kind
    Py_ssize_t count
    Py_ssize_t cells
    const void* values  # Numbers, or spans.
    const Py_buffer* views
    const int64_t* splits
    Cursor valid
    const int64_t* step_splits  # NULL unless it is a feature list.
    Cursor step_valid


cdef inline Py_ssize_t varint_size(uint64_t value) noexcept nogil:
    if likely(value < 1 << 28):  # Counting zeros is slow on some x86 CPUs.
        return 1 + (value >= 1 << 7) + (value >= 1 << 14) + (value >= 1 << 21)
    return (640 - 9 * leading_zeros(value | 1)) >> 6


cdef inline Py_ssize_t field_size(Py_ssize_t length) noexcept nogil:
    return length + (2 if likely(length < 0x80) else 1 + varint_size(length))


cdef inline uint8_t* put_varint(uint8_t* out, uint64_t value) noexcept nogil:
    cdef Py_ssize_t size = varint_size(value)
    cdef uint32_t word = <uint32_t>value
    if likely(value < 1 << 28):
        word += 3 * (word & 0x0FFFC000U)  # The same as spread_septets, in fewer steps.
        word += word & 0x3F803F80U
        store32(out, word | 0x00808080U >> (32 - 8 * size))
    elif size <= 8:
        store64(out, spread_septets(value) | 0x0080808080808080ULL >> (64 - 8 * size))
    else:
        store64(out, spread_septets(value) | 0x8080808080808080ULL)
        out[8] = value >> 56  # Its top bit is set just when there is a tenth byte.
        out[9] = 1
    return out + size


cdef inline uint8_t* put_header(uint8_t* out, int tag, Py_ssize_t length) noexcept nogil:
    out[0] = tag
    if length < 0x80:
        out[1] = length
        return out + 2
    return put_varint(out + 1, length)


cdef inline uint8_t* add_field(Vector* message, int tag, Py_ssize_t length) except NULL nogil:
    """Give the place for the field's content."""
    cdef uint8_t* out = reserve(message, MAX_HEADER + length + SLACK)
    message.size += field_size(length)
    return put_header(out, tag, length)


cdef inline uint8_t* add_entry(Vector* entries, const Source* source, Py_ssize_t length) except NULL nogil:
    """Give the place for the entry's value."""
    cdef Py_ssize_t name_length = source.name_length
    cdef uint8_t* out = add_field(entries, FIRST, field_size(name_length) + field_size(length))
    out = put_header(out, FIRST, name_length)
    memcpy(out, source.name, name_length)
    return put_header(out + name_length, SECOND, length)


@cython.final
cdef class Encoder:
    cdef list held
    cdef Py_ssize_t rows, work
    cdef Vector sources, data, spans
    cdef Vector varints, steps, lists  # Parts that wait until their lengths are known.

    def __cinit__(self, columns, Py_ssize_t rows):
        self.held = []
        self.rows = rows
        for column in columns:
            self.add(column)

    def __dealloc__(self):
        discard(&self.sources)
        discard(&self.varints)
        discard(&self.steps)
        discard(&self.lists)
        discard(&self.data)
        discard(&self.spans)

    cdef const Py_buffer* hold(self, buffer, Py_ssize_t least) except NULL:
        cdef Buffers held = Buffers((buffer,))
        if held.views.len < least:
            raise ValueError("a column is shorter than its splits or its rows need")
        self.held.append(held)
        self.work += held.views.len
        return held.views

    cdef add(self, column):
        cdef Source source
        cdef Values strings
        cdef const Py_buffer* view = self.hold(column.name, 0)
        source.name, source.name_length, source.kind = <Cursor>view.buf, view.len, column.kind
        source.cells, source.valid, source.step_splits, source.step_valid = self.rows, NULL, NULL, NULL
        if column.valid is not None:
            source.valid = <Cursor>self.hold(column.valid, self.rows).buf
        if column.step_splits is not None:
            source.cells = len(column.splits) - 1
            source.step_splits = <const int64_t*>self.hold(column.step_splits, 8 * (self.rows + 1)).buf
        if column.step_valid is not None:
            source.step_valid = <Cursor>self.hold(column.step_valid, source.cells).buf
        source.splits = <const int64_t*>self.hold(column.splits, 8 * (source.cells + 1)).buf
        if source.kind == BYTES:
            strings = Values(*column.values)
            self.held.append(strings)
            self.work += strings.nbytes
            source.values, source.views, source.count = strings.spans, strings.views, strings.count
        else:
            view = self.hold(column.values, 0)
            source.values, source.views, source.count = view.buf, NULL, view.len // (4 if source.kind == FLOAT else 8)
        (<Source*>extend(&self.sources, sizeof(Source)))[0] = source

    cdef inline int put_feature(self, const Source* source, Py_ssize_t cell) except -1 nogil:
        """Add an entry to the record, or a step to `steps`. Gives 1 if it is too large."""
        cdef Py_ssize_t i, start = source.splits[cell], stop = source.splits[cell + 1], length = 0, list_size = 0
        cdef const Span* spans = <const Span*>source.values
        cdef const uint64_t* numbers = <const uint64_t*>source.values
        cdef Cursor packed = NULL
        cdef uint8_t* out
        if not 0 <= start <= stop <= source.count:
            with gil:
                raise ValueError(f"the splits of cell {cell} are outside its column")
        if source.kind == BYTES:
            for i in range(start, stop):
                list_size += field_size(spans[i].length)
        elif source.kind == FLOAT:
            packed, length = <Cursor>source.values + 4 * start, 4 * (stop - start)
        else:
            packed = out = reserve(&self.varints, 10 * (stop - start) + SLACK)
            for i in range(start, stop):
                out = put_varint(out, numbers[i])
            length = out - packed
        if length:
            list_size = field_size(length)
        if list_size > MAX_MESSAGE_SIZE:
            return 1
        if source.step_splits == NULL:
            out = add_entry(&self.data, source, field_size(list_size))
        else:
            out = add_field(&self.steps, FIRST, field_size(list_size))
        out = put_header(out, source.kind << 3 | DELIMITED, list_size)
        if length:
            memcpy(put_header(out, FIRST, length), packed, length)
        elif source.kind == BYTES:
            for i in range(start, stop):
                out = put_header(out, FIRST, spans[i].length)
                memcpy(out, span_start(source.views, spans + i), spans[i].length)
                out += spans[i].length
        return 0

    cdef int put_feature_list(self, const Source* source, Py_ssize_t row) except -1 nogil:
        """Add an entry to `lists`. Gives 1 if it is too large."""
        cdef Py_ssize_t step, start = source.step_splits[row], stop = source.step_splits[row + 1]
        if not 0 <= start <= stop <= source.cells:
            with gil:
                raise ValueError(f"the steps of row {row} are outside its column")
        self.steps.size = 0
        reserve(&self.steps, 0)
        for step in range(start, stop):
            if source.step_valid != NULL and not source.step_valid[step]:
                add_field(&self.steps, FIRST, 0)
            elif self.put_feature(source, step) or self.steps.size > MAX_MESSAGE_SIZE:
                return 1
        memcpy(add_entry(&self.lists, source, self.steps.size), self.steps.data, self.steps.size)
        return 0

    cdef Py_ssize_t run(self) except -1 nogil:
        """Gives the number of rows written, which is short if one is too large."""
        cdef const Source* sources = <Source*>self.sources.data
        cdef Span* spans = <Span*>extend(&self.spans, self.rows * sizeof(Span))
        cdef uint8_t header[MAX_HEADER + SLACK]
        cdef Py_ssize_t row, i, start, header_size
        cdef bint too_large
        reserve(&self.data, self.work)
        for row in range(self.rows):
            # The length of the features is known last, so their header goes at the end of a gap that is left for it.
            store64(reserve(&self.data, 8), 0)
            start = self.data.size = self.data.size + MAX_HEADER
            for i in range(self.sources.size // <Py_ssize_t>sizeof(Source)):
                if sources[i].valid != NULL and not sources[i].valid[row]:
                    continue
                if sources[i].step_splits == NULL:
                    too_large = self.put_feature(sources + i, row)
                else:
                    too_large = self.put_feature_list(sources + i, row)
                if too_large or self.data.size - start + self.lists.size > MAX_MESSAGE_SIZE:
                    return row
            header_size = put_header(header, FIRST, self.data.size - start) - header
            start -= header_size
            memcpy(self.data.data + start, header, header_size)
            if self.lists.size:
                memcpy(add_field(&self.data, SECOND, self.lists.size), self.lists.data, self.lists.size)
                self.lists.size = 0
            if self.data.size - start > MAX_MESSAGE_SIZE:
                return row
            spans[row] = Span(0, start, self.data.size - start)
        trim(&self.data)
        return self.rows


def encode_examples(columns, Py_ssize_t rows):
    cdef Encoder encoder = Encoder(columns, rows)
    cdef Py_ssize_t written
    if encoder.work < WORTH_RELEASING:
        written = encoder.run()
    else:
        with nogil:
            written = encoder.run()
    if written < rows:
        raise OverflowError(written)
    return to_array(&encoder.data, encoder.data.size, np.uint8), to_array(&encoder.spans, (rows, 3), np.int64)
