"""Turn a TensorFlow checkpoint into safetensors with PyTorch's names and layouts, without TensorFlow.

    python examples/convert_checkpoint.py CHECKPOINT OUT.safetensors

To export tensors as they are, `streamrec ckpt export` is enough. This is for when values must change too.
"""

import re
import sys

import numpy as np
from safetensors.numpy import save_file

from streamrec.checkpoint import read_tensors

TRAINING_STATE = re.compile(
    r"(?i)optimizer|/adam(_[1mv])?$|beta\d_power|global_step|save_counter|^_CHECKPOINTABLE"
)
LEAF_NAMES = {"kernel": "weight", "gamma": "weight", "beta": "bias", "embeddings": "weight"}


def convert(name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
    *scopes, leaf = name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE").split("/")
    if leaf == "kernel" and array.ndim >= 2:
        # TensorFlow keeps (..., inputs, outputs); PyTorch wants (outputs, inputs, ...).
        array = np.moveaxis(array, (-1, -2), (0, 1)).copy()
    return ".".join([*scopes, LEAF_NAMES.get(leaf, leaf)]), array


def main(checkpoint: str, out: str) -> None:
    weights = {}
    with read_tensors(checkpoint, exclude=TRAINING_STATE) as tensors:
        for name, array in tensors:
            new_name, values = convert(name, array)
            if new_name in weights:
                sys.exit(f"two tensors would be named {new_name!r}")
            weights[new_name] = values
    save_file(weights, out)
    print(f"wrote {len(weights)} tensors, {sum(each.size for each in weights.values())} parameters")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
