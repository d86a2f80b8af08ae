import json
import pickle
import shutil
import sys

import numpy as np
import pytest

import streamrec as sr
from tests.tfds.folders import (
    EVERY_CONNECTOR,
    FIXTURES,
    LEGACY,
    NUMBERS,
    answers,
    digests,
    edit_json,
    values_of,
)


@pytest.fixture
def every(tmp_path):
    return shutil.copytree(EVERY_CONNECTOR, tmp_path / "1.0.0")


def first_batch(folder, features):
    with sr.read_batches(sr.tfds.load(folder, "train", features)) as batches:
        return next(batches)


@pytest.mark.parametrize("batch_size", [1, 1024])
def test_every_connector_gives_what_tfds_gave(batch_size):
    dataset = pickle.loads(pickle.dumps(sr.tfds.load(EVERY_CONNECTOR, "train")))
    assert digests(values_of(dataset, batch_size=batch_size)) == answers()["every_connector"]


def test_the_legacy_form_gives_what_tfds_gave():
    assert digests(values_of(sr.tfds.load(LEGACY, "train"))) == answers()["legacy"]


@pytest.mark.parametrize("form", ["hybrid", "hybrid with text", "embedded", "saved on Windows"])
def test_the_other_forms_give_the_same_specs(every, form):
    own_file, hybrid = every / "features.json", json.loads((FIXTURES / "hybrid-features.json").read_text())
    if form == "embedded":
        edit_json(
            every / "dataset_info.json", lambda info: info.update(features=json.loads(own_file.read_text()))
        )
        own_file.unlink()
    elif form == "saved on Windows":
        for path in *every.glob("*.json"), *every.glob("*.txt"):
            path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    else:
        content = hybrid["content"] if form == "hybrid" else json.dumps(hybrid["content"])
        own_file.write_text(json.dumps(hybrid | {"content": content}))
    info, original = sr.tfds.info(every), sr.tfds.info(EVERY_CONNECTOR)
    assert (info.features, info.labels) == (original.features, original.labels)


def test_info_needs_no_shard(every):
    for shard in every.glob("*.tfrecord-*"):
        shard.unlink()
    info, animals = sr.tfds.info(every), ["cat", "dog", "émeu"]
    assert (info.name, info.config, info.version, info.splits) == (
        "every_connector",
        None,
        "1.0.0",
        {"train": 5},
    )
    assert info.labels == {"mask": ["sky", "sea"]} | dict.fromkeys(
        ["label", "objects/label", "with/slash/label"], animals
    )
    assert info.features["steps/action"] == sr.VarLen("float32", (10, 7))
    assert info.features["steps/observation/camera"] == sr.VarLen(sr.Image((8, 8, 3)))


def test_features_keeps_names_and_prefixes():
    batch = first_batch(EVERY_CONNECTOR, ["text", "objects", "translation/", "raw"])
    assert list(batch) == [
        "text", "objects/box", "objects/label", "objects/name", "translation/de", "translation/en", "raw",
    ]  # fmt: skip


def test_a_mapping_replaces_specs_and_keeps_the_others():
    batch = first_batch(NUMBERS, {"label": sr.Fixed("bool")})
    assert {name: column.dtype for name, column in batch.items()} == {"id": np.int64, "label": np.bool_}


def test_an_image_spec_describes_each_image_of_a_sequence():
    small = sr.Image(resize=(3, 2))
    replaced = {"jpeg": small, "steps/observation/any_size": small, "clips": small, "png": sr.Fixed("bytes")}
    batch = first_batch(EVERY_CONNECTOR, ["label", replaced, "jpeg"])
    assert list(batch) == ["label", *replaced]
    assert batch["jpeg"].shape == (5, 3, 2, 3)
    assert batch["steps/observation/any_size"].values.shape == (6, 3, 2, 3)
    assert batch["clips"].values.values.shape[1:] == (3, 2, 3)
    assert batch["png"][0].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (["lable"], ValueError, "no feature 'lable'; the nearest are 'label'"),
        (["lab"], ValueError, "no feature 'lab'"),
        ({"lable": sr.Fixed("int64")}, ValueError, "no feature 'lable'"),
        ("label", TypeError, "a list of names"),
        ({"label": "int64"}, TypeError, "needs a spec"),
        ([3], TypeError, "not a name"),
    ],
)
def test_a_wrong_choice_of_features_is_refused(features, error, message):
    with pytest.raises(error, match=message):
        sr.tfds.load(NUMBERS, "train", features)


@pytest.mark.parametrize("content", [{"jsonFeature": {"json": "{}"}}, {"text": {}}])
def test_a_custom_connector_gives_its_stored_features_and_is_not_imported(every, monkeypatch, content):
    (every / "own_connectors.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(every)
    custom = {"pythonClassName": "own_connectors.Special", **content}
    names = dict.fromkeys(["raw_any", "matrix"], custom)
    edit_json(every / "features.json", lambda tree: tree["featuresDict"]["features"].update(names))
    edit_json(every / "dataset_info.json", lambda info: info.update(moduleName="own_connectors"))
    batch = first_batch(every, ["raw_any", "matrix", "raw"])
    assert list(batch) == ["raw_any/shape", "raw_any/value", "matrix", "raw"]
    assert batch["raw_any/shape"][1].tolist() == [2, 2, 2]
    assert (
        batch["matrix"].tolist() == first_batch(EVERY_CONNECTOR, ["matrix"])["matrix"].reshape(5, 6).tolist()
    )
    assert sr.tfds.info(every).features["raw_any/value"] == sr.VarLen("bytes")
    assert "own_connectors" not in sys.modules


def test_a_folder_from_before_features_json_gives_its_stored_features(numbers):
    (numbers / "features.json").unlink()
    assert sr.tfds.info(numbers).features == {"id": sr.VarLen("int64"), "label": sr.VarLen("int64")}


@pytest.mark.parametrize(
    "text",
    [
        "", "[]", "{}", '{"featuresDict": {"features": {"a": {"tensor": {}}}}}', "[" * 100_000,
        '{"featuresDict": {"features": {"a": {"tensor": {"dtype": "banana"}}}}}',
        '{"featuresDict": {"features": {"a": {"image": {"shape": {"dimensions": ["2"]}}}}}}',
    ],
    ids=lambda text: text[-30:],
)  # fmt: skip
def test_a_broken_features_file_is_named(numbers, text):
    (numbers / "features.json").write_text(text)
    with pytest.raises(sr.CorruptError, match=r"features\.json: this is not TFDS metadata"):
        sr.tfds.info(numbers)
