"""Writing an Arrow table as Examples, against a loop over tf.train.Example; and reading it back."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamrec as sr
from bench._measure import best_pass
from bench._report import Report, at_least, parse_arguments

TARGET = 15
PEER_SHARE = 10  # The loop writes this part of the rows, and its rate does not depend on their number.


def _tabular(random, rows):
    words = pa.array([f"value-{number}" for number in range(1000)])
    return {
        **{f"count{n}": random.integers(0, 100_000, rows) for n in range(13)},
        **{f"dense{n}": random.random(rows, np.float32) for n in range(13)},
        **{f"word{n}": words.take(random.integers(0, 1000, rows)) for n in range(4)},
    }


def _tokens(random, rows):
    splits = np.concatenate([[0], np.cumsum(random.integers(64, 1024, rows))])
    tokens = pa.LargeListArray.from_arrays(splits, random.integers(0, 50_000, splits[-1], np.int32))
    return {"id": np.arange(rows), "tokens": tokens}


def _embeddings(random, rows):
    vectors = pa.FixedSizeListArray.from_arrays(random.random(rows * 768, np.float32), 768)
    return {"id": np.arange(rows), "vector": vectors}


WORKLOADS = {"tabular": (_tabular, 200_000), "tokens": (_tokens, 50_000), "embeddings": (_embeddings, 30_000)}


def _example_loop(table, path, compression):
    """The loop at its best: columns become lists in bulk, and each message is filled in place."""
    import tensorflow as tf

    kinds = []
    for kind in table.schema.types:
        values = getattr(kind, "value_type", kind)
        number = "int64_list" if pa.types.is_integer(values) else "float_list"
        kinds.append(("bytes_list" if pa.types.is_string(values) else number, values is not kind))
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for batch in table.to_batches(1024):
            columns = [_listed(column) for column in batch.columns]
            for row in zip(*columns, strict=True):
                example = tf.train.Example()
                features = example.features.feature
                for name, (kind, is_list), value in zip(table.column_names, kinds, row, strict=True):
                    values = getattr(features[name], kind).value
                    values.extend(value) if is_list else values.append(value)
                writer.write(example.SerializeToString())
    return table.num_rows


def _listed(column):
    if pa.types.is_string(column.type):
        column = column.cast(pa.binary())
    values = column.to_numpy(zero_copy_only=False)
    return [row.tolist() for row in values] if pa.types.is_nested(column.type) else values.tolist()


def _write(table, path):
    sr.write_examples(table, path)
    return table.num_rows


def _measure(table, folder, suffix):
    part = table.slice(0, max(table.num_rows // PEER_SHARE, 1))
    ours, theirs = folder / f"ours{suffix}", folder / f"theirs{suffix}"
    loop = partial(_example_loop, part, theirs, "GZIP" if suffix else "")
    result = {
        "ours": best_pass(partial(_write, table, ours), table.num_rows, least_seconds=1),
        "loop": best_pass(loop, part.num_rows, least_seconds=1),
        "read": best_pass(lambda: sr.read_table(ours).num_rows, table.num_rows, least_seconds=0.5),
    }
    assert sr.read_table(ours, limit=part.num_rows).equals(sr.read_table(theirs))
    return result


def main():
    arguments = parse_arguments(__doc__, WORKLOADS)
    report = Report("tables", arguments.scale)
    report.table(
        "Rows a second", "workload", "read_table", "write_examples", "the loop", "ratio", "target", ""
    )
    for name in arguments.names:
        make, rows = WORKLOADS[name]
        table = pa.table(make(np.random.default_rng(0), max(int(rows * arguments.scale), 1)))
        for suffix in "", ".gz":
            with tempfile.TemporaryDirectory() as folder:
                result = _measure(table, Path(folder), suffix)
            report.save(name + suffix, result)
            read, ours, loop = (result[who]["rate"] for who in ("read", "ours", "loop"))
            report.row(name + suffix, read, ours, loop, *at_least(ours / loop, TARGET))


if __name__ == "__main__":
    main()
