"""A checkpoint's table: tensors as the listing describes them, or one of our errors.

The first byte picks what the rest is: a whole file, or a raw or Snappy block that gets a valid checksum.
"""

import contextlib
import functools
import tempfile
from pathlib import Path

import cramjam
import numpy as np

import streamrec as sr
from streamrec.checkpoint import CheckpointReader
from tests.support.checkpoints import block, bundle, data_file, serialized, table, table_of_blocks, v1_entries

TENSORS = {
    "w": np.arange(6, dtype="f4").reshape(3, 2),
    "s": np.array([b"ab", b"c"], object),
    "b": np.array(True),
}
ENTRIES, DATA = bundle(TENSORS, slices={"w": [((0, 1), (0, 2)), ((1, 3), (0, 1)), ((1, 3), (1, 2))]})


@functools.cache
def folder():
    made = tempfile.TemporaryDirectory()
    data_file(Path(made.name, "m")).write_bytes(DATA)
    return made


def check(data):
    mode, rest = data[0] % 3 if data else 0, data[1:]
    path = Path(folder().name, "m.index")
    path.write_bytes(table_of_blocks([(b"\xff" * 4, rest, mode - 1)]) if mode else rest)
    try:
        reader = CheckpointReader(path)
    except sr.Error as error:
        assert error.path == str(path)
        return
    reader.debug_string()
    problems = dict(reader.verify())
    for info in reader.tensors():
        try:
            values = reader.get_tensor(info.name)
        except (sr.Error, FileNotFoundError) as error:
            has_no_array = info.type_name.startswith(("variant", "resource", "unknown("))
            assert problems[info.name] or has_no_array, error
            if info.shape:
                with contextlib.suppress(sr.Error, FileNotFoundError):
                    reader.get_rows(info.name, 1, 2)
            continue
        assert problems[info.name] is None
        assert np.shape(values) == info.shape
        if info.shape:
            assert reader.get_rows(info.name, 1, 2).shape == values[1:2].shape


def seeds():
    for entries in serialized(ENTRIES), serialized(v1_entries(TENSORS)):
        raw = block(sorted(entries.items()))
        yield from (b"\0" + table(entries), b"\1" + raw, b"\2" + bytes(cramjam.snappy.compress_raw(raw)))
