"""Train a tiny language model on two mixed and packed corpora. Needs the `torch` extra.

Two ranks begin the epoch and save a checkpoint. Three ranks finish it, and every token is trained on once.
"""

import itertools
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import streamrec as sr
from streamrec.torch import Dataset

LENGTH, WIDTH = 48, 32
# A token is a byte. Each also has a serial number, only so that this example can check what was read.
FEATURES = {"tokens": sr.VarLen("int64"), "serials": sr.VarLen("int64")}


def write_corpora(folder: Path) -> int:
    """Write prose as plain shards and sums as gzip shards, and return the number of tokens."""
    rng, serials = random.Random(0), itertools.count()
    animals, verbs = ["cat", "heron", "otter", "badger"], ["sees", "follows", "ignores"]
    prose = [f"The {rng.choice(animals)} {rng.choice(verbs)} the {rng.choice(animals)}." for _ in range(900)]
    sums = [f"{a} + {b} = {a + b}" for a in range(20) for b in range(20)]
    for name, texts in ("prose@3", prose), ("sums@2.gz", sums):
        tokens = [list(text.encode()) for text in texts]
        columns = {"tokens": tokens, "serials": [[next(serials) for _ in row] for row in tokens]}
        sr.write_examples(columns, folder / name)
    return next(serials)


class Model(nn.Module):
    """One layer of attention, which looks back within a document and never into its neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.attention, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The loss of predicting each next token."""
        tokens, segments = batch["tokens"], batch["segment_ids"]
        x = self.tokens(tokens) + self.positions(batch["positions"])
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        x = x + functional.scaled_dot_product_attention(*self.attention(x).chunk(3, -1), visible)
        has_next = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
        losses = functional.cross_entropy(self.output(x[:, :-1]).mT, tokens[:, 1:], reduction="none")
        return losses[has_next].sum() / has_next.sum().clamp(min=1)


def train(rank: int, ranks: int, workers: int, steps: int | None, folder: Path) -> None:
    """One rank of a job. It goes on from the checkpoint if there is one, and saves another after `steps`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    corpora = [sr.dataset(folder / pattern, FEATURES) for pattern in ("prose-*", "sums-*")]
    data = sr.mix(corpora, weights=[0.7, 0.3]).pack(["tokens", "serials"], LENGTH)
    dataset = Dataset(data, batch_size=4, shuffle=True, seed=0)
    loader = dataset.track(DataLoader(dataset, batch_size=None, num_workers=workers))

    if (path := folder / "checkpoint.pt").exists():
        checkpoint = torch.load(path)
        model.module.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        dataset.load_state_dict(checkpoint["data"])  # The states of all the ranks that saved it.

    serials, losses = [], []
    with model.join():  # At the end of the epoch, some ranks have a batch more than others.
        for batch in itertools.islice(loader, steps):
            loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            serials.append(batch["serials"][batch["segment_ids"] > 0])
    torch.save(torch.cat(serials), folder / f"serials-{rank}-of-{ranks}.pt")

    states = [None] * ranks
    dist.all_gather_object(states, dataset.state_dict())
    if rank == 0:
        torch.save(
            {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "data": states}, path
        )
        print(
            f"{ranks} ranks: loss {losses[0]:.2f} at first, and {sum(losses[-5:]) / 5:.2f} at last",
            flush=True,
        )


def run_rank(rank: int, ranks: int, workers: int, steps: int | None, folder: Path) -> None:
    """The group outlives the model, since gloo can deadlock when freeing a model also frees its group."""
    dist.init_process_group("gloo", (folder / f"group-{ranks}").as_uri(), rank=rank, world_size=ranks)
    train(rank, ranks, workers, steps, folder)
    dist.destroy_process_group()


def main(folder: Path) -> None:
    total = write_corpora(folder)
    # These ranks are processes of one machine. On a cluster, torchrun starts them.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    multiprocessing.set_forkserver_preload(["streamrec.torch", "torch._dynamo"])  # Import them only once.
    for ranks, workers, steps in (2, 2, 25), (3, 1, None):
        arguments = ranks, workers, steps, folder
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="forkserver")

    seen = torch.cat([torch.load(path) for path in folder.glob("serials-*.pt")])
    times = torch.bincount(seen, minlength=total)
    once, never, more = (times == 1).sum(), (times == 0).sum(), (times > 1).sum()
    print(f"{total} tokens: {once} once, {never} never, {more} repeatedly")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
