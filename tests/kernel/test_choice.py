import os
import subprocess
import sys

import pytest

from tests.support.kernels import require_compiled

REPORT = "import streamrec as sr; sr.encode_examples({'a': [1]}); print(*sr.kernel_info())"
UNBUILT = "import sys; sys.modules['streamrec._kernel._compiled._cpu'] = None; "


def run(script=REPORT, **variables):
    environment = {**os.environ, "STREAMREC_KERNEL": "", "STREAMREC_CPU": "", **variables}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def test_the_best_path_is_chosen_unless_one_is_forced():
    assert run().stdout == f"compiled {require_compiled().cpu_paths()[0]}\n"
    assert run(STREAMREC_CPU="portable").stdout == "compiled portable\n"
    assert "this CPU runs only" in run(STREAMREC_CPU="mmx").stderr


@pytest.mark.parametrize(("wanted", "warnings"), [("", 1), ("python", 0)])
def test_a_missing_kernel_warns_once_unless_the_twin_was_asked_for(wanted, warnings):
    result = run(UNBUILT + REPORT, STREAMREC_KERNEL=wanted)
    assert result.stdout == "python portable\n"
    assert result.stderr.count("compiled kernel is missing") == warnings


def test_a_wish_that_cannot_be_met_is_an_error():
    assert "ModuleNotFoundError" in run(UNBUILT + REPORT, STREAMREC_KERNEL="compiled").stderr
    assert "must be 'compiled' or 'python'" in run(STREAMREC_KERNEL="fast").stderr
