"""tf.data at its best: the faster of two pipelines, drained to numpy. Tracing is not timed."""

from bench._measure import CORES, best_pass, in_subprocess

STYLES = ("parallel-map", "interleave")


def _parser(tf, job):
    """From a batch of records to its row count and its columns, as plain tensors."""
    types = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}

    def spec(kind, dtype, shape=(), default=None):
        if kind == "varlen":  # Quicker than VarLenFeature, which builds an index for each value.
            return tf.io.RaggedFeature(types[dtype], row_splits_dtype=tf.int64)
        if kind == "raw":
            return tf.io.FixedLenFeature((), tf.string)
        return tf.io.FixedLenFeature(shape, types[dtype], default)

    features = {name: spec(**given) for name, given in job["features"].items()}
    sequence = {
        name: tf.io.FixedLenSequenceFeature(given["shape"], types[given["dtype"]])
        for name, given in job["sequence"].items()
    }

    def parse(records):
        if sequence:
            context, steps, lengths = tf.io.parse_sequence_example(records, features, sequence)
            return tf.size(records), context | {name: (steps[name], lengths[name]) for name in steps}
        columns = tf.io.parse_example(records, features) if features else {"payload": records}
        for name, given in job["features"].items():
            if given["kind"] == "varlen":
                columns[name] = columns[name].values, columns[name].row_splits
            elif given["kind"] == "raw":
                values = tf.io.decode_raw(columns[name], types[given["dtype"]])
                columns[name] = tf.reshape(values, [-1, *given["shape"]])
        return tf.size(records), columns

    return parse


def dataset(job, style):
    import tensorflow as tf

    parse, auto = _parser(tf, job), tf.data.AUTOTUNE
    paths, compression, batch_size = job["paths"], job["compression"], job["batch_size"]
    if style == "parallel-map":
        records = tf.data.TFRecordDataset(paths, compression, num_parallel_reads=CORES)
        return records.batch(batch_size).map(parse, num_parallel_calls=auto).prefetch(auto)

    def batches(path):
        return tf.data.TFRecordDataset(path, compression, buffer_size=1 << 20).batch(batch_size).map(parse)

    files = tf.data.Dataset.from_tensor_slices(paths)
    return files.interleave(batches, num_parallel_calls=auto, deterministic=False).prefetch(auto)


def read(job, style):
    batches = dataset(job, style)
    result = best_pass(lambda: sum(int(rows) for rows, _ in batches.as_numpy_iterator()), job["rows"])
    return {**result, "style": style}


def at_its_best(job, measure=read):
    return max((in_subprocess(measure, job, style) for style in STYLES), key=lambda result: result["rate"])
