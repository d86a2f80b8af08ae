"""Variables' names and optimizer state, in checkpoints that TensorFlow and Keras wrote."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import streamrec as sr
from streamrec.checkpoint import CheckpointReader, export_safetensors
from tests.support.checkpoints import write_bundle
from tests.support.commands import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "convert_checkpoint.py"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def trained_model(optimizer):
    import keras

    layers = [keras.layers.Dense(3, name="optimizer"), keras.layers.BatchNormalization(name="norm")]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2, name="head")], name="net")
    model.compile(optimizer, "mse", run_eagerly=True)
    model.train_on_batch(np.arange(16.0).reshape(4, 4), np.ones((4, 2)))
    return model


def exported(prefix, folder):
    export_safetensors(prefix, folder / "out.safetensors", variable_names=True, optimizer_state=False)
    return {name: array.tolist() for name, array in load_file(folder / "out.safetensors").items()}


@pytest.mark.parametrize("kind", ["adam", "sgd", "loss scale"])
def test_a_compiled_keras_model_gives_exactly_its_weights(tf, tmp_path, kind):
    optimizers = tf.keras.optimizers
    model = trained_model(optimizers.LossScaleOptimizer(optimizers.Adam()) if kind == "loss scale" else kind)
    weights = {each.path: each.numpy().tolist() for each in model.weights}
    for root in tf.train.Checkpoint(model), tf.train.Checkpoint(net=model, solver=model.optimizer):
        assert exported(root.write(str(tmp_path / "c")), tmp_path) == weights


def test_the_commands_and_the_example(tf, tmp_path):
    model, out = trained_model("adam"), tmp_path / "out.safetensors"
    prefix = tf.train.Checkpoint(model=model).save(str(tmp_path / "c"))
    listed = json.loads(run("ckpt", "ls", prefix, "--json").stdout)["tensors"]
    state = {each["variable"] for each in listed if each["optimizer_state"]}
    assert state == {each.path for each in model.optimizer.variables}
    table = run("ckpt", "ls", prefix).stdout
    assert "  net/head/kernel\n" in table and "/iteration (optimizer state)\n" in table

    run(
        "ckpt",
        "export",
        prefix,
        "--to",
        out,
        "--variable-names",
        "--no-optimizer-state",
        "--rename",
        "^net/=",
    )
    assert load_file(out).keys() == {"save_counter", *(each.path[4:] for each in model.weights)}

    subprocess.run([sys.executable, EXAMPLE, prefix, out], check=True)
    converted = load_file(out)
    assert len(converted) == len(model.weights)
    assert converted["net.head.weight"].tolist() == model.layers[-1].kernel.numpy().T.tolist()


def test_slots_and_variables_that_share_a_name(tf, tmp_path):
    module = tf.Module()
    module.a, module.b, module.c = tf.Variable(1.0), tf.Variable(2.0), tf.Variable(3.0, name="gain")
    optimizer = tf.compat.v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.constant(0.0), each) for each in module.variables])
    prefix = tf.train.Checkpoint(module=module, solver=optimizer).write(str(tmp_path / "c"))
    assert len(CheckpointReader(prefix).tensors()) == 12
    assert exported(prefix, tmp_path) == {"module/a": 1.0, "module/b": 2.0, "gain": 3.0}


def test_without_an_object_graph_state_goes_by_name(tmp_path):
    names = ["w", "people/Adam", "optimizer/kernel", "w/Adam", "w/Adam_1", "w/adam_m", "beta1_power"]
    prefix = write_bundle(tmp_path / "c", {name: np.array(1.0) for name in names})
    assert exported(prefix, tmp_path).keys() == set(names[:3])


@pytest.mark.parametrize("graph", [b"\xff", b"", b"\n\4\n\2\x08\x09"], ids=["junk", "empty", "dangling"])
def test_a_bad_object_graph_is_listed_but_never_guessed_at(tmp_path, caplog, graph):
    prefix = write_bundle(tmp_path / "c", {GRAPH: np.array(graph, object), "w": np.array(1.0)})
    assert [each.variable_name for each in CheckpointReader(prefix).tensors()] == [GRAPH, "w"]
    assert "names are not known" in caplog.text
    with pytest.raises(sr.CorruptError, match="object graph"):
        exported(prefix, tmp_path)


def test_listing_needs_no_data_files(tmp_path):
    prefix = write_bundle(tmp_path / "c", {GRAPH: np.array(b"\n\0", object), "w": np.array(1.0)})
    shutil.copy(f"{prefix}.index", tmp_path / "alone.index")
    assert "2 tensors" in run("ckpt", "ls", tmp_path / "alone").stdout
