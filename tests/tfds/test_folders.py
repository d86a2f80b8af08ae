import json
import shutil

import pytest

import streamrec as sr
from tests.tfds.folders import NUMBERS, answers, edit_json, ids

SECOND_SHARD = "numbers-train.tfrecord-00001-of-00004"


@pytest.mark.parametrize(("split", "expected"), answers()["splits"].items(), ids=answers()["splits"])
def test_a_split_picks_what_tfds_picked(split, expected):
    dataset = sr.tfds.load(NUMBERS, split)
    assert " ".join(map(str, ids(dataset))) == expected
    assert dataset.count() == len(expected.split())
    dealt = [n for shard in range(3) for n in ids(dataset, shuffle=True, seed=1, shard=(shard, 3))]
    assert sorted(dealt) == sorted(map(int, expected.split()))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("val", r"no split 'val'; the splits are train \(37 records\), test \(6 records\)"),
        ("train[:38]", "beyond the split's 37 records"),
        ("train[:101%]", "not between"),
        ("train[:1%]", "it has no records"),
        ("train[9:3]", "after its end"),
        ("train[:0.5]", "only a percentage"),
        ("train[:-5shard]", "beyond the split's 4 shards"),
        ("all[:5]", "cannot be sliced"),
        *((text, "a split looks like") for text in ("", "train+", "train[5]", "train[:]", "train[1:9:2]")),
        *((text, "a split looks like") for text in ("train[1shard:50%]", "train[:1.2.3%]", "train[:5")),
    ],
)
def test_a_wrong_split_is_refused(split, message):
    with pytest.raises(ValueError, match=message):
        sr.tfds.load(NUMBERS, split)


def with_versions(root, *folders):
    for folder in folders:
        shutil.copytree(NUMBERS, root / folder)
    return root


def test_the_newest_version_is_taken_unless_one_is_named(tmp_path):
    root = with_versions(tmp_path, "1.9.0", "1.10.0", "0.3.0", "2.0.0.incompleteAB12CD")
    assert sr.tfds.info(root).path == str(root / "1.10.0")
    assert sr.tfds.info(root, version="1.9.0").path == sr.tfds.info(root / "1.9.0").path
    assert sr.tfds.info(root, version="0.*.*").path == str(root / "0.3.0")
    with pytest.raises(FileNotFoundError, match=r"the versions are 0\.3\.0, 1\.9\.0, 1\.10\.0"):
        sr.tfds.info(root, version="3.0.0")
    (root / "1.10.0" / "dataset_info.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"this version has no dataset_info\.json"):
        sr.tfds.info(root)


def test_the_default_config_is_taken_unless_one_is_named(tmp_path):
    root = with_versions(tmp_path, "3.0.0/1.0.0")  # A config may be named like a version.
    assert sr.tfds.info(root).path == str(root / "3.0.0/1.0.0")
    with_versions(root, "small/1.0.0")
    with pytest.raises(ValueError, match=r"no default config.*the configs are 3\.0\.0, small"):
        sr.tfds.info(root)
    (root / ".config").mkdir()
    (root / ".config/metadata.json").write_text(json.dumps({"default_config_name": "small"}))
    assert sr.tfds.info(root).path == str(root / "small/1.0.0")
    assert sr.tfds.info(root, config="3.0.0").path == sr.tfds.info(root / "3.0.0").path
    with pytest.raises(FileNotFoundError, match="no config 'large'"):
        sr.tfds.info(root, config="large")


def test_the_folder_may_have_any_name_and_be_relative(tmp_path, monkeypatch):
    with_versions(tmp_path, "my [copy] *@2")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    datasets = [sr.tfds.load(path, "test") for path in ("my [copy] *@2/", "~/my [copy] *@2")]
    monkeypatch.chdir("/")
    assert [ids(dataset) for dataset in datasets] == [list(range(100, 106))] * 2


def test_a_template_names_the_shards(numbers):
    (numbers / "test").mkdir()
    for number, shard in enumerate(sorted(numbers.glob("*-test.*"))):
        shard.rename(numbers / f"test/{number:05}_00002")
    split = {
        "name": "test",
        "shard_lengths": [3, 3],
        "filepath_template": "{SPLIT}/{SHARD_INDEX}_{NUM_SHARDS}",
    }
    edit_json(numbers / "dataset_info.json", lambda info: info.update(splits=[split]))
    assert ids(sr.tfds.load(numbers, "all")) == list(range(100, 106))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"filepathTemplate": "../{SHARD_INDEX}"}, "leads out of the folder"),
        ({"filepathTemplate": "/etc/{SHARD_INDEX}"}, "leads out of the folder"),
        ({"filepathTemplate": "{SPLIT}"}, "the same name"),
        ({"filepathTemplate": "{OTHER}"}, "it lacks 'OTHER'"),
        ({"shardLengths": ["-1"]}, "negative"),
        ({"shardLengths": [], "numShards": "4"}, "has no shardLengths"),
    ],
)
def test_broken_metadata_is_named(numbers, change, message):
    edit_json(numbers / "dataset_info.json", lambda info: info["splits"][0].update(change))
    with pytest.raises(sr.CorruptError, match=rf"dataset_info\.json: .*{message}"):
        sr.tfds.load(numbers, "train")


