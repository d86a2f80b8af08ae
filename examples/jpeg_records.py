"""JPEG records for the training examples: stripes in three directions, under noise."""

from pathlib import Path

import numpy as np
import simplejpeg  # It comes with the `images` extra.

import streamrec as sr

SIDE = 16
CLASSES = 3
FEATURES = {"image": sr.Image((SIDE, SIDE, 1)), "label": sr.Fixed("int64")}


def write_shards(folder: Path, name: str, shards: int, records: int, seed: int) -> str:
    """Write `shards` files of `records` each, and return their source."""
    random = np.random.default_rng(seed)
    for shard in range(shards):
        labels = random.integers(CLASSES, size=records)
        images = [_draw(label, random) for label in labels]
        with sr.RecordWriter(folder / f"{name}-{shard:05}-of-{shards:05}") as writer:
            writer.write_many(sr.encode_examples({"image": images, "label": labels}))
    return str(folder / f"{name}@{shards}")


def _draw(label: int, random: np.random.Generator) -> bytes:
    y, x = np.mgrid[:SIDE, :SIDE]
    stripes = np.sin((x, y, x + y)[label] * 1.2 + random.uniform(0, 2 * np.pi))
    pixels = 128 + 60 * stripes + random.normal(0, 40, stripes.shape)
    return simplejpeg.encode_jpeg(pixels.clip(0, 255).astype(np.uint8)[..., None], colorspace="GRAY")


def scale(batch: sr.Batch) -> dict[str, np.ndarray]:
    """A transform. It runs on worker threads, after `sr.Image` has decoded the batch's files to uint8."""
    return {"image": batch["image"][..., 0].astype(np.float32) / 128 - 1, "label": batch["label"]}


def augment(batch: sr.Batch) -> dict[str, np.ndarray]:
    """Random choices come from `batch.seed`, so a resumed or repeated run makes the same ones."""
    columns = scale(batch)
    signs = np.random.default_rng(batch.seed).choice(np.float32([-1, 1]), (batch.num_rows, 1, 1))
    return {**columns, "image": columns["image"] * signs}
