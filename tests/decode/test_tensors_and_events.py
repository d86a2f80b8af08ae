import base64
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec.decode._decoder import Decoder, Misfit
from tests.support.commands import run, strict_json
from tests.support.datasets import example
from tests.support.frames import frames


def read(source, decoder, **options):
    with sr.read_batches(source, pickle.loads(pickle.dumps(decoder)), **options) as batches:
        return list(batches)


def serialized(*arrays):
    return frames(sr.array_to_tensor(array).SerializeToString() for array in arrays)


def test_tensors_equal_tensorflow(tf):
    random = np.random.default_rng(0)
    tensors = [tf.constant([[b"a\0"], [b""]]), tf.constant(b"scalar")]
    for dtype in (tf.float32, tf.float64, tf.int8, tf.uint16, tf.int64, tf.bool, tf.complex64, tf.bfloat16):
        tensors += [tf.cast(random.integers(0, 99, shape), dtype) for shape in [(), (0,), (3,), (2, 1, 4)]]
    payloads = [tf.io.serialize_tensor(tensor).numpy() for tensor in tensors]
    found = [
        array for batch in read(frames(payloads), sr.Tensors(), batch_size=5) for array in batch["tensor"]
    ]
    for array, tensor in zip(found, tensors, strict=True):
        assert (array.dtype, array.shape) == (tensor.dtype.as_numpy_dtype, tuple(tensor.shape))
        assert array.tolist() == np.asarray(tensor.numpy(), array.dtype).tolist()


def test_tensors_of_a_stated_type_and_shape():
    data = serialized(np.eye(2, dtype=np.int32), np.ones((2, 2), np.int32))
    assert read(data, sr.Tensors("int32", (2, 2)))[0]["tensor"].shape == (2, 2, 2)
    assert read(serialized(["é"], ["b"]), sr.Tensors("string", (1,)))[0]["tensor"] == [["é"], ["b"]]
    with pytest.raises(sr.DecodeError, match=r"record 0 .*expected a tensor of int64, found one of int32"):
        read(data, sr.Tensors("int64"))
    with pytest.raises(sr.DecodeError, match=r"shape \(4,\), found \(2, 2\)"):
        read(data, sr.Tensors("int32", (4,)))


@pytest.mark.parametrize("decoder", [sr.Tensors(), sr.Events()], ids=repr)
@pytest.mark.parametrize("payload", [example(a=[1]), b"\xff\xff"])
def test_other_messages_are_an_error(decoder, payload):
    with pytest.raises(sr.DecodeError, match=r"offset 0: .*not a"):
        read(frames([payload]), decoder)


def test_many_small_records_cannot_fill_memory_between_them():
    filled = _proto.TensorProto(dtype=1, tensor_shape={"dim": [{"size": 1000}]}, float_val=[1])
    payloads = sr.Bytes([filled.SerializeToString()] * 5)
    decoder = sr.Tensors(max_tensor_size=12_000)
    assert [misfit.row for misfit in decoder._misfits(payloads)] == [3, 4]
    with pytest.raises(sr.LimitError) as caught:
        read(frames(payloads), decoder)
    assert (caught.value.option, caught.value.limit, caught.value.index) == ("max_tensor_size", 12_000, 3)


def test_finding_every_misfit_is_linear():
    class NoOdd(Decoder):
        work = 0

        def _decode(self, payloads):
            self.work += len(payloads)
            for row, payload in enumerate(payloads):
                if payload == b"odd":
                    raise Misfit(row, None, "odd")
            return {}

        def _describe(self):
            return {}

    decoder = NoOdd()
    assert [m.row for m in decoder._misfits(sr.Bytes([b"even", b"odd"] * 1000))] == list(range(1, 2000, 2))
    assert decoder.work < 4 * 2000


