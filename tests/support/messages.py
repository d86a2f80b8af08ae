"""Message types made without protoc, records of them in every wire form, and the library's reading."""

import itertools
import re
import struct

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import streamrec as sr
from tests.support.wire_forms import varint

Field = descriptor_pb2.FieldDescriptorProto
Features = descriptor_pb2.FeatureSet
SYNTAXES = ("proto2", "proto3", "editions")

_VARINTS = ("int32", "int64", "uint32", "uint64", "sint32", "sint64", "bool")
_KEYS = (*_VARINTS, "fixed32", "fixed64", "sfixed32", "sfixed64", "string")
_SCALARS = (*_KEYS, "float", "double", "bytes")
_LINE = re.compile(
    r"(?:oneof (?P<oneof>\w+) )?(?:(?P<label>optional|required|repeated) )?(?P<group>group )?"
    r"(?:map<(?P<key>\w+), )?(?P<type>[\w.]+)>? (?P<name>\w+) = (?P<number>\d+)(?: default (?P<default>.*))?"
)


def file_of(messages, syntax="proto3", enums=None, name="test.proto"):
    """`messages` maps names to fields, such as "repeated Point path = 2" or "oneof kind int32 count = 3"."""
    file = descriptor_pb2.FileDescriptorProto(name=name, package="test", syntax=syntax)
    if syntax == "editions":
        file.edition = descriptor_pb2.EDITION_2023
    for enum, numbers in (enums or {}).items():
        values = [{"name": f"{enum}_{number}".replace("-", "M"), "number": number} for number in numbers]
        file.enum_type.add(name=enum, value=values)
    for message_name, lines in messages.items():
        message = file.message_type.add(name=message_name)
        for line in lines:
            _add_field(file, message, _LINE.fullmatch(line))
        for field in message.field:
            if field.proto3_optional:
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field.name}")
    return file


def _add_field(file, message, line):
    def typed(owner, name, number, kind):
        field = owner.field.add(name=name, number=number, label="LABEL_OPTIONAL")
        if kind in _SCALARS:
            field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = Field.TYPE_ENUM if kind in [e.name for e in file.enum_type] else Field.TYPE_MESSAGE
            field.type_name = kind if "." in kind else f".test.{kind}"
        return field

    kind, label = line["type"], line["label"]
    if line["key"]:
        entry_name = f"{line['name'].title().replace('_', '')}Entry"
        entry = message.nested_type.add(name=entry_name, options={"map_entry": True})
        typed(entry, "key", 1, line["key"])
        typed(entry, "value", 2, kind)
        kind, label = f".test.{message.name}.{entry.name}", "repeated"
    field = typed(message, line["name"], int(line["number"]), kind)
    if label == "optional" and file.syntax == "proto3":
        field.proto3_optional = True
    elif label:
        field.label = Field.Label.Value(f"LABEL_{label.upper()}")
    if line["group"] and file.syntax == "editions":
        field.options.features.message_encoding = Features.DELIMITED
    elif line["group"]:
        field.type = Field.TYPE_GROUP
    if line["default"] is not None:
        field.default_value = line["default"]
    if line["oneof"]:
        if line["oneof"] not in [oneof.name for oneof in message.oneof_decl]:
            message.oneof_decl.add(name=line["oneof"])
        field.oneof_index = [oneof.name for oneof in message.oneof_decl].index(line["oneof"])


