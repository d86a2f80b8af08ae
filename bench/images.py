"""JPEGs like ImageNet's, decoded, randomly cropped and resized to 224, against tf.data at its best."""

from functools import partial

import numpy as np

import streamrec as sr
from bench._measure import CACHE, CORES, best_pass, in_subprocess, in_turns
from bench._report import Report, at_least, parse_arguments

IMAGES, SHARDS, BATCH_SIZE, SIDE = 1024, 8, 64, 224
SIZES = [(375, 500), (375, 500), (333, 500), (500, 375), (500, 333), (500, 500), (240, 320), (600, 800)]


def _scenery(random, side=2048):
    """Noise whose spectrum falls as that of photographs does, with less detail in colour than in light."""
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 4 / side

    def layer(slope):
        noise = np.fft.irfft2(np.fft.rfft2(random.normal(size=(side, side))) / frequencies**slope)
        return noise / noise.std()

    colours = np.stack([layer(1.4) for _ in range(3)], axis=-1)
    return (128 + 45 * layer(1.15)[..., None] + 20 * colours).clip(0, 255).astype(np.uint8)


def prepare(scale):
    import simplejpeg

    folder, each = CACHE / f"scale-{scale:g}" / "jpegs", max(1, int(IMAGES * scale) // SHARDS)
    paths = [folder / f"train-{shard:05}-of-{SHARDS:05}" for shard in range(SHARDS)]
    if not paths[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(0)
        scenery = _scenery(random)

        def photograph():
            (height, width), (top, left) = random.choice(SIZES), random.integers(1200, size=2)
            pixels = np.ascontiguousarray(scenery[top : top + height, left : left + width])
            return simplejpeg.encode_jpeg(pixels, 87, colorsubsampling=str(random.choice(["444", "420"])))

        for path in paths:
            columns = {
                "image": [photograph() for _ in range(each)],
                "label": random.integers(1000, size=each),
            }
            with sr.RecordWriter(path) as writer:
                writer.write_many(sr.encode_examples(columns))
    return {
        "paths": list(map(str, paths)),
        "rows": each * SHARDS,
        "bytes": sum(p.stat().st_size for p in paths),
    }


def our_pass(job):
    features = {"image": sr.Image(resize=(SIDE, SIDE), crop="random"), "label": sr.Fixed("int64")}
    with sr.read_batches(job["paths"], features, batch_size=BATCH_SIZE) as batches:
        return sum(len(batch["image"]) for batch in batches)


def their_dataset(tf, job, fused, calls):
    """With `fused`, only the crop is decoded, as in TensorFlow's own ImageNet models."""
    features = {"image": tf.io.FixedLenFeature((), tf.string), "label": tf.io.FixedLenFeature((), tf.int64)}

    def prepare_one(record):
        row = tf.io.parse_single_example(record, features)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(row["image"]),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        if fused:
            part = tf.io.decode_and_crop_jpeg(row["image"], tf.concat([start[:2], size[:2]], 0), 3)
        else:
            part = tf.slice(tf.io.decode_jpeg(row["image"], 3), start, size)
        # Batches of uint8 are quicker than those of float32.
        image = tf.cast(tf.image.resize(part, (SIDE, SIDE)), tf.uint8)
        return tf.image.random_flip_left_right(image), row["label"]

    records = tf.data.TFRecordDataset(job["paths"], num_parallel_reads=CORES)
    rows = records.map(prepare_one, num_parallel_calls=calls, deterministic=False)
    return rows.batch(BATCH_SIZE).prefetch(tf.data.AUTOTUNE)


def compare(job):
    import tensorflow as tf

    def their_pass(dataset):
        return sum(len(images) for images, _ in dataset.as_numpy_iterator())

    styles = [(False, tf.data.AUTOTUNE), (True, tf.data.AUTOTUNE), (True, 2 * CORES)]
    passes = {style: partial(their_pass, their_dataset(tf, job, *style)) for style in styles}
    rates = {style: best_pass(run, job["rows"], least_seconds=0)["rate"] for style, run in passes.items()}
    best = max(rates, key=rates.get)
    ours, theirs = in_turns([(partial(our_pass, job), job["rows"]), (passes[best], job["rows"])])
    return {"streamrec": ours, "tf.data": {**theirs, "style": best}, "styles": list(rates.items())}


def main():
    arguments = parse_arguments(__doc__, ["jpeg"])
    report = Report("images", arguments.scale)
    job = prepare(arguments.scale)
    print(f"{job['rows']:,} JPEGs of {job['bytes'] / job['rows'] / 1000:.0f} kB on average.")
    report.save("jpeg", results := in_subprocess(compare, job))
    ours, theirs = results["streamrec"]["rate"], results["tf.data"]["rate"]
    report.table("Images a second", "", "streamrec", "tf.data", "ratio", "target", "")
    report.row("random crop to 224", ours, theirs, *at_least(ours / theirs, 1.1))


if __name__ == "__main__":
    main()
