"""Other shapes of data and other jobs than the main six, each against TensorFlow doing the same."""

import asyncio
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import streamrec as sr
from bench import _ours, _tfdata
from bench._measure import CACHE, best_pass, in_subprocess
from bench._report import Report, at_least, parse_arguments, under
from bench._workloads import GENERAL, example, prepare, tabular_rows, varlen

READ_TARGETS = {**dict.fromkeys(GENERAL, 2), "sequence": 3, "raw": 3}
_WRITTEN_ROWS = 50_000
_ROW_GROUP_BATCHES = 64


def corpus_jobs(folder):
    """Each record file: every feature where it holds tf.Examples, else its payloads."""
    for name, facts in json.loads((folder / "expected.json").read_text())["records"].items():
        features = {key: varlen(about["dtype"]) for key, about in facts.get("features", {}).items()}
        compression = facts["compression"].upper().replace("NONE", "")
        job = {"paths": [str(folder / name)], "rows": facts["count"], "compression": compression}
        yield name, {**job, "features": features, "sequence": {}, "batch_size": 1024}


def our_corpus(jobs):
    return [_ours.read(job) for job in jobs]


def their_corpus(jobs, style):
    return [_tfdata.read(job, style) for job in jobs]


def _tabular_columns(count):
    rows = list(tabular_rows(np.random.default_rng(0), count))
    columns = {name: np.array([row[name][0] for row in rows]) for name in rows[0]}
    return {name: c.astype(np.float32) if c.dtype.kind == "f" else c for name, c in columns.items()}


def _time_writing(write, count):
    columns = _tabular_columns(count)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        path = os.path.join(folder, "out.tfrecord")
        result = best_pass(lambda: write(columns, path) or count, count)
        if sr.count_records(path) != count:
            raise AssertionError("the file does not hold every row")
    return result


def our_writing(count):
    def write(columns, path):
        with sr.RecordWriter(path) as writer:
            for start in range(0, count, 1024):
                batch = {name: column[start : start + 1024] for name, column in columns.items()}
                writer.write_many(sr.encode_examples(batch))

    return _time_writing(write, count)


def their_writing(count):
    import tensorflow as tf

    def write(columns, path):
        with tf.io.TFRecordWriter(path) as writer:
            for values in zip(*(column.tolist() for column in columns.values()), strict=True):
                writer.write(
                    example(tf, {name: [value] for name, value in zip(columns, values, strict=True)})
                )

    return _time_writing(write, count)


def _time_parquet(convert, job):
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory(dir=CACHE) as parent:
        folder = Path(parent, "out")

        def one_pass():
            convert(folder)
            return sum(pq.read_metadata(part).num_rows for part in folder.glob("*.parquet"))

        result = best_pass(one_pass, job["rows"], before=lambda: shutil.rmtree(folder, ignore_errors=True))
        return {**result, "bytes": sum(part.stat().st_size for part in folder.glob("*.parquet"))}


def our_parquet(job):
    decoder = _ours.decoder(job)
    return _time_parquet(
        lambda out: asyncio.run(sr.ingest(job["paths"], sr.sinks.Parquet(out), decoder)), job
    )


def their_parquet(job, style):
    """The script that one would write: pyarrow's defaults, large row groups, and one fsync."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    batches = _tfdata.dataset(job, style)

    def convert(folder):
        folder.mkdir()
        arrow = (pa.record_batch(columns) for _, columns in batches.as_numpy_iterator())
        group = [next(arrow)]
        with open(folder / "all.parquet", "wb") as file:
            with pq.ParquetWriter(file, group[0].schema) as writer:
                for batch in arrow:
                    if len(group) == _ROW_GROUP_BATCHES:
                        writer.write_table(pa.Table.from_batches(group))
                        group = []
                    group.append(batch)
                writer.write_table(pa.Table.from_batches(group))
            file.flush()
            os.fsync(file.fileno())

    return {**_time_parquet(convert, job), "style": style}


def indexed_skip(job, compression):
    """The time to reach and read the last 1% of one indexed file, as a share of reading all of it."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        job = {**job, "paths": [_ours.join_shards(job, folder, compression)]}
        skip = job["rows"] * 99 // 100
        full = best_pass(_ours.one_pass(job), job["rows"])
        tail = best_pass(_ours.one_pass(job, skip=skip), job["rows"] - skip)
    return {"full": full, "tail": tail, "share": tail["seconds"] / full["seconds"]}


def main():
    arguments = parse_arguments(__doc__, [*GENERAL, "writing", "parquet", "skip", "corpus"])
    names, scale = arguments.names, arguments.scale
    report = Report("general", scale)
    header = ("streamrec", "TensorFlow", "ratio", "target", "")

    def compare(name, ours, theirs, target):
        report.save(name, {"streamrec": ours, "tensorflow": theirs})
        report.row(name[-60:], ours["rate"], theirs["rate"], *at_least(ours["rate"] / theirs["rate"], target))

    jobs = prepare([name for name in names if name in GENERAL], scale)
    tabular = prepare(["tabular"], scale)["tabular"] if {"parquet", "skip"} & set(names) else None
    report.table("Records a second", "workload", *header)
    for name, job in jobs.items():
        compare(name, in_subprocess(_ours.read, job), _tfdata.at_its_best(job), READ_TARGETS[name])
    if "writing" in names:
        count = max(1, round(_WRITTEN_ROWS * scale))
        compare("writing", in_subprocess(our_writing, count), in_subprocess(their_writing, count), 10)
    if "parquet" in names:
        compare(
            "parquet", in_subprocess(our_parquet, tabular), _tfdata.at_its_best(tabular, their_parquet), 3
        )
    if "skip" in names:
        report.table("Skipping to the last 1% with an index", "file", "of a full read", "target", "")
        for compression in ("none", "gzip"):
            result = in_subprocess(indexed_skip, tabular, compression)
            report.save(f"skip, {compression}", result)
            report.row(f"compression {compression}", *under(100 * result["share"], 5, "%"))
    if "corpus" in names and not os.environ.get("STREAMREC_CORPUS"):
        print("\nThe corpus is left out: STREAMREC_CORPUS does not name its folder.")
    elif "corpus" in names:
        jobs = dict(corpus_jobs(Path(os.environ["STREAMREC_CORPUS"]).resolve()))
        jobs = dict(list(jobs.items())[:: max(1, round(1 / scale))])
        report.table("The corpus, records a second", "file", *header, first_width=60)
        ours = in_subprocess(our_corpus, list(jobs.values()))
        styles = [in_subprocess(their_corpus, list(jobs.values()), style) for style in _tfdata.STYLES]
        for name, our_result, *theirs in zip(jobs, ours, *styles, strict=True):
            compare(name, our_result, max(theirs, key=lambda result: result["rate"]), 2)


if __name__ == "__main__":
    main()
