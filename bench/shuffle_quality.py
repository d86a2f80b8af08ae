"""How well `shuffle=True` mixes data that is sorted by class, and what a model makes of it. No timings."""

import contextlib
import os
import shutil
from urllib.parse import urlsplit

import numpy as np
from isal import igzip

import streamrec as sr
from bench._measure import CACHE, in_subprocess
from bench._report import Report, at_least, parse_arguments, under
from bench._slow_storage import served

CLASSES = 100
BATCH_SIZE = 256
RECORD_BYTES = {"400 B": 400, "100 kB": 100_000}
# Each layout's folder, and the least share of a uniform shuffle's classes that a batch should have.
LAYOUTS = {
    "one plain file": ("one", 0.85),
    "128 plain files": ("many", 0.85),
    "128 indexed files in a bucket": ("indexed", 0.85),
    "128 one-member gzip files": ("gzip", 0.6),
}
MOST_POINTS_LOST = 2.0

_TOTAL_BYTES = 1 << 30  # 16 times the default window.
_SHARDS = 128
_WIDTH, _NOISE = 32, 1.6
_BYTES_BESIDE_PADDING = 190
_FEATURES = {"label": sr.Fixed("int64"), "x": sr.Fixed("float32", (_WIDTH,))}
_TRAINING = {"400 B": (1, 1), "100 kB": (4, 3)}  # The epochs of a run, and the runs whose mean is taken.


def _points(labels, rng):
    """Each class is a cloud around its own centre, and the clouds overlap."""
    centres = np.random.default_rng(0).standard_normal((CLASSES, _WIDTH), np.float32)
    return centres[labels] + _NOISE * rng.standard_normal((len(labels), _WIDTH), np.float32)


