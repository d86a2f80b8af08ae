import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.support.checkpoints import write_bundle
from tests.support.tensors import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "convert_checkpoint.py"


def test_weights_get_pytorchs_names_and_layouts(tmp_path):
    conv, dense = np.arange(120, dtype="f4").reshape(2, 3, 4, 5), np.arange(6, dtype="f4").reshape(2, 3)
    tensors = {
        "conv/kernel": conv,
        "conv/kernel/Adam_1": conv,
        "head/dense/kernel/.ATTRIBUTES/VARIABLE_VALUE": dense,
        "norm/beta": dense[0],
        "global_step": np.array(9),
        "vocabulary": np.array(b"words", object),
    }
    write_bundle(tmp_path / "model.ckpt-9", tensors)
    done = subprocess.run(
        [sys.executable, EXAMPLE, tmp_path, tmp_path / "out"], capture_output=True, text=True
    )
    assert done.stdout == "wrote 3 tensors, 129 parameters\n", done.stderr
    weights = load_file(tmp_path / "out")
    assert_same(weights["conv.weight"], conv.transpose(3, 2, 0, 1))
    assert_same(weights["head.dense.weight"], dense.T)
    assert_same(weights["norm.bias"], dense[0])
