"""Runs a module of this folder as two ranks on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def run_ranks(module, folder):
    """Each is called with its rank and the folder, and prints one line of JSON. Gives the two values."""
    processes = []
    try:
        for rank in range(2):
            environment = {
                **os.environ,
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
                "HF_HUB_OFFLINE": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "OMP_NUM_THREADS": "1",
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2"),
                "MASTER_ADDR": "127.0.0.1",
            }
            command = [sys.executable, "-m", f"tests.torch.{module}", str(rank), folder]
            with (folder / f"rank-{rank}.out").open("wb") as output:
                settings = {"stdout": output, "env": environment, "cwd": Path(__file__).parents[2]}
                processes.append(subprocess.Popen(command, **settings))
        # If one fails, the other may wait for it for ever.
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.05)
        assert statuses == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((folder / f"rank-{rank}.out").read_text().splitlines()[-1]) for rank in range(2)]