def class_of(file, name=None):
    """The class of a message of `file`, by default its first."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName(f"test.{name or file.message_type[0].name}")
    )


def message_class(messages, syntax="proto3", enums=None):
    return class_of(file_of(messages, syntax, enums))


def write_descriptor_set(path, *files):
    path.write_bytes(descriptor_pb2.FileDescriptorSet(file=files).SerializeToString())
    return path


def random_class(rng, syntax):
    """A message of a few types that use each other and themselves."""
    names = [f"M{number}" for number in range(rng.randint(1, 4))]
    enums = {"Low": [0, 1, 2], "Wide": [0, -1, 5, 300, 2**31 - 1, -(2**31)], "Late": [0, 7]}
    if syntax == "proto2":
        enums["Late"] = [7, 3]
    messages = {name: _random_fields(rng, syntax, [*names, "Empty"]) for name in names}
    file = file_of({**messages, "Empty": []}, syntax, enums)
    if syntax == "editions":
        file.enum_type[1].options.features.enum_type = Features.CLOSED
        for field in (field for message in file.message_type for field in message.field):
            is_plain = field.label == Field.LABEL_OPTIONAL and not field.HasField("oneof_index")
            if (
                is_plain
                and not field.type_name
                and not field.HasField("default_value")
                and rng.random() < 0.5
            ):
                field.options.features.field_presence = Features.IMPLICIT
    return class_of(file)


def _random_fields(rng, syntax, names):
    defaults = {"string": "née", "bytes": r"\000\377", "bool": "true", "float": "-0.0", "double": "inf"}
    defaults |= {
        "Wide": "Wide_M1",
        "sint32": "-5",
        "uint64": str(2**64 - 1),
        "sfixed64": "-9",
        "fixed32": "7",
    }
    numbers = rng.sample(
        [*range(1, 18), 127, 255, 256, 257, 2047, 2048, 70_000, 2**29 - 1], rng.randint(1, 9)
    )
    lines = []
    for number in numbers:
        kind = rng.choice(rng.choice([_SCALARS, _SCALARS, names, names, ["Low", "Wide", "Late"]]))
        form = rng.choice(
            ["", "", "optional", "repeated", "repeated", "map", "oneof a", "oneof a", "oneof b"]
        )
        line = f"{kind} f{number} = {number}"
        if form == "map":
            lines.append(f"map<{rng.choice(_KEYS)}, {kind.replace('Late', 'Wide')}> f{number} = {number}")
            continue
        if syntax != "proto3" and kind in names and rng.random() < 0.3:
            line = f"group {line}"
        if syntax != "proto3" and kind in defaults and form != "repeated" and rng.random() < 0.6:
            line += f" default {defaults[kind]}"
        if syntax == "proto2" and form == "optional":
            form = "required"
        lines.append(f"{form} {line}".strip())
    return sorted(lines, key=lambda line: line[:7] if line.startswith("oneof") else "")


def is_repeated(field):
    return isinstance(field.default_value, list)


def is_map(field):
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _wire_of(field):
    name = Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if name in (*_VARINTS, "enum"):
        return 0
    return {"group": 3, "string": 2, "bytes": 2, "message": 2}.get(
        name, 5 if "32" in name or name == "float" else 1
    )


def random_record(rng, descriptor, depth=0):
    """A valid record as no ordinary writer makes it: fields out of order, repeated, padded and unknown."""
    # The library puts a map's entry aside if it has an unknown field.
    is_entry = descriptor.GetOptions().map_entry
    parts = []
    for _ in range(rng.choice([0, 2, 2, 3] if is_entry else [0, 1, 3, 6, 12][: max(2, 5 - depth)])):
        field = rng.choice(descriptor.fields) if descriptor.fields else None
        if field is None or (not is_entry and rng.random() < 0.1):
            parts.append(_unknown_field(rng, field))
        elif (
            field.type == field.TYPE_MESSAGE
            and is_repeated(field)
            and not is_map(field)
            and rng.random() < 0.4
        ):
            parts.append(items_of_one_layout(rng, field, rng.choice([3, 4, 6])))
        elif not field.message_type or depth < 6:
            parts.append(_known_field(rng, field, depth, is_entry))
    return b"".join(parts)


def items_of_one_layout(rng, field, count):
    """Items whose numbers lie at the same places, which the kernel reads as a run. A few differ."""
    numbers = [(inner.number, _wire_of(inner)) for inner in field.message_type.fields]
    numbers = [(number, wire) for number, wire in numbers if wire in (0, 1, 5)] + [
        (18, rng.choice([0, 1, 5]))
    ]
    sizes = {0: [1, 1, 2, 5, 9], 1: [8], 5: [4]}
    layout = [
        (number, wire, rng.choice(sizes[wire])) for number, wire in rng.choices(numbers, k=rng.randint(1, 6))
    ]
    items = []
    for _ in range(count):
        if rng.random() < 1 / (count + 4):
            rng.shuffle(layout)
        body = b""
        for number, wire, size in layout:
            value = rng.choice([bytes(size), rng.randbytes(size), rng.randbytes(size)])
            if wire == 0:
                value = bytes([*(byte | 0x80 for byte in value[:-1]), value[-1] & 0x7F])
            body += varint(number << 3 | wire) + value
        items.append(varint(field.number << 3 | 2) + varint(len(body)) + body)
    return b"".join(items)


def _framed(rng, number, wire, body):
    def padded(value):
        return varint(value, rng.choice([0] * 9 + [1]) if value < 2**28 else 0)

    tag = padded(number << 3 | wire)
    return (
        tag + padded(len(body)) + body
        if wire == 2
        else tag + body + (padded(number << 3 | 4) if wire == 3 else b"")
    )


def _number(rng, wire):
    if wire:
        special = struct.pack("<f" if wire == 5 else "<d", rng.choice([0.0, -0.0, 1.5, float("nan")]))
        return rng.choice([special, rng.randbytes(len(special))])
    value = rng.choice([0, 1, 2, 3, 5, 7, 300, -1, 2**31 - 1, -(2**31), rng.getrandbits(rng.randint(1, 64))])
    return varint(value, rng.choice([0, 0, 0, 1, 9]))


def _known_field(rng, field, depth, is_in_entry):
    wire = _wire_of(field)
    if field.message_type:
        body = random_record(rng, field.message_type, depth + 1)
    elif wire == 2:
        body = rng.choice(["", "a", "b", "größe 😀", "eight by", "long " * 600]).encode()
        body += rng.randbytes(2) if field.type == field.TYPE_BYTES and rng.random() < 0.5 else b""
    elif is_repeated(field) and rng.random() < 0.6:
        wire, body = 2, b"".join(_number(rng, wire) for _ in range(rng.choice([0, 1, 3, 20])))
    else:
        body = _number(rng, wire)
    return _framed(rng, field.number, wire, body)


def _unknown_field(rng, field):
    """A number that the message lacks, or the number of `field` with a wire type that it cannot have."""
    number, wire = rng.choice([18, 200, 258, 2**29 - 2]), rng.choice([0, 1, 2, 3, 5])
    if field and wire != _wire_of(field) and not (wire == 2 and is_repeated(field)) and rng.random() < 0.5:
        number = field.number
    body = rng.randbytes(3) if wire == 2 else _unknown_field(rng, None) if wire == 3 else _number(rng, wire)
    return _framed(rng, number, wire, body)


def leaf_paths(descriptor, enclosing=()):
    """The chain of fields that leads to each column."""
    enclosing = (*enclosing, descriptor.full_name)
    for field in descriptor.fields:
        inner = field.message_type
        if inner and (is_map(field) or (inner.fields and inner.full_name not in enclosing)):
            yield from ((field, *rest) for rest in leaf_paths(inner, enclosing))
        else:
            yield (field,)


def name_of(chain):
    return "/".join(field.name for field in chain)


def assert_equals_library(columns, message_type, payloads):
    """Every column has the values, nulls and defaults that the protobuf library finds in `payloads`."""
    messages = [message_type.FromString(payload) for payload in payloads]
    chains = list(leaf_paths(message_type.DESCRIPTOR))
    assert list(columns) == list(map(name_of, chains))
    for chain in chains:
        # The library's maps have no order, so their items are compared by key.
        keys = [None] + [
            columns[f"{name_of(chain[: depth + 1])}/key"].tolist() if is_map(field) else None
            for depth, field in enumerate(chain)
            if is_repeated(field)
        ]
        found = _by_key(_cells(columns[name_of(chain)], chain[-1]), keys)
        assert found == [_stored(message, chain, None) for message in messages], name_of(chain)


def _stored(message, chain, present):
    """Leaves are pairs: whether it is there, or None if it cannot be absent, and the value."""
    field, *rest = chain
    value = getattr(message, field.name)
    if is_map(field):
        part, *rest = rest
        items = {key: key if part.name == "key" else value[key] for key in value}
        return {key: _inside(item, rest, None) for key, item in items.items()}
    if is_repeated(field):
        return [_inside(item, rest, None) for item in value]
    return _inside(value, rest, message.HasField(field.name) if field.has_presence else present)


def _inside(value, chain, present):
    return _stored(value, chain, present) if chain else (present, _comparable(value))


def _comparable(value):
    return repr(value)  # This tells 0.0 from -0.0 and True from 1, and makes NaN equal itself.


def _cells(column, leaf):
    if isinstance(column, sr.Ragged):
        cells, splits = _cells(column.values, leaf), column.row_splits.tolist()
        assert (splits[0], splits[-1]) == (0, len(cells))
        return [cells[start:stop] for start, stop in itertools.pairwise(splits)]
    values = (column.values if isinstance(column, sr.Masked) else column).tolist()
    if leaf.message_type:
        values = map(message_factory.GetMessageClass(leaf.message_type).FromString, values)
    valid = column.valid.tolist() if isinstance(column, sr.Masked) else [None] * len(column)
    return list(zip(valid, map(_comparable, values), strict=True))


def _by_key(cells, keys):
    if not keys:
        return cells
    items = [_by_key(cell, [inner and inner[i] for inner in keys[1:]]) for i, cell in enumerate(cells)]
    if keys[0] is None:
        return items
    assert len(set(keys[0])) == len(keys[0])
    return dict(zip(keys[0], items, strict=True))


def exactly(columns):
    """Columns as plain data that is equal only if their types, bits and the values under their masks are."""

    def plain(column):
        if isinstance(column, sr.Ragged):
            return "ragged", column.row_splits.tolist(), plain(column.values)
        if isinstance(column, sr.Masked):
            return "masked", column.valid.tolist(), plain(column.values)
        if isinstance(column, sr.Bytes):
            return type(column).__name__, column.tolist()
        return column.dtype.name, column.shape, column.tobytes()

    return {name: plain(column) for name, column in columns.items()}
