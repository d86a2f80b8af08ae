import asyncio
import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import anyio
import psutil
import pytest
import uvloop

import streamrec as sr
from streamrec._threads import compute_pool
from tests.support.frames import frames
from tests.support.shards import ID, TIGHT, ids_of, numbered, read_ids, write_shards


def open_under(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


async def until_still(read):
    """Wait until a number has stopped changing, and give it."""
    before = None
    while before != (before := read()):
        await anyio.sleep(0.3)
    return before


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["break", "error", "cancel", "native cancel"])
async def test_leaving_the_block_closes_files_and_ends_tasks(tmp_path, way):
    write_shards(tmp_path, [2000] * 4)
    tasks, inside = len(asyncio.all_tasks()), asyncio.Event()

    async def read():
        async with sr.read_batches(tmp_path, ID, batch_size=8, **TIGHT) as batches:
            async for _ in batches:
                assert open_under(tmp_path)
                inside.set()
                if way == "break":
                    break
                if way == "error":
                    raise KeyError
                await anyio.sleep_forever()

    if way == "cancel":
        async with anyio.create_task_group() as group:
            group.start_soon(read)
            await inside.wait()
            group.cancel_scope.cancel()
    else:
        task = asyncio.create_task(read())
        await inside.wait()
        if way == "native cancel":
            task.cancel()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        assert type(outcome) is {"break": type(None), "error": KeyError}.get(way, asyncio.CancelledError)
    assert open_under(tmp_path) == []
    assert len(asyncio.all_tasks()) == tasks


@pytest.mark.anyio
async def test_a_timeout_around_anext_loses_nothing(tmp_path):
    ids = write_shards(tmp_path, [400, 400])

    def slowly(batch):
        time.sleep(0.002)
        return batch

    got, timeouts = [], 0
    async with sr.read_batches(tmp_path, ID, batch_size=8, transform=slowly, **TIGHT) as batches:
        while True:
            try:
                got.append(await asyncio.wait_for(anext(batches), (timeouts + len(got)) % 5 * 0.0003))
            except TimeoutError:
                timeouts += 1
            except StopAsyncIteration:
                break
    assert (ids_of(got), timeouts > 0) == (ids, True)


@pytest.mark.anyio
@pytest.mark.parametrize("ordered", [True, False])
async def test_a_stalled_consumer_stops_the_readers(tmp_path, ordered):
    write_shards(tmp_path, [400] * 8, padding=4000)
    limit = 1 << 20
    async with sr.read_batches(tmp_path, ID, batch_size=8, memory_limit=limit, ordered=ordered) as batches:
        await anext(batches)
        read = await until_still(lambda: batches.stats.stored_bytes_read)
        assert 0 < read < limit < batches.stats.stored_bytes / 5
        assert sum([batch.num_rows async for batch in batches]) == 3200 - 8


@pytest.mark.anyio
async def test_max_open_files_holds(tmp_path):
    write_shards(tmp_path, [300] * 10)
    options = {"batch_size": 100, "max_open_files": 3, "buffer_size": 512, "ordered": False}
    async with sr.read_batches(tmp_path, ID, **options) as batches:
        assert 1 < max([len(open_under(tmp_path)) async for _ in batches]) <= 3


@pytest.mark.anyio
async def test_hundreds_of_streams_share_threads(monkeypatch):
    monkeypatch.setattr(compute_pool, "_max_threads", 1)  # Earlier streams with more workers have raised it.
    data = frames(numbered(range(20)))

    async def upload():
        for start in range(0, len(data), 300):
            yield data[start : start + 300]
            await anyio.sleep(0.001)

    async def read():
        async with sr.read_batches(upload(), ID) as batches:
            return ids_of([batch async for batch in batches]), threading.active_count()

    before = threading.active_count()
    results = await asyncio.gather(*(read() for _ in range(300)))
    assert all(ids == list(range(20)) for ids, _ in results)
    assert max(threads for _, threads in results) <= before + os.cpu_count()


