import importlib.util
import shutil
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
def memory(tmp_path):
    """A second copy of the extension, whose free list starts empty and is used by no other test or thread."""
    original = require_compiled()._memory
    spec = importlib.util.spec_from_file_location(original.__name__, shutil.copy(original.__file__, tmp_path))
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    assert copy is not original and copy.bytes_kept() == 0
    return copy


def test_a_block_is_recycled_only_after_its_last_view_dies(memory):
    allocate = memory.allocate
    view = allocate(3 << 20)[:10]
    address = view.ctypes.data
    view[:] = 1
    assert address % 64 == 0 and allocate(3 << 20).ctypes.data != address
    del view
    again = allocate((3 << 20) - 100)
    assert again.ctypes.data == address and again[9] == 1


def test_more_is_recycled_only_while_it_is_asked_for(memory):
    memory.keep_more(20 << 20)
    blocks = [memory.allocate(1 << 20) for _ in range(100)]
    del blocks
    kept = memory.bytes_kept()
    memory.keep_more(-20 << 20)
    assert (kept, memory.bytes_kept()) == (84 << 20, 64 << 20)


def test_recycled_memory_is_bounded_and_follows_the_sizes_in_use(memory):
    blocks = [memory.allocate(1 << 20) for _ in range(100)]
    del blocks
    assert memory.bytes_kept() == 64 << 20
    memory.allocate(7 << 20)[100] = 42
    assert memory.bytes_kept() <= 64 << 20 and memory.allocate(7 << 20)[100] == 42


def test_a_slightly_larger_recycled_block_stands_in(memory):
    address = memory.allocate(12 << 18).ctypes.data
    assert memory.allocate(10 << 18).ctypes.data == address


def test_a_new_large_block_replaces_recycled_ones_that_proved_too_small(memory):
    small, half, larger = 1 << 19, 2 << 20, 16 << 20
    blocks = [memory.allocate(size) for size in (small, half, half, half, larger)]
    del blocks
    doubled = memory.allocate(2 * half)
    assert memory.bytes_kept() == small + half + larger
    del doubled
    for size in [half, 2 * half] * 3:
        memory.allocate(size)
    assert memory.bytes_kept() == small + 3 * half + larger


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
