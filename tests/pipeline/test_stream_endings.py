"""However a stream is iterated, only the end of its data looks like an end, and it never holds up others."""

import asyncio
import contextlib
import gc
import importlib.util
import os
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

import streamrec as sr
from streamrec._threads import ThreadPool
from tests.support.frames import flip, frames
from tests.support.shards import ID, TIGHT, ids_of, numbered, write_shards

DATA = frames(numbered(range(40)))
DAMAGED = flip(DATA, 20)
in_and_out_of_a_block = pytest.mark.parametrize("has_block", [True, False])


def open_under(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def block(stream, has_block):
    return stream if has_block else contextlib.nullcontext()


async def silence():
    yield DATA
    await asyncio.Event().wait()


def raising(error):
    def function(_):
        raise error

    return function


@pytest.mark.anyio
async def test_timeouts_without_a_block_lose_nothing(tmp_path):
    ids = write_shards(tmp_path, [40, 40])
    stream = sr.read_batches(tmp_path, ID, batch_size=8, transform=lambda batch: time.sleep(0.01) or batch)
    batches, got, timeouts = aiter(stream), [], 0
    with contextlib.suppress(StopAsyncIteration):
        while True:
            try:
                async with asyncio.timeout(timeouts % 4 * 0.001):  # The first one ends during the listing.
                    got.append(await anext(batches))
            except TimeoutError:
                timeouts += 1
    assert (ids_of(got), timeouts > 0, open_under(tmp_path)) == (ids, True, [])
    assert await anext(batches, None) is None


@in_and_out_of_a_block
@pytest.mark.parametrize("read", [sr.read_records, sr.read_batches])
@pytest.mark.anyio
async def test_an_error_is_raised_by_every_later_call(read, has_block):
    with block(stream := read(DAMAGED), has_block):
        items = iter(stream)
        for _ in range(3):
            with pytest.raises(sr.CorruptError):
                next(items, None)
    async with block(stream := read(DAMAGED), has_block):
        items = aiter(stream)
        for _ in range(3):
            with pytest.raises(sr.CorruptError):
                await anext(items, None)


@pytest.mark.parametrize("read", [sr.read_records, sr.checkpoint.read_tensors])
@pytest.mark.anyio
async def test_an_error_on_opening_is_raised_by_every_later_call(tmp_path, read):
    items, async_items = iter(read(tmp_path / "absent")), aiter(read(tmp_path / "absent"))
    for _ in range(3):
        with pytest.raises(FileNotFoundError):
            next(items, None)
        with pytest.raises(FileNotFoundError):
            await anext(async_items, None)


class Unusual(BaseException):
    pass


@in_and_out_of_a_block
@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError, Unusual])
@pytest.mark.parametrize("option", ["transform", "on_skip"])
@pytest.mark.anyio
async def test_no_exception_of_a_users_function_passes_for_the_end(option, error, has_block):
    def read():
        options = {"on_error": "skip", "on_skip": lambda _: None, option: raising(error)}
        return sr.read_batches(DAMAGED, ID, batch_size=8, **options)

    failures = (RuntimeError, Unusual, asyncio.CancelledError)
    with block(stream := read(), has_block):
        items = iter(stream)
        for _ in range(7):
            with pytest.raises(failures):
                next(items, None)
    async with block(stream := read(), has_block):
        items = aiter(stream)
        for _ in range(7):
            with pytest.raises(failures):
                await anext(items, None)


def test_a_count_is_not_cut_short_by_its_callback():
    with pytest.raises(RuntimeError, match="StopIteration"):
        sr.count_records(DAMAGED, on_error="skip", on_skip=raising(StopIteration))


@in_and_out_of_a_block
@pytest.mark.anyio
async def test_closing_a_stream_fails_the_task_that_waits_for_it(has_block):
    stream, got = sr.read_records(silence()), []

    async def consume():
        async with block(stream, has_block):
            async for record in stream:
                got.append(record)

    task = asyncio.create_task(consume())
    await until(lambda: len(got) == 40)
    await stream.aclose()
    with pytest.raises(RuntimeError, match="closed"):
        await task


@in_and_out_of_a_block
@pytest.mark.anyio
async def test_closing_a_stream_fails_the_thread_that_waits_for_it(has_block):
    stream, got = sr.read_records(silence()), []

    def consume():
        with block(stream, has_block):
            for record in stream:
                got.append(record)

    task = asyncio.create_task(asyncio.to_thread(consume))
    await until(lambda: len(got) == 40)
    stream.close()
    with pytest.raises(RuntimeError, match="closed"):
        await task


@pytest.mark.anyio
async def test_closing_a_stream_while_it_is_entered_starts_no_work(tmp_path):
    write_shards(tmp_path, [40])
    stream, tasks = sr.read_records(tmp_path), asyncio.all_tasks()
    entering = asyncio.create_task(stream.__aenter__())
    await asyncio.sleep(0)
    await stream.aclose()
    with pytest.raises(RuntimeError, match="closed"):
        await entering
    assert asyncio.all_tasks() == tasks


