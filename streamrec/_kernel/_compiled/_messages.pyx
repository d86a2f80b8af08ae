# cython: auto_pickle=False, cdivision=True
"""Any protobuf message to columns.

One pass over each record puts every value straight into its column. A later copy of a singular field overwrites the
earlier one, and a repeated field appends, which is how protobuf merges. A record that does not fit is taken out of
the columns again.

_tree.pxd has the columns themselves, and _numbers.pxd the quick way for lists of small messages.
"""

cimport cython
from libc.stdint cimport UINT32_MAX, UINT64_MAX, int32_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ._bits cimport Cursor, likely, load32, load64, store32, store64, unlikely
from ._memory cimport Vector, discard, extend, to_array, trim
from ._numbers cimport BLOCK, MAX_STRIDE, read_run, store_number, take_number, take_varint
from ._spans cimport Span, Values, is_utf8, prefetch_ahead, span_start
from ._tree cimport (
    BOOL, BYTES, MAP, MESSAGE, OWN_BUFFER, SERIALIZED, STRING, Node, child_numbered, clear_rows, close_rows,
    drop_items, drop_replaced_entries, find_number, make_ready, splits_of, string_start,
)
from ._wire cimport DELIMITED, END_GROUP, FIXED32, FIXED64, START_GROUP, VARINT, Field, read_field

import os
from array import array

import numpy as np

from streamrec._kernel import _message_types, _types

cdef object UINT8 = np.dtype(np.uint8), BOOL_TYPE = np.dtype(bool), INT64_TYPE = np.dtype(np.int64)
cdef Py_ssize_t MIN_SHARED_SIZE = _types.MIN_SHARED_SIZE

# This follows the class of the same name in _message_types.py.
cdef enum Flaw:
    FINE, MALFORMED, NOT_UTF8, TOO_LARGE, CROWDED

cdef enum:
    DIRECT_NUMBERS = 256  # Fields with lower numbers are found in a table, and the others by bisection.
    MOST_PLANNED_GROWTH = 16  # No more is allocated on a guess, for each byte of payloads.


cdef struct Refusal:
    Py_ssize_t row, flaw, node, position


# The state of the pass over one record.
cdef struct Walk:
    Node* nodes
    Py_ssize_t buffer
    Cursor buffer_start, record_start, record_end
    Py_ssize_t room  # The bytes of columns that the record may still take.
    double scale
    Cursor group_end, after_group  # Where the latest closing tag starts and ends.
    Refusal refusal


cdef int refuse(Walk* walk, Flaw flaw, Node* node, Cursor place) noexcept nogil:
    walk.refusal = Refusal(0, flaw, node - walk.nodes, place - walk.record_start)
    return flaw


cdef inline bint is_unknown_enum(const Node* node, uint64_t value) noexcept nogil:
    return node.is_closed and find_number(node, <int32_t>value) < 0


cdef void choose(Walk* walk, Node* node, Py_ssize_t row) noexcept nogil:
    """Make `node` the member that its oneof has, in place of any other."""
    cdef Node* first = walk.nodes + node.oneof
    cdef Node* other = walk.nodes + first.chosen
    if first.chosen and first.chosen_row == row and other != node:
        walk.room -= other.cost  # Else a short record could switch between two wide messages for a long time.
        clear_rows(walk.nodes, other, walk.nodes + other.end, row, row + 1)
    first.chosen, first.chosen_row = node - walk.nodes, row


cdef inline Py_ssize_t begin_item(Walk* walk, Node* node) except -1 nogil:
    cdef Py_ssize_t item = node.count
    cdef int32_t inner = node.first_list
    if unlikely(item == node.ready):
        make_ready(walk.nodes, node, 1, walk.scale)
    while inner:
        splits_of(walk.nodes + inner)[item] = walk.nodes[inner].count
        inner = walk.nodes[inner].next_list
    node.count = item + 1
    walk.room -= node.cost
    return item


cdef inline Py_ssize_t begin_value(Walk* walk, Node* node, Py_ssize_t row) except -1 nogil:
    """Note that a row has the field, and give the index at which its value goes."""
    if node.repeated:
        return begin_item(walk, node)
    if node.oneof:
        choose(walk, node, row)
    node.valid.data[row] = True
    return row


