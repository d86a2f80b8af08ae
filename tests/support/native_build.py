"""Build the kernel with other compiler flags, in a copy of the project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

SANITIZE = (
    "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -DSTREAMREC_SANITIZE"
)
SANITIZED_RUN = {
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python never frees all that it holds.
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "PYTHONMALLOC": "malloc",
    "STREAMREC_KERNEL": "compiled",
}


def _built_or_cached(folder, names):
    generated = Path(folder).name == "_compiled"
    return [name for name in names if name == "__pycache__" or (generated and name.endswith((".c", ".so")))]


def build_copy(folder, compiler, flags):
    """Copy the package and tests to `folder`, and build there whatever has changed."""
    for part in ("streamrec", "tests"):
        shutil.copytree(ROOT / part, folder / part, ignore=_built_or_cached, dirs_exist_ok=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy2(ROOT / name, folder)
    # Quicker to build than the usual flags, and reports get line numbers.
    settings = (folder / "pyproject.toml").read_text().replace('"-O3", "-g0"', '"-O1", "-g1"')
    (folder / "pyproject.toml").write_text(settings.replace("optional = true", "optional = false"))
    subprocess.run(
        [
            sys.executable,
            "-Wignore",
            "-c",
            "from setuptools import setup; setup()",
            "-q",
            "build_ext",
            "--inplace",
        ],
        cwd=folder,
        env={**os.environ, "CC": compiler, "LDSHARED": f"{compiler} -shared", "CFLAGS": flags},
        check=True,
    )
