import pickle
import shutil

import numpy as np
import pytest

import streamrec as sr
from streamrec.checkpoint import CheckpointReader, read_tensors
from tests.support.checkpoints import write_bundle, write_v1


def marked(value):
    return {"mark": np.array(value)}


def mark_of(path):
    return CheckpointReader(path).get_tensor("mark")


@pytest.mark.parametrize("stem", ["model.ckpt-7", "g[1] *é", "part-00000-of-00002", "a.index", "checkpoint"])
@pytest.mark.parametrize(
    "suffix", ["", ".index", ".meta", ".data", ".data-00000-of-00001", ".data-?????-of-?????"]
)
def test_each_file_of_a_checkpoint_gives_its_prefix(tmp_path, stem, suffix):
    write_bundle(tmp_path / stem, marked(7))
    write_bundle(tmp_path / "other", marked(0))
    (tmp_path / f"{stem}.meta").write_bytes(b"graph")
    assert mark_of(tmp_path / f"{stem}{suffix}") == 7


@pytest.mark.parametrize(
    "state",
    [
        b'model_checkpoint_path: "m-2"\nall_model_checkpoint_paths: "m-1"\nlast_preserved_timestamp: 1.5',
        b'\xef\xbb\xbf# edited\r\nmodel_checkpoint_path: "m-2"\r\n',
        b'model_checkpoint_path: "/where/it/was/trained/m-2"',
        b'model_checkpoint_path: "C:\\\\runs\\\\m-2"',
        b'model_checkpoint_path: "gs://bucket/run/m-2"',
        b'model_checkpoint_path: "./run/m-2"',
    ],
)
def test_the_state_file_and_its_directory_are_followed(tmp_path, state):
    for step in 1, 2, 3:
        write_bundle(tmp_path / f"m-{step}", marked(step))
    for name in "checkpoint", "best_checkpoint":
        (tmp_path / name).write_bytes(state)
        assert mark_of(tmp_path / name) == 2
    assert mark_of(tmp_path) == 2


def test_a_state_file_may_point_elsewhere_but_never_falls_back(tmp_path):
    prefix = write_bundle(tmp_path / "far" / "m", marked(5))
    write_bundle(tmp_path / "old", marked(0))
    (tmp_path / "checkpoint").write_text(
        f'model_checkpoint_path: "{prefix}"\nall_model_checkpoint_paths: "old"'
    )
    assert mark_of(tmp_path) == 5
    shutil.rmtree(tmp_path / "far")
    with pytest.raises(FileNotFoundError, match=r"names the checkpoint .*far/m"):
        mark_of(tmp_path)


@pytest.mark.parametrize(("state", "reason"), [("", "no usable"), ('\nmodel_checkpoint_path: "m', "line 2")])
def test_a_broken_state_file(tmp_path, state, reason):
    (tmp_path / "checkpoint").write_text(state)
    with pytest.raises(sr.CorruptError, match=f"checkpoint: .*{reason}"):
        mark_of(tmp_path)


def test_v1_is_told_by_content_and_v2_wins(tmp_path):
    for name in "model.ckpt", "checkpoint", "odd.meta":
        assert CheckpointReader(write_v1(tmp_path / name, marked(1), snappy=True)).version == 1
        assert mark_of(tmp_path / name) == 1
    write_bundle(tmp_path / "model.ckpt", marked(2))
    assert mark_of(tmp_path / "model.ckpt") == 2


@pytest.mark.parametrize(
    "name", ["", "m", "m-00001-of-00002", "m-?????-of-00002", "m-?????-of-?????", "m-*", "m.meta"]
)
def test_v1_shards(tmp_path, name):
    for shard in range(2):
        write_v1(tmp_path / f"m-0000{shard}-of-00002", {f"t{shard}": np.array(shard)})
    (tmp_path / "m.meta").write_bytes(b"graph")
    assert dict(read_tensors(tmp_path / name)) == {"t0": 0, "t1": 1}


def test_saved_models_and_real_directories(corpus, expected):
    prefixes = [corpus / prefix for prefix in expected["checkpoints"]]
    for prefix in prefixes:
        paths = [prefix.parent]
        if prefix.parent.name == "variables":
            paths += [prefix.parents[1], *prefix.parents[1].glob("saved_model.pb*")]
        assert {CheckpointReader(path).path for path in paths} == {CheckpointReader(prefix).path}
    with pytest.raises(FileNotFoundError, match="SavedModel has no variables"):
        CheckpointReader(corpus / "graphs/tensorflow__serving/matrix_half_plus_two")


def test_what_is_not_one_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        mark_of(tmp_path)
    with pytest.raises(FileNotFoundError, match="no checkpoint has this prefix"):
        mark_of(tmp_path / "absent")
    for name in "a", "b":
        write_bundle(tmp_path / name, marked(0))
    for path in tmp_path, tmp_path / "*":
        with pytest.raises(ValueError, match="2 checkpoints; name one of a, b"):
            mark_of(path)
    (tmp_path / "a.index").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no index.*a\.index"):
        mark_of(tmp_path / "a.data-00000-of-00001")
    (tmp_path / "weights.h5").write_bytes(b"\x89HDF" * 50)
    with pytest.raises(sr.CorruptError, match=r"weights\.h5: not a checkpoint"):
        mark_of(tmp_path / "weights.h5")


def test_a_wrong_prefix_or_kind_of_file_is_explained(tmp_path):
    write_bundle(tmp_path / "m.ckpt-7", marked(0))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "m.ckpt-9"')
    for path in tmp_path / "m.ckpt", tmp_path:
        with pytest.raises(FileNotFoundError, match=r"its directory has m\.ckpt-7"):
            mark_of(path)
    (tmp_path / "m.ckpt-7.index").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sr.CorruptError, match="not a checkpoint but a Git LFS pointer"):
        mark_of(tmp_path / "m.ckpt-7")


def test_a_copied_directory_never_gives_the_values_of_its_original(tmp_path):
    prefix = write_bundle(tmp_path / "run" / "m", marked(1))
    (tmp_path / "run" / "checkpoint").write_text(f'model_checkpoint_path: "{prefix}"')
    (tmp_path / "link").symlink_to("run")
    assert mark_of(tmp_path / "run") == mark_of(tmp_path / "link") == 1
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    assert CheckpointReader(tmp_path / "backup").path == f"{tmp_path}/backup/m.index"
    write_bundle(tmp_path / "backup" / "m", marked(2))
    with pytest.raises(sr.Error, match=f"a different checkpoint .* such as {tmp_path}/backup/m"):
        mark_of(tmp_path / "backup")


def test_a_relative_path_outlives_a_change_of_directory(tmp_path, monkeypatch):
    write_bundle(tmp_path / "here" / "m", marked(4))
    monkeypatch.chdir(tmp_path / "here")
    reader = CheckpointReader("m")
    monkeypatch.chdir(tmp_path)
    assert reader.get_tensor("mark") == 4


@pytest.mark.parametrize("write", [write_v1, write_bundle])
def test_a_used_reader_pickles(tmp_path, write):
    reader = CheckpointReader(write(tmp_path / "m", marked(3)))
    assert reader.get_tensor("mark") == pickle.loads(pickle.dumps(reader)).get_tensor("mark") == 3
