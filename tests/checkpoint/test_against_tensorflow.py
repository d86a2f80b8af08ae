"""Real checkpoints, and ones that TensorFlow writes here for what the corpus lacks."""

import numpy as np
import pytest

import streamrec as sr
from streamrec.checkpoint import CheckpointReader, read_tensors
from tests.support.checkpoints import data_file, write_bundle
from tests.support.frames import digest, flip
from tests.support.tensors import VALUE_TYPES, assert_same, sample

KINDS = {kind.name: kind for kind in VALUE_TYPES}
V1_TYPES = (
    "float32 float64 int8 int16 int32 int64 uint8 bool string"
    " float16 uint16 complex64 complex128 qint8 quint8 qint32"
)


def constant(tf, kind, array):
    message = sr.array_to_tensor(array)
    message.dtype = kind.number
    return tf.io.parse_tensor(message.SerializeToString(), tf.as_dtype(kind.number))


def save(tf, prefix, tensors, specs=None):
    names, values = zip(*tensors, strict=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=specs or [""] * len(names), tensors=values
    )
    return str(prefix)


def test_corpus(corpus, expected):
    assert len(expected["checkpoints"]) > 30
    for prefix, tensors in expected["checkpoints"].items():
        reader = CheckpointReader(corpus / prefix)
        listed = {info.name: [info.type_name, list(info.shape)] for info in reader.tensors()}
        assert listed == {name: facts[:2] for name, facts in tensors.items()}, prefix
        digests = {name: facts[2] for name, facts in tensors.items()}
        if None in digests.values():
            with pytest.raises(FileNotFoundError, match="shard is missing"):
                reader.get_tensor(next(iter(tensors)))
            continue
        assert {name: digest(array) for name, array in read_tensors(corpus / prefix)} == digests, prefix
        assert not any(error for _, error in reader.verify())


def test_the_five_methods_give_tensorflows_results_on_the_corpus(tf, corpus, expected):
    for prefix, tensors in expected["checkpoints"].items():
        ours, theirs = CheckpointReader(corpus / prefix), tf.train.load_checkpoint(str(corpus / prefix))
        assert ours.get_variable_to_shape_map() == theirs.get_variable_to_shape_map()
        dtypes = {
            name: np.dtype(dtype.as_numpy_dtype) for name, dtype in theirs.get_variable_to_dtype_map().items()
        }
        assert ours.get_variable_to_dtype_map() == dtypes
        order = sorted if ours.version == 1 else list  # TensorFlow lists V1 in hash order.
        assert order(ours.debug_string().splitlines(True)) == order(theirs.debug_string().splitlines(True))
        assert not ours.has_tensor("absent")
        for name in [name for name, facts in tensors.items() if facts[2]][:20]:
            assert ours.has_tensor(name)
            assert type(ours.get_tensor(name)) is type(theirs.get_tensor(name))
            assert_same(ours.get_tensor(name), theirs.get_tensor(name))


def every_shape(kinds):
    shapes = [(), (5,), (0, 3), (2, 3, 2)]
    return {f"{kind.name}/{shape}": (kind, sample(kind, shape)) for kind in kinds for shape in shapes}


def test_every_dtype_in_v2(tf, tmp_path):
    tensors = every_shape(VALUE_TYPES)
    reader = CheckpointReader(
        save(tf, tmp_path / "all", [(name, constant(tf, *each)) for name, each in tensors.items()])
    )
    for info in reader.tensors():
        assert info.type_name == tensors[info.name][0].name
        assert_same(reader.get_tensor(info.name), tensors.pop(info.name)[1])
    assert not tensors


def test_every_dtype_in_v1(tf, tmp_path):
    tensors = every_shape(KINDS[name] for name in V1_TYPES.split())
    data = [constant(tf, *each) for each in tensors.values()]
    tf.raw_ops.Save(filename=str(tmp_path / "model.ckpt"), tensor_names=list(tensors), data=data)
    reader = CheckpointReader(tmp_path / "model.ckpt")
    assert reader.version == 1
    for name, (_, array) in tensors.items():
        assert_same(reader.get_tensor(name), array)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float16", "string"])
