"""Mixing and packing tokens, against tf.data and Grain, and the first batch after a deep resume."""

import itertools
import os
import time
from functools import partial

import numpy as np

import streamrec as sr
from bench._measure import CACHE, CORES, best_pass, in_subprocess
from bench._report import Report, at_least, parse_arguments, under
from streamrec import _proto

TARGETS = {"tf.data": 5, "Grain": 20}
RESUME_TARGET = 2
WEIGHTS = {"web": 0.7, "code": 0.3}
DOCUMENTS, FILES = 400_000, 8
LENGTH, ROWS = 2048, 8
FEATURES = {"tokens": sr.VarLen("int32")}


def corpora(scale):
    """Documents of 128 to 1,023 tokens, which follow Zipf's law. It gives the paths of each corpus."""
    found = []
    for seed, (name, weight) in enumerate(WEIGHTS.items()):
        random, folder = np.random.default_rng(seed), CACHE / f"scale-{scale:g}" / "datasets"
        folder.mkdir(parents=True, exist_ok=True)
        found.append([str(folder / f"{name}-{number}.tfrecord") for number in range(FILES)])
        vocabulary = random.zipf(1.1, 1 << 20) % 50257
        for path in found[-1]:
            if not os.path.exists(path):
                splits = np.cumsum(
                    [0, *random.integers(128, 1024, int(DOCUMENTS * scale * weight / FILES) + 1)]
                )
                tokens = sr.Ragged(random.choice(vocabulary, splits[-1]), splits)
                with sr.RecordWriter(path) as writer:
                    writer.write_many(sr.encode_examples({"tokens": tokens}))
    return found


def _mixed(paths):
    return sr.mix([sr.dataset(its, FEATURES) for its in paths], WEIGHTS.values()).pack("tokens", LENGTH)


def _timed(batches, count):
    """Each pass takes the first `count` batches of a new `batches()`."""

    def one_pass():
        return sum(batch["tokens"].size for batch in itertools.islice(batches(), count))

    return best_pass(one_pass, count * ROWS * LENGTH)


def ours(paths, count, shuffle):
    return _timed(
        partial(sr.read_batches, _mixed(paths), batch_size=ROWS, shuffle=shuffle, repeat=True), count
    )


def tf_data(paths, count, documents, mixes_batches):
    """Records are mixed before they are parsed, so that parsing and packing work on many at a time.

    With `mixes_batches` it does an easier job: each corpus is packed by itself, and whole batches are drawn.
    """
    import tensorflow as tf

    def parse(records):
        tokens = tf.io.parse_example(records, {"tokens": tf.io.RaggedFeature(tf.int64)})["tokens"]
        positions = tf.ragged.range(tf.cast(tokens.row_lengths(), tf.int32)).values
        return {"tokens": tf.cast(tokens.values, tf.int32), "positions": positions}

    def shape(columns):
        columns = {name: tf.reshape(values, (ROWS, LENGTH)) for name, values in columns.items()}
        positions = columns["positions"] = tf.minimum(columns["positions"], tf.range(LENGTH))
        return {**columns, "segment_ids": tf.cumsum(tf.cast(positions == 0, tf.int32), axis=1)}

    def packed(records):
        values = records.batch(documents).map(parse, num_parallel_calls=auto)
        return values.rebatch(ROWS * LENGTH, drop_remainder=True).map(shape, num_parallel_calls=auto)

    auto = tf.data.AUTOTUNE
    mixed = partial(tf.data.Dataset.sample_from_datasets, weights=list(WEIGHTS.values()), seed=0)
    sources = [tf.data.TFRecordDataset(its, buffer_size=1 << 20).repeat() for its in paths]
    batches = mixed(list(map(packed, sources))) if mixes_batches else packed(mixed(sources))
    return _timed(batches.prefetch(auto).as_numpy_iterator, count)


def _parse_for_grain(record):
    tokens = _proto.Example.FromString(record).features.feature["tokens"].int64_list.value
    return {"tokens": np.array(tokens, np.int32)}


