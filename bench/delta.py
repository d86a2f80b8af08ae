"""The Delta sink under a trickle: what a thousand small commits leave, and how often rows are rewritten."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

import streamrec as sr
from bench._report import Report, parse_arguments, under

COMMITS = 1000
ROWS_PER_COMMIT = 100
MOST_LIVE_FILES = 50


def _trickle(folder, commits):
    ids = np.arange(commits * ROWS_PER_COMMIT)
    values = np.random.default_rng(0).random((len(ids), 8), np.float32)
    with sr.RecordWriter(folder / "in.tfrecord") as writer:
        writer.write_many(sr.encode_examples({"id": ids, "values": values}))
    features = {"id": sr.Fixed("int64"), "values": sr.Fixed("float32", (8,))}
    sink, began = sr.sinks.Delta(folder / "table"), time.perf_counter()
    stats = sr.ingest_blocking(
        folder / "in.tfrecord", sink, features, batch_size=ROWS_PER_COMMIT, commit_interval=0
    )
    seconds = time.perf_counter() - began
    table = DeltaTable(folder / "table")
    np.testing.assert_array_equal(np.sort(pa.table(table.scan(columns=["id"]))["id"].to_numpy()), ids)
    sizes = {path.name: path.stat().st_size for path in (folder / "table").glob("*.parquet")}
    committed = sum(size for name, size in sizes.items() if name.endswith(".delta.parquet"))
    return {
        "commits": stats.commits,
        "ms": 1000 * seconds / stats.commits,
        "written": sum(sizes.values()) / committed,
        "live files": len(table.file_uris()),
    }


def main():
    arguments = parse_arguments(__doc__, ["trickle"])
    report = Report("delta", arguments.scale)
    with tempfile.TemporaryDirectory() as folder:
        result = _trickle(Path(folder), max(round(COMMITS * arguments.scale), 1))
    report.save("trickle", result)
    report.table("Small commits", "", "commits", "ms each", "bytes written", "live files", "target", "")
    figures = result["commits"], result["ms"], f"{result['written']:.1f}x"
    report.row("trickle", *figures, *under(result["live files"], MOST_LIVE_FILES))


if __name__ == "__main__":
    main()
