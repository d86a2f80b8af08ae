"""What dead letters cost: an ingest with one bad record in 10,000, against the same job on clean files."""

import logging
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import streamrec as sr
from bench._measure import CACHE
from bench._ours import decoder
from bench._report import Report, at_least, parse_arguments
from bench._workloads import prepare

EVERY = 10_000
LEAST_SHARE = 0.8
ROUNDS = 5
KINDS = ("misfit", "damage", "exception")


def _refuse_marked(batch):
    if batch["mark"].any():
        raise ValueError("marked")
    return batch


def _spoil(paths, folder, kind):
    """Copy the files with every 10,000th record made bad, and return how many those are."""
    # Joined protobuf messages merge, so this adds a feature.
    [mark] = sr.encode_examples({"mark": [0.5 if kind == "misfit" else 1]})
    folder.mkdir()
    count = 0
    for path in paths:
        copy, places, size = folder / Path(path).name, [], 0
        with sr.read_records(path) as records, sr.RecordWriter(copy) as writer:
            for number, record in enumerate(records):
                payload = record.data
                if number % EVERY == EVERY // 2:
                    payload += mark
                    places.append(size + 12)
                writer.write(payload)
                size += len(payload) + 16
        with copy.open("r+b") as file:
            for place in places if kind == "damage" else ():
                file.seek(place)
                file.write(b"\xff")
        count += len(places)
    return count


def _seconds(source, job, folder, bad, **options):
    features = {**decoder(job), "mark": sr.Fixed("int64", default=0)}
    sink, began = sr.sinks.Safetensors(folder / "out"), time.perf_counter()
    stats = sr.ingest_blocking(source, sink, features, **options)
    seconds = time.perf_counter() - began
    if (stats.rows_written, len(sr.sinks.dead_letters(folder / "out"))) != (job["rows"] - bad, bad):
        raise AssertionError(f"{stats.rows_written} rows and {stats.dead_letters} letters, of {job['rows']}")
    shutil.rmtree(folder / "out")
    return seconds


def _compare(job, kind):
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder, transform = Path(name), _refuse_marked if kind == "exception" else None
        bad = _spoil(job["paths"], folder / "in", kind)
        rounds = [
            (
                _seconds(job["paths"], job, folder, 0, transform=transform),
                _seconds(folder / "in", job, folder, bad, transform=transform, on_error="dead_letter"),
            )
            for _ in range(ROUNDS)
        ]
    clean, spoiled = (job["rows"] / statistics.median(times) for times in zip(*rounds, strict=True))
    return {"letters": bad, "clean": clean, "spoiled": spoiled}


def main():
    arguments = parse_arguments(__doc__, ["tabular", "tokens"])
    report = Report("dead_letters", arguments.scale)
    logging.getLogger("streamrec").setLevel(logging.ERROR)
    jobs = prepare(arguments.names, arguments.scale)
    report.table("Records a second", "", "letters", "clean", "spoiled", "share", "target", "")
    for name, job in jobs.items():
        for kind in KINDS:
            report.save(f"{name}, {kind}", result := _compare(job, kind))
            share = at_least(result["spoiled"] / result["clean"], LEAST_SHARE, "")
            report.row(f"{name}, {kind}", *result.values(), *share)


if __name__ == "__main__":
    main()
