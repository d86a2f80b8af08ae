"""Install the committed tree as users do, outside the checkout, and run the main job in each install.

python -m tests.installs [PYTHON ...]

This interpreter gets a wheel that is built from the sdist, a git URL, and the sdist with no compiler.
Each other one gets a wheel.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def make_environment(python, folder):
    run(python, "-m", "venv", folder)
    return folder / "bin" / "python"


def check(python, label, target, scratch, kernel="compiled", **variables):
    pip = python, "-m", "pip"
    run(*pip, "uninstall", "--yes", "streamrec")
    # Without --no-cache-dir, pip would reuse the wheel that it built for an earlier check.
    run(*pip, "install", "--no-cache-dir", target, env=os.environ | variables, cwd=scratch)
    run(*pip, "install", "safetensors")  # The demo reads its result back with it.
    demo = run(python, scratch / "clone" / "examples" / "demo.py", cwd=scratch)
    version = run(python.with_name("streamrec"), "--version", cwd=scratch)
    assert "Ingested 200,000 records" in demo.stdout, demo.stdout
    assert f"the {kernel} kernel" in demo.stdout, demo.stdout
    assert kernel in version.stdout, version.stdout
    assert ("Warning" in demo.stderr) == (kernel == "python"), demo.stderr
    print(f"{run(python, '--version').stdout.strip()}, {label}: runs on the {kernel} kernel", flush=True)


def main(other_pythons):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run("git", "clone", ROOT, scratch / "clone")
        run(sys.executable, "-m", "build", "--outdir", scratch / "dist", scratch / "clone")
        (wheel,), (sdist,) = scratch.glob("dist/*.whl"), scratch.glob("dist/*.tar.gz")
        python = make_environment(sys.executable, scratch / "venv")
        check(python, "wheel from the sdist", wheel, scratch)
        check(python, "git URL", f"git+{(scratch / 'clone').as_uri()}", scratch)
        check(python, "no compiler", sdist, scratch, kernel="python", CC="/nonexistent/cc")
        for number, other in enumerate(other_pythons):
            python = make_environment(other, scratch / f"venv-{number}")
            run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch / f"dist-{number}", sdist)
            check(python, "wheel", *scratch.glob(f"dist-{number}/*.whl"), scratch)


if __name__ == "__main__":
    main(sys.argv[1:])
