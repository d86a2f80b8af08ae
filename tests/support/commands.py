"""Running the `streamrec` command."""

import contextlib
import json
import subprocess
import sys

from typer.testing import CliRunner

from streamrec.cli._main import app

COMMAND = [sys.executable, "-m", "streamrec"]


def run(*arguments, status=0):
    """Run in this process, which is quick. The result has `stdout` and `stderr`."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def run_process(*arguments, status=0, **settings):
    """Run as a real process. Its output is bytes."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    result = subprocess.run([*COMMAND, *map(str, arguments)], **pipes | settings)
    assert result.returncode == status, result.stderr
    assert b"Traceback" not in (result.stderr or b"")
    return result


@contextlib.contextmanager
def start(*arguments, **settings):
    """A real process, which does not outlive the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | settings) as process:
        try:
            yield process
        finally:
            process.kill()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
