"""The main job, end to end: write gzip shards, stream them into safetensors, and look at the result."""

import asyncio
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import streamrec as sr

SHARDS = 4
RECORDS_A_SHARD = 50_000
FEATURES = {
    "label": sr.Fixed("int64"),
    "embedding": sr.Fixed("float32", (16,)),
    "tokens": sr.VarLen("int64"),
}


def write_shards(folder: Path) -> None:
    random = np.random.default_rng(0)
    for shard in range(SHARDS):
        row_splits = np.concatenate([[0], np.cumsum(random.integers(1, 40, RECORDS_A_SHARD))])
        columns = {
            "label": random.integers(0, 10, RECORDS_A_SHARD),
            "embedding": random.standard_normal((RECORDS_A_SHARD, 16), np.float32),
            "tokens": sr.Ragged(random.integers(0, 50_000, row_splits[-1]), row_splits),
        }
        with sr.RecordWriter(folder / f"train-{shard}.tfrecord.gz", compression="gzip") as writer:
            writer.write_many(sr.encode_examples(columns))


async def main(folder: Path) -> None:
    write_shards(folder)
    print(f"Wrote {SHARDS} gzip shards of {RECORDS_A_SHARD:,} records.")

    stats = await sr.ingest(folder / "train-*.tfrecord.gz", sr.sinks.Safetensors(folder / "out"), FEATURES)
    kernel = sr.kernel_info()
    print(
        f"Ingested {stats.records:,} records ({stats.bytes / 1e6:.0f} MB) in {stats.seconds:.2f} s: "
        f"{stats.records / stats.seconds:,.0f} records a second on the {kernel.kernel} kernel ({kernel.cpu})."
    )
    for part in sr.sinks.committed_parts(folder / "out"):
        print(Path(part).name)
        for name, tensor in sorted(load_file(part).items()):
            print(f"  {name:<18} {tensor.dtype!s:<8} {tensor.shape}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
