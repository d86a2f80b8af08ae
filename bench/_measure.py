"""Running a measurement in a process of its own, and the one timing rule that every contender gets.

Other environments import this, so it needs only the standard library.
"""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache" / "bench"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

_LEAST_PASSES = 3
_LEAST_SECONDS = 2.0


def in_subprocess(function, *arguments, python=sys.executable, launcher=(), stdout=subprocess.DEVNULL):
    """Call a module-level function in a new interpreter. Arguments and result travel as JSON."""
    module = sys.modules[function.__module__].__spec__.name
    with tempfile.TemporaryDirectory() as folder:
        call, result = Path(folder, "call.json"), Path(folder, "result.json")
        call.write_text(json.dumps([module, function.__name__, arguments]))
        finished = subprocess.run(
            [*launcher, python, "-m", "bench._measure", call, result],
            cwd=ROOT,
            env={"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ},
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
        if not result.exists():
            raise RuntimeError(f"{module}.{function.__name__} failed:\n{finished.stderr[-4000:]}")
        return json.loads(result.read_text())


def peak_mb():
    """This process's peak resident memory."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage also counts the parent's memory from before exec.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def best_pass(one_pass, rows, before=lambda: None, least_seconds=_LEAST_SECONDS):
    """The best of at least 3 passes and 2 seconds. Each pass returns its row count, which must be `rows`."""
    times = []
    while len(times) < _LEAST_PASSES or sum(times) < least_seconds:
        before()
        started = time.perf_counter()
        counted = one_pass()
        times.append(time.perf_counter() - started)
        if counted != rows:
            raise AssertionError(f"a pass gave {counted} rows, not {rows}")
    return {"seconds": min(times), "rate": rows / min(times), "passes": len(times), "peak_mb": peak_mb()}


def in_turns(passes, rounds=4):
    """`best_pass` of each function and row count, taken in turns so that all meet the same noise."""
    turns = [[best_pass(run, rows, least_seconds=0.5) for run, rows in passes] for _ in range(rounds)]
    return [max(results, key=lambda result: result["rate"]) for results in zip(*turns, strict=True)]


if __name__ == "__main__":
    _module, _name, _arguments = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps(getattr(importlib.import_module(_module), _name)(*_arguments)))
