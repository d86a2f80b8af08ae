"""Time and memory at a usual size and at ten times that. Both should grow no faster than the job."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import streamrec as sr
from bench._measure import CACHE, in_subprocess, peak_mb
from bench._report import under

# Ten times the work may leave the processor's caches, so somewhat more than tenfold is still linear.
_MOST_GROWTH = 20


def _write(folder, payloads, name="data.tfrecord", compression=None):
    with sr.RecordWriter(os.path.join(folder, name), compression, index=False) as writer:
        writer.write_many(payloads)


def _large_records(folder, size, compression=None):
    image = np.random.default_rng(0).integers(4, size=size, dtype=np.uint8).tobytes()
    _write(folder, sr.encode_examples({"image": [image] * 4}), compression=compression)


def _many_features(folder, count):
    _write(folder, sr.encode_examples({f"feature_{n}": np.arange(1000) for n in range(count)}))


def _long_lists(folder, count):
    _write(folder, sr.encode_examples({"tokens": np.tile(np.arange(count), (4, 1))}))


def _large_tensors(folder, size):
    _write(folder, [sr.array_to_tensor(np.ones(size // 4, np.float32)).SerializeToString()] * 2)


def _many_files(folder, count):
    for number in range(count):
        _write(folder, [b"record"] * 10, f"{number}.tfrecord")


def _many_records(folder, count):
    _write(folder, [b"record"] * count)


def _damaged(folder, size):
    _write(folder, [b"record"])
    path = Path(folder, "data.tfrecord")
    path.write_bytes(np.random.default_rng(0).bytes(size) + path.read_bytes())


def _rows(folder, decoder=None, **options):
    with sr.read_batches(folder, decoder, **options) as batches:
        return sum(batch.num_rows for batch in batches)


def _random_access(folder):
    with sr.RecordFile(os.path.join(folder, "data.tfrecord")) as file:
        return len(file[-1])


# What is grown: its usual size, how to write it, and how to read it.
CASES = {
    "bytes in a record": (10_000_000, _large_records, lambda folder: _rows(folder, batch_size=1)),
    "bytes in a gzip record": (
        10_000_000,
        lambda folder, size: _large_records(folder, size, "gzip"),
        lambda folder: _rows(folder, batch_size=1),
    ),
    "features in a record": (500, _many_features, _rows),
    "values in a feature": (1_000_000, _long_lists, lambda folder: _rows(folder, batch_size=1)),
    "bytes in a tensor": (
        20_000_000,
        _large_tensors,
        lambda folder: _rows(folder, sr.Tensors(), batch_size=1),
    ),
    "files": (1000, _many_files, lambda folder: _rows(folder, sr.Payloads())),
    "records to index": (1_000_000, _many_records, _random_access),
    "damaged bytes searched": (
        20_000_000,
        _damaged,
        lambda folder: _rows(folder, sr.Payloads(), on_error="skip"),
    ),
}


def write_case(name, folder, size):
    CASES[name][1](folder, size)


def read_case(name, folder):
    times = []
    for _ in range(3):
        started = time.perf_counter()
        if not CASES[name][2](folder):
            raise AssertionError("nothing was read")
        times.append(time.perf_counter() - started)
    return {"seconds": min(times), "peak_mb": peak_mb()}


def growth(report, scale):
    header = ("usual size", "ms", "ms at 10x", "MB", "MB at 10x", "most growth", "target", "")
    report.table("Ten times the usual size", "what grows", *header)
    for name, (usual, _, _) in CASES.items():
        size, results = max(4, round(usual * scale)), []
        for factor in (1, 10):
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                in_subprocess(write_case, name, folder, size * factor)
                results.append(in_subprocess(read_case, name, folder))
        report.save(f"growth: {name}", results)
        times, peaks = ([result[key] for result in results] for key in ("seconds", "peak_mb"))
        most = max(times[1] / times[0], peaks[1] / peaks[0])
        report.row(
            name, size, *(1000 * seconds for seconds in times), *peaks, *under(most, _MOST_GROWTH, "x")
        )
