"""Every kernel gives protobuf's meaning to every valid wire form, and refuses the rest."""

import functools
import random

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec.decode._decoder import Misfit
from streamrec.decode._example import ExampleDecoder
from tests.support import kernels
from tests.support.examples import Case, as_lists
from tests.support.wire_forms import (
    Scrambler,
    entry,
    example,
    feature,
    field,
    floats,
    ints,
    payloads_of,
    random_values,
    strings,
    varint,
)

kernel = kernels.kernel

ONE = feature(ints(1))
KEY = field(1, b"a")
UNKNOWN = field(7, b"?")


def holding(*feature_fields):
    return field(1, entry("a", b"".join(feature_fields)))


def read(payload, spec=None):
    decoder = ExampleDecoder({"a": spec or sr.VarLen("int64")})
    return decoder._decode(payloads_of([payload], apart=True))["a"].tolist()[0]


@functools.cache
def written_case(seed, sequences):
    case = Case(seed, sequences)
    write = Scrambler(case.rng, case.rng.choice([0.02, 0.2])).example if seed % 3 else example
    return case, case.written_by(write)


@pytest.mark.parametrize("sequences", [False, True])
def test_random_records_in_random_forms(kernel, sequences):
    for seed in range(60):
        case, records = written_case(seed, sequences)
        payloads = payloads_of(records, apart=seed % 4 == 0)
        decoder = (
            sr.SequenceExample(case.features, case.sequence) if sequences else ExampleDecoder(case.features)
        )
        right = case.right_columns(case.features, case.sequence)
        assert as_lists(decoder._decode(payloads)) == right, seed
        cut = seed % len(records)
        assert as_lists(decoder._decode(payloads[cut:])) == {name: rows[cut:] for name, rows in right.items()}

        discovering = sr.SequenceExample() if sequences else ExampleDecoder(None)
        if misfits := discovering._misfits(payloads):
            # Unknown fields and no values at all: that is another type of message.
            assert not any(
                any({**case.records[m.row], **(case.lists[m.row] or {})}.values()) for m in misfits
            )
        else:
            assert as_lists(discovering._decode(payloads)) == case.right_columns_with_no_spec(), seed


def test_protobuf_reads_those_forms_alike():
    for seed in range(20):
        case = Case(seed, sequences=True)
        scrambled = case.written_by(Scrambler(case.rng, unknown_in_entries=False).example)
        for odd, usual in zip(scrambled, case.written_by(example), strict=True):
            message = _proto.SequenceExample.FromString(odd)
            message.DiscardUnknownFields()
            assert message == _proto.SequenceExample.FromString(usual)


VALID = {
    "unpacked": (holding(field(3, b"\x08\x01\x08\x02")), [1, 2]),
    "several packed runs": (holding(field(3, field(1, b"\1\2"), field(1, b"\3"))), [1, 2, 3]),
    "packed, then unpacked": (holding(field(3, field(1, b"\1"), b"\x08\x02")), [1, 2]),
    "unpacked, then packed": (holding(field(3, b"\x08\x02", field(1, b"\1"))), [2, 1]),
    "two kinds": (holding(feature(floats(2)), ONE), [1]),
    "a kind, another, the first again": (holding(feature(ints(5)), feature(floats(2)), ONE), [1]),
    "one kind twice": (holding(ONE, feature(ints(2))), [1, 2]),
    "duplicate key": (field(1, entry("a", feature(strings(b"x"))), entry("a", ONE)), [1]),
    "concatenated": (example({"a": ints(5)}) + example({"b": ints(6)}) + example({"a": ints(7)}), [7]),
    "last copy has no kind": (field(1, entry("a", ONE), entry("a", b"")), []),
    "value before key": (field(1, field(1, field(2, ONE), KEY)), [1]),
    "value twice": (field(1, field(1, KEY, field(2, ONE), field(2, ONE))), [1, 1]),
    "no value": (field(1, field(1, KEY)), []),
    "no key": (field(1, field(1, field(2, ONE))), []),
    "unknown at the top": (UNKNOWN + holding(ONE) + field(2, b"\xff"), [1]),
    "unknown in Features": (field(1, UNKNOWN, entry("a", ONE)), [1]),
    "unknown in an entry": (field(1, field(1, KEY, UNKNOWN, field(2, ONE))), [1]),
    "unknown in a Feature": (holding(UNKNOWN, ONE, UNKNOWN), [1]),
    "unknown in a list": (holding(field(3, field(1, b"\1"), UNKNOWN, b"\x08\x02")), [1, 2]),
    "padded varint": (holding(field(3, field(1, varint(1, 9)))), [1]),
    "bits past 64": (holding(field(3, field(1, b"\xff" * 9 + b"\x7f"))), [-1]),
    "100 nested groups": (b"\x3b" * 100 + b"\x3c" * 100 + holding(ONE), [1]),
    "garbage in another feature": (field(1, entry("b", b"\xff"), entry("a", ONE)), [1]),
    "no bytes": (b"", []),
}

