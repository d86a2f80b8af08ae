# The columns of a message's tree while they grow. `Node` in _message_types.py describes the tree.
#
# The members of a repeated node are its descendants down to the next repeated ones, and those too. Each member has
# one row for each of its items. Rows are set to their defaults ahead of time, so that an absent field costs nothing.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memmove, memset

from ._bits cimport Cursor, likely, load64, mix
from ._memory cimport Vector, extend, push, reallocate
from ._spans cimport Span

# This follows the class of the same name in _message_types.py.
cdef enum Holds:
    NUMBER, ZIGZAG, BOOL, BYTES, STRING, SERIALIZED, MESSAGE, MAP

cdef enum:
    OWN_BUFFER = -1  # The buffer number of a span that lies in its node's `own`.
    READY_BYTES = 32 << 10  # Defaults are written about this far ahead, so that they are still in the cache.


cdef struct Node:
    uint64_t plain_tag  # The tag of a singular number that is stored with no further check. Else no tag equals it.
    Holds holds
    int size  # Of one value.
    Vector values
    Vector valid  # Of a repeated node: which items to keep, while replaced map entries are taken out.

    uint32_t number, wire
    bint repeated, wanted, has_default, mistyped, has_unknown_enum
    Py_ssize_t cost
    Py_ssize_t count, ready, capacity  # Of a repeated node: items begun, set to their defaults, and allocated.
    double density  # Items for each byte of payloads, in the parser's latest call.
    Py_ssize_t expected  # The items that this points to.
    Vector splits
    Vector own  # A string's default, or serialized messages that had to be joined.
    uint8_t default[24]

    # These are indices of nodes. Zero stands for none, except as an owner.
    int32_t end  # The first node after its descendants.
    int32_t owner  # The repeated node of which it is a member.
    int32_t first_list, next_list  # A chain through the members that are repeated.
    int32_t oneof
    int32_t chosen  # On a oneof's first node: the member that row `chosen_row` has.
    Py_ssize_t chosen_row

    const int32_t* by_number  # The children with the lowest numbers.
    uint32_t by_number_size
    const int32_t* numbers  # The rising numbers of the other children, or of a closed enum.
    const int32_t* children  # The child that has each of those.
    Py_ssize_t number_count
    bint is_closed


cdef inline Py_ssize_t find_number(const Node* node, int32_t number) noexcept nogil:
    """Its place in `node.numbers`, or -1."""
    cdef Py_ssize_t middle, low = 0, high = node.number_count
    while low < high:
        middle = (low + high) >> 1
        if node.numbers[middle] == number:
            return middle
        if node.numbers[middle] < number:
            low = middle + 1
        else:
            high = middle
    return -1


cdef inline Node* child_numbered(Node* nodes, const Node* message, uint32_t number) noexcept nogil:
    """Gives node 0 for a field that is not in the tree."""
    cdef Py_ssize_t place
    if likely(number < message.by_number_size):
        return nodes + message.by_number[number]
    place = find_number(message, number)
    return nodes if place < 0 else nodes + message.children[place]


cdef inline Node* next_member(Node* nodes, Node* member) noexcept nogil:
    return nodes + member.end if member.repeated else member + 1


cdef inline int64_t* splits_of(Node* node) noexcept nogil:
    return <int64_t*>node.splits.data


