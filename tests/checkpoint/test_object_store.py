"""Model files in a real S3 server."""

import numpy as np
import pytest
from safetensors.numpy import load

from streamrec import graph, ops
from streamrec.checkpoint import CheckpointReader, export_safetensors, read_tensors
from streamrec.commit._destination import open_destination
from streamrec.storage._blocking import read_bytes
from tests.support.checkpoints import write_bundle, write_v1
from tests.support.s3 import s3, s3_url  # noqa: F401
from tests.support.tensors import assert_same

TENSORS = {"big": np.arange(5 << 20, dtype="u4").reshape(-1, 4), "small": np.float32([1, 2])}


def test_checkpoints_graphs_and_histories_by_url(s3_url, tmp_path):  # noqa: F811
    write_bundle(tmp_path / "run" / "m-1", TENSORS)
    (tmp_path / "run" / "checkpoint").write_text('model_checkpoint_path: "/trained/elsewhere/m-1"')
    for name in "model/variables", "ops":
        (tmp_path / name).mkdir(parents=True)
    write_v1(tmp_path / "model/variables/variables-00000-of-00001", {"old": np.int32([3])})
    (tmp_path / "model/saved_model.pbtxt").write_text('meta_graphs { graph_def { node { name: "n" } } }')
    (tmp_path / "ops/A.pbtxt").write_text('op { name: "A" }')
    bucket = open_destination(s3_url)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        bucket.create(file.relative_to(tmp_path).as_posix(), file.read_bytes())

    for name in "run", "run/m-1", "run/m-1.data-00000-of-00001":
        assert CheckpointReader(f"{s3_url}/{name}").path == f"{s3_url}/run/m-1.index"
    streamed = dict(read_tensors(f"{s3_url}/run/"))
    export_safetensors(f"{s3_url}/run", f"{s3_url}/out/m.safetensors")
    exported = load(read_bytes(f"{s3_url}/out/m.safetensors"))
    for name, array in TENSORS.items():
        assert_same(streamed[name], array)
        assert_same(exported[name], array)
    assert bucket.names("out") == ["m.safetensors"]
    assert_same(CheckpointReader(f"{s3_url}/run").get_rows("big", 7, 9), TENSORS["big"][7:9])
    assert CheckpointReader(f"{s3_url}/model").get_tensor("old").tolist() == [3]
    assert graph.load(f"{s3_url}/model").node[0].name == "n"
    assert list(ops.read_history(f"{s3_url}/ops")) == ["A"]

    bucket.delete("run/m-1.data-00000-of-00001")
    with pytest.raises(FileNotFoundError, match="tensor 'big': the shard is missing"):
        list(read_tensors(f"{s3_url}/run"))
