"""What every benchmark shares on the outside: its options, the machine, tables, targets and the JSON."""

import argparse
import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import streamrec as sr
from bench._measure import CACHE, CORES


def parse_arguments(description, names, **flags):
    """`names` are the parts that may be chosen, and `flags` further switches with their help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="of the data; targets are meant for 1")
    for flag, text in flags.items():
        parser.add_argument(f"--{flag.replace('_', '-')}", action="store_true", help=text)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown name {min(unknown)!r}: choose from {', '.join(names)}")
    if arguments.scale <= 0:
        parser.error("--scale must be above 0")
    arguments.names = arguments.names or list(names)
    return arguments


def machine():
    cpu = platform.processor() or platform.machine()
    if sys.platform == "linux" and "model name" in (info := Path("/proc/cpuinfo").read_text()):
        cpu = info.partition("model name")[2].partition(":")[2].splitlines()[0].strip()
    installed = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    packages = ("numpy", "isal", "tensorflow", "tensorflow-cpu", "pyarrow")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "hardware": f"{cpu}, {CORES} cores, {memory / 1e9:.0f} GB, {platform.system()} {platform.machine()}",
        "versions": {
            "Python": platform.python_version(),
            "streamrec": "{} ({} kernel, {})".format(sr.__version__, *sr.kernel_info()),
            **{name: installed[name] for name in packages if name in installed},
        },
    }


def results_path(suite, scale=1.0):
    return CACHE / f"scale-{scale:g}" / f"{suite}.json"


def at_least(value, target, unit="x"):
    return f"{value:.2f}{unit}", f">= {target:g}{unit}", "met" if value >= target else "MISSED"


def under(value, target, unit=""):
    return (
        f"{value:.{0 if value >= 100 else 2}f}{unit}",
        f"< {target:g}{unit}",
        "met" if value < target else "MISSED",
    )


class Report:
    """Prints rows as they are measured, and keeps the latest result of each in the suite's JSON file."""

    def __init__(self, suite, scale):
        self._path = results_path(suite, scale)
        self._about = {**machine(), "scale": scale}
        self._widths = []
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.results = json.loads(self._path.read_text())["results"] if self._path.exists() else {}
        print(self._about["hardware"])
        print(", ".join(f"{name} {version}" for name, version in self._about["versions"].items()))
        if (load := os.getloadavg()[0]) > CORES:
            print(f"The load average is {load:.1f}: other work will distort these figures.")
        print(f"Scale {scale:g}. Results go to {self._path}", flush=True)

    def table(self, title, *header, first_width=22):
        self._widths = [first_width, *(max(len(name), 10) for name in header[1:])]
        print(f"\n{title}")
        self.row(*header)

    def row(self, name, *cells):
        texts = (f"{cell:,.0f}" if isinstance(cell, int | float) else cell for cell in cells)
        aligned = (text.rjust(width) for text, width in zip(texts, self._widths[1:], strict=False))
        print(name.ljust(self._widths[0]), *aligned, sep="  ", flush=True)

    def save(self, name, result):
        self.results[name] = result
        self._path.write_text(json.dumps({**self._about, "results": self.results}, indent=1) + "\n")
