"""`streamrec ops`: how TensorFlow's ops changed, and whether a change is allowed."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Annotated

import typer

from streamrec.cli._options import reaches_urls, size_option
from streamrec.cli._output import JsonFlag, counted, emit, emit_json, emit_table, fail, verdict

app = typer.Typer(no_args_is_help=True, help="Show TensorFlow's op history, and check ops against it.")

History = Annotated[
    str, typer.Argument(metavar="HISTORY", help="A directory of per-op .pbtxt files, or one history file.")
]
Fallback = Annotated[
    str | None,
    typer.Option("--file", metavar="FILE", help="The history to read if the directory has no .pbtxt files."),
]
MaxFileSize = Annotated[int, size_option("Refuse a larger file. Default: 32MiB.")]
_MAX_FILE_SIZE = 32 << 20


@app.command()
@reaches_urls("path", "file")
def history(
    path: History,
    names: Annotated[list[str] | None, typer.Argument(metavar="OP", help="The ops to show.")] = None,
    file: Fallback = None,
    max_file_size: MaxFileSize = _MAX_FILE_SIZE,
    as_json: JsonFlag = False,
) -> None:
    """Show how each OP changed from version to version. With no OP, list the ops."""
    from streamrec import ops

    found = ops.read_history(path, file, max_file_size=max_file_size)
    for name in names or ():
        if name not in found:
            fail(f"the history has no op {name!r}")
    if not names and not as_json:
        emit_table(("op", "versions"), ((name, len(versions)) for name, versions in found.items()))
        emit(f"{counted(len(found), 'op')}, {counted(sum(map(len, found.values())), 'version')}")
        return
    report = {}
    for name in names or found:
        changes: list[list[str]] = [
            [],
            *itertools.starmap(ops.describe_changes, itertools.pairwise(found[name])),
        ]
        report[name] = [
            {"version": number, "summary": ops.summarize(op), "changes": changed}
            for number, (op, changed) in enumerate(zip(found[name], changes, strict=True), 1)
        ]
        if not as_json:
            emit(f"{name}: {counted(len(changes), 'version')}")
            emit(f"  1  {ops.summarize(found[name][0])}")
            for number, changed in enumerate(changes[1:], 2):
                for position, line in enumerate(changed or ["no change"]):
                    emit(f"{'' if position else number:>3}  {line}")
    if as_json:
        emit_json(report)


@app.command()
@reaches_urls("path", "current", "file")
def check(
    path: History,
    current: Annotated[str, typer.Argument(metavar="CURRENT", help="An OpList file, such as ops.pbtxt.")],
    file: Fallback = None,
    stable: Annotated[
        list[str] | None, typer.Option(metavar="OP", help="Check only this op. May be repeated.")
    ] = None,
    max_file_size: MaxFileSize = _MAX_FILE_SIZE,
    as_json: JsonFlag = False,
) -> None:
    """Say whether the CURRENT ops are compatible with the history, and why not. Exits with 1 if not."""
    from streamrec import ops

    report = ops.check_history(
        ops.read_history(path, file, max_file_size=max_file_size),
        ops.read_ops(current, max_file_size=max_file_size),
        stable=stable or None,
    )
    with verdict(report.compatible):
        if as_json:
            emit_json({"compatible": report.compatible, **dataclasses.asdict(report)})
        else:
            for name, problem in report.problems.items():
                emit(f"{name}: {problem}")
            outcome = (
                "compatible" if report.compatible else f"incompatible: {counted(len(report.problems), 'op')}"
            )
            counts = (f"{len(getattr(report, kind))} {kind}" for kind in ("unchanged", "changed", "added"))
            emit(f"{outcome} ({', '.join(counts)})")
