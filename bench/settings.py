"""The speed of everyday settings as a share of the default read, and of this code against another release.

Two comparisons need something installed, and are left out without it:

    BENCH_PYTHON=/opt/conda/bin/python   another build of the same Python version, given this one's packages
    BENCH_RELEASE=/some/folder           where `pip install --no-deps --target` has put the other release
"""

import asyncio
import os
import shutil
import sys
import tempfile
from operator import itemgetter

import streamrec as sr
from bench import _ours
from bench._measure import CACHE, ROOT, in_subprocess, in_turns
from bench._report import Report, at_least, parse_arguments
from bench._workloads import MAIN, linked, prepare

_WORKLOADS = ["tabular", "tokens", "embeddings"]
_TARGETS = {
    "identity transform": 0.85,
    'on_error="skip"': 0.85,
    "followed backlog": 0.8,
    "tmpfs": 0.8,
    "batches of 32": 0.4,
}
_RELEASE_TARGETS = {"embeddings": 1.25, "images": 1.25}
_SHUFFLED_TARGET = 0.65
_LONGER = 5
_NOISE = 0.9
_ROUNDS = 2


def _touching_pass(job, batch_size):
    decoder, loop = _ours.decoder(job), asyncio.new_event_loop()

    async def read():
        rows = 0
        async with sr.read_batches(job["paths"], decoder, batch_size=batch_size) as batches:
            async for batch in batches:
                for name in batch:
                    batch[name]
                rows += batch.num_rows
        return rows

    return lambda: loop.run_until_complete(read())


def rates_by_setting(job):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        passes = {
            "default": _ours.one_pass(job),
            "identity transform": _ours.one_pass(job, transform=lambda batch: batch),
            'on_error="skip"': _ours.one_pass(job, on_error="skip"),
            "followed backlog": _ours.one_pass(job, follow=True, limit=job["rows"]),
            "batches of 32": _touching_pass(job, 32),
        }
        if folder.startswith("/dev/shm"):
            passes["tmpfs"] = _ours.one_pass({**job, "paths": [shutil.copy(p, folder) for p in job["paths"]]})
        results = in_turns([(one_pass, job["rows"]) for one_pass in passes.values()])
    return {name: result["rate"] for name, result in zip(passes, results, strict=True)}


def shares(report, scale):
    report.table("Against the default read", "case", "records/s", "share", "target", "", first_width=34)
    for name, job in prepare(_WORKLOADS, scale).items():
        rates = in_subprocess(rates_by_setting, job)
        report.save(f"shares: {name}", rates)
        default = rates.pop("default")
        report.row(name, default)
        for setting, rate in rates.items():
            report.row(f"  {setting}", rate, *at_least(rate / default, _TARGETS[setting]))


def shuffled(report, scale):
    """The files fill only a few windows, so they are also read several times over, as a longer source."""
    columns = "workload", "in order", "shuffled", "share", "target", ""
    report.table("Records a second", *columns, first_width=34)
    for name, job in prepare(_WORKLOADS, scale).items():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for label, case in (name, job), (f"{name}, {_LONGER} times", linked(job, folder, _LONGER)):
                plain, mixed = map(itemgetter("rate"), in_subprocess(_in_both_orders, case))
                report.save(f"shuffled: {label}", [plain, mixed])
                report.row(label, plain, mixed, *at_least(mixed / plain, _SHUFFLED_TARGET))


def _in_both_orders(job):
    return in_turns([(_ours.one_pass(job, shuffle=each), job["rows"]) for each in (False, True)], rounds=2)


def _against(report, label, jobs, targets, *, ours_first, **other):
    report.table(f"Records a second, here and {label}", "workload", "here", "there", "ratio", "target", "")
    for name, job in jobs.items():
        rounds = [[in_subprocess(_ours.read, job, **how) for how in ({}, other)] for _ in range(_ROUNDS)]
        here, there = (max(map(itemgetter("rate"), results)) for results in zip(*rounds, strict=True))
        report.save(f"{label}: {name}", [here, there])
        ratio = here / there if ours_first else there / here
        report.row(name, here, there, *at_least(ratio, targets.get(name, _NOISE)))


def python(report, scale):
    if not (other := os.environ.get("BENCH_PYTHON")):
        print("\nAnother Python is left out: BENCH_PYTHON is not set.")
        return
    launcher = ["env", "PYTHONPATH=" + os.pathsep.join(sys.path)]
    jobs = prepare(_WORKLOADS, scale)
    _against(report, "on another Python", jobs, {}, ours_first=False, python=other, launcher=launcher)


def release(report, scale):
    if not (folder := os.environ.get("BENCH_RELEASE")):
        print("\nAnother release is left out: BENCH_RELEASE is not set.")
        return
    launcher = ["env", "PYTHONSAFEPATH=1", f"PYTHONPATH={folder}{os.pathsep}{ROOT}"]
    jobs = prepare(list(MAIN), scale)
    _against(report, "in another release", jobs, _RELEASE_TARGETS, ours_first=True, launcher=launcher)


PARTS = {part.__name__: part for part in (shares, shuffled, python, release)}


def main():
    arguments = parse_arguments(__doc__, PARTS)
    report = Report("settings", arguments.scale)
    for name in arguments.names:
        PARTS[name](report, arguments.scale)


if __name__ == "__main__":
    main()
