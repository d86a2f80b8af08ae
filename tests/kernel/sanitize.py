"""Run the kernel's tests under AddressSanitizer and UBSan: `python -m tests.kernel.sanitize`. Needs GCC."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.native_build import SANITIZE, SANITIZED_RUN, build_copy

TESTS = [
    "tests/kernel",
    "tests/decode/test_encode.py",
    "tests/decode/test_example.py",
    "tests/decode/test_example_wire_forms.py",
    "tests/decode/test_protobuf.py",
    "tests/decode/test_protobuf_properties.py",
    "tests/decode/test_sequence.py",
    "tests/fuzz/test_targets.py",
]
# The twin, the sinks and the other fuzz targets have nothing to sanitize. This build recycles no memory, and
# the sanitizer's own allocator can deadlock in a forked child.
SELECTION = (
    "not (python or recycled or forking or sink or protoc)"
    " and (not test_targets or example or kernel_ or protobuf)"
)
IS_SANITIZED = (
    "import pathlib; from streamrec._kernel._compiled import _parser; path = pathlib.Path(_parser.__file__);"
    "assert path.is_relative_to(pathlib.Path.cwd()) and b'__asan_init' in path.read_bytes(), path"
)


def gcc_library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as folder:
        build_copy(Path(folder), "gcc", SANITIZE)
        # The sanitizer has to see the C++ runtime from the start, or libraries that throw will crash.
        preload = f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so.6')}"
        place = {"cwd": folder, "env": {**os.environ, **SANITIZED_RUN, "LD_PRELOAD": preload}}
        subprocess.run([sys.executable, "-c", IS_SANITIZED], check=True, **place)
        # Only sys.stderr is captured, so that a report outlives the abort that follows it.
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-k", SELECTION, *TESTS]
        return subprocess.run(command, **place).returncode


if __name__ == "__main__":
    sys.exit(main())