def test_partitioned_tensors_come_whole(tf, tmp_path, version, dtype):
    array = sample(KINDS[dtype], (8300, 3))
    parts = {"0,100:-": array[:100], "100,8200:0,1": array[100:, :1], "100,8200:1,2": array[100:, 1:]}
    specs, path = [f"8300 3 {spec}" for spec in parts], str(tmp_path / "model")
    if version == 1:
        tf.raw_ops.SaveSlices(
            filename=path, tensor_names=["w"] * 3, shapes_and_slices=specs, data=list(parts.values())
        )
        assert CheckpointReader(path).debug_string() == tf.train.load_checkpoint(path).debug_string()
    else:
        save(tf, path, [("w", part) for part in parts.values()], specs)
        assert CheckpointReader(path).debug_string() == f"w ({KINDS[dtype].enum_name}) [8300,3]\n".encode()
    reader = CheckpointReader(path)
    assert reader.get_variable_to_shape_map() == {"w": [8300, 3]}
    assert_same(reader.get_tensor("w"), array)
    assert_same(reader.get_rows("w", 90, 120), array[90:120])
    assert_same(reader.get_rows("w", 200, 210), array[200:210])


@pytest.mark.parametrize("version", [1, 2])
def test_sharded_saver_with_a_partitioned_variable(tf, tmp_path, version):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        for device, rows in enumerate([0, 4]):
            with tf.device(f"/cpu:{device}"):
                part = v1.Variable(np.arange(rows * 2, rows * 2 + 8.0).reshape(4, 2), name=f"w/part_{device}")
                part._set_save_slice_info(v1.Variable.SaveSliceInfo("w", [8, 2], [rows, 0], [4, 2]))
                v1.Variable(device, name=f"own{device}")
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            reported = v1.train.Saver(write_version=version, sharded=True).save(session, str(tmp_path / "m"))
    assert len(list(tmp_path.glob("*-of-00002"))) == 2
    for path in reported, tmp_path, tmp_path / "m", *tmp_path.iterdir():
        found = {name: array.tolist() for name, array in read_tensors(path)}
        assert found == {"w": np.arange(16.0).reshape(8, 2).tolist(), "own0": 0, "own1": 1}, path
    (second,) = tmp_path.glob("*00001-of-00002")
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        list(read_tensors(tmp_path))


def test_variables_sliced_by_a_shard_size_policy(tf, tmp_path):
    array = sample(KINDS["float32"], (40, 30))
    options = tf.train.CheckpointOptions(
        experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(1000)
    )
    reader = CheckpointReader(
        tf.train.Checkpoint(w=tf.Variable(array)).save(str(tmp_path / "c"), options=options)
    )
    (info,) = reader.tensors("w/*")
    assert info.slices > 3
    assert_same(reader.get_tensor(info.name), array)


def test_a_variant_is_listed_and_verified_but_has_no_array(tf, tmp_path, caplog):
    lists = tf.raw_ops.TensorListFromTensor(tensor=[[1.0], [2.0]], element_shape=[1])
    prefix = save(tf, tmp_path / "v", [("state", lists), ("states", tf.stack([lists, lists])), ("x", 3)])
    reader = CheckpointReader(prefix)
    assert b"state (DT_VARIANT) []\n" in reader.debug_string()
    with pytest.raises(sr.DecodeError, match=r"'state': a variant tensor .* has no array"):
        reader.get_tensor("state")
    assert [name for name, _ in read_tensors(prefix)] == ["x"]
    assert "left out 'state'" in caplog.text
    assert dict(reader.verify()) == {"state": None, "states": None, "x": None}
    data_file(prefix).write_bytes(flip(data_file(prefix).read_bytes(), 9))
    assert [name for name, error in reader.verify() if error] == ["state"]


@pytest.mark.parametrize("form", [{"big_endian": True}, {"snappy": True}])
def test_forms_that_tensorflow_reads_but_does_not_write_here(tf, tmp_path, form):
    names = ("float32", "float16", "bfloat16", "int64", "uint8", "complex64", "complex128", "string")
    tensors = {name: sample(KINDS[name], (3, 2)) for name in names}
    prefix = write_bundle(tmp_path / "m", tensors, **form)
    for name, array in tensors.items():
        assert_same(CheckpointReader(prefix).get_tensor(name), array)
        assert_same(tf.train.load_checkpoint(prefix).get_tensor(name), array)


def test_slice_keys_escape_names_as_tensorflow_does(tf, tmp_path):
    name = b"a\x00b\xff"
    prefix = save(tf, tmp_path / "m", [(name, [1]), (name, [2])], ["2 0,1", "2 1,1"])
    assert CheckpointReader(prefix).get_variable_to_shape_map() == {"a\0b\udcff": [2]}
    assert CheckpointReader(prefix).get_tensor(name).tolist() == [1, 2]
