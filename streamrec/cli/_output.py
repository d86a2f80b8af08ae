"""What commands print: results on stdout, messages on stderr, and never a control code from the data."""

from __future__ import annotations

import base64
import contextlib
import json
import math
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import typer

from streamrec._errors import Error, LimitError, printable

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


def emit(line: str = "") -> None:
    """Print one line of results, with control codes escaped."""
    emit_text(printable(line) + "\n")


def emit_json(value: Any, indent: int | None = 2) -> None:
    """Print `value` as valid JSON: see `jsonable`. With `indent=None` it is one line."""
    emit_text(json.dumps(jsonable(value), indent=indent, allow_nan=False) + "\n")


def jsonable(value: Any) -> Any:
    """`value` in JSON's types.

    Bytes are a string if they are UTF-8, else `{"base64": ...}`. NaN and the infinities are the strings
    "NaN", "Infinity" and "-Infinity". A complex number is `[real, imaginary]`, and an array nested lists.
    """
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, complex):
        return [jsonable(value.real), jsonable(value.imag)]
    return jsonable(value.tolist()) if hasattr(value, "tolist") else str(value)


def emit_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, in which nothing is cut or wrapped. Integers go to the right."""
    body = [list(row) for row in rows]
    lines = [[_cell(value) for value in row] for row in ([header] if header else []) + [*body]]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    numeric = [any(type(row[i]) is int for row in body) for i in range(len(widths))]
    for line in lines:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [g + c if right else c + g for c, g, right in zip(line, gaps, numeric, strict=True)]
        emit_text("  ".join(cells).rstrip() + "\n")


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
