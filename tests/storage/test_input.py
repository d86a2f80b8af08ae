import asyncio
import errno
import gzip
import io
import os
import random
import threading
import time
from itertools import pairwise

import aiofiles
import anyio
import numpy as np
import psutil
import pytest

from streamrec._threads import io_pool
from streamrec.discovery._source import Source
from streamrec.storage._buffered import ReadAhead
from streamrec.storage._input import FetchBudget, FileChanged, open_input
from streamrec.storage._retry import MAX_HUNG_PER_FILE, Calls, Policy
from tests.support.storage import opened, read, until, write_files

pytestmark = pytest.mark.anyio

DATA = random.Random(0).randbytes(400_000)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def is_open(path):
    return any(file.path == str(path) for file in psutil.Process().open_files())


@pytest.mark.parametrize(
    "kind", ["cached", "mount", "bytes", "object", "aiofiles", "anyio", "web", "plain web"]
)
async def test_any_reads_and_seeks_give_the_right_bytes(kind, path, request):
    source = {"bytes": DATA, "object": io.BytesIO(DATA)}.get(kind, path)
    if kind == "mount":
        request.getfixturevalue("mount")
    elif "web" in kind:
        web = request.getfixturevalue("web")
        web.files["/a"], web.ranges, source = DATA, kind == "web", f"{web.url}/a"
    elif kind in ("aiofiles", "anyio"):
        source = await (aiofiles.open if kind == "aiofiles" else anyio.open_file)(path, "rb")
    choices = random.Random(1)
    async with opened(source) as file:
        for _ in range(80):
            step = choices.choice([0, 0, 0, 10, -10, 5000, 60_000, -200_000])
            file.seek(offset := max(0, file.position + step))
            size = choices.choice([1, 100, 5000, 70_000])
            assert await read(file, size) == DATA[offset : offset + size]
    if kind in ("aiofiles", "anyio"):
        assert not source.closed
        await (source.close() if kind == "aiofiles" else source.aclose())
    assert not is_open(path)


async def test_a_web_file_lends_the_right_bytes_without_a_copy(web):
    web.files["/a"], choices, owners = DATA, random.Random(2), []
    async with opened(f"{web.url}/a", buffer_size=16384) as file:
        while file.position < len(DATA):
            await file.fill()
            before, behind = file.position, min(choices.choice([0, 0, 10, 3000]), file.position)
            lent = file.lend(behind, behind + choices.choice([1, 5000, 70_000]))
            if lent is None:
                assert behind and file.position == before
            else:
                assert file.position > before and lent.tobytes() == DATA[before - behind : file.position]
                owners.append(lent)
    assert any(np.shares_memory(*pair) for pair in pairwise(owners))


@pytest.mark.parametrize("is_lent", [False, True])
async def test_a_tiny_piece_may_arrive_just_as_bytes_have_been_taken(is_lent):
    class Trickle(ReadAhead):
        async def _fetch(self):
            raise AssertionError("it always holds bytes")

        def _offer_room(self):  # The first moment at which the event loop can have a turn.
            self._push(self._wanted(), DATA[self._wanted() :][:100])

    file, taken = Trickle(read_ahead=1 << 20, tasks=None), []
    file._offer_room()
    for _ in range(50):
        view = bytearray(30)
        taken.append(file.lend(0, 30) if is_lent else view[: file.readinto(view)])
    assert b"".join(taken) == DATA[:1500]


async def test_the_listed_size_is_not_the_end(path, mount):
    async with opened(path) as file:
        with path.open("ab") as writer:
            writer.write(DATA)
        assert await read(file) == DATA * 2


async def test_a_mount_gets_forward_reads_that_grow_within_the_bound(path, mount):
    async with opened(path) as file:
        await read(file, 30_000)
        await anyio.sleep(0.05)
        assert 30_000 < sum(size for *_, size in mount.reads) <= 30_000 + 65536
        await read(file)
    assert [size for *_, size in mount.reads[:4]] == [4096, 16384, 32768, 32768]
    assert all(b[1] == min(a[1] + a[2], len(DATA)) for a, b in pairwise(mount.reads))


async def test_reads_on_a_thin_link_do_not_outgrow_the_deadline(path, mount):
    mount.fault = lambda name, offset: time.sleep(mount.reads[-1][2] / 15_000)
    async with opened(path, Policy(timeout=4, retries=0), read_ahead=1 << 20) as file:
        assert await read(file, 12_000) == DATA[:12_000]
    assert {size for *_, size in mount.reads} == {4096}


async def test_a_cold_file_returns_to_cached_reads(path, mount):
    mount.no_wait_error = errno.EAGAIN
    async with opened(path) as file:
        start = await read(file, 10_000)
        mount.no_wait_error = None
        assert start + await read(file) == DATA
    assert 0 < max(offset for _, offset, _ in mount.reads) < 100_000


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT])
async def test_faults_reopen_at_the_last_good_offset(path, mount, number):
    def copy_longer():
        path.unlink()
        path.write_bytes(DATA + b"more")

    retried = []
    mount.fail(number, after=100_000, times=3, first=copy_longer)
    async with opened(path, Policy(on_retry=lambda *args: retried.append(args))) as file:
        assert await read(file) == DATA + b"more"
    assert [(name, error.errno) for name, error in retried] == [(str(path), number)] * 3


@pytest.mark.parametrize(("number", "tries"), [(errno.EIO, 3), (errno.EACCES, 1)])
async def test_a_lasting_fault_comes_after_the_good_bytes(path, mount, number, tries):
    mount.fail(number, after=4096, times=99)
    async with opened(path, Policy(retries=2)) as file:
        assert await read(file, 4096) == DATA[:4096]
        with pytest.raises(OSError) as raised:
            await read(file)
    assert (raised.value.errno, raised.value.filename, len(mount.reads)) == (number, str(path), 1 + tries)


