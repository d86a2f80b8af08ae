"""`streamrec ckpt`: list, show, verify and export checkpoints."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamrec.cli._options import reaches_urls, size_option
from streamrec.cli._output import (
    JsonFlag,
    counted,
    describe_error,
    emit,
    emit_json,
    emit_table,
    human_size,
    note,
    verdict,
    warn_if_misnamed,
)
from streamrec.cli._progress import progress_bar
from streamrec.cli._writing import unwinding_on_sigterm

if TYPE_CHECKING:
    from streamrec.checkpoint import CheckpointReader, TensorInfo

app = typer.Typer(no_args_is_help=True, help="List, show, verify and export TensorFlow checkpoints.")

Checkpoint = Annotated[
    str,
    typer.Argument(
        metavar="PATH", help="A prefix, any file of the checkpoint, its directory or a SavedModel."
    ),
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Only tensors that match this glob. May be repeated."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="No tensors that match this glob. May be repeated."),
]
Regex = Annotated[bool, typer.Option("--regex", help="Patterns are regular expressions to search for.")]


@app.command()
@reaches_urls("path")
def ls(
    path: Checkpoint,
    include: Include = None,
    exclude: Exclude = None,
    regex: Regex = False,
    count_exclude: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="List these tensors, but leave them out of the totals."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List names, dtypes, shapes and sizes, the variables' own names, and the total of parameters."""
    from streamrec.checkpoint import CheckpointReader

    uncounted = _compiled(count_exclude) if count_exclude else None
    reader = CheckpointReader(path)
    tensors = reader.tensors(**_patterns(include, exclude, regex))
    in_total = [each for each in tensors if not (uncounted and uncounted.search(each.name))]
    parameters, size = sum(each.size for each in in_total), sum(each.nbytes or 0 for each in in_total)
    if as_json:
        listed = [
            _described(each)
            | {
                "bytes": each.nbytes,
                "slices": each.slices,
                "variable": each.variable_name,
                "optimizer_state": each.is_optimizer_state,
            }
            for each in tensors
        ]
        totals = {"parameters": parameters, "bytes": size}
        emit_json({"path": reader.path, "version": reader.version, "tensors": listed, **totals})
        return
    columns: dict[str, Sequence[object]] = {
        "name": [each.name for each in tensors],
        "dtype": [each.type_name for each in tensors],
        "shape": [list(each.shape) for each in tensors],
        "bytes": [each.nbytes for each in tensors],
    }
    if any(each.slices != 1 for each in tensors):
        columns["slices"] = [each.slices for each in tensors]
    if any(each.variable_name != each.name for each in tensors):
        columns["variable"] = [
            each.variable_name + (" (optimizer state)" if each.is_optimizer_state else "") for each in tensors
        ]
    emit_table(list(columns), zip(*columns.values(), strict=True))
    emit(f"{counted(len(in_total), 'tensor')}, {counted(parameters, 'parameter')}, {human_size(size)}")


