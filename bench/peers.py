"""The main workloads against NVIDIA DALI, tfx-bsl and the `tfrecord` package, each in its own environment."""

import subprocess
import sys
from pathlib import Path

import streamrec as sr
from bench import _ours, _peers
from bench._measure import CACHE, in_subprocess
from bench._report import Report, at_least, parse_arguments
from bench._workloads import MAIN, prepare

# The reader, and what pip installs, the package first. DALI's sdist would download from outside the index.
PEERS = {
    "dali": (_peers.dali, ["nvidia-dali-cuda120", "numpy", "--only-binary", ":all:"]),
    "tfx-bsl": (_peers.tfx_bsl, ["tfx-bsl"]),
    "tfrecord": (_peers.tfrecord, ["tfrecord"]),
}


def environment(name):
    """The interpreter of a peer's environment, made on first use. None if pip cannot install the peer."""
    folder = CACHE.with_name("peers") / name
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        print(f"Installing {name} into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = subprocess.run(
            [python, "-m", "pip", "install", *PEERS[name][1]], capture_output=True, text=True
        )
        if pip.returncode:
            print(f"{name} is left out, because pip cannot install it:\n{pip.stderr[-1000:]}")
            return None
        installed.write_text(in_subprocess(_peers.version, PEERS[name][1][0], python=python))
    print(name, installed.read_text())
    return python


def _with_text_indexes(job):
    indexes = [f"{path}.idx" for path in job["paths"]]
    for path, index in zip(job["paths"], indexes, strict=True):
        if not Path(index).exists():
            sr.write_index(path, index, format="dali")
    return {**job, "indexes": indexes}


def main():
    arguments = parse_arguments(__doc__, MAIN)
    report = Report("peers", arguments.scale)
    pythons = {name: python for name in PEERS if (python := environment(name))}
    if not pythons:
        sys.exit("No peer could be installed.")
    jobs = prepare(arguments.names, arguments.scale)
    report.table(
        "Records a second", "workload", "streamrec", *pythons, "of the best", "target", "", first_width=11
    )
    for name, job in jobs.items():
        result = {"streamrec": in_subprocess(_ours.read, job)}
        for peer, python in pythons.items():
            if peer == "dali" and job["compression"]:
                continue
            given = _with_text_indexes(job) if peer == "dali" else job
            result[peer] = in_subprocess(PEERS[peer][0], given, python=python)
            result[peer]["version"] = (python.parent.parent / "installed").read_text()
        report.save(name, result)
        ours = result["streamrec"]["rate"]
        rates = [result[peer]["rate"] for peer in pythons if peer in result]
        cells = [result[peer]["rate"] if peer in result else "cannot read" for peer in pythons]
        report.row(name, ours, *cells, *(at_least(ours / max(rates), 1) if rates else ()))


if __name__ == "__main__":
    main()
