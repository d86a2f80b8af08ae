"""Following and slow storage: a soak, idle cost, latency, and throughput with 30 ms added to each request.

The soak lasts ten minutes times --scale.
"""

import asyncio
import contextlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import streamrec as sr
from bench import _ours, _slow_storage
from bench._measure import CACHE, ROOT, in_subprocess
from bench._report import Report, at_least, parse_arguments, under
from bench._workloads import prepare

SOAK_SECONDS = 600
IDLE_SECONDS = 20
FINISHED_FILES = 100_000
ADDED_SECONDS = 0.03
_APPENDS = 40
_SHARD_REPEATS = 8  # So that a pass lasts long enough to show the steady rate.


def _append(path, payloads, compression=None):
    with open(path, "ab") as file, sr.RecordWriter(file, compression) as writer:
        writer.write_many(payloads)


def _keep_writing(folder, seconds):
    """Four writers at a time, plain and gzip, each on a new file every 5 s. Gives the records written."""
    started, written = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < seconds:
        for writer, compression in enumerate((None, None, "gzip", "gzip")):
            columns = {"id": np.arange(written, written + 250), "v": np.ones((250, 16), np.float32)}
            _append(folder / f"{int(elapsed / 5):06}-{writer}", sr.encode_examples(columns), compression)
            written += 250
        time.sleep(0.1)
    return written


def soak(seconds):
    """The real daemon, watched from outside, and then its output checked."""
    samples, done = [], threading.Event()

    def watch(process):
        while not done.wait(min(1, seconds / 100)):
            samples.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))

    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        folder = Path(name)
        (folder / "in").mkdir()
        (folder / "c.toml").write_text('[pipelines.soak]\nsource = "in"\nto = "out"\ncommit_interval = 2\n')
        command = [sys.executable, "-m", "streamrec", "serve", folder / "c.toml", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as daemon:
            try:
                threading.Thread(target=watch, args=(psutil.Process(daemon.pid),), daemon=True).start()
                written = _keep_writing(folder / "in", seconds)
                done.set()
                deadline = time.monotonic() + 60
                while getattr(sr.sinks.stored_cursor(folder / "out"), "records", 0) < written:
                    if time.monotonic() > deadline:
                        raise AssertionError("the daemon did not catch up")
                    time.sleep(0.5)
            finally:
                daemon.terminate()
        parts = sr.sinks.committed_parts(folder / "out")
        ids = np.concatenate([sr.sinks.read_safetensors(part)["id"].values for part in parts])
    if daemon.returncode or not np.array_equal(np.sort(ids), np.arange(written)):
        raise AssertionError("the daemon failed, or its output does not hold each record once")
    _, early, _, late = (np.median(part, axis=0).tolist() for part in np.array_split(np.array(samples), 4))
    return {"seconds": seconds, "records": written, "second_quarter": early, "last_quarter": late}


def _finished_files(count, per_folder):
    root = CACHE / f"finished-{count}-by-{per_folder}"
    if not (root / "_SUCCESS").exists():
        for number in range(count):
            folder = root / f"{number // per_folder:04}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number:06}").unlink(missing_ok=True)
            _append(folder / f"{number:06}", [b"%d" % number])
        (root / "_SUCCESS").touch()
    return str(root)


def idle(root, count, seconds):
    """CPU once every file has been read, and then the delays of records appended to one more file."""
    live = Path(root, "0000", "live")
    live.unlink(missing_ok=True)
    _append(live, [b"first"])

    async def follow():
        async with sr.read_records(root, follow=True) as records:
            for _ in range(count + 1):
                await anext(records)
            _append(live, [b"active"])
            await anext(records)
            waiting = asyncio.ensure_future(anext(records))
            await asyncio.sleep(1)
            cpu, started = time.process_time(), time.monotonic()
            await asyncio.sleep(seconds)
            share = (time.process_time() - cpu) / (time.monotonic() - started)
            if not waiting.cancel():
                raise AssertionError("a record came while idle")
            await asyncio.wait([waiting])
            return {"cpu_percent": 100 * share, "delays": await _delays(live, records)}

    try:
        return asyncio.run(follow())
    finally:
        live.unlink()


