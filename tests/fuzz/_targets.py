"""A target is a module here with `check(data)`, which raises on a bug, and `seeds()`.

It may set `QUICK_RUNS`, the number of mutations that pytest tries, and `NATIVE = True` to be fuzzed on
a kernel that is built with sanitizers and coverage.
"""

import importlib
from pathlib import Path

NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if not path.name.startswith(("_", "test_"))
)


def load(name):
    return importlib.import_module(f"tests.fuzz.{name}")
