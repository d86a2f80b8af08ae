"""`streamrec graph`: convert graphs and read their constants, with the conventions of tfkit."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamrec import Error
from streamrec.cli._json import json_line
from streamrec.cli._options import reaches_urls, size_option
from streamrec.cli._output import WRONG_CALL, JsonFlag, emit_bytes, emit_text, fail, note, table_lines
from streamrec.cli._writing import unwinding_on_sigterm, write_output

if TYPE_CHECKING:
    from streamrec import _proto

app = typer.Typer(no_args_is_help=True, help="Convert TensorFlow graphs, and read their constants.")

_GIB = 1 << 30
_BLOCK_SIZE = 1 << 18

In = Annotated[str, typer.Argument(metavar="IN", help="A graph or SavedModel, binary or text; - is stdin.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="The file to write; - is stdout.")]
Tags = Annotated[
    list[str] | None,
    typer.Option(
        "--tag", metavar="TAG", help="Take the SavedModel's graph with these tags. May be repeated."
    ),
]
Lossy = Annotated[bool, typer.Option("--lossy", help="Leave out what text cannot hold, and do not refuse.")]
MaxFileSize = Annotated[int, size_option("Refuse a larger input, after inflating. Default: 1GiB.")]
MaxTensorSize = Annotated[int, size_option("The most bytes to fill by repeating last values. Default: 1GiB.")]


class InputFormat(enum.StrEnum):
    pb = "pb"
    pbtxt = "pbtxt"


class OutputFormat(enum.StrEnum):
    pb = "pb"
    pbtxt = "pbtxt"
    json = "json"


AsFormat = Annotated[
    OutputFormat | None, typer.Option(help="The form to write. By default OUT's suffix, or else text.")
]


@app.command()
@reaches_urls("source", "out")
def encode(source: In = "-", out: Out = "-", tags: Tags = None, max_file_size: MaxFileSize = _GIB) -> None:
    """Write the graph in binary."""
    with _graph(source, out, tags, max_file_size) as graph:
        _write(graph, out, OutputFormat.pb, lossy=False)


@app.command()
@reaches_urls("source", "out")
def decode(
    source: In = "-",
    out: Out = "-",
    tags: Tags = None,
    lossy: Lossy = False,
    max_file_size: MaxFileSize = _GIB,
) -> None:
    """Write the graph as text."""
    with _graph(source, out, tags, max_file_size) as graph:
        _write(graph, out, OutputFormat.pbtxt, lossy)


@app.command()
@reaches_urls("source", "out")
def pack(
    source: In = "-",
    out: Out = "-",
    output_format: AsFormat = None,
    strings: Annotated[
        bool, typer.Option("--strings", help="Also strings, which tf.make_ndarray cannot read.")
    ] = False,
    tags: Tags = None,
    lossy: Lossy = False,
    max_file_size: MaxFileSize = _GIB,
    max_tensor_size: MaxTensorSize = _GIB,
) -> None:
    """Move the values of constants into tensor_content."""
    import streamrec.graph

    with _graph(source, out, tags, max_file_size) as graph:
        packed = streamrec.graph.pack(graph, strings=strings, max_tensor_size=max_tensor_size)
        _write(packed, out, output_format or _named_by(out, OutputFormat.pbtxt), lossy)


@app.command()
@reaches_urls("source", "out")
def unpack(
    source: In = "-",
    out: Out = "-",
    output_format: AsFormat = None,
    tags: Tags = None,
    lossy: Lossy = False,
    max_file_size: MaxFileSize = _GIB,
) -> None:
    """Move the values of constants from tensor_content into the field of their dtype."""
    import streamrec.graph

    with _graph(source, out, tags, max_file_size) as graph:
        _write(streamrec.graph.unpack(graph), out, output_format or _named_by(out, OutputFormat.pbtxt), lossy)


@app.command()
@reaches_urls("source", "out")
def convert(
    source: In = "-",
    out: Out = "-",
    input_format: Annotated[
        InputFormat | None, typer.Option(help="Accepted for tfkit's sake: the content tells the form.")
    ] = None,
    output_format: Annotated[
        OutputFormat | None, typer.Option(help="The form to write. By default OUT's suffix, or else JSON.")
    ] = None,
    tags: Tags = None,
    lossy: Lossy = False,
    max_file_size: MaxFileSize = _GIB,
) -> None:
    """Write the graph as JSON, text or binary."""
    with _graph(source, out, tags, max_file_size) as graph:
        _write(graph, out, output_format or _named_by(out, OutputFormat.json), lossy)


@app.command()
@reaches_urls("source", "out")
def consts(
    source: In = "-",
    out: Out = "-",
    functions: Annotated[bool, typer.Option("--functions", help="Also those inside functions.")] = False,
    tags: Tags = None,
    max_file_size: MaxFileSize = _GIB,
    max_tensor_size: MaxTensorSize = _GIB,
    as_json: JsonFlag = False,
) -> None:
    """List the constants with their first values. With --json, one line for each, with all its values."""
    import streamrec.graph
    from streamrec.cli._render import brief
    from streamrec.graph._constants import stored_constants

    with _graph(source, out, tags, max_file_size) as graph:
        arrays = streamrec.graph.constants(graph, functions=functions, max_tensor_size=max_tensor_size)
        rows = [
            (name, kind.name, [dim.size for dim in tensor.tensor_shape.dim], arrays.get(name))
            for name, tensor, kind in stored_constants(graph, functions=functions)
        ]
    header = ("name", "dtype", "shape", "values")
    texts: Iterable[str]
    if as_json:
        texts = (part for row in rows for part in json_line(dict(zip(header, row, strict=True))))
    else:
        texts = table_lines(header, ((*row[:3], "" if row[3] is None else brief(row[3])) for row in rows))
    if out != "-":
        write_output(out, _in_blocks(texts))
    else:
        for text in texts:
            emit_text(text)


@contextlib.contextmanager
def _graph(source: str, out: str, tags: list[str] | None, limit: int) -> Iterator[_proto.GraphDef]:
    """Load the graph, and make errors in the block name its file."""
    from streamrec.graph._load import graph_of, parse_message, read_message, read_up_to

    if "://" in out:
        fail("the output has to be a local file, or - for stdout", WRONG_CALL)
    if source == "-":
        path = "<stdin>"
        message = parse_message(read_up_to(sys.stdin.buffer, limit), path, limit)
    else:
        message, path = read_message(source, limit)
    if out != "-" and os.path.isfile(out) and os.path.isfile(path) and os.path.samefile(path, out):
        fail(f"{out} is the input; write to another file", WRONG_CALL)
    if not tags and len(getattr(message, "meta_graphs", ())) > 1:
        offered = ", ".join(str(list(meta.meta_info_def.tags)) for meta in message.meta_graphs)
        note(f"taking the first of the graphs tagged {offered}; --tag picks another")
    try:
        yield graph_of(message, path, tags or None)
    except Error as error:
        error.path = error.path or path
        raise


def _named_by(out: str, otherwise: OutputFormat) -> OutputFormat:
    return next((form for form in OutputFormat if out.lower().endswith(f".{form}")), otherwise)


def _write(graph: Any, out: str, form: OutputFormat, lossy: bool) -> None:
    from streamrec.graph._print import text_parts, to_json

    parts: Iterable[bytes]
    if form is OutputFormat.pb:
        parts = [graph.SerializeToString(deterministic=True)]
    elif form is OutputFormat.pbtxt:
        parts = _in_blocks(text_parts(graph, lossy))
    else:
        parts = [to_json(graph, lossy=lossy).encode(), b"\n"]
    if out != "-":
        write_output(out, parts)
    elif form is OutputFormat.pb and sys.stdout.isatty():
        fail("binary output would garble the terminal: name a file, or redirect it", WRONG_CALL)
    else:
        _emit_graph(parts)


def _emit_graph(parts: Iterable[bytes]) -> None:
    """Part of a graph may parse as a whole one, so output that fails midway ends in bytes that do not."""
    has_begun = False
    try:
        with unwinding_on_sigterm():
            for part in parts:
                has_begun = True
                emit_bytes(part)
    except BaseException:
        if has_begun:
            with contextlib.suppress(OSError, typer.Exit):
                emit_bytes(b"\n<cut short by an error>\n")
        raise


def _in_blocks(texts: Iterable[str]) -> Iterator[bytes]:
    block = bytearray()
    for text in texts:
        block += text.encode()
        if len(block) >= _BLOCK_SIZE:
            yield bytes(block)
            block.clear()
    yield bytes(block)
