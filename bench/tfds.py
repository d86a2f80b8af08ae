"""TFDS folders against tensorflow-datasets: a robot's loader, small features, and the time to start."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from bench._measure import CACHE, ROOT, best_pass, in_subprocess, peak_mb
from bench._report import Report, at_least, parse_arguments, under
from tests.tfds import oracle

EPISODES, EPISODE_STEPS, BUFFERED_STEPS, ROBOT_BATCH = 400, 50, 10_000, 64
SMALL_RECORDS, SMALL_BATCH = 100_000, 1024
SOAK_SECONDS, SOAK_PAUSE = 600, 0.5

_OUR_START = """
import streamrec as sr
with sr.read_batches(sr.tfds.load({folder!r}, "train"), batch_size={size}) as batches:
    assert len(next(batches)["id"]) == {size}
"""
_THEIR_START = """
import sys
sys.modules["jax"] = None
from tests.tfds.oracle import offline_tfds
tfds = offline_tfds()
batches = tfds.as_numpy(tfds.builder_from_directory({folder!r}).as_dataset("train").batch({size}))
assert len(next(iter(batches))["id"]) == {size}
"""


def _lean_tfds():
    sys.modules["jax"] = None  # TensorFlow imports it where it is installed, which takes time and memory.
    return oracle.offline_tfds()


def write_data(folder, scale):
    import tensorflow as tf

    tfds, rng, folder = oracle.offline_tfds(), np.random.default_rng(0), Path(folder)
    # Shapes of several sizes, and a little noise, compress about as a camera's frames do.
    layers = [rng.normal(0, spread, (32, size, size, 3)) for size, spread in ((6, 50), (40, 12), (256, 2))]
    pictures = 128 + sum(tf.image.resize(layer, (256, 256), "bicubic") for layer in layers)
    frames = [tf.io.encode_jpeg(picture).numpy() for picture in tf.saturate_cast(pictures, tf.uint8)]
    episodes = max(int(EPISODES * scale), 16)
    oracle.write_robots(tfds, folder, episodes, lambda _: EPISODE_STEPS, lambda a, b: frames[(a + b) % 32], 8)

    f = tfds.features
    features = {"id": np.int64, "text": f.Text(), "label": f.ClassLabel(num_classes=10)}
    features |= {"vector": f.Tensor(shape=(8,), dtype=np.float32), "is_new": np.bool_, "score": np.float32}
    examples = (
        {"id": n, "text": f"item {n}", "label": n % 10, "vector": v, "is_new": n % 3 == 0, "score": v[0]}
        for n, v in enumerate(rng.random((max(int(SMALL_RECORDS * scale), SMALL_BATCH), 8), np.float32))
    )
    oracle.write(tfds, folder / "small" / "1.0.0", features, {"train": examples}, {"train": 4}, name="small")
    (folder / "written").touch()


def _our_robot_batches(folder, buffered):
    import streamrec as sr
    from examples.robot_loader import mixture

    files = Path(folder, "bridge_dataset", "1.0.0")
    steps = sr.tfds.info(files).splits["train"] * EPISODE_STEPS
    step_bytes = sum(path.stat().st_size for path in files.glob("*.tfrecord-*")) // steps
    options = {"shuffle": True, "seed": 0, "repeat": True, "shuffle_bytes": buffered * step_bytes}
    return sr.read_batches(mixture(Path(folder)), batch_size=ROBOT_BATCH, **options)


def _their_robot_batches(folder, buffered, style):
    """The example's pipeline as Octo and OpenVLA build it: whole episodes, and a shuffle of JPEGs."""
    from examples.robot_loader import COLUMNS, WINDOWS

    tfds = _lean_tfds()
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    # Reading is a small part of the work, and TFDS's default buffers for it take much memory.
    config = tfds.ReadConfig(
        try_autocache=False,
        skip_prefetch=True,
        interleave_cycle_length=2,
        interleave_block_length=1,
        num_parallel_calls_for_interleave_files=None,
        num_parallel_calls_for_decode=1,
        override_buffer_size=1 << 20,
    )

    def episodes_of(name):
        def in_common_form(episode):
            camera, instruction, actions = COLUMNS[name]
            columns = tfds.core.utils.flatten_nest_dict(episode)
            action = tf.concat([columns[part] for part in actions], 1)
            return {
                "steps/image": columns[camera],
                "steps/instruction": columns[instruction],
                "steps/action": action,
            }

        builder = tfds.builder_from_directory(f"{folder}/{name}/1.0.0")
        episodes = builder.as_dataset(
            "train",
            shuffle_files=True,
            decoders={"steps": tfds.decode.SkipDecoding()},
            read_config=config,
        )
        return episodes.map(in_common_form).filter(lambda e: tf.reduce_any(e["steps/instruction"] != ""))

    def steps_of(name):
        episodes = episodes_of(name)
        actions = np.concatenate(list(episodes.map(lambda e: e["steps/action"]).as_numpy_iterator()))

        def with_windows(episode):
            episode["steps/action"] = (episode["steps/action"] - actions.mean(0)) / actions.std(0)
            count = tf.shape(episode["steps/action"])[0]
            for column, offsets in WINDOWS.items():
                wanted = tf.range(count)[:, None] + list(offsets)
                clamped = tf.clip_by_value(wanted, 0, count - 1)
                episode |= {column: tf.gather(episode[column], clamped), f"{column}_mask": wanted == clamped}
            return episode

        return episodes.repeat().map(with_windows).unbatch()

    def decode(step):
        return step | {
            "steps/image": tf.stack([tf.io.decode_jpeg(f, 3) for f in tf.unstack(step["steps/image"])])
        }

    def resize(steps):
        images = steps["steps/image"]
        resized = tf.image.resize(tf.reshape(images, [-1, 256, 256, 3]), (224, 224))
        return steps | {
            "steps/image": tf.reshape(tf.cast(resized, tf.uint8), [*images.shape[:-3], 224, 224, 3])
        }

    steps = tf.data.Dataset.sample_from_datasets(list(map(steps_of, COLUMNS)), [0.7, 0.3]).shuffle(buffered)
    if style == "each step":
        steps = steps.map(lambda step: resize(decode(step)), auto, deterministic=False).batch(
            ROBOT_BATCH, True
        )
    else:
        steps = steps.map(decode, auto, deterministic=False).batch(ROBOT_BATCH, True).map(resize, auto)
    return steps.prefetch(2).as_numpy_iterator()


