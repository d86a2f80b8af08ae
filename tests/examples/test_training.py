import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_model_learns(framework):
    if not all(map(importlib.util.find_spec, (framework, "simplejpeg"))):
        pytest.skip(f"needs {framework} and the images extra")
    # On Linux, JAX would otherwise look for a TPU.
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, EXAMPLES / f"train_{framework}.py"]
    lines = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert float(lines[0].split()[-1]) < 0.6
    assert lines[-1].startswith("epoch 2: 1600 images")
    assert float(lines[-1].split()[-1]) > 0.95
