"""The kernel's plain twin, on google-crc32c and protobuf. `_compiled/__init__.pyi` describes both."""

from streamrec._kernel._plain._frames import (
    allocate,
    crc32c,
    find_header,
    first_invalid_utf8,
    gather,
    masked_crc32c,
    scan_frames,
    write_frames,
)

__all__ = [
    "allocate", "cpu_path", "crc32c", "find_header", "first_invalid_utf8", "gather", "masked_crc32c",
    "scan_frames", "write_frames",
]  # fmt: skip


def cpu_path() -> str:
    return "portable"
