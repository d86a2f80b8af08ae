"""python -m tests.soak [KILLS] [SEED]"""

import logging
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.soak.run import soak

if __name__ == "__main__":
    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(1 << 32)
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"seed {seed}, in {folder}, which stays if a check fails", flush=True)
    logging.basicConfig(level=logging.ERROR)
    began = time.monotonic()
    for name, figure in soak(folder, kills, seed).items():
        print(f"{name}: {figure}")
    shutil.rmtree(folder)
    print(f"every record is in the output or the dead letters once, after {time.monotonic() - began:.0f} s")
