"""The readers' options as flags, declared once for all commands that read records."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer

import streamrec
from streamrec.cli._output import WRONG_CALL, describe_error, fail, note

if TYPE_CHECKING:
    from streamrec import Skip

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SRC", help="Files, globs, folders, name@N, URLs, or - for stdin."),
]
SchemaFlag = Annotated[
    str | None,
    typer.Option("--schema", metavar="FILE", help="Decode with this output of `schema --json`."),
]


def parse_size(text: str) -> int:
    """A number of bytes: 4096, 64MB, 1.5GiB. A bare K, M, G or T is binary."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([kmgt])(i?b?)|b)?", str(text).strip().lower())
    if match is None or ("." in match[1] and not match[2]):
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 64MB or 1GiB")
    base = 1000 if match[3] == "b" else 1024
    return int(Decimal(match[1]) * base ** " kmgt".index(match[2] or " "))


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+) ?[/,] ?([0-9]+)", text.strip())
    if match is None:
        raise typer.BadParameter(f"{text!r} is not INDEX/COUNT, such as 0/4")
    return int(match[1]), int(match[2])


def size_option(help_text: str, *names: str) -> Any:
    """A flag that takes a size."""
    return typer.Option(*names, parser=parse_size, metavar="SIZE", show_default=False, help=help_text)


MaxTensorSizeFlag = Annotated[
    int | None, size_option("With a --schema of tensors or events: bound on values that are filled in.")
]


def _flag(kind: Any, metavar: str, help_text: str, **settings: Any) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=help_text, **settings)]


# Each is None unless given, so that the defaults are the library's.
_FLAGS: dict[str, Any] = {
    "compression": _flag(str, "CODEC", "The input's codec. By default it is told from the content."),
    "offset": Annotated[
        int | None, size_option("Start at the frame at this uncompressed offset (one file).")
    ],
    "skip": _flag(int, "N", "Leave out the first N records."),
    "limit": _flag(int, "N", "Read at most N records."),
    "shard": _flag(str, "INDEX/COUNT", "Read one of COUNT disjoint parts, from 0.", parser=_parse_shard),
    "verify": Annotated[
        bool | None, typer.Option("--verify/--no-verify", help="Check payload CRCs (default).")
    ],
    "on_error": _flag(
        str,
        "raise|skip|skip_file",
        "At damage: stop, skip it, or skip the file's rest. Default: raise; in verify, skip.",
    ),
    "max_errors": _flag(int, "N", "Stop after more than N skips."),
    "include": _flag(list[str], "GLOB", "In folders, read only names that match. May be repeated."),
    "exclude": _flag(list[str], "GLOB", "In folders, leave out these names as well as the usual ones."),
    "max_record_size": Annotated[int | None, size_option("Refuse larger records. Default: 1GiB.")],
    "max_bytes": Annotated[int | None, size_option("Refuse more input than this, after inflating.")],
    "memory_limit": Annotated[
        int | None, size_option("Bound on data that has been read but not used. Default: 256MiB.")
    ],
    "buffer_size": Annotated[int | None, size_option("Size of one read.")],
    "max_open_files": _flag(int, "N", "Bound on open input files."),
    "workers": _flag(int, "N", "Threads that inflate, check and decode. Default: one a core."),
    "ordered": Annotated[
        bool | None, typer.Option("--ordered/--no-ordered", help="Keep file order (default).")
    ],
    "io_timeout": _flag(float, "SECONDS", "Deadline for one storage call."),
    "io_retries": _flag(int, "N", "Retries of a failing storage call."),
    "follow": Annotated[bool | None, typer.Option("--follow", help="Keep reading new and growing files.")],
    "poll_interval": _flag(float, "SECONDS", "With --follow: the time between looks for new data."),
    "tail_timeout": _flag(float, "SECONDS", "With --follow: report a record left unfinished for this long."),
}
FLAG_NAMES = tuple(_FLAGS)
FOLLOWING = ("follow", "poll_interval", "tail_timeout")


def reader_flags(*, without: tuple[str, ...] = FOLLOWING) -> Callable[[Callable[..., None]], Any]:
    """Give a command the readers' flags. It gets those that were used as its parameter `options`."""
    names = [name for name in _FLAGS if name not in without]

    def decorate(command: Callable[..., None]) -> Any:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            if arguments["sources"].count("-") > 1:
                fail("- is given twice, and stdin can be read only once", WRONG_CALL)
            given = {name: arguments.pop(name) for name in names}
            options = {name: value for name, value in given.items() if value is not None and value != []}
            command(options={"stats": streamrec.Stats(), "on_skip": _note_skip, **options}, **arguments)

        own = inspect.signature(command, eval_str=True).parameters
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [p.replace(kind=keyword) for name, p in own.items() if name != "options"]
        parameters += [
            inspect.Parameter(name, keyword, default=None, annotation=_FLAGS[name]) for name in names
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _note_skip(skip: Skip) -> None:
    note(f"skipped {skip}")


def decoder_from(schema: str | None, max_tensor_size: int | None) -> Any:
    """The decoder that `--schema` names."""
    try:
        decoder: Any = None if schema is None else streamrec.load_schema(schema)
    except (OSError, ValueError) as error:
        fail(f"--schema {describe_error(error)}", WRONG_CALL)
    if max_tensor_size is not None:
        if not hasattr(decoder, "max_tensor_size"):
            fail("--max-tensor-size needs a --schema of tensors or events", WRONG_CALL)
        decoder.max_tensor_size = max_tensor_size
    return decoder
