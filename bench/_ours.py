"""streamrec through its public async API, and the ceiling: the same bytes with nothing done to them."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import streamrec as sr
from bench._measure import CORES, best_pass, in_turns

LARGE_BUFFERS = {"buffer_size": 16 << 20, "memory_limit": 1 << 30}  # For many cores, or a very fast link.

_CHUNK = 1 << 18


def _spec(kind, dtype, shape=(), default=None):
    if kind == "varlen":
        return sr.VarLen(dtype)
    if kind == "raw":
        return sr.Raw(dtype, tuple(shape))
    return sr.Fixed(dtype, tuple(shape), default.encode() if isinstance(default, str) else default)


def decoder(job):
    if job.get("no_spec"):
        return None
    if not job["features"]:
        return sr.Payloads()
    features, sequence = (
        {name: _spec(**spec) for name, spec in job[part].items()} for part in ("features", "sequence")
    )
    return sr.SequenceExample(features, sequence) if sequence else features


async def count_rows(source, decode, **options):
    rows = 0
    async with sr.read_batches(source, decode, **options) as batches:
        async for batch in batches:
            rows += batch.num_rows
    return rows


def one_pass(job, **options):
    """A function that reads the job once, on a loop that outlives it."""
    decode, loop = decoder(job), asyncio.new_event_loop()
    options["batch_size"] = job["batch_size"]
    return lambda: loop.run_until_complete(count_rows(job["paths"], decode, **options))


def read(job, options=None):
    return best_pass(one_pass(job, **(options or {})), job["rows"])


def compare(job, *variants):
    """The best pass under each set of options."""
    return in_turns([(one_pass(job, **options), job["rows"]) for options in variants])


def join_shards(job, folder, compression=None):
    """Copy the job's records into one indexed file, and return its path."""
    path = os.path.join(folder, "joined.tfrecord")
    with (
        sr.RecordWriter(path, compression, index=True) as writer,
        sr.read_batches(job["paths"], sr.Payloads()) as batches,
    ):
        for batch in batches:
            writer.write_many(batch["payload"])
    os.sync()  # Or writing it back would take a core during the measurement.
    return path


def _read_plain(path):
    buffer = bytearray(_CHUNK)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _inflate(path):
    from isal import igzip_lib

    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    with open(path, "rb", buffering=0) as file:
        while not inflater.eof:
            inflater.decompress(file.read(_CHUNK) if inflater.needs_input else b"", 4 * _CHUNK)


def ceiling(job):
    def read_all():
        list(pool.map(_inflate if job["compression"] else _read_plain, job["paths"]))
        return job["rows"]  # It sees no records.

    with ThreadPoolExecutor(CORES) as pool:
        return best_pass(read_all, job["rows"])
