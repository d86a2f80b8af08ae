"""A large ledger: a job that has read a million files, and one that cleans up 100,000 as they come.

The first run makes the million files, which takes some minutes and 4 GB of disk.
"""

import asyncio
import contextlib
import io
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import streamrec as sr
from bench._measure import CACHE, in_subprocess, peak_mb
from bench._report import Report, parse_arguments, under
from streamrec._kernel import masked_crc32c
from streamrec.plan._ledger import LedgerState
from streamrec.plan._line import Line
from streamrec.plan._place import Place, digest_terms
from streamrec.plan._plan import Bookmark
from streamrec.plan._table import Table, blocks_of
from streamrec.storage._entry import local_entry

NAMES = 1_000_000
CLEANED_FILES = 100_000
_PER_FOLDER = 1000
_GROWN_FILES = 200
_ARRIVALS = 20_000  # Enough for several rewrites of the ledger's table, and for snapshots of the commit log.
_AT_ONCE = 250
_ID = {"id": sr.Fixed("int64")}


def _name(number):
    return f"hour={number // _PER_FOLDER:05}/events-{number:09}.tfrecord"


def _write(root, numbers, name=_name, mode="wb"):
    """A file of one record for each number."""
    for folder in {os.path.dirname(name(number)) for number in numbers}:
        os.makedirs(f"{root}/{folder}", exist_ok=True)
    ids = np.array(numbers, "int64") + (mode == "ab") * 10**12
    for number, payload in zip(numbers, sr.encode_examples({"id": ids}), strict=True):
        with sr.RecordWriter(buffer := io.BytesIO()) as writer:
            writer.write(payload)
        with open(f"{root}/{name(number)}", mode) as file:
            file.write(buffer.getvalue())


def _prepare(count):
    """It goes on where an interrupted run stopped."""
    root = CACHE / f"ledger-{count}"
    if not (root / "_SUCCESS").exists():
        for start in range(0, count, _PER_FOLDER):
            numbers = range(start, min(start + _PER_FOLDER, count))
            if not (root / "in" / _name(numbers[-1])).exists():
                _write(root / "in", numbers)
        in_subprocess(first_run, os.path.realpath(root), count)
        (root / "_SUCCESS").touch()
    return os.path.realpath(root)


def _lines(root, count):
    """What reading the files would give, without a million reads from a cold disk."""
    for start in range(0, count, _PER_FOLDER):
        numbers = np.arange(start, min(start + _PER_FOLDER, count))
        payloads = sr.encode_examples({"id": numbers})
        footers = np.array([(len(payload) + 16, masked_crc32c(payload)) for payload in payloads], np.int64)
        for number, (size, crc), digest in zip(
            numbers.tolist(), footers.tolist(), digest_terms(footers).tolist(), strict=True
        ):
            path = f"{root}/in/{_name(number)}"
            line = Line(Place(size, 1, True, size, crc, digest, digest), size, "done")
            yield _name(number), line.seen_as(local_entry(path, "", os.stat(path))).packed()


def first_run(root, count):
    state = LedgerState(Table(list(blocks_of(_lines(root, count)))), [], 0, 0)
    cursor = sr.Cursor(Bookmark({"shard": "0 of 1", "offset": 0}, state, count))
    shutil.rmtree(f"{root}/out", ignore_errors=True)
    if sr.ingest_blocking(f"{root}/in", sr.sinks.TFRecord(f"{root}/out"), _ID, start_from=cursor).files:
        raise AssertionError("the ledger does not fit the files")


@contextlib.asynccontextmanager
async def _job(source, dest, **options):
    """It gives the job's stats, and a function that waits for a condition."""
    stop, stats = asyncio.Event(), sr.Stats()
    job = asyncio.create_task(
        sr.ingest(source, sr.sinks.TFRecord(dest), _ID, stop=stop, stats=stats, **options)
    )

    async def until(condition):
        while not condition():
            if job.done():
                raise AssertionError(f"the job ended early: {job.result()}")
            await asyncio.sleep(0.01)

    try:
        yield stats, until
    finally:
        stop.set()
        await job


async def _note_stalls(stalls):
    while True:
        started = time.monotonic()
        await asyncio.sleep(0.002)
        stalls.append(time.monotonic() - started - 0.002)


