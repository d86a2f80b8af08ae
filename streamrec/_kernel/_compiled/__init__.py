"""The compiled kernel. Importing it fails where it was not built."""

from ._cpu import cpu_path, cpu_paths, use_cpu_path
from ._encoder import encode_examples
from ._files import read_cached, read_ranges
from ._frames import crc32c, find_header, masked_crc32c, scan_frames, write_frames
from ._memory import allocate, bytes_kept, keep_more
from ._messages import MessageParser
from ._parser import Parser, narrow
from ._resize import resize
from ._spans import first_invalid_utf8, gather, join_spans
from ._survey import survey
from ._views import Views

__all__ = [
    "MessageParser",
    "Parser",
    "Views",
    "allocate",
    "bytes_kept",
    "cpu_path",
    "cpu_paths",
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
    "survey",
    "use_cpu_path",
    "write_frames",
]  # fmt: skip
