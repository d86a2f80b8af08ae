"""`serve`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from streamrec.cli._output import WRONG_CALL, counted, emit, note


@contextlib.contextmanager
def listing_problems(path: Path) -> Iterator[None]:
    """End the command if the block finds the config wrong."""
    from streamrec.daemon._config import ConfigError

    try:
        yield
    except ConfigError as error:
        for problem in error.problems:
            note(f"error: {path}: {problem}")
        raise typer.Exit(WRONG_CALL) from None


def serve(
    path: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The pipelines and their settings.")],
    check: Annotated[bool, typer.Option("--check", help="Validate the config, and exit.")] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve metrics here, whatever the config says.")
    ] = None,
) -> None:
    """Run several followed pipelines in one process, with metrics.

    SIGHUP reloads the config. SIGTERM or Ctrl-C commits what has been written and exits.
    """
    if not check and hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    from streamrec.daemon._config import parse_address
    from streamrec.daemon._daemon import Daemon, checked_config

    try:
        address = parse_address(listen) if listen else None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--listen") from None
    with listing_problems(path):
        config = checked_config(path)
    if check:
        names = ", ".join(job.name for job in config.jobs)
        emit(f"{path} is valid: {counted(len(config.jobs), 'pipeline')} ({names})")
    else:
        Daemon(config, address).run()