@pytest.mark.anyio
async def test_a_closed_iterator_does_not_look_finished():
    with contextlib.closing(iter(sr.read_records(DATA))) as items:
        next(items)
    with pytest.raises(RuntimeError, match="closed"):
        next(items, None)
    async with contextlib.aclosing(aiter(sr.read_records(DATA))) as items:
        await anext(items)
    with pytest.raises(RuntimeError, match="closed"):
        await anext(items, None)


@pytest.mark.parametrize("way", ["break", "async break", "cancel"])
@pytest.mark.anyio
async def test_a_dropped_iterator_lets_go_of_files_and_tasks_without_the_collector(tmp_path, way):
    write_shards(tmp_path, [2000] * 4)
    tasks, inside = asyncio.all_tasks(), asyncio.Event()

    async def consume():
        if way == "break":
            for _ in sr.read_records(tmp_path, **TIGHT):
                assert open_under(tmp_path)
                return inside.set()
        async for _ in sr.read_records(tmp_path, **TIGHT):
            inside.set()
            if way == "async break":
                assert open_under(tmp_path)
                return None

    gc.disable()
    try:
        task = asyncio.create_task(consume())
        await inside.wait()
        task.cancel()
        await asyncio.wait([task])
        await until(lambda: not open_under(tmp_path) and asyncio.all_tasks() == tasks)
    finally:
        gc.enable()
    assert task.cancelled() == (way == "cancel")


def test_a_stream_shows_its_source_and_state(tmp_path):
    write_shards(tmp_path, [1200])
    stream = sr.read_batches(tmp_path, ID)
    assert repr(stream) == f"<BatchStream of {tmp_path}: not started>"
    with stream:
        next(stream)
        assert repr(stream) == f"<BatchStream of {tmp_path}: open, 1,024 delivered>"
        list(stream)
    assert repr(stream) == f"<BatchStream of {tmp_path}: finished, 1,200 delivered>"
    with pytest.raises(sr.CorruptError):
        list(stream := sr.read_records(DAMAGED))
    assert repr(stream) == "<RecordStream: failed with CorruptError, 0 delivered>"


async def read_all(source, **options):
    async with sr.read_batches(source, ID, **options) as batches:
        return ids_of([batch async for batch in batches])


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.anyio
async def test_cancelled_streams_whose_transforms_hang_stop_no_other():
    release, hanging = threading.Event(), []

    def hang(batch):
        hanging.append(batch)
        release.wait()

    tasks = [asyncio.create_task(read_all(DATA, transform=hang)) for _ in range(100)]
    try:
        await until(lambda: len(hanging) == 100)
        await cancel(tasks)
        assert await asyncio.wait_for(read_all(DATA, transform=dict), 30) == list(range(40))
    finally:
        release.set()


@pytest.mark.anyio
async def test_an_abandoned_call_gives_up_its_place_in_a_bounded_pool():
    pool, begun, release = ThreadPool("test", 1), threading.Event(), threading.Event()
    hung = pool.run(lambda: begun.set() or release.wait())
    waiting = pool.run(int, "3")
    await until(begun.is_set)
    hung.cancel()
    try:
        assert await asyncio.wait_for(waiting, 30) == 3
    finally:
        release.set()


@pytest.mark.parametrize("kind", ["socket", "fifo with no writer"])
@pytest.mark.anyio
async def test_streams_on_idle_sockets_and_pipes_stop_no_other(tmp_path, kind):
    (tmp_path / "data").mkdir()
    ids = write_shards(tmp_path / "data", [40])
    with contextlib.ExitStack() as stack:
        sources, senders = [], []
        for number in range(80):
            if kind == "socket":
                ours, theirs = map(stack.enter_context, socket.socketpair())
                sources.append(stack.enter_context(ours.makefile("rb")))
                stack.callback(theirs.close)
                senders.append(lambda end=theirs: (end.sendall(DATA), end.close()))
            else:
                os.mkfifo(path := tmp_path / str(number))
                sources.append(path)
                senders.append(lambda path=path: path.write_bytes(DATA))
        idle = [asyncio.create_task(read_all(source)) for source in sources]
        for _ in range(5):
            assert await asyncio.wait_for(read_all(tmp_path / "data"), 30) == ids
        for send in reversed(senders):
            await asyncio.to_thread(send)
        assert await asyncio.gather(*idle) == [list(range(40))] * 80


SCRIPT = """
import asyncio, sys, threading, time
import streamrec as sr
{setup}
begun = threading.Event()

def transform(batch):
    begun.set()
    {work}

def read():
    return sr.read_batches(sys.argv[1], batch_size=1, transform=transform)

async def leave_a_task():
    task = asyncio.ensure_future(anext(aiter(read())))
    await asyncio.to_thread(begun.wait)

asyncio.run(leave_a_task())
begun.clear()
threading.Thread(target=list, args=[read()], daemon=True).start()
begun.wait()
"""


@pytest.mark.parametrize(
    ("setup", "work"),
    [
        ("", "time.sleep(1000)"),
        ("", "while True: pass"),
        ("import torch; x = torch.ones(300, 300)", "while True: x @ x"),
    ],
)
def test_a_script_that_ends_inside_a_transform_exits_cleanly(tmp_path, setup, work):
    if setup and importlib.util.find_spec("torch") is None:
        pytest.skip("needs PyTorch")
    write_shards(tmp_path, [100])
    command = [sys.executable, "-c", SCRIPT.format(setup=setup, work=work), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
