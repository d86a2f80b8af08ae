import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import streamrec as sr
from tests.support.commands import run, strict_json
from tests.tfds.folders import EVERY_CONNECTOR, NUMBERS, ROBOTS, edit_json, ids

BRIDGE = ROBOTS / "bridge_dataset"  # It has one split.
SECOND_SHARD = "numbers-train.tfrecord-00001-of-00004"


def lines_of(*arguments):
    return [strict_json(line) for line in run(*arguments).stdout.splitlines()]


def stored(dest, name):
    return np.concatenate([load_file(part)[name] for part in sr.sinks.committed_parts(dest)])


def test_count_takes_a_split_and_the_readers_flags():
    assert run("count", NUMBERS.parent, "--split", "train[:50%]+test").stdout == "24\n"
    assert run("count", NUMBERS, "--split", "all", "--skip", 3).stdout == "40\n"
    assert run("count", BRIDGE).stdout == "10\n"
    assert run("count", NUMBERS, "--include", "*-test.*").stdout == "6\n"


def test_count_reads_only_if_the_sizes_contradict_the_metadata(numbers):
    size = (numbers / SECOND_SHARD).stat().st_size
    whole = (numbers / SECOND_SHARD).read_bytes()
    (numbers / SECOND_SHARD).write_bytes(bytes(size))
    assert run("count", numbers, "--split", "train").stdout == "37\n"
    (numbers / SECOND_SHARD).write_bytes(whole[: size * 7 // 9])
    assert "the file has 7 records" in run("count", numbers, "--split", "train", status=1).stderr
    (numbers / SECOND_SHARD).unlink()
    assert SECOND_SHARD in run("count", numbers, "--split", "train", status=1).stderr
    assert run("count", numbers, "--split", "train[:4]").stdout == "4\n"


def test_verify_checks_every_split_against_the_metadata(numbers):
    assert "ok: 43 good records" in run("verify", numbers).stdout
    whole = (numbers / SECOND_SHARD).read_bytes()
    (numbers / SECOND_SHARD).write_bytes(whole[: len(whole) * 7 // 9])
    report = strict_json(run("verify", numbers, "--json", status=1).stdout)
    assert (report["records"], [d["path"] for d in report["damage"]]) == (41, [str(numbers / SECOND_SHARD)])
    assert "ok: 6 good records" in run("verify", numbers, "--split", "test").stdout


def test_schema_prints_code_and_a_file_that_give_the_same_specs(tmp_path):
    info, text, scope = sr.tfds.info(EVERY_CONNECTOR), run("schema", EVERY_CONNECTOR).stdout, {"sr": sr}
    assert text.startswith("every_connector/1.0.0: a TFDS folder")
    assert "cat, dog, émeu" in text
    exec(text[text.index("features = {") :], scope)
    assert scope["features"] == info.features
    (tmp_path / "schema.json").write_text(run("schema", EVERY_CONNECTOR, "--json").stdout)
    assert sr.load_schema(tmp_path / "schema.json") == info.features
    assert "train[:10] has 10 records" in run("schema", NUMBERS, "--split", "train[:10]").stdout


def test_head_shows_shapes_and_label_names(tmp_path):
    assert "1 (odd)" in run("head", NUMBERS, "--split", "test[1:]", "-n", 1).stdout
    _, record = lines_of("head", EVERY_CONNECTOR, "-n", 2, "--json")
    assert np.shape(record["features"]["steps/action"]) == (1, 10, 7)
    assert "2 (émeu)" in run("head", EVERY_CONNECTOR).stdout
    assert lines_of("head", NUMBERS, "-n", 1, "--raw", "--json")[0]["type"] == "bytes"
    run("head", BRIDGE, "-n", 2, "--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == 3 + 4


def test_cat_uses_the_metadata_with_a_split_and_resumes(tmp_path):
    arguments = "cat", NUMBERS, "--split", "train[8:13]", "--resume", tmp_path / "place", "--limit", 3
    assert [[line["features"]["id"] for line in lines_of(*arguments)] for _ in range(2)] == [
        [8, 9, 10],
        [11, 12],
    ]
    assert lines_of("cat", BRIDGE, "--limit", 1)[0]["type"] == "example"


def test_ingest_stores_a_split_once(tmp_path):
    for new in 6, 0:
        result = run("ingest", NUMBERS, "--split", "train[-3:]+test[:3]", "--to", tmp_path, "--json")
        assert strict_json(result.stdout)["records"] == new
    assert stored(tmp_path, "id").tolist() == [34, 35, 36, 100, 101, 102]
    assert "cursor" in run("ingest", NUMBERS, "--split", "test", "--to", tmp_path, status=1).stderr


@pytest.mark.parametrize("part_format", ["safetensors", "parquet"])
def test_ingest_takes_every_connector(tmp_path, part_format):
    for _ in range(2):
        run("ingest", EVERY_CONNECTOR, "--to", tmp_path, "--format", part_format)
    assert sr.sinks.stored_cursor(tmp_path).records == 5
    if part_format == "safetensors":
        with sr.read_batches(sr.tfds.load(EVERY_CONNECTOR, "train", ["png"])) as batches:
            np.testing.assert_array_equal(stored(tmp_path, "png"), next(batches)["png"], strict=True)


def test_ingest_copies_payloads_or_follows_a_schema(tmp_path):
    run("ingest", NUMBERS, "--split", "test[2:]", "--to", tmp_path / "copy", "--format", "tfrecord")
    assert ids(sr.dataset(tmp_path / "copy", {"id": sr.Fixed("int64")})) == [102, 103, 104, 105]
    document = json.loads(run("schema", NUMBERS, "--json").stdout)
    del document["features"]["id"]
    (tmp_path / "schema.json").write_text(json.dumps(document))
    run("ingest", NUMBERS, "--split", "test", "--to", tmp_path / "out", "--schema", tmp_path / "schema.json")
    assert list(load_file(sr.sinks.committed_parts(tmp_path / "out")[0])) == ["label"]


def test_a_job_that_read_the_folder_as_files_goes_on_so(tmp_path):
    sr.ingest_blocking(BRIDGE, sr.sinks.Safetensors(tmp_path / "old"), limit=4)
    result = run("ingest", BRIDGE, "--to", tmp_path / "new", "--start-from", tmp_path / "old", "--json")
    assert strict_json(result.stdout)["records"] == 6
    assert strict_json(run("ingest", BRIDGE, "--to", tmp_path / "old", "--json").stdout)["records"] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["count", NUMBERS], "pass --split: train (37 records), test (6 records), or all"),
        (["ingest", NUMBERS, "--to", "out"], "pass --split"),
        (["head", NUMBERS, "--split", "val"], "there is no split 'val'"),
        (["schema", NUMBERS, "--split", "train[:99]"], "beyond the split's 37 records"),
        (["verify", NUMBERS, NUMBERS, "--split", "test"], "needs one source"),
        (["cat", NUMBERS, "--split", "test", "--follow"], "cannot go with --follow"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run(*arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("splits", [{"train": {"num_examples": 1}}, ["train"], [{"name": "train"}]])
def test_another_programs_dataset_info_is_left_alone(tmp_path, splits):
    shutil.copy(NUMBERS / SECOND_SHARD, tmp_path / "data.tfrecord")
    (tmp_path / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    assert run("count", tmp_path).stdout == "9\n"
    assert "TFDS" not in run("schema", tmp_path).stdout


def test_text_from_the_metadata_cannot_steer_a_terminal(numbers):
    edit_json(numbers / "dataset_info.json", lambda info: info.update(configName="\x1b[2J"))
    (numbers / "label.labels.txt").write_text("\x1b[2J\nodd\n")
    for command in "schema", "head":
        text = run(command, numbers).stdout
        assert "[2J" in text and "\x1b" not in text


def test_a_bucket_takes_storage_options(bucket):
    bucket.objects.update({f"out/1.0.0/{path.name}": path.read_bytes() for path in NUMBERS.iterdir()})
    flags = f"{bucket.url}/1.0.0", "--storage-option", f"endpoint={bucket.endpoint}"
    assert run("count", *flags, "--split", "test").stdout == "6\n"
    assert "ok: 43 good records" in run("verify", *flags).stdout
    assert len(lines_of("head", *flags, "--json")) == 10
