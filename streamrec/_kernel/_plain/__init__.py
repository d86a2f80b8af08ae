"""The kernel's plain twin, on google-crc32c and protobuf. `_compiled/__init__.pyi` describes both."""

from streamrec._kernel._plain._encoder import encode_examples, serialize_feature
from streamrec._kernel._plain._files import read_cached, read_ranges
from streamrec._kernel._plain._frames import (
    allocate,
    crc32c,
    find_header,
    first_invalid_utf8,
    gather,
    join_spans,
    keep_more,
    masked_crc32c,
    scan_frames,
    write_frames,
)
from streamrec._kernel._plain._messages import MessageParser
from streamrec._kernel._plain._parser import Parser, narrow
from streamrec._kernel._plain._resize import resize
from streamrec._kernel._plain._survey import survey
from streamrec._kernel._plain._views import Views
from streamrec._kernel._plain._wire import stored_names

__all__ = [
    "MessageParser",
    "Parser",
    "Views",
    "allocate",
    "cpu_path",
    "crc32c",
    "encode_examples",
    "find_header",
    "first_invalid_utf8",
    "gather",
    "join_spans",
    "keep_more",
    "masked_crc32c",
    "narrow",
    "read_cached",
    "read_ranges",
    "resize",
    "scan_frames",
    "serialize_feature",
    "stored_names",
    "survey",
    "write_frames",
]  # fmt: skip


def cpu_path() -> str:
    return "portable"
