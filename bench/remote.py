"""Reading from a web server and a bucket that add 30 ms to each request: speed, the cache, and memory."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

from bench import _ours
from bench._measure import CACHE, best_pass, in_subprocess, in_turns
from bench._report import Report, at_least, parse_arguments, under
from bench._slow_storage import served
from bench._workloads import prepare
from bench.resources import memory_in_use

ADDED_SECONDS = 0.03
LEAST_SHARE = 0.8
SMALL_LIMIT = 32 << 20
ALLOWANCE_MB = 100
STORAGES = ("http", "s3")

_TOTAL_BYTES = 2 << 30
_LINKS = {"5 Gbit/s": 625e6, "loopback": None}  # Bytes a second. On loopback the cores are the limit.
_DOWNLOADS = ((32, 4 << 20), (32, 16 << 20))  # Requests at once, and the size of each.


@contextlib.contextmanager
def _remote(job, storage, sent=None, rate=None):
    """The job with its files on the slow server."""
    with served(job["paths"], ADDED_SECONDS, sent, rate) as urls:
        endpoint = f"http://{urlsplit(urls[0]).netloc}"
        options = {
            "endpoint": endpoint,
            "region": "us-east-1",
            "access_key_id": "a",
            "secret_access_key": "b",
        }
        bucket = {"paths": f"s3://bucket{os.path.dirname(job['paths'][0])}/", "storage_options": options}
        yield job | (bucket if storage == "s3" else {"paths": urls, "storage_options": None})


@contextlib.contextmanager
def _repeated(job, size):
    """The job with further links to its files, up to about `size` bytes."""
    repeats = max(1, round(size / sum(map(os.path.getsize, job["paths"]))))
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        paths = [os.path.join(folder, f"{number:04}") for number in range(repeats * len(job["paths"]))]
        for link, target in zip(paths, job["paths"] * repeats, strict=True):
            os.link(target, link)
        yield job | {"paths": paths, "rows": job["rows"] * repeats}


def _range_getter(remote):
    """A function that downloads a range of the numbered file with streamrec's client, and drops it."""
    if options := remote["storage_options"]:
        from obstore.store import S3Store

        store = S3Store.from_url(remote["paths"], **options, client_options={"allow_http": True})

        def get(number, start, end):
            reply = store.get(f"{number:04}", options={"range": (start, end)})
            return sum(map(len, reply.stream(min_chunk_size=256 << 10)))
    else:
        import urllib3

        pool = urllib3.PoolManager(maxsize=64)

        def get(number, start, end):
            headers = {"Range": f"bytes={start}-{end - 1}"}
            reply = pool.request("GET", remote["paths"][number], headers=headers, preload_content=False)
            return sum(map(len, reply.stream(256 << 10)))

    return get


def _download(get, sizes, at_once, step):
    ranges = [(n, at, min(at + step, size)) for n, size in enumerate(sizes) for at in range(0, size, step)]
    with ThreadPoolExecutor(at_once) as pool:
        return sum(pool.map(get, *zip(*ranges, strict=True)))


def against_a_download(job, storage, rate):
    """The seconds of a read, of one with large buffers, and of the fastest bare download."""
    sizes = list(map(os.path.getsize, job["paths"]))
    with _remote(job, storage, rate=rate) as remote:
        download = partial(_download, _range_getter(remote), sizes)
        bare = [best_pass(partial(download, *each), sum(sizes))["seconds"] for each in _DOWNLOADS]
        result = {"bytes": sum(sizes), "download": min(bare)}
        for name, options in ("read", {}), ("large", _ours.LARGE_BUFFERS):
            read = _ours.one_pass(remote, storage_options=remote["storage_options"], **options)
            result[name] = best_pass(read, job["rows"])["seconds"]
        return result


def second_epoch(job, storage):
    sent = multiprocessing.Value("q")
    with _remote(job, storage, sent) as remote, tempfile.TemporaryDirectory(dir=CACHE) as cache:
        epoch = _ours.one_pass(remote, storage_options=remote["storage_options"], cache_dir=cache)
        epoch()
        os.sync()  # Or writing the cache back would take a core during the measurement.
        sent.value = 0
        epoch()
        again = sent.value
        cached, local = in_turns([(epoch, job["rows"]), (_ours.one_pass(job), job["rows"])])
    return {"downloaded": again, "cached": cached["rate"], "local": local["rate"]}


def peak_memory(job, storage, stall):
    with _remote(job, storage) as remote:
        return memory_in_use(remote, SMALL_LIMIT, stall, storage_options=remote["storage_options"])


def _report_speed(report, scale):
    header = ("storage, link", "download", "large buffers", "default", "share", "target", "")
    report.table("MB a second, against the same client when it only downloads", *header)
    images = prepare(["images"], scale)["images"]
    for storage, (link, rate) in itertools.product(STORAGES, _LINKS.items()):
        with _repeated(images, _TOTAL_BYTES * scale / (2 if rate else 1)) as job:
            result = in_subprocess(against_a_download, job, storage, rate)
        report.save(f"speed-{storage}-{link}", result)
        download, large, read = (result["bytes"] / result[n] / 1e6 for n in ("download", "large", "read"))
        report.row(f"{storage}, {link}", download, large, read, *at_least(read / download, LEAST_SHARE))


def _report_cache(report, scale):
    header = ("storage, workload", "bytes fetched", "local", "cached", "share", "target", "")
    report.table("Records a second in a second epoch", *header)
    for (name, whole), storage in zip(prepare(["tabular", "images"], scale).items(), STORAGES, strict=True):
        with _repeated(whole, _TOTAL_BYTES * scale) as job:
            result = in_subprocess(second_epoch, job, storage)
        report.save(f"cache-{storage}-{name}", result)
        rates = result["local"], result["cached"]
        report.row(
            f"{storage}, {name}", result["downloaded"], *rates, *at_least(rates[1] / rates[0], LEAST_SHARE)
        )


def _report_memory(report, scale):
    report.table("Peak memory of the whole process at a memory_limit of 32 MiB", "case", "peak", "target", "")
    with _repeated(prepare(["images"], scale)["images"], _TOTAL_BYTES * scale / 4) as job:
        for storage in STORAGES:
            for stall in (False, True):
                name = f"{storage}, {'stalled' if stall else 'full speed'}"
                peak = in_subprocess(peak_memory, job, storage, stall)
                report.save(f"memory: {name}", peak)
                report.row(name, *under(peak, SMALL_LIMIT / 1e6 + ALLOWANCE_MB, " MB"))


def main():
    parts = {"speed": _report_speed, "cache": _report_cache, "memory": _report_memory}
    arguments = parse_arguments(__doc__, parts)
    report = Report("remote", arguments.scale)
    for name in arguments.names:
        parts[name](report, arguments.scale)


if __name__ == "__main__":
    main()
