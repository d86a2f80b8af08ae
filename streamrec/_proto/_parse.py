"""Whole messages from their text or binary form, with errors that say where."""

from __future__ import annotations

import re
from typing import Any

from streamrec import _proto
from streamrec._errors import CorruptError, LimitError

MAX_DEPTH = 100  # What protobuf's binary parser allows.

_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+(\w++)\s*+[:{<]")
_CONTROL_CODE = re.compile(rb"[\x00-\x08\x0e-\x1f]")

_LONG_LINE = 1 << 14
_COMMENT_OR_STRING = re.compile(r"""#.*|"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?""")
_SOME_ESCAPES = re.compile(r"(?:[^\\]*+\\.){1000}+[^\\]*+(?=\\)|.+")


def first_field(data: bytes) -> str | None:
    """The name that the data starts with, if it starts like a message in text form."""
    found = _FIRST_FIELD.match(data)
    return found[1].decode() if found else None


def text_class(data: bytes, classes: list[Any]) -> Any | None:
    """Which of the classes to parse the data as text with, or None if it is binary."""
    name = first_field(data)
    for message_class in classes:
        if name in message_class.DESCRIPTOR.fields_by_name:
            return message_class
    # Binary messages always hold control codes, in their tags. Broken text still gets its line number.
    return None if _CONTROL_CODE.search(data) else classes[0]


def parse_text(data: bytes, message_class: Any, path: str) -> Any:
    from google.protobuf import message, text_format

    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CorruptError(f"line {line}: the text is not UTF-8", path=path) from None
    parsed, lines = message_class(), _CountedLines(text)
    pool: Any = _TensorFlowNames()
    # A field that is set twice is most often a lost brace, which would make two nodes or ops into one.
    # tf.train lets the later value win in meta graphs and state files, so those may rely on it.
    is_strict = message_class in (_proto.GraphDef, _proto.OpList)
    parse_lines = text_format.ParseLines if is_strict else text_format.MergeLines  # type: ignore[attr-defined]
    try:
        parse_lines(lines, parsed, descriptor_pool=pool)
        return message_class.FromString(parsed.SerializeToString())  # Text gets binary's limit on depth.
    except (text_format.ParseError, ValueError, TypeError, OverflowError) as error:
        line = getattr(error, "GetLine", lambda: None)() or lines.count
        raise CorruptError(f"line {line}: {_brief(str(error))}", path=path) from None
    except (RecursionError, message.Error):
        raise _too_deep(path) from None


def parse_binary(data: bytes, message_class: Any, path: str) -> Any | None:
    """The message, or None if the data is not one."""
    from google.protobuf.message import DecodeError

    try:
        return message_class.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise _too_deep(path) from None
        return None


def has_unknown_fields(message: Any) -> bool:
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def _too_deep(path: str) -> LimitError:
    return LimitError(f"messages nest deeper than the limit of {MAX_DEPTH}", limit=MAX_DEPTH, path=path)


def _brief(reason: str) -> str:
    """The parser's message without its position. It may quote a line of any length."""
    reason = re.sub(r"^\d+:\d+ : ", "", reason).replace('"streamrec.', '"')
    return reason if len(reason) <= 240 else f"{reason[:80]} ... {reason[-150:]}"


class _CountedLines:
    """The lines of a text, counted for those errors of the parser that carry no position."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.count = 0

    def __iter__(self) -> Any:
        for line in re.finditer(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+", self._text):
            self.count += 1
            text = line[0].rstrip("\r\n")
            yield _COMMENT_OR_STRING.sub(_in_parts, text) if len(text) > _LONG_LINE else text


def _in_parts(found: re.Match[str]) -> str:
    """A string literal as adjacent short ones. The parser needs hundreds of bytes for each escape in one."""
    quote = found[0][0]
    return "" if quote == "#" else f"{quote} {quote}".join(_SOME_ESCAPES.findall(found[0]))


class _TensorFlowNames:
    """Finds the type of an `Any` that the text spells out, such as `tensorflow.AssetFileDef`."""

    def FindMessageTypeByName(self, name: str) -> Any:
        found = _proto.all_types().get(name.removeprefix("tensorflow."))
        if isinstance(found, type):
            return found.DESCRIPTOR  # type: ignore[attr-defined]
        return _proto.GraphDef.DESCRIPTOR.file.pool.FindMessageTypeByName(name)
