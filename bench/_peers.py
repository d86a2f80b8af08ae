"""The other readers, each used the quickest way that we found.

These run in the peers' own environments, which have neither streamrec nor, mostly, TensorFlow.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from bench._measure import CORES, best_pass


def version(package):
    return metadata.version(package)


def dali(job):
    """DALI's CPU reader. It needs indexes, reads no gzip, and checks no CRC."""
    from nvidia.dali import fn, pipeline_def, tfrecord

    def spec(kind, dtype, shape=(), default=None):
        stored, empty = {"int64": (tfrecord.int64, 0), "float32": (tfrecord.float32, 0.0)}.get(
            dtype, (tfrecord.string, "")
        )
        if kind == "varlen":
            return tfrecord.VarLenFeature(stored, empty)
        return tfrecord.FixedLenFeature(list(shape), stored, empty)

    features = {name: spec(**given) for name, given in job["features"].items()}

    @pipeline_def(batch_size=job["batch_size"], num_threads=CORES, device_id=None)
    def reading():
        columns = fn.readers.tfrecord(
            path=job["paths"], index_path=job["indexes"], features=features, name="reader"
        )
        return tuple(columns[name] for name in features)

    pipeline = reading()
    pipeline.build()

    def one_pass():
        # The reader wraps around, so the rest of the last batch is work done for the next pass.
        rows = pipeline.reader_meta("reader")["epoch_size"]
        while backlog[0] < rows:
            backlog[0] += len(pipeline.run()[0])
        backlog[0] -= rows
        return rows

    backlog = [0]
    return best_pass(one_pass, job["rows"])


def tfx_bsl(job):
    """tfx-bsl's decoder to Arrow, on a thread a core, fed with records by tf.data."""
    import tensorflow as tf
    from tensorflow_metadata.proto.v0 import schema_pb2
    from tfx_bsl.coders import example_coder

    types = {"int64": schema_pb2.INT, "float32": schema_pb2.FLOAT, "bytes": schema_pb2.BYTES}
    features = [
        schema_pb2.Feature(name=name, type=types[given["dtype"]]) for name, given in job["features"].items()
    ]
    schema = schema_pb2.Schema(feature=features).SerializeToString()
    files = [
        tf.data.TFRecordDataset(path, job["compression"], buffer_size=1 << 20)
        .batch(job["batch_size"])
        .prefetch(2)
        for path in job["paths"]
    ]

    def decode(batches):
        decoder = example_coder.ExamplesToRecordBatchDecoder(schema)  # Threads cannot share one.
        return sum(decoder.DecodeBatch(batch.tolist()).num_rows for batch in batches.as_numpy_iterator())

    with ThreadPoolExecutor(CORES) as pool:
        return best_pass(lambda: sum(pool.map(decode, files)), job["rows"])


def _tfrecord_rows(path, description, compression, limit):
    from tfrecord.reader import tfrecord_loader

    records = tfrecord_loader(path, None, description, compression_type=compression)
    return sum(1 for _ in itertools.islice(records, limit))


def tfrecord(job, most_a_file=5000):
    """The `tfrecord` package, on a process a core. It checks no CRC and is timed on part of the data."""
    import multiprocessing

    types = {"int64": "int", "float32": "float", "bytes": "byte"}
    description = {name: types[given["dtype"]] for name, given in job["features"].items()}
    limit = min(most_a_file, job["rows"] // len(job["paths"]))
    calls = [(path, description, job["compression"].lower() or None, limit) for path in job["paths"]]
    with multiprocessing.Pool(CORES) as pool:
        return best_pass(lambda: sum(pool.starmap(_tfrecord_rows, calls)), limit * len(calls))
