"""A 1 GB checkpoint from a warm page cache, every CRC checked: read_tensors and tf.train.load_checkpoint."""

import asyncio
import math

import numpy as np

from bench._measure import best_pass, in_subprocess
from bench._report import Report, at_least, parse_arguments, results_path, under

TARGET = 2.5
MEMORY_LIMIT = 256 << 20
MEMORY_SLACK_MB = 100


def transformer(scale):
    """Tensors from 4 kB to 206 MB, shaped like those of a language model."""
    layer = [(1024, 3072), (3072,), (1024, 1024), (1024,), (1024, 4096), (4096,), (4096, 1024), (1024,)]
    return [(math.ceil(50257 * scale), 1024), *layer * math.ceil(16 * scale)]


def embeddings(scale):
    """Sixteen tables of 64 MiB."""
    return [(math.ceil(262_144 * scale), 64)] * 16


WORKLOADS = {"transformer": transformer, "embeddings": embeddings}


def write(prefix, shapes):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    tensors = [rng.random(shape, np.float32) for shape in shapes]
    names = [f"variable_{number:03d}" for number in range(len(shapes))]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors)


def ours(prefix, size):
    from streamrec.checkpoint import read_tensors

    async def stream():
        async with read_tensors(prefix, memory_limit=MEMORY_LIMIT) as tensors:
            return sum([array.nbytes async for _, array in tensors])

    return best_pass(lambda: asyncio.run(stream()), size)


def tensorflow(prefix, size):
    import tensorflow as tf

    def one_pass():
        reader = tf.train.load_checkpoint(prefix)
        return sum(reader.get_tensor(name).nbytes for name in sorted(reader.get_variable_to_shape_map()))

    return best_pass(one_pass, size)


def main():
    arguments = parse_arguments(__doc__, WORKLOADS)
    report = Report("checkpoint", arguments.scale)
    report.table(
        "Streaming a checkpoint, verified",
        *(
            "workload",
            "MB",
            "our MB/s",
            "TF MB/s",
            "ours/TF",
            "target",
            "",
            "TF peak MB",
            "our peak MB",
            "bound",
            "",
        ),
        first_width=12,
    )
    for name in arguments.names:
        shapes = WORKLOADS[name](arguments.scale)
        sizes = [4 * math.prod(shape) for shape in shapes]
        prefix = results_path("checkpoint", arguments.scale).with_name(f"checkpoint-{name}")
        if not prefix.with_suffix(".index").exists():  # TensorFlow writes the index last.
            in_subprocess(write, str(prefix), shapes)
        peer, us = (in_subprocess(read, str(prefix), sum(sizes)) for read in (tensorflow, ours))
        bound = round((MEMORY_LIMIT + max(sizes)) / 1e6) + MEMORY_SLACK_MB
        report.save(name, {"bytes": sum(sizes), "streamrec": us, "tensorflow": peer, "bound_mb": bound})
        report.row(
            name,
            *(amount / 1e6 for amount in (sum(sizes), us["rate"], peer["rate"])),
            *at_least(us["rate"] / peer["rate"], TARGET),
            peer["peak_mb"],
            *under(us["peak_mb"], bound),
        )


if __name__ == "__main__":
    main()
