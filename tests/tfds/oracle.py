"""TensorFlow Datasets as the oracle: it writes a data set that has every connector, and reads folders."""

import io
import os
import zlib

import numpy as np


def offline_tfds():
    """TFDS, which by default looks for data sets in Google Cloud Storage, with that turned off."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds


def write(tfds, folder, features, splits, shards=None, file_format="tfrecord", name="sample"):
    """Write a version's folder with TFDS's own serializer, file writers and metadata."""
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict(features) if isinstance(features, dict) else features
    file_format = tfds.core.FileFormat(file_format)
    adapter = tfds.core.file_adapters.ADAPTER_FOR_FORMAT[file_format]
    template = tfds.core.ShardedFileTemplate(
        folder, dataset_name=name, filetype_suffix=file_format.file_suffix
    )
    infos = []
    for split, examples in splits.items():
        records = [features.serialize_example(example) for example in examples]
        groups = np.array_split(np.arange(len(records)), (shards or {}).get(split, 1))
        own = template.replace(split=split)
        for path, group in zip(own.sharded_filepaths(len(groups)), groups, strict=True):
            adapter.write_examples(path, ((number, records[number]) for number in group))
        infos.append(tfds.core.SplitInfo(split, list(map(len, groups)), sum(map(len, records)), own))
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(folder.name), str(folder), "nowhere")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    info.set_file_format(file_format)
    info.set_splits(tfds.core.SplitDict(infos))
    info.write_to_directory(folder)
    return folder


def read(tfds, folder, split, **options):
    """The examples as TFDS decodes them, in file order."""
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tfds.builder_from_directory(str(folder)).as_dataset(split, read_config=config, **options)


def columns_of(tf, example, prefix=""):
    """One example of TFDS's as a mapping of paths to nested lists."""
    if isinstance(example, dict):
        found = [columns_of(tf, value, f"{prefix}{key}/") for key, value in example.items()]
        return {name: value for columns in found for name, value in columns.items()}
    if isinstance(example, tf.data.Dataset):
        steps = [columns_of(tf, step, prefix) for step in example]
        return {name: [step[name] for step in steps] for name, _ in _dtypes(tf, example.element_spec, prefix)}
    values = example.to_list() if isinstance(example, tf.RaggedTensor) else np.asarray(example).tolist()
    return {prefix[:-1]: values}


def _dtypes(tf, spec, prefix=""):
    if isinstance(spec, tf.data.DatasetSpec):
        return _dtypes(tf, spec.element_spec, prefix)
    if isinstance(spec, dict):
        return [pair for key, value in spec.items() for pair in _dtypes(tf, value, f"{prefix}{key}/")]
    return [(prefix[:-1], spec.dtype.name)]