cdef inline void set_defaults(Node* node, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t row
    memset(node.valid.data + first, 0, stop - first)
    if node.has_default:
        for row in range(first, stop):
            memcpy(node.values.data + row * node.size, node.default, node.size)
    elif node.size:
        memset(node.values.data + first * node.size, 0, (stop - first) * node.size)


cdef inline int resize(Vector* vector, Py_ssize_t size, Py_ssize_t capacity) except -1 nogil:
    if capacity > vector.capacity:
        reallocate(vector, capacity)
    vector.size = size
    return 0


cdef inline int make_ready(Node* nodes, Node* node, Py_ssize_t more, double scale) except -1 nogil:
    """Prepare at least `more` items of a repeated node. All records are `scale` times those begun, in size."""
    cdef Node* member = node + 1
    cdef Py_ssize_t ready = node.count + max(more, min(node.count + 8, max(64, READY_BYTES // (node.cost + 1))))
    if ready > node.capacity and ready <= node.expected:
        node.capacity = node.expected
    elif ready > node.capacity:
        node.capacity = <Py_ssize_t>(ready * max(1.5, min(1.125 * scale, 16.0)))
    resize(&node.values, ready * node.size, node.capacity * node.size)
    while member < nodes + node.end:
        if member.repeated:
            resize(&member.splits, 8 * ready, 8 * (node.capacity + 1))
        else:
            resize(&member.values, ready * member.size, node.capacity * member.size)
            resize(&member.valid, ready, node.capacity)
            set_defaults(member, node.ready, ready)
        member = next_member(nodes, member)
    node.ready = ready
    return 0


cdef inline void clear_rows(Node* nodes, Node* member, Node* end, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """Empty the last rows, `first` to `stop`, of the members before `end`."""
    while member < end:
        if member.repeated:
            drop_items(nodes, member, splits_of(member)[first])
        else:
            set_defaults(member, first, stop)
            member.chosen = 0
        member = next_member(nodes, member)


cdef inline void drop_items(Node* nodes, Node* node, Py_ssize_t count) noexcept nogil:
    """Keep the first `count` items of a repeated node."""
    if count < node.count:
        clear_rows(nodes, node + 1, nodes + node.end, count, node.count)
        node.count = count


cdef inline int close_rows(Node* nodes, Node* node) except -1 nogil:
    """Cut a node's vectors to the rows that were used, once all records are read."""
    cdef Py_ssize_t rows = nodes[node.owner].count
    if node.repeated:
        node.values.size = node.count * node.size
        node.splits.size = 8 * rows
        push(&node.splits, node.count)
    else:
        node.values.size = rows * node.size
        node.valid.size = rows
    return 0


cdef inline Cursor string_start(const Node* node, const Py_buffer* views, const Span* span) noexcept nogil:
    return (<Cursor>node.own.data if span.buffer == OWN_BUFFER else <Cursor>views[span.buffer].buf) + span.start


# Of the entries of a map that have the same key, the last one holds. The rest of this file takes out the others.

cdef struct Key:
    Cursor data
    Py_ssize_t length


cdef inline Key key_at(const Node* keys, const Py_buffer* views, Py_ssize_t item) noexcept nogil:
    cdef const Span* span
    if keys.holds < BYTES:
        return Key(keys.values.data + item * keys.size, keys.size)
    span = <const Span*>keys.values.data + item
    return Key(string_start(keys, views, span), span.length)


cdef inline uint64_t hash_key(Key key, uint64_t seed) noexcept nogil:
    cdef uint64_t state = seed + key.length, tail = 0
    cdef Py_ssize_t i, whole = key.length >> 3
    for i in range(whole):
        state = mix(state ^ load64(key.data + 8 * i), seed | 1)
    for i in range(8 * whole, key.length):
        tail = tail << 8 | key.data[i]
    return mix(mix(state ^ tail, seed | 1), 0x9E3779B97F4A7C15ULL)


cdef inline bint mark_last_entries(
    Node* node, Py_ssize_t first, Py_ssize_t stop, const Py_buffer* views, Vector* table, uint64_t seed
) except -1 nogil:
    """Clear `node.valid` for each entry of one map whose key comes again. Gives whether there was one."""
    cdef Py_ssize_t item, slot, size = 4
    cdef bint found = False
    cdef Key key, other
    while size < 2 * (stop - first):
        size *= 2
    table.size = 0
    cdef int64_t* slots = <int64_t*>memset(extend(table, 8 * size), 0xFF, 8 * size)
    for item in range(first, stop):
        key = key_at(node + 1, views, item)
        slot = hash_key(key, seed) & (size - 1)
        while slots[slot] >= 0:
            other = key_at(node + 1, views, slots[slot])
            if other.length == key.length and (not key.length or memcmp(other.data, key.data, key.length) == 0):
                node.valid.data[slots[slot]] = False
                found = True
                break
            slot = (slot + 1) & (size - 1)
        slots[slot] = item
    return found


cdef inline Py_ssize_t keep_values(Vector* vector, Py_ssize_t size, Cursor keep, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t item, kept = 0
    for item in range(count):
        if keep[item] and size:
            memmove(vector.data + kept * size, vector.data + item * size, size)
        kept += keep[item]
    vector.size = kept * size
    return kept


cdef inline int keep_items(Node* nodes, Node* node) except -1 nogil:
    """Take out the items of a repeated node that its `valid` does not mark, with all that they hold."""
    cdef Cursor keep = node.valid.data
    cdef Node* member = node + 1
    cdef int64_t* splits
    cdef uint8_t* inner
    cdef Py_ssize_t item, kept, start, length
    while member < nodes + node.end:
        if member.repeated:
            member.valid.size = kept = start = 0
            inner, splits = extend(&member.valid, member.count), splits_of(member)
            for item in range(node.count):
                length = splits[item + 1] - start
                memset(inner + start, keep[item], length)
                start += length
                if keep[item]:
                    splits[kept + 1] = splits[kept] + length
                    kept += 1
            member.splits.size = 8 * (kept + 1)
            keep_items(nodes, member)
        else:
            keep_values(&member.values, member.size, keep, node.count)
            keep_values(&member.valid, 1, keep, node.count)
        member = next_member(nodes, member)
    node.count = keep_values(&node.values, node.size, keep, node.count)
    return 0


cdef inline int drop_replaced_entries(
    Node* nodes, Node* node, const Py_buffer* views, Vector* table, uint64_t seed
) except -1 nogil:
    cdef int64_t* splits = splits_of(node)
    cdef Py_ssize_t row, item = 0, kept = 0, rows = nodes[node.owner].count
    cdef bint found = False
    node.valid.size = 0
    memset(extend(&node.valid, node.count), True, node.count)
    for row in range(rows):
        if splits[row + 1] - splits[row] > 1:
            found |= mark_last_entries(node, splits[row], splits[row + 1], views, table, seed)
    if not found:
        return 0
    for row in range(rows):
        while item < splits[row + 1]:
            kept += node.valid.data[item]
            item += 1
        splits[row + 1] = kept
    return keep_items(nodes, node)