cdef int read_packed(Walk* walk, Node* node, Cursor start, Cursor p, Cursor end) except -1 nogil:
    cdef Py_ssize_t i, count = 0, item = node.count
    cdef uint64_t value = 0
    if node.wire == VARINT:
        for i in range(end - p):
            count += p[i] < 0x80
    elif (end - p) % node.size:
        return refuse(walk, MALFORMED, node, start)
    else:
        count = (end - p) // node.size
    walk.room -= count * node.size
    if walk.room < 0:
        return refuse(walk, TOO_LARGE, node, start)
    if item + count > node.ready:
        make_ready(walk.nodes, node, count, walk.scale)
    if node.wire != VARINT:
        if count:
            memcpy(node.values.data + item * node.size, p, end - p)
        node.count += count
        return FINE
    while p < end:
        p = take_varint(p, end, &value)
        if p == NULL:
            return refuse(walk, MALFORMED, node, start)
        if not is_unknown_enum(node, value):
            store_number(node, item, value)
            item += 1
    node.count = item
    return FINE


cdef inline int store_string(Walk* walk, Node* node, Py_ssize_t index, Cursor p, Cursor end) except -1 nogil:
    cdef Span* span = <Span*>node.values.data + index
    if likely(node.holds != SERIALIZED or node.repeated or not span.length):
        span[0] = Span(walk.buffer, p - walk.buffer_start, end - p)
        return 0
    # Only the last row is ever written, so a value that is in `own` already lies at its end.
    if span.buffer != OWN_BUFFER:
        memcpy(extend(&node.own, span.length), walk.buffer_start + span.start, span.length)
        span[0] = Span(OWN_BUFFER, node.own.size - span.length, span.length)
    memcpy(extend(&node.own, end - p), p, end - p)
    span.length += end - p
    return 0


