"""Any protobuf message: the kernel against its twin, and both against the protobuf library.

The first byte of an input chooses a schema and its fields, and the rest is records joined by SEPARATOR.
"""

import functools
import random

import numpy as np
from google.protobuf.message import DecodeError

import streamrec as sr
from tests.support.kernels import use_kernel
from tests.support.messages import (
    SYNTAXES,
    exactly,
    leaf_paths,
    message_class,
    name_of,
    random_class,
    random_record,
)

NATIVE = True
QUICK_RUNS = 1000
SEPARATOR = b"\xff\xfe\xfd"
SCHEMAS = 48
MOST_COLUMNS = 60
# Few random schemas have lists of small messages, for which the kernel has a way of its own.
POINTS = {
    "Line": ["repeated Point points = 1", "oneof kind Line next = 2", "oneof kind Point end = 3"],
    "Point": ["double x = 1", "float y = 2", "bool seen = 3", "sint64 time = 4", "repeated int32 tags = 5"],
}


@functools.cache
def _case(number):
    rng = random.Random(number)
    chains = []
    while not 8 <= len(chains) <= MOST_COLUMNS:
        syntax = SYNTAXES[number % 3]
        message = message_class(POINTS, syntax) if number < 6 else random_class(rng, syntax)
        chains = list(leaf_paths(message.DESCRIPTOR))
    fields = [name_of(chain) for chain in rng.sample(chains, 4)] if number % 4 == 0 else None
    with use_kernel("python"):
        twin = sr.Protobuf(message, fields)
    return message, sr.Protobuf(message, fields), twin


def check(data):
    message, decoder, twin = _case(data[0] % SCHEMAS if data else 0)
    records = data[1:].split(SEPARATOR)
    # Each record has memory of its own, so that the sanitizer sees a read past either end.
    buffers = tuple(np.frombuffer(record, np.uint8).copy() for record in records)
    payloads = sr.Bytes._view(buffers, np.array([(i, 0, len(r)) for i, r in enumerate(records)], np.int64))
    ours, theirs = decoder._decode_fitting(payloads, True), twin._decode_fitting(payloads, True)
    assert exactly(ours.columns) == exactly(theirs.columns)
    assert [misfit.args for misfit in ours.misfits] == [misfit.args for misfit in theirs.misfits]
    for misfit in ours.misfits:
        if "malformed" in misfit.reason:
            try:
                message.FromString(records[misfit.row])
            except DecodeError:
                continue
            raise AssertionError(f"the library reads what was refused: {misfit}")


def seeds():
    rng = random.Random(0)
    for number in range(SCHEMAS):
        records = [random_record(rng, _case(number)[0].DESCRIPTOR) for _ in range(12)]
        yield bytes([number]) + SEPARATOR.join([record for record in records if len(record) < 200][:5])