@app.command()
@reaches_urls("path")
def show(
    path: Checkpoint,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="Names or globs. By default, every tensor."),
    ] = None,
    exclude: Exclude = None,
    regex: Regex = False,
    rows: Annotated[str | None, typer.Option(metavar="START:STOP", help="Show only these rows.")] = None,
    check: Annotated[
        bool, typer.Option("--verify/--no-verify", help="With --rows, read the rest too, for its checksum.")
    ] = True,
    full: Annotated[bool, typer.Option("--full", help="Print every value of a large tensor.")] = False,
    printoptions: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An option of numpy.set_printoptions. May be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the values of tensors. With --json, one line for each, with all its values."""
    import numpy as np

    from streamrec.checkpoint import CheckpointReader

    span = _span(rows) if rows is not None else None
    settings = _print_settings(printoptions or [], full)
    reader = CheckpointReader(path)
    for tensor in reader.tensors(**_patterns(names, exclude, regex)):
        is_opaque = (
            tensor.dtype == object and tensor.type_name != "string" and tensor.name not in (names or ())
        )
        values = None if is_opaque else _values(reader, tensor, span, check)
        if as_json:
            emit_json({**_described(tensor), "values": values}, indent=None)
            continue
        emit(f"tensor: {tensor.name} ({tensor.type_name}) {list(tensor.shape)}")
        with np.printoptions(**settings):
            text = "(this type has no array)" if is_opaque else str(values)
        for line in text.split("\n"):
            emit(line)


@app.command()
@reaches_urls("path")
def verify(
    path: Checkpoint,
    include: Include = None,
    exclude: Exclude = None,
    regex: Regex = False,
    as_json: JsonFlag = False,
) -> None:
    """Check every checksum, and list each damaged tensor with its file. Exits with 1 if there is one."""
    from streamrec.checkpoint import CheckpointReader

    reader, patterns = CheckpointReader(path), _patterns(include, exclude, regex)
    sizes = {each.name: each.nbytes or 0 for each in reader.tensors(**patterns)}
    total, done, problems = sum(sizes.values()), 0, {}
    with progress_bar("verify", lambda: (done, total, human_size(done))):
        for name, error in reader.verify(**patterns):
            done += sizes[name]
            if error:
                problems[name] = describe_error(error)
    with verdict(not problems):
        if as_json:
            emit_json(
                {
                    "path": reader.path,
                    "ok": not problems,
                    "tensors": len(sizes),
                    "bytes": total,
                    "problems": problems,
                }
            )
        else:
            for problem in problems.values():
                emit(problem)
            checked = f"{counted(len(sizes), 'tensor')}, {human_size(total)}"
            emit(f"damaged: {len(problems):,} of {checked}" if problems else f"ok: {checked}")


@app.command()
@reaches_urls("to", flag="--to-storage-option")
@reaches_urls("path")
def export(
    path: Checkpoint,
    to: Annotated[str, typer.Option(metavar="FILE", help="The safetensors file, folder or URL to write.")],
    include: Include = None,
    exclude: Exclude = None,
    regex: Regex = False,
    variable_names: Annotated[
        bool, typer.Option("--variable-names", help="Use the variables' own names, as `ls` shows them.")
    ] = False,
    optimizer_state: Annotated[
        bool, typer.Option(help="Keep the optimizers' own variables, or leave them out. Weights always stay.")
    ] = True,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX=TEXT", help="Replace in names, as re.sub does. May be repeated."),
    ] = None,
    max_shard_size: Annotated[
        int, size_option("Past this many bytes, write several files and an index. Default: 5GB.")
    ] = 5_000_000_000,
    memory_limit: Annotated[int, size_option("The most bytes to read ahead. Default: 256MiB.")] = 256 << 20,
    as_json: JsonFlag = False,
) -> None:
    """Write the tensors as safetensors. What that format cannot hold is reported, and is no failure."""
    from streamrec import Stats
    from streamrec.checkpoint import export_safetensors

    warn_if_misnamed(to, "safetensors", "export writes no other format")
    stats = Stats()
    with (
        progress_bar("export", lambda: (stats.bytes, stats.stored_bytes, counted(stats.records, "tensor"))),
        unwinding_on_sigterm(),
    ):
        report = export_safetensors(
            path,
            to,
            variable_names=variable_names,
            optimizer_state=optimizer_state,
            rename=_renamer(rename or []),
            max_shard_size=max_shard_size,
            memory_limit=memory_limit,
            stats=stats,
            **_patterns(include, exclude, regex),
        )
    if as_json:
        emit_json(dataclasses.asdict(report))
        return
    for name, reason in report.skipped.items():
        note(f"left out {name!r}: {reason}")
    emit(f"wrote {counted(len(report.tensors), 'tensor')}, {human_size(report.nbytes)}")
    for file in report.files:
        emit(file)


def _described(tensor: TensorInfo) -> dict[str, Any]:
    return {"name": tensor.name, "dtype": tensor.type_name, "shape": tensor.shape}


def _values(
    reader: CheckpointReader, tensor: TensorInfo, span: tuple[int | None, int | None] | None, check: bool
) -> Any:
    if span and tensor.shape:
        return reader.get_rows(tensor.name, *span, verify=check)
    return reader.get_tensor(tensor.name)


def _patterns(include: list[str] | None, exclude: list[str] | None, regex: bool) -> dict[str, Any]:
    given = {"include": include, "exclude": exclude}
    return {key: list(map(_compiled, texts)) if regex else texts for key, texts in given.items() if texts}


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise typer.BadParameter(f"{pattern!r} is not a regular expression: {error}") from None


def _renamer(rules: list[str]) -> Callable[[str], str]:
    steps = []
    for rule in rules:
        pattern, equals, text = rule.rpartition("=")
        if not (pattern and equals):
            raise typer.BadParameter(f"--rename takes REGEX=TEXT, not {rule!r}")
        steps.append((_compiled(pattern), text))

    def rename(name: str) -> str:
        for pattern, text in steps:
            try:
                name = pattern.sub(text, name)
            except (re.error, IndexError) as error:
                raise typer.BadParameter(f"--rename cannot use {text!r}: {error}") from None
        return name

    return rename


def _span(text: str) -> tuple[int | None, int | None]:
    if not (found := re.fullmatch(r"(-?\d+)?:(-?\d+)?", text)):
        raise typer.BadParameter(f"--rows takes START:STOP, such as 0:10 or -5:, not {text!r}")
    start, stop = (None if number is None else int(number) for number in found.groups())
    return start, stop


def _print_settings(given: list[str], full: bool) -> dict[str, Any]:
    import ast

    import numpy as np

    settings: dict[str, Any] = {"threshold": sys.maxsize} if full else {}
    for setting in given:
        name, _, text = setting.partition("=")
        default: Any = dict(np.get_printoptions()).get(name)
        try:
            if default is None:
                raise ValueError("numpy has no such option that takes a number or text")
            settings[name] = (
                text if isinstance(default, str) else type(default)(ast.literal_eval(text.title()))
            )
            with np.printoptions(**settings):
                str(np.array([0.5, 1.0]))
        except (ValueError, TypeError, SyntaxError) as error:
            raise typer.BadParameter(f"--printoptions cannot use {setting!r}: {error}") from None
    return settings
