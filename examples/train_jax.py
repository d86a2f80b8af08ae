"""Train a small JAX model on JPEG records. Needs jax and the `images` extra."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from jpeg_records import CLASSES, FEATURES, SIDE, augment, scale, write_shards

import streamrec as sr


def logits(weights, images):
    return jax.nn.relu(images.reshape(len(images), -1) @ weights["hidden"]) @ weights["output"]


@jax.jit
def step(weights, images, labels):
    def loss(weights):
        return -jax.nn.log_softmax(logits(weights, images))[jnp.arange(len(labels)), labels].mean()

    return jax.tree.map(lambda weight, slope: weight - 0.2 * slope, weights, jax.grad(loss)(weights))


def accuracy(weights, source: str) -> float:
    with sr.read_batches(source, FEATURES, transform=scale) as batches:
        hits = [logits(weights, batch["image"]).argmax(1) == batch["label"] for batch in batches]
    return float(jnp.concatenate(hits).mean())


def main(folder: Path) -> None:
    train = write_shards(folder, "train", shards=4, records=400, seed=0)
    test = write_shards(folder, "test", shards=1, records=300, seed=1)
    first, second = jax.random.split(jax.random.key(0))
    weights = {
        "hidden": jax.random.normal(first, (SIDE * SIDE, 32)) / SIDE,
        "output": jax.random.normal(second, (32, CLASSES)) / 32,
    }

    print(f"untrained: accuracy {accuracy(weights, test):.3f}")
    for epoch in range(3):
        with sr.read_batches(
            train,
            FEATURES,
            batch_size=64,
            drop_remainder=True,  # One shape, so `step` compiles once.
            shard=(jax.process_index(), jax.process_count()),
            shuffle=True,
            seed=0,
            epoch=epoch,
            transform=augment,
        ) as batches:
            for batch in batches:
                weights = step(weights, batch["image"], batch["label"])
        print(f"epoch {epoch}: {batches.stats.records} images, accuracy {accuracy(weights, test):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