def grain(paths, count, processes):
    """Its worker processes are started before the clock is."""
    import grain
    from absl import flags
    from grain import experimental

    flags.FLAGS.mark_as_parsed()
    sources = [
        experimental.InterleaveIterDataset(
            grain.MapDataset.source(its).repeat().map(experimental.TFRecordIterDataset), cycle_length=1
        ).map(_parse_for_grain)
        for its in paths
    ]
    mixed = grain.IterDataset.mix(sources, list(WEIGHTS.values()))
    packed = experimental.ConcatThenSplitIterDataset(mixed, length_struct={"tokens": LENGTH}).batch(ROWS)
    batches = iter(packed.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=16)))
    next(batches)
    return _timed(lambda: batches, count)


def first_batches(paths, count, is_mixed, shuffle):
    """The seconds to the first batch of a fresh read, and of one that resumes near the end of the epoch."""
    data = _mixed(paths) if is_mixed else sr.dataset(paths[0], FEATURES)
    read = partial(sr.read_batches, data, batch_size=ROWS, shuffle=shuffle)
    with read(skip=int(0.8 * (count * ROWS if is_mixed else data.count()))) as stream:
        deep = next(stream).cursor.to_json()
    times = {None: [], deep: []}
    for cursor in [None, deep] * 7:
        started = time.perf_counter()
        with read(resume=cursor and sr.Cursor.from_json(cursor)) as stream:
            next(stream)
            times[cursor].append(time.perf_counter() - started)
    return {"fresh": np.median(times[None]), "resumed": np.median(times[deep]), "cursor_bytes": len(deep)}


def _best(measure, paths, count, variants):
    results = [{**in_subprocess(measure, paths, count, *each), "variant": each} for each in variants]
    return max(results, key=lambda result: result["rate"])


def _compare(report, names, paths, count):
    results = {
        "shuffled": in_subprocess(ours, paths, count, True),
        "ours": in_subprocess(ours, paths, count, False),
    }
    if "tf.data" in names:
        results["tf.data"] = _best(tf_data, paths, count // 8 + 1, [(128, False), (512, False)])
        results["tf.data, whole batches"] = _best(tf_data, paths, count // 8 + 1, [(256, True)])
    if "Grain" in names:
        results["Grain"] = _best(grain, paths, count // 64 + 1, [(0,), (CORES,)])
    report.table("Mixed and packed", "reader", "M tokens/s", "peak MB", "streamrec", "target", "")
    for name, result in results.items():
        report.save(name, result)
        ratio = results["ours"]["rate"] / result["rate"]
        verdict = at_least(ratio, TARGETS[name]) if name in TARGETS else [f"{ratio:.2f}x"]
        report.row(name, f"{result['rate'] / 1e6:.1f}", result["peak_mb"], *verdict)


def main():
    arguments = parse_arguments(__doc__, [*TARGETS, "resume"])
    report, paths = Report("datasets", arguments.scale), corpora(arguments.scale)
    count = int(DOCUMENTS * arguments.scale * 575 / LENGTH / ROWS) + 1  # About one epoch.
    if TARGETS.keys() & set(arguments.names):
        _compare(report, arguments.names, paths, count)
    if "resume" in arguments.names:
        report.table("First batch", "read", "fresh ms", "resumed ms", "cursor bytes", "ratio", "target", "")
        for is_mixed, shuffle in itertools.product([False, True], repeat=2):
            name = ("packed mix" if is_mixed else "records") + ", shuffled" * shuffle
            report.save(name, result := in_subprocess(first_batches, paths, count, is_mixed, shuffle))
            fresh, resumed = result["fresh"], result["resumed"]
            cells = f"{fresh * 1e3:.1f}", f"{resumed * 1e3:.1f}", result["cursor_bytes"]
            report.row(name, *cells, *under(resumed / fresh, RESUME_TARGET, "x"))


if __name__ == "__main__":
    main()
