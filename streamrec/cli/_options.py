"""The readers' options as flags, made from the table of options for all commands that read records."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

import streamrec
from streamrec._checks import parse_size
from streamrec._options import TABLE, Scope, names_in
from streamrec.cli._output import WRONG_CALL, describe_error, fail, note
from streamrec.storage._settings import StorageOptions
from streamrec.storage._urls import checked_location

if TYPE_CHECKING:
    from streamrec import Skip, Stats

_LEFT_OUT_SHOWN = 5

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SRC", help="Files, globs, folders, name@N, URLs, or - for stdin."),
]
SchemaFlag = Annotated[
    str | None,
    typer.Option("--schema", metavar="FILE", help="Decode with this output of `schema --json`."),
]


def _parser(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Show the reason why `parse` refuses a text, which typer would drop."""

    def parser(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


def size_option(help_text: str, *names: str) -> Any:
    """A flag that takes a size."""
    return typer.Option(
        *names, parser=_parser(parse_size), metavar="SIZE", show_default=False, help=help_text
    )


MaxTensorSizeFlag = Annotated[
    int | None, size_option("With a --schema of tensors or events: bound on values that are filled in.")
]


def storage_flag(spelling: str, purpose: str) -> Any:
    """A flag that is given once for each of `storage_options`. `storage_options_of` takes its values."""
    help_text = f"For {purpose}: such as profile=work, region=eu-west-1 or anonymous=true. May be repeated."
    return Annotated[list[str] | None, typer.Option(spelling, metavar="KEY=VALUE", help=help_text)]


def storage_options_of(pairs: list[str] | None) -> dict[str, str] | None:
    if not pairs:
        return None
    if not all("=" in pair for pair in pairs):
        fail("a storage option is written KEY=VALUE", WRONG_CALL)  # What was given may be a secret.
    options = dict(pair.split("=", 1) for pair in pairs)
    try:
        StorageOptions.of(options)
    except TypeError as error:
        fail(str(error), WRONG_CALL)
    return options


def reaches_urls(*names: str, flag: str = "--storage-option") -> Callable[[Callable[..., None]], Any]:
    """Give a command a flag for the `storage_options` of its arguments `names`, which then carry them."""
    own_name = flag.strip("-").replace("-", "_")

    def decorate(command: Callable[..., None]) -> Any:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            options = storage_options_of(arguments.pop(own_name))

            def locate(given: str | list[str]) -> object:
                return (
                    checked_location(given, options) if isinstance(given, str) else list(map(locate, given))
                )

            located = {name: locate(arguments[name]) for name in names if arguments[name]}
            command(**arguments | located)

        annotation = storage_flag(flag, "--to, if it is a URL" if names == ("to",) else "URLs")
        return _with_flags(run, command, {own_name: annotation})

    return decorate


def _with_flags(run: Callable[..., None], command: Callable[..., None], flags: dict[str, Any]) -> Any:
    """Show `run` to typer with the parameters of `command`, less `options`, and with `flags`."""
    own = inspect.signature(command, eval_str=True).parameters
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [p.replace(kind=keyword) for name, p in own.items() if name != "options"]
    parameters += [inspect.Parameter(name, keyword, default=None, annotation=a) for name, a in flags.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(name: str) -> Any:
    """The annotation that makes an option a flag. It is None unless given, so the library's default holds."""
    row = TABLE[name]
    if dict in row.kind.types:
        return storage_flag("--storage-option", "sources that are URLs")
    kind, help_text, spelling = row.kind, row.help, "--" + name.replace("_", "-")
    value_type: Any = kind.types[0]
    if value_type is bool and row.default:
        spelling += f"/--no-{spelling[2:]}"
        help_text += " On by default."
    elif kind.parse:
        value_type = str
    elif value_type is list:
        value_type = list[str]
        help_text += " May be repeated."
    if row.default and kind.metavar == "SIZE":
        help_text += (
            f" Default: {row.default >> 20}MiB."
            if row.default < 1 << 32
            else f" Default: {row.default >> 30}GiB."
        )
    elif row.default and isinstance(row.default, int | float) and value_type is not bool:
        help_text += f" Default: {row.default}."
    parser = _parser(kind.parse) if kind.parse else None
    option = typer.Option(spelling, metavar=kind.metavar, help=help_text, parser=parser, show_default=False)
    return Annotated[value_type | None, option]


FLAG_NAMES = tuple(name for name, row in TABLE.items() if row.is_flag)
FOLLOWING = ("follow", "poll_interval", "tail_timeout")


def reader_flags(
    *, without: tuple[str, ...] = FOLLOWING, scopes: tuple[Scope, ...] = ("read",)
) -> Callable[[Callable[..., None]], Any]:
    """Give a command the readers' flags. It gets those that were used as its parameter `options`."""
    names = [name for name in names_in(*scopes) if name in FLAG_NAMES and name not in without]

    def decorate(command: Callable[..., None]) -> Any:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            if arguments["sources"].count("-") > 1:
                fail("- is given twice, and stdin can be read only once", WRONG_CALL)
            given = {name: arguments.pop(name) for name in names}
            options = {name: value for name, value in given.items() if value is not None and value != []}
            if "storage_options" in options:
                options["storage_options"] = storage_options_of(options["storage_options"])
            stats = streamrec.Stats()
            try:
                command(options={"stats": stats, "on_skip": _note_skip, **options}, **arguments)
            finally:
                _note_left_out(stats)

        return _with_flags(run, command, {name: _flag(name) for name in names})

    return decorate


def _note_left_out(stats: Stats) -> None:
    if stats.files_left_out:
        shown = list(stats.left_out)[:_LEFT_OUT_SHOWN]
        more = f" and {rest:,} more" if (rest := stats.files_left_out - len(shown)) else ""
        note(f"note: left out {', '.join(shown)}{more}. --include reads such files")


def _note_skip(skip: Skip) -> None:
    note(f"skipped {skip}")


def decoder_from(schema: str | None, max_tensor_size: int | None, protobuf: Any = None) -> Any:
    """The decoder that `--schema` names, or else the one of `--proto`."""
    if schema is not None and protobuf is not None:
        fail("--schema and --proto cannot go together", WRONG_CALL)
    try:
        decoder: Any = protobuf if schema is None else streamrec.load_schema(schema)
    except (OSError, ValueError) as error:
        fail(f"--schema {describe_error(error)}", WRONG_CALL)
    if max_tensor_size is not None:
        if not hasattr(decoder, "max_tensor_size"):
            fail("--max-tensor-size needs a --schema of tensors or events", WRONG_CALL)
        decoder.max_tensor_size = max_tensor_size
    return decoder
