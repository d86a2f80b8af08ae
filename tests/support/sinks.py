"""Numbered records, and reading them back from each sink's parts with other people's readers."""

import asyncio
import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from tests.support.frames import frame

FEATURES = {"id": sr.Fixed("int64")}
FORMATS = ("safetensors", "parquet", "tfrecord")
_SINKS = {"safetensors": "Safetensors", "parquet": "Parquet", "tfrecord": "TFRecord", "delta": "Delta"}


def example(**features):
    from streamrec import _proto

    message = _proto.Example()
    for name, values in features.items():
        values = values if isinstance(values, list) else [values]
        kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[type(values[0])]
        getattr(message.features.feature[name], kind).value.extend(values)
    return message.SerializeToString()


def append(path, ids, **features):
    """Add a record for each id to a file, and return the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(b"".join(frame(example(id=number, **features)) for number in ids))
    return path


def make_sink(format, dest, **options):
    return getattr(sr.sinks, _SINKS[format])(dest, **options)


async def run(source, format, dest, *, sink_options=None, **options):
    """Ingest with a commit for each batch of ten."""
    sink = make_sink(format, dest, **{"part_size": 1, **(sink_options or {})})
    decoder = None if format == "tfrecord" else FEATURES
    return await sr.ingest(source, sink, decoder, **{"batch_size": 10, **options})


def payloads_in(data):
    data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    payloads, start = [], 0
    while start < len(data):
        (size,) = struct.unpack_from("<Q", data, start)
        payloads.append(data[start + 12 : start + 12 + size])
        assert data[start : start + 16 + size] == frame(payloads[-1])
        start += 16 + size
    return payloads


def ids_in_part(path):
    from streamrec import _proto
    from streamrec.storage._blocking import read_bytes

    data = read_bytes(os.fspath(path), 1 << 30)
    if str(path).endswith(".safetensors"):
        import safetensors.numpy

        return safetensors.numpy.load(data)["id"].tolist()
    if str(path).endswith(".parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)["id"].to_pylist()
    messages = map(_proto.Example.FromString, payloads_in(data))
    return [message.features.feature["id"].int64_list.value[0] for message in messages]


def committed_ids(dest):
    return [number for part in sr.sinks.committed_parts(dest) for number in ids_in_part(part)]


def visible_ids(dest):
    """What somebody sees who reads the folder and knows nothing of the log."""
    return [number for part in sorted(Path(dest).glob("part-*")) for number in ids_in_part(part)]


def tree(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def log_files(dest, pattern="*"):
    return sorted(Path(dest, "_streamrec").glob(pattern))


def numbered(start, stop):
    return sr.Batch({"id": np.arange(start, stop, dtype=np.int64)})


async def until(job, condition):
    """Wait for something that a running task is to bring about."""
    while not condition():
        assert not job.done(), job.result()
        await asyncio.sleep(0.002)


def duckdb_connection():
    """One that fetches no extension."""
    duckdb = pytest.importorskip("duckdb")
    return duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})


def delta_rows(dest):
    """All rows of a Delta table on a disk, as deltalake reads them, sorted by id."""
    import pyarrow as pa
    from deltalake import DeltaTable

    return sorted(pa.table(DeltaTable(dest).scan()).to_pylist(), key=lambda row: row["id"])


def delta_ids(dest):
    """The ids in a table's live files, sorted."""
    return sorted(committed_ids(dest))