def robot(folder, buffered, style):
    """Once the buffer is full, one pass over as many steps as it holds, so that it is refilled."""
    count = max(buffered // ROBOT_BATCH, 1)
    with (
        contextlib.nullcontext(_their_robot_batches(folder, buffered, style))
        if style
        else _our_robot_batches(folder, buffered)
    ) as batches:
        assert next(batches)["steps/image"].shape == (ROBOT_BATCH, 2, 224, 224, 3)
        assert next(batches)["steps/action"].shape == (ROBOT_BATCH, 16, 7)
        started = time.perf_counter()
        steps = sum(len(batch["steps/image"]) for batch in itertools.islice(batches, count))
        seconds = time.perf_counter() - started
    return {"rate": steps / seconds, "peak_mb": peak_mb(), "style": style}


def soak(folder, buffered, seconds):
    """The highest resident memory in each quarter of the time. The consumer pauses after each batch."""
    import psutil

    quarters, steps, started = [0.0] * 4, 0, time.monotonic()
    with _our_robot_batches(folder, buffered) as batches:
        for batch in batches:
            if (quarter := int(4 * (time.monotonic() - started) / seconds)) > 3:
                break
            quarters[quarter] = max(quarters[quarter], psutil.Process().memory_info().rss / 1e6)
            steps += batch.num_rows
            time.sleep(SOAK_PAUSE)
    return {"quarters_mb": quarters, "steps": steps}


def our_small(folder):
    import streamrec as sr

    def one_pass():
        with sr.read_batches(sr.tfds.load(folder, "train"), batch_size=SMALL_BATCH) as batches:
            return sum(len(dict(batch)["id"]) for batch in batches)

    return best_pass(one_pass, sr.tfds.info(folder).splits["train"])


def their_small(folder):
    tfds = _lean_tfds()
    builder = tfds.builder_from_directory(folder)
    config = tfds.ReadConfig(
        try_autocache=False, skip_prefetch=True
    )  # Its cache would not read the files again.
    batches = tfds.as_numpy(builder.as_dataset("train", read_config=config).batch(SMALL_BATCH).prefetch(4))
    return best_pass(
        lambda: sum(len(batch["id"]) for batch in batches), builder.info.splits["train"].num_examples
    )


def _start_seconds(program, folder):
    """Until a new interpreter says that it has its first batch. The best of three."""
    command = [sys.executable, "-c", program.format(folder=folder, size=SMALL_BATCH) + "print(flush=True)"]
    times = []
    for _ in range(3):
        started = time.perf_counter()
        with subprocess.Popen(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout.readline() == b"\n"
            times.append(time.perf_counter() - started)
    return min(times)


def main():
    arguments = parse_arguments(__doc__, ["robot", "small", "start", "soak"])
    report = Report("tfds", arguments.scale)
    folder = CACHE / f"scale-{arguments.scale:g}" / "tfds"
    if not (folder / "written").exists():
        shutil.rmtree(folder, ignore_errors=True)
        in_subprocess(write_data, str(folder), arguments.scale)
    small, buffered = str(folder / "small" / "1.0.0"), max(int(BUFFERED_STEPS * arguments.scale), ROBOT_BATCH)
    report.table("TFDS folders", "", "streamrec", "TFDS", "ratio", "target", "", first_width=40)

    def compare(name, ours, theirs, verdict, target):
        report.save(name, {"streamrec": ours, "TFDS": theirs})
        report.row(name, ours, theirs, *verdict(ours / theirs, target, "x"))

    if "robot" in arguments.names:
        runs = []
        for style in None, "each step", "batched":
            runs.append(in_subprocess(robot, str(folder), buffered, style))
            report.save(f"robot, {style or 'streamrec'}", runs[-1])
        ours, *theirs = runs
        compare("robot, steps a second", ours["rate"], max(run["rate"] for run in theirs), at_least, 1.5)
        compare("robot, peak MB", ours["peak_mb"], min(run["peak_mb"] for run in theirs), under, 0.5)
    if "small" in arguments.names:
        rates = [in_subprocess(measure, small)["rate"] for measure in (our_small, their_small)]
        compare("small features, records a second", *rates, at_least, 5)
    if "start" in arguments.names:
        times = [1000 * _start_seconds(program, small) for program in (_OUR_START, _THEIR_START)]
        compare("import to first batch, ms", *times, under, 0.2)
    if "soak" in arguments.names:
        result = in_subprocess(soak, str(folder), buffered, SOAK_SECONDS * arguments.scale)
        report.save("soak", result)
        _, second, _, last = result["quarters_mb"]
        report.table(
            f"The robot's loader, {result['steps']:,} steps", "", "second", "last", "ratio", "target", ""
        )
        report.row("MB in a quarter", second, last, *under(last / second, 1.1, "x"))


if __name__ == "__main__":
    main()
