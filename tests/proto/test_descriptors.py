import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from streamrec import _proto

ROOT = Path(__file__).parents[2]


def own_files(path):
    files = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
    return [file for file in files if file.package == "streamrec"]


def test_shipped_descriptors_are_those_of_protos(tmp_path):
    pytest.importorskip("grpc_tools", reason="needs grpcio-tools")
    subprocess.run([sys.executable, ROOT / "protos/generate.py", tmp_path / "fresh"], check=True)
    shipped = own_files(ROOT / "streamrec/_proto/messages.binpb")
    assert len(shipped) == len(list((ROOT / "protos").rglob("*.proto")))
    assert own_files(tmp_path / "fresh") == shipped


def outline(descriptor):
    def target(field):
        named = field.message_type or field.enum_type
        return named and named.full_name.removeprefix("streamrec.").removeprefix("tensorflow.")

    fields = {
        field.name: (
            field.number,
            field.type,
            target(field),
            field.is_repeated,
            field.is_packed,
            field.has_presence,
            field.containing_oneof and field.containing_oneof.name,
        )
        for field in descriptor.fields
    }
    return fields, {enum.name: members(enum) for enum in descriptor.enum_types}


def members(enum):
    return {value.name: value.number for value in enum.values}


def test_every_message_and_enum_equals_tensorflows(tf):
    for module in ("core.util.saved_tensor_slice_pb2", "core.protobuf.tensor_bundle_pb2"):
        importlib.import_module(f"tensorflow.{module}")
    theirs = descriptor_pool.Default()
    assert {"Example", "Event", "SavedModel", "DataType", "OpDef.ArgDef"} < set(_proto.all_types())
    for name, ours in _proto.all_types().items():
        if isinstance(ours, type):
            assert outline(ours.DESCRIPTOR) == outline(theirs.FindMessageTypeByName(f"tensorflow.{name}")), (
                name
            )
        else:
            assert members(ours.DESCRIPTOR) == members(theirs.FindEnumTypeByName(f"tensorflow.{name}")), name


def test_loading_before_and_after_tensorflow():
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow, the oracle")
    program = """if True:
        import sys
        from streamrec import _proto
        assert "google.protobuf" not in sys.modules
        before = _proto.Example()
        import tensorflow as tf
        after = _proto._load()["Example"]()
        for example in before, after:
            example.features.feature["a"].int64_list.value.append(7)
            print(tf.train.Example.FromString(example.SerializeToString()).features.feature["a"].int64_list.value)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == ["[7]", "[7]"], done.stderr


def test_messages_pickle():
    for message in _proto.NodeDef(name="n", input=["a"]), _proto.OpDef.ArgDef(name="nested"):
        assert pickle.loads(pickle.dumps(message)) == message


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Nonsense"):
        _ = _proto.Nonsense
