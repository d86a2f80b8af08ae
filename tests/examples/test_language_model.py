import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "train_language_model.py"


@pytest.mark.timeout(900)
@pytest.mark.skipif(not find_spec("torch"), reason="needs the torch extra")
def test_three_ranks_finish_what_two_began_with_every_token_once():
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    two, three, tokens = subprocess.check_output(
        [sys.executable, SCRIPT], text=True, env=environment
    ).splitlines()
    assert two.startswith("2 ranks") and three.startswith("3 ranks")
    untrained, saved, resumed, last = map(float, re.findall(r"\d+\.\d+", two + three))
    assert untrained > 5 and max(saved, resumed) < 2.5 and last < min(saved, 1.2)
    assert re.fullmatch(r"(\d{5}) tokens: \1 once, 0 never, 0 repeatedly", tokens)