def every_connector(tfds):
    """For each feature its connector, and a function from a random generator and a count to a value."""
    f = tfds.features

    def numbers(dtype, *shape):
        def make(rng, n):
            sizes = [n + 1 if size is None else size for size in shape]
            if np.dtype(dtype).kind in "iu":
                return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, sizes, dtype, endpoint=True)
            return np.asarray(rng.random(sizes) < 0.5 if dtype == np.bool_ else rng.normal(size=sizes), dtype)

        return make

    def tensor(dtype, *shape, **options):
        return f.Tensor(shape=shape, dtype=dtype, **options), numbers(dtype, *shape)

    def image(*shape, dtype=np.uint8, **options):
        return f.Image(shape=shape, dtype=dtype, **options), numbers(dtype, *shape)

    def sequence(inner, kind=f.Sequence, length=None):
        connector, make = inner
        return kind(connector, length), lambda rng, n: [make(rng, (n + i) % 3) for i in range(length or n)]

    def group(**members):
        connectors = f.FeaturesDict({name: connector for name, (connector, _) in members.items()})
        return connectors, lambda rng, n: {name: make(rng, n) for name, (_, make) in members.items()}

    def steps(**members):
        return sequence(group(**members), f.Dataset)

    def optional(inner):
        return inner[0], lambda rng, n: inner[1](rng, n) if n % 2 else None

    def grey_png(rng, n):
        import tensorflow as tf

        return io.BytesIO(tf.io.encode_png(numbers(np.uint8, 5, 6, 1)(rng, n)).numpy())

    def packed_samples(rng, n):  # Audio encodes what it reads from a file, and stores an array as it is.
        return np.array(zlib.compress(numbers(np.int16, None)(rng, n).tobytes()), object)

    text = f.Text(), lambda rng, n: "żółw " * n
    label = f.ClassLabel(names=["cat", "dog", "émeu"]), lambda rng, n: n - 1
    box = f.BBoxFeature(), lambda rng, n: f.BBox(0.0, 0.25, 0.5, float(0.5 + rng.random() / 2))
    dtypes = [
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "float32",
        "float64",
    ]
    return {
        **{f"scalar_{name}": (f.Scalar(np.dtype(name)), numbers(np.dtype(name))) for name in dtypes},
        "matrix": tensor(np.float32, 2, 3),
        "rows": tensor(np.int32, None, 2),
        "columns": tensor(np.int32, 2, None),
        "vector": tensor(np.uint64, None),
        "wide_columns": tensor(np.uint64, 2, None),
        "word_columns": (f.Tensor(shape=(2, None), dtype=np.str_), lambda rng, n: [["a"] * n, ["bc"] * n]),
        "binary": (f.Tensor(shape=(), dtype=np.str_), lambda rng, n: b"\xff\x00" + rng.bytes(n) + b"!"),
        "words": (f.Tensor(shape=(2,), dtype=np.str_), lambda rng, n: ["a" * n, "b"]),
        "raw": tensor(np.float64, 2, 3, encoding="bytes"),
        "raw_scalar": tensor(np.int16, encoding="bytes"),
        "raw_bool": tensor(np.bool_, 4, encoding="bytes"),
        "raw_rows": tensor(np.uint16, None, 3, encoding="bytes"),
        "raw_any": tensor(np.int16, None, None, 2, encoding="bytes"),
        "zlib": tensor(np.uint64, 4, 2, encoding="zlib"),
        "zlib_rows": tensor(np.float32, 2, None, encoding="zlib"),
        "zlib_any": tensor(np.uint8, None, None, encoding="zlib"),
        "optional_int": optional(tensor(np.int32, optional=True)),
        "optional_floats": optional(tensor(np.float32, 2, optional=True)),
        "optional_wide": optional(tensor(np.uint64, optional=True)),
        "optional_double": optional(tensor(np.float64, optional=True)),
        "optional_half": optional(tensor(np.float16, optional=True)),
        "optional_bool": optional((f.Scalar(np.bool_, optional=True), numbers(np.bool_))),
        "optional_bytes": optional((f.Scalar(np.str_, optional=True), text[1])),
        "text": text,
        "label": label,
        "unnamed_label": (f.ClassLabel(num_classes=5), lambda rng, n: n),
        "box": box,
        "png": image(6, 5, 3),
        "jpeg": image(17, 24, 3, encoding_format="jpeg"),
        "grey_jpeg": image(9, 8, 1, encoding_format="jpeg"),
        "any_size": image(None, None, 3, encoding_format="jpeg"),
        "rgba": image(3, 4, 4),
        "deep": image(4, 3, 1, dtype=np.uint16),
        "depth": image(4, None, 1, dtype=np.float32),
        "other_format": (f.Image(shape=(5, 6, 3), encoding_format="jpeg"), grey_png),
        "mask": (f.LabeledImage(labels=["sky", "sea"], shape=(3, 3, 1)), numbers(np.uint8, 3, 3, 1)),
        "video": (f.Video(shape=(None, 4, 5, 3)), numbers(np.uint8, None, 4, 5, 3)),
        "audio": (f.Audio(sample_rate=8000), numbers(np.int64, None)),
        "packed_audio": (f.Audio(dtype=np.int16, encoding="zlib"), packed_samples),
        "stereo": (f.Audio(shape=(None, 2), dtype=np.int16), numbers(np.int16, None, 2)),
        "translation": (f.Translation(["en", "de"]), lambda rng, n: {"en": "cat" * n, "de": "Katze"}),
        "translations": (
            f.TranslationVariableLanguages(["en", "fr"]),
            lambda rng, n: {"en": "cat", "fr": ["chat"] * n},
        ),
        "tokens": sequence(tensor(np.int32)),
        "pair": sequence(tensor(np.float32, 3), length=2),
        "pair_of_vectors": (f.Sequence(tensor(np.int32, None)[0], 2), numbers(np.int32, 2, None)),
        "objects": sequence(group(box=box, label=label, name=text)),
        "with/slash": group(label=label),
        "sentences": sequence(sequence(text)),
        "tracks": sequence(sequence(tensor(np.float32, 2))),
        "books": sequence(sequence(sequence(tensor(np.uint8)))),
        "clips": sequence(sequence(image(2, 3, 3))),
        "raw_lists": sequence(sequence(tensor(np.int16, 2, encoding="zlib"))),
        "steps": steps(
            action=tensor(np.float32, 10, 7),
            is_last=tensor(np.bool_),
            instruction=text,
            observation=group(
                camera=image(8, 8, 3, encoding_format="jpeg"),
                any_size=image(None, None, 3),
                depth=image(3, 2, 1, dtype=np.float32),
                state=tensor(np.float64, 3, encoding="bytes"),
                cloud=tensor(np.float32, None, 3, encoding="zlib"),
                grid=tensor(np.uint8, None, None, encoding="zlib"),
            ),
            contacts=sequence(tensor(np.int32, 2)),
        ),
    }


