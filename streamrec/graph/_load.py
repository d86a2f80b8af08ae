"""Finding the GraphDef in a file, whatever wraps it."""

from __future__ import annotations

import errno
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from streamrec import _proto
from streamrec._checks import integer
from streamrec._errors import CorruptError, DecodeError, TruncatedError
from streamrec._proto._parse import has_unknown_fields, parse_binary, parse_text, text_class
from streamrec.decode._whole_file import other_format, read_whole, too_large
from streamrec.graph._expansion import check_binary, check_text
from streamrec.storage import _blocking
from streamrec.storage._urls import Location, checked_location

MAX_FILE_SIZE = 1 << 30
_READ_STEP = 1 << 20


def load(
    path: Location | bytes,
    *,
    tags: str | Iterable[str] | None = None,
    max_file_size: int = MAX_FILE_SIZE,
    storage_options: Mapping[str, Any] | None = None,
) -> _proto.GraphDef:
    """The GraphDef in a file, URL, SavedModel directory or `bytes`.

    The content may be a GraphDef, a MetaGraphDef or a SavedModel, binary or text, gzipped or not. Of a
    SavedModel's graphs it is the first, or the one with exactly these `tags`. `max_file_size` counts bytes
    after inflating. `storage_options` say how a URL is reached.
    """
    max_file_size = integer("max_file_size", max_file_size, bounded=False)
    if isinstance(path, str):
        path = checked_location(path, storage_options)
    return graph_of(*read_message(path, max_file_size), tags)


def read_message(source: Location | bytes, max_file_size: int) -> tuple[Any, str]:
    """The outermost message, and the path to show for it."""
    if isinstance(source, bytes | bytearray | memoryview):
        return parse_message(bytes(source), "<bytes>", max_file_size), "<bytes>"
    location = _saved_model_in(source) if _blocking.is_dir(source) else source
    path = _blocking.display(location)
    return parse_message(read_whole(location, max_file_size), path, max_file_size), path


def parse_message(data: bytes, path: str, max_file_size: int) -> Any:
    stored_size = len(data)
    if data.startswith(b"\x1f\x8b"):  # No message starts like this: the first byte is not a tag.
        data = _inflate(data, path, max_file_size)
    if len(data) > max_file_size:
        raise too_large(path, max_file_size)
    if other := other_format(data):
        raise CorruptError(f"not a graph but {other}", path=path)
    if data.startswith(b"{"):
        raise CorruptError("a graph is read from binary or from protobuf's text format, not JSON", path=path)
    classes = [_proto.GraphDef, _proto.MetaGraphDef, _proto.SavedModel]
    if message_class := text_class(data, classes):
        check_text(data, stored_size, path)
        if not (message := parse_text(data, message_class, path)).ListFields():
            raise TruncatedError("the input is empty, so it holds no graph", path=path)
        return message
    # Binary does not name its type, and one of these often parses as another. Only the right one has nodes
    # that make sense; for a graph without any, it is the one that explains every byte.
    parsed = []
    for message_class in classes:
        check_binary(data, message_class, stored_size, path)
        if (message := parse_binary(data, message_class, path)) is not None:
            if any(True for _ in _nodes(message)) and all(
                node.op and node.op.isprintable() for node in _nodes(message)
            ):
                return message
            if all((node.name + node.op).isprintable() for node in _nodes(message)):
                parsed.append(message)
    for message in parsed:
        if not has_unknown_fields(message):
            return message
    raise CorruptError(
        "not a GraphDef, MetaGraphDef or SavedModel in binary or UTF-8 text, or one that is cut or damaged",
        path=path,
    )


def graph_of(message: Any, path: str, tags: str | Iterable[str] | None) -> _proto.GraphDef:
    if tags is None and isinstance(message, _proto.GraphDef):
        return message
    metas = _meta_graphs(message)
    wanted = None if tags is None else {tags} if isinstance(tags, str) else set(tags)
    for meta in metas:
        if wanted is None or wanted == set(meta.meta_info_def.tags):
            return meta.graph_def
    if wanted is None:
        raise DecodeError("the SavedModel holds no graph", path=path)
    offered = " and ".join(str(list(meta.meta_info_def.tags)) for meta in metas) or "no tags"
    raise DecodeError(f"no graph has the tags {sorted(wanted)}; the file has {offered}", path=path)


def read_up_to(file: IO[bytes] | gzip.GzipFile, limit: int) -> bytes:
    """The rest of the file, or at most one step more than `limit` of it."""
    taken = io.BytesIO()
    while taken.tell() <= limit and (part := file.read(_READ_STEP)):
        taken.write(part)
    return taken.getvalue()


def _inflate(data: bytes, path: str, limit: int) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            return read_up_to(file, limit)
    except EOFError:
        raise TruncatedError("the gzip data ends too early", path=path) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise CorruptError(f"the gzip data is damaged: {error}", path=path) from None


def _meta_graphs(message: Any) -> list[Any]:
    if isinstance(message, _proto.SavedModel):
        return list(message.meta_graphs)
    return [message] if isinstance(message, _proto.MetaGraphDef) else []


def _nodes(message: Any) -> Iterator[Any]:
    """The nodes of every graph and function in the message."""
    graphs = [meta.graph_def for meta in _meta_graphs(message)]
    graphs += [message] if isinstance(message, _proto.GraphDef) else []
    scopes = [graph.node for graph in graphs]
    scopes += [function.node_def for graph in graphs for function in graph.library.function]
    return (node for nodes in scopes for node in nodes)


def _saved_model_in(directory: Location) -> str:
    for name in "saved_model.pb", "saved_model.pbtxt":
        if _blocking.exists(location := _blocking.join(directory, name)):
            return location
    reason = "the directory has no saved_model.pb or saved_model.pbtxt"
    raise FileNotFoundError(errno.ENOENT, reason, _blocking.display(directory))
