"""Turn a TensorFlow checkpoint into safetensors with PyTorch's names and layouts, without TensorFlow.

    python examples/convert_checkpoint.py CHECKPOINT OUT.safetensors

To export tensors as they are, `streamrec ckpt export` is enough. This is for when values must change too.
"""

import sys

import numpy as np
from safetensors.numpy import save_file

from streamrec.checkpoint import CheckpointReader, read_tensors

COUNTERS = ("global_step", "save_counter")
LEAF_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "embeddings": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def convert(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    *scopes, leaf = name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE").split("/")
    if leaf == "kernel" and array.ndim >= 2:
        # TensorFlow keeps (..., inputs, outputs); PyTorch wants (outputs, inputs, ...).
        array = np.moveaxis(array, (-1, -2), (0, 1)).copy()
    return ".".join([*scopes, LEAF_NAMES.get(leaf, leaf)]), array


def main(checkpoint: str, out: str) -> None:
    # Keys can mislead: a compiled Keras 3 model has its weights under `optimizer/_trainable_variables`.
    names = {
        tensor.name: tensor.variable_name
        for tensor in CheckpointReader(checkpoint).tensors()
        if not (tensor.is_optimizer_state or tensor.variable_name in COUNTERS or tensor.dtype == object)
    }
    weights = {}
    with read_tensors(checkpoint, list(names)) as tensors:
        for key, array in tensors:
            new_name, values = convert(names[key], array)
            if new_name in weights:
                sys.exit(f"two tensors would be named {new_name!r}")
            weights[new_name] = values
    save_file(weights, out)
    print(f"wrote {len(weights)} tensors, {sum(each.size for each in weights.values())} parameters")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
