"""Write tests/fixtures/tfds with TFDS, and note what TFDS reads there: python -m tests.tfds.make_fixtures."""

import json
import shutil

import numpy as np

from tests.tfds import oracle
from tests.tfds.folders import EVERY_CONNECTOR, FIXTURES, LEGACY, NUMBERS, ROBOTS, digests

SPLITS = [
    "train", "test", "all", "test+train", "train + test", "train[:5]", "train[8:21]", "train[-3:]",
    "train[:-30]", "train[1_0:2_0]", "train[:50%]", "train[50%:]", "train[12.5%:-12.5%]", "train[10:60%]",
    "test[25%:75%]", "train[-100%:3%]", "train[2shard]", "train[-1shard]", "train[1shard:3shard]",
    "train[:-2shard]", "train[3shard:9shard]", "train[:4]+train[2:6]+test[-1:]", "train[3:3]+test",
]  # fmt: skip


def _legacy(name, **content):
    return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}


def _write_legacy(tfds):
    """TFDS no longer writes this form of features.json, so it is spelled out here, and TFDS reads it."""
    label = _legacy("class_label_feature.ClassLabel", num_classes=3)
    box = _legacy("bounding_boxes.BBoxFeature")
    frames = {"shape": [None, 2, 2, 1], "encoding_format": "png", "ffmpeg_extra_args": []}
    objects = _legacy("features_dict.FeaturesDict", label=label, box=box)
    tree = _legacy(
        "features_dict.FeaturesDict",
        image=_legacy("image_feature.Image", shape=[None, None, 3], dtype="uint8", encoding_format="png"),
        rows=_legacy("feature.Tensor", shape=[None, 2], dtype="int32"),
        packed=_legacy("tensor_feature.Tensor", shape=[3], dtype="float64", encoding="zlib"),
        text=_legacy("text_feature.Text"),
        pair=_legacy("translation_feature.Translation", languages=["de", "en"]),
        many=_legacy("translation_feature.TranslationVariableLanguages", languages=["en", "fr"]),
        audio=_legacy("audio_feature.Audio", file_format=None, shape=[None], dtype="int64", sample_rate=8000),
        video=_legacy("video_feature.Video", **frames),
        objects=_legacy("sequence_feature.Sequence", feature=objects, length=None),
        steps=_legacy(
            "dataset_feature.Dataset", feature=_legacy("features_dict.FeaturesDict", label=label), length=None
        ),
    )
    text, rng = json.dumps(tree, indent=1), np.random.default_rng(0)
    examples = [
        {
            "image": rng.integers(0, 256, (n, 2, 3), np.uint8),
            "rows": rng.integers(-9, 9, (n, 2), np.int32),
            "packed": rng.normal(size=3),
            "text": "é" * n,
            "pair": {"de": "Katze", "en": "cat"},
            "many": {"en": "cat", "fr": ["chat"] * n},
            "audio": np.arange(n),
            "video": rng.integers(0, 256, (n, 2, 2, 1), np.uint8),
            "objects": [{"label": n, "box": tfds.features.BBox(0.0, 0.25, 0.5, 1.0)}] * n,
            "steps": [{"label": n}] * n,
        }
        for n in (1, 2)
    ]
    features = tfds.features.FeatureConnector.from_json(tree)
    oracle.write(tfds, LEGACY, features, {"train": examples}, name="legacy")
    (LEGACY / "features.json").write_text(text + "\n")


def _frame(episode, step):
    """A flat picture whose red tells its episode, and whose green its step."""
    import tensorflow as tf

    pixels = np.full((16, 16 + 8 * (episode % 2), 3), (20 * episode, 20 * step, 128), np.uint8)
    return tf.io.encode_jpeg(pixels, optimize_size=True).numpy()


def main():
    tfds = oracle.offline_tfds()
    shutil.rmtree(FIXTURES, ignore_errors=True)
    oracle.write_every_connector(tfds, EVERY_CONNECTOR)
    hybrid = tfds.builder_from_directory(str(EVERY_CONNECTOR)).info.features.to_json()
    (FIXTURES / "hybrid-features.json").write_text(json.dumps(hybrid) + "\n")
    _write_legacy(tfds)
    numbers = {"train": range(37), "test": range(100, 106)}
    splits = {name: [{"id": n, "label": n % 2} for n in ids] for name, ids in numbers.items()}
    features = {"id": np.int64, "label": tfds.features.ClassLabel(names=["even", "odd"])}
    oracle.write(tfds, NUMBERS, features, splits, {"train": 4, "test": 2}, name="numbers")
    oracle.write_robots(tfds, ROBOTS, 10, lambda episode: 3 + episode % 4, _frame)
    answers = {
        "every_connector": digests(oracle.values_of(tfds, EVERY_CONNECTOR, "train")),
        "legacy": digests(oracle.values_of(tfds, LEGACY, "train")),
        "splits": {
            split: " ".join(str(int(row["id"])) for row in oracle.read(tfds, NUMBERS, split))
            for split in SPLITS
        },
    }
    (FIXTURES / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    main()
