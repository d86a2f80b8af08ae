"""One of two processes of Accelerate: `python -m tests.torch.accelerate_rank RANK FOLDER`. Prints JSON."""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import ChainDataset, DataLoader

import streamrec as sr
from streamrec.torch import Dataset

ID = {"id": sr.Fixed("int64")}
RAGGED = {**ID, "tokens": sr.VarLen("int64"), "name": sr.Fixed("bytes")}


def without_thirds(batch):
    return batch.take(batch["id"] % 3 != 0)


def train(loader):
    steps = []
    for batch in loader:
        ids = batch["id"].tolist()
        if "tokens" in batch:
            assert batch["tokens"].values.tolist() == [number for number in ids for _ in range(number % 3)]
            assert batch["name"] == [b"n%d\0" % number for number in ids]
        dist.all_reduce(torch.ones(1))  # Hangs unless the processes take the same steps.
        steps.append(ids)
    return steps


def main(rank, folder):
    def prepared(data, *, dispatch, loader=None, **configuration):
        configuration = DataLoaderConfiguration(dispatch_batches=None if dispatch else False, **configuration)
        accelerator = Accelerator(cpu=True, dataloader_config=configuration)
        assert accelerator.num_processes == 2
        return accelerator.prepare(DataLoader(data, **{"batch_size": None} if loader is None else loader))

    def dataset(features=ID, **options):
        return Dataset(folder / "data", features, batch_size=4, **options)

    dist.init_process_group("gloo", init_method=(folder / "group").as_uri(), rank=rank, world_size=2)
    report = {}
    for mode, dispatch in ("dispatched", True), ("kept", False):
        forked = {"batch_size": None, "num_workers": 2}
        cases = {
            "plain": (dataset(), None),
            "default loader": (dataset(), {}),
            "shuffled workers": (dataset(shuffle=True), forked),
            "given rank": (dataset(rank=rank, world_size=2), None),
            "wrapped": (ChainDataset([dataset()]), {}),
            "odd": (dataset(limit=41), None),
        }
        if dispatch:
            cases["spawned"] = dataset(), {"num_workers": 1, "multiprocessing_context": "spawn"}
        else:
            cases["ragged"] = dataset(RAGGED), forked
            cases["filtered"] = dataset(transform=without_thirds), None
        for name, (data, loader) in cases.items():
            report[f"{mode} {name}"] = train(prepared(data, dispatch=dispatch, loader=loader))

        loader = prepared(dataset(limit=41, steps_per_epoch=9), dispatch=dispatch)
        report[f"{mode} steps"] = len(loader), train(loader)

        first, second = (
            prepared(dataset(shuffle=True), dispatch=dispatch, use_stateful_dataloader=True) for _ in range(2)
        )
        states = [first.state_dict() for _ in first]
        second.load_state_dict(states[2])
        report[f"{mode} resumed"] = train(second), train(prepared(dataset(shuffle=True), dispatch=dispatch))

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(dataset(limit=41), batch_size=None))
    report["gathered"] = [accelerator.gather_for_metrics(batch["id"]).tolist() for batch in loader]
    try:
        report["own state"] = loader.dataset.state_dict()
    except RuntimeError as error:
        report["own state"] = str(error)
    report["split"] = train(prepared(dataset(), dispatch=True, loader={}, split_batches=True))
    report["unprepared"] = [batch["id"].tolist() for batch in DataLoader(dataset(), batch_size=None)]

    # Only the first process reads, so only it meets these errors. The other must not wait for its batches.
    refused = {"ragged": dataset(RAGGED), "filtered": dataset(transform=without_thirds)}
    for name, data in refused.items():
        loader = prepared(data, dispatch=True)
        if rank == 0:
            with contextlib.ExitStack() as stack:
                for sending in "broadcast", "broadcast_object_list":
                    stack.enter_context(
                        mock.patch(f"accelerate.data_loader.{sending}", lambda sent, **_: sent)
                    )
                try:
                    report[f"refused {name}"] = next(iter(loader))["id"].tolist()
                except (TypeError, ValueError) as error:
                    report[f"refused {name}"] = str(error)
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