def test_thousands_of_streams_leave_nothing_behind(tmp_path):
    write_shards(tmp_path, [3])
    earlier = set(threading.enumerate())

    def after(times):
        for _ in range(times):
            read_ids(tmp_path)
        for thread in set(threading.enumerate()) - earlier:
            if thread.name == "streamrec-loop":  # It closes its own descriptors as it ends.
                thread.join(30)
        gc.collect()
        return psutil.Process().num_fds(), len(gc.get_objects())

    descriptors, objects = after(20)
    later_descriptors, later_objects = after(1000)
    assert later_descriptors <= descriptors
    assert later_objects < objects + 500


@pytest.mark.anyio
async def test_an_iterables_own_exception_passes_unchanged():
    error = ConnectionResetError("the client left")

    async def upload():
        yield frames(numbered(range(3)))
        raise error

    got = []
    with pytest.raises(ConnectionResetError) as caught:
        async with sr.read_batches(upload(), ID) as batches:
            async for batch in batches:
                got.append(batch)
    assert (caught.value, ids_of(got)) == (error, [0, 1, 2])


@pytest.mark.anyio
async def test_blocking_use_inside_a_running_loop_and_loops_without_a_block(tmp_path):
    ids = write_shards(tmp_path, [30])
    assert read_ids(tmp_path) == ids
    assert ids_of(list(sr.read_batches(tmp_path, ID))) == ids
    assert ids_of([batch async for batch in sr.read_batches(tmp_path, ID)]) == ids


def test_a_closed_stream_does_not_look_finished(tmp_path):
    write_shards(tmp_path, [30])
    with sr.read_records(tmp_path) as records:
        next(records)
    with pytest.raises(RuntimeError, match="closed"):
        next(records)
    with pytest.raises(RuntimeError, match="only once"), records:
        pass


def test_an_exit_in_a_transform_reaches_its_consumer_and_no_other(tmp_path):
    ids = write_shards(tmp_path, [30])
    with sr.read_batches(tmp_path, ID) as other:
        with pytest.raises(SystemExit, match="3"):
            read_ids(tmp_path, transform=lambda batch: sys.exit(3))
        assert ids_of(other) == ids


def test_an_interrupt_at_any_call_of_a_wait_loses_nothing(tmp_path):
    ids, got, interrupts = write_shards(tmp_path, [300]), [], 0

    def interrupt_at(count):
        calls = itertools.count()

        def profile(frame, event, argument):
            # Signal handlers run where a function starts and where a built-in one returns.
            waits = frame.f_code.co_name in (
                "__next__",
                "call_soon_threadsafe",
                "_call_soon",
                "_write_to_self",
            )
            if event in ("call", "c_return") and waits and next(calls) == count:
                raise KeyboardInterrupt

        return profile

    with sr.read_batches(tmp_path, ID, batch_size=1, transform=dict) as batches:
        for attempt in range(3000):
            try:
                sys.setprofile(interrupt_at(attempt % 20))
                got.append(next(batches))
            except KeyboardInterrupt:
                interrupts += 1
            except StopIteration:
                break
            finally:
                sys.setprofile(None)
    assert (ids_of(got), interrupts > 0) == (ids, True)


def test_a_missing_source_fails_on_entering(tmp_path):
    with pytest.raises(FileNotFoundError):
        sr.read_records(tmp_path / "none-*").__enter__()


def test_uvloop(tmp_path):
    ids = write_shards(tmp_path, [300, 300], "mixed")

    async def read():
        async with sr.read_batches(tmp_path, ID, batch_size=7, **TIGHT) as batches:
            return ids_of([batch async for batch in batches])

    assert uvloop.run(read()) == ids


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_while_its_parent_does(tmp_path):
    ids = write_shards(tmp_path, [300, 300])
    with sr.read_batches(tmp_path, ID, batch_size=7, **TIGHT) as batches:
        first = next(batches)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(read_ids, (tmp_path,)) == ids
        assert ids_of([first, *batches]) == ids


def test_a_forgotten_stream_does_not_hold_up_exit(tmp_path):
    write_shards(tmp_path, [3000])
    code = (
        "import sys, streamrec as sr; rest = iter(sr.read_records(sys.argv[1], memory_limit=1)); next(rest)"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
