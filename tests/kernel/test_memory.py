import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.kernels import require_compiled


@pytest.mark.parametrize("size", [0, 1, 511, 512, 513, 100_000, 1 << 20, (32 << 20) + 1])
def test_allocate(kernel, size):
    array = kernel.allocate(size)
    assert array.shape == (size,) and array.dtype == "uint8" and array.flags.writeable
    array[:] = 7
    assert not (array - 7).any()


def test_impossible_sizes(kernel):
    with pytest.raises(ValueError):
        kernel.allocate(-1)
    with pytest.raises(MemoryError):
        kernel.allocate(1 << 60)


@pytest.fixture
def compiled():
    gc.collect()  # Else the garbage of earlier tests may reach the free list midway.
    return require_compiled()


def test_a_block_is_recycled_only_after_its_last_view_dies(compiled):
    allocate = compiled.allocate
    view = allocate(3 << 20)[:10]
    address = view.ctypes.data
    view[:] = 1
    assert address % 64 == 0 and allocate(3 << 20).ctypes.data != address
    del view
    again = allocate((3 << 20) - 100)
    assert again.ctypes.data == address and again[9] == 1


def test_more_is_recycled_only_while_it_is_asked_for(compiled):
    compiled.keep_more(20 << 20)
    blocks = [compiled.allocate(1 << 20) for _ in range(100)]
    del blocks
    kept = compiled.bytes_kept()
    compiled.keep_more(-20 << 20)
    # Slightly larger blocks that other tests have left may stand in, so the totals are not exact.
    assert 82 << 20 < kept <= 84 << 20 and 62 << 20 < compiled.bytes_kept() <= 64 << 20


def test_recycled_memory_is_bounded_and_follows_the_sizes_in_use(compiled):
    blocks = [compiled.allocate(1 << 20) for _ in range(100)]
    del blocks
    assert 62 << 20 < compiled.bytes_kept() <= 64 << 20
    compiled.allocate(7 << 20)[100] = 42
    assert compiled.bytes_kept() <= 64 << 20 and compiled.allocate(7 << 20)[100] == 42


def test_a_slightly_larger_recycled_block_stands_in(compiled):
    held = [compiled.allocate(size << 18) for size in (10, 12) for _ in range(30)]  # It empties both shelves.
    address = compiled.allocate(12 << 18).ctypes.data
    assert compiled.allocate(10 << 18).ctypes.data == address
    del held


def test_threads_never_share_a_block(kernel):
    def churn(mark):
        for _ in range(300):
            block = kernel.allocate(50_000)
            block[:] = mark
            if kernel.crc32c(block) != kernel.crc32c(bytes([mark]) * 50_000):
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, range(4)))


def test_forking_while_other_threads_decode():
    script = """
import os, signal, threading, streamrec as sr
from streamrec.decode._example import ExampleDecoder
payloads = sr.encode_examples({str(i): list(range(100)) for i in range(30)})
decoder = ExampleDecoder(None)
done = threading.Event()
def work():
    while not done.is_set():
        decoder._decode(payloads)
thread = threading.Thread(target=work)
thread.start()
codes = []
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(decoder._decode(payloads)["7"].values.sum() != 4950))
    codes.append(os.waitpid(child, 0)[1])
done.set()
thread.join()
assert not any(codes)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
