"""JPEG records for the training examples: stripes in three directions, under noise. Needs pillow."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

import streamrec as sr

SIDE = 16
CLASSES = 3
FEATURES = {"image": sr.Fixed("bytes"), "label": sr.Fixed("int64")}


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
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG")
    return file.getvalue()


def decode(batch: sr.Batch) -> dict[str, np.ndarray]:
    """A transform: it runs on worker threads, and pillow decodes without the GIL."""
    images = np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in batch["image"]])
    return {"image": images.astype(np.float32) / 128 - 1, "label": batch["label"]}


def decode_and_augment(batch: sr.Batch) -> dict[str, np.ndarray]:
    """Random choices come from `batch.seed`, so a resumed or repeated run makes the same ones."""
    columns = decode(batch)
    signs = np.random.default_rng(batch.seed).choice(np.float32([-1, 1]), (batch.num_rows, 1, 1))
    return {**columns, "image": columns["image"] * signs}
