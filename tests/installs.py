"""Install the committed tree as users do, outside the checkout, and run the main job in each install.

python -m tests.installs [PYTHON ...]

This interpreter gets a wheel, the sdist and a git URL, each with no extras and with `all`, and then the sdist
with no compiler. Each other one gets a wheel.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Uses or imports what each extra of `all` brings.
WITH_EXTRAS = """
import tempfile
import imagecodecs, numpy, obstore, prometheus_client, simplejpeg
import streamrec as sr

with tempfile.TemporaryDirectory() as folder:
    image = simplejpeg.encode_jpeg(numpy.zeros((8, 8, 3), "uint8"))
    files = sr.write_examples({"id": [1, 2], "image": [image, image]}, f"{folder}/records")
    assert sr.read_table(files, {"image": sr.Image()}).num_rows == 2
    sink = sr.sinks.Delta(f"{folder}/table")
    assert sr.ingest_blocking(files, sink, {"id": sr.Fixed("int64")}).rows_written == 2
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def make_environment(python, folder):
    run(python, "-m", "venv", folder)
    run(folder / "bin" / "python", "-m", "pip", "install", "pip>=25.1")
    return folder / "bin" / "python"


def check(python, label, target, scratch, kernel="compiled", **variables):
    pip = python, "-m", "pip"
    run(*pip, "uninstall", "--yes", "streamrec")
    # pip reuses the wheels that it has built. With a cache for each label, each route compiles just once.
    cache = scratch / "pip-cache" / label
    run(*pip, "install", "--cache-dir", cache, target, env=os.environ | variables, cwd=scratch)
    run(*pip, "install", "safetensors")  # The demo reads its result back with it.
    demo = run(python, scratch / "clone" / "examples" / "demo.py", cwd=scratch)
    version = run(python.with_name("streamrec"), "--version", cwd=scratch)
    assert "Ingested 200,000 records" in demo.stdout, demo.stdout
    assert f"the {kernel} kernel" in demo.stdout, demo.stdout
    assert kernel in version.stdout, version.stdout
    assert ("Warning" in demo.stderr) == (kernel == "python"), demo.stderr
    if str(target).startswith("streamrec[all]"):
        run(python, "-c", WITH_EXTRAS, cwd=scratch)
        label += " with all extras"
    print(f"{run(python, '--version').stdout.strip()}, {label}: runs on the {kernel} kernel", flush=True)


def main(other_pythons):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run("git", "clone", ROOT, scratch / "clone")
        run(sys.executable, "-m", "build", "--outdir", scratch / "dist", scratch / "clone")
        (wheel,), (sdist,) = scratch.glob("dist/*.whl"), scratch.glob("dist/*.tar.gz")
        python = make_environment(sys.executable, scratch / "venv")
        python_with_extras = make_environment(sys.executable, scratch / "venv-all")
        commit = run("git", "rev-parse", "HEAD", cwd=scratch / "clone").stdout.strip()
        git_url = f"git+{(scratch / 'clone').as_uri()}@{commit}"
        for label, url in {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git URL": git_url}.items():
            check(python, label, f"streamrec @ {url}", scratch)
            check(python_with_extras, label, f"streamrec[all] @ {url}", scratch)
        check(python, "no compiler", sdist, scratch, kernel="python", CC="/nonexistent/cc")
        for number, other in enumerate(other_pythons):
            python = make_environment(other, scratch / f"venv-{number}")
            run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch / f"dist-{number}", sdist)
            check(python, "wheel", *scratch.glob(f"dist-{number}/*.whl"), scratch)


if __name__ == "__main__":
    main(sys.argv[1:])