MALFORMED = {
    "varint that does not end": holding(field(3, field(1, b"\1\x80"))),
    "varint of 11 bytes": holding(field(3, field(1, b"\x80" * 10 + b"\1"))),
    "the same after many": holding(field(3, field(1, b"\1" * 90 + b"\x80" * 10 + b"\1" * 90))),
    "list longer than its feature": holding(b"\x1a\x09\x0a\x01\x01") + bytes(40),
    "huge length": b"\x0a" + varint(2**63 + 5),
    "field 0": b"\x02\x00" + holding(ONE),
    "wire type 7": b"\x0f" + holding(ONE),
    "open group": b"\x3b" + holding(ONE),
    "stray end of group": b"\x3c",
    "crossed groups": b"\x3b\x43\x3c\x44",
    "101 nested groups": b"\x3b" * 101 + b"\x3c" * 101,
    "endless groups": b"\x3b" * 1_000_000,
}


@pytest.mark.parametrize("form", VALID)
def test_valid_form(kernel, form):
    payload, values = VALID[form]
    assert read(payload) == values
    if len(values) < 2:
        assert [read(payload, sr.Fixed("int64", default=-9))] == (values or [-9])


@pytest.mark.parametrize("form", MALFORMED)
def test_malformed_form(kernel, form):
    with pytest.raises(Misfit, match="not a valid"):
        read(MALFORMED[form])


def test_floats_of_five_bytes(kernel):
    with pytest.raises(Misfit, match="feature 'a': its value is not a valid"):
        read(holding(field(2, field(1, bytes(5)))), sr.VarLen("float32"))


def test_no_cut_of_a_record_is_taken_from_the_bytes_after_it(kernel):
    record = example({"a": ints(1), "bb": floats(2), "c": strings(b"3")})
    whole = [(0, 0, len(record))] * 40  # So that its layout is expected.
    decoder = ExampleDecoder({"a": sr.Fixed("int64", default=0)})
    for cut in range(1, len(record)):
        shortened = bytes([record[0], max(cut - 2, 1)]) + record[2:]
        buffer = np.frombuffer(record + shortened + bytes(64), np.uint8)
        payloads = sr.Bytes._view((buffer,), np.array([*whole, (0, len(record), cut)]))
        between_entries = cut in (14, 30)
        assert [misfit.row for misfit in decoder._misfits(payloads)] == ([] if between_entries else [40]), cut


@pytest.mark.parametrize("writers", [2, 8, 20])
def test_records_of_several_writers_mixed(kernel, writers):
    rng = random.Random(writers)
    orders = [rng.sample("abcdef", rng.randint(4, 6)) for _ in range(writers)]
    rows = [{name: rng.randrange(1000) for name in rng.choice(orders)} for _ in range(500)]
    records = [example({name: ints(value) for name, value in row.items()}) for row in rows]
    columns = ExampleDecoder(dict.fromkeys("abcde", sr.Fixed("int64", default=-1)))._decode(sr.Bytes(records))
    for name, column in columns.items():
        assert column.tolist() == [row.get(name, -1) for row in rows]


def test_varints_of_every_width_at_every_place(kernel):
    rng = random.Random(2)
    edges = [-1, -(2**63), *(2**bits + step for bits in range(7, 63, 7) for step in (-1, 0)), 2**63 - 1]
    rows = [[edge] for edge in edges]
    rows += [[*[3] * before, edge, *[200] * 20] for edge in edges for before in range(36)]
    rows += [random_values(rng, "int64", count) for count in [*range(150), 5000, 5000]]
    records = [example({"a": ("int64", values)}) for values in rows]
    for apart in (False, True):
        column = ExampleDecoder({"a": sr.VarLen("int64")})._decode(payloads_of(records, apart))["a"]
        assert column.tolist() == rows
