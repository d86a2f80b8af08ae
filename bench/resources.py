"""Memory, event loop latency, threads, import time, use of cores, and growth with the size of the job."""

import asyncio
import compileall
import gzip
import io
import os
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np

import streamrec as sr
from bench import _cores, _growth, _ours
from bench._measure import CACHE, ROOT, in_subprocess, peak_mb
from bench._report import Report, parse_arguments, under
from bench._workloads import linked, prepare

_MEMORY_LIMITS = (32 << 20, 256 << 20)
_MEMORY_ALLOWANCE_MB = 100
_STALL_SECONDS = 3
_BUSY_SECONDS = 4
_STREAMS = 500


def memory_in_use(job, memory_limit, stall, **given):
    async def consume():
        rows, options = 0, {"batch_size": job["batch_size"], "memory_limit": memory_limit, **given}
        async with sr.read_batches(job["paths"], _ours.decoder(job), **options) as batches:
            async for batch in batches:
                if stall and not rows:
                    await asyncio.sleep(_STALL_SECONDS)
                rows += batch.num_rows
        return rows

    if (rows := asyncio.run(consume())) != job["rows"]:
        raise AssertionError(f"read {rows} rows, not {job['rows']}")
    return peak_mb()


def _thousandfold_gzip(folder, scale):
    frame = io.BytesIO()
    with sr.RecordWriter(frame) as writer:
        writer.write(bytes(1 << 20))
    path, rows = os.path.join(folder, "zeros.gz"), max(1, round(2000 * scale))
    with gzip.open(path, "wb") as file:
        for _ in range(rows):
            file.write(frame.getvalue())
    ratio = rows * len(frame.getvalue()) / os.path.getsize(path)
    return ratio, {"paths": [path], "rows": rows, "features": {}, "batch_size": 4}


def memory(report, scale):
    jobs = prepare(["tokens", "images"], scale)
    report.table(
        "Peak memory of the whole process", "case", "memory_limit", "peak", "target", "", first_width=36
    )
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        ratio, bomb = _thousandfold_gzip(folder, scale)
        cases = {
            "tokens, stalled consumer": (jobs["tokens"], True),
            "images, stalled consumer": (jobs["images"], True),
            "tokens, ten times the input": (linked(jobs["tokens"], folder, 10), False),
            f"gzip that inflates {ratio:.0f}x, stalled": (bomb, True),
        }
        for name, (job, stall) in cases.items():
            for limit in _MEMORY_LIMITS:
                peak = in_subprocess(memory_in_use, job, limit, stall)
                report.save(f"memory: {name}, limit {limit >> 20} MiB", peak)
                report.row(
                    name, f"{limit >> 20} MiB", *under(peak, round(limit / 1e6 + _MEMORY_ALLOWANCE_MB), " MB")
                )


def _shuffled_memory(job):
    return memory_in_use(job, _MEMORY_LIMITS[-1], False, shuffle=True)


def shuffled(report, scale):
    report.table("Peak memory of a shuffled read of five times the input", "workload", "peak", "target", "")
    for name, job in prepare(["tabular", "images", "tokens.gz"], scale).items():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            peak = in_subprocess(_shuffled_memory, linked(job, folder, 5))
        report.save(f"memory: {name}, shuffled", peak)
        report.row(name, *under(peak, round(_MEMORY_LIMITS[-1] / 1e6 + _MEMORY_ALLOWANCE_MB), " MB"))


def timer_lateness(job):
    """Milliseconds, at the 99th percentile."""
    late, decoder = [], _ours.decoder(job)

    async def tick():
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            late.append(time.perf_counter() - due)

    async def read():
        timer, until = asyncio.create_task(tick()), time.perf_counter() + _BUSY_SECONDS
        while time.perf_counter() < until:
            await _ours.count_rows(job["paths"], decoder, batch_size=job["batch_size"])
        timer.cancel()

    asyncio.run(read())
    return 1000 * float(np.percentile(late, 99))


def latency(report, scale):
    report.table(
        "Lateness of a 1 ms timer during a full-speed read", "workload", "99th percentile", "target", ""
    )
    for name, job in prepare(["tabular", "images", "tokens.gz"], scale).items():
        late = in_subprocess(timer_lateness, job)
        report.save(f"timer lateness, ms: {name}", late)
        report.row(name, *under(late, 10, " ms"))


def many_streams(count):
    """Each stream is an upload of about 100 kB. All of them are open, with a batch read, at one moment."""
    with tempfile.TemporaryFile() as file:
        with sr.RecordWriter(file) as writer:
            writer.write_many(sr.encode_examples({"v": np.ones((200, 128), np.float32)}))
        file.seek(0)
        data = file.read()
    threads = []

    async def upload():
        for start in range(0, len(data), 1 << 14):
            await asyncio.sleep(0)
            yield data[start : start + (1 << 14)]

    async def serve(all_open):
        rows = 0
        async with sr.read_batches(upload(), {"v": sr.Fixed("float32", (128,))}, batch_size=50) as batches:
            async for batch in batches:
                if not rows:
                    await all_open.wait()
                rows += batch.num_rows
                threads.append(threading.active_count())
        return rows

    async def serve_all():
        all_open = asyncio.Barrier(count)
        return sum(await asyncio.gather(*(serve(all_open) for _ in range(count))))

    if asyncio.run(serve_all()) != 200 * count:
        raise AssertionError("the streams lost rows")
    return {"threads": max(threads), "peak_mb": peak_mb()}


def streams(report, scale):
    count = max(1, round(_STREAMS * scale))
    result = in_subprocess(many_streams, count)
    report.save("streams", result)
    report.table("Small streams at once", "streams", "threads", "peak", "target", "")
    report.row(str(count), result["threads"], *under(result["peak_mb"], 500, " MB"))


def _import_seconds(statement):
    code = f"import numpy, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def imports(report, scale):
    compileall.compile_dir(ROOT / "streamrec", quiet=1)  # As an install does.
    report.table("Import time beyond numpy's", "statement", "seconds", "target", "", first_width=42)
    for statement, target in ("import streamrec", 0.1), ("from streamrec import Fixed, read_batches", None):
        extra = _import_seconds(statement)
        report.save(f"seconds beyond numpy: {statement}", extra)
        report.row(statement, *(under(extra, target) if target else [f"{extra:.2f}"]))


PARTS = {
    part.__name__: part
    for part in (memory, shuffled, latency, streams, imports, _cores.workers, _cores.gil, _growth.growth)
}


def main():
    arguments = parse_arguments(__doc__, PARTS)
    report = Report("resources", arguments.scale)
    for name in arguments.names:
        PARTS[name](report, arguments.scale)


if __name__ == "__main__":
    main()
