"""Coverage-guided fuzzing: `python -m tests.fuzz TARGET SECONDS`, or `TARGET FILE` to replay a finding.

Needs atheris, and Clang for the kernel's targets. Inputs and findings are kept in .cache/fuzz/TARGET/.
"""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import atheris

from tests.fuzz._targets import NAMES, load
from tests.support.native_build import ROOT, SANITIZED_RUN, build_copy


def run_on_instrumented_kernel(name, argument, folder):
    copy = ROOT / ".cache/fuzz/_kernel"
    build_copy(copy, "clang", "-fsanitize=address,fuzzer-no-link -DSTREAMREC_SANITIZE")
    preload = str(Path(atheris.path(), "asan_with_fuzzer.so"))
    environment = {**os.environ, **SANITIZED_RUN, "LD_PRELOAD": preload, "FUZZ_FOLDER": str(folder)}
    del environment[
        "PYTHONMALLOC"
    ]  # Several times slower, and the targets put their inputs in numpy's memory.
    return subprocess.run(
        [sys.executable, "-m", "tests.fuzz", name, argument], cwd=copy, env=environment
    ).returncode


def fuzz(name, target, seconds, folder):
    inputs = folder / "inputs"
    inputs.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (inputs / f"seed-{number}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        "-timeout=30",
        "-print_final_stats=1",
        f"-artifact_prefix={folder}/",
    ]
    atheris.Setup([name, *options, str(inputs)], target.check)
    atheris.Fuzz()


def main():
    if len(sys.argv) != 3 or sys.argv[1] not in NAMES:
        return f"{__doc__}\nTargets: {' '.join(NAMES)}"
    name, argument = sys.argv[1:]
    folder = Path(os.environ.get("FUZZ_FOLDER", ROOT / ".cache/fuzz" / name))
    on_instrumented_kernel = "FUZZ_FOLDER" in os.environ
    # There the compiled code guides the search, and tracing the twin would only slow it.
    with nullcontext() if on_instrumented_kernel else atheris.instrument_imports(include=["streamrec"]):
        target = load(name)
        if getattr(target, "NATIVE", False) and not on_instrumented_kernel:
            argument = argument if argument.isdigit() else os.path.abspath(argument)
            return run_on_instrumented_kernel(name, argument, folder)
        if not argument.isdigit():
            return target.check(Path(argument).read_bytes())
        return fuzz(name, target, argument, folder)  # Inside the block, since modules load on first use.


if __name__ == "__main__":
    sys.exit(main())
