"""What commands print: results on stdout, messages on stderr, and never a control code from the data."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NoReturn

import typer

from streamrec import Error, LimitError
from streamrec._errors import printable
from streamrec.cli._json import json_line, jsonable

BAD_DATA = 1
WRONG_CALL = 2

_FORMAT_SUFFIXES = (
    ".tfrecord", ".tfrecords", ".parquet", ".safetensors", ".arrow", ".csv", ".json", ".jsonl", ".npy",
    ".npz", ".pt", ".pth", ".h5",
)  # fmt: skip

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def writing_stdout(write: Callable[..., object], *arguments: object) -> None:
    """Make a call that writes to stdout. A closed pipe ends the command quietly."""
    try:
        write(*arguments)
    except OSError as error:
        # What is still buffered must not fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit from None
        raise OSError(error.errno, error.strerror, "<stdout>") from None


def emit_text(text: str) -> None:
    """Write text that is already safe to stdout."""
    writing_stdout(sys.stdout.write, text)


def emit_bytes(data: bytes | memoryview) -> None:
    """Write binary output to stdout."""
    flush()
    writing_stdout(sys.stdout.buffer.write, data)


def flush() -> None:
    """Send on what was written to stdout."""
    writing_stdout(sys.stdout.flush)


def store_stdout() -> None:
    """If stdout is a file, wait until it is stored. A network mount may report a full disk only then."""
    from streamrec.storage._replace import sync

    if (descriptor := _stdout_file()) is not None:
        writing_stdout(sync, descriptor)


def end_cut_line() -> None:
    """If stdout adds to a file that a failed run left in mid-line, end that line so the next is readable."""
    if (descriptor := _stdout_file()) is None or not (size := os.fstat(descriptor).st_size):
        return
    try:
        with open(f"/dev/fd/{descriptor}", "rb") as file:  # stdout itself is open only for writing.
            last = os.pread(file.fileno(), 1, size - 1)
    except OSError:
        return
    if last != b"\n":
        emit_text("\n")


def _stdout_file() -> int | None:
    try:
        descriptor = sys.stdout.fileno()
    except OSError:
        return None
    return descriptor if stat.S_ISREG(os.fstat(descriptor).st_mode) else None


def emit(line: str = "") -> None:
    """Print one line of results, with control codes escaped."""
    emit_text(printable(line) + "\n")


def emit_json(value: Any, indent: int | None = 2) -> None:
    """Print `value` as valid JSON: see `jsonable`. With `indent=None` it is one line."""
    if indent is None:
        for part in json_line(value):
            emit_text(part)
    else:
        emit_text(json.dumps(jsonable(value), indent=indent, allow_nan=False) + "\n")


def emit_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print a table: see `table_lines`."""
    for line in table_lines(header, rows):
        emit_text(line)


def table_lines(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Aligned columns, in which nothing is cut or wrapped. Integers go to the right."""
    body = [list(row) for row in rows]
    lines = [[_cell(value) for value in row] for row in ([header] if header else []) + [*body]]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    numeric = [any(type(row[i]) is int for row in body) for i in range(len(widths))]
    for line in lines:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [g + c if right else c + g for c, g, right in zip(line, gaps, numeric, strict=True)]
        yield "  ".join(cells).rstrip() + "\n"


def _cell(value: object) -> str:
    return "" if value is None else printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def note(message: str) -> None:
    """Print one line for the user on stderr."""
    print(printable(message), file=sys.stderr, flush=True)


def fail(message: str, code: int = BAD_DATA) -> NoReturn:
    """End the command with one line on stderr."""
    note(f"error: {message}")
    raise typer.Exit(code)


@contextlib.contextmanager
def verdict(ok: bool) -> Iterator[None]:
    """Print a report in the block, then exit with 1 unless `ok`. A closed pipe does not change that."""
    with contextlib.suppress(typer.Exit):
        yield
    if not ok:
        raise typer.Exit(BAD_DATA)


def warn_if_misnamed(name: str, written: str, advice: str) -> None:
    """Warn when the suffix of an output promises another format than the one `written`."""
    suffix = os.path.splitext(name.rstrip("/"))[1].lower()
    if suffix in _FORMAT_SUFFIXES and not suffix.startswith(f".{written}"):
        note(f"warning: {name} is written as {written}, whatever its name says; {advice}")


def describe_error(error: BaseException) -> str:
    """An expected failure in one line."""
    if isinstance(error, LimitError) and error.option:
        return f"{error} (on the command line: --{error.option.replace('_', '-')})"
    if isinstance(error, OSError) and not isinstance(error, Error) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def counted(count: int, noun: str) -> str:
    """A number and its noun, in the singular or plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def human_size(size: float) -> str:
    """A number of bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
