"""What the manual's snippets take for granted.

Each function writes small files into the current folder, and gives the names that its snippets use without
defining them. `SETUPS` says which page or section it serves.
"""

import os
import re
import shutil
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import numpy as np

import streamrec as sr
from streamrec import _proto
from tests.support import messages
from tests.support.checkpoints import write_bundle
from tests.tfds.folders import NUMBERS, ROBOTS

FEATURES = {"id": sr.Fixed("int64"), "label": sr.Fixed("int64"), "tokens": sr.VarLen("int64")}


def write_records(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with sr.RecordWriter(path, "gzip" if path.endswith(".gz") else None) as writer:
        writer.write_many(records)


def write(*paths, rows=600, **columns):
    for number, path in enumerate(paths):
        ids = np.arange(rows) + number * rows
        tokens = [list(range(1, 2 + each % 40)) for each in ids]
        write_records(path, sr.encode_examples({"id": ids, "label": ids % 10, "tokens": tokens} | columns))


def write_events(*runs):
    for run in runs:
        summary = {"value": [{"tag": "loss", "simple_value": 0.5}]}
        events = [_proto.Event(step=step, summary=summary).SerializeToString() for step in range(3)]
        write_records(f"logs/{run}/events.out.tfevents.1", events)


def shards():
    write("train-0.tfrecord.gz", "train-1.tfrecord.gz", "big.tfrecord", rows=1100)
    return {"source": "train-*", "features": FEATURES, "epoch": 0}


def incoming():
    write("incoming/day=2026-01-31/a.tfrecord", "incoming/day=2026-02-01/b.tfrecord", "logs/c.tfrecord")
    return {"features": FEATURES}


def corpora():
    write("web-0.tfrecord", "web-1.tfrecord", "code-0.tfrecord.gz")
    return {}


def decoding():
    write("train-0.tfrecord", rows=8, embedding=np.ones((8, 768), "float32"))
    write_events("train")
    return {}


def files():
    write("train.tfrecord")
    Path("damaged.tfrecord").write_bytes(Path("train.tfrecord").read_bytes()[:-3])
    return {"labels": np.arange(4), "embeddings": np.ones((4, 16), "float32")}


def checkpoints():
    Path("runs/bert").mkdir(parents=True)
    tensors = {"dense/kernel": np.ones((2, 3), "float32"), "embeddings": np.ones((2000, 4), "float32")}
    write_bundle(Path("runs/bert/model.ckpt"), tensors)
    return {"store": AsyncMock()}


def graphs():
    tensor = sr.array_to_tensor(np.arange(3))
    node = {"name": "weights", "op": "Const", "attr": {"value": {"tensor": tensor}}}
    model = _proto.SavedModel(saved_model_schema_version=1, meta_graphs=[{"graph_def": {"node": [node]}}])
    for folder in ("exported_model", "compat/ops_history_v2"):
        Path(folder).mkdir(parents=True)
    Path("exported_model/saved_model.pb").write_bytes(model.SerializeToString())
    for path in ("ops.pbtxt", "compat/ops_history_v2/Add.pbtxt"):
        Path(path).write_text('op { name: "Add" }')
    return {"message_or_bytes": tensor}


def protobuf():
    page = (Path(__file__).parents[2] / "docs/protobuf.md").read_text()
    bodies = re.findall(r"^message (\w+) \{(.*?)\}", page, re.MULTILINE | re.DOTALL)
    file = messages.file_of({name: re.findall(r"  (.*);", body) for name, body in bodies})
    messages.write_descriptor_set(Path("scene.binpb"), file)
    scene = messages.class_of(file)(id="a", tracks=[{"id": 1, "states": [{"x": 0.5}, {"x": 1.5}]}])
    write_records("scenes.tfrecord", [scene.SerializeToString()] * 3)
    return {}


def tables():
    write_events("train", "test")
    return {}


def images():
    from tests.support.images import jpeg, picture

    write("train-0.tfrecord", rows=4, image=[jpeg(picture(0))] * 4)
    return {}


def datasets():
    write("episodes", rows=3, **{"steps/action": [[0.5, 1.5]] * 3, "steps/image": [[b"a", b"b"]] * 3})
    features = {"steps/action": sr.VarLen("float32"), "steps/image": sr.VarLen("bytes")}
    return corpora() | {"episodes": sr.dataset("episodes", features)}


def tfds():
    shutil.copytree(ROBOTS, Path.home() / "tensorflow_datasets")
    shutil.copytree(NUMBERS.parent, Path.home() / "tensorflow_datasets/mnist")
    return {}


def tfrecord_package():
    write("train.tfrecord", rows=4, image=[b"image"] * 4)
    return {}


class ListSink(sr.Sink):
    def __init__(self, database):
        self.database, self.pending = database, []

    async def open(self, context):
        return self.database["cursor"]

    async def write(self, batch):
        self.pending += batch["id"].tolist()

    async def commit(self, cursor):
        self.database.update(cursor=cursor, ids=self.database["ids"] + self.pending)
        self.pending = []

    async def abort(self):
        self.pending = []


def sinks():
    return incoming() | {
        "client": AsyncMock(),
        "MySink": ListSink,
        "database": {"cursor": None, "ids": []},
        "ids_stored_in": lambda database: database["ids"],
    }


def old_shards():
    names = incoming()
    for index in range(2):
        sr.ingest_blocking("incoming/", sr.sinks.Parquet(f"out/{index}-of-2"), FEATURES, shard=(index, 2))
    return names | {"index": 0}


def language_model():
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return corpora() | {"model": torch.nn.Linear(1, 1), "train_step": Mock()}


def training():
    write("train-0.tfrecord", "train-1.tfrecord")
    return {"source": "train-*", "features": FEATURES, "epoch": 0}


def accelerate():
    from accelerate import Accelerator
    from torch.utils.data import DataLoader

    from streamrec.torch import Dataset

    dataset = Dataset(training()["source"], {"label": sr.Fixed("int64")}, batch_size=256)
    return {"accelerator": Accelerator(cpu=True), "DataLoader": DataLoader, "dataset": dataset}


def jax():
    return training() | {"weights": 0, "step": Mock()}


def grain():
    from streamrec.grain import IterDataset

    names = training()
    options = {"batch_size": 256, "shuffle": True, "seed": 0, "repeat": True}
    old = [iter(IterDataset(names["source"], FEATURES, shard=(index, 2), **options)) for index in range(2)]
    return names | {"augment": dict, "states_of_all_processes": [each.get_state() for each in old]}


SETUPS = {
    "checkpoints.md": checkpoints,
    "cursors.md": shards,
    "datasets.md": datasets,
    "dead-letters.md": incoming,
    "decoding.md": decoding,
    "delta.md": incoming,
    "files.md": files,
    "following.md": incoming,
    "following.md#changing-the-number-of-shards": old_shards,
    "graphs.md": graphs,
    "images.md": images,
    "migrating.md": shards,
    "migrating.md#from-tensorflow-datasets": tfds,
    "migrating.md#from-the-tfrecord-package": tfrecord_package,
    "protobuf.md": protobuf,
    "reading.md": shards,
    "sinks.md": sinks,
    "tables.md": tables,
    "tfds.md": tfds,
    "training.md": language_model,
    "training.md#pytorch": training,
    "training.md#hugging-face-accelerate": accelerate,
    "training.md#random-access": training,
    "training.md#jax": jax,
    "training.md#grain": grain,
}