def restart(source, dest, count, grown, launched):
    """Times run from the launch of this process. One new file is waiting, and `grown` old ones have grown."""

    async def follow():
        sr.ingest, sr.sinks.TFRecord  # noqa: B018 - Their imports count for the start, and are no stall.
        noting = asyncio.create_task(_note_stalls(stalls := []))
        async with _job(source, dest, follow=True, commit_interval=0.1, max_latency=0.05) as (stats, until):
            await until(lambda: stats.rows_written)
            start = time.time() - launched
            await until(lambda: stats.rows_written > grown)
            checked = time.time() - launched
            arrivals = range(count + 1, count + 1 + _ARRIVALS * count // NAMES)
            for first in arrivals[::_AT_ONCE]:
                some = range(first, min(first + _AT_ONCE, arrivals.stop))
                await asyncio.to_thread(_write, f"{source}/new", some, str)
                await until(lambda: stats.rows_written >= grown + some.stop - count)  # noqa: B023
        noting.cancel()
        if stats.rows_written != 1 + grown + len(arrivals):
            raise AssertionError("records were repeated")
        return {"start": start, "checked": checked, "stall": max(stalls), "peak_mb": peak_mb()}

    return asyncio.run(follow())


def one_pass(source, dest, count, grown, launched):
    async def run():
        ingest, sink = sr.ingest, sr.sinks.TFRecord(dest)
        noting = asyncio.create_task(_note_stalls(stalls := []))
        if (await ingest(source, sink, _ID)).rows_written != 1 + grown:
            raise AssertionError("records were lost or repeated")
        noting.cancel()
        return {"checked": time.time() - launched, "stall": max(stalls), "peak_mb": peak_mb()}

    return asyncio.run(run())


def _measure(function, root, count, *, has_files):
    """Each run gets its own copy of the commit log, and first undoes what the last did to the files."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        source, dest = f"{root if has_files else folder}/in", f"{folder}/out"
        shutil.copytree(f"{root}/out/_streamrec", f"{dest}/_streamrec")
        grown = random.Random(0).sample(range(count), min(count, _GROWN_FILES)) if has_files else []
        for number, payload in zip(grown, sr.encode_examples({"id": np.array(grown, "int64")}), strict=True):
            os.truncate(f"{source}/{_name(number)}", len(payload) + 16)
        shutil.rmtree(f"{source}/new", ignore_errors=True)
        _write(source, grown, mode="ab")
        _write(f"{source}/new", [count], str)
        subprocess.run(["du", "-s", source], check=True, stdout=subprocess.DEVNULL)  # Warms the cache.
        return in_subprocess(function, source, dest, count, len(grown), time.time())


def clean_up(count, files):
    """The memory of a job whose producer stays at most 2,000 files ahead of its clean-up."""

    async def follow(source, dest):
        options = {"files": files, "settle": 0, "after_commit": "delete", "retain": 0, "commit_interval": 0.1}
        memory, started = [], time.monotonic()
        async with _job(source, dest, follow=True, poll_interval=0.05, **options) as (stats, until):
            for first in range(0, count, _AT_ONCE):
                some = range(first, min(first + _AT_ONCE, count))
                await asyncio.to_thread(_write, source, some, lambda number: f".{number}")
                for number in some:
                    os.rename(source / f".{number}", source / str(number))
                await until(lambda: stats.files_cleaned >= first - 2000)  # noqa: B023
                memory.append(psutil.Process().memory_info().rss / 1e6)
            await until(lambda: stats.files_cleaned == count)
        lines = len(sr.sinks.stored_cursor(dest).files)
        if (stats.rows_written, lines, os.listdir(source)) != (count, 0, []):
            raise AssertionError(f"{stats.rows_written} rows were written, and {lines} lines are left")
        _, early, _, late = (float(np.median(part)) for part in np.array_split(memory, 4))
        return {"second_quarter": early, "last_quarter": late, "rate": count / (time.monotonic() - started)}

    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        Path(folder, "in").mkdir()
        return asyncio.run(follow(Path(folder, "in"), Path(folder, "out")))


def _report_restart(report, scale):
    root = _prepare(count := max(1, round(NAMES * scale)))
    header = ("peak", "target", "", "first commit", "target", "", "worst stall", "target", "", "all checked")
    report.table(f"Following, with {count:,} names in the ledger", "their files", *header, first_width=12)
    for name, has_files in (("are there", True), ("have gone", False)):
        result = _measure(restart, root, count, has_files=has_files)
        report.save(f"restart, files {name}", result)
        memory, start = under(result["peak_mb"], 400, " MB"), under(result["start"], 5, " s")
        stall = under(1000 * result["stall"], 100, " ms")
        report.row(name, *memory, *start, *stall, f"{result['checked']:.1f} s")


def _report_pass(report, scale):
    root = _prepare(count := max(1, round(NAMES * scale)))
    header = ("peak", "target", "", "worst stall", "target", "", "in all")
    report.table(
        f"Without follow, with {count:,} names in the ledger", "their files", *header, first_width=12
    )
    report.save("pass", result := _measure(one_pass, root, count, has_files=True))
    memory, stall = under(result["peak_mb"], 400, " MB"), under(1000 * result["stall"], 100, " ms")
    report.row("are there", *memory, *stall, f"{result['checked']:.1f} s")


def _report_clean_up(report, scale):
    count = max(4 * _AT_ONCE, round(CLEANED_FILES * scale))
    title = f"Memory in MB while {count:,} files are read and deleted; medians by quarter"
    report.table(title, "files", "second", "last", "growth", "target", "", "files a second")
    for files in ("immutable", "growing"):
        report.save(f"clean-up, {files}", result := in_subprocess(clean_up, count, files))
        early, late = result["second_quarter"], result["last_quarter"]
        report.row(files, early, late, *under(late - early, 5), result["rate"])


def main():
    parts = {"restart": _report_restart, "pass": _report_pass, "clean-up": _report_clean_up}
    arguments = parse_arguments(__doc__, parts)
    report = Report("ledger", arguments.scale)
    for name in arguments.names:
        parts[name](report, arguments.scale)


if __name__ == "__main__":
    main()