def test_events_written_by_tensorflow(tf, tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        tf.summary.write("loss", tf.constant(0.25), step=3)
        tf.summary.write("grid", tf.constant([[1, 2]]), step=4)
        old = tf.compat.v1.Summary(value=[{"tag": "a", "simple_value": 1.5}, {"tag": "b", "simple_value": 0}])
        tf.summary.experimental.write_raw_pb(old.SerializeToString(), step=5)
    writer.close()
    (batch,) = read(tmp_path, sr.Events(), provenance=True)
    assert list(zip(batch["step"], batch["kind"], batch["tag"], batch["value"].tolist(), strict=True)) == [
        (0, "file_version", "", None),
        (3, "scalar", "loss", 0.25),
        (4, "tensor", "grid", None),
        (5, "scalar", "a", 1.5),
        (5, "scalar", "b", 0.0),
    ]
    assert batch["data"].tolist() == [b"brain.Event:2", None, None, None, None]
    assert batch["tensor"][2].tolist() == [[1, 2]]
    assert batch["_offset"][2] < batch["_offset"][3] == batch["_offset"][4]
    assert (batch["wall_time"] > 1e9).all()


def test_no_event_is_dropped():
    histogram = {"min": 1, "max": 4, "num": 3, "bucket_limit": [2, 1e308], "bucket": [1, 2]}
    values = [{"tag": "h", "histo": histogram}, {"tag": "i", "image": {"encoded_image_string": b"png"}}, {}]
    events = [{"summary": {"value": values}}, {"summary": {}}, {"graph_def": b"graph"}, {}]
    payloads = [_proto.Event(wall_time=1, **event).SerializeToString() for event in events]
    payloads[-1] += b"\xa0\x06\x01"  # Field 100, from a newer writer.
    columns, records = sr.Events()._decode_rows(sr.Bytes(payloads))
    assert records.tolist() == [0, 0, 0, 1, 2, 3]
    assert columns["kind"] == ["histogram", "image", "unknown", "summary", "graph_def", "unknown"]
    assert columns["tensor"][0].tolist() == [[1, 2, 1], [2, 4, 2]]
    assert columns["data"].tolist()[1:] == [b"png", b"", b"", b"graph", payloads[-1]]


def test_hyperparameters_beside_an_empty_tensor_are_kept(tmp_path):
    content = b"\x1a\x11\n\x0f\n\x02lr\x12\t\x11" + np.float64(0.01).tobytes()
    value = {
        "tag": "_hparams_/session_start_info",
        "metadata": {"plugin_data": {"plugin_name": "hparams", "content": content}},
        "tensor": sr.array_to_tensor(np.empty(0, np.float32)),
    }
    event = _proto.Event(wall_time=1, summary={"value": [value, {"tag": "loss", "simple_value": 1}]})
    (path := tmp_path / "events").write_bytes(frames([event.SerializeToString()]))
    (batch,) = read(path, sr.Events())
    assert batch["plugin_data"].tolist() == [content, None]
    shown = strict_json(run("cat", path).stdout)["values"][0]
    assert base64.b64decode(shown["plugin_data"]["base64"]) == content
    assert "plugin_data" in run("head", path).stdout


def test_events_of_the_corpus_equal_tensorflow(tf, corpus):
    paths = sorted((corpus / "events").rglob("events.out.*"))
    assert paths
    for path in paths:
        events = list(tf.compat.v1.train.summary_iterator(str(path)))
        (batch,) = read(path, sr.Events())
        values = [(event, value) for event in events for value in event.summary.value]
        assert batch.num_rows == len(values) + sum(not event.summary.value for event in events)
        old = batch.take(batch["value"].valid & ~batch["tensor"].valid)
        assert list(zip(old["wall_time"], old["step"], old["tag"], old["value"], strict=True)) == [
            (e.wall_time, e.step, v.tag, v.simple_value) for e, v in values if v.HasField("simple_value")
        ]
        assert Counter(batch["kind"])["histogram"] == sum(value.HasField("histo") for _, value in values)


@pytest.mark.parametrize("dtype", ["float32", "bool"])
@pytest.mark.parametrize("shaped", [False, True])
def test_tensor_content_is_copied_once(dtype, shaped):
    array = np.ones(1 << 22, dtype)
    payloads = sr.Bytes([sr.array_to_tensor(array).SerializeToString()])
    decoder = sr.Tensors(dtype, array.shape if shaped else None)
    decoder._decode(payloads)  # Imports are not what is counted.
    tracemalloc.start()
    try:
        (found,) = decoder._decode(payloads)["tensor"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(found, array)
    assert found.flags.writeable and found.flags.aligned
    assert peak < 1.5 * array.nbytes


def test_records_of_one_size_are_each_held_to_the_spec():
    data = serialized(np.ones(2, np.int32), np.ones(2, np.float32))
    with pytest.raises(sr.DecodeError, match=r"record 1 .*found one of float32"):
        read(data, sr.Tensors("int32", (2,)))