cdef inline Py_ssize_t read_alike(Walk* walk, Node* node, Cursor item, Cursor fields, Cursor p, Cursor end) except -1 nogil:
    """Read the items after `item` that are laid out as it is, as far as the record has room. Gives their size."""
    cdef Py_ssize_t count, stride = p - item
    if walk.record_end - end < BLOCK:
        end = walk.record_end - min(<Py_ssize_t>BLOCK, walk.record_end - p)
    if not 4 <= stride <= MAX_STRIDE or end - p < 2 * stride:
        return 0
    # The next two start with the same tag and length. A shorter run would not repay the search.
    if ((load32(item) ^ load32(p)) | (load32(item) ^ load32(p + stride))) & 0xFFFF:
        return 0
    count = min((end - p) // stride, walk.room // node.cost)
    count = read_run(walk.nodes, node, item, fields, p, count, walk.scale)
    walk.room -= count * node.cost
    return count * stride


cdef int read_message(Walk* walk, Node* message, Py_ssize_t row, Cursor p, Cursor end) except -1 nogil:
    """Read fields up to `end`, or in a group up to its closing tag. Gives a Flaw. The tree bounds the recursion."""
    cdef Node* nodes = walk.nodes
    cdef Node* node
    cdef Cursor start, stop
    cdef uint64_t tag, value, wide
    cdef uint32_t wire
    cdef Py_ssize_t index
    cdef Field unknown
    cdef int flaw
    while p < end:
        start, tag = p, p[0]
        p += 1
        if unlikely(tag >= 0x80):
            p = take_varint(start, end, &wide)
            if p == NULL or p - start > 5 or wide > UINT32_MAX:
                return refuse(walk, MALFORMED, message, start)
            tag = wide
        node, wire = child_numbered(nodes, message, tag >> 3), tag & 7

        if likely(tag == node.plain_tag):
            if wire == FIXED64 and likely(end - p >= 8):
                store64(node.values.data + 8 * row, load64(p))
                p += 8
            elif wire == FIXED32 and likely(end - p >= 4):
                store32(node.values.data + 4 * row, load32(p))
                p += 4
            else:
                p = take_number(wire, p, end, &value)
                if p == NULL:
                    return refuse(walk, MALFORMED, node, start)
                store_number(node, row, value)
            node.valid.data[row] = True
            continue

        if node == nodes or wire != node.wire and not (wire == DELIMITED and node.repeated and node.holds < BYTES):
            if wire == END_GROUP and message.wire == START_GROUP and tag >> 3 == message.number:
                walk.group_end, walk.after_group = start, p
                return FINE
            p = read_field(start, end, &unknown)
            if p == NULL:
                return refuse(walk, MALFORMED, message, start)
            node.mistyped = True
            continue

        if wire != DELIMITED and wire != START_GROUP:
            p = take_number(wire, p, end, &value)
            if p == NULL:
                return refuse(walk, MALFORMED, node, start)
            if is_unknown_enum(node, value):
                message.has_unknown_enum = True
                continue
            index = begin_value(walk, node, row)
            if walk.room < 0:
                return refuse(walk, TOO_LARGE, node, start)
            store_number(node, index, value)
            continue

        stop = end
        if wire == DELIMITED:
            p = take_varint(p, end, &value)
            if p == NULL or value > <uint64_t>(end - p):
                return refuse(walk, MALFORMED, node, start)
            stop = p + value
        if node.holds < BYTES:
            flaw = read_packed(walk, node, start, p, stop)
            if flaw:
                return flaw
            p = stop
            continue
        index = begin_value(walk, node, row)
        if walk.room < 0:
            return refuse(walk, TOO_LARGE, node, start)
        if node.holds >= MESSAGE or wire == START_GROUP:
            node.has_unknown_enum = False
            flaw = read_message(walk, node, index, p, stop)
            if flaw:
                return flaw
            if node.holds == MAP and node.has_unknown_enum:
                drop_items(nodes, node, index)
            if wire == START_GROUP:
                stop = walk.group_end
            elif node.holds == MESSAGE and node.repeated:
                stop += read_alike(walk, node, start, p, stop, end)
        if node.holds < MESSAGE:
            if node.holds == STRING and not is_utf8(p, stop):
                return refuse(walk, NOT_UTF8, node, start)
            store_string(walk, node, index, p, stop)
        p = walk.after_group if wire == START_GROUP else stop
    return refuse(walk, MALFORMED, message, end) if message.wire == START_GROUP else FINE


cdef bint settle_strings(Node* node, Values records) except -1 nogil:
    """Copy a column's strings to its `own`, unless they are large. Gives whether they stay where they were."""
    cdef Span* spans = <Span*>node.values.data
    cdef Py_ssize_t i, total = 0, count = node.values.size // sizeof(Span)
    cdef Vector copies = Vector(NULL, 0, 0)
    for i in range(count):
        total += spans[i].length
    if total > MIN_SHARED_SIZE * count and total >= records.nbytes // 8:
        for i in range(count):
            if spans[i].buffer == OWN_BUFFER:
                spans[i].buffer = records.buffers.count
        return True
    extend(&copies, total)
    total = 0
    for i in range(count):
        if spans[i].length:
            memcpy(copies.data + total, string_start(node, records.views, &spans[i]), spans[i].length)
        spans[i] = Span(0, total, spans[i].length)
        total += spans[i].length
    discard(&node.own)
    node.own = copies
    return False


@cython.final
cdef class MessageParser:
    cdef tuple tree
    cdef list dtypes, tables
    cdef Vector blank_nodes
    cdef uint64_t seed

    def __cinit__(self, tree):
        cdef Py_ssize_t index
        cdef Node* node
        self.tree = tuple(tree)
        self.dtypes = [None if given.dtype is None else np.dtype(given.dtype) for given in self.tree]
        self.tables = []
        self.seed = int.from_bytes(os.urandom(8))
        cdef Node* nodes = <Node*>extend(&self.blank_nodes, len(self.tree) * sizeof(Node))
        memset(nodes, 0, self.blank_nodes.size)
        children = [{} for _ in self.tree]
        for index, cost in enumerate(_message_types.costs_of(self.tree)):
            given, node = self.tree[index], nodes + index
            self.describe(node, given)
            node.cost, node.end = cost, index + 1
            if index:
                children[given.parent][given.number] = index
                node.owner = given.parent if self.tree[given.parent].repeated else nodes[<int32_t>given.parent].owner
            if index and node.repeated:
                node.next_list = nodes[node.owner].first_list
                nodes[node.owner].first_list = index
        for index in range(len(self.tree) - 1, -1, -1):
            if children[index]:
                nodes[index].end = nodes[<int32_t>max(children[index].values())].end
                self.index_children(nodes + index, children[index])

    def __dealloc__(self):
        discard(&self.blank_nodes)

    cdef int describe(self, Node* node, given) except -1:
        cdef bytes default = given.default
        cdef Span whole = Span(OWN_BUFFER, 0, len(default))
        node.number, node.wire, node.holds, node.size = given.number, given.wire, given.holds, given.value_size
        node.repeated, node.wanted, node.oneof = given.repeated, given.wanted, given.oneof
        node.has_default, node.is_closed = len(default) > 0, given.allowed is not None
        if node.holds < BYTES:
            memcpy(node.default, <Cursor>default, min(len(default), 8))
        else:
            memcpy(node.default, &whole, sizeof(Span))
        if node.is_closed:
            node.numbers, node.number_count = self.table(sorted(given.allowed)), len(given.allowed)
        node.plain_tag = UINT64_MAX
        if node.holds < BYTES and not (node.repeated or node.oneof or node.is_closed):
            node.plain_tag = node.number << 3 | node.wire
        return 0

    cdef int index_children(self, Node* node, dict children) except -1:
        high = sorted([number for number in children if number >= DIRECT_NUMBERS])
        node.by_number_size = 1 + max([number for number in children if number < DIRECT_NUMBERS], default=0)
        node.by_number = self.table([children.get(number, 0) for number in range(node.by_number_size)])
        node.numbers, node.number_count = self.table(high), len(high)
        node.children = self.table([children[number] for number in high])
        return 0

    cdef const int32_t* table(self, list numbers) except NULL:
        """The numbers in memory that lives as long as the parser."""
        cdef bytes stored = array("i", numbers).tobytes()
        self.tables.append(stored)
        return <const int32_t*><Cursor>stored

    def parse(self, buffers, spans, bint keep_going=False):
        cdef Job job = Job.__new__(Job, self, Values(buffers, spans))
        if job.records.is_large or job.records.count * job.nodes.cost > 1 << 20:
            with nogil:
                job.run(keep_going)
        else:
            job.run(keep_going)
        return job.parsed(tuple(buffers))


@cython.final
cdef class Job:
    """One call of `MessageParser.parse`."""

    cdef MessageParser parser
    cdef Values records
    cdef Node* nodes
    cdef Py_ssize_t width
    cdef Py_ssize_t growth, record_allowance, record_limit, frame_size
    cdef Py_ssize_t allowance  # What is left of BATCH_ALLOWANCE.
    cdef Vector state, refusals, hash_table
    cdef Vector is_shared  # For each node, whether its strings stay in the records' buffers.

    def __cinit__(self, MessageParser parser, Values records):
        cdef Py_ssize_t index
        cdef bytes default
        self.parser, self.records = parser, records
        self.growth, self.record_allowance = _message_types.MAX_GROWTH, _message_types.RECORD_ALLOWANCE
        self.frame_size, self.allowance = _message_types.FRAME_SIZE, _message_types.BATCH_ALLOWANCE
        self.record_limit = _types.MAX_RECORD_VALUES
        self.nodes = <Node*>extend(&self.state, parser.blank_nodes.size)
        memcpy(self.nodes, parser.blank_nodes.data, parser.blank_nodes.size)
        self.width = len(parser.tree)
        extend(&self.is_shared, self.width)
        for index in range(self.width):
            self.plan_ahead(self.nodes + index)
            if self.nodes[index].has_default and self.nodes[index].holds >= BYTES:
                default = parser.tree[index].default
                memcpy(extend(&self.nodes[index].own, len(default)), <Cursor>default, len(default))

    def __dealloc__(self):
        for i in range(self.width):
            discard(&self.nodes[i].values)
            discard(&self.nodes[i].valid)
            discard(&self.nodes[i].splits)
            discard(&self.nodes[i].own)
        discard(&self.state)
        discard(&self.refusals)
        discard(&self.hash_table)
        discard(&self.is_shared)

    cdef void plan_ahead(self, Node* node) noexcept:
        """Expect what the latest call found, so that a column is allocated once, in a size that was just freed."""
        cdef double density = min(node.density, <double>MOST_PLANNED_GROWTH / (node.cost + 1))
        node.expected = <Py_ssize_t>(1.25 * density * self.records.nbytes)

    cdef int run(self, bint keep_going) except -1 nogil:
        cdef Walk walk
        cdef Py_ssize_t row, begun = 0, total = self.records.nbytes + self.records.count
        cdef int flaw
        walk.nodes = self.nodes
        for row in range(self.records.count):
            prefetch_ahead(self.records, row)
            begun += self.records.spans[row].length + 1
            walk.scale = <double>total / begun
            flaw = self.read_record(&walk, &self.records.spans[row])
            if flaw:
                walk.refusal.row = row
                (<Refusal*>extend(&self.refusals, sizeof(Refusal)))[0] = walk.refusal
                drop_items(self.nodes, self.nodes, self.nodes.count - 1)
                if flaw == CROWDED or not keep_going:
                    break
        return self.finish()

    cdef inline int read_record(self, Walk* walk, const Span* span) except -1 nogil:
        cdef Cursor start = span_start(self.records.views, span)
        cdef Py_ssize_t room = min(self.record_limit, self.record_allowance + self.growth * span.length)
        cdef Py_ssize_t row
        cdef int flaw
        walk.buffer, walk.buffer_start, walk.record_start = span.buffer, start - span.start, start
        walk.record_end = start + span.length
        walk.room = room = room + self.nodes.cost
        row = begin_item(walk, self.nodes)
        flaw = read_message(walk, self.nodes, row, start, walk.record_end)
        if flaw:
            return flaw
        self.allowance -= max(0, room - walk.room - self.growth * (span.length + self.frame_size))
        return refuse(walk, CROWDED, self.nodes, start) if self.allowance < 0 else FINE

    cdef int finish(self) except -1 nogil:
        cdef Py_ssize_t index
        cdef Node* node
        for index in range(1, self.width):
            close_rows(self.nodes, self.nodes + index)
        for index in range(1, self.width):
            node = self.nodes + index
            if node.holds == MAP:  # This comes before the turn of its descendants.
                drop_replaced_entries(self.nodes, node, self.records.views, &self.hash_table, self.parser.seed)
            if node.wanted:
                trim(&node.values)
                trim(&node.splits if node.repeated else &node.valid)
                if BYTES <= node.holds < MESSAGE:
                    self.is_shared.data[index] = settle_strings(node, self.records)
        return 0

    cdef object values_of(self, Py_ssize_t index, tuple buffers):
        cdef Node* node = self.nodes + index
        cdef Py_ssize_t count = node.values.size // node.size
        if node.holds < BYTES:
            return to_array(&node.values, count, self.parser.dtypes[index])
        own = (to_array(&node.own, node.own.size, UINT8),)
        return buffers + own if self.is_shared.data[index] else own, to_array(&node.values, (count, 3), INT64_TYPE)

    cdef object parsed(self, tuple buffers):
        cdef list values = [None] * self.width, valid = [None] * self.width, splits = [None] * self.width
        cdef list faults = [], mistyped = []
        cdef Py_ssize_t index
        cdef Node* node
        cdef Refusal refusal
        for index in range(1, self.width):
            node = self.nodes + index
            (<Node*>self.parser.blank_nodes.data)[index].density = <double>node.count / (self.records.nbytes + 1)
            if node.mistyped:
                mistyped.append(index)
            if not node.wanted:
                continue
            if node.size:
                values[index] = self.values_of(index, buffers)
            if node.repeated:
                splits[index] = to_array(&node.splits, node.splits.size // 8, INT64_TYPE)
            else:
                valid[index] = to_array(&node.valid, node.valid.size, BOOL_TYPE)
        for index in range(self.refusals.size // <Py_ssize_t>sizeof(Refusal)):
            refusal = (<Refusal*>self.refusals.data)[index]
            flaw = _message_types.Flaw(refusal.flaw)
            faults.append(_message_types.MessageFault(refusal.row, flaw, refusal.node, refusal.position))
        return _message_types.ParsedMessages(values, valid, splits, faults, mistyped)
