"""What a second worker adds, and how many the GIL could feed."""

import asyncio
import os
import re
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import streamrec as sr
from bench import _ours
from bench._measure import CACHE, in_subprocess, in_turns
from bench._report import at_least, under
from bench._workloads import MAIN, prepare
from streamrec import _kernel
from streamrec.decode._choose import make_decoder

_BUSY_SECONDS = 4
_SAMPLES_A_SECOND = 250
_MOST_GIL_PERCENT = 8
_BARE_BYTES = 4 << 20
_BARE_CALLS = 20


def _held_to(cores, one_pass):
    def held():
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        return one_pass()

    return held


def scaling(job):
    """Rates of one worker, one worker on one core, two workers, and the bare decoder on 1 and 2 threads."""
    cores = sorted(os.sched_getaffinity(0))
    size = _BARE_BYTES * job["rows"] // sum(map(os.path.getsize, job["paths"]))
    with sr.read_batches(job["paths"], sr.Payloads(), batch_size=size) as batches:
        payloads, decoder = next(batches)["payload"], make_decoder(_ours.decoder(job))

    def decode_some(calls):
        for _ in range(calls):
            decoder._decode(payloads)
        return calls * len(payloads)

    def bare(threads):
        return lambda: sum(pool.map(decode_some, [_BARE_CALLS // threads] * threads))

    with ThreadPoolExecutor(2) as pool:
        passes = [
            (_held_to(cores, _ours.one_pass(job, workers=1)), job["rows"]),
            (_held_to(cores[:1], _ours.one_pass(job, workers=1)), job["rows"]),
            (_held_to(cores, _ours.one_pass(job, workers=2)), job["rows"]),
            *((_held_to(cores, bare(threads)), _BARE_CALLS * len(payloads)) for threads in (1, 2)),
        ]
        return [result["rate"] for result in in_turns(passes)]


def workers(report, scale):
    report.table(
        "Records a second. One worker leaves the event loop a core of its own, unless held to one core",
        *("workload", "1 worker", "on 1 core", "2 workers", "bare decoder, 2/1", "2/on 1 core", "2/1"),
        *("target", ""),
        first_width=28,
    )
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        for name, job in prepare(["tabular", "tokens"], scale).items():
            one_file = {**job, "paths": [in_subprocess(_ours.join_shards, job, folder)]}
            cases = {
                name: job,
                f"{name}, one file": one_file,
                f"{name}, one file, no spec": {**one_file, "no_spec": True},
            }
            for label, case in cases.items():
                one, held, two, bare_one, bare_two = rates = in_subprocess(scaling, case)
                report.save(f"workers: {label}", rates)
                bounds = f"{bare_two / bare_one:.2f}x", f"{two / held:.2f}x"
                report.row(label, one, held, two, *bounds, *at_least(two / one, 1.7))


def _bare_pass(job):
    """No engine: two threads each load and parse about a batch, and hand it to the loop in any order."""
    (parser,), loop = make_decoder(_ours.decoder(job))._plan._parser._parsers, asyncio.new_event_loop()
    files = {os.open(path, os.O_RDONLY): os.path.getsize(path) for path in job["paths"]}
    step = job["batch_size"] * sum(files.values()) // job["rows"]
    ranges = [
        (fd, n, min(n + step, size), size, n > 0) for fd, size in files.items() for n in range(0, size, step)
    ]
    pool, parsed = ThreadPoolExecutor(2), asyncio.Queue()

    def work(waiting):
        for each in waiting:
            loaded = _kernel.read_ranges(
                [each], verify=True, max_record_size=step, buffer_size=2 * step, wait=True
            )
            loop.call_soon_threadsafe(parsed.put_nowait, parser.parse(*loaded[:2]))

    async def consume():
        for _ in ranges:
            await parsed.get()

    async def read():
        waiting = iter(ranges)
        await asyncio.gather(consume(), *(loop.run_in_executor(pool, work, waiting) for _ in range(2)))

    return lambda: loop.run_until_complete(read())


def keep_reading(job, options):
    one_pass = _bare_pass(job) if options is None else _ours.one_pass(job, **options)
    wall, cpu = time.perf_counter(), time.process_time()
    while time.perf_counter() - wall < _BUSY_SECONDS:
        one_pass()
    return time.process_time() - cpu


def _held_share(py_spy, job, options):
    with tempfile.TemporaryDirectory() as folder:
        profile, log = Path(folder, "profile"), Path(folder, "log")
        spy = [py_spy, *f"record --gil --nonblocking -f raw -r {_SAMPLES_A_SECOND} -o".split(), profile]
        with log.open("w") as output:
            cpu_seconds = in_subprocess(keep_reading, job, options, launcher=[*spy, "--"], stdout=output)
        # A name that was read while it changed may hold any bytes.
        stacks = re.findall(rb"(?m)^(.*) (\d+)$", profile.read_bytes())
        samples = sum(int(count) for stack, count in stacks if b"importlib" not in stack)
        # A stack that changes while it is being read belongs to a thread that holds the GIL.
        samples += sum(map(int, re.findall(r"Errors: (\d+)", log.read_text())))
    return max(samples, 1) / _SAMPLES_A_SECOND / cpu_seconds


def gil(report, scale):
    """py-spy samples the reading process from outside, and counts the samples in which the GIL is held."""
    py_spy = Path(sysconfig.get_path("scripts"), "py-spy")
    if not py_spy.exists():
        print("\nThe share of time holding the GIL is left out: it needs `pip install py-spy`.")
        return
    report.table(
        "The GIL's share of CPU time, in percent",
        "workload",
        "no engine",
        "large buffers",
        "default",
        "target",
        "",
    )
    for name, job in prepare(list(MAIN), scale).items():
        large, usual = (100 * _held_share(py_spy, job, options) for options in (_ours.LARGE_BUFFERS, {}))
        bare = None if job["compression"] else 100 * _held_share(py_spy, job, None)
        report.save(f"gil: {name}", {"default": usual, "large buffers": large, "no engine": bare})
        report.row(
            name,
            "" if bare is None else f"{bare:.0f}",
            f"{large:.0f}",
            *under(round(usual), _MOST_GIL_PERCENT),
        )
