"""`serve`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from streamrec.cli._output import WRONG_CALL, counted, emit, note


def serve(
    path: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The pipelines and their settings.")],
    check: Annotated[bool, typer.Option("--check", help="Validate the config, and exit.")] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve metrics here, whatever the config says.")
    ] = None,
) -> None:
    """Run several followed pipelines in one process, with metrics.

    SIGTERM or Ctrl-C commits what has been written and exits.
    """
    from streamrec.daemon._config import ConfigError, load_config, parse_address
    from streamrec.daemon._daemon import Daemon, check_storage

    try:
        address = listen and parse_address(listen)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--listen") from None
    try:
        config = load_config(path)
        check_storage(config)
    except ConfigError as error:
        for problem in error.problems:
            note(f"error: {path}: {problem}")
        raise typer.Exit(WRONG_CALL) from None
    if check:
        names = ", ".join(job.name for job in config.jobs)
        emit(f"{path} is valid: {counted(len(config.jobs), 'pipeline')} ({names})")
    else:
        Daemon(dataclasses.replace(config, address=address or config.address)).run()
