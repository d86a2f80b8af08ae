"""The `streamrec` command: finds the subcommand, and turns failures into one line and an exit code."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import streamrec
from streamrec import Error, MissingExtraError
from streamrec.cli._output import BAD_DATA, WRONG_CALL, describe_error, emit, fail, flush, note

# A command's module is imported only when it runs, or for the help page.
_COMMANDS = {
    "count": "_check:count",
    "verify": "_check:verify",
    "head": "_show:head",
    "cat": "_show:cat",
    "schema": "_schema:schema",
    "profile": "_profile:profile",
    "index": "_index:index",
    "convert": "_convert:convert",
    "ingest": "_ingest:ingest",
    "serve": "_serve:serve",
    "replay": "_replay:replay",
    "status": "_status:status",
    "ckpt": "_ckpt:app",
    "graph": "_graph:app",
    "ops": "_ops:app",
}
_STYLE: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 110},
}


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = dict.fromkeys(_COMMANDS, self)  # Typer suggests these names for a mistyped one.

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _COMMANDS:
            return None
        module, attribute = _COMMANDS[cmd_name].split(":")
        command = getattr(importlib.import_module(f"streamrec.cli.{module}"), attribute)
        holder = typer.Typer(**_STYLE)
        if isinstance(command, typer.Typer):
            holder.add_typer(command, name=cmd_name)
        else:
            holder.command(cmd_name)(command)
        return typer.main.get_group(holder).commands[cmd_name]

    def invoke(self, ctx: Any) -> Any:
        try:
            result = super().invoke(ctx)
            flush()
            return result
        except MissingExtraError as error:
            fail(describe_error(error), WRONG_CALL)
        except (Error, OSError, MemoryError) as error:
            fail(describe_error(error), BAD_DATA)
        except ValueError as error:  # How the library refuses arguments.
            fail(describe_error(error), WRONG_CALL)
        finally:
            with contextlib.suppress(typer.Exit, OSError):
                flush()


class _Notes(logging.Handler):
    """Shows the library's warnings as this command's own."""

    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


app = typer.Typer(cls=_Commands, no_args_is_help=True, **_STYLE)


def _show_version(wanted: bool) -> None:
    if wanted:
        info = streamrec.kernel_info()
        emit(f"streamrec {streamrec.__version__} (kernel: {info.kernel}, cpu: {info.cpu})")
        flush()
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version, kernel and CPU path."
        ),
    ] = False,
) -> None:
    """Read, check and convert TFRecord files and TensorFlow's model files, without TensorFlow."""


def _stand_in_for_closed_streams() -> None:
    """Python makes a closed stream None. With these, using stdin or stdout is an ordinary OSError."""
    if sys.stdin is None:
        sys.stdin = os.fdopen(os.open(os.devnull, os.O_WRONLY), "r")
    if sys.stdout is None:
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    if sys.stderr is None:
        sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")


def main() -> None:
    """Run the command line."""
    _stand_in_for_closed_streams()
    if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        # Under PYTHONUNBUFFERED, Python drops the rest of a write that the disk takes only in part.
        sys.stdout = open(sys.stdout.fileno(), "w", 1, sys.stdout.encoding, closefd=False)  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Only for want of another handler, so that `serve` can set up its own logs.
    logging.lastResort = _Notes(logging.WARNING)
    try:
        app(prog_name="streamrec")
    except OSError as error:  # From --help or --version, which print before any command runs.
        note(f"error: {describe_error(error)}")
        with contextlib.suppress(typer.Exit, OSError):
            flush()
        sys.exit(BAD_DATA)
