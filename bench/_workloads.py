"""The benchmark's data: seeded, written by TensorFlow, and cached under .cache/bench/."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from bench._measure import CACHE, in_subprocess


def fixed(dtype, *shape, default=None):
    return {"kind": "fixed", "dtype": dtype, "shape": shape, "default": default}


def varlen(dtype):
    return {"kind": "varlen", "dtype": dtype}


def raw(dtype, *shape):
    return {"kind": "raw", "dtype": dtype, "shape": shape}


def _feature(tf, values):
    if isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    if isinstance(values[0], float):
        return tf.train.Feature(float_list=tf.train.FloatList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def _features(tf, row):
    return tf.train.Features(feature={name: _feature(tf, values) for name, values in row.items()})


def example(tf, row):
    return tf.train.Example(features=_features(tf, row)).SerializeToString()


def _example_in_row_order(tf, row):
    from google.protobuf.wrappers_pb2 import BytesValue

    # A map has no order to set, but serialized entries can be joined. BytesValue wraps them as field 1.
    entries = (_features(tf, {name: values}).SerializeToString() for name, values in row.items())
    return BytesValue(value=b"".join(entries)).SerializeToString()


def _sequence_example(tf, row):
    context, lists = row
    steps = {
        name: tf.train.FeatureList(feature=[_feature(tf, step) for step in values])
        for name, values in lists.items()
    }
    return tf.train.SequenceExample(
        context=_features(tf, context), feature_lists=tf.train.FeatureLists(feature_list=steps)
    ).SerializeToString()


def tabular_rows(rng, count):
    for _ in range(count):
        floats = np.floor(rng.exponential(20, 13)).tolist()
        categories = (rng.zipf(1.2, 26) % 10**7).tolist()
        values = [int(rng.integers(2)), *floats, *categories]
        yield {name: [value] for name, value in zip(_TABULAR, values, strict=True)}


def _token_rows(rng, count):
    for number in range(count):
        yield {"input_ids": (rng.zipf(1.1, rng.integers(128, 1024)) % 50257).tolist(), "id": [number]}


def _embedding_rows(rng, count):
    for number in range(count):
        yield {"v": rng.standard_normal(768, np.float32).tolist(), "id": [number]}


def _image_rows(rng, count):
    for _ in range(count):
        yield {"image": [rng.bytes(rng.integers(60_000, 160_001))], "label": [int(rng.integers(1000))]}


def _shuffled_rows(rng, count):
    for row in tabular_rows(rng, count):
        items = list(row.items())
        yield dict(items[place] for place in rng.permutation(len(items)))


def _sparse_rows(rng, count):
    for _ in range(count):
        present = np.flatnonzero(rng.random(30) < 0.6).tolist()
        values = (rng.zipf(1.2, 30) % 10**7).tolist()
        yield {f"f{n}": [b"w%d" % values[n] if n < 15 else values[n]] for n in present}


def _wide_rows(rng, count):
    for _ in range(count):
        yield {f"feature_{n}": [value] for n, value in enumerate(rng.integers(1000, size=500).tolist())}


def _tiny_rows(rng, count):
    for user, score in zip(rng.integers(10**9, size=count).tolist(), rng.random(count).tolist(), strict=True):
        yield {"user_id": [user], "click_score": [score]}


def _sequence_rows(rng, count):
    for number in range(count):
        steps = rng.integers(10, 50)
        items, states = rng.integers(10**6, size=(steps, 1)), rng.random((steps, 8), np.float32)
        yield {"id": [number]}, {"item": items.tolist(), "state": states.tolist()}


def _raw_rows(rng, count):
    for number in range(count):
        yield {"v": [rng.standard_normal(768, np.float32).tobytes()], "id": [number]}


@dataclass(frozen=True)
class Workload:
    """`features` and `sequence` say what is decoded, in a form that every contender can translate."""

    rows: Callable
    records: int  # In a shard.
    features: dict
    sequence: dict = field(default_factory=dict)
    serialize: Callable = example
    shards: int = 4
    batch_size: int = 1024
    compression: str = ""


_TABULAR = {
    "label": fixed("int64"),
    **{f"I{n}": fixed("float32") for n in range(13)},
    **{f"C{n}": fixed("int64") for n in range(26)},
}
_ID = {"id": fixed("int64")}

MAIN = {
    "tabular": Workload(tabular_rows, 100_000, _TABULAR),
    "tokens": Workload(_token_rows, 50_000, {"input_ids": varlen("int64"), **_ID}),
    "embeddings": Workload(_embedding_rows, 25_000, {"v": fixed("float32", 768), **_ID}),
    "images": Workload(_image_rows, 1200, {"image": fixed("bytes"), "label": fixed("int64")}, batch_size=64),
}
MAIN |= {f"{name}.gz": replace(MAIN[name], compression="GZIP") for name in ("tabular", "tokens")}

GENERAL = {
    "shuffled-keys": Workload(_shuffled_rows, 25_000, _TABULAR, serialize=_example_in_row_order),
    "missing-and-strings": Workload(
        _sparse_rows,
        50_000,
        {f"f{n}": fixed("bytes", default="") if n < 15 else fixed("int64", default=-1) for n in range(30)},
    ),
    "3-of-500": Workload(_wide_rows, 4000, {f"feature_{n}": fixed("int64") for n in (7, 250, 493)}),
    "50-byte-records": Workload(
        _tiny_rows, 500_000, {"user_id": fixed("int64"), "click_score": fixed("float32")}
    ),
    "5000-files": Workload(tabular_rows, 20, _TABULAR, shards=5000),
    "sequence": Workload(
        _sequence_rows,
        15_000,
        _ID,
        {"item": fixed("int64"), "state": fixed("float32", 8)},
        serialize=_sequence_example,
    ),
    "raw": Workload(_raw_rows, 25_000, {"v": raw("float32", 768), **_ID}),
}


def _sized(name, scale):
    workload = (MAIN | GENERAL)[name]
    if workload.shards > workload.records:
        return replace(workload, shards=max(1, round(workload.shards * scale)))
    return replace(workload, records=max(1, round(workload.records * scale)))


def _folder(name, scale):
    return CACHE / f"scale-{scale:g}" / name


def write_workloads(names, scale):
    import tensorflow as tf

    for name in names:
        workload, folder = _sized(name, scale), _folder(name, scale)
        unfinished = folder.with_name(f"{name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        for shard in range(workload.shards):
            with tf.io.TFRecordWriter(
                str(unfinished / f"{shard:05}.tfrecord"), workload.compression
            ) as writer:
                for row in workload.rows(np.random.default_rng(shard), workload.records):
                    writer.write(workload.serialize(tf, row))
        unfinished.rename(folder)


def prepare(names, scale):
    """Write the workloads that are missing. Returns a job for each: what a contender needs to read it."""
    if missing := [name for name in names if not _folder(name, scale).exists()]:
        print(f"Writing {', '.join(missing)} (once)", flush=True)
        in_subprocess(write_workloads, missing, scale)
    jobs = {}
    for name in names:
        workload = _sized(name, scale)
        jobs[name] = {
            "paths": sorted(map(str, _folder(name, scale).glob("*.tfrecord"))),
            "rows": workload.shards * workload.records,
            "features": workload.features,
            "sequence": workload.sequence,
            "batch_size": workload.batch_size,
            "compression": workload.compression,
        }
    return jobs


def linked(job, folder, times):
    """A job that is so many times as long, made of links in `folder` to the same files."""
    links = [Path(folder, f"{number}.tfrecord") for number in range(times * len(job["paths"]))]
    for link, target in zip(links, job["paths"] * times, strict=True):
        link.symlink_to(target)
    return {**job, "paths": list(map(str, links)), "rows": times * job["rows"]}
