"""The compiled parser against its twin. They must agree on every message that protobuf accepts."""

import random

import numpy as np
from google.protobuf.message import DecodeError

from streamrec import _proto
from streamrec._kernel import _plain
from streamrec._kernel._types import Absence, Kind, Wanted
from tests.support.kernels import require_compiled
from tests.support.wire_forms import Scrambler, example, feature, floats, ints, payloads_of, strings

SEPARATOR = b"|||"
LONG = "a name of more than 27 bytes."
RECORD = {
    "i": ints(5),
    "f": floats(1),
    "b": strings(b"text"),
    LONG: ints(*range(0, 70_000, 1999), -1),
    "": None,
}
STEPS = {"i": [ints(1), ints(2**40), None], "f": [floats(1), floats()], "b": [strings(b"x" * 130)], LONG: []}


def make_seeds(lists):
    yield SEPARATOR.join([example(RECORD, lists)] * 4)
    yield example({"i": ints(-1), "b": strings(b"s" * 1100)}, lists and {"f": [floats(2)] * 70})
    for seed in range(12):
        yield Scrambler(random.Random(seed)).example(RECORD, lists)


def wanted_sets(sequences):
    names = [(b"i", Kind.INT64), (b"f", Kind.FLOAT), (b"b", Kind.BYTES), (LONG.encode(), Kind.INT64)]
    defaults = {
        Kind.INT64: feature(ints(7)),
        Kind.FLOAT: feature(floats(7)),
        Kind.BYTES: feature(strings(b"7")),
    }
    for absence in Absence:
        shape = None if absence == Absence.EMPTY else ()
        yield [
            Wanted(name, kind, shape, absence, defaults[kind] * (absence == Absence.DEFAULT), stepped)
            for stepped in (False, True)[: 1 + sequences]
            for name, kind in (names if shape is None else names[:3])
        ]


def comparable(parsed):
    values = []
    for column in parsed.values:
        if isinstance(column, tuple):
            values.append([part.tobytes() for part in _plain.gather(*column)])
        else:
            # The twin's floats pass through doubles, which changes the bits of some NaNs.
            values.append((column.shape, np.where(column != column, -1, column).tobytes()))
    tables = [[None if a is None else a.tolist() for a in part] for part in parsed[2:5]]
    return values, parsed.cells, tables, parsed.faults


def is_valid(record, sequences):
    try:
        (_proto.SequenceExample if sequences else _proto.Example).FromString(record)
    except DecodeError:
        return False
    return True


def make_check(sequences):
    parsers = {}

    def results(kernel, payloads, choice):
        if kernel not in parsers:
            parsers[kernel] = [
                kernel.Parser(wanted, sequences=sequences) for wanted in wanted_sets(sequences)
            ]
        where = payloads._buffers, payloads._spans
        if choice == len(Absence):
            return kernel.survey(*where, context=True, lists=sequences or None)
        return [comparable(parsers[kernel][choice].parse(*where, keep_going)) for keep_going in (False, True)]

    def check(data):
        compiled, records = require_compiled(), data.split(SEPARATOR)[:8]
        choice = sum(data) % (len(Absence) + 1)  # One way of reading for each input keeps runs quick.
        apart = results(compiled, payloads_of(records, apart=True), choice)
        # With bytes after each record, the kernel takes its quick paths.
        roomy = payloads_of([*records, data.ljust(64)], apart=False)[:-1]
        assert results(compiled, roomy, choice) == apart
        if all(is_valid(record, sequences) for record in records):
            assert results(_plain, roomy, choice) == apart
        else:
            results(_plain, roomy, choice)

    return check