@pytest.mark.parametrize("other", [DATA[::-1], DATA[:-1], DATA[:1000] + DATA], ids=["same", "short", "long"])
async def test_a_replaced_file_is_never_mixed(path, mount, other):
    mount.fail(errno.ESTALE, after=100_000, first=lambda: path.write_bytes(other))
    async with opened(path) as file:
        with pytest.raises(FileChanged):
            await read(file)


async def test_a_file_may_be_missing_while_it_is_remounted(path, mount):
    def on_retry(name, error):
        if isinstance(error, FileNotFoundError):
            path.write_bytes(DATA)

    mount.fail(errno.ENOTCONN, after=100_000, first=path.unlink)
    async with opened(path, Policy(on_retry=on_retry)) as file:
        assert await read(file) == DATA


async def test_a_hung_read_is_left_behind_with_its_descriptor(path, mount):
    mount.hang(after=100_000)
    async with opened(path, Policy(timeout=0.2)) as file:
        assert await read(file) == DATA
    assert is_open(path)
    mount.released.set()
    await until(lambda: not is_open(path))


async def test_hung_calls_on_a_file_are_bounded(path, mount):
    mount.hang(after=0, times=99)
    async with opened(path, Policy(timeout=0.2, retries=6)) as file:
        with pytest.raises(TimeoutError, match="still hang"):
            await read(file)
    assert len(mount.reads) == MAX_HUNG_PER_FILE


async def test_hung_calls_leave_threads_for_others(mount):
    calls = (Calls(f"file {i}", 0.2).run(mount.released.wait) for i in range(60))
    assert all(isinstance(e, TimeoutError) for e in await asyncio.gather(*calls, return_exceptions=True))
    with anyio.fail_after(10):
        assert await io_pool.run(int, "3") == 3


async def test_a_file_object_is_read_from_where_it_stood_and_retried(quick_retries):
    class Flaky(io.BytesIO):
        failures = 2

        def read(self, size):
            data = super().read(size)
            if self.tell() > 9000 and self.failures:
                self.failures -= 1
                raise ConnectionResetError
            return data

    source = Flaky(DATA)
    source.seek(7)
    async with opened(source) as file:
        assert await read(file) == DATA[7:]
    assert not source.failures and not source.closed


async def test_a_decompressing_file_object():
    async with opened(gzip.open(io.BytesIO(gzip.compress(DATA)))) as file:
        assert await read(file) == DATA


async def test_an_iterable_may_reuse_its_buffer_and_give_empty_chunks():
    async def chunks():
        buffer = bytearray(5000)
        for start in range(0, len(DATA), 5000):
            buffer[:] = DATA[start : start + 5000]
            yield buffer
            yield b""

    async with opened(chunks()) as file:
        file.seek(70_000)
        assert await read(file) == DATA[70_000:]
        with pytest.raises(OSError, match="cannot go back"):
            file.seek(0)


async def test_an_iterable_is_pulled_only_so_far_and_closed_in_peace():
    pulled, tidied = 0, False

    async def endless():
        nonlocal pulled, tidied
        try:
            while True:
                pulled += 1
                yield b"x"
        finally:
            await anyio.sleep(0)
            tidied = True

    async with opened(endless()) as file:
        await file.fill()
        await until(lambda: pulled > 4096)
        await anyio.sleep(0.05)
    assert pulled <= 2 * 4096 and tidied


async def test_an_iterables_error_passes_unchanged_after_its_data():
    error = ConnectionResetError("the client left")

    async def chunks(last):
        yield b"abc"
        if last is None:
            raise error
        yield last

    async with opened(chunks(None)) as file:
        assert await read(file, 3) == b"abc"
        with pytest.raises(ConnectionResetError) as raised:
            await read(file)
    assert raised.value is error
    async with opened(chunks("text")) as file:
        with pytest.raises(TypeError, match="must give bytes"):
            await read(file)


async def test_a_pipe_gives_what_it_has_and_can_be_left():
    reader, writer = os.pipe()
    os.write(writer, b"header\nearly")
    with open(reader, "rb") as pipe:  # Closing it would wait for a read that was left behind.
        pipe.readline()
        async with opened(pipe, Policy(timeout=0.01)) as file:
            assert await read(file, 5) == b"early"
            await anyio.sleep(0.15)
            os.write(writer, b"late")
            assert await read(file, 4) == b"late"
    os.close(writer)


async def test_a_fifo_by_path(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=(DATA,), daemon=True).start()
    async with opened(fifo) as file:
        assert (await read(file), file.seekable) == (DATA, False)


async def test_a_fetch_budget_goes_to_the_files_in_order(tmp_path, mount):
    def ahead(index):
        ends = (offset + size for name, offset, size in mount.reads if name == entries[index].path)
        return min(max(ends), len(DATA)) - files[index].position

    write_files(tmp_path, "abcd", DATA)
    entries, budget = await Source(tmp_path).list(Policy()), FetchBudget(160_000)
    async with anyio.create_task_group() as tasks:
        options = {"buffer_size": 4096, "read_ahead": 40_000, "tasks": tasks, "budget": budget}
        files = [await open_input(entry, Policy(), **options) for entry in entries]
        for file in files:
            await file.fill()
        await until(lambda: ahead(0) > 60_000)
        assert max(map(ahead, (1, 2, 3))) <= 10_000
        assert await read(files[0], 390_000) == DATA[:390_000]
        await until(lambda: ahead(1) > 55_000)
        assert sum(map(ahead, range(4))) <= 160_000
        await files[0].aclose()
        for file in files[:0:-1]:  # Out of order they are slower, and never stuck.
            assert await read(file) == DATA
            await file.aclose()
    assert not budget.inputs
