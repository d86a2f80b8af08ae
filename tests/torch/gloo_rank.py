"""One of two ranks: `python -m tests.torch.gloo_rank RANK FOLDER`. Prints what it read, as JSON."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import streamrec as sr
from streamrec.torch import Dataset


def listed_late(name, rank, folder):
    """A dataset of one source, which is a folder that has one more file on the second rank."""
    with contextlib.chdir(folder / f"seen-by-{rank}"):
        return Dataset(name, {"id": sr.Fixed("int64")})


def in_turn(rank, action):
    """Act on one rank after the other. Gives the text of the error, if there is one."""
    text = None
    for turn in range(2):
        try:
            if turn == rank:
                action()
        except sr.Error as error:
            text = str(error)
        dist.barrier()
    return text


def main(rank, folder):
    def dataset(name, **options):
        return Dataset(folder / name, {"id": sr.Fixed("int64")}, batch_size=4, **options)

    # Made before the group exists, and alive together: nothing may depend on order or on a shared name.
    cases = {
        "uneven": (dataset("uneven", shuffle=True), "fork"),
        "single": (dataset("single"), "spawn"),
        "wrapping": (dataset("uneven", steps_per_epoch=9), "fork"),
        "stopping": (dataset("single", steps_per_epoch=3), "fork"),
        "damaged": (dataset("damaged", steps_per_epoch=4, on_error="skip"), "fork"),
    }
    made_early = {start: listed_late("early", rank, folder) for start in ("fork", "spawn")}
    dist.init_process_group("gloo", init_method=(folder / "group").as_uri(), rank=rank, world_size=2)
    report = {}
    for name, (data, start) in cases.items():
        steps = []
        for batch in DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context=start):
            steps.append(batch["id"].tolist())
            if name not in ("uneven", "single"):
                dist.all_reduce(torch.ones(1))  # Hangs unless the ranks take the same steps.
        report[name] = {"steps": steps, **dataclasses.asdict(data.counts)}
        dist.barrier()
    for start, data in made_early.items():
        loader = DataLoader(data, batch_size=None, num_workers=1, multiprocessing_context=start)
        report[start] = in_turn(rank, lambda loader=loader: list(loader))
    report["in the group"] = in_turn(rank, lambda: listed_late("late", rank, folder))
    dist.destroy_process_group()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
