"""Train a small PyTorch model on JPEG records. Needs the `torch` and `images` extras."""

import tempfile
from pathlib import Path

import torch
from jpeg_records import CLASSES, FEATURES, augment, scale, write_shards
from torch import nn
from torch.utils.data import DataLoader

from streamrec.torch import Dataset


def accuracy(model: nn.Module, source: str) -> float:
    held_out = Dataset(source, FEATURES, batch_size=256, transform=scale)
    with torch.no_grad():
        hits = [model(batch["image"][:, None]).argmax(1) == batch["label"] for batch in held_out]
    return torch.cat(hits).float().mean().item()


def main(folder: Path) -> None:
    train = write_shards(folder, "train", shards=4, records=400, seed=0)
    test = write_shards(folder, "test", shards=1, records=300, seed=1)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    dataset = Dataset(train, FEATURES, batch_size=64, shuffle=True, seed=0, transform=augment)
    # The dataset makes the batches, so the loader must not.
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)

    print(f"untrained: accuracy {accuracy(model, test):.3f}")
    for epoch in range(3):
        dataset.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"][:, None]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: {dataset.counts.rows} images, accuracy {accuracy(model, test):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