def write_every_connector(tfds, folder, records=5, seed=0, file_format="tfrecord"):
    members, rng = every_connector(tfds), np.random.default_rng(seed)
    examples = [{name: make(rng, n % 4) for name, (_, make) in members.items()} for n in range(records)]
    features = {name: connector for name, (connector, _) in members.items()}
    return write(tfds, folder, features, {"train": examples}, {"train": 2}, file_format, "every_connector")


def values_of(tfds, folder, split, **options):
    """For each column its dtype, and its rows as nested lists."""
    import tensorflow as tf

    dataset = read(tfds, folder, split, **options)
    rows = [columns_of(tf, example) for example in dataset]
    dtypes = dict(_dtypes(tf, dataset.element_spec))
    return {name: (dtype, [row[name] for row in rows]) for name, dtype in dtypes.items()}


def write_robots(tfds, folder, episodes, steps, frame, shards=2):
    """Two RLDS data sets with the columns of Bridge and of RT-1. Every fifth episode has no instruction.

    `steps` gives an episode's length from its number, and `frame` a JPEG from those of an episode and a step.
    The first two values of an action are the numbers of its episode and its step.
    """
    f, rng = tfds.features, np.random.default_rng(0)
    camera = f.Image(shape=(None, None, 3), encoding_format="jpeg")

    def floats(size):
        return f.Tensor(shape=(size,), dtype=np.float32)

    def bridge(image, instruction, action):
        return {"observation": {"image_0": image}, "language_instruction": instruction, "action": action}

    def rt1(image, instruction, action):
        return {
            "observation": {"image": image, "natural_language_instruction": instruction},
            "action": dict(
                zip(("world_vector", "rotation_delta", "gripper_closedness_action"), action, strict=True)
            ),
        }

    def episode(number, step_of, cut):
        instruction = f"{step_of.__name__} {number}" if number % 5 else ""
        actions = rng.normal(3, 2, (steps(number), 7)).astype(np.float32)
        actions[:, 0], actions[:, 1] = number, range(len(actions))
        images = (io.BytesIO(frame(number, step)) for step in range(len(actions)))
        return {"steps": [step_of(i, instruction, cut(a)) for i, a in zip(images, actions, strict=True)]}

    binary = f.Tensor(shape=(), dtype=np.str_)
    for name, step_of, connectors, cut in (
        ("bridge_dataset", bridge, (f.Text(), floats(7)), lambda action: action),
        ("fractal20220817_data", rt1, (binary, map(floats, (3, 3, 1))), lambda a: np.split(a, [3, 6])),
    ):
        features = {"steps": f.Dataset(step_of(camera, *connectors))}
        examples = (episode(number, step_of, cut) for number in range(episodes))
        write(tfds, folder / name / "1.0.0", features, {"train": examples}, {"train": shards}, name=name)