def prepare(size, scale):
    """Write the same sorted records in each layout, unless they are there. It gives their folder."""
    folder = CACHE / f"scale-{scale:g}" / f"sorted-{size}"
    if folder.exists():
        return folder
    draft, rng = folder.with_suffix(".draft"), np.random.default_rng(1)
    shutil.rmtree(draft, ignore_errors=True)
    for name, _ in LAYOUTS.values():
        (draft / name).mkdir(parents=True)
    count, padding = int(_TOTAL_BYTES * scale) // size, size - _BYTES_BESIDE_PADDING
    with (draft / "one" / "all").open("wb") as whole:
        for number, labels in enumerate(np.array_split(np.arange(count) * CLASSES // count, _SHARDS)):
            noise, name = rng.bytes(len(labels) * padding), f"part-{number:03}"  # It does not compress.
            pads = [noise[start : start + padding] for start in range(0, len(noise), padding)]
            with sr.RecordWriter(draft / "many" / name, index=False) as writer:
                writer.write_many(
                    sr.encode_examples({"label": labels, "x": _points(labels, rng), "pad": pads})
                )
            frames = (draft / "many" / name).read_bytes()
            whole.write(frames)
            (draft / "gzip" / name).write_bytes(igzip.compress(frames, 1))
            os.link(draft / "many" / name, draft / "indexed" / name)
            sr.write_index(draft / "indexed" / name)
    return draft.rename(folder)


@contextlib.contextmanager
def _source(folder):
    """Arguments for `read_batches`. The indexed files are served as a bucket, on loopback."""
    if os.path.basename(folder) != "indexed":
        yield {"source": folder}
        return
    with served([entry.path for entry in os.scandir(folder)], 0) as urls:
        endpoint = f"http://{urlsplit(urls[0]).netloc}"
        options = {
            "endpoint": endpoint,
            "region": "us-east-1",
            "access_key_id": "a",
            "secret_access_key": "b",
        }
        yield {"source": f"s3://bucket{folder}/", "storage_options": options}


def _classes_a_batch(labels):
    batches = np.sort(labels[: len(labels) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE))
    return float(1 + (np.diff(batches) > 0).sum(axis=1).mean())


def distinct_classes(folder):
    """The mean over the full batches of an epoch, and the same for a uniform shuffle of its records."""
    with _source(folder) as source:
        stream = sr.read_batches(**source, decoder=_FEATURES, batch_size=BATCH_SIZE, shuffle=True)
        labels = np.concatenate([batch["label"] for batch in stream])
    if not np.array_equal(np.sort(labels), np.arange(len(labels)) * CLASSES // len(labels)):
        raise AssertionError("the epoch does not have the labels that were written")
    uniform = np.random.default_rng(0).permutation(labels)
    return {"ours": _classes_a_batch(labels), "uniform": _classes_a_batch(uniform)}


def accuracy(folder, columns, order, epochs, runs):
    """The mean percentage of held-out points that are right. `order` is "ours", "uniform" or "sorted"."""
    import torch
    from torch import nn

    steps = len(columns["label"]) // BATCH_SIZE

    def batches(seed, epoch):
        if order == "ours":
            options = {"shuffle": True, "seed": seed, "epoch": epoch, "drop_remainder": True}
            return sr.read_batches(folder, _FEATURES, batch_size=BATCH_SIZE, **options)
        rows = np.arange(len(columns["label"]))
        if order == "uniform":
            np.random.default_rng([seed, epoch]).shuffle(rows)
        chosen = rows[: steps * BATCH_SIZE].reshape(steps, BATCH_SIZE)
        return ({name: column[some] for name, column in columns.items()} for some in chosen)

    torch.set_num_threads(1)
    answers = np.arange(50_000) % CLASSES
    held_out, results = torch.from_numpy(_points(answers, np.random.default_rng(2))), []
    for seed in range(runs):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(_WIDTH, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, CLASSES))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * steps)
        for epoch in range(epochs):
            for batch in batches(seed, epoch):
                optimizer.zero_grad()
                nn.functional.cross_entropy(
                    model(torch.tensor(batch["x"])), torch.tensor(batch["label"])
                ).backward()
                optimizer.step()
                schedule.step()
        with torch.no_grad():
            results.append(100 * (model.eval()(held_out).argmax(1).numpy() == answers).mean())
    return float(np.mean(results))


def _report_classes(report, scale):
    title = f"Distinct classes in a batch of {BATCH_SIZE}, of {CLASSES}"
    report.table(title, "records, layout", "streamrec", "uniform", "share", "target", "", first_width=40)
    for label, size in RECORD_BYTES.items():
        for layout, (name, least) in LAYOUTS.items():
            result = in_subprocess(distinct_classes, str(prepare(size, scale) / name))
            report.save(f"classes: {label}, {layout}", result)
            ours, uniform = result["ours"], result["uniform"]
            report.row(
                f"{label}, {layout}", f"{ours:.1f}", f"{uniform:.1f}", *at_least(ours / uniform, least, "")
            )


def accuracies(folder, epochs, runs):
    many, gzip = os.path.join(folder, "many"), os.path.join(folder, "gzip")
    stored = list(sr.read_batches(many, _FEATURES))
    columns = {name: np.concatenate([batch[name] for batch in stored]) for name in _FEATURES}
    return {
        "uniform": accuracy(many, columns, "uniform", epochs, runs),
        "sorted": accuracy(many, columns, "sorted", epochs, 1),
        "128 plain files": accuracy(many, columns, "ours", epochs, runs),
        "128 one-member gzip files": accuracy(gzip, columns, "ours", epochs, runs),
    }


def _report_model(report, scale):
    header = ("records, layout", "unshuffled", "streamrec", "uniform", "points lost", "target", "")
    report.table("Accuracy of a classifier with batch normalisation, in percent", *header, first_width=40)
    for label, size in reversed(RECORD_BYTES.items()):
        result = in_subprocess(accuracies, str(prepare(size, scale)), *_TRAINING[label])
        report.save(f"model: {label}", result)
        for layout in filter(result.__contains__, LAYOUTS):
            cells = (f"{result[name]:.1f}" for name in ("sorted", layout, "uniform"))
            report.row(
                f"{label}, {layout}", *cells, *under(result["uniform"] - result[layout], MOST_POINTS_LOST)
            )


def main():
    parts = {"classes": _report_classes, "model": _report_model}
    arguments = parse_arguments(__doc__, parts)
    report = Report("shuffle_quality", arguments.scale)
    for name in arguments.names:
        parts[name](report, arguments.scale)


if __name__ == "__main__":
    main()
