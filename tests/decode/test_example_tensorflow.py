"""Every kernel against TensorFlow: on generated records, and on what it read from real files."""

import gzip
import struct

import numpy as np
import pytest

import streamrec as sr
from streamrec.decode._decoder import Misfit
from streamrec.decode._example import ExampleDecoder
from tests.support.examples import Case, as_lists, is_optional
from tests.support.frames import digest
from tests.support.kernels import KERNELS, use_kernel
from tests.support.wire_forms import example, strings


def tf_type(tf, spec):
    return tf.string if spec.dtype == "bytes" else tf.as_dtype(spec.dtype)


def tf_spec(tf, spec):
    if isinstance(spec, sr.VarLen):
        return tf.io.RaggedFeature(tf_type(tf, spec))
    default = None if spec.default is None else tf.constant(spec.default, tf_type(tf, spec))
    return tf.io.FixedLenFeature(spec.shape, tf_type(tf, spec), default)


def tf_lists(tensors):
    return {name: t.to_list() if hasattr(t, "to_list") else t.numpy().tolist() for name, t in tensors.items()}


def named(specs):
    """TensorFlow has no nulls, and cannot be asked for the empty name or one with a NUL."""
    return {
        name: sr.VarLen(spec.dtype) if isinstance(spec, sr.Nullable) else spec
        for name, spec in specs.items()
        if name and "\0" not in name
    }


def assert_every_kernel_gives(right, make_decoder, records):
    for name in KERNELS:
        with use_kernel(name):
            assert as_lists(make_decoder()._decode(sr.Bytes(records))) == right, name


@pytest.mark.parametrize("seed", range(100, 140))
def test_parse_example(tf, seed):
    case = Case(seed)
    features = {**named(case.features), "never": sr.VarLen("int64")}
    records = [tf.train.Example.FromString(record).SerializeToString() for record in case.written_by(example)]
    tf_specs = {name: tf_spec(tf, spec) for name, spec in features.items()}
    right = tf_lists(tf.io.parse_example(records, tf_specs))
    assert_every_kernel_gives(right, lambda: ExampleDecoder(features), records)

    columns = ExampleDecoder(features)._decode(sr.Bytes(records))
    for name in KERNELS:
        with use_kernel(name):
            assert tf_lists(tf.io.parse_example(sr.encode_examples(columns).tolist(), tf_specs)) == right


def test_tensorflow_reads_written_sequences(tf):
    sequence = {"xy": [np.ones((2, 2)), np.zeros((1, 2))], "words": [[["a", "b"], []], [["c"]]]}
    context, lists, lengths = tf.io.parse_sequence_example(
        sr.encode_examples({"id": [7, 8]}, sequence=sequence).tolist(),
        {"id": tf.io.FixedLenFeature((), tf.int64)},
        {"xy": tf.io.FixedLenSequenceFeature((2,), tf.float32), "words": tf.io.RaggedFeature(tf.string)},
    )
    assert context["id"].numpy().tolist() == [7, 8]
    assert lists["xy"].numpy().tolist() == [[[1, 1], [1, 1]], [[0, 0], [0, 0]]]
    assert lengths["xy"].numpy().tolist() == [2, 1]
    assert lists["words"].to_list() == [[[b"a", b"b"], []], [[b"c"]]]


@pytest.mark.parametrize("seed", range(200, 230))
def test_parse_sequence_example(tf, seed):
    case = Case(seed, sequences=True)
    # TensorFlow refuses context features with no kind, and defaults for steps.
    case.records = [{name: value for name, value in record.items() if value} for record in case.records]
    context = {**named(case.features), "never": sr.VarLen("int64")}
    fixed = {name: spec for name, spec in named(case.sequence).items() if not is_optional(spec)}
    varying = {
        name: sr.VarLen(spec.dtype) for name, spec in named(case.sequence).items() if is_optional(spec)
    }
    records = case.written_by(example)
    features, lists, lengths = tf.io.parse_sequence_example(
        records,
        {name: tf_spec(tf, spec) for name, spec in context.items()},
        {name: tf_spec(tf, spec) for name, spec in varying.items()}
        | {
            name: tf.io.FixedLenSequenceFeature(spec.shape, tf_type(tf, spec)) for name, spec in fixed.items()
        },
    )
    right = tf_lists(features | lists)
    for name in fixed:
        right[name] = [
            steps[:length] for steps, length in zip(right[name], lengths[name].numpy(), strict=True)
        ]
    assert_every_kernel_gives(right, lambda: sr.SequenceExample(context, fixed | varying), records)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float64", "complex64"])
def test_decode_raw_and_parse_tensor(tf, dtype):
    arrays = np.random.default_rng(0).uniform(0, 200, (5, 2, 3)).astype(dtype)
    raw, protos = [array.tobytes() for array in arrays], [tf.io.serialize_tensor(a).numpy() for a in arrays]
    records = [example({"raw": strings(r), "proto": strings(p)}) for r, p in zip(raw, protos, strict=True)]
    right = {
        "raw": tf.reshape(tf.io.decode_raw(raw, dtype), arrays.shape),
        "proto": tf.stack([tf.io.parse_tensor(proto, dtype) for proto in protos]),
    }
    for shape in ((2, 3), None):
        features = {"raw": sr.Raw(dtype, (2, 3)), "proto": sr.Serialized(dtype, shape)}
        assert_every_kernel_gives(tf_lists(right), lambda f=features: ExampleDecoder(f), records)


def payloads_in(path, compression):
    data = gzip.decompress(path.read_bytes()) if compression == "gzip" else path.read_bytes()
    position, payloads = 0, []
    while position < len(data):
        (length,) = struct.unpack_from("<Q", data, position)
        payloads.append(data[position + 12 : position + 12 + length])
        position += length + 16
    return sr.Bytes(payloads)


@pytest.mark.parametrize("name", [KERNELS[0], "python"])
def test_corpus(corpus, expected, name):
    with use_kernel(name):
        for path, right in expected["records"].items():
            payloads = payloads_in(corpus / path, right["compression"])
            if "features" not in right:
                with pytest.raises(Misfit, match=r"SequenceExample\(|Events\(|Payloads\("):
                    ExampleDecoder(None)._decode(payloads[:100])
                continue
            found = {
                feature: {
                    "dtype": "bytes" if isinstance(column.values, sr.Bytes) else column.values.dtype.name,
                    "values": digest(column.values),
                    "row_lengths": digest(column.row_lengths()),
                }
                for feature, column in ExampleDecoder(None)._decode(payloads).items()
            }
            assert found == right["features"], path


@pytest.mark.parametrize(
    "path", ["data_tfrecord_eval.gz", "external_sequence/data_tfrecord-00000-of-00001.gz"]
)
def test_real_sequence_examples(tf, corpus, path):
    records = payloads_in(corpus / "records/tensorflow__tfx" / path, "gzip")[:500].tolist()
    messages = list(map(tf.train.SequenceExample.FromString, records))

    def values(feature):
        return list(getattr(feature, feature.WhichOneof("kind") or "bytes_list").value)

    right = {
        name: [values(m.context.feature[name]) for m in messages]
        for name in list(messages[0].context.feature)
    }
    for name in list(messages[0].feature_lists.feature_list):
        right[name] = [list(map(values, m.feature_lists.feature_list[name].feature)) for m in messages]
    assert_every_kernel_gives(right, sr.SequenceExample, records)