async def _delays(path, stream):
    pauses, delays = random.Random(0), []
    for _ in range(_APPENDS):
        await asyncio.sleep(pauses.uniform(0, 0.25))
        started = time.monotonic()
        _append(path, [b"now"])
        await anext(stream)
        delays.append(time.monotonic() - started)
    return delays


def latency(reader):
    async def follow(path):
        _append(path, [b"first"])
        arguments = (sr.Payloads(),) if reader == "read_batches" else ()
        async with getattr(sr, reader)(path.parent, *arguments, follow=True) as stream:
            await anext(stream)
            return await _delays(path, stream)

    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        return asyncio.run(follow(Path(folder, "live")))


def slow_read(job, storage, delay):
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, contextlib.ExitStack() as stack:
        paths = []
        for number, shard in enumerate(job["paths"] * _SHARD_REPEATS):
            paths.append(os.path.join(folder, f"{number:03}"))
            os.link(shard, paths[-1])
        if storage == "mount":
            _slow_storage.act_like_a_mount(folder, delay)
        source = folder if storage == "mount" else stack.enter_context(_slow_storage.served(paths, delay))
        return _ours.read({**job, "paths": source, "rows": job["rows"] * _SHARD_REPEATS})


def _report_soak(report, scale):
    result = soak(SOAK_SECONDS * scale)
    report.save("soak", result)
    title = f"Soak: {result['records']:,} records in {result['seconds']:g} s, each once; medians by quarter"
    report.table(title, "the daemon's", "second", "last", "growth", "target", "")
    limits = (("memory, MB", 10), ("descriptors", 3), ("threads", 3))
    for (name, limit), early, late in zip(
        limits, result["second_quarter"], result["last_quarter"], strict=True
    ):
        report.row(name, early, late, *under(late - early, limit))


def _report_idle(report, scale):
    count = max(1, round(FINISHED_FILES * scale))
    header = ("files a folder", "CPU", "target", "", "worst delay", "target", "")
    report.table(f"Following {count:,} finished files", *header)
    for per_folder in (FINISHED_FILES, 100):
        result = in_subprocess(idle, _finished_files(count, per_folder), count, max(2, IDLE_SECONDS * scale))
        report.save(f"idle-{per_folder}", result)
        cells = (*under(result["cpu_percent"], 5, "%"), *under(max(result["delays"]), 1, " s"))
        report.row(f"{min(count, per_folder):,}", *cells)


def _report_latency(report, scale):
    report.table(
        "From an append to the consumer, at default settings", "reader", "median", "worst", "target", ""
    )
    for reader in ("read_records", "read_batches"):
        delays = in_subprocess(latency, reader)
        report.save(f"latency-{reader}", {"delays": delays})
        report.row(reader, f"{np.median(delays):.2f} s", *under(max(delays), 1, " s"))


def _report_slow(report, scale):
    jobs = prepare(["tabular", "tokens", "embeddings", "tabular.gz"], scale)
    header = ("storage, workload", "no delay", "30 ms", "share", "target", "")
    report.table("Records a second, in order, with a delay before every request", *header)
    for storage, (name, job) in itertools.product(("mount", "http"), jobs.items()):
        quick, slow = (in_subprocess(slow_read, job, storage, delay)["rate"] for delay in (0, ADDED_SECONDS))
        report.save(f"slow-{storage}-{name}", {"no_delay": quick, "delayed": slow})
        report.row(f"{storage}, {name}", quick, slow, *at_least(slow / quick, 0.5))


def main():
    parts = {"soak": _report_soak, "idle": _report_idle, "latency": _report_latency, "slow": _report_slow}
    arguments = parse_arguments(__doc__, parts)
    report = Report("following", arguments.scale)
    for name in arguments.names:
        parts[name](report, arguments.scale)


if __name__ == "__main__":
    main()