def test_another_file_format_is_refused_unless_there_is_an_alternative(numbers):
    edit_json(numbers / "dataset_info.json", lambda info: info.update(fileFormat="riegeli"))
    with pytest.raises(sr.Error, match="in riegeli format"):
        sr.tfds.load(numbers, "test")
    edit_json(numbers / "dataset_info.json", lambda info: info.update(alternativeFileFormats=["tfrecord"]))
    assert len(ids(sr.tfds.load(numbers, "test"))) == 6


def test_a_missing_or_empty_shard_is_an_error_for_the_splits_that_need_it(numbers):
    (numbers / SECOND_SHARD).write_bytes(b"")
    with pytest.raises(sr.TruncatedError, match=f"{SECOND_SHARD}: .* 9 records, but it has 0 bytes"):
        sr.tfds.load(numbers, "train")
    (numbers / SECOND_SHARD).unlink()
    with pytest.raises(FileNotFoundError, match=f"it is missing.*{SECOND_SHARD}"):
        sr.tfds.load(numbers, "train[:11]")
    assert ids(sr.tfds.load(numbers, "train[:10]")) == list(range(10))


@pytest.mark.parametrize("split", ["train", "train[12:]", "train[:18]", "train[17:18]"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"ordered": False}], ids=str)
def test_a_shard_that_ends_between_records_is_an_error(numbers, split, options):
    with sr.read_records(numbers / SECOND_SHARD) as records:
        end = list(records)[7].offset
    (numbers / SECOND_SHARD).write_bytes((numbers / SECOND_SHARD).read_bytes()[:end])
    with pytest.raises(sr.DataLossError, match=SECOND_SHARD):
        ids(sr.tfds.load(numbers, split), **options)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}], ids=str)
def test_a_shard_with_more_records_than_its_metadata_says_is_an_error(numbers, options):
    (numbers / SECOND_SHARD).write_bytes((numbers / SECOND_SHARD).read_bytes() * 2)
    with pytest.raises(sr.DataLossError, match=SECOND_SHARD):
        ids(sr.tfds.load(numbers, "train"), **options)


def test_a_bucket_is_read_with_its_own_options(bucket, monkeypatch):
    for path in NUMBERS.iterdir():
        bucket.objects[f"out/numbers/plain/1.0.0/{path.name}"] = path.read_bytes()
    for name in bucket.env:
        monkeypatch.delenv(name) if "KEY" in name else None
    options = {"endpoint": bucket.endpoint, "anonymous": True}
    dataset = sr.tfds.load(f"{bucket.url}/numbers", "train[8:21]", storage_options=options)
    assert ids(dataset) == list(range(8, 21))
    assert sr.tfds.info(f"{bucket.url}/numbers", storage_options=options).labels == {"label": ["even", "odd"]}
    assert not [key for _, key in bucket.requests if "00003-of" in key or "-test" in key]


def test_a_web_server_is_read_by_the_url_of_a_version(web):
    web.files.update({f"/1.0.0/{path.name}": path.read_bytes() for path in NUMBERS.iterdir()})
    assert ids(sr.tfds.load(f"{web.url}/1.0.0", "train[-3:]")) == [34, 35, 36]
